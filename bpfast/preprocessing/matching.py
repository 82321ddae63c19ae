"""Location of a model's columns in a later table: by name, or else by position."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from bpfast.arrays.labels import UNKNOWN, format_labels, match_strings
from bpfast.errors import InputError
from bpfast.preprocessing.columns import NumericColumn
from bpfast.preprocessing.schema import Schema
from bpfast.tables import cells
from bpfast.tables.categories import encode_categories
from bpfast.tables.column_types import ColumnType, infer_column_types
from bpfast.tables.numeric_values import get_numbers
from bpfast.tables.table import ID_NAME_PATTERN, Table
from bpfast.text import format_count, join_truncated


class ColumnMatch(NamedTuple):
    features: list[int]
    targets: list[int]  # Empty unless the table has all of them.


def match_columns(table: Table, schema: Schema, classes: np.ndarray | None = None) -> ColumnMatch:
    if table.has_header and schema.has_header:
        features = table.require_columns(schema.column_names)
        found = [table.find_column(name) for name in schema.targets]
    else:
        layout = {name: index for index, name in enumerate(_find_layout(table, schema, classes))}
        features = [layout[name] for name in schema.column_names]
        found = [layout.get(name) for name in schema.targets]
    targets = [column for column in found if column is not None and column not in features]
    return ColumnMatch(features, targets if len(targets) == len(schema.targets) else [])


def _find_layout(table: Table, schema: Schema, classes: np.ndarray | None) -> tuple[str, ...]:
    """Name the columns by position. The targets and the dropped columns may be absent."""
    used = {*schema.column_names, *schema.targets}
    without_targets = [name for name in schema.order if name not in schema.targets]
    without_dropped = [name for name in schema.order if name in used]
    layouts = {
        tuple(names)
        for names in (schema.order, without_targets, without_dropped, schema.column_names)
        if len(names) == len(table.names)
    }
    if not layouts:
        raise InputError(
            f"{table.source} has {format_count(len(table.names), 'column')}, but the model was "
            f"trained on {len(schema.order)}, or {len(without_targets)} without the label"
        )
    types = infer_column_types(table)
    layouts = {names for names in layouts if _is_plausible(table, types, names, schema, classes)}
    if len(layouts) > 1:
        layouts = {
            names for names in layouts if _find_stray_id(table, types, names, schema) is None
        }
    if len(layouts) != 1:
        raise InputError(
            f"{table.source} has no header to match, and its columns do not plainly follow the "
            f"training data's. Give these, in this order: {join_truncated(schema.column_names, 12)}"
        )
    layout = layouts.pop()
    if (column := _find_stray_id(table, types, layout, schema)) is not None:
        absent = join_truncated(without_targets[len(layout) :] or schema.targets)
        raise InputError(
            f"{table.source}: {table.describe_column(column)} looks like the ID that training left "
            f"out. If so, the model's column {absent} is absent, counting by position"
        )
    return layout


def _is_plausible(
    table: Table,
    types: list[ColumnType],
    layout: tuple[str, ...],
    schema: Schema,
    classes: np.ndarray | None,
) -> bool:
    """Return whether the columns that `layout` makes targets or IDs could be such."""
    features = set(schema.column_names)
    for column, name in enumerate(layout):
        if name in features or types[column] is ColumnType.EMPTY:
            continue
        is_numeric = types[column] is ColumnType.NUMERIC
        has_fractions = is_numeric and (get_numbers(table, column) % 1 > 0).any()
        if name not in schema.targets:
            was_id = ID_NAME_PATTERN.search(name) or name == "0"
            if has_fractions and was_id and layout != schema.order:
                return False
        elif classes is not None and (has_fractions or is_numeric == (classes.dtype.kind == "U")):
            levels = encode_categories(table, column, cells.MISSING_STRINGS).levels
            if (match_strings(levels, format_labels(classes).tolist()) == UNKNOWN).all():
                return False
    return True


def _find_stray_id(
    table: Table, types: list[ColumnType], layout: tuple[str, ...], schema: Schema
) -> int | None:
    """Return a column that `layout` makes a feature, but that held IDs in training."""
    features = {column.name: column for column in schema.inputs}
    for column, (name, original) in enumerate(zip(layout, schema.order, strict=False)):
        feature, was_dropped = features.get(name), original not in {*features, *schema.targets}
        if feature is None or not was_dropped or types[column] is not ColumnType.NUMERIC:
            continue
        values = get_numbers(table, column)
        if (values != values.round()).any() or len(np.unique(values)) < len(values):
            continue
        if len(values) >= 3 and (np.diff(values) == 1).all():
            return column
        if isinstance(feature, NumericColumn) and values.min() > 2 * feature.high - feature.low:
            return column
    return None
