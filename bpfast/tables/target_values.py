"""A table's target columns as `y`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bpfast.arrays.labels import UNKNOWN, cast_integral_labels, format_labels, match_strings
from bpfast.arrays.targets import is_class_like
from bpfast.errors import AmbiguousInputError, InputError
from bpfast.tables import cells
from bpfast.tables.categories import MISSING, encode_categories, find_typos, get_missing_strings
from bpfast.tables.column_types import ColumnType
from bpfast.tables.numeric_values import (
    NumberFormat,
    create_not_a_number_error,
    parse_numeric_column,
)
from bpfast.tables.table import Table

MIN_ROWS_FOR_SENTINEL = 10


class TargetValues(NamedTuple):
    y: np.ndarray
    is_missing: np.ndarray  # For each row. The `y` of such a row is arbitrary.


def extract_targets(
    table: Table,
    columns: Sequence[int],
    first_type: ColumnType,
    classes: np.ndarray | None = None,
    number_formats: Sequence[NumberFormat] = (),
) -> TargetValues:
    """Read `columns`, the first of which has `first_type`. The last two arguments are a model's."""
    has_text_classes = classes is not None and classes.dtype.kind == "U"
    is_regression = bool(number_formats) and classes is None
    is_numeric = first_type in (ColumnType.NUMERIC, ColumnType.EMPTY) or is_regression
    if len(columns) == 1 and (
        not is_numeric or has_text_classes or _has_leading_zeros(table, columns[0])
    ):
        return _extract_labels(table, columns[0], classes)
    formats = number_formats if len(number_formats) == len(columns) else [None] * len(columns)
    y = np.array([_parse_target(table, *pair) for pair in zip(columns, formats, strict=True)]).T
    is_missing = np.isnan(y).any(axis=1)
    y[is_missing] = 0
    if len(columns) > 1:
        return TargetValues(y, is_missing)
    if columns[0] in table.declared.boolean:
        return TargetValues(y[:, 0] == 1, is_missing)
    return TargetValues(cast_integral_labels(y[:, 0]), is_missing)


def _parse_target(table: Table, column: int, number_format: NumberFormat | None) -> np.ndarray:
    """Unlike a feature's, a target's placeholders and censored values are never guessed at."""
    parsed = parse_numeric_column(table, column, number_format)
    for text, row in (parsed.placeholders | parsed.qualified).items():
        raise create_not_a_number_error(table, row, column, text)
    require_not_infinite(table, column, parsed.values)
    return parsed.values


def require_not_infinite(table: Table, column: int, values: np.ndarray) -> None:
    for row in np.flatnonzero(np.isinf(values))[:1]:
        raise InputError(f"{table.describe_cell(row, column)}: the number is infinite. Correct it")


def _extract_labels(table: Table, column: int, classes: np.ndarray | None) -> TargetValues:
    class_names = [] if classes is None else format_labels(classes).tolist()
    categories = encode_categories(table, column, list_missing_labels(table, column, class_names))
    levels, codes, is_missing = *categories, categories.codes == MISSING
    if classes is None:
        description = table.describe_column(column)
        corrections = find_typos(categories.count_levels(), description, table.diagnostics)
        levels = [corrections.get(level, level) for level in levels]
    else:
        indices = match_strings(levels, class_names)
        if (indices != UNKNOWN).all():
            return TargetValues(classes[np.append(indices, 0)][codes], is_missing)
        pairs = zip(levels, indices, strict=True)
        levels = [level if index == UNKNOWN else class_names[index] for level, index in pairs]
    has_text_classes = classes is not None and classes.dtype.kind == "U"
    if not has_text_classes and all(re.fullmatch(r"0|-?[1-9]\d{0,14}", text) for text in levels):
        y = np.array([*map(int, levels), 0])[codes]
        # Integers that would be taken for a regression's values stay text, and so stay classes.
        if classes is not None or is_class_like(y[~is_missing]):
            return TargetValues(y, is_missing)
    return TargetValues(np.array([*levels, ""])[codes], is_missing)


def _has_leading_zeros(table: Table, column: int) -> bool:
    """A label such as 007 is a name, and keeps its spelling."""
    cell_sample = table.sample_cells(column) if column in table.text else []
    return any(re.fullmatch(r"0\d+", cell) for cell in cell_sample)


def list_missing_labels(table: Table, column: int, classes: Sequence[str] = ()) -> frozenset[str]:
    """A missing label drops its row, so "None" is a class, and so is "NA" beside "EU" and "AS"."""
    labels = set(table.get_dictionary(column).values.to_pylist()) - cells.MISSING_STRINGS
    missing_labels = get_missing_strings(table, column) - {"None", *classes}
    are_codes = len(labels) > 1 and all(len(label) > 1 and label.isupper() for label in labels)
    if are_codes and not classes and not labels & {"TRUE", "YES"}:
        return missing_labels - {"NA"}
    return missing_labels


def reject_target_sentinels(y: np.ndarray, source: str) -> None:
    """Ask about a target such as -200 or 9999, far from all others, which may mean "missing"."""
    for column in y.reshape(len(y), -1).T if y.dtype.kind in "iuf" else ():
        values = column.astype(float)
        if is_class_like(values):
            continue
        for extreme in float(values.min()), float(values.max()):
            others = values[values != extreme]
            count, text = len(values) - len(others), cells.format_number(extreme)
            if _is_likely_sentinel(extreme, count, others):
                raise AmbiguousInputError(
                    f"in {source}, the target is {text} in {count:,} of the rows, and from "
                    f"{others.min():g} to {others.max():g} in the others. "
                    f"Does {text} mean missing?",
                    "missing",
                    {text: f"{text} means missing", "": f"{text} is a real value"},
                )


def _is_likely_sentinel(value: float, count: int, others: np.ndarray) -> bool:
    if len(others) < MIN_ROWS_FOR_SENTINEL or value == 0 or value % 1:
        return False
    low, high = others.min(), others.max()
    distance, is_only_negative = max(low - value, value - high), value < 0 <= low
    is_all_nines = cells.format_number(value).strip("-9") == ""
    if distance > high - low and (is_only_negative or is_all_nines or count > 2):
        return True
    if not (is_only_negative and count > 2):
        return False
    is_isolated = distance > 10 * (high - low) / len(np.unique(others))
    return bool(is_isolated and (distance > np.std(others) or (others % 1).any()))
