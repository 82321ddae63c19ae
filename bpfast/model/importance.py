"""Permutation importance: the increase in the loss when one column is shuffled."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bpfast import progress
from bpfast.arrays.samples import Inputs, SampleView
from bpfast.datasets.dataset import Dataset
from bpfast.ensemble import BatchPredictor
from bpfast.errors import InputError, require_count
from bpfast.model.model import Model

MAX_ROWS = 50_000  # That are scored for each column, over all repeats.
MAX_ITEMS = 2**23  # In those rows.
MAX_COLUMNS = 5000


def importance(
    model: Model, X: Inputs | Dataset, y: Inputs | None = None, *, repeats: int = 5, seed: int = 0
) -> dict[str, float]:
    """Compute the permutation importance of each source column.

    Parameters
    ----------
    model : Model
    X : array_like, data frame or Dataset
        Examples that the model was not trained on. A categorical column is shuffled as a whole.
    y : array_like, optional
        It is not needed if `X` holds the model's target.
    repeats : int, default 5
        The permutations of each column. Large data gets fewer, and then a sample of its rows.
    seed : int, default 0

    Returns
    -------
    dict
        The increase in the mean loss for each column, largest first.

    Examples
    --------
    >>> import numpy as np, bpfast
    >>> X = np.random.default_rng(0).normal(size=(200, 3))
    >>> model = bpfast.train(X[:100], X[:100, 1], lam=0.1)
    >>> next(iter(bpfast.importance(model, X[100:], X[100:, 1])))
    '1'
    """
    require_count("repeats", repeats, 1)
    require_count("seed", seed, 0)
    samples = model.transform_labelled(X, y, skips_unknown=True)
    sample = draw_sample(model, samples, repeats * samples.row_count, seed)
    return _sort_importances(model, _compute_loss_increases(sample))


class PermutationSample(NamedTuple):
    """A private copy of some examples, and how often to permute each of its columns."""

    model: Model
    samples: SampleView
    repeats: int
    random: np.random.Generator


class DeferredImportances(Mapping[str, float]):
    """The mean importances over several samples. They are computed when they are first read."""

    def __init__(self, samples: Sequence[PermutationSample]) -> None:
        self._samples, self._lock = samples, threading.Lock()
        self._importances: dict[str, float] = {}

    def _get_importances(self) -> dict[str, float]:
        with self._lock:
            if self._samples:
                increases = np.mean(list(map(_compute_loss_increases, self._samples)), axis=0)
                self._importances = _sort_importances(self._samples[0].model, increases)
                self._samples = ()
        return self._importances

    def __getitem__(self, column: str) -> float:
        return self._get_importances()[column]

    def __iter__(self) -> Iterator[str]:
        return iter(self._get_importances())

    def __len__(self) -> int:
        return len(self._get_importances())

    def __reduce__(self) -> tuple:
        return dict, (self._get_importances(),)


def _sort_importances(model: Model, increases: np.ndarray) -> dict[str, float]:
    pairs = zip(model.encoding.column_features, increases.tolist(), strict=True)
    return dict(sorted(pairs, key=lambda pair: -pair[1]))


def draw_sample(model: Model, samples: SampleView, row_count: int, seed: int) -> PermutationSample:
    """Copy up to `row_count` rows of `samples`. Fewer rows will be permuted several times."""
    columns, random = model.encoding.column_features, np.random.default_rng([seed, 4])
    if len(columns) > MAX_COLUMNS:
        raise InputError(f"importance takes up to {MAX_COLUMNS:,} columns, not {len(columns):,}")
    row_count = min(row_count, MAX_ROWS, max(200, MAX_ITEMS // model.encoding.width))
    distinct_count = min(row_count, samples.row_count)
    indices = np.sort(random.choice(samples.row_count, distinct_count, replace=False))
    rows = _copy_rows(samples, indices)
    return PermutationSample(model, rows, row_count // distinct_count, random)


def _copy_rows(samples: SampleView, indices: np.ndarray) -> SampleView:
    samples = samples.select_rows(indices)
    assert samples.y is not None
    X, y = samples.to_dense(), samples.select_active_rows(samples.y)
    weights = None if samples.weights is None else samples.select_active_rows(samples.weights)
    return samples._replace(X=X, y=y, weights=weights, row_indices=None)


def _compute_loss_increases(sample: PermutationSample) -> np.ndarray:
    """Return the increase in the mean loss for each source column."""
    model, samples, repeats, random = sample
    permutation = np.concatenate([random.permutation(samples.row_count) for _ in range(repeats)])
    samples = _copy_rows(samples, np.tile(np.arange(samples.row_count), repeats))
    X, columns = np.asarray(samples.X), model.encoding.column_features
    predictor, total_weight = BatchPredictor(samples, model.threads), samples.compute_total_weight()

    def compute_loss() -> float:
        batches = predictor.iterate_batches(model.ensemble)  # It reads `X` in place.
        return sum(batch.losses.sum(dtype=float) for batch in batches) / total_weight

    base_loss, increases = compute_loss(), np.zeros(len(columns))
    with progress.show_progress("Shuffling column") as status:
        for index, features in enumerate(columns.values()):
            status.detail = f"{index + 1} of {len(columns)}"
            original = X[:, features].copy()
            X[:, features] = original.take(permutation, axis=0)
            increases[index] = compute_loss() - base_loss
            X[:, features] = original
    return increases
