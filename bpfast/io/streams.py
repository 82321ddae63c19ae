"""A file's bytes and text, whether or not it is compressed."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from bpfast.errors import AmbiguousInputError, InputError, format_option

STANDARD_INPUT = "-"
# Libraries trust the suffix, or so short a signature that a header such as "BZh" matches it.
DECOMPRESSORS: dict[bytes, Callable] = {
    b"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
HEAD_BYTES = 2**18
# A table has too little text for a detector to tell other code pages from cp1252, or each other.
DETECTED_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
NON_LATIN_ENCODINGS = ("cp932", "gb18030", "cp949", "big5hkscs", "cp1251", "cp1253", "cp1256")
# A whole word of double-byte characters, or a word that starts with two different non-ASCII bytes.
NON_LATIN_WORD = (
    rb"(?<![A-Za-z\x80-\xff])(?!([\x80-\xff])\1)"
    rb"(?:(?:[\x81-\xff][@-\xff]){2,}+(?![A-Za-z])|[\x80-\xff]{2,})"
)


def _find_decompressor(path: Path) -> Callable[[Path], IO[bytes]] | None:
    with path.open("rb") as file:
        head = file.read(10)
    return next(
        (function for magic, function in DECOMPRESSORS.items() if re.match(magic, head)), None
    )


def is_compressed(path: Path) -> bool:
    return _find_decompressor(path) is not None


def open_bytes(path: Path) -> IO[bytes]:
    return decompress(path) if (decompress := _find_decompressor(path)) else path.open("rb")


def read_head(path: Path, byte_count: int = HEAD_BYTES) -> bytes:
    with open_bytes(path) as file:
        return file.read(byte_count)


@contextmanager
def _copy_to_temporary_file(stream: IO[bytes], name: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        with (path := Path(directory, name)).open("wb") as file:
            shutil.copyfileobj(stream, file)
        yield path


@contextmanager
def spool_to_disk(path: Path) -> Iterator[Path]:
    """Yield a path that can be read repeatedly. Standard input or a pipe is copied."""
    if str(path) == STANDARD_INPUT:
        with _copy_to_temporary_file(sys.stdin.buffer, path.name) as copy:
            yield copy
    elif path.is_fifo() or path.is_char_device():
        with path.open("rb") as stream, _copy_to_temporary_file(stream, path.name) as copy:
            yield copy
    else:
        yield path


def detect_encoding(path: Path) -> str:
    """Detect it from the first lines that are not ASCII. Valid UTF-8 is always taken as such."""
    with open_bytes(path) as file:
        blocks = iter(partial(file.read, HEAD_BYTES), b"")
        if (block := next((block for block in blocks if not block.isascii()), None)) is None:
            return "utf-8"
        sample = (block + file.read(HEAD_BYTES)).lstrip(bytes(range(128)))
    import chardet

    encoding = chardet.detect(sample, include_encodings=DETECTED_ENCODINGS)["encoding"] or "utf-8"
    if not encoding.lower().startswith("utf"):
        _require_latin_script(path, sample)
    return encoding


def _require_latin_script(path: Path, sample: bytes) -> None:
    """Any bytes decode as cp1252, but few Latin words start with two accented letters."""
    words = [match[0] for match in re.finditer(NON_LATIN_WORD, sample)]
    if 2 * sum(map(len, words)) > len(sample.translate(None, bytes(range(128)))):
        word = max(words, key=len)[:20]
        choices = {name: word.decode(name, "replace") for name in (*NON_LATIN_ENCODINGS, "cp1252")}
        raise AmbiguousInputError(
            f"{path} is neither Unicode nor in a Latin script. Which is its encoding?",
            "encoding",
            choices,
        )


def resolve_encoding(path: Path, encoding: str | None) -> str:
    """Return the codec's canonical name."""
    try:
        return codecs.lookup(encoding or detect_encoding(path)).name
    except LookupError:
        raise InputError(f"unknown {format_option('encoding')} {encoding!r}") from None


def open_text(path: Path, encoding: str) -> io.TextIOWrapper:
    """Line endings become "\\n", and a byte-order mark is removed."""
    return io.TextIOWrapper(open_bytes(path), "utf-8-sig" if encoding == "utf-8" else encoding)


def read_text(path: Path, encoding: str | None = None) -> str:
    with open_text(path, resolve_encoding(path, encoding)) as file:
        return file.read()


@contextmanager
def wrap_read_errors(path: Path | str) -> Iterator[None]:
    """Convert any exception of a parser into an `InputError` that names the file."""
    try:
        yield
    except InputError:
        raise
    except (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError) as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from None
    except MemoryError:
        raise InputError(f"{path} declares more data than this machine's memory holds") from None
    except UnicodeError as error:
        raise InputError(
            f"cannot read {path} as text ({str(error)[:200]}). If it is text, save it as UTF-8 or "
            f"name its encoding with {format_option('encoding')}"
        ) from None
    except Exception as error:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
        raise InputError(f"cannot read {path}: it is truncated or corrupt ({cause})") from error
