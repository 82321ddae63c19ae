"""The search for λ behind `lam="auto"`: a walk along a grid while the held-out loss falls."""

from __future__ import annotations

import math
from dataclasses import replace

from bpfast.model.validation_report import ValidationReport
from bpfast.model_selection.cross_validation import CrossValidator
from bpfast.model_selection.scoring import (
    MIN_IMPROVEMENT,
    ScoreTable,
    find_best_score,
    scale_lambdas,
)
from bpfast.training.config import TrainingConfig
from bpfast.training.monitor import TrainingMonitor
from bpfast.training.options import FOLDS
from bpfast.training.training_data import TrainingData

LAMBDAS = (1e-4, 1e-3, 0.01, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)
INITIAL_LAMBDAS = (0.3, 1.0)
MAX_EXHAUSTIVE_WORK = 100_000  # Up to this many examples times weights, every λ is tried.
MIN_ROWS_TO_HOLD_OUT = 20  # With fewer, a held-out row is uninformative, as XOR's fourth is.
SMALL_DATA_LAMBDA = 1e-3
INITIAL_ESTIMATE = 1e-4  # For an optimiser that estimates λ as it runs.
SUFFICIENT_TEST_ROWS = 1000  # No more folds are added once this many rows are held out.


def select_lambda(
    data: TrainingData, config: TrainingConfig, monitor: TrainingMonitor
) -> tuple[float, ValidationReport | None]:
    """Return λ, and its cross-validation report if any rows were held out."""
    row_count = data.training_set.row_count
    if getattr(config.optimizer, "estimates_lambda", False):
        return scale_lambdas([INITIAL_ESTIMATE], data)[0], None
    if row_count < MIN_ROWS_TO_HOLD_OUT:
        return scale_lambdas([SMALL_DATA_LAMBDA], data)[0], None
    fold_count = min(FOLDS, math.ceil(SUFFICIENT_TEST_ROWS * FOLDS / row_count))
    is_small = fold_count == FOLDS
    if not is_small:  # On large data, rougher fits suffice to rank the values.
        ftol, limit = config.stopping.ftol, config.stopping.max_iterations
        stopping = config.stopping._replace(
            ftol=3 * ftol, max_iterations=min(limit, max(50, limit // 2))
        )
        config = replace(config, stopping=stopping)
    folds = data.split_folds(1 / FOLDS, fold_count, config.seed)
    table = ScoreTable(CrossValidator(data, folds, refits_scaling=True, monitor=monitor), config)
    work, grid = (
        row_count * config.create_network(data.preprocessor).weight_count,
        scale_lambdas(LAMBDAS, data),
    )
    lambdas = (
        grid if is_small and work < MAX_EXHAUSTIVE_WORK else scale_lambdas(INITIAL_LAMBDAS, data)
    )
    monitor.stage = "while choosing λ"
    while lambdas:
        table.add_rows([(config.hidden, lam) for lam in lambdas])
        monitor.finish_round(table.best_results[0].model, work)
        lambdas = _list_next_lambdas(table, grid, is_small)
    return find_best_score(table.rows).lam, table.create_best_report()


def _list_next_lambdas(table: ScoreTable, grid: list[float], is_small: bool) -> list[float]:
    best, *others = sorted(table.rows, key=lambda row: row.loss)
    if not is_small and others and others[0].loss < (1 + MIN_IMPROVEMENT) * best.loss:
        return []
    radius = 2 if is_small else 1  # Few examples give a noisy curve, with several local minima.
    index = grid.index(best.lam)
    neighbours = grid[max(index - radius, 0) : index + radius + 1]
    return [lam for lam in neighbours if (best.hidden, lam) not in table.tried]
