"""Three implementations of backpropagation's steps 1-5, with one interface."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

    from bpfast.arrays.samples import SampleView
    from bpfast.kernels.protocol import Kernel
    from bpfast.kernels.tiled.inference import PerExampleEvaluator
    from bpfast.network import Network

_KERNEL_MODULES = {"tiled": "tiled.kernel", "loop": "loop", "vectorised": "vectorised"}
KERNEL_NAMES = tuple(_KERNEL_MODULES)


def create_kernel(
    name: str, network: Network, samples: SampleView, threads: int | None = None
) -> Kernel:
    """Import the kernel `name` lazily, and bind it to `network` and `samples`."""
    if samples.loss is not None:
        from bpfast.kernels.custom_loss import CustomLossKernel

        create_inner_kernel = functools.partial(create_kernel, name, threads=threads)
        return CustomLossKernel(create_inner_kernel, network, samples)
    module = importlib.import_module(f"{__name__}.{_KERNEL_MODULES[name]}")
    return module.Kernel(network, samples, threads)


def create_gauss_newton_function(
    name: str, network: Network, samples: SampleView, threads: int | None
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from `theta` to the Gauss-Newton matrix `J'J`, summed over `samples`."""
    from bpfast.arrays.samples import is_sparse
    from bpfast.kernels import vectorised

    if name != "tiled" or is_sparse(samples.X):
        return functools.partial(vectorised.compute_gauss_newton_matrix, network, samples)
    from bpfast.kernels.tiled.gauss_newton import GaussNewtonKernel

    return GaussNewtonKernel(network, samples, threads)


def create_evaluator(
    network: Network, samples: SampleView, threads: int | None = None
) -> PerExampleEvaluator:
    """Create a per-example evaluator. Like `create_kernel`, this imports Numba lazily."""
    from bpfast.kernels.tiled.inference import PerExampleEvaluator

    return PerExampleEvaluator(network, samples, threads)
