"""A user-defined loss function, adapted to the network's scaled targets."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bpfast.errors import InputError

# Maps the last layer's `z` and the targets to each row's loss and to step 2's delta.
LossFunction = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


class CustomLoss(NamedTuple):
    """Calls `function` in the user's units. The network's units are `(y - shift) * factor`."""

    function: LossFunction
    shift: np.ndarray | float = 0.0
    factor: np.ndarray | float = 1.0
    normalizer: float = 1.0  # Divides the loss, so that λ means the same in any units.

    @classmethod
    def from_scaling(
        cls, function: LossFunction, shift: np.ndarray, factor: np.ndarray
    ) -> CustomLoss:
        """Normalise the loss so that an error of one standard deviation gives a delta of 1."""
        z = np.outer([-1.0, 1.0], np.ones(len(shift)))
        _, delta = cls(function, shift, factor)(z, np.zeros_like(z))
        return cls(function, shift, factor, float(abs(delta).mean()) or 1.0)

    def __call__(self, z: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not callable(self.function):
            raise InputError(f"loss must be a function of z and y, not {self.function!r}")
        z, y = (values.astype(float) / self.factor + self.shift for values in (z, y))
        with np.errstate(all="ignore"):
            result = self.function(z, y)
        shapes = [np.shape(array) for array in result] if isinstance(result, tuple | list) else []
        if shapes != [z.shape[:1], z.shape]:
            raise InputError(
                f"for z of shape {z.shape}, loss must return each row's loss and the delta, of "
                f"shapes {z.shape[:1]} and {z.shape}, not {shapes or type(result).__name__}"
            )
        losses, delta = (np.asarray(array, float) for array in result)
        if np.isnan(losses).any() or np.isnan(delta).any():
            row = (np.isnan(losses) | np.isnan(delta).any(axis=1)).argmax()
            raise InputError(f"loss returned NaN for z = {z[row]} and y = {y[row]}")
        return losses / self.normalizer, delta / (self.factor * self.normalizer)
