"""`audit`: the examples that are most likely to be mislabelled.

A network soon memorises a wrong label, so each example is scored by networks that were not trained
on its row. Later rounds train without the suspects, and the rounds' predictions are averaged.
"""

from __future__ import annotations

import math
from dataclasses import replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from bpfast import progress
from bpfast.arrays.samples import Inputs
from bpfast.arrays.targets import TargetType
from bpfast.datasets.dataset import Dataset
from bpfast.datasets.splitters import split_stratified
from bpfast.datasets.training_set import Fold
from bpfast.errors import DivergedError, InputError
from bpfast.inspection.label_noise import estimate_label_error_probabilities
from bpfast.model_selection.cross_validation import CrossValidator
from bpfast.network import Output
from bpfast.optimizers import create_optimizer
from bpfast.optimizers.stopping import StoppingCriteria
from bpfast.training.config import InputTransform, TrainingConfig
from bpfast.training.options import Options
from bpfast.training.training_data import (
    TrainingData,
    open_training_partitions,
    prepare_training_data,
)

MIN_EXAMPLES = 10
FOLDS = 4
ROUND_WEIGHTS = (0.05, 1.0, 1.0, 1.0)  # The first round has learned from the wrong labels too.
HIDDEN = (192, 64)
LAMBDA, LEARNING_RATE, DROPOUT = 0.3, 0.015, 0.1
MIN_BATCH_SIZE, MAX_BATCH_SIZE = 32, 128
MIN_EPOCHS, MAX_EPOCHS, MIN_BATCHES = 10, 30, 400
# The first round also excludes a label whose log probability is this far below the largest.
MAX_LOG_ODDS = 2.5
GROSS_OUTLIER_DEVIATIONS = 100  # As from a misplaced decimal point.
MAD_TO_STD = 1.4826
BAND_ROWS, MAX_BANDS = 30, 100  # The rows of similar values that give a local error scale.


class Audit(NamedTuple):
    """Arrays have an entry for each example."""

    scores: np.ndarray  # The probability of a wrong label; for values, the error in deviations.
    suggested: np.ndarray  # The likeliest label or value. A suspect's differs from its own.
    estimated_wrong: int

    @property
    def ranking(self) -> np.ndarray:
        """Every index, the most suspect first."""
        return np.argsort(-self.scores, kind="stable")

    @property
    def suspects(self) -> np.ndarray:
        """The first `estimated_wrong` of the ranking."""
        return self.ranking[: self.estimated_wrong]


def audit(
    X: Inputs | Dataset,
    y: Inputs | None = None,
    *,
    seed: int = 0,
    task: str = "auto",
    threads: int | None = None,
) -> Audit:
    """Score how likely each example's label is to be wrong. For a regression, find outliers.

    Parameters
    ----------
    X, y
        As for `train`.
    seed : int, default 0
    task : {"auto", "classify", "regress"}
    threads : int, optional

    Returns
    -------
    Audit
        It has `scores`, `suggested`, `estimated_wrong`, `suspects` and `ranking`.

    Examples
    --------
    >>> import numpy as np, bpfast
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> y = X[:, 0].copy()
    >>> y[7] += 10
    >>> int(bpfast.audit(X, y).ranking[0])
    7
    """
    options = Options(
        hidden=HIDDEN,
        lam=LAMBDA,
        activation="relu",
        optimizer="adam",
        dtype="float32",
        task=task,
        seed=seed,
        threads=threads,
    )
    with progress.show_progress("Auditing"), open_training_partitions(X, y, options) as partitions:
        data, config = prepare_training_data(partitions, options)
        config, targets = (
            replace(config, input_transform=InputTransform.STANDARD),
            data.preprocessor.targets,
        )
        if (row_count := data.local_set.row_count) < MIN_EXAMPLES:
            raise InputError(f"an audit needs {MIN_EXAMPLES} examples or more, not {row_count}")
        if targets.target_type is TargetType.MULTILABEL:
            raise InputError("an audit takes one label for each example: give a column at a time")
        if targets.is_regression:
            return _find_outliers(data, config)
        return _find_wrong_labels(data, replace(config, output_activation=Output.SOFTMAX))


