"""Assignment of a role to each column: target, feature, or dropped for a stated reason."""

from __future__ import annotations

import re
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from bpfast.arrays.labels import normalize_name
from bpfast.errors import InputError, format_option
from bpfast.tables.column_types import FEATURE_TYPES, MAX_CATEGORIES, ColumnType, infer_column_types
from bpfast.tables.numeric_values import get_numbers
from bpfast.tables.table import Table
from bpfast.tables.target_names import NameRank, rank_target_name
from bpfast.tables.target_selection import is_mostly_missing, select_target_columns
from bpfast.text import join_truncated

ROW_NUMBER_NAMES = frozenset(
    {"n", "i", "num", "number", "obs", "sample", "case", "record", "line", "entry"}
)
DATE_NAME_PATTERN = re.compile(
    r"(?i:(^|[\W_])(date|datetime|timestamp|datum)$|^date[\W_])|[a-z]Date$"
)
# From about 1950 to 2100: a spreadsheet's days, YYYYMMDD, and Unix seconds and ms from 1990.
NUMERIC_DATE_RANGES = ((18_000, 73_000), (1950e4, 2100e4), (6e8, 4e9), (6e11, 4e12))
REMARKS_NAME_PATTERN = re.compile(r"(?i)(comment|note|remark)s?$")
ColumnNames = Sequence[str | int]


class DropReason(StrEnum):
    """The values appear in `Dataset.notes`."""

    IGNORED = "ignored"
    ID = "an ID"
    DATE = "dates"
    TEXT = "mostly unique text, or over 1,000 categories"
    EMPTY = "empty"
    NESTED = "lists or bytes"
    REMARKS = "remarks"
    TARGET_COPY = "a copy of the label"


class RoleOptions(NamedTuple):
    target: ColumnNames = ()
    ignore: ColumnNames = ()
    keep: ColumnNames = ()
    has_external_targets: bool = False  # Whether `y` comes from outside the table.
    feature_count: int | None = None  # That of a model without a schema, which will read the table.
    is_frame: bool = False  # A frame keeps row numbers in its index, so only a name marks an ID.


class Roles(NamedTuple):
    features: list[int]
    targets: list[int]
    types: list[ColumnType]
    dropped: dict[int, DropReason]

    def drop_features(self, columns: Sequence[int], reason: DropReason) -> Roles:
        dropped = self.dropped | dict.fromkeys(columns, reason)
        features = [column for column in self.features if column not in dropped]
        return self._replace(features=features, dropped=dropped)


def resolve_columns(table: Table, names: ColumnNames) -> list[int]:
    """Resolve the user's column names: headers, "first", "last" or indices, also as "a,b"."""
    columns: list[int] = []
    column_count = len(table.names)
    for name in map(str, names):
        column = table.find_column(name) if table.has_header else None
        index = {"first": "0", "last": "-1"}.get(name.lower(), name)
        if column is not None:
            columns.append(column)
        elif re.fullmatch(r"-?\d+", index) and -column_count <= int(index) < column_count:
            columns.append(int(index) % column_count)
        elif "," in name:
            columns += resolve_columns(table, [*filter(None, map(str.strip, name.split(",")))])
        else:
            listing = f"numbered 0 to {column_count - 1}"
            if table.has_header:
                listing = join_truncated(table.names, 12)
            raise InputError(f"{table.source} has no column {name!r}. Its columns are {listing}")
    return list(dict.fromkeys(columns))


def assign_roles(table: Table, options: RoleOptions) -> Roles:
    types = infer_column_types(table)
    targets = resolve_columns(table, options.target)
    ignored, kept = resolve_columns(table, options.ignore), resolve_columns(table, options.keep)
    for column in {*targets} & {*ignored} | {*kept} & {*targets, *ignored}:
        names = ", ".join(map(format_option, ("target", "ignore", "keep")))
        raise InputError(f"{table.describe_column(column)} is named by two of {names}")
    dropped = dict.fromkeys(ignored, DropReason.IGNORED)
    remaining = [column for column in range(len(types)) if column not in {*dropped, *targets}]
    if options.feature_count == len(remaining) and not table.has_header:
        return Roles(remaining, targets, types, dropped)
    needs_target = not (targets or options.has_external_targets)
    usable_count = sum(types[column] in FEATURE_TYPES for column in remaining)
    other_feature_count = 0 if options.is_frame else usable_count - (2 if needs_target else 1)
    for column in remaining:
        if column in kept:
            types[column] = _get_kept_type(table, column, types[column])
        elif reason := _find_drop_reason(table, column, types[column], other_feature_count):
            dropped[column] = reason
    if needs_target and options.feature_count != len({*remaining} - {*dropped}):
        candidates = [
            column
            for column in remaining
            if column not in kept
            and column not in table.declared.identifiers
            and not is_padding(table, column, types[column])
        ]
        if len(remaining) > 1 and candidates:
            targets = select_target_columns(table, candidates, types, dropped)
    features = [column for column in remaining if column not in dropped and column not in targets]
    if needs_target and not targets and options.feature_count is None:
        features = []
    return require_features(table, Roles(features, targets, types, dropped))


