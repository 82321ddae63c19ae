"""Parquet files."""

from __future__ import annotations

from pathlib import Path

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from bpfast.errors import EmptyDataError
from bpfast.io.options import ReadOptions
from bpfast.tables.arrow import flatten_structs, load_arrow_tables
from bpfast.tables.table import Table

BATCH_CELLS = 2**21


def read_parquet(path: Path, source: str, options: ReadOptions) -> Table:
    with ParquetFile(path, pre_buffer=False) as file:
        if file.metadata.num_rows == 0:
            raise EmptyDataError(f"{source} has no examples")
        schema = file.schema_arrow
        names = _decode_columns(schema.empty_table()).column_names
        table = Table(source, names, len(names))
        metadata = schema.pandas_metadata or {"columns": [], "index_columns": []}
        categorical = [
            c["field_name"] for c in metadata["columns"] if c["pandas_type"] == "categorical"
        ]
        for column, name in enumerate(names):
            if name in categorical:
                table.declared.categorical.add(column)
            if name in metadata["index_columns"]:
                table.declared.identifiers.add(column)
        batches = file.iter_batches(max(1, BATCH_CELLS // len(names)))
        load_arrow_tables(table, (_decode_columns(pa.table(batch)) for batch in batches))
    return table


def _decode_columns(columns: pa.Table) -> pa.Table:
    """pandas stores periods and intervals in its own types, which only it can spell."""
    for index, field in enumerate(columns.schema):
        stored_name = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
        if getattr(field.type, "extension_name", stored_name).startswith("pandas."):
            from bpfast.tables.frames import convert_pandas

            frame = columns.select([index]).to_pandas()
            if frame.shape[1] == 1:  # Otherwise it is the index.
                columns = columns.set_column(index, field.name, convert_pandas(frame).column(0))
    return flatten_structs(columns)
