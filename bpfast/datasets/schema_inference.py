"""`infer_schema`: the one route from tables to training data, for files, frames and Dask alike.

Roles and types are inferred from a preview of all partitions. Each column is then fitted to every
partition, and the results are merged.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from bpfast.datasets.dataset import Dataset
from bpfast.datasets.labelled_table import LabelledTable, TargetSpec
from bpfast.diagnostics import Diagnostics
from bpfast.distributed.partitions import LocalPartition, Partitions
from bpfast.errors import InputError
from bpfast.preprocessing.columns import Column, NumericColumn, create_column, fit_columns
from bpfast.preprocessing.feature_table import FeatureTable
from bpfast.preprocessing.schema import Schema
from bpfast.tables import cells
from bpfast.tables.column_types import MAX_CATEGORIES, ColumnType, infer_column_types
from bpfast.tables.concatenation import concatenate_tables
from bpfast.tables.leakage import find_target_copies, is_one_to_one
from bpfast.tables.roles import (
    DropReason,
    RoleOptions,
    Roles,
    assign_roles,
    is_padding,
    require_features,
    resolve_columns,
)
from bpfast.tables.table import Table
from bpfast.tables.target_values import reject_target_sentinels

PREVIEW_ROWS = 6000  # From all partitions together.
MIN_PREVIEW_RUN = 10  # Consecutive rows, which show whether a column counts the rows.


def infer_schema(
    partitions: Partitions[LabelledTable],
    options: RoleOptions,
    *,
    requires_targets: bool = True,
    rejects_target_sentinels: bool = False,
    get_external_targets: Callable[[Table, list[int]], np.ndarray] | None = None,
) -> Partitions[Dataset]:
    """Infer and fit a schema, and bind every partition to it.

    `get_external_targets(table, id_columns)` supplies `y` from a file of its own.
    """
    preview = _gather_preview(partitions)
    table, roles = preview.table, assign_roles(preview.table, options)
    if get_external_targets is not None:
        y = get_external_targets(table, list_id_columns(roles))
        partitions = partitions.map_partitions(lambda partition: partition._replace(y=y))
        preview = preview._replace(y=y)
    elif roles.targets:
        names = [table.names[column] for column in roles.targets]
        spec = TargetSpec(names, roles.types[roles.targets[0]], requires_targets)
        partitions = partitions.map_partitions(LabelledTable.attach_targets, spec)
        preview = _gather_preview(partitions)
        if len(preview.table) != len(table):  # A column may have had values only in dropped rows.
            types = infer_column_types(preview.table)
            empty = [column for column in roles.features if types[column] is ColumnType.EMPTY]
            roles = roles.drop_features(empty, DropReason.EMPTY)
        table = preview.table
    if preview.y is not None and options.feature_count is None:
        kept = resolve_columns(table, options.keep)
        features = [column for column in roles.features if column not in kept]
        name = " ".join(preview.target_names)
        copies = find_target_copies(table, features, roles.types, preview.y, name)
        if partitions.local is None:  # The preview is only a sample.
            copies = [
                column
                for column in copies
                if partitions.map_reduce(
                    _is_copy_in_partition, operator.and_, table.names[column], roles.types[column]
                )
            ]
        roles = require_features(table, roles.drop_features(copies, DropReason.TARGET_COPY))
        if rejects_target_sentinels:
            reject_target_sentinels(preview.y, table.source)
    diagnostics = Diagnostics()
    for column, reason in roles.dropped.items():
        if reason is not DropReason.IGNORED and not is_padding(table, column, roles.types[column]):
            _note_dropped_column(diagnostics, table.quote_name(column), reason)
    schema = _fit_schema(partitions, _create_schema(preview, roles), diagnostics)
    id_names = [table.names[column] for column in list_id_columns(roles)]
    return partitions.map_partitions(_bind_schema, schema, id_names, diagnostics)


def _is_copy_in_partition(partition: LabelledTable, name: str, column_type: ColumnType) -> bool:
    assert partition.y is not None
    (column,) = partition.table.require_columns([name])
    return is_one_to_one(partition.table, column, column_type, partition.y)


def list_id_columns(roles: Roles) -> list[int]:
    """Return the columns that identify the rows: the IDs, or else the first of unique text."""
    ids = [column for column, reason in roles.dropped.items() if reason is DropReason.ID]
    texts = [column for column, reason in roles.dropped.items() if reason is DropReason.TEXT]
    return ids or texts[:1]


def _note_dropped_column(diagnostics: Diagnostics, quoted_name: str, reason: DropReason) -> None:
    diagnostics.add(f"Left out column{{s}} {{all}}: {reason}.", [quoted_name])


def _gather_preview(partitions: Partitions[LabelledTable]) -> LabelledTable:
    if partitions.local is not None:
        return partitions.local
    run_length = max(MIN_PREVIEW_RUN, PREVIEW_ROWS // (3 * len(partitions)))
    samples = partitions.gather_results(_sample_partition, run_length)
    if not samples:
        raise InputError("there are no examples")
    table = concatenate_tables(samples[0].table.source, [sample.table for sample in samples])
    targets = [sample.y for sample in samples if sample.y is not None]
    y = np.concatenate(targets) if len(targets) == len(samples) else None
    return samples[0]._replace(table=table, y=y)


def _sample_partition(partition: LabelledTable, run_length: int) -> LabelledTable:
    """Take runs from the start, middle and end, and a value of every column that has one."""
    table = partition.table
    mask = np.zeros(len(table), bool)
    for start in 0, len(table) // 2, max(0, len(table) - run_length):
        mask[start : start + run_length] = True
    sample = table.select_rows(mask)
    for column, column_type in enumerate(infer_column_types(sample)):
        if column_type is ColumnType.EMPTY:
            mask[table.find_missing_cells(column, cells.MISSING_STRINGS).argmin()] = True
    y = None if partition.y is None else partition.y[mask]
    return partition._replace(
        table=table.select_rows(mask).copy_without_caches(), y=y, weights=None
    )


def _create_schema(preview: LabelledTable, roles: Roles) -> Schema:
    """Return a schema whose columns are not fitted yet."""
    table, targets = preview.table, preview.target_names
    numeric_targets = []
    if preview.y is not None and all(roles.types[c] is ColumnType.NUMERIC for c in roles.targets):
        numeric_targets = [create_column(table, c, ColumnType.NUMERIC) for c in roles.targets]
    return Schema(
        inputs=tuple(create_column(table, c, roles.types[c]) for c in roles.features),
        targets=targets,
        order=tuple(dict.fromkeys([*table.names, *targets])),
        has_header=table.has_header,
        sentinels=table.sentinels,
        numeric_targets=tuple(c for c in numeric_targets if isinstance(c, NumericColumn)),
    )


def _fit_schema(
    partitions: Partitions[LabelledTable], schema: Schema, diagnostics: Diagnostics
) -> Schema:
    columns = [*schema.inputs, *schema.numeric_targets]
    row_count, columns = partitions.map_reduce(_fit_partition, _merge_fits, columns)
    inputs = []
    for column in columns[: len(schema.inputs)]:
        column = column.finalize(row_count, diagnostics)
        if 0 < column.width <= MAX_CATEGORIES:
            inputs.append(column)
        else:
            reason = DropReason.TEXT if column.width else DropReason.EMPTY
            _note_dropped_column(diagnostics, repr(column.name), reason)
    if not inputs:
        raise InputError(
            " ".join(["no column is usable as a feature.", *diagnostics.format_notes()])
        )
    targets = (c for c in columns[len(schema.inputs) :] if isinstance(c, NumericColumn))
    return schema._replace(inputs=tuple(inputs), numeric_targets=tuple(targets))


def _fit_partition(
    partition: LabelledTable, columns: Sequence[Column]
) -> tuple[int, list[Column]] | None:
    table = partition.table
    if partition.weights is not None:  # Rows of zero weight must have no effect.
        table = table.select_rows(partition.weights > 0)
    if len(table) == 0:
        return None
    indices = table.require_columns([column.name for column in columns])
    return len(table), fit_columns(table, indices, columns)


def _merge_fits(
    first: tuple[int, list[Column]], second: tuple[int, list[Column]]
) -> tuple[int, list[Column]]:
    pairs = zip(first[1], second[1], strict=True)
    return first[0] + second[0], [a.merge(b) for a, b in pairs]  # type: ignore[arg-type]


def _bind_schema(
    partition: LabelledTable, schema: Schema, id_names: Sequence[str], diagnostics: Diagnostics
) -> Dataset:
    table = copy.copy(partition.table)  # Dask may run this twice on one partition.
    table.diagnostics = table.diagnostics.merge(diagnostics)
    indices = table.require_columns(schema.column_names)
    id_columns = [column for column in map(table.find_column, id_names) if column is not None]
    features = FeatureTable(table, indices, schema, is_training=True)
    return partition._replace(table=table).create_dataset(features, id_columns)


def refit_schema(data: Dataset) -> Dataset:
    """Fit the columns of a table that was already read again, to the rows of non-zero weight."""
    if not (isinstance(data.features, FeatureTable) and data.features.is_training):
        return data
    table = data.features.table.copy_without_caches()
    table.diagnostics = Diagnostics()  # The data set already has these notes.
    schema = data.features.schema
    partition = LabelledTable(table, weights=data.weights)
    fitted = _fit_schema(
        LocalPartition(partition), schema._replace(numeric_targets=()), Diagnostics()
    )
    schema = schema._replace(inputs=fitted.inputs)
    features = FeatureTable(
        table, table.require_columns(schema.column_names), schema, is_training=True
    )
    return replace(data, features=features, schema=schema)
