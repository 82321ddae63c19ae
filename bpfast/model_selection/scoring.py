"""The table of cross-validated scores that the search for λ and `tune` both fill."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bpfast.errors import DivergedError
from bpfast.metrics.accumulator import MetricAccumulator, compute_fold_scores
from bpfast.model.validation_report import ValidationReport
from bpfast.model_selection.cross_validation import CrossValidator, FoldResult
from bpfast.model_selection.reporting import create_report
from bpfast.training.config import TrainingConfig
from bpfast.training.training_data import TrainingData

MIN_IMPROVEMENT = 0.005  # A search extends its grid only for this relative fall in the loss.


class CrossValidationScore(NamedTuple):
    """One row of the table. Scores are accuracies, or R², pooled over the folds."""

    hidden: tuple[int, ...]
    lam: float
    training_score: float
    score: float
    loss: float  # Held out. The best row has the lowest.
    spread: float = 0.0  # The standard deviation of the folds' scores.


def find_best_score(table: Sequence[CrossValidationScore]) -> CrossValidationScore:
    return min(table, key=lambda row: row.loss)


def scale_lambdas(lambdas: Sequence[float], data: TrainingData) -> list[float]:
    return [float(f"{lam * data.mean_weight:.3g}") for lam in lambdas]


class ScoreTable:
    """Cross-validates variants of `config`, and keeps the fold results of the best one."""

    def __init__(self, validator: CrossValidator, config: TrainingConfig) -> None:
        self.validator, self.config = validator, config
        self.rows: list[CrossValidationScore] = []
        self.tried: set[tuple[tuple[int, ...], float]] = set()  # It includes those that diverged.
        self.best_results: list[FoldResult] = []

    def add_rows(self, grid: Sequence[tuple[tuple[int, ...], float]]) -> None:
        """Try each pair of hidden sizes and λ. Raise `DivergedError` only if all have diverged."""
        data, error = self.validator.data, None
        configs = [replace(self.config, hidden=h, lam=lam, name=f"{h}, λ={lam}") for h, lam in grid]
        for config in configs:
            network = config.create_network(data.preprocessor)
            config.optimizer.check_memory(network, data.training_set.row_count)
        self.tried.update(grid)
        outcomes = self.validator.cross_validate(configs, "Cross-validating:")
        for (hidden, lam), results in zip(grid, outcomes, strict=True):
            try:
                if isinstance(results, DivergedError):
                    raise results
                self.rows.append(row := _score_results(data, hidden, lam, results))
            except DivergedError as diverged:
                error = diverged
                continue
            if find_best_score(self.rows) is row:
                self.best_results = results
        if error is not None and not self.rows:
            raise error

    def create_best_report(self) -> ValidationReport:
        held_out = [(result.model, result.test_set) for result in self.best_results]
        return create_report(self.validator.data, held_out, self.config.seed)


def _score_results(
    data: TrainingData, hidden: tuple[int, ...], lam: float, results: list[FoldResult]
) -> CrossValidationScore:
    training = [data.score_model(result.model, result.training_set) for result in results]
    tests = [data.score_model(result.model, result.test_set) for result in results]
    loss, score = functools.reduce(MetricAccumulator.merge, tests).validation_score
    spread = float(np.std(compute_fold_scores(tests), ddof=1)) if len(tests) > 1 else 0.0
    training_score = functools.reduce(MetricAccumulator.merge, training).score
    return CrossValidationScore(hidden, lam, training_score, score, loss, spread)
