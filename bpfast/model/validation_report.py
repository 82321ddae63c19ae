"""`ValidationReport`: a model's metrics, error distribution and importances on held-out data."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from bpfast.arrays.targets import TargetEncoder
from bpfast.metrics.accumulator import MetricAccumulator, compute_fold_scores
from bpfast.model.evaluation import Evaluation, create_evaluation

QUANTILE_LEVELS = np.linspace(0, 1, 201)
MIN_SHARED_ERROR = 0.25  # The fraction of a member's squared error that averaging never removes.


class ValidationReport(NamedTuple):
    held_out: Evaluation  # Of all folds together.
    fold_scores: list[float]
    error_quantiles: np.ndarray | None  # Each output's absolute error at `QUANTILE_LEVELS`.
    member_std: np.ndarray | None = None  # Each output's typical deviation among the members.
    importances: Mapping[str, float] | None = None

    @classmethod
    def from_folds(
        cls, folds: Sequence[MetricAccumulator], targets: TargetEncoder
    ) -> ValidationReport:
        """`folds` are in the units of `targets.scaling`, and have a `rank_state`."""
        total, quantiles = reduce(MetricAccumulator.merge, folds), None
        assert total.rank_state is not None
        if targets.is_regression:
            quantiles = total.rank_state.scores.compute_quantiles(QUANTILE_LEVELS)
            if targets.scaling is not None:
                quantiles /= targets.scaling.factor[:, None]
        return cls(create_evaluation(total, targets, 0), compute_fold_scores(folds), quantiles)

    @property
    def score_std(self) -> float | None:
        return float(np.std(self.fold_scores, ddof=1)) if len(self.fold_scores) > 1 else None

    @property
    def beats_baseline(self) -> bool:
        """Whether the score exceeds the baseline's by more than two standard errors."""
        result = self.held_out
        if result.accuracy is None:
            margin = 4 / result.examples
        else:
            margin = 2 * math.sqrt(result.baseline * (1 - result.baseline) / result.examples)
        return result.score > result.baseline + min(margin, (1 - result.baseline) / 2)

    def compute_half_widths(self, level: float, member_std: np.ndarray) -> np.ndarray:
        """Return each row's interval half-width, given the members' deviation in that row."""
        assert self.error_quantiles is not None
        quantiles = self.error_quantiles
        widths = np.array([np.interp(level, QUANTILE_LEVELS, errors) for errors in quantiles])
        if self.member_std is None:
            return np.broadcast_to(widths, member_std.shape)
        # A member's mean squared error is that of the members' mean, plus their variance.
        rms_error = np.hypot.reduce(quantiles[:, :-1], axis=1) / math.sqrt(len(QUANTILE_LEVELS) - 1)
        rms_error = np.where(rms_error > 0, rms_error, np.inf)
        shared_fraction = np.maximum(1 - np.square(self.member_std / rms_error), MIN_SHARED_ERROR)
        return widths * np.sqrt(shared_fraction + np.square(member_std / rms_error))
