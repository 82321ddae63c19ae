"""`MetricAccumulator`: the sufficient statistics of the metrics. They merge across any rows."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from bpfast.arrays.moments import Moments
from bpfast.arrays.samples import Scaling
from bpfast.metrics.ranking import RankMetricState

Mergeable = TypeVar("Mergeable", Moments, RankMetricState)


class ValidationScore(NamedTuple):
    loss: float
    score: float  # The accuracy, or R².


class MetricAccumulator(NamedTuple):
    """Weighted sums over examples. A regression's are in the network's scaled units."""

    example_count: int
    weight: float = 0.0
    loss: float = 0.0
    correct_weight: float = 0.0
    # A column for each output. Its rows are true, predicted and both; or one row of squared errors.
    by_output: np.ndarray = np.zeros(())
    target_moments: Moments | None = None  # For a regression alone.
    unknown_weight: float = 0.0  # Of examples whose label has no output. It is not in `weight`.
    unknown_labels: tuple = ()
    rank_state: RankMetricState | None = None

    def merge(self, other: MetricAccumulator) -> MetricAccumulator:
        return MetricAccumulator(
            self.example_count + other.example_count,
            self.weight + other.weight,
            self.loss + other.loss,
            self.correct_weight + other.correct_weight,
            self.by_output + other.by_output,
            _merge_optional(self.target_moments, other.target_moments),
            self.unknown_weight + other.unknown_weight,
            tuple(sorted({*self.unknown_labels, *other.unknown_labels})),
            _merge_optional(self.rank_state, other.rank_state),
        )

    def convert_units(self, source: Scaling | None, target: Scaling | None) -> MetricAccumulator:
        """Convert from one target scaling to another, so that folds can be merged.

        The user's own units are avoided, since their squares may overflow or underflow.
        """
        if source is None or target is None or source is target or self.target_moments is None:
            return self
        ratio, moments = target.factor / source.factor, self.target_moments
        mean = moments.mean * ratio + target.transform(source.shift)
        return self._replace(
            by_output=self.by_output * ratio**2,
            target_moments=moments._replace(mean=mean, std=moments.std * ratio),
            rank_state=self.rank_state and self.rank_state.scale_errors(ratio),
        )

    @property
    def r2_by_output(self) -> np.ndarray:
        assert self.target_moments is not None
        errors, variance = self.by_output[0] / self.weight, self.target_moments.std**2
        # As in scikit-learn, a constant target scores 1 if it is predicted exactly, and else 0.
        return 1 - np.divide(errors, variance, out=(errors > 0).astype(float), where=variance > 0)

    @property
    def score(self) -> float:
        """The accuracy, or R² averaged over the outputs."""
        if self.target_moments is None:
            return self.correct_weight / (self.weight + self.unknown_weight)
        return float(self.r2_by_output.mean())

    @property
    def validation_score(self) -> ValidationScore:
        return ValidationScore(self.loss / self.weight, self.score)


def compute_fold_scores(folds: Sequence[MetricAccumulator]) -> list[float]:
    """Each R² uses the variance of all folds, since that of a few rows is unreliable."""
    moments = functools.reduce(_merge_optional, (fold.target_moments for fold in folds))
    return [fold._replace(target_moments=moments).score for fold in folds]


def _merge_optional(first: Mergeable | None, second: Mergeable | None) -> Mergeable | None:
    return first.merge(second) if first and second else first or second
