"""`Evaluation`: a model's metrics on some examples."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from bpfast.arrays.targets import TargetEncoder, TargetType
from bpfast.arrays.validation import validate_total_weight
from bpfast.metrics.accumulator import MetricAccumulator


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns. A metric that does not apply is None."""

    cost: float  #: The loss, plus the λ term.
    loss: float  #: The mean of the loss that training minimises.
    examples: int  #: The number of examples.
    accuracy: float | None = None  #: The fraction of correct predictions.
    rmse: float | None = None  #: The root mean squared error, in the units of `y`.
    r2: float | None = None  #: The fraction of the variance that is explained.
    by_class: np.ndarray | None = None  #: A row for each output: true, predicted, and both.
    unseen: tuple = ()  #: Labels without an output. They count as errors, and add no loss.
    auc: float | None = None  #: Of the second of two classes, or else the mean over the classes.
    f1: float | None = None  #: Likewise.
    log_loss: float | None = None  #: The mean of -log of the true class's probability.
    brier: float | None = None  #: The mean squared error of the probabilities.
    mae: float | None = None  #: The mean absolute error.
    by_output: dict[str, list[float]] | None = None  #: Each one's rmse, mae and r2, or auc and f1.
    baseline: float = 0.0  #: The score of always predicting the commonest class, or the mean.

    @property
    def score(self) -> float:
        """The accuracy, or R²."""
        score = self.r2 if self.accuracy is None else self.accuracy
        assert score is not None
        return score


def create_evaluation(
    sums: MetricAccumulator, targets: TargetEncoder, penalty: float
) -> Evaluation:
    """`penalty` is λ/2 times the sum of the squared weights.

    `sums` are in the units of `targets.scaling`. Without a `rank_state` they give fewer metrics.
    """
    if not sums.weight and sums.unknown_labels:
        raise targets.create_unknown_labels_error(sums.unknown_labels)
    weight = validate_total_weight(sums.weight)
    result = Evaluation((sums.loss + penalty) / weight, sums.loss / weight, sums.example_count)
    if targets.is_regression:
        return _add_regression_metrics(result, sums, targets)
    result = replace(
        result, accuracy=sums.score, by_class=sums.by_output.T, unseen=sums.unknown_labels
    )
    return _add_rank_metrics(result, sums, targets.target_type is TargetType.MULTILABEL)


def _add_regression_metrics(
    result: Evaluation, sums: MetricAccumulator, targets: TargetEncoder
) -> Evaluation:
    factor = 1 if targets.scaling is None else targets.scaling.factor
    rmse = np.sqrt(sums.by_output[0] / sums.weight) / factor
    result = replace(result, rmse=math.hypot(*rmse) / math.sqrt(len(rmse)), r2=sums.score)
    if sums.rank_state is None:
        return result
    mae = sums.rank_state.error_sums / sums.weight / factor
    by_output = _list_by_output(rmse=rmse, mae=mae, r2=sums.r2_by_output)
    return replace(result, mae=float(mae.mean()), by_output=by_output)


def _add_rank_metrics(
    result: Evaluation, sums: MetricAccumulator, is_multilabel: bool
) -> Evaluation:
    if (state := sums.rank_state) is None:
        return result
    true, predicted, both = sums.by_output
    is_present, areas = true + predicted > 0, state.scores.compute_auc()
    f1 = np.divide(2 * both, true + predicted, out=np.zeros_like(both), where=is_present)
    if is_multilabel:
        mean_f1, majority_weight = f1.mean(), max(state.label_set_weights.values())
    else:
        mean_f1, majority_weight = f1[1] if len(f1) == 2 else f1[is_present].mean(), true.max()
    log_loss, brier = (state.error_sums / sums.weight).tolist()
    return replace(
        result,
        auc=None if np.isnan(areas).all() else float(np.nanmean(areas)),
        f1=float(mean_f1),
        log_loss=log_loss,
        brier=brier,
        by_output=_list_by_output(auc=areas, f1=f1) if is_multilabel else None,
        baseline=float(majority_weight / (sums.weight + sums.unknown_weight)),
    )


def _list_by_output(**metrics: np.ndarray) -> dict[str, list[float]] | None:
    """Return None for a single output."""
    lists = {name: values.tolist() for name, values in metrics.items()}
    return lists if all(len(values) > 1 for values in lists.values()) else None
