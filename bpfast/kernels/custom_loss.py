"""Adapts any kernel to a user-defined loss.

With an identity output, step 2 computes `z - y`. Passing the surrogate targets `y = z - delta`
therefore makes the inner kernel backpropagate the user's `delta`.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable

import numpy as np

from bpfast.arrays.samples import SampleView
from bpfast.kernels.protocol import Kernel
from bpfast.kernels.vectorised import apply_output_activation
from bpfast.network import Network


class CustomLossKernel:
    compiled_gradient = None

    def __init__(
        self,
        create_inner_kernel: Callable[[Network, SampleView], Kernel],
        network: Network,
        samples: SampleView,
    ) -> None:
        assert samples.loss is not None
        self.network, self.samples, self.loss = network, samples, samples.loss
        self.targets, self.weights = samples.get_targets_and_weights(network.sizes[-1])
        surrogate_targets = np.zeros((samples.X.shape[0], network.sizes[-1]), samples.dtype)
        inner_samples = samples._replace(y=surrogate_targets, loss=None)
        self.inner_kernel = create_inner_kernel(network.logit_network, inner_samples)
        self.targets_lock = threading.Lock()

    def compute_gradient(
        self, theta: np.ndarray, loss_scale: float, weight_decay: float
    ) -> tuple[float, np.ndarray]:
        z = self.inner_kernel.compute_outputs(theta)
        losses, delta = self.loss(z, self.targets)
        loss = float(np.einsum("i,i", self.weights, losses))
        if not math.isfinite(loss):  # a line search overshot, and will backtrack
            return math.inf, np.zeros_like(theta)
        inner_samples = self.inner_kernel.samples
        assert inner_samples.y is not None
        rows = slice(None) if inner_samples.row_indices is None else inner_samples.row_indices
        with self.targets_lock:
            inner_samples.y[rows] = z - delta
            _, gradient = self.inner_kernel.compute_gradient(theta, loss_scale, weight_decay)
        penalty = weight_decay / 2 * self.network.sum_squared_weights(theta)
        return loss_scale * loss + penalty, gradient

    def compute_outputs(self, theta: np.ndarray) -> np.ndarray:
        return apply_output_activation(self.network, self.inner_kernel.compute_outputs(theta))
