"""Piecewise-linear encoding on quantile bins, which lets a network learn thresholds."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bpfast.arrays.moments import Moments
from bpfast.arrays.samples import Bounds, Scaling
from bpfast.preprocessing.columns import is_frequently_missing
from bpfast.preprocessing.preprocessor import Preprocessor

MAX_BINS_PER_FEATURE = 16
MAX_TOTAL_BINS = 300  # A wide table gets fewer bins for each feature.
MAX_UNBINNED_VALUES = 4
CLIP_DEVIATIONS = 4.0  # The linear input is clipped this many robust deviations from the median.
NORMAL_IQR = 1.35  # The interquartile range of a normal distribution, in standard deviations.
LINEAR_SCALE = 0.5  # The linear input's change for one deviation.
BIN_SCALE = 1.6  # The norm of a feature's binned inputs, from its minimum to its maximum.
BINARY_SCALE = 0.7  # A two-valued input's change between its values.
MIN_STEP_WIDTH = 1e-4  # Of the steps around the fill value, in deviations.


class _Input(NamedTuple):
    feature_index: int
    shift: float
    factor: float
    low: float = -np.inf
    high: float = np.inf


def fit_piecewise_linear_encoding(preprocessor: Preprocessor, sample: np.ndarray) -> Preprocessor:
    """Give each feature one clipped linear input, and one input for each of its quantile bins.

    `sample` is rows of the untransformed feature matrix.
    """
    assert preprocessor.scaling is not None
    schema, sorted_features = preprocessor.schema, np.sort(sample.T.astype(float), axis=1)
    distinct_counts = 1 + np.count_nonzero(np.diff(sorted_features), axis=1)
    binned_count = max(1, int((distinct_counts > MAX_UNBINNED_VALUES).sum()))
    bin_count = min(MAX_BINS_PER_FEATURE, MAX_TOTAL_BINS // binned_count)
    fill_values = schema.fill_values if schema else np.full(preprocessor.width, np.nan)
    inputs = []
    for index, values in enumerate(sorted_features):
        if distinct_counts[index] <= 2:
            shift, factor = preprocessor.scaling.shift[index], preprocessor.scaling.factor[index]
            span = values[-1] - values[0]  # It is 0 for a rare category that the sample lacks.
            inputs.append(_Input(index, shift, BINARY_SCALE / span if span else factor / 2))
            continue
        lower_quartile, median, upper_quartile = values[len(values) * np.arange(1, 4) // 4]
        deviation = max((upper_quartile - lower_quartile) / NORMAL_IQR, _compute_std(values) / 3)
        low, high = median - CLIP_DEVIATIONS * deviation, median + CLIP_DEVIATIONS * deviation
        inputs.append(
            _Input(index, values.clip(low, high).mean(), LINEAR_SCALE / deviation, low, high)
        )
        bins = []
        if distinct_counts[index] > MAX_UNBINNED_VALUES and bin_count > 1:
            ranks = (len(values) - 1) * np.arange(bin_count + 1) // bin_count
            bins = list(pairwise(np.unique(values[ranks])))
        bins += _create_missing_value_steps(values, fill_values[index], deviation)
        for low, high in bins:
            factor = BIN_SCALE / np.sqrt(len(bins)) / (high - low)
            inputs.append(_Input(index, values.clip(low, high).mean(), factor, low, high))
    indices, shifts, factors, lows, highs = map(np.array, zip(*inputs, strict=True))
    scaling, bounds = Scaling(shifts, factors), Bounds(lows, highs)
    return replace(preprocessor, feature_indices=indices, scaling=scaling, bounds=bounds)


def _compute_std(values: np.ndarray) -> float:
    return float(Moments.from_block(values[:, None]).std[0])


def _create_missing_value_steps(
    values: np.ndarray, fill: float, deviation: float
) -> list[tuple[float, float]]:
    """Return a narrow bin on each side of `fill`. Their difference indicates a missing value."""
    observed = values[values != fill]
    if not is_frequently_missing(len(values) - len(observed), len(values)):
        return []
    if not observed[0] < fill < observed[-1]:
        return []
    distance = max(
        abs(observed - fill).min(), MIN_STEP_WIDTH * deviation, 16 * np.spacing(abs(fill))
    )
    return [
        (fill - 0.6 * distance, fill - 0.3 * distance),
        (fill + 0.3 * distance, fill + 0.6 * distance),
    ]
