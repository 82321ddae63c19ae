"""Targets in a file of their own."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np

from bpfast.arrays.labels import normalize_name
from bpfast.errors import InputError
from bpfast.io.arrays import from_arrays
from bpfast.io.arrays.formats import find_array_reader
from bpfast.io.formats import read_table, reject_unsupported_format
from bpfast.io.options import ReadOptions
from bpfast.io.streams import spool_to_disk, wrap_read_errors
from bpfast.tables.column_types import ColumnType, infer_column_types
from bpfast.tables.roles import is_identifier
from bpfast.tables.table import Table
from bpfast.tables.target_values import extract_targets


class ExternalTargets(NamedTuple):
    y: np.ndarray
    ids: dict[str, list[str]]  # Each ID column's keys, by its normalised name.

    def align_to_table(self, table: Table, id_columns: list[int]) -> np.ndarray:
        """Join on an ID that both files have, under any header, or else go row by row."""
        for column in id_columns:
            name, keys = table.names[column], _list_id_keys(table, column)
            supersets = (ids for ids in self.ids.values() if {*keys} <= {*ids})
            target_keys = self.ids.get(normalize_name(name)) or next(supersets, None)
            if target_keys is None:
                continue
            if target_keys == keys:
                return self.y
            indices = {key: index for index, key in enumerate(target_keys)}
            if len(indices) < len(target_keys):
                raise InputError(f"the labels' column {name!r} repeats IDs, in another order")
            for row, key in enumerate(keys):
                if key not in indices:
                    cell = table.list_cells(column)[row]
                    raise InputError(f"there is no label for {name} {cell} of {table.source}")
            table.diagnostics.add("Matched the labels to the examples by {all}.", [repr(name)])
            note = "Left out {n} label{s} of IDs that have no example."
            table.diagnostics.add(note, count=len(indices.keys() - keys))
            return self.y[[indices[key] for key in keys]]
        if self.ids and id_columns:
            raise InputError(f"the IDs of {table.source} are not all among those of its labels")
        if len(self.y) != len(table):
            raise InputError(
                f"{table.source} has {len(table):,} examples, but there are {len(self.y):,} labels"
            )
        return self.y


def read_target_file(path: Path, options: ReadOptions) -> ExternalTargets:
    with wrap_read_errors(path), spool_to_disk(path) as file:
        reject_unsupported_format(file, str(path))
        if (read_arrays := find_array_reader(file)) is None:
            own_options = options._replace(header=None, sheet=None, requires_targets=True)
            return _extract_from_table(read_table(file, str(path), own_options), options)
        variables = read_arrays(file)
        names = [name for name in variables if from_arrays.Y_NAME.fullmatch(name.lower())]
        if len(names := names or list(variables)) != 1:
            contents = from_arrays.describe_variables(variables)
            raise InputError(f"{path} should hold labels alone, not {contents}")
        return ExternalTargets(from_arrays.to_label_array(variables[names[0]]), {})


def _extract_from_table(table: Table, options: ReadOptions) -> ExternalTargets:
    """Each row belongs to an example, so none may be missing."""
    table = table.mask_sentinels(options.sentinels)
    types = infer_column_types(table)
    columns = [column for column, kind in enumerate(types) if kind is not ColumnType.EMPTY]
    ids = [
        c for c in columns[:-1] if types[c] is ColumnType.TEXT or is_identifier(table, c, types[c])
    ]
    ids = ids or [column for column in columns[1:] if is_identifier(table, column, types[column])]
    columns = [column for column in columns if column not in ids] or [0]
    y, is_missing = extract_targets(table, columns, types[columns[0]], options.expected.classes)
    if is_missing.any():
        location = table.describe_cell(int(is_missing.argmax()), columns[0])
        raise InputError(f"{location}: the label is missing")
    named_ids = [column for column in ids if table.has_header and table.names[column]]
    keys = {normalize_name(table.names[c]): _list_id_keys(table, c) for c in named_ids}
    return ExternalTargets(from_arrays.to_label_array(y), keys)


def _list_id_keys(table: Table, column: int) -> list[str]:
    return [cell.lstrip("0") if cell.isdigit() else cell for cell in table.list_cells(column)]
