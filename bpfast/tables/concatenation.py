"""Concatenation of the tables of several files or partitions."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from bpfast.errors import InputError
from bpfast.tables.table import Batch, Table

if TYPE_CHECKING:
    import pyarrow as pa


def concatenate_tables(source: str, tables: list[Table]) -> Table:
    """Match columns by name. A column that one table lacks is empty in its rows.

    The blocks of `tables` are released as they are copied, so that memory does not double.
    """
    widest = max(tables, key=lambda table: (table.has_header, len(table.names)))
    result = Table(source, widest.names if widest.has_header else None, len(widest.names))
    mappings = [_map_columns(table, widest, result) for table in tables]
    pairs = list(zip(tables, mappings, strict=True))
    text_columns = {
        c for table, mapping in pairs for c, own in mapping.items() if own in table.text
    }
    numeric_columns = [column for column in range(len(result.names)) if column not in text_columns]
    marks = {table.default_decimal for table in tables} - {None}
    result.default_decimal = marks.pop() if len(marks) == 1 else None
    result.forced_decimal, result.is_target_last = widest.forced_decimal, widest.is_target_last
    result.sentinels = widest.sentinels

    def iterate_batches() -> Iterator[Batch]:
        for table, mapping in pairs:
            text = {
                column: _get_strings(table, mapping.get(column), result.default_decimal)
                for column in sorted(text_columns)
            }
            # An absent column takes index -1, at which a column of NaN is appended.
            indices = [table.block_indices.get(mapping.get(c, -1), -1) for c in numeric_columns]
            start = 0
            while table.blocks:
                block = table.blocks.pop(0)
                if indices != list(range(block.shape[1])):
                    block = np.column_stack([block, np.full(len(block), np.nan)])[:, indices]
                yield Batch(block, {c: array.slice(start, len(block)) for c, array in text.items()})
                start += len(block)

    starts = np.cumsum([0, *map(len, tables)]).tolist()
    result.file_starts = {start: table.source for start, table in zip(starts, tables, strict=False)}
    result.row_numbers = np.concatenate([_get_row_numbers(table) for table in tables])
    result.load_batches(iterate_batches())
    return result


def _map_columns(table: Table, widest: Table, result: Table) -> dict[int, int]:
    """Map each column of `result` to that of `table`, and carry over its notes and declarations."""
    if not table.has_header and len(table.names) != len(widest.names):
        raise InputError(f"{table.source} and {widest.source} differ in their number of columns")
    mapping = {}
    for own, name in enumerate((table if table.has_header else widest).names):
        if (column := result.find_column(name)) is None:
            raise InputError(f"{table.source} has a column {name!r}, which {widest.source} lacks")
        mapping[column] = own
    absent = [
        f"{name!r} in {table.source}" for c, name in enumerate(result.names) if c not in mapping
    ]
    result.diagnostics.add("Took as empty the absent column{s} {some}.", absent, len(absent))
    result.diagnostics = result.diagnostics.merge(table.diagnostics)
    for merged, declared in zip(result.declared, table.declared, strict=True):
        merged.update(column for column, own in mapping.items() if own in declared)
    return mapping


def _get_strings(table: Table, column: int | None, decimal: str | None) -> pa.Array:
    import pyarrow as pa
    import pyarrow.compute as pc

    if column is None:
        return pa.repeat("", len(table))
    values, indices = table.get_dictionary(column)
    if column in table.block_indices and decimal == ",":
        values = pc.replace_substring(values, ".", ",")
    return values.take(indices)


def _get_row_numbers(table: Table) -> np.ndarray:
    if table.row_numbers is None:
        return table.example_indices + 1
    return table.row_numbers[table.example_indices]
