"""Mergeable column statistics. The data is read in blocks, and never modified."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from bpfast.arrays.samples import CACHED_ITEMS, Bounds, SampleView, is_sparse

OUTLIER_STD_RATIO = 5  # Values are outliers if removing them divides the deviation by this much.
MAX_NARROW_WIDTH = 40  # NumPy reduces rows shorter than this slowly, unless in column order.
MAX_SAFE_MAGNITUDE = 1e100  # Squares overflow or underflow far beyond this or its reciprocal.


class Moments(NamedTuple):
    """Weighted statistics of each column. Those of two sets of rows merge into those of both."""

    weight: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    mean_abs_deviation: np.ndarray  # From each block's own mean, so only approximate.
    low: np.ndarray
    high: np.ndarray
    is_binary: np.ndarray  # Whether the column holds only 0 and 1.

    @classmethod
    def from_block(
        cls, block: np.ndarray, weights: np.ndarray | None = None, bounds: Bounds | None = None
    ) -> Moments:
        """Count only the finite values within `bounds`."""
        weights = np.ones(len(block)) if weights is None else weights.astype(float, copy=False)
        if block.shape[1] < MAX_NARROW_WIDTH:
            block = np.asfortranarray(block)
        low, high = block.min(axis=0).astype(float), block.max(axis=0).astype(float)
        if bounds is None and np.isfinite(low).all() and np.isfinite(high).all():
            operands, weight = "i,ij", np.full(len(low), weights.sum())
            origin = block[weights.argmax()].astype(float)  # A constant column stays exact.
        else:
            is_counted = np.isfinite(block)
            if bounds is not None:
                is_counted &= (block >= bounds.low) & (block <= bounds.high)
            block = np.where(is_counted, block, np.nan)
            low, high = np.fmin.reduce(block, dtype=float), np.fmax.reduce(block, dtype=float)
            operands, weights, origin = "ij,ij", is_counted * weights[:, None], np.nan_to_num(low)
            block, weight = np.where(is_counted, block, origin), weights.sum(axis=0)
        is_binary = ~((low < 0) | (high > 1) | ((origin != 0) & (origin != 1)))
        if is_binary.any():
            is_binary &= ((block == 0) | (block == 1)).all(axis=0)
        deviations, unit = block - origin, _choose_units(low, high)
        if (unit != 1).any():
            deviations /= unit
        divisor = np.where(weight > 0, weight, 1)
        offset = np.einsum(f"{operands}->j", weights, deviations) / divisor
        deviations -= offset
        variance = np.einsum(f"{operands},ij->j", weights, deviations, deviations) / divisor
        absolute = np.einsum(f"{operands}->j", weights, np.abs(deviations, out=deviations))
        mean, std = origin + unit * offset, unit * np.sqrt(variance)
        return cls(weight, mean, std, unit * (absolute / divisor), low, high, is_binary)

    def merge(self, other: Moments) -> Moments:
        weight, difference = self.weight + other.weight, other.mean - self.mean
        divisor = np.where(weight > 0, weight, 1)
        own_fraction, other_fraction = self.weight / divisor, other.weight / divisor
        within = np.hypot(np.sqrt(own_fraction) * self.std, np.sqrt(other_fraction) * other.std)
        return Moments(
            weight,
            np.where(self.weight > 0, self.mean + difference * other_fraction, other.mean),
            np.hypot(within, difference * np.sqrt(own_fraction * other_fraction)),
            own_fraction * self.mean_abs_deviation + other_fraction * other.mean_abs_deviation,
            np.fmin(self.low, other.low),
            np.fmax(self.high, other.high),
            self.is_binary & other.is_binary,
        )


def _choose_units(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return a divisor for each column that keeps its squares finite and non-zero: usually 1."""
    magnitude = np.fmax(high, -low)
    is_tiny = (magnitude > 0) & (magnitude < 1 / MAX_SAFE_MAGNITUDE)
    return np.where(is_tiny | (magnitude > MAX_SAFE_MAGNITUDE), magnitude, 1.0)


def compute_moments(
    blocks: Iterable[tuple[np.ndarray, np.ndarray | None]], bounds: Bounds | None = None
) -> Moments:
    """Merge the moments of `blocks`, each of which is rows and their weights."""
    each = (Moments.from_block(block, weights, bounds) for block, weights in blocks)
    return functools.reduce(Moments.merge, each)


