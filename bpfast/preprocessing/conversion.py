"""Conversion of any container that a user passes to the arrays that a fitted schema describes."""

from __future__ import annotations

import numpy as np

from bpfast.arrays.samples import Inputs, is_sparse
from bpfast.arrays.validation import to_numeric_array, validate_y
from bpfast.diagnostics import Diagnostics
from bpfast.errors import InputError
from bpfast.preprocessing.feature_table import IMPUTATION_NOTE, FeatureTable
from bpfast.preprocessing.matching import match_columns
from bpfast.preprocessing.schema import Schema
from bpfast.tables import frames
from bpfast.tables.cells import parse_numeric_sentinels
from bpfast.tables.table import Table


def convert_features(X: Inputs | FeatureTable, schema: Schema | None) -> Inputs:
    """Return the feature matrix of `X`, and warn about imputed and unseen values."""
    if isinstance(X, np.ndarray) or is_sparse(X):
        return _impute_array(X, schema)
    if isinstance(X, FeatureTable):
        if schema is None:
            return X.build_matrix()
        table = X.table.copy_without_caches()
        table.diagnostics = Diagnostics()
    elif schema is None:
        if frames.is_records(X):
            raise InputError("this model's inputs have no names: give rows of numbers")
        return frames.normalize_frame(X) if frames.is_frame(X) else X
    elif frames.is_series(X):
        table = frames.convert_user_records(X.to_dict(), schema.column_names)
    elif frames.is_records(X):
        table = frames.convert_user_records(X, schema.column_names)  # type: ignore[arg-type]
    elif frames.is_frame(X):
        table = frames.convert_frame(X)
    else:
        return _impute_array(X, schema)
    return _encode_table(table.mask_sentinels(schema.sentinels), schema)


def _encode_table(table: Table, schema: Schema) -> np.ndarray:
    if set(schema.column_names) <= set(table.names):
        indices = table.require_columns(schema.column_names)
    else:
        # Names that are only 0, 1, 2 are pandas' default, and no header.
        table.has_header &= table.names != list(map(str, range(len(table.names))))
        indices = match_columns(table, schema).features
    features = FeatureTable(table, indices, schema)
    table.diagnostics.emit_warnings()
    return features.build_matrix()


def _impute_array(X: Inputs, schema: Schema | None) -> Inputs:
    """In a numeric feature of a table's model, NaN and the sentinels are missing values."""
    if schema is None or is_sparse(X):
        return X
    X = to_numeric_array(X, "X")
    if X.shape[1:] != (schema.width,) or not (schema.sentinels or np.isnan(X.min(initial=0))):
        return X
    is_missing = np.isnan(X) | np.isin(X, parse_numeric_sentinels(schema.sentinels))
    is_missing &= schema.is_numeric
    if not is_missing.any():
        return X
    diagnostics, names = Diagnostics(), np.array(schema.input_names)[is_missing.any(axis=0)]
    columns = [f"column {name!r}" for name in names.tolist()]
    diagnostics.add(IMPUTATION_NOTE, columns, int(is_missing.sum()))
    diagnostics.emit_warnings()
    return np.where(is_missing, schema.fill_values, X)


def list_target_names(y: Inputs) -> tuple[str, ...]:
    """Return the column names of a frame, or the name of a series."""
    if frames.is_frame(y):
        return tuple(frames.list_column_names(frames.normalize_frame(y)))
    return (name,) if isinstance(name := getattr(y, "name", None), str) and name else ()


def convert_targets(y: Inputs, schema: Schema | None) -> np.ndarray:
    """Return `y` as an array. A frame's columns take the order that they had in training."""
    names = list_target_names(y)
    y = validate_y(frames.normalize_frame(y) if frames.is_frame(y) else y)
    if schema is None or len(names) < 2 or set(names) != set(schema.targets):
        return y
    return y[:, [names.index(name) for name in schema.targets]]
