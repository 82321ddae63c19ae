"""Atomic file writes: a crash or a full disk leaves the previous file intact."""

from __future__ import annotations

import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import BinaryIO

from bpfast.errors import InputError

FilePath = str | os.PathLike[str]


def is_stream(path: FilePath) -> bool:
    """Return whether `path` is a pipe, a device or an open descriptor, such as /dev/stdout."""
    if re.match(r"/dev/(std|fd/)|/proc/", os.path.abspath(path)):  # noqa: PTH100
        return True
    try:
        mode = Path(path).stat().st_mode  # One call, since another process may rename the file.
    except OSError:
        return False
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))


def _open_stream(path: Path) -> BinaryIO:
    """Reuse the descriptor of standard output or error, so that all writes to it stay in order."""
    for descriptor in 1, 2:
        if os.path.samestat(path.stat(), os.fstat(descriptor)):
            return os.fdopen(os.dup(descriptor), "wb")
    return path.open("ab")


@contextmanager
def open_atomic(
    path: FilePath, publish: Callable[[Path, Path], object] = Path.replace
) -> Iterator[BinaryIO]:
    """Yield a temporary file. If the block succeeds, call `publish(temporary_path, path)`."""
    if is_stream(path):
        with tempfile.TemporaryFile() as file, _open_stream(Path(path)) as stream:
            yield file
            file.seek(0)
            shutil.copyfileobj(file, stream)
        return
    final_path = Path(path).resolve()
    temporary_path = _make_temporary_path(final_path)
    try:
        with temporary_path.open("xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(final_path, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        publish(temporary_path, final_path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)


def publish_with_backup(source: Path, path: Path) -> list[Path]:
    """Give the file `source` the name `path`, and rename any file that is already there.

    Returns the new names of the displaced files. Each step is exclusive, so no file is lost when
    several processes publish at once.
    """
    backup_paths = []
    while not _link_exclusively(source, path):
        backup_path = reserve_unused_path(path)
        try:
            path.replace(backup_path)
            backup_paths.append(backup_path)
        except FileNotFoundError:  # Another process displaced it first.
            backup_path.unlink()
    return backup_paths


def _link_exclusively(source: Path, path: Path) -> bool:
    try:
        path.hardlink_to(source)
    except FileExistsError:
        return False
    except OSError:  # The file system has no hard links.
        if path.exists():
            return False
        source.replace(path)
    return True


def _iterate_numbered_paths(path: Path) -> Iterator[Path]:
    return (path.with_suffix(f".{number}{path.suffix}") for number in count(1))


def find_unused_path(path: Path) -> Path:
    """Return the first of `path`, `name.1.ext`, `name.2.ext` and so on that does not exist."""
    return next(name for name in chain([path], _iterate_numbered_paths(path)) if not name.exists())


def reserve_unused_path(path: Path) -> Path:
    """Create the first of `name.1.ext`, `name.2.ext` and so on that does not exist."""
    numbered_paths = _iterate_numbered_paths(path)
    while True:
        with suppress(FileExistsError):
            (numbered_path := next(numbered_paths)).touch(exist_ok=False)
            return numbered_path


def require_writable(path: FilePath) -> None:
    """Raise now the error that `open_atomic(path)` would raise after the work."""
    if Path(path).is_dir():
        raise InputError(f"cannot write {path}: it is a directory. Give a file name")
    try:
        if not is_stream(path):
            temporary_path = _make_temporary_path(Path(path).resolve())
            temporary_path.touch(exist_ok=False)
            temporary_path.unlink()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Choose another path") from None
    if Path(path).exists() and not os.access(path, os.W_OK):
        raise InputError(f"cannot write {path}: it is read-only. Choose another name")


def _make_temporary_path(path: Path) -> Path:
    return path.with_name(f".{path.name[:100]}.{os.urandom(4).hex()}.tmp")
