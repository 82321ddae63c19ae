"""Adam (Kingma and Ba)."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from bpfast.kernels.tiled.arguments import KernelArguments
from bpfast.kernels.tiled.memory import Pointer, advance_pointer, as_pointer, cast_like
from bpfast.optimizers.minibatch_solver import MinibatchMethod


@dataclass(frozen=True)
class Adam(MinibatchMethod):
    beta2: float = 0.999  # beta 2
    epsilon: float = 1e-8

    name = "adam"
    moment_count = 2

    @property
    def hyperparameters(self) -> tuple[float, ...]:
        return self.momentum, self.beta2, self.epsilon

    @staticmethod
    def update_weights(
        args: KernelArguments, gradient: Pointer, start: int, count: int, update_number: int
    ) -> None:
        hyperparameters = as_pointer(args.minibatch.hyperparameters, np.float64)
        beta1, beta2 = hyperparameters[0], hyperparameters[1]
        theta = advance_pointer(as_pointer(args.network.theta, gradient), start)
        first_moment = advance_pointer(as_pointer(args.minibatch.moments, gradient), start)
        second_moment = advance_pointer(first_moment, args.minibatch.moment_stride)
        corrected_rate = (
            args.minibatch.learning_rate
            * math.sqrt(1 - beta2**update_number)
            / (1 - beta1**update_number)
        )
        step_size, epsilon = cast_like(corrected_rate, theta), cast_like(hyperparameters[2], theta)
        decay1, gain1 = cast_like(beta1, theta), cast_like(1 - beta1, theta)
        decay2, gain2 = cast_like(beta2, theta), cast_like(1 - beta2, theta)
        for n in range(count):
            g = gradient[n]
            first_moment[n] = m = decay1 * first_moment[n] + gain1 * g
            second_moment[n] = v = decay2 * second_moment[n] + gain2 * g * g
            theta[n] -= step_size * m / (math.sqrt(v) + epsilon)
