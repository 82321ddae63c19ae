"""`open_partitions`: whatever a user passes as `X` and `y`, as partitions of `Dataset`s."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from numbers import Real
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bpfast.arrays.labels import format_labels
from bpfast.arrays.samples import Inputs
from bpfast.arrays.validation import (
    is_categorical,
    require_target_count,
    validate_sample_weight,
    validate_total_weight,
    validate_y,
)
from bpfast.datasets.dataset import Dataset
from bpfast.datasets.labelled_table import LabelledTable
from bpfast.datasets.schema_inference import infer_schema, refit_schema
from bpfast.diagnostics import Diagnostics
from bpfast.distributed.partitions import LocalPartition, Partitions, is_dask
from bpfast.errors import EmptyDataError, InputError
from bpfast.preprocessing.conversion import convert_targets, list_target_names
from bpfast.preprocessing.schema import Schema
from bpfast.tables import frames
from bpfast.tables.column_types import ColumnType
from bpfast.tables.roles import RoleOptions
from bpfast.tables.table import clean_names, find_name
from bpfast.tables.target_values import extract_targets, list_missing_labels
from bpfast.text import join_truncated

if TYPE_CHECKING:
    from pandas import DataFrame


class FrameOptions(NamedTuple):
    target: Sequence[str | int] = ()
    keep: Sequence[str | int] = ()
    is_training: bool = False  # Whether to infer a schema, if `schema` is None.
    schema: Schema | None = None  # A model's.
    classes: np.ndarray | None = None  # A model's.


@contextmanager
def open_partitions(
    X: Inputs | Dataset | Partitions[Dataset],
    y: Inputs | None,
    weights: ArrayLike | None = None,
    cluster: str | None = None,
    options: FrameOptions = FrameOptions(),  # noqa: B008
) -> Iterator[Partitions[Dataset]]:
    """Dask data stays on its cluster, and the connection lasts as long as the block."""
    is_frame = frames.is_frame(X)
    if options.target and (y is not None or not is_frame):
        raise InputError("target= names a column of a data frame X, and replaces y")
    if options.keep and not is_frame:
        raise InputError("keep= names columns of a data frame X. For a file, pass it to read")
    if isinstance(X, Partitions):
        yield X
        return
    if y is None and not options.target and not (isinstance(X, Dataset) and X.y is not None):
        raise InputError("y is missing: give the label or the value of each example")
    if cluster is not None and not is_dask(X):
        raise InputError("cluster= needs X as a Dask array or data frame")
    if isinstance(X, Dataset):
        yield LocalPartition(_override_dataset(X, y, weights, options))
        return
    with ExitStack() as stack:
        create_partition = partial(_create_dataset, options)
        partitions: Partitions[Dataset]
        if is_dask(X):
            from bpfast.distributed.client import connect_client

            client = stack.enter_context(connect_client(cluster))
            from bpfast.distributed.collections import partition_collections

            others = [
                y if y is None or is_dask(y) else validate_y(y),
                weights if weights is None or is_dask(weights) else np.asarray(weights),
            ]
            partitions = partition_collections(
                client, partial(_skip_empty, create_partition), X, others
            )
        else:
            partitions = LocalPartition(data := create_partition(X, y, weights))
            if data.weights is not None:
                validate_total_weight(data.weights.sum())
        if is_frame and options.is_training and options.schema is None:
            role_options = RoleOptions(keep=options.keep, has_external_targets=True, is_frame=True)
            partitions = infer_schema(partitions.map_partitions(_convert_to_table), role_options)
        if is_frame:
            partitions.map_reduce(attrgetter("diagnostics"), Diagnostics.merge).emit_warnings()
        yield partitions


def _override_dataset(
    data: Dataset, y: Inputs | None, weights: ArrayLike | None, options: FrameOptions
) -> Dataset:
    if y is None and weights is None:
        return data
    data = copy.copy(data)
    if y is not None:
        data.y, data.has_declared_classes = convert_targets(y, options.schema), is_categorical(y)
    data.weights = validate_sample_weight(weights, data.shape[0])
    if options.is_training and options.schema is None and data.weights is not None:
        validate_total_weight(data.weights.sum())
        return data if data.weights.all() else refit_schema(data)
    return data


def _skip_empty(
    create_partition: partial[Dataset], X: Inputs, y: Inputs | None, weights: ArrayLike | None
) -> Dataset | None:
    try:
        return create_partition(X, y, weights) if np.shape(X)[0] else None
    except EmptyDataError:
        return None


def _create_dataset(
    options: FrameOptions, X: Inputs, y: Inputs | None, weights: ArrayLike | None
) -> Dataset:
    """`features` is still the user's own array or frame."""
    if frames.is_frame(X):
        X = frames.normalize_frame(X)
    if options.target:
        return _split_target_columns(X, weights, options)
    data = Dataset(X, convert_targets(y, options.schema), has_declared_classes=is_categorical(y))
    assert data.y is not None
    if len(shape := getattr(X, "shape", [])) == 2 and shape[0]:
        require_target_count(shape[0], data.y)
    data.label, data.weights = [*list_target_names(y)], validate_sample_weight(weights, len(data.y))
    return data


