"""Typed columns as a `Table`. Frames, Parquet, workbooks, JSON and records all use it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from bpfast.tables.cells import format_number
from bpfast.tables.table import Batch, Table

TICKS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)


def load_arrow_tables(table: Table, pieces: Iterable[pa.Table]) -> None:
    """Fill `table` from consecutive `pieces`, which have a column for each of its names."""

    def convert_batch(batch: pa.RecordBatch) -> Batch:
        arrays = [
            _convert_array(table, column, array) for column, array in enumerate(batch.columns)
        ]
        return Batch.from_arrow(pa.RecordBatch.from_arrays(arrays, names=table.names))

    table.load_batches(
        convert_batch(batch) for piece in pieces for batch in piece.to_batches(2**16)
    )


def flatten_structs(table: pa.Table) -> pa.Table:
    """Replace each struct column by its fields, named `parent.field`."""
    while any(map(types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def _convert_array(table: Table, column: int, array: pa.Array) -> pa.Array:
    """Convert `array` to float64 or string, and record in `table` what its type declares."""
    if types.is_dictionary(array.type):
        table.declared.categorical.add(column)
        array = array.dictionary_decode()
    kind = array.type
    if types.is_boolean(kind):
        table.declared.boolean.add(column)
        return array.cast(pa.float64())
    if types.is_duration(kind):
        ticks = array.cast(pa.int64()).cast(pa.float64(), safe=False)
        return pc.divide(ticks, TICKS_PER_SECOND[kind.unit])
    if types.is_timestamp(kind):
        array = array.cast(pa.timestamp(kind.unit))  # The instant in UTC.
    # An ID stays text, since float64 would lose its last digits.
    is_quantity = types.is_integer(kind) and not table.has_id_name(column)
    is_real = types.is_floating(kind) or types.is_decimal(kind) or types.is_null(kind)
    if (is_quantity or is_real) and column not in table.declared.categorical:
        if types.is_decimal(kind):  # Arrow's direct cast is not correctly rounded.
            array = array.cast(pa.string())
        return array.cast(pa.float64(), safe=False)
    if isinstance(kind, pa.BaseExtensionType):
        return pa.array(map(format_cell, array.to_pylist()), pa.string())
    try:
        return array.cast(pa.string()).fill_null("")
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        table.declared.nested.add(column)
        return pa.repeat("", len(array))


def format_cell(value: object) -> str:
    if isinstance(value, float):
        return format_number(float(value))
    return "" if value is None else str(value).strip()


def convert_objects(values: Sequence[object]) -> pa.Array:
    """Convert Python objects to an array of their common type, or else to strings."""
    values = [None if isinstance(value, str) and not value else value for value in values]
    try:
        array = pa.array(values, from_pandas=True)
        if not (isinstance(array.type, pa.BaseExtensionType) or types.is_struct(array.type)):
            return array
    except CONVERSION_ERRORS:
        pass
    if any(isinstance(value, list | dict) for value in values):
        return pa.nulls(len(values), pa.list_(pa.null()))
    return pa.array(map(format_cell, values), pa.string())


def load_rows(table: Table, rows: Sequence[Sequence[object]]) -> None:
    arrays = [convert_objects(values) for values in zip(*rows, strict=True)]
    load_arrow_tables(table, [pa.table(arrays, names=table.names)])


def flatten_record(record: Mapping, prefix: str = "") -> dict[str, object]:
    """Replace each nested mapping by its items, named `parent.key`."""
    flat: dict[str, object] = {}
    for key, value in record.items():
        if isinstance(value, Mapping):
            flat |= flatten_record(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def convert_records(source: str, records: Sequence[Mapping]) -> Table:
    """Build a table with a row for each record. A key that a record lacks is a missing value."""
    rows = [flatten_record(record) for record in records]
    # The record with the most keys shows the order of the columns.
    names = list(max(rows, key=len) | {name: None for row in rows for name in row})
    table = Table(source, names, len(names))
    load_rows(table, [[row.get(name) for name in names] for row in rows])
    return table
