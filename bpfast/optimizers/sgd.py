"""Stochastic gradient descent with classical or Nesterov momentum."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from bpfast.kernels.tiled.arguments import KernelArguments
from bpfast.kernels.tiled.memory import Pointer, advance_pointer, as_pointer, cast_like
from bpfast.optimizers.minibatch_solver import MinibatchMethod


@dataclass(frozen=True)
class SGD(MinibatchMethod):
    nesterov: bool = True

    name = "sgd"
    moment_count = 1

    @property
    def hyperparameters(self) -> tuple[float, ...]:
        return self.momentum, self.nesterov

    @staticmethod
    def update_weights(
        args: KernelArguments, gradient: Pointer, start: int, count: int, update_number: int
    ) -> None:
        hyperparameters = as_pointer(args.minibatch.hyperparameters, np.float64)
        theta = advance_pointer(as_pointer(args.network.theta, gradient), start)
        velocities = advance_pointer(as_pointer(args.minibatch.moments, gradient), start)
        learning_rate = cast_like(args.minibatch.learning_rate, theta)
        momentum, nesterov = cast_like(hyperparameters[0], theta), hyperparameters[1] > 0
        for n in range(count):
            step = learning_rate * gradient[n]
            velocities[n] = velocity = momentum * velocities[n] - step
            theta[n] += momentum * velocity - step if nesterov else velocity