def _split_target_columns(
    frame: DataFrame, weights: ArrayLike | None, options: FrameOptions
) -> Dataset:
    """Rows without a target are dropped. Labels keep the frame's own spelling and type."""
    indices = _find_target_columns(frames.list_column_names(frame), options.target)
    others = [index for index in range(frame.shape[1]) if index not in indices]
    X, y = frames.select_columns(frame, others), frames.select_columns(frame, indices)
    table = frames.convert_frame(y).mask_sentinels(
        options.schema.sentinels if options.schema else ()
    )
    classes = [] if options.classes is None else format_labels(options.classes).tolist()
    is_missing = np.zeros(len(table), bool)
    for column in range(len(indices)):
        missing_labels = list_missing_labels(table, column, classes) if column in table.text else ()
        is_missing |= table.find_missing_cells(column, missing_labels)
    weights, diagnostics = validate_sample_weight(weights, len(table)), Diagnostics()
    if is_missing.all():
        raise EmptyDataError(f"X has no row with a value in {table.describe_column(0)}")
    if is_missing.any():
        note = "Left out {n} row{s} with no {all}."
        diagnostics.add(note, map(repr, table.names), np.count_nonzero(is_missing))
        X, y = frames.select_rows(X, ~is_missing), frames.select_rows(y, ~is_missing)
        weights = None if weights is None else weights[~is_missing]
    values = np.asarray(y)
    if table.declared.categorical and values.dtype.kind == "O":  # Such as `pandas.cut`'s intervals.
        values = np.frompyfunc(lambda v: v if isinstance(v, Real) else str(v), 1, 1)(values)
    elif (
        not table.text and values.dtype.kind not in "biuf"
    ):  # Durations, decimals or nullable numbers.
        values = extract_targets(table, range(len(indices)), ColumnType.NUMERIC).y[~is_missing]
    return Dataset(
        X,
        validate_y(values),
        label=[*table.names],
        weights=weights,
        has_declared_classes=table.declared.categorical == {0} and len(indices) == 1,
        diagnostics=diagnostics,
    )


def _find_target_columns(raw_names: list[str], targets: Sequence[str | int]) -> list[int]:
    names, indices = clean_names(raw_names), []
    for target in map(str, targets):
        index = raw_names.index(target) if target in raw_names else find_name(names, target)
        if index is None:
            listing = join_truncated(map(repr, raw_names), 20)
            raise InputError(f"X has no column {target!r}. It has {listing}")
        if raw_names.count(raw_names[index]) > 1:
            raise InputError(f"X has several columns named {target!r}. Rename all but the target")
        indices.append(index)
    return indices


def _convert_to_table(data: Dataset) -> LabelledTable:
    table = frames.convert_frame(data.features)
    table.diagnostics = data.diagnostics.merge(table.diagnostics)
    names = tuple(map(str, data.label)) if isinstance(data.label, list) else ()
    return LabelledTable(table, data.y, data.weights, names, data.has_declared_classes)
