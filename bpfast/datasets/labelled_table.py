"""A table with its targets, on its way to becoming a `Dataset`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from bpfast.datasets.dataset import Dataset
from bpfast.errors import InputError
from bpfast.preprocessing.feature_table import FeatureTable
from bpfast.tables.column_types import ColumnType
from bpfast.tables.numeric_values import NumberFormat
from bpfast.tables.table import Table
from bpfast.tables.target_values import extract_targets


class TargetSpec(NamedTuple):
    """How to read the targets from a table's own columns."""

    names: Sequence[str]
    first_type: ColumnType
    is_required: bool = True  # If not, no row is dropped, and unreadable targets are ignored.
    classes: np.ndarray | None = None  # A model's.
    number_formats: Sequence[NumberFormat] = ()  # A model's.


class LabelledTable(NamedTuple):
    table: Table
    y: np.ndarray | None = None
    weights: np.ndarray | None = None
    target_names: tuple[str, ...] = ()
    has_declared_classes: bool = False

    def __sizeof__(self) -> int:  # As for `Dataset`.
        return self.table.__sizeof__()

    def attach_targets(self, spec: TargetSpec) -> LabelledTable:
        """Read `y` from the table, and drop the rows that have none."""
        table, named = self.table, self._replace(target_names=tuple(spec.names))
        columns = table.require_columns(spec.names)
        try:
            y, is_missing = extract_targets(
                table, columns, spec.first_type, spec.classes, spec.number_formats
            )
        except InputError:
            if spec.is_required:
                raise
            return named
        if is_missing.all() or (is_missing.any() and not spec.is_required):
            return named
        table = table.drop_rows(is_missing, "Skipped {n} row{s} without a target: {some}.")
        return named._replace(table=table, y=y[~is_missing])

    def create_dataset(self, features: FeatureTable, id_columns: Sequence[int]) -> Dataset:
        table = self.table
        labels: list[str | int] = [
            name if table.has_header else int(name) for name in self.target_names
        ]
        return Dataset(
            features,
            self.y,
            table.source,
            label=labels[0] if len(labels) == 1 else labels or None,
            label_source=", ".join(f"column {label!r}" for label in labels) or None,
            schema=features.schema,
            ids={table.names[c] or "row": partial(table.list_cells, c) for c in id_columns},
            positions=table.example_indices,
            rows=None if table.row_numbers is None else table.row_numbers[table.example_indices],
            weights=self.weights,
            has_declared_classes=self.has_declared_classes,
            diagnostics=table.diagnostics,
        )