def require_features(table: Table, roles: Roles) -> Roles:
    if roles.features:
        return roles
    message = f"{table.source} needs a target column and at least one feature column"
    if roles.dropped:
        reasons = (f"{table.describe_column(c)} is {reason}" for c, reason in roles.dropped.items())
        message += (
            f" ({join_truncated(reasons, 3)}). Name a column in {format_option('keep')} to use it"
        )
    raise InputError(message)


def is_padding(table: Table, column: int, column_type: ColumnType) -> bool:
    """Return whether a column is empty and unnamed, as a separator at the end of each row makes."""
    is_named = table.has_header and not re.fullmatch(r"|\.\d+|Unnamed: \d+", table.names[column])
    return column_type is ColumnType.EMPTY and not is_named


def _get_kept_type(table: Table, column: int, column_type: ColumnType) -> ColumnType:
    prefix = f"{table.describe_column(column)} cannot be kept"
    if column_type in (ColumnType.EMPTY, ColumnType.NESTED):
        raise InputError(f"{prefix}: it is {DropReason[column_type.name]}")
    if column_type is ColumnType.TEXT:
        if len(table.get_dictionary(column).values) > MAX_CATEGORIES:
            raise InputError(f"{prefix}: it has over {MAX_CATEGORIES:,} categories")
        return ColumnType.CATEGORICAL
    return ColumnType.NUMERIC if column_type is ColumnType.DATE else column_type


def _find_drop_reason(
    table: Table, column: int, column_type: ColumnType, other_feature_count: int
) -> DropReason | None:
    name = table.names[column]
    may_be_id = other_feature_count == 0 or rank_target_name(name) < NameRank.LIKELY
    if may_be_id and is_identifier(table, column, column_type, other_feature_count):
        return DropReason.ID
    if column_type not in FEATURE_TYPES:
        return DropReason[column_type.name]
    # Prices have such magnitudes too, so the name must also indicate a date.
    if column_type is ColumnType.NUMERIC and DATE_NAME_PATTERN.search(name):
        values = get_numbers(table, column)
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        if any(first < low and high < last for first, last in NUMERIC_DATE_RANGES):
            return DropReason.DATE
    if REMARKS_NAME_PATTERN.match(name) and is_mostly_missing(table, column, column_type):
        return DropReason.REMARKS
    return None


def is_identifier(
    table: Table, column: int, column_type: ColumnType, other_feature_count: int = 3
) -> bool:
    """Beside few other features, a column of 1, 2, 3 is an independent variable, not an ID."""
    name, is_numeric = table.names[column], column_type is ColumnType.NUMERIC
    if column_type is ColumnType.EMPTY:
        return False
    if column in table.declared.identifiers:
        return True
    if table.has_id_name(column):
        if name.lower() not in ("", "no", "key", "index", "row"):
            return True
        has_fractions = is_numeric and (get_numbers(table, column) % 1 > 0).any()
        return not has_fractions and len(table.get_dictionary(column).values) > 0.9 * len(table)
    is_unnamed = not table.has_header or name.isdigit()
    min_feature_count = 1 if is_unnamed or normalize_name(name) in ROW_NUMBER_NAMES else 3
    if not is_numeric or len(table) < 5 or other_feature_count < min_feature_count:
        return False
    return _holds_row_numbers(table, column, is_unnamed)


def _holds_row_numbers(table: Table, column: int, is_unnamed: bool) -> bool:
    if column > 0 and column in table.block_indices and len(table.blocks[0]) > 1:
        # Two values settle almost every column of a wide table, without a pass over it.
        first, second = table.blocks[0][:2, table.block_indices[column]].tolist()
        if first not in (0, 1) or second != first + 1:
            return False
    values = get_numbers(table, column)
    if (values != values.round()).any() or np.isinf(values).any():
        return False
    steps = np.diff(values)
    has_few_skips = len(steps) >= 20 and steps.min() > 0 and np.median(steps) == 1
    is_counter = bool((steps == 1).all() or has_few_skips)
    if is_counter and values[0] in (0, 1):
        return True
    if not (column == 0 and is_unnamed and len(table) >= 20):
        return False
    is_large = values.min() >= 1000 and np.median(values) > 1e5
    return is_counter or bool(is_large and len(np.unique(values)) > 0.9 * len(values))
