"""Inference of a column's type from its cells."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from enum import Enum, auto

import numpy as np

from bpfast.tables import cells
from bpfast.tables.table import Table

MAX_CATEGORIES = 1000
FEW_VALUES = 10


class ColumnType(Enum):
    NUMERIC = auto()
    CATEGORICAL = auto()
    DATE = auto()
    TEXT = auto()  # Mostly unique strings, or more than `MAX_CATEGORIES` distinct ones.
    EMPTY = auto()
    NESTED = auto()


FEATURE_TYPES = (ColumnType.NUMERIC, ColumnType.CATEGORICAL)


def infer_column_types(table: Table) -> list[ColumnType]:
    is_empty = np.ones(len(table.block_indices), bool)
    for block in table.blocks:
        for rows in block[:8], block:  # The first rows show that most columns are not empty.
            if is_empty.any():
                is_empty[is_empty] = np.isnan(rows[:, is_empty]).all(axis=0)
    types = {column: infer_text_column_type(table, column) for column in table.text}
    for column, index in table.block_indices.items():
        types[column] = ColumnType.EMPTY if is_empty[index] else ColumnType.NUMERIC
    return [types[column] for column in range(len(table.names))]


def infer_text_column_type(table: Table, column: int) -> ColumnType:
    if column in table.declared.nested:
        return ColumnType.NESTED
    is_declared = column in table.declared.categorical
    missing_strings = {""} if is_declared else cells.MISSING_NUMBER_STRINGS
    counts = Counter(table.sample_cells(column))
    if counts.keys() <= missing_strings:  # The sample may have missed a sparse column's values.
        counts = Counter(table.get_dictionary(column).values.to_pylist())
    present = {cell: count for cell, count in counts.items() if cell not in missing_strings}
    if not present:
        is_empty = counts.keys() <= cells.MISSING_STRINGS | {"-"}
        return ColumnType.EMPTY if is_empty else ColumnType.CATEGORICAL
    cell_count = sum(present.values())
    if not is_declared:
        strings = {cell: count for cell, count in present.items() if not cells.is_number(cell)}
        if sum(count for cell, count in strings.items() if cells.is_date(cell)) > cell_count / 2:
            return ColumnType.DATE
        if _is_mostly_numeric(present, strings):
            return ColumnType.NUMERIC
        if len(table) == cell_count == len(present) > 4:
            return ColumnType.TEXT
    if len(present) > min(max(FEW_VALUES, cell_count / 2), MAX_CATEGORIES):
        return ColumnType.TEXT
    has_too_many = len(table.get_dictionary(column).values) > MAX_CATEGORIES
    return ColumnType.TEXT if has_too_many else ColumnType.CATEGORICAL


def _is_mostly_numeric(counts: dict[str, int], string_counts: dict[str, int]) -> bool:
    """`counts` counts the cells that are present, and `string_counts` those that are no numbers."""
    total, string_total = sum(counts.values()), sum(string_counts.values())
    if len(counts) <= FEW_VALUES:  # Levels such as 1, 2, 3 and "4+" are categories.
        return string_total <= total / 2 and string_total < max(3, total / 20)
    if _are_codes([count for cell, count in string_counts.items() if cell[:1].isalpha()], total):
        return False  # This spares parsing the cells of an ID or of free text.
    unit = find_shared_unit(string_counts) or ""
    unparsed = {
        cell: count
        for cell, count in string_counts.items()
        if not cells.is_number(cells.strip_qualifier(cell.removesuffix(unit).rstrip()))
    }
    has_mostly_values = (
        sum(unparsed.values()) <= total / 2 or len(counts) > 10 * len(unparsed) + FEW_VALUES
    )
    return has_mostly_values and not _are_codes(unparsed.values(), total)


def _are_codes(unparsed_counts: Collection[int], total: int) -> bool:
    """Codes such as ticket numbers are categories, although some of them are all digits."""
    return len(unparsed_counts) > FEW_VALUES and sum(unparsed_counts) > total / 10


def find_shared_unit(strings: Collection[str]) -> str | None:
    """Return the unit that follows a number in all of many `strings`, placeholders aside."""
    values = [cells.strip_qualifier(text) for text in strings if not cells.is_placeholder(text)]
    values = [text for text in values if not cells.is_number(text)]
    if len(values) <= FEW_VALUES or not (unit := cells.find_unit(values[0])):
        return None
    return unit if all(cells.find_unit(text) == unit for text in values) else None
