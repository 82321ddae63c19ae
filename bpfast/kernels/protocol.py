"""The interface that the three kernels share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import numpy as np

    from bpfast.arrays.samples import SampleView


class CompiledGradient(Protocol):
    """A kernel that compiled code can call. Its samples must fit in a single driver call."""

    multiply_add_count: int  # per gradient evaluation: row count times weight count

    def get_pass_table(self, worker_count: int) -> int:
        """Return the address of an array with one `PASS_DTYPE` record per worker."""


class Kernel(Protocol):
    """A network bound to samples. `theta` must be contiguous, and of the right length and dtype."""

    samples: SampleView

    @property
    def compiled_gradient(self) -> CompiledGradient | None: ...

    def compute_gradient(
        self, theta: np.ndarray, loss_scale: float, weight_decay: float
    ) -> tuple[float, np.ndarray]:
        """Return the cost and gradient. In step 5, `loss_scale` is 1/m and `weight_decay` λ/m."""

    def compute_outputs(self, theta: np.ndarray) -> np.ndarray:
        """Return the output layer's activations, one row per example."""
