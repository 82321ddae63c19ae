"""Affine scalings, computed from moments."""

from __future__ import annotations

import numpy as np

from bpfast.arrays.moments import Moments
from bpfast.arrays.samples import Scaling


def fit_standard_scaling(moments: Moments, constant_factor: float = 0.0) -> Scaling:
    """Scale to mean 0 and variance 1. By default a constant column becomes 0 for any later value.

    A binary column is scaled as if 0 and 1 were equally frequent, since standardising a rare
    indicator would give it a very large value.
    """
    magnitude, std = abs(moments.mean), moments.std
    is_constant = std <= 4 * np.finfo(np.float64).eps * magnitude  # It varies only by rounding.
    std = np.where(is_constant, np.maximum(magnitude, 1), np.where(moments.is_binary, 0.5, std))
    return Scaling(moments.mean, np.where(is_constant, constant_factor, 1) / std)


def fit_mean_scaling(moments: Moments) -> Scaling:
    """Divide by the mean, without a shift, so that counts stay non-negative."""
    return Scaling(np.zeros_like(moments.mean), 1 / np.where(moments.mean > 0, moments.mean, 1))


def fit_max_abs_scaling(moments: Moments) -> Scaling:
    """Divide by the largest magnitude. Standardising sparse data would inflate rare features."""
    magnitude = np.maximum(moments.high, -moments.low)
    factor = np.divide(1, magnitude, out=np.zeros(len(magnitude)), where=magnitude > 0)
    return Scaling(np.zeros_like(factor), factor)


def create_pixel_scaling(white: float, width: int) -> Scaling | None:
    """Use one factor for all pixels, so that they keep their relative sizes."""
    return None if white == 1 else Scaling(np.zeros(width), np.full(width, 1 / white))
