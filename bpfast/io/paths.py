"""The files that a path or a pattern stands for."""

from __future__ import annotations

import glob
import re
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

from bpfast.errors import InputError
from bpfast.io.streams import read_head
from bpfast.system.atomic import FilePath
from bpfast.system.limits import require_disk
from bpfast.text import join_truncated


def list_files(pattern: FilePath) -> list[Path]:
    """Expand a pattern, or a directory that is one Parquet table. Any other path is itself."""
    path = Path(pattern)
    if path.is_dir():
        return _list_parquet_files(path) or [path]
    if path.exists() or not glob.has_magic(str(pattern)):
        return [path]
    # As in a directory, `**` does not enter the working directories of Spark and Delta Lake.
    literal_parts = set(path.parts)
    matches = map(Path, sorted(glob.glob(str(pattern), recursive=True)))  # noqa: PTH207
    paths = [p for p in matches if not any(map(_is_metadata, set(p.parent.parts) - literal_parts))]
    if not paths:
        raise InputError(f"no file matches {pattern}")
    return paths


def _is_metadata(name: str) -> bool:
    return name.startswith(("_", ".")) and "=" not in name


def _list_parquet_files(directory: Path) -> list[Path]:
    """`pyarrow.dataset` would list the same files, but importing it also imports pandas."""
    entries = [path for path in directory.iterdir() if not _is_metadata(path.name)]
    if not all(
        path.suffix == ".parquet" or (path.is_dir() and "=" in path.name) for path in entries
    ):
        return []
    files = (path for path in sorted(directory.rglob("*")) if path.is_file())
    return [path for path in files if not any(map(_is_metadata, path.relative_to(directory).parts))]


def parse_hive_partitions(path: Path) -> dict[str, str]:
    """Return the columns that directories hold, as in `label=cat/0.parquet`."""
    columns: dict[str, str] = {}
    for directory in path.parents:
        name, is_pair, value = unquote(directory.name).partition("=")
        if not is_pair:
            break
        columns = {name: value.replace("__HIVE_DEFAULT_PARTITION__", "")} | columns
    return columns


def is_hidden(path: Path) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in path.parts)


@contextmanager
def extract_single_member(path: Path, source: str) -> Iterator[Path]:
    """Yield the one data file in a ZIP archive. A workbook, an `.npz` or another file is itself."""
    members = []
    if read_head(path, 4) == b"PK\3\4" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            members = [
                m for m in archive.infolist() if not (m.is_dir() or is_hidden(Path(m.filename)))
            ]
    if not members or any(re.search(r"\.npy$|^(xl/|mimetype$)", m.filename) for m in members):
        yield path
        return
    data = [m for m in members if not re.match(r"(?i)readme|licen[cs]e", Path(m.filename).name)]
    if len(data) != 1:
        names = join_truncated(member.filename for member in members)
        raise InputError(f"{source} is an archive of {names}. Unpack it, and name what to read")
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory,
        zipfile.ZipFile(path) as archive,
    ):
        require_disk(data[0].file_size, directory)
        yield Path(archive.extract(data[0], directory))


def find_idx_images(directory: Path, prefers_test_set: bool) -> Path | None:
    """Return the training or test images in a directory that is laid out as MNIST's."""
    paths = sorted(directory.glob("*images?idx3*")) if directory.is_dir() else []
    keyword = "t10k" if prefers_test_set else "train"
    preferred = [path for path in paths if keyword in path.name.replace("test", "t10k")]
    return next((path for path in preferred or paths if path.is_file()), None)


def find_idx_labels(images: Path) -> Path | None:
    """Return the file of labels beside a file of MNIST's images."""
    name, count = re.subn(r"images(.)idx3", r"labels\1idx1", images.name.removesuffix(".gz"))
    paths = [images.parent / (name + suffix) for suffix in ("", ".gz")] if count else []
    return next((path for path in paths if path.is_file()), None)


def list_input_paths(pattern: FilePath) -> list[Path]:
    """Return every file or directory that reading `pattern` may open."""
    paths = list_files(pattern)
    return paths + [labels for path in paths if (labels := find_idx_labels(path))]
