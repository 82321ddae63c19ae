"""The policy for every file that a command writes.

A file is replaced only if bpfast wrote exactly its present contents. The proof is the SHA-256
digest of each output, recorded in the user's cache directory. Any other model is kept under a
numbered name, and any other file is refused.
"""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from bpfast.cli.output import print_stderr
from bpfast.errors import InputError
from bpfast.system.atomic import is_stream, open_atomic, publish_with_backup, require_writable


def _list_ledger_directories() -> list[Path]:
    """The second serves a user who has no writable home directory."""
    from platformdirs import user_cache_path

    user = os.getuid() if hasattr(os, "getuid") else ""
    return [
        user_cache_path("bpfast") / "outputs",
        Path(tempfile.gettempdir(), f"bpfast-outputs{user}"),
    ]


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_recorded(digest: str) -> bool:
    for directory in _list_ledger_directories():
        with suppress(OSError):
            if (directory / digest).exists():
                return True
    return False


def _record_output(path: Path) -> None:
    digest = _compute_digest(path)
    for directory in _list_ledger_directories():
        with suppress(OSError):
            directory.mkdir(0o700, parents=True, exist_ok=True)
            (directory / digest).touch()
            return


def _is_replaceable(path: Path) -> bool:
    with suppress(FileNotFoundError):
        return path.stat().st_size == 0 or _is_recorded(_compute_digest(path))
    return False


def check_output_path(
    path: Path | None,
    inputs: Iterable[Path | str | None],
    backs_up: Callable[[Path], bool] | None = None,
) -> None:
    """Refuse, before any work, a path that cannot be written or whose contents would be lost.

    An existing file is also accepted if `backs_up(path)`, and will then be kept under another name.
    """
    if path is None:
        return
    require_writable(path)
    if is_stream(path) or not path.exists():
        return
    if any(_is_read_from(path, pattern) for pattern in inputs if pattern):
        raise InputError(f"{path} is also an input, and would be lost. Choose another name")
    if not ((backs_up and backs_up(path)) or _is_replaceable(path)):
        raise InputError(
            f"{path} was not written by bpfast, or has been edited since, and would be lost. "
            "Choose another name, or remove it"
        )


def _is_read_from(path: Path, pattern: Path | str) -> bool:
    from bpfast.io.paths import list_input_paths

    try:
        sources = [source for source in list_input_paths(pattern) if source.exists()]
    except InputError:  # Reading will report that nothing matches.
        return False
    return any(
        path.samefile(source) or source.resolve() in path.resolve().parents for source in sources
    )


def open_output(path: Path, always_backs_up: bool = False) -> AbstractContextManager[BinaryIO]:
    """Write `path` atomically. It checks again, since a file may have appeared during the work."""
    return open_atomic(path, partial(_publish_output, path, always_backs_up))


def _publish_output(shown_path: Path, always_backs_up: bool, source: Path, path: Path) -> None:
    _record_output(source)
    if not always_backs_up and _is_replaceable(path):
        source.replace(path)
        return
    for backup_path in publish_with_backup(source, path):
        print_stderr(
            f"The earlier {shown_path} was renamed {shown_path.with_name(backup_path.name)}."
        )
