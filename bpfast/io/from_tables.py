"""Tables from files as data sets: with a schema inferred for training, or with a model's."""

from __future__ import annotations

from bpfast.datasets.dataset import Dataset
from bpfast.datasets.labelled_table import LabelledTable, TargetSpec
from bpfast.datasets.schema_inference import infer_schema
from bpfast.distributed.partitions import Partitions
from bpfast.errors import InputError, format_option
from bpfast.io.options import ReadOptions
from bpfast.io.target_file import ExternalTargets
from bpfast.preprocessing.feature_table import FeatureTable
from bpfast.preprocessing.images import SAMPLE_ROWS, detect_image_spec, is_square_image_size
from bpfast.preprocessing.matching import match_columns
from bpfast.preprocessing.schema import Schema
from bpfast.tables.aggregate_rows import drop_aggregate_rows
from bpfast.tables.column_types import ColumnType, infer_column_types
from bpfast.tables.roles import RoleOptions, is_identifier, is_padding, resolve_columns
from bpfast.tables.shifted_rows import reject_shifted_rows
from bpfast.tables.table import Table


def convert_tables(
    tables: Partitions[Table], options: ReadOptions, targets: ExternalTargets | None = None
) -> Partitions[Dataset]:
    prepared, expected = (
        tables.map_partitions(_prepare_table, options, targets is None),
        options.expected,
    )
    if expected.schema is not None:
        return prepared.map_partitions(_match_schema, expected.schema, options, targets)
    role_options = RoleOptions(
        options.target, options.ignore, options.keep, targets is not None, expected.feature_count
    )
    return infer_schema(
        prepared,
        role_options,
        requires_targets=options.requires_targets,
        rejects_target_sentinels=not options.missing,
        get_external_targets=targets and targets.align_to_table,
    )


def _prepare_table(table: Table, options: ReadOptions, holds_targets: bool) -> LabelledTable | None:
    """Mask sentinels and drop aggregate rows. Reject shifted rows and unlabelled images."""
    schema = options.expected.schema
    table = table.mask_sentinels(options.sentinels)
    table.forced_decimal = options.decimal or table.forced_decimal
    table = drop_aggregate_rows(table, schema.categories if schema else ())
    if len(table) == 0:
        return None
    reject_shifted_rows(table)
    is_training = options.expected.feature_count is None
    if is_training and holds_targets and not (options.target or table.has_header or table.text):
        sample = table.blocks[0][:SAMPLE_ROWS]  # The last pixel must not be taken for the label.
        if is_square_image_size(sample.shape[1]) and detect_image_spec(sample):
            option = format_option("target_file")
            raise InputError(
                f"{table.source} holds images without labels. Name their file with {option}"
            )
    return LabelledTable(table)


def _match_schema(
    partition: LabelledTable, schema: Schema, options: ReadOptions, targets: ExternalTargets | None
) -> Dataset:
    table, classes = partition.table, options.expected.classes
    features, target_columns = match_columns(table, schema, classes)
    _require_consistent_options(table, features, options)
    target_columns = resolve_columns(table, options.target) or target_columns
    types, used = infer_column_types(table), {*features, *target_columns}
    others = [column for column in range(len(types)) if column not in used]
    new_names = [
        table.quote_name(column)
        for column in others
        if table.has_header
        and table.names[column] not in schema.order
        and not is_padding(table, column, types[column])
    ]
    note = "Left out column{s} {all}: the model was not trained on it."
    table.diagnostics.add(note, new_names, len(new_names))
    id_columns = [
        column for column in others if _is_probable_id_column(table, column, types[column])
    ]
    id_columns = id_columns or [column for column in others if types[column] is ColumnType.TEXT][:1]
    if targets is not None:
        partition = partition._replace(y=targets.align_to_table(table, id_columns))
    elif target_columns:
        spec = TargetSpec(
            names=[table.names[column] for column in target_columns],
            first_type=types[target_columns[0]],
            is_required=options.requires_targets,
            classes=classes,
            number_formats=[column.number_format for column in schema.numeric_targets],
        )
        partition = partition.attach_targets(spec)
    return partition.create_dataset(FeatureTable(partition.table, features, schema), id_columns)


def _require_consistent_options(table: Table, features: list[int], options: ReadOptions) -> None:
    """A script may repeat its training options, even for a file that lacks those columns."""
    for name, should_be_feature in ("ignore", False), ("keep", True):
        for text in ",".join(map(str, getattr(options, name))).split(","):
            column = table.find_column(text) if text and table.has_header else None
            if column is not None and (column in features) != should_be_feature:
                raise InputError(
                    f"{format_option(name, text)} has no effect: a model reads the columns that it "
                    "was trained on. Train again with that option"
                )


def _is_probable_id_column(table: Table, column: int, column_type: ColumnType) -> bool:
    if not table.has_header:  # There may be too few rows to tell, but the model never used it.
        return column == 0 and column_type is not ColumnType.EMPTY
    try:
        return is_identifier(table, column, column_type)
    except InputError:  # A malformed number, in a column that is not needed.
        return False
