"""Properties of the fold indices, on which every held-out score depends."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bpfast.arrays.samples import SampleView
from bpfast.datasets.splitters import GroupSplitter, RowGroups, find_row_groups, split_stratified

SEEDS = st.integers(0, 999)
FOLD_COUNTS = st.integers(2, 10)
GROUP_COUNTS = st.integers(20, 200)
CLASS_COUNT = 3


def make_samples(group_count, seed, max_repeats=1):
    """Return shuffled rows with imbalanced classes, and each row's group of duplicates."""
    rng = np.random.default_rng(seed)
    repeat_counts = rng.integers(1, max_repeats + 1, group_count)
    group_ids = rng.permutation(np.arange(group_count).repeat(repeat_counts))
    X = rng.normal(size=(group_count, 4))
    y = rng.choice(CLASS_COUNT, group_count, p=[0.6, 0.3, 0.1]).astype(np.int32)
    return SampleView(X[group_ids], X.dtype, y[group_ids]), group_ids


def assert_valid_folds(folds, row_count):
    """Each fold partitions the rows into two non-empty sets, and no row is tested twice."""
    for train_indices, test_indices in folds:
        assert len(train_indices) > 0 and len(test_indices) > 0
        assert sorted([*train_indices, *test_indices]) == list(range(row_count))
    assert count_test_occurrences(folds, row_count).max() == 1


def count_test_occurrences(folds, row_count):
    return np.bincount(np.concatenate([fold.test_indices for fold in folds]), minlength=row_count)


def assert_stratified(folds, y, test_fraction):
    expected_counts = test_fraction * np.bincount(y, minlength=CLASS_COUNT)
    for fold in folds:
        test_counts = np.bincount(y[fold.test_indices], minlength=CLASS_COUNT)
        assert abs(test_counts - expected_counts).max() <= 1


@given(GROUP_COUNTS, FOLD_COUNTS, SEEDS)
def test_k_fold_tests_each_row_once_and_keeps_duplicates_together(group_count, fold_count, seed):
    samples, group_ids = make_samples(group_count, seed, max_repeats=4)
    splitter = GroupSplitter(1 / fold_count, fold_count, seed)
    folds = splitter.split_rows(samples, find_row_groups(samples))
    assert len(folds) == fold_count
    assert_valid_folds(folds, samples.row_count)
    assert count_test_occurrences(folds, samples.row_count).min() == 1
    for train_indices, test_indices in folds:
        assert set(group_ids[train_indices]).isdisjoint(group_ids[test_indices])


@given(GROUP_COUNTS, st.integers(1, 3), st.sampled_from([0.1, 0.15, 0.2, 0.3]), SEEDS)
def test_folds_are_stratified_at_any_test_fraction(row_count, fold_count, test_fraction, seed):
    samples, _ = make_samples(row_count, seed)
    splitter = GroupSplitter(test_fraction, fold_count, seed)
    folds = splitter.split_rows(samples, find_row_groups(samples))
    assert_valid_folds(folds, row_count)
    assert_stratified(folds, samples.y, test_fraction)


@given(GROUP_COUNTS, FOLD_COUNTS, SEEDS)
def test_split_stratified_tests_each_row_once(group_count, fold_count, seed):
    samples, _ = make_samples(group_count, seed, max_repeats=4)
    folds = split_stratified(samples, fold_count, seed)
    assert_valid_folds(folds, samples.row_count)
    assert count_test_occurrences(folds, samples.row_count).min() == 1
    assert_stratified(folds, samples.y, 1 / fold_count)


@given(GROUP_COUNTS, FOLD_COUNTS, st.integers(1, 3))
def test_time_series_folds_are_contiguous_blocks_from_the_end(step_count, fold_count, repeats):
    row_count = step_count * repeats
    samples, _ = make_samples(row_count, seed=0)
    first_duplicates = np.arange(row_count) // repeats * repeats
    groups = RowGroups(first_duplicates, is_time_series=True)
    folds = GroupSplitter(1 / fold_count, fold_count, seed=0).split_rows(samples, groups)
    assert_valid_folds(folds, row_count)
    chronological_indices = np.concatenate([fold.test_indices for fold in reversed(folds)])
    assert chronological_indices.tolist() == list(range(row_count))
    for train_indices, test_indices in folds:
        assert abs(len(test_indices) - row_count / fold_count) <= repeats
        assert set(first_duplicates[train_indices]).isdisjoint(first_duplicates[test_indices])


@pytest.mark.parametrize("seed", range(3))
def test_random_walk_is_a_time_series_unless_shuffled(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(500, 3)).cumsum(axis=0)
    assert find_row_groups(SampleView(X, X.dtype)).is_time_series
    assert not find_row_groups(SampleView(rng.permutation(X), X.dtype)).is_time_series


def test_seed_determines_the_folds():
    samples, _ = make_samples(100, seed=0)
    groups = find_row_groups(samples)

    def get_test_indices(seed):
        return GroupSplitter(0.2, 1, seed).split_rows(samples, groups)[0].test_indices.tolist()

    assert get_test_indices(0) == get_test_indices(0)
    assert get_test_indices(0) != get_test_indices(1)
