"""The interface of training examples, wherever they are stored."""

from __future__ import annotations

from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from bpfast.arrays.moments import Moments
from bpfast.arrays.samples import Bounds
from bpfast.datasets.splitters import GroupSplitter
from bpfast.distributed.partitions import Partitions
from bpfast.metrics.scorer import Scorer
from bpfast.network import Network
from bpfast.objective import NetworkCost
from bpfast.preprocessing.preprocessor import Preprocessor

# On a cluster, the indices of each partition stay on its worker.
RowIndices: TypeAlias = np.ndarray | Partitions[np.ndarray]


class Fold(NamedTuple):
    number: int
    train_indices: RowIndices
    test_indices: RowIndices


class ScorableSet(Protocol):
    def compute_checksum(self) -> int:
        """Return a CRC-32 of every feature, target and weight."""

    def create_scorer(
        self, network: Network, preprocessor: Preprocessor, threads: int | None
    ) -> Scorer: ...


class TrainingSet(ScorableSet, Protocol):
    """Validated examples that are not scaled yet, so that each fold can fit its own scaling."""

    @property
    def row_count(self) -> int: ...

    @property
    def total_weight(self) -> float: ...

    @property
    def dtype(self) -> np.dtype: ...

    def sample_rows(self) -> np.ndarray:
        """Return a few hundred evenly spaced rows of features."""

    def compute_feature_moments(self, bounds: Bounds | None = None) -> Moments: ...

    def compute_target_moments(self) -> Moments: ...

    def split_folds(self, splitter: GroupSplitter) -> list[Fold]: ...

    def select_rows(self, indices: RowIndices) -> TrainingSet: ...

    def create_objective(
        self, network: Network, preprocessor: Preprocessor, kernel: str, threads: int | None
    ) -> NetworkCost:
        """Return the cost function at λ = 0."""