def compute_feature_moments(samples: SampleView, bounds: Bounds | None = None) -> Moments:
    """Return the moments of the untransformed features of the active rows."""
    if is_sparse(samples.X):
        return _compute_sparse_moments(samples, bounds)
    weights, blocks = samples.weights, samples.iterate_raw_blocks(CACHED_ITEMS)
    weighted = ((block, None if weights is None else weights[rows]) for rows, block in blocks)
    return compute_moments(weighted, bounds)


def _list_nonzeros(samples: SampleView) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the column index, the value and the weight of each non-zero of the active rows."""
    X = samples.select_active_rows(samples.X)
    assert is_sparse(X)
    weights = np.ones(samples.row_count)
    if samples.weights is not None:
        weights = samples.select_active_rows(samples.weights).astype(float)
    return X.indices.astype(np.intp), X.data.astype(float), weights.repeat(np.diff(X.indptr))


def _compute_sparse_moments(samples: SampleView, bounds: Bounds | None) -> Moments:
    """A column's zeros count as one value, which has all the weight that its non-zeros lack."""
    (columns, values, weights), width = _list_nonzeros(samples), samples.X.shape[1]
    zero_weight = samples.compute_total_weight() - np.bincount(columns, weights, width)
    zero_weight[np.bincount(columns, minlength=width) == samples.row_count] = 0
    if bounds is not None:
        is_counted = (values >= bounds.low[columns]) & (values <= bounds.high[columns])
        columns, values, weights = columns[is_counted], values[is_counted], weights[is_counted]
        zero_weight[(bounds.low > 0) | (bounds.high < 0)] = 0
    low, high = np.where(zero_weight > 0, 0.0, np.inf), np.where(zero_weight > 0, 0.0, -np.inf)
    np.minimum.at(low, columns, values)
    np.maximum.at(high, columns, values)
    weight = zero_weight + np.bincount(columns, weights, width)
    divisor, unit = np.where(weight > 0, weight, 1), _choose_units(low, high)
    mean = np.bincount(columns, weights * values, width) / divisor
    mean = np.where(low == high, low, mean)  # A constant column stays exact.
    deviations, zero_deviation = abs(values - mean[columns]) / unit[columns], abs(mean) / unit
    squares = zero_weight * zero_deviation**2 + np.bincount(columns, weights * deviations**2, width)
    absolute = zero_weight * zero_deviation + np.bincount(columns, weights * deviations, width)
    is_binary = np.bincount(columns, (values != 0) & (values != 1), width) == 0
    std = unit * np.sqrt(squares / divisor)
    return Moments(weight, mean, std, unit * (absolute / divisor), low, high, is_binary)


def compute_sigma_clipped_moments(
    moments: Moments, compute_within: Callable[[Bounds], Moments]
) -> Moments:
    """Exclude outliers: a few values, such as one -9999, that cause nearly all of the variance.

    `compute_within(bounds)` recomputes the moments from the values within `bounds`.
    """
    is_suspect = ~moments.is_binary
    while True:
        mean, std = moments.mean, moments.std
        max_deviation = np.fmax(moments.high - mean, mean - moments.low)
        # Normal data has a mean absolute deviation of 0.8 std, so it needs no second pass.
        is_suspect &= (max_deviation > 3 * std) & (moments.mean_abs_deviation < 0.65 * std)
        if not is_suspect.any():
            return moments
        clipped = compute_within(Bounds(mean - 3 * std, mean + 3 * std))
        is_suspect &= (clipped.std > 0) & (OUTLIER_STD_RATIO * clipped.std < std)
        pairs = zip(clipped, moments, strict=True)
        moments = Moments(*(np.where(is_suspect, new, old) for new, old in pairs))


def compute_feature_means(samples: SampleView) -> np.ndarray:
    """Return the weighted mean of each of the network's inputs, after the view's transform."""
    total_weight, width = samples.compute_total_weight(), samples.X.shape[1]
    if is_sparse(samples.X):
        (columns, values, weights), zeros = _list_nonzeros(samples), np.zeros(width)
        if (bounds := samples.bounds) is not None:
            zeros = zeros.clip(*bounds)
            values = values.clip(bounds.low[columns], bounds.high[columns]) - zeros[columns]
        means = zeros + np.bincount(columns, weights * values, width) / total_weight
    else:
        means = np.zeros(width if samples.feature_indices is None else len(samples.feature_indices))
        unscaled = samples._replace(scaling=None)
        for rows, block in samples.iterate_raw_blocks():
            block = unscaled.transform_block(block)
            if samples.weights is None:
                sums = np.einsum("ij->j", block, dtype=np.float64)
            else:
                sums = np.einsum("i,ij->j", samples.weights[rows], block, dtype=np.float64)
            means += sums / total_weight
    return means if samples.scaling is None else samples.scaling.transform(means)
