"""Training and validation examples in this process: in memory, or mapped from a file."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from bpfast.arrays.moments import Moments, compute_feature_moments
from bpfast.arrays.samples import Bounds, Inputs, SampleView, is_sparse
from bpfast.arrays.validation import (
    attach_targets,
    attach_weights,
    create_sample_view,
    require_feature_count,
    require_finite,
    require_target_count,
    require_targets_in_range,
)
from bpfast.datasets.dataset import Dataset
from bpfast.datasets.splitters import GroupSplitter, RowGroups, find_row_groups, hash_rows
from bpfast.datasets.training_set import Fold, RowIndices
from bpfast.metrics.scorer import LocalScorer
from bpfast.network import Network, Output
from bpfast.objective import Objective
from bpfast.preprocessing.conversion import convert_features
from bpfast.preprocessing.images import sample_dense_rows
from bpfast.preprocessing.preprocessor import LabelledSamples, Preprocessor

MAX_MATERIALIZED_ITEMS = 2**24  # Up to this many inputs are transformed once, not in every pass.


@dataclass(frozen=True, eq=False)
class LocalTrainingSet:
    samples: SampleView  # Untransformed. For a regression, its `y` is None.
    continuous_targets: np.ndarray | None  # A regression's `y`, unscaled and in its own precision.
    # Transformed copies of `samples.X`, by preprocessor and dtype. All subsets share them.
    _matrices: dict[tuple, np.ndarray] = field(default_factory=dict)

    @classmethod
    def from_dataset(
        cls,
        data: Dataset,
        preprocessor: Preprocessor,
        output: Output,
        dtype: DTypeLike | None,
        class_weights: np.ndarray | None,
        weight_unit: float,
    ) -> LocalTrainingSet | None:
        """Divide the weights by `weight_unit`, and select the rows whose weight is not zero."""
        assert data.y is not None
        schema, encoder = preprocessor.schema, replace(preprocessor.targets, scaling=None)
        samples = create_sample_view(convert_features(data.get_features(schema), schema), dtype)
        require_feature_count(preprocessor.width, samples)
        require_target_count(samples.row_count, data.y)
        require_finite(samples)
        weights = None if data.weights is None else data.weights / weight_unit
        if weights is not None and not weights.any():
            return None
        y = data.y if weights is None else _replace_unweighted_targets(data.y, weights)
        y = encoder.encode_known(y)
        if class_weights is not None:
            weights = class_weights[y] if weights is None else class_weights[y] * weights
        samples = attach_weights(samples, weights)
        if weights is not None and not weights.all():
            samples = samples.select_rows(np.flatnonzero(weights))
        if y.ndim == 2 and preprocessor.loss_function is None:
            require_targets_in_range(y, output)
        if encoder.is_regression:
            return cls(samples, y) if samples.row_count else None
        y = np.ascontiguousarray(y, np.int32 if y.ndim == 1 else samples.dtype)
        return cls(samples._replace(y=y), None) if samples.row_count else None

    def __sizeof__(self) -> int:  # As for `Dataset`.
        return getattr(self.samples.X, "nbytes", 0)

    @property
    def row_count(self) -> int:
        return self.samples.row_count

    @property
    def total_weight(self) -> float:
        return self.samples.compute_total_weight()

    @property
    def dtype(self) -> np.dtype:
        return self.samples.dtype

    def compute_checksum(self) -> int:
        samples = self.samples
        return _compute_checksum(
            [samples.X, samples.y, samples.weights, samples.row_indices, self.continuous_targets]
        )

    def sample_rows(self) -> np.ndarray:
        return sample_dense_rows(self.samples)

    def compute_feature_moments(self, bounds: Bounds | None = None) -> Moments:
        return compute_feature_moments(self.samples, bounds)

    def compute_target_moments(self) -> Moments:
        assert self.continuous_targets is not None
        samples = self.samples
        weights = None if samples.weights is None else samples.select_active_rows(samples.weights)
        return Moments.from_block(samples.select_active_rows(self.continuous_targets), weights)

    @cached_property
    def groups(self) -> RowGroups:
        return find_row_groups(self.samples)

    def split_folds(self, splitter: GroupSplitter) -> list[Fold]:
        splits = splitter.split_rows(self.samples, self.groups)
        return [Fold(number, *split) for number, split in enumerate(splits)]

    def select_rows(self, indices: RowIndices) -> LocalTrainingSet:
        assert isinstance(indices, np.ndarray)
        return replace(self, samples=self.samples.select_rows(indices))

    def merge_duplicates(self) -> LocalTrainingSet:
        """Keep each distinct example once, with the weight of all its copies, in a fixed order."""
        samples = self.samples
        y = samples.y if self.continuous_targets is None else self.continuous_targets
        assert y is not None
        # 53 bits of the hash are exact in float64.
        keys = np.column_stack([hash_rows(samples) >> 11, samples.select_active_rows(y)]).astype(
            float
        )
        _, first_rows, inverse = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        weights = None if samples.weights is None else samples.select_active_rows(samples.weights)
        distinct, totals = samples.select_rows(first_rows), np.zeros(samples.X.shape[0], self.dtype)
        totals[distinct.row_indices] = np.bincount(inverse.ravel(), weights)
        return replace(self, samples=distinct._replace(weights=totals))

    def create_view(
        self, network: Network, preprocessor: Preprocessor, dtype: np.dtype | None = None
    ) -> SampleView:
        """Return the network's inputs and scaled targets, in `dtype` if given."""
        samples = preprocessor.attach_transform(self.samples.cast_to(dtype or self.dtype))
        samples = samples._replace(loss=preprocessor.loss)
        if self.continuous_targets is None:
            return samples
        return attach_targets(
            samples, preprocessor.targets.encode(self.continuous_targets), network
        )

    def create_materialized_view(
        self, network: Network, preprocessor: Preprocessor, dtype: np.dtype
    ) -> SampleView:
        """Like `create_view`, but with the transform already applied if the data is small."""
        view = self.create_view(network, preprocessor, dtype)
        if not can_materialize(all_rows := view._replace(row_indices=None), network):
            return view
        if (key := (preprocessor, dtype)) not in self._matrices:
            self._matrices[key] = all_rows.materialize_rows().X
        return view._replace(X=self._matrices[key], scaling=None, bounds=None, feature_indices=None)

    def create_objective(
        self, network: Network, preprocessor: Preprocessor, kernel: str, threads: int | None
    ) -> Objective:
        return Objective.from_samples(
            network, self.create_view(network, preprocessor), 0, kernel, threads
        )

    def create_scorer(
        self, network: Network, preprocessor: Preprocessor, threads: int | None
    ) -> LocalScorer:
        labelled = LabelledSamples(self.create_view(network, preprocessor))
        return LocalScorer(labelled, preprocessor.targets, threads)


