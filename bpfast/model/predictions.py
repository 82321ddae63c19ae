"""A model's predictions as the columns of a table."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bpfast.arrays.samples import Inputs
from bpfast.arrays.targets import TargetType
from bpfast.model.model import Model

BATCH_ROWS = 2**16
MAX_LISTED_CLASSES = 20  # Up to this many classes each get a column of probabilities.


class PredictionTable(NamedTuple):
    """Each array has a row for each example. One that does not apply has no columns."""

    predictions: np.ndarray  # Labels or values.
    probabilities: np.ndarray  # Of the predicted label, or of each label if they are multilabel.
    class_probabilities: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def iterate_rows(self) -> Iterator[tuple]:
        for start in range(0, len(self.predictions), BATCH_ROWS):
            batch = PredictionTable(*(array[start : start + BATCH_ROWS] for array in self))
            probabilities = np.column_stack([batch.probabilities, batch.class_probabilities])
            arrays = batch.predictions, probabilities.astype(float).round(6), batch.low, batch.high
            columns = (column for array in arrays for column in np.column_stack([array]).T.tolist())
            yield from zip(*columns, strict=True)


def list_reported_classes(model: Model) -> list:
    """Return the classes that get a column of probabilities."""
    if model.targets.is_single_label and model.targets.output_count <= MAX_LISTED_CLASSES:
        return model.encoding.output_labels
    return []


def list_column_names(model: Model, has_intervals: bool) -> list[str]:
    targets, names, schema = model.targets, model.encoding.output_names, model.schema
    bounds = ["low", "high"] if has_intervals else []
    if len(names) > 1 and targets.is_regression:
        return names + [f"{bound} {name}" for bound in bounds for name in names]
    if len(names) > 1 and targets.target_type is TargetType.MULTILABEL:
        return names + [f"probability of {name}" for name in names]
    others = bounds if targets.is_regression else ["probability"]
    others += [f"probability of {name}" for name in list_reported_classes(model)]
    if (
        schema
        and schema.has_header
        and len(schema.targets) == 1
        and schema.targets[0] not in others
    ):
        return [schema.targets[0], *others]
    return ["value" if targets.is_regression else "label", *others]


def build_prediction_table(model: Model, X: Inputs, level: float | None = None) -> PredictionTable:
    """With a `level`, the table has prediction intervals."""
    batches = [_decode_outputs(model, outputs) for outputs in model.iterate_outputs(X)]
    predictions, probabilities, by_class = map(np.concatenate, zip(*batches, strict=True))
    bounds: list[np.ndarray] = [np.empty((len(predictions), 0))] * 2
    if level is not None:
        bounds = np.hsplit(model.compute_bounds(level, X), 2)
        bounds = [bound.reshape(predictions.shape) for bound in bounds]
    return PredictionTable(predictions, probabilities, by_class, *bounds)


def _decode_outputs(model: Model, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    targets, no_columns = model.targets, np.empty((len(outputs), 0))
    predictions = targets.decode(outputs)
    if targets.is_regression:
        return predictions, no_columns, no_columns
    if targets.target_type is TargetType.MULTILABEL:
        if targets.output_count == 1:
            outputs = np.maximum(outputs, 1 - outputs)[:, 0]
        return predictions, outputs, no_columns
    if targets.target_type is TargetType.ONE_HOT:
        predictions = np.array(model.encoding.output_names)[outputs.argmax(axis=1)]
    probabilities = model.compute_probabilities(outputs)
    by_class = probabilities if list_reported_classes(model) else no_columns
    return predictions, probabilities.max(axis=1), by_class
