"""JSON records: one list of objects, or an object on each line."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np

from bpfast.errors import EmptyDataError, InputError
from bpfast.io.options import ReadOptions
from bpfast.io.streams import read_text
from bpfast.preprocessing.schema import Schema
from bpfast.system.limits import require_memory
from bpfast.tables.arrow import convert_records, flatten_record
from bpfast.tables.table import Table, find_name

ADVICE = 'Each row must be like {"size": 3, "label": "a"}, as from to_json(orient="records")'


def read_json(path: Path, source: str, options: ReadOptions) -> Table:
    require_memory(10 * path.stat().st_size, source)
    text, row_numbers = read_text(path, options.encoding), None
    document, end = json.JSONDecoder().raw_decode(
        text := text.rstrip(), len(text) - len(text.lstrip())
    )
    if end < len(text):
        lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
        records = [_parse_line(source, number, line) for number, line in lines.items()]
        row_numbers = np.array(list(lines))
    else:
        records = document if isinstance(document, list) else [document]
    objects = [record for record in records if isinstance(record, dict)]
    are_objects = len(objects) == len(records)
    if not are_objects or (
        isinstance(document, dict)
        and len(records) == 1
        and _is_table(document, options.expected.schema)
    ):
        raise InputError(f"{source} is JSON, but not records. {ADVICE}")
    if not any(records):
        raise EmptyDataError(f"{source} has no examples")
    table = convert_records(source, objects)
    table.row_numbers = row_numbers
    return table


def _parse_line(source: str, number: int, line: str) -> object:
    try:
        return json.loads(line)
    except ValueError:
        raise InputError(f"{source}, row {number}: it is not one record. {ADVICE}") from None


def _is_table(document: dict, schema: Schema | None) -> bool:
    """Return whether a lone object holds whole columns, as pandas' default JSON does."""
    if not any(isinstance(value, dict | list) for value in document.values()):
        return False
    scalars = [
        key for key, value in flatten_record(document).items() if not isinstance(value, list)
    ]
    return schema is None or all(find_name(scalars, name) is None for name in schema.column_names)
