"""`Member`: the result of fitting one network, and the `Model` that members make."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bpfast.ensemble import Ensemble
from bpfast.model.model import Model
from bpfast.model.training_summary import TrainingSummary
from bpfast.preprocessing.preprocessor import Preprocessor
from bpfast.training.config import InputTransform, TrainingConfig


class Member(NamedTuple):
    theta: np.ndarray
    history: np.ndarray  # The cost after each iteration.
    validation_scores: np.ndarray  # A row for each iteration: the loss and the score.
    lam: float
    penalty: float  # λ times the squared weights, on the inputs as the optimiser saw them.
    evaluation_count: int
    seconds: float
    stop: str


def build_model(
    preprocessor: Preprocessor, config: TrainingConfig, members: Sequence[Member]
) -> Model:
    """The model's histories and stop reason are those of the first member."""
    if config.input_transform is InputTransform.CLIPPED_IN_TRAINING:
        preprocessor = replace(preprocessor, bounds=None)
    ensemble = Ensemble(config.create_network(preprocessor), tuple(m.theta for m in members))
    first, lam = members[0], members[0].lam
    if len(members) > 1 or config.reweighting_rounds:
        # This λ gives the merged network the penalty that a member had.
        squared_weights = ensemble.merged_network.sum_squared_weights(ensemble.merged_theta)
        lam = float(np.mean([member.penalty for member in members]) / (squared_weights or 1))
    # The test rows of a fold are not the user's validation data.
    scores = [] if config.early_stopping else first.validation_scores.tolist()
    validation_loss, validation_score = min(scores, default=(None, None))
    summary = TrainingSummary(
        optimizer=config.optimizer.name,
        kernel=config.kernel,
        iterations=len(first.history),
        evaluations=sum(member.evaluation_count for member in members),
        seconds=first.seconds,
        stop=first.stop,
        validation_loss=validation_loss,
        validation_score=validation_score,
        unit=config.optimizer.step_name,
    )
    validation_history = np.array([loss for loss, _ in scores])
    return Model(
        preprocessor, ensemble, lam, first.history, validation_history, summary, config.threads
    )