def can_materialize(samples: SampleView, network: Network) -> bool:
    item_count = samples.row_count * network.sizes[0]
    return item_count <= MAX_MATERIALIZED_ITEMS and not is_sparse(samples.X)


def _replace_unweighted_targets(y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A row of zero weight may hold any target, even a label that is not among the classes."""
    y = y.copy()
    y[weights == 0] = y[weights.argmax()]
    return y


def _compute_checksum(arrays: Iterable[Inputs | None]) -> int:
    checksum = 0
    for array in arrays:
        if is_sparse(array):
            checksum ^= _compute_checksum([array.data, array.indices, array.indptr])
        elif array is not None:
            checksum = zlib.crc32(np.ascontiguousarray(array).data.cast("B"), checksum)
    return checksum


class ValidationSet:
    """The user's own validation examples. Their labels need not be among the training classes."""

    def __init__(self, data: Dataset, preprocessor: Preprocessor, dtype: np.dtype) -> None:
        assert data.y is not None
        features = convert_features(data.get_features(preprocessor.schema), preprocessor.schema)
        samples = create_sample_view(features, dtype)
        require_feature_count(preprocessor.width, samples)
        require_finite(samples)
        self.X, self.y, self.dtype = samples.X, data.y, dtype

    def compute_checksum(self) -> int:
        return _compute_checksum([self.X, np.frombuffer(self.y.tobytes(), np.uint8)])

    def create_scorer(
        self, network: Network, preprocessor: Preprocessor, threads: int | None
    ) -> LocalScorer:
        labelled = preprocessor.transform_labelled(self.X, self.y, None, network, self.dtype)
        if not labelled.known.row_count:
            raise preprocessor.targets.create_unknown_labels_error(labelled.unknown_labels)
        return LocalScorer(labelled, preprocessor.targets, threads)
