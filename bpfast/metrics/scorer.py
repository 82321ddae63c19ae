"""Accumulation of the metrics of an ensemble's predictions on fixed examples."""

from __future__ import annotations

import functools
from typing import Protocol

import numpy as np

from bpfast.arrays.moments import Moments
from bpfast.arrays.targets import TargetEncoder, TargetType
from bpfast.ensemble import BatchPredictor, Ensemble, OutputBatch
from bpfast.metrics.accumulator import MetricAccumulator
from bpfast.metrics.ranking import RankMetricState
from bpfast.preprocessing.preprocessor import LabelledSamples


class Scorer(Protocol):
    def __call__(self, ensemble: Ensemble, includes_ranks: bool = False) -> MetricAccumulator:
        """Only with `includes_ranks` does the result have a `rank_state`, which needs a sort."""


class LocalScorer:
    def __init__(
        self, labelled: LabelledSamples, targets: TargetEncoder, threads: int | None
    ) -> None:
        self.samples, self.targets = labelled.known, targets
        self._predictor = BatchPredictor(labelled.known, threads)
        self._unknown = MetricAccumulator(0)
        if labelled.unknown is not None:
            self._unknown = MetricAccumulator(
                labelled.unknown.row_count,
                unknown_weight=labelled.unknown.compute_total_weight(),
                unknown_labels=labelled.unknown_labels,
            )

    def __call__(self, ensemble: Ensemble, includes_ranks: bool = False) -> MetricAccumulator:
        batches = self._predictor.iterate_batches(ensemble) if self.samples.row_count else ()
        each = (self._accumulate_batch(ensemble, batch, includes_ranks) for batch in batches)
        return functools.reduce(MetricAccumulator.merge, each, self._unknown)

    def _accumulate_batch(
        self, ensemble: Ensemble, batch: OutputBatch, includes_ranks: bool
    ) -> MetricAccumulator:
        assert self.samples.y is not None
        y, outputs, weights = self.samples.y[batch.rows], batch.outputs, np.ones(len(batch.outputs))
        if self.samples.weights is not None:
            weights = self.samples.weights[batch.rows].astype(np.float64, copy=False)
        loss = float(batch.losses.sum(dtype=np.float64))
        sums = MetricAccumulator(len(y), float(weights.sum()), loss)
        if self.targets.is_regression:
            residuals = outputs - y
            squared_errors = np.einsum("i,ij->j", weights, np.square(residuals, dtype=np.float64))
            return sums._replace(
                by_output=squared_errors[None],
                target_moments=Moments.from_block(y, weights),
                rank_state=RankMetricState.from_residuals(residuals, weights)
                if includes_ranks
                else None,
            )
        is_multilabel = self.targets.target_type is TargetType.MULTILABEL
        if is_multilabel:
            y_true, y_predicted = y > 0.5, outputs > 0.5
            is_correct = (y_true == y_predicted).all(axis=1)
            masks = y_true, y_predicted, y_true & y_predicted
            counts = [np.einsum("i,ij->j", weights, mask) for mask in masks]
        else:
            y_true, y_predicted = y if y.ndim == 1 else y.argmax(axis=1), outputs.argmax(axis=1)
            is_correct = y_true == y_predicted
            pairs = (y_true, weights), (y_predicted, weights), (y_true, weights * is_correct)
            counts = [np.bincount(indices, each, outputs.shape[1]) for indices, each in pairs]
        sums = sums._replace(
            correct_weight=float(weights[is_correct].sum()), by_output=np.array(counts)
        )
        if not includes_ranks:
            return sums
        is_true = y_true if is_multilabel else y_true[:, None] == np.arange(outputs.shape[1])
        probabilities = self.targets.compute_probabilities(
            outputs, ensemble.member.output_activation
        )
        state = RankMetricState.from_probabilities(probabilities, is_true, weights, is_multilabel)
        return sums._replace(rank_state=state)
