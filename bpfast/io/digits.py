"""The exercise's 5,000 digits."""

from __future__ import annotations

from importlib.resources import files

import numpy as np

from bpfast.errors import InputError
from bpfast.system.buffers import allocate_aligned

SIDE = 20
ORIGINAL_SIDE = 28


def downsample_images(images: np.ndarray) -> np.ndarray:
    """Resize 28x28 images to the course's 20x20, and flatten them in column-major order."""
    R = _build_bicubic_matrix()
    return (R @ images.transpose(0, 2, 1) @ R.T.copy()).reshape(len(images), -1)


def load_digits(zero: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Load the 5,000 handwritten digits of the exercise.

    Parameters
    ----------
    zero : {0, 10}, default=0
        The label of the digit 0. The course uses 10.

    Returns
    -------
    X : ndarray of shape (5000, 400)
        The 20x20 images, each flattened in column-major order.
    y : ndarray of shape (5000,)
        The labels.

    Examples
    --------
    >>> import bpfast
    >>> X, y = bpfast.load_digits()
    >>> X.shape, y.shape
    ((5000, 400), (5000,))
    """
    if zero not in (0, 10):
        raise InputError(f"zero must be 0 or 10, not {zero!r}")
    with files("bpfast.data").joinpath("digits.npz").open("rb") as file, np.load(file) as archive:
        images, labels = archive["images"], archive["labels"].astype(np.int64)
    X = allocate_aligned(len(images) * SIDE**2, np.dtype(float)).reshape(len(images), -1)
    for start in range(0, len(X), 100):  # Blocks of this size fit in the CPU cache.
        X[start : start + 100] = downsample_images(images[start : start + 100] / 255)
    return X, np.where(labels == 0, zero, labels)


def _build_bicubic_matrix() -> np.ndarray:
    """Return MATLAB's antialiased bicubic resize along one axis. Positions are 1-based."""
    scale = SIDE / ORIGINAL_SIDE
    centres = np.arange(1, SIDE + 1)[:, None] / scale + (1 - 1 / scale) / 2
    taps = np.floor(centres - 2 / scale).astype(int) + np.arange(8)
    d = abs(scale * (centres - taps))
    near, far = 1.5 * d**3 - 2.5 * d**2 + 1, -0.5 * d**3 + 2.5 * d**2 - 4 * d + 2
    weights = np.where(d <= 1, near, np.where(d <= 2, far, 0))
    R = np.zeros((SIDE, ORIGINAL_SIDE))
    indices = np.arange(SIDE)[:, None], taps.clip(1, ORIGINAL_SIDE) - 1
    np.add.at(R, indices, weights / weights.sum(axis=1, keepdims=True))
    return R
