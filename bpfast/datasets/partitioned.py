"""Training examples on a cluster. Each partition is a `LocalTrainingSet`, and only sums travel."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable
from functools import cached_property, partial
from typing import NoReturn, Self

import numpy as np

from bpfast.arrays.moments import Moments
from bpfast.arrays.samples import Bounds
from bpfast.datasets.local import LocalTrainingSet
from bpfast.datasets.splitters import GroupSplitter
from bpfast.datasets.training_set import Fold, RowIndices
from bpfast.distributed.partitions import Partitions
from bpfast.ensemble import Ensemble
from bpfast.errors import DistributedDataError
from bpfast.metrics.accumulator import MetricAccumulator
from bpfast.metrics.scorer import Scorer
from bpfast.network import Network
from bpfast.objective import Objective
from bpfast.preprocessing.images import SAMPLE_ROWS
from bpfast.preprocessing.preprocessor import Preprocessor


class PartitionedTrainingSet:
    def __init__(self, partitions: Partitions[LocalTrainingSet]) -> None:
        self.partitions = partitions
        totals = partitions.map_reduce(_summarize_partition, _add_tuples)
        self.row_count, self.total_weight, float64_count = totals
        self.dtype = np.dtype(np.float64 if float64_count else np.float32)

    def compute_checksum(self) -> int:
        return self.partitions.map_reduce(LocalTrainingSet.compute_checksum, operator.add) % 2**32

    def sample_rows(self) -> np.ndarray:
        return self.partitions.map_reduce(LocalTrainingSet.sample_rows, _merge_row_samples)

    def compute_feature_moments(self, bounds: Bounds | None = None) -> Moments:
        compute = LocalTrainingSet.compute_feature_moments
        return self.partitions.map_reduce(compute, Moments.merge, bounds)

    def compute_target_moments(self) -> Moments:
        return self.partitions.map_reduce(LocalTrainingSet.compute_target_moments, Moments.merge)

    def split_folds(self, splitter: GroupSplitter) -> list[Fold]:
        folds = self.partitions.map_partitions(LocalTrainingSet.split_folds, splitter)
        return [
            Fold(
                number,
                folds.map_partitions(_get_fold_field, number, "train_indices"),
                folds.map_partitions(_get_fold_field, number, "test_indices"),
            )
            for number in range(splitter.fold_count)
        ]

    def select_rows(self, indices: RowIndices) -> PartitionedTrainingSet:
        assert isinstance(indices, Partitions)
        return PartitionedTrainingSet(self.partitions.map_pairs(_select_rows, indices))

    def create_objective(
        self, network: Network, preprocessor: Preprocessor, kernel: str, threads: int | None
    ) -> PartitionedObjective:
        create = LocalTrainingSet.create_objective
        objectives = self.partitions.map_partitions(create, network, preprocessor, kernel, 1)
        return PartitionedObjective(self, network, kernel, objectives)

    def create_scorer(
        self, network: Network, preprocessor: Preprocessor, threads: int | None
    ) -> Scorer:
        def score_ensemble(ensemble: Ensemble, includes_ranks: bool = False) -> MetricAccumulator:
            arguments = preprocessor, ensemble, includes_ranks
            return self.partitions.map_reduce(_score_partition, MetricAccumulator.merge, *arguments)

        return score_ensemble


class PartitionedObjective:
    """Each call sends the weights to the workers, and sums their partial costs and gradients."""

    compiled_gradient = None

    def __init__(
        self,
        training_set: PartitionedTrainingSet,
        network: Network,
        kernel: str,
        objectives: Partitions[Objective],
    ) -> None:
        self.network, self.kernel, self.objectives, self.lam = network, kernel, objectives, 0.0
        self.total_weight, self.row_count = training_set.total_weight, training_set.row_count
        self.dtype = training_set.dtype
        self.threads: int | None = None

    @property
    def samples(self) -> NoReturn:
        raise DistributedDataError

    @cached_property
    def input_means(self) -> np.ndarray:
        return self.objectives.map_reduce(_sum_inputs, operator.add) / self.total_weight

    def __call__(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        arguments = theta.copy(), self.total_weight, self.lam
        return self.objectives.map_reduce(Objective.compute_partial_cost, _add_tuples, *arguments)

    def create_gauss_newton_function(self) -> Callable[[np.ndarray], np.ndarray]:
        return partial(self.objectives.map_reduce, _compute_gauss_newton_matrix, operator.add)

    def replace_lambda(self, lam: float) -> Self:
        objective = copy.copy(self)
        objective.lam = lam
        return objective


def _add_tuples(first: tuple, second: tuple) -> tuple:
    return tuple(map(operator.add, first, second))


def _summarize_partition(partition: LocalTrainingSet) -> tuple[int, float, int]:
    return partition.row_count, partition.total_weight, int(partition.dtype == np.float64)


def _merge_row_samples(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    rows = np.concatenate([first, second])
    return rows[:: 1 + len(rows) // (2 * SAMPLE_ROWS)]


def _get_fold_field(folds: list[Fold], number: int, name: str) -> np.ndarray:
    return getattr(folds[number], name)


def _select_rows(partition: LocalTrainingSet, indices: np.ndarray) -> LocalTrainingSet | None:
    return partition.select_rows(indices) if len(indices) else None


def _score_partition(
    partition: LocalTrainingSet,
    preprocessor: Preprocessor,
    ensemble: Ensemble,
    includes_ranks: bool,
) -> MetricAccumulator:
    return partition.create_scorer(ensemble.member, preprocessor, 1)(ensemble, includes_ranks)


def _sum_inputs(objective: Objective) -> np.ndarray:
    return objective.input_means * objective.total_weight


def _compute_gauss_newton_matrix(objective: Objective, theta: np.ndarray) -> np.ndarray:
    return objective.create_gauss_newton_function()(theta.astype(objective.dtype))
