"""Memory that compiled code works in."""

from __future__ import annotations

import ctypes

import numpy as np

CACHE_LINE = 64


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def get_address(array: np.ndarray | None) -> int:
    """Of a contiguous array, or 0 for None."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):  # it is read-only or empty. This way takes three times as long
        return 0 if array is None else array.ctypes.data


def allocate_aligned(count: int, dtype: np.dtype) -> np.ndarray:
    """An array that starts on a cache line, since a vector that straddles two costs double."""
    return _align_array(np.empty(count + CACHE_LINE, dtype))


def allocate_aligned_zeros(count: int, dtype: np.dtype) -> np.ndarray:
    return _align_array(np.zeros(count + CACHE_LINE, dtype))


def _align_array(raw: np.ndarray) -> np.ndarray:
    skip = -get_address(raw) % CACHE_LINE // raw.itemsize
    return raw[skip : skip - CACHE_LINE]
