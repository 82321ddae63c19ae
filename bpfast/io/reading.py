"""`read`: from a file of any format to a `Dataset`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from bpfast import progress
from bpfast.arrays.samples import SampleView, is_memory_mapped, is_sparse
from bpfast.arrays.validation import create_sample_view, require_finite
from bpfast.datasets.dataset import Dataset
from bpfast.distributed.partitions import LocalPartition, Partitions
from bpfast.errors import EmptyDataError, InputError, format_option
from bpfast.io import paths
from bpfast.io.arrays import from_arrays, text_arrays
from bpfast.io.arrays.concatenation import concatenate_datasets
from bpfast.io.arrays.formats import find_array_reader
from bpfast.io.formats import read_table, reject_unsupported_format
from bpfast.io.from_tables import convert_tables
from bpfast.io.images import files as image_files
from bpfast.io.options import InputSpec, ReadOptions
from bpfast.io.streams import STANDARD_INPUT, spool_to_disk, wrap_read_errors
from bpfast.io.target_file import ExternalTargets, read_target_file
from bpfast.model.archive import is_model_file
from bpfast.model.model import Model
from bpfast.system.atomic import FilePath
from bpfast.tables.cells import format_number, parse_numeric_sentinels
from bpfast.tables.concatenation import concatenate_tables
from bpfast.tables.table import Table
from bpfast.tables.target_values import reject_target_sentinels

ColumnNames = str | int | Sequence[str | int]
TEXT_OPTIONS = ("header", "decimal", "sheet", "encoding")


def read(
    path: FilePath,
    *,
    target: ColumnNames = (),
    target_file: FilePath | None = None,
    ignore: ColumnNames = (),
    keep: ColumnNames = (),
    header: bool | None = None,
    missing: str | float | Sequence[str | float] = (),
    decimal: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    model: Model | None = None,
    labels: bool = True,
) -> Dataset:
    """Read examples from a table, a file of arrays, an image or a directory of images.

    Parameters
    ----------
    path : str or path-like
        It may be a pattern such as `parts/*.csv`, or `-` for standard input.
    target : str, int or sequence, optional
        The target's columns, or an array file's variable. By default it is inferred.
    target_file : str or path-like, optional
        A file that holds the targets alone.
    ignore, keep : str, int or sequence, optional
        Columns to leave out, and columns to use although they would be left out.
    header : bool, optional
        Whether the first row is a header. By default it is inferred.
    missing : str, float or sequence, optional
        Values that mean missing, such as -999.
    decimal : {".", ","}, optional
        The decimal mark, where the file is ambiguous.
    sheet : str, optional
        The name of a workbook's sheet.
    encoding : str, optional
        A text file's encoding. By default it is detected.
    model : Model, optional
        Encode the features as for this model. Then `y` is None if the file has no targets.
    labels : bool, default True
        With False, a row without a target is kept.

    Returns
    -------
    Dataset

    Examples
    --------
    >>> import pathlib, tempfile, bpfast
    >>> path = pathlib.Path(tempfile.mkdtemp(), "prices.csv")
    >>> _ = path.write_text("area;price\\n50,5;120\\n80,0;210\\n")
    >>> X, y = bpfast.read(path, target="price")
    >>> X.tolist(), y.tolist()
    ([[50.5], [80.0]], [120, 210])
    """
    if decimal not in (None, ".", ","):
        raise InputError(f"decimal must be '.' or ',', not {decimal!r}")
    options = ReadOptions(
        target=_to_list(target),
        target_file=None if target_file is None else Path(target_file),
        ignore=_to_list(ignore),
        keep=_to_list(keep),
        decimal=decimal,
        header=header,
        missing=[v if isinstance(v, str) else format_number(float(v)) for v in _to_list(missing)],
        sheet=sheet,
        encoding=encoding,
        expected=InputSpec.from_preprocessor(model.encoding if model else None),
        requires_targets=labels,
        prefers_test_set=model is not None,
    )
    with open_files(Path(path), options, None) as partitions:
        return partitions.get_local()


def _to_list(values: object) -> list:
    is_sequence = isinstance(values, Sequence | np.ndarray) and not isinstance(values, str)
    return list(values) if is_sequence else [values]  # type: ignore[call-overload]


@contextmanager
def open_files(
    pattern: Path, options: ReadOptions, cluster: str | None
) -> Iterator[Partitions[Dataset]]:
    """Read the files in this process, or as partitions on the workers of `cluster`."""
    if options.target_file is not None:
        options.reject_options(["target"], f"a file whose targets are in {options.target_file}")
    if cluster is None:
        with progress.show_progress(f"Reading {pattern.name}"):
            contents, targets = _read_pattern(options, pattern)
            with wrap_read_errors(contents.source):
                partitions = _create_datasets(LocalPartition(contents), options, targets)
        yield partitions
        return
    from bpfast.distributed.client import connect_client
    from bpfast.distributed.dask_partitions import DaskPartitions

    options.reject_options(["target_file"], "a cluster, where each file must hold its own targets")
    with connect_client(cluster) as client:
        files = client.submit(paths.list_files, pattern.absolute(), pure=False).result()
        read_partition = partial(_read_partition, options)
        yield _create_datasets(
            DaskPartitions.from_arguments(client, read_partition, files), options, None
        )


def _read_partition(options: ReadOptions, path: Path) -> Table | Dataset | None:
    try:
        return _read_pattern(options, path)[0]
    except EmptyDataError:
        return None


def _create_datasets(
    contents: Partitions, options: ReadOptions, targets: ExternalTargets | None
) -> Partitions[Dataset]:
    """Each of `contents` is a `Table`, or a `Dataset` of arrays or images."""
    kinds = set(contents.gather_results(isinstance, Table))
    if len(kinds) > 1:
        raise InputError("the files must be all tables, or all arrays with their own labels")
    datasets = convert_tables(contents, options, targets) if kinds == {True} else contents
    return datasets.map_partitions(_check_dataset, options)


def _check_dataset(data: Dataset, options: ReadOptions) -> Dataset:
    expected_count = options.expected.feature_count
    if options.requires_targets and data.y is None and expected_count is None:
        raise create_no_targets_error(data)
    if expected_count not in (None, data.shape[1]):
        raise InputError(
            f"the model takes {expected_count:,} inputs, but {data.source} has {data.shape[1]:,}"
        )
    if options.target_file is not None:
        data.label = data.label_source = str(options.target_file)
    return data


def create_no_targets_error(data: Dataset) -> InputError:
    return InputError(
        f"{data.source} has no labels. Name them with {format_option('target')}, "
        f"or add {format_option('target_file')}"
    )


def _describe_path(path: Path) -> str:
    return "standard input" if str(path) == STANDARD_INPUT else str(path)


def _read_pattern(
    options: ReadOptions, pattern: Path
) -> tuple[Table | Dataset, ExternalTargets | None]:
    files, target_file = paths.list_files(pattern), options.target_file
    if len(files) > 1:
        source = f"the {len(files):,} files of {pattern}"
        with wrap_read_errors(source):
            contents = _read_several_files(source, files, options)
        if target_file is not None and not isinstance(contents, Table):
            raise InputError(f"{source} must be all tables, or all arrays with their own labels")
        return contents, read_target_file(target_file, options) if target_file else None
    path = paths.find_idx_images(files[0], options.prefers_test_set) or files[0]
    if not (target_file or options.target):
        target_file = paths.find_idx_labels(path)
    targets = read_target_file(target_file, options) if target_file else None
    contents = _read_file(path, options._replace(target_file=target_file), targets)
    if isinstance(contents, Dataset) and target_file is not None:
        contents.label = contents.label_source = str(target_file)
    return contents, targets


def _read_several_files(source: str, files: list[Path], options: ReadOptions) -> Table | Dataset:
    if image_files.is_image_file(files[0]):
        _reject_options_for_images(source, options)
        return image_files.read_images(
            source, files, options, label_by_directory=options.requires_targets
        )
    tables, datasets, empty_names = [], [], []
    for path in files:
        try:
            contents = _read_file(path, options, None)
        except EmptyDataError:
            empty_names.append(str(path))
            continue
        if isinstance(contents, Table):
            tables.append(contents)
        else:
            datasets.append(contents)
    if not (tables or datasets):
        raise EmptyDataError(f"{source} have no examples")
    if tables and datasets:
        raise InputError(f"{source} must be all tables, or all arrays with their own labels")
    result = (
        concatenate_tables(source, tables) if tables else concatenate_datasets(source, datasets)
    )
    result.diagnostics.add("Found no examples in the file{s} {all}.", empty_names, len(empty_names))
    return result


def _reject_options_for_images(source: str, options: ReadOptions) -> None:
    names = "target", "target_file", "ignore", "keep", "missing", *TEXT_OPTIONS
    options.reject_options(names, f"the images of {source}")


def _read_file(
    path: Path, options: ReadOptions, targets: ExternalTargets | None
) -> Table | Dataset:
    source = _describe_path(path)
    with wrap_read_errors(source):
        if path.is_dir():
            _reject_options_for_images(source, options)
            return image_files.read_image_directory(path, options)
        with spool_to_disk(path) as stored, paths.extract_single_member(stored, source) as file:
            if not file.stat().st_size:
                raise EmptyDataError(f"{source} is empty")
            if is_model_file(file):
                raise InputError(f"{source} is a model, where data was expected")
            reject_unsupported_format(file, source)
            if image_files.is_image_file(file):
                _reject_options_for_images(source, options)
                return image_files.read_images(source, [file], options)
            if (read_arrays := find_array_reader(file)) is None:
                table = read_table(file, source, options)
                for name, value in paths.parse_hive_partitions(path).items():
                    table.append_constant_column(name, value)
                return table
            options.reject_options(TEXT_OPTIONS, f"{source}, which holds arrays")
            data = from_arrays.build_dataset(source, read_arrays(file), options)
        if read_arrays is text_arrays.read_libsvm:
            from_arrays.align_libsvm_indices(data, options.expected)
        data.y = targets.y if targets else data.y
        return _orient_and_validate_arrays(data, options)


def _orient_and_validate_arrays(data: Dataset, options: ReadOptions) -> Table | Dataset:
    feature_count, source = options.expected.feature_count, data.source
    is_matrix = isinstance(data.X, np.ndarray) and data.X.ndim == 2
    if data.y is None and is_matrix and feature_count not in data.shape:  # A column is the target.
        table = Table.from_matrix(
            source, from_arrays.orient_matrix(source, data.X, options, data.diagnostics)
        )
        table.diagnostics = data.diagnostics
        return table
    options.reject_options(["keep"], f"{source}, which has no columns that are left out")
    data = from_arrays.orient_dataset(data, feature_count)
    if parse_numeric_sentinels(options.missing):
        if not is_matrix:
            options.reject_options(["missing"], f"{source}, which is not a dense matrix")
        return _impute_arrays(data, options)
    if data.y is not None and feature_count is None and not options.missing:
        reject_target_sentinels(data.y, source)
    if not is_memory_mapped(data.X):  # A mapped file is read only once, when it is used.
        try:
            X = data.X
            require_finite(create_sample_view(X) if is_sparse(X) else SampleView(X, X.dtype))
        except InputError as error:
            raise InputError(f"in {source}, {error}") from None
    data.X = data.X.tocsr() if is_sparse(data.X) else data.X
    return data


def _impute_arrays(data: Dataset, options: ReadOptions) -> Dataset:
    """Only a table has missing values, so arrays with sentinels are read as one."""
    X, targets = data.X, None
    if data.y is not None and data.y.dtype.kind == "U":
        targets = ExternalTargets(data.y, {})
    elif data.y is not None:
        X = np.column_stack([X, data.y])
    table = Table.from_matrix(data.source, X)
    table.diagnostics, target_columns = data.diagnostics, [*range(data.shape[1], X.shape[1])]
    options = options._replace(target=target_columns, target_file=None, ignore=())
    return convert_tables(LocalPartition(table), options, targets).get_local()
