"""Detection of feature columns that only restate the target."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bpfast.arrays.labels import format_labels, normalize_label
from bpfast.tables.categories import encode_categories
from bpfast.tables.column_types import ColumnType
from bpfast.tables.numeric_values import get_numbers
from bpfast.tables.table import Table
from bpfast.tables.target_names import split_name

MIN_ROWS_FOR_COPY = 10  # In fewer rows, a column can equal the target by coincidence.
MIN_ROWS_FOR_RECODING = 30
MIN_ROWS_PER_CLASS = 5  # Any two columns of unique values are in one-to-one correspondence.
HEAD_ROWS = 30


def find_target_copies(
    table: Table, columns: Sequence[int], types: Sequence[ColumnType], y: np.ndarray, y_name: str
) -> list[int]:
    """Return the `columns` that equal `y`, or that hold its classes under other codes."""
    if y.ndim > 1 or len(y) < MIN_ROWS_FOR_COPY:
        return []
    # Rows with equal targets have equal values in a copy. The first rows rule out most columns.
    head = table.blocks[0][:HEAD_ROWS]
    _, first_rows, inverse = np.unique(y[: len(head)], return_index=True, return_inverse=True)
    is_possible = (head == head[first_rows[inverse]]).all(axis=0)
    is_possible &= (head[first_rows[1:]] != head[first_rows[:-1]]).all(axis=0)
    if len(first_rows) > len(head) / 2 and y.dtype.kind != "U" and len(np.unique(y)) > len(y) / 5:
        is_possible &= (head == y[: len(head), None]).all(axis=0)
    indices = table.block_indices

    def is_candidate(column: int) -> bool:
        if column in indices:
            return is_possible[indices[column]]
        head_cells = table.text[column].slice(0, len(head)).to_pylist()
        return len(set(zip(head_cells, inverse.tolist(), strict=True))) == len(set(head_cells))

    candidates = list(filter(is_candidate, columns))
    if not candidates:
        return []
    classes, first_rows, inverse = np.unique(y, return_index=True, return_inverse=True)
    may_be_recoded = len(y) >= max(MIN_ROWS_FOR_RECODING, MIN_ROWS_PER_CLASS * len(classes))

    def is_copy(column: int) -> bool:
        is_numeric = types[column] is ColumnType.NUMERIC
        levels, values = _encode_column(table, column, types[column])
        if not _identifies_classes(values, first_rows, inverse):
            return False
        by_class = values[first_rows]
        spellings = format_labels(by_class) if is_numeric else np.array([*levels, ""])[by_class]
        if is_numeric and y.dtype.kind != "U":
            is_equal = np.array_equal(by_class, classes)
        else:
            keys = [*map(normalize_label, format_labels(classes).tolist())]
            is_equal = [*map(normalize_label, spellings.tolist())] == keys
        if is_equal or not may_be_recoded or len(classes) < 2:
            return is_equal
        # A real feature may separate the classes too, so a recoding needs more evidence.
        if set(split_name(table.names[column]).split()) & set(split_name(y_name).split()):
            return True
        return _are_integer_codes(spellings) != _are_integer_codes(format_labels(classes)) and (
            not is_numeric or _are_integer_codes(spellings)
        )

    return list(filter(is_copy, candidates))


def is_one_to_one(table: Table, column: int, column_type: ColumnType, y: np.ndarray) -> bool:
    """Return whether each value of `column` occurs with one target, and each target with one."""
    _, values = _encode_column(table, column, column_type)
    _, first_rows, inverse = np.unique(y, return_index=True, return_inverse=True)
    return _identifies_classes(values, first_rows, inverse)


def _identifies_classes(values: np.ndarray, first_rows: np.ndarray, inverse: np.ndarray) -> bool:
    """`first_rows` and `inverse` are the indices that `np.unique` returns for the targets."""
    by_class = values[first_rows]
    return np.array_equal(values, by_class[inverse]) and len(np.unique(by_class)) == len(by_class)


def _encode_column(
    table: Table, column: int, column_type: ColumnType
) -> tuple[Sequence[str], np.ndarray]:
    """Return the categories and each row's index into them, or no categories and the numbers."""
    if column_type is ColumnType.NUMERIC:
        return [], get_numbers(table, column)
    return encode_categories(table, column, missing_strings=())


def _are_integer_codes(spellings: np.ndarray) -> bool:
    return all(
        text.lstrip("-").isdigit() or text in ("True", "False") for text in spellings.tolist()
    )
