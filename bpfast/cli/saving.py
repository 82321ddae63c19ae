"""Writing a command's results to files."""

from __future__ import annotations

import csv
import importlib
import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from bpfast.cli import output
from bpfast.cli.overwrite_check import check_output_path, open_output
from bpfast.errors import InputError
from bpfast.text import escape_formula

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from bpfast.model.model import Model

DEFAULT_MODEL_PATH = Path("model.npz")
BATCH_ROWS = 10_000
PARQUET_SUFFIXES = (".parquet", ".pq")
COMPRESSION_MODULES = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}
# A table under one of these names would not be what the name says.
UNWRITTEN_TABLE_SUFFIXES = (
    *(".xlsx", ".xls", ".ods", ".json", ".jsonl", ".npy", ".npz", ".mat", ".arff", ".feather"),
    *(".arrow", ".h5", ".pkl", ".zip", ".zst", ".png", ".pdf"),
)


def check_model_path(out: Path | None, *inputs: Path | str | None) -> None:
    """Under the default name any file is kept under another name, and under `out` any model."""
    from bpfast.model.archive import is_model_file

    check_output_path(out or DEFAULT_MODEL_PATH, inputs, is_model_file if out else Path.exists)


def save_model(model: Model, out: Path | None, always_backs_up: bool = False) -> Path:
    from bpfast.model.archive import write_archive

    with open_output(out or DEFAULT_MODEL_PATH, always_backs_up or out is None) as file:
        write_archive(file, model.to_dict())
    return out or DEFAULT_MODEL_PATH


def check_figure_path(path: Path | None, *inputs: Path | None) -> None:
    if path is not None:
        from bpfast.plots.common import get_image_format

        get_image_format(path)
        check_output_path(path, inputs)


def save_figure(figure: Figure, path: Path, is_quiet: bool = False) -> None:
    from bpfast.plots import common

    with open_output(path) as file:
        common.write_figure(figure, file, common.get_image_format(path))
    if not is_quiet:
        output.print_stderr(f"Wrote {path}.")


def check_table_path(path: Path | None, *inputs: Path | None) -> None:
    check_output_path(path, inputs)
    if path is not None and path.suffix.lower() in UNWRITTEN_TABLE_SUFFIXES:
        raise InputError(
            f"cannot write a table as {path.suffix}: end its name with .csv, .tsv or .parquet"
        )


def save_table(path: Path | None, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write the format that the suffix of `path` names, by default CSV. None is standard output."""
    if path is None:
        for text in _format_delimited(header, rows, ","):
            output.print_stdout(text[:-1])
        return
    suffixes = [suffix.lower() for suffix in path.suffixes[-2:]] or [""]
    with open_output(path) as file:
        if suffixes[-1] in PARQUET_SUFFIXES:
            _write_parquet(file, header, rows)
        else:
            texts = _format_delimited(header, rows, "\t" if ".tsv" in suffixes else ",")
            module = COMPRESSION_MODULES.get(suffixes[-1])
            with (
                importlib.import_module(module).open(file, "wb")
                if module
                else nullcontext(file) as stream
            ):
                stream.writelines(text.encode() for text in texts)
    output.print_stderr(f"Wrote {path}.")


def _format_delimited(
    header: Sequence[str], rows: Iterable[Sequence[object]], separator: str
) -> Iterator[str]:
    remaining = chain([header], rows)
    while batch := list(islice(remaining, BATCH_ROWS)):
        text = io.StringIO()
        escaped = ([escape_formula(c) if isinstance(c, str) else c for c in row] for row in batch)
        csv.writer(text, delimiter=separator, lineterminator="\n").writerows(escaped)
        yield text.getvalue()


def _write_parquet(file: BinaryIO, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    import pyarrow as pa
    from pyarrow.parquet import write_table

    from bpfast.tables.arrow import convert_objects
    from bpfast.tables.table import clean_names

    remaining, tables = iter(rows), []
    while batch := list(islice(remaining, BATCH_ROWS)):
        arrays = [convert_objects(column) for column in zip(*batch, strict=True)]
        tables.append(pa.table(arrays, names=clean_names(header)))
    write_table(pa.concat_tables(tables, promote_options="permissive"), file)
