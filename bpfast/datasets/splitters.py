"""Splitters, which return explicit train and test indices."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from bpfast.arrays.samples import SampleView, is_sparse

MIN_DISTINCT_ROWS = 12  # Fewer distinct rows are a factorial design, which new data will repeat.
MIN_FACTORIAL_REPEATS, MAX_FACTOR_LEVELS = 6, 10
SAMPLE_ROWS = 2000
MIN_TIME_SERIES_ROWS = 100
MIN_CONTINUOUS_VALUES = 21
# In a time series, the squared distance between adjacent rows is less than this fraction of that
# between any two rows.
MAX_NEIGHBOUR_DISTANCE = 0.3


class IndexSplit(NamedTuple):
    """Indices into the active rows of a `SampleView`."""

    train_indices: np.ndarray
    test_indices: np.ndarray

    @classmethod
    def from_mask(cls, is_test: np.ndarray) -> IndexSplit:
        return cls(np.flatnonzero(~is_test), np.flatnonzero(is_test))


class RowGroups(NamedTuple):
    """The rows that must be held out together, so that a test row is as new as future data."""

    first_duplicates: np.ndarray  # For each row, the index of the first row with equal features.
    is_time_series: bool = False


class GroupSplitter(NamedTuple):
    """Disjoint test sets of `test_fraction` each, which never divide a group.

    They are stratified by class or, for a time series, are contiguous blocks from the end.
    """

    test_fraction: float
    fold_count: int
    seed: int

    def split_rows(self, samples: SampleView, groups: RowGroups) -> list[IndexSplit]:
        fraction, folds = self.test_fraction, range(self.fold_count)
        if groups.is_time_series:
            ranks = np.unique(-groups.first_duplicates, return_inverse=True)[1]
            block_indices = (ranks + 0.5) / (ranks.max() + 1) // fraction
            return [IndexSplit.from_mask(block_indices == fold) for fold in folds]
        ranks = rank_groups_randomly(samples, groups.first_duplicates, self.seed)
        if (ranks.max() + 1) * min(fraction, 1 - fraction) < 1:  # One side would have no group.
            ranks = rank_groups_randomly(samples, np.arange(samples.row_count), self.seed)
        # Systematic sampling: hold out a rank if its interval of length `fraction` has an integer.
        starts = ((ranks + 0.5 - fold) * fraction for fold in folds)
        return [
            IndexSplit.from_mask(np.floor(start + fraction) > np.floor(start)) for start in starts
        ]


def split_stratified(samples: SampleView, fold_count: int, seed: int) -> list[IndexSplit]:
    """Stratified K-fold, in which each row is tested exactly once and duplicates are ignored."""
    ranks = rank_groups_randomly(samples, np.arange(samples.row_count), seed)
    return [IndexSplit.from_mask(ranks % fold_count == fold) for fold in range(fold_count)]


def rank_groups_randomly(samples: SampleView, group_ids: np.ndarray, seed: int) -> np.ndarray:
    """Return the rank of each row's group in a random order that is sorted by class."""
    _, first_rows, inverse = np.unique(group_ids, return_index=True, return_inverse=True)
    order = np.random.default_rng([seed, 2]).permutation(len(first_rows))
    if samples.y is not None and samples.y.ndim == 1:
        classes = samples.select_active_rows(samples.y)[first_rows]
        order = order[np.argsort(classes[order], kind="stable")]
    ranks = np.empty(len(order), np.int64)
    ranks[order] = np.arange(len(order))
    return ranks[inverse]


def hash_rows(samples: SampleView) -> np.ndarray:
    """Return a 64-bit hash of the features of each active row."""
    random = np.random.default_rng(0)
    odd_multipliers = random.integers(2**63, size=samples.X.shape[1]).astype(np.uint64) * 2 + 1

    def scramble_bits(values: np.ndarray) -> np.ndarray:
        bits = (values.astype(float) + 0.0).view(np.uint64)  # Adding 0.0 turns -0.0 into 0.0.
        return bits ^ bits >> 29 ^ bits >> 47

    if is_sparse(samples.X):
        X = samples.select_active_rows(samples.X)
        assert is_sparse(X)
        sums = np.cumsum(scramble_bits(X.data) * np.take(odd_multipliers, X.indices))
        return np.diff(np.concatenate([np.zeros(1, np.uint64), sums])[X.indptr])
    blocks = (block for _, block in samples.iterate_raw_blocks(2**16))
    return np.concatenate([np.einsum("ij,j->i", scramble_bits(b), odd_multipliers) for b in blocks])


def find_row_groups(samples: SampleView) -> RowGroups:
    _, first_rows, inverse = np.unique(hash_rows(samples), return_index=True, return_inverse=True)
    if _is_factorial(samples, first_rows):
        return RowGroups(np.arange(samples.row_count))
    may_be_series = samples.row_count >= MIN_TIME_SERIES_ROWS and not is_sparse(samples.X)
    return RowGroups(first_rows[inverse], may_be_series and _is_autocorrelated(samples))


def _count_distinct_values(rows: np.ndarray) -> np.ndarray:
    return 1 + np.count_nonzero(np.diff(np.sort(rows, axis=0), axis=0), axis=0)


def _is_factorial(samples: SampleView, distinct_rows: np.ndarray) -> bool:
    """A few discrete features have few combinations, so duplicates are no leak."""
    if len(distinct_rows) < MIN_DISTINCT_ROWS:
        return True
    if samples.row_count < MIN_FACTORIAL_REPEATS * len(distinct_rows) or is_sparse(samples.X):
        return False
    rows = samples.select_rows(distinct_rows[:SAMPLE_ROWS]).to_dense()
    return bool(_count_distinct_values(rows).max() <= MAX_FACTOR_LEVELS)


def _is_autocorrelated(samples: SampleView) -> bool:
    """A table that is only sorted, by a feature or by class, does not count. Nor does a grid."""
    count = min(SAMPLE_ROWS, samples.row_count - 1, 1 + 2**18 // samples.X.shape[1])
    indices = np.linspace(0, samples.row_count - 2, count).astype(int)
    rows = samples.select_rows(indices).to_dense().astype(float)
    steps = samples.select_rows(indices + 1).to_dense() - rows
    rising, falling = (steps > 0).mean(axis=0), (steps < 0).mean(axis=0)
    fluctuates = np.minimum(rising, falling) > 0.1 * (rising + falling)
    is_informative = fluctuates & (_count_distinct_values(rows) >= MIN_CONTINUOUS_VALUES)
    if not is_informative.any():
        return False
    order = np.random.default_rng(0).permutation(count)
    if samples.y is not None and samples.y.ndim == 1:  # Compare rows of the same class.
        order = order[
            np.argsort(samples.select_active_rows(samples.y)[indices][order], kind="stable")
        ]
    rows, steps = rows[:, is_informative], steps[:, is_informative]
    unit = np.ptp(rows, axis=0)  # It keeps the squares finite.
    near = np.square(steps / unit).mean(axis=0)
    ratios = near / np.square(np.diff(rows[order], axis=0) / unit).mean(axis=0)
    very_smooth_count = np.count_nonzero(ratios < MAX_NEIGHBOUR_DISTANCE / 5)
    return bool(np.median(ratios) < MAX_NEIGHBOUR_DISTANCE or very_smooth_count > 1)
