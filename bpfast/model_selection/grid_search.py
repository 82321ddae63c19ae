"""The grid search of `tune`, over λ and the hidden sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from bpfast.errors import InputError
from bpfast.model_selection.cross_validation import CrossValidator
from bpfast.model_selection.scoring import (
    MIN_IMPROVEMENT,
    CrossValidationScore,
    ScoreTable,
    find_best_score,
    scale_lambdas,
)
from bpfast.training.config import TrainingConfig
from bpfast.training.options import TUNED_HIDDEN, TUNED_LAMBDAS
from bpfast.training.training_data import TrainingData

LAMBDA_LIMITS = (1e-8, 1e4)
MAX_HIDDEN_UNITS = 400


def search_grid(
    data: TrainingData,
    config: TrainingConfig,
    lambdas: Sequence[float] | None,
    hidden_sizes: Sequence[tuple[int, ...]] | None,
    fold_count: int,
) -> ScoreTable:
    """None stands for a default list, which is extended while the best row lies at its end."""
    if fold_count > data.training_set.row_count:
        raise InputError(
            f"{data.training_set.row_count} examples are too few for {fold_count} folds"
        )
    folds = data.split_folds(1 / fold_count, fold_count, config.seed)
    table = ScoreTable(CrossValidator(data, folds, refits_scaling=True), config)
    grid = [
        (hidden, lam)
        for hidden in hidden_sizes or TUNED_HIDDEN
        for lam in lambdas or scale_lambdas(TUNED_LAMBDAS, data)
    ]
    while grid:
        table.add_rows(grid)
        grid = []
        if lambdas is None:
            grid += _extend_lambdas(table.rows, *scale_lambdas(LAMBDA_LIMITS, data))
        if hidden_sizes is None and math.isinf(config.optimizer.max_weight_count):
            grid += _extend_hidden_sizes(table.rows)
        grid = [point for point in grid if point not in table.tried]
    return table


def _is_clearly_better(best: CrossValidationScore, others: list[CrossValidationScore]) -> bool:
    return bool(others) and find_best_score(others).loss > (1 + MIN_IMPROVEMENT) * best.loss


def _extend_lambdas(
    rows: list[CrossValidationScore], min_lambda: float, max_lambda: float
) -> list[tuple[tuple[int, ...], float]]:
    best = find_best_score(rows)
    others = [row for row in rows if row.hidden == best.hidden and row is not best]
    if _is_clearly_better(best, others):
        if min_lambda < best.lam < min(row.lam for row in others):
            return [(best.hidden, float(f"{best.lam / 10:.3g}"))]
        if max(row.lam for row in others) < best.lam < max_lambda:
            return [(best.hidden, float(f"{best.lam * 3:.3g}"))]
    return []


def _extend_hidden_sizes(rows: list[CrossValidationScore]) -> list[tuple[tuple[int, ...], float]]:
    best = find_best_score(rows)
    others = [row for row in rows if row.hidden != best.hidden]
    is_widest = all(row.hidden < best.hidden for row in others)
    if is_widest and best.hidden[0] < MAX_HIDDEN_UNITS and _is_clearly_better(best, others):
        return [((2 * best.hidden[0],), best.lam)]
    return []
