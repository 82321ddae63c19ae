"""Mergeable state, of bounded size, for AUC, log loss, the Brier score, MAE and error quantiles."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np

MAX_EXACT_ITEMS = 2**22  # Beyond this many scores, neighbours are binned.
BIN_SIZE = 4
MAX_LABEL_SETS = 16  # For multilabel targets, each batch counts this many of the commonest sets.


class WeightedScores(NamedTuple):
    """Scores with a positive and a negative weight. Each array has a row for each output."""

    scores: np.ndarray
    positive: np.ndarray
    negative: np.ndarray

    def merge(self, other: WeightedScores) -> WeightedScores:
        merged = WeightedScores(*map(np.hstack, zip(self, other, strict=True)))
        if merged.scores.size <= MAX_EXACT_ITEMS:
            return merged
        scores, positive, negative = merged.sort_scores()
        starts = np.arange(0, scores.shape[1], BIN_SIZE)
        binned = np.add.reduceat(positive, starts, 1), np.add.reduceat(negative, starts, 1)
        return WeightedScores(scores[:, starts], *binned)

    def sort_scores(self) -> WeightedScores:
        order = self.scores.argsort(axis=1)
        order += np.arange(len(order))[:, None] * order.shape[1]  # Indices into the flat arrays.
        return WeightedScores(*(array.take(order) for array in self))

    def compute_auc(self) -> np.ndarray:
        """Return each output's area under the ROC curve, or NaN if it has only one class."""
        areas = np.full(len(self.scores), np.nan)
        for output, (scores, *weights) in enumerate(zip(*self.sort_scores(), strict=True)):
            tie_starts = np.flatnonzero(np.append(True, scores[1:] != scores[:-1]))
            positive, negative = (
                np.add.reduceat(each, tie_starts, dtype=float) for each in weights
            )
            if positive.any() and negative.any():
                positive, negative = positive / positive.sum(), negative / negative.sum()
                areas[output] = (positive * (negative.cumsum() - negative / 2)).sum()
        return areas

    def compute_quantiles(self, levels: np.ndarray) -> np.ndarray:
        """Return, for each output, the bounds that a new score stays below with `levels`."""
        scores, weights, _ = self.sort_scores()
        fractions = weights.cumsum(axis=1, dtype=float)
        fractions /= fractions[:, -1:] * (1 + 1 / scores.shape[1])  # The conformal correction.
        return np.array([np.interp(levels, *pair) for pair in zip(fractions, scores, strict=True)])


class RankMetricState(NamedTuple):
    scores: WeightedScores  # Probabilities, or a regression's absolute errors.
    error_sums: np.ndarray  # Log loss and Brier score, or each output's absolute error.
    label_set_weights: Counter  # For multilabel targets, by a hash of the set.

    @classmethod
    def from_residuals(cls, residuals: np.ndarray, weights: np.ndarray) -> RankMetricState:
        errors = np.abs(residuals.T, order="C", dtype=float)
        tiled = np.tile(weights, (len(errors), 1))
        scores = WeightedScores(errors, tiled, np.zeros_like(tiled))
        return cls(scores, (errors * tiled).sum(axis=1), Counter())

    @classmethod
    def from_probabilities(
        cls,
        probabilities: np.ndarray,
        is_true: np.ndarray,
        weights: np.ndarray,
        is_multilabel: bool,
    ) -> RankMetricState:
        """`is_true` marks each example's classes. Of two classes, only the second is ranked."""
        epsilon, label_set_weights = np.finfo(probabilities.dtype).eps, Counter[float]()
        if is_multilabel:
            hashes = np.einsum(
                "ij,j->i", is_true, np.random.default_rng(0).random(is_true.shape[1])
            )
            distinct, inverse = np.unique(hashes, return_inverse=True)
            totals = np.bincount(inverse, weights)
            commonest = totals.argsort()[-MAX_LABEL_SETS:]
            label_set_weights.update({distinct[index]: totals[index] for index in commonest})
            likelihoods = np.where(is_true, probabilities, 1 - probabilities)
        else:
            likelihoods = probabilities[is_true][:, None]
            if is_true.shape[1] == 2:
                probabilities, is_true = probabilities[:, 1:], is_true[:, 1:]
        log_losses = -np.log(likelihoods.clip(epsilon, 1 - epsilon), dtype=float)
        errors = log_losses, np.square(probabilities - is_true)
        sums = np.array([np.einsum("i,ij->", weights, each) for each in errors])
        positive = np.multiply(is_true.T, weights, order="C")
        scores = WeightedScores(probabilities.T.copy(), positive, weights - positive)
        return cls(scores, sums / likelihoods.shape[1], label_set_weights)

    def merge(self, other: RankMetricState) -> RankMetricState:
        return RankMetricState(
            self.scores.merge(other.scores),
            self.error_sums + other.error_sums,
            self.label_set_weights + other.label_set_weights,
        )

    def scale_errors(self, factors: np.ndarray) -> RankMetricState:
        """Multiply each output's absolute errors by its factor."""
        scores = self.scores._replace(scores=self.scores.scores * factors[:, None])
        return self._replace(scores=scores, error_sums=self.error_sums * factors)
