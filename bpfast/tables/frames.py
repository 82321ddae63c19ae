"""Data frames of pandas, polars and Arrow, and Python records, as a `Table`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeGuard

import numpy as np

from bpfast.errors import InputError
from bpfast.tables.table import ID_NAME_PATTERN, Table, normalize_column_name

if TYPE_CHECKING:
    import pyarrow as pa
    from pandas import DataFrame, Series

SOURCE = "X"


def is_frame(X: object) -> TypeGuard[DataFrame]:
    # Looking at the class avoids resolving the schema of a polars `LazyFrame`.
    return hasattr(type(X), "columns")


def is_records(X: object) -> bool:
    """Return whether `X` is a mapping, or a list of mappings."""
    first = X[0] if isinstance(X, list | tuple) and X else X
    return isinstance(first, Mapping)


def is_series(X: object) -> TypeGuard[Series]:
    return hasattr(X, "to_frame") and getattr(X, "ndim", 0) == 1 and bool(getattr(X, "size", 0))


def normalize_frame(frame: DataFrame) -> DataFrame | pa.Table:
    """Return a pandas frame unchanged, and any other frame as an Arrow table."""
    if hasattr(frame, "iloc"):
        return frame
    import pyarrow as pa

    if type(frame).__module__.startswith("polars"):
        import polars as pl

        types = frame.collect_schema().items()
        # Arrow has no 128-bit integers, and cannot decode dictionaries of string views.
        wide = {name: pl.String for name, kind in types if str(kind) in ("Int128", "UInt128")}
        return frame.lazy().cast(wide).collect().to_arrow(compat_level=pl.CompatLevel.oldest())
    return pa.table(frame)


def list_column_names(frame: DataFrame | pa.Table) -> list[str]:
    """`frame` is normalised."""
    return [str(name) for name in (frame.columns if hasattr(frame, "iloc") else frame.column_names)]


def select_columns(frame: DataFrame | pa.Table, indices: list[int]) -> DataFrame | pa.Table:
    """`frame` is normalised."""
    return frame.iloc[:, indices] if hasattr(frame, "iloc") else frame.select(indices)


def name_columns(X: np.ndarray | DataFrame, names: Sequence[str]) -> DataFrame | pa.Table:
    """Return an array or a frame as a frame whose columns have `names`, in order."""
    import pyarrow as pa

    from bpfast.tables.arrow import convert_objects

    if is_frame(X):
        frame = normalize_frame(X)
        return (
            frame.set_axis(names, axis=1)
            if hasattr(frame, "iloc")
            else frame.rename_columns(list(names))
        )
    if X.dtype == object:
        return pa.table([convert_objects(column.tolist()) for column in X.T], names=list(names))
    return pa.table(list(X.T.astype(float, order="C")), names=list(names))


def select_rows(frame: DataFrame | pa.Table, mask: np.ndarray) -> DataFrame | pa.Table:
    """`frame` is normalised."""
    return frame.iloc[mask] if hasattr(frame, "iloc") else frame.filter(mask)


def convert_frame(frame: DataFrame) -> Table:
    frame = normalize_frame(frame)
    names = list_column_names(frame)
    if 0 in frame.shape:
        raise InputError(
            f"X has no {'features' if frame.shape[0] else 'examples'}: shape {frame.shape}"
        )
    if hasattr(frame, "iloc") and not any(map(ID_NAME_PATTERN.search, names)):
        dtypes = set(frame.dtypes)
        if all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in dtypes):
            return Table.from_matrix(SOURCE, np.asarray(frame), names)
    from bpfast.tables import arrow

    columns = arrow.flatten_structs(convert_pandas(frame) if hasattr(frame, "iloc") else frame)
    table = Table(SOURCE, columns.column_names, columns.num_columns)
    arrow.load_arrow_tables(table, [columns])
    return table


def convert_pandas(frame: DataFrame) -> pa.Table:
    import pyarrow as pa

    arrays = [_convert_series(series) for _, series in frame.items()]
    return pa.table(arrays, names=list_column_names(frame))


def _convert_series(series: Series) -> pa.Array:
    import pandas as pd
    import pyarrow as pa

    from bpfast.tables import arrow

    if isinstance(series.dtype, pd.SparseDtype):
        series = series.sparse.to_dense()
    if isinstance(series.dtype, pd.CategoricalDtype):
        codes = series.cat.codes.to_numpy()
        categories = _convert_series(series.cat.categories.to_series())
        return pa.DictionaryArray.from_arrays(
            codes, pa.chunked_array([categories]).combine_chunks(), mask=codes < 0
        )
    if not isinstance(series.dtype, pd.PeriodDtype | pd.IntervalDtype):
        try:
            array = pa.array(series, from_pandas=True)
            if not isinstance(array.type, pa.BaseExtensionType):
                return array
        except arrow.CONVERSION_ERRORS:
            return arrow.convert_objects(series.astype(object).where(series.notna(), None).tolist())
    return pa.array(series.astype("string"), pa.string())


def convert_user_records(X: Mapping | Sequence[Mapping], expected_names: Sequence[str]) -> Table:
    """Convert the keys of `X` that match `expected_names`.

    In a single mapping, values that are sequences are whole columns.
    """
    from bpfast.tables import arrow

    keys = set(map(normalize_column_name, expected_names))
    records = [arrow.flatten_record(record) for record in ([X] if isinstance(X, Mapping) else X)]
    names = [name for name in set().union(*records) if normalize_column_name(name) in keys]
    if not names:
        Table(SOURCE, [], 0).require_columns(expected_names)
    records = [{name: record.get(name) for name in names} for record in records]
    if isinstance(X, Mapping) and any(
        np.array(value, object).ndim for value in records[0].values()
    ):
        columns = [np.ravel(np.array(values, object)) for values in records[0].values()]
        if len({len(values) for values in columns}) > 1:
            raise InputError("the lists in X differ in length")
        records = [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
    if not records:
        raise InputError("X has no examples")
    return arrow.convert_records(SOURCE, records)