def _find_wrong_labels(data: TrainingData, config: TrainingConfig) -> Audit:
    y, targets = data.local_set.samples.y, data.preprocessor.targets
    assert y is not None
    labels = y if y.ndim == 1 else y.argmax(axis=1)
    is_trusted, total = np.ones(len(y), bool), np.zeros((len(y), targets.output_count))
    for round_index, weight in enumerate(ROUND_WEIGHTS):
        total += weight * np.log(
            _predict_out_of_fold(data, config, is_trusted, round_index) + 1e-12
        )
        log_probabilities = total / sum(ROUND_WEIGHTS[: round_index + 1])
        scores, posteriors = estimate_label_error_probabilities(log_probabilities, labels)
        is_trusted = scores < 0.5
        if round_index == 0:
            given = log_probabilities[np.arange(len(y)), labels]
            is_trusted &= given > log_probabilities.max(axis=1) - MAX_LOG_ODDS
    result = Audit(scores, labels, round(scores.sum()))
    posteriors[result.suspects, labels[result.suspects]] = 0
    return result._replace(suggested=targets.decode(posteriors))


def _find_outliers(data: TrainingData, config: TrainingConfig) -> Audit:
    y = data.local_set.continuous_targets
    assert y is not None
    threshold = NormalDist().inv_cdf(1 - 0.05 / len(y))  # Normal errors exceed it in 1 audit of 10.
    is_trusted = _compute_robust_z_scores(y - np.median(y, axis=0)) < GROSS_OUTLIER_DEVIATIONS
    if np.count_nonzero(~is_trusted) > max(3, len(y) / 50):  # So many are a heavy tail.
        is_trusted[:] = True
    total = np.zeros(y.shape)
    for round_index, weight in enumerate(ROUND_WEIGHTS):
        trusted = replace(data, training_set=data.local_set.select_rows(np.flatnonzero(is_trusted)))
        preprocessor = trusted.refit_scaling().preprocessor
        outputs = _predict_out_of_fold(
            replace(data, preprocessor=preprocessor), config, is_trusted, round_index
        )
        total += weight * preprocessor.targets.decode(outputs).reshape(y.shape)
        predictions = total / sum(ROUND_WEIGHTS[: round_index + 1])
        scores = _compute_local_z_scores(y - predictions, predictions)
        is_trusted = scores < threshold
    suggested = predictions[:, 0] if y.shape[1] == 1 else predictions
    return Audit(scores, suggested, int(np.count_nonzero(~is_trusted)))


def _compute_local_z_scores(residuals: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """Errors often grow with the value, so each is also compared with those of similar values."""
    scores = _compute_robust_z_scores(residuals)
    band_count = int(np.clip(len(residuals) // BAND_ROWS, 1, MAX_BANDS))
    for rows in np.array_split(np.argsort(predictions[:, 0], kind="stable"), band_count):
        scores[rows] = np.minimum(scores[rows], _compute_robust_z_scores(residuals[rows]))
    return scores


def _compute_robust_z_scores(residuals: np.ndarray) -> np.ndarray:
    """Return each row's largest residual, in robust standard deviations of its column."""
    errors = abs(residuals)
    typical = np.median(errors, axis=0)
    std = MAD_TO_STD * np.where(typical > 0, typical, errors.mean(axis=0))
    return np.divide(errors, std, out=np.zeros(errors.shape), where=std > 0).max(axis=1)


def _predict_out_of_fold(
    data: TrainingData, config: TrainingConfig, is_trusted: np.ndarray, round_index: int
) -> np.ndarray:
    """Return each example's outputs, from a network fitted to the other folds' trusted examples."""
    seed, folds = (config.seed * len(ROUND_WEIGHTS) + round_index) * FOLDS, []
    splits = split_stratified(data.local_set.samples, FOLDS, seed)
    for number, (train_indices, test_indices) in enumerate(splits):
        trusted_indices = train_indices[is_trusted[train_indices]]
        folds.append(
            Fold(number, trusted_indices if len(trusted_indices) else train_indices, test_indices)
        )
    row_count = len(np.asarray(folds[0].train_indices))
    batch_size = int(np.clip(row_count // 4, MIN_BATCH_SIZE, MAX_BATCH_SIZE))
    epochs = int(np.clip(math.ceil(MIN_BATCHES * batch_size / row_count), MIN_EPOCHS, MAX_EPOCHS))
    optimizer = create_optimizer(
        "adam",
        batch_size=batch_size,
        learning_rate=LEARNING_RATE,
        schedule="linear",
        dropout=0.0 if data.preprocessor.targets.is_regression else DROPOUT,
        divergence_ratio=0,
    )
    config = replace(config, optimizer=optimizer, stopping=StoppingCriteria(epochs), seed=seed)
    title = f"Auditing, round {round_index + 1} of {len(ROUND_WEIGHTS)}:"
    (results,) = CrossValidator(data, folds, refits_scaling=False).cross_validate([config], title)
    if isinstance(results, DivergedError):
        raise results
    outputs = np.empty((len(is_trusted), data.preprocessor.targets.output_count))
    for split, result in zip(splits, results, strict=True):
        outputs[split.test_indices], _ = result.predict_test_rows()
    return outputs
