"""Construction of a `ValidationReport` from models and the examples that each held out."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bpfast.arrays.samples import is_sparse
from bpfast.datasets.training_set import ScorableSet
from bpfast.ensemble import BatchPredictor
from bpfast.metrics.scorer import LocalScorer
from bpfast.model.importance import MAX_COLUMNS, DeferredImportances, draw_sample
from bpfast.model.intervals import compute_member_statistics
from bpfast.model.model import Model
from bpfast.model.validation_report import ValidationReport
from bpfast.training.training_data import TrainingData

IMPORTANCE_WORK = 2e9  # Rows times columns times weights, which takes a small part of a second.
MIN_IMPORTANCE_ROWS, MAX_SAMPLE_ROWS = 20, 2000


def create_report(
    data: TrainingData, held_out: Sequence[tuple[Model, ScorableSet]], seed: int
) -> ValidationReport:
    sums = [data.score_model(model, test_set, includes_ranks=True) for model, test_set in held_out]
    report = ValidationReport.from_folds(sums, data.preprocessor.targets)
    return report._replace(importances=_prepare_importances(held_out, seed))


def _prepare_importances(
    held_out: Sequence[tuple[Model, ScorableSet]], seed: int
) -> DeferredImportances | None:
    """Return None for images, sparse rows, very many columns, and data on a cluster."""
    first, samples = held_out[0][0], []
    if first.picture or first.encoding.width > MAX_COLUMNS:
        return None
    work_per_row = len(held_out) * len(first.encoding.column_features) * first.network.weight_count
    row_count = int(np.clip(IMPORTANCE_WORK / work_per_row, MIN_IMPORTANCE_ROWS, MAX_SAMPLE_ROWS))
    for model, test_set in held_out:
        scorer = test_set.create_scorer(model.member, model.encoding, model.threads)
        if not isinstance(scorer, LocalScorer) or is_sparse(scorer.samples.X):
            return None
        samples.append(draw_sample(model, scorer.samples, row_count, seed))
    return DeferredImportances(samples)


def compute_typical_member_std(model: Model, data: TrainingData) -> np.ndarray:
    """Return, for each output, the root mean square of the members' deviation in training rows."""
    samples = data.local_set.samples.cast_to(model.dtype)
    samples = samples.select_rows(
        np.arange(0, samples.row_count, 1 + samples.row_count // MAX_SAMPLE_ROWS)
    )
    predictor = BatchPredictor(model.encoding.attach_transform(samples), model.threads)
    _, std = compute_member_statistics(predictor, model.ensemble, model.targets)
    return np.hypot.reduce(std, axis=0) / np.sqrt(len(std))
