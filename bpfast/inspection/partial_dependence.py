"""Partial dependence: the prediction against one column, with the other columns held fixed."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from bpfast.arrays.samples import Bounds, Inputs
from bpfast.errors import InputError
from bpfast.model.model import Model
from bpfast.tables.table import find_name
from bpfast.text import join_truncated

SAMPLE_ROWS, GRID_SIZE = 500, 100


class PartialDependence(NamedTuple):
    column: str
    grid: list[float] | list[str]  # The values that the column was set to.
    output_names: list[str]
    means: np.ndarray  # Over the rows: (grid, outputs).
    quartiles: np.ndarray  # The lower and the upper: (2, grid, outputs).


def compute_partial_dependence(model: Model, column: str, X: Inputs | None) -> PartialDependence:
    """It is of values or probabilities. Without `X`, the other columns are at their means."""
    schema, names = model.schema, list(model.encoding.column_features)
    if (index := find_name(names, column)) is None:
        raise InputError(
            f"the model has no column {column!r}. Its columns are {join_truncated(names, 20)}"
        )
    name, features = names[index], model.encoding.column_features[names[index]]
    rows, (low, high) = _get_mean_row(model) if X is None else _sample_rows(model, X)
    categories = schema.inputs[index].categories if schema else None
    grid = (
        np.eye(len(categories))
        if categories
        else np.linspace(low[features], high[features], GRID_SIZE)
    )
    predictions = []
    for values in grid:
        rows[:, features] = values
        predictions.append(
            np.concatenate([_decode_outputs(model, h) for h in model.iterate_outputs(rows)])
        )
    output_names = list(map(str, model.encoding.output_labels))
    if schema is None or not schema.has_header:
        name = f"input {name}"
        if model.classes is None:
            output_names = [f"output {text}" for text in output_names]
    first = (
        1 if model.classes is not None and len(output_names) == 2 else 0
    )  # One class implies the other.
    results = np.array(predictions)[..., first:]
    return PartialDependence(
        name,
        list(categories) if categories else grid[:, 0].tolist(),
        output_names[first:],
        results.mean(axis=1),
        np.quantile(results, [0.25, 0.75], axis=1),
    )


def _sample_rows(model: Model, X: Inputs) -> tuple[np.ndarray, Bounds]:
    """Return some rows, and each feature's range without its extreme percentiles."""
    samples = model.transform(X)
    indices = np.arange(0, samples.row_count, 1 + samples.row_count // SAMPLE_ROWS)
    rows = samples.select_rows(indices).to_dense().astype(float)
    low, high = np.quantile(rows, [0.01, 0.99], axis=0)
    return rows, Bounds(*np.where(low < high, [low, high], [rows.min(axis=0), rows.max(axis=0)]))


def _get_mean_row(model: Model) -> tuple[np.ndarray, Bounds]:
    preprocessor, indices = model.encoding, model.encoding.feature_indices
    if preprocessor.feature_ranges is None or preprocessor.scaling is None:
        raise InputError("this model does not know its training data's ranges. Name a DATA file")
    # The first input made from each feature is linear, and is shifted by the feature's mean.
    first_inputs = (
        np.arange(preprocessor.width)
        if indices is None
        else np.unique(indices, return_index=True)[1]
    )
    return preprocessor.scaling.shift[None, first_inputs], preprocessor.feature_ranges


def _decode_outputs(model: Model, outputs: np.ndarray) -> np.ndarray:
    if model.targets.is_regression:
        return model.targets.decode(outputs).reshape(outputs.shape)
    return model.compute_probabilities(outputs)
