"""Format detection and readers for MATLAB, Octave, NumPy and IDX (MNIST) files."""

from __future__ import annotations

import math
import struct
import zipfile
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import IO

import numpy as np

from bpfast.errors import EmptyDataError, InputError
from bpfast.io.arrays import octave_text, text_arrays
from bpfast.io.arrays.matlab import read_hdf5, read_matlab
from bpfast.io.streams import is_compressed, open_bytes, read_head
from bpfast.system.limits import require_memory
from bpfast.tables.cells import is_number

Variables = dict[str, np.ndarray]
IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def find_array_reader(path: Path) -> Callable[[Path], Variables] | None:
    """Return the reader for `path`, or None if it is not an array file.

    The format is detected from the first bytes, because extensions are unreliable.
    """
    head = read_head(path)
    if not head:
        raise EmptyDataError(f"{path} is empty")
    if head.startswith(b"Octave-1-"):
        raise InputError(f"{path} is in Octave's binary format. In Octave, save it with -v7")
    if head.startswith(b"\x93NUMPY"):
        return _read_npy
    if head.startswith(b"PK\3\4") and b".npy" in head[:300]:
        return _read_npz
    if HDF5_SIGNATURE in (head[:8], head[512:520]):
        return read_hdf5
    if head[:2] == b"\0\0" and head[2:3] and head[2] in IDX_TYPES and head[3:4] in b"\1\2\3\4":
        return _read_idx
    is_matlab_v4 = path.suffix.lower() == ".mat" and b"\0\0" in head[:4]
    if (
        head.startswith(b"MATLAB 5.0 MAT-file")
        or (head[126:128] in (b"IM", b"MI") and b"\0" in head[124:126])
        or is_matlab_v4
    ):
        return read_matlab
    if octave_text.is_octave_text(head):
        return _read_octave_text
    if text_arrays.is_libsvm(head):
        return text_arrays.read_libsvm
    return text_arrays.read_fann if text_arrays.is_fann(head) else None


def _read_npy(path: Path) -> Variables:
    if is_compressed(path):
        with open_bytes(path) as file:
            return {"": _read_npy_stream(file, path)}
    with path.open("rb") as file:
        _read_npy_size(file, path)
    return {"": np.load(path, mmap_mode="r", allow_pickle=False)}


def _read_npy_size(file: IO[bytes], path: Path) -> int:
    """Return the size in bytes that the .npy header declares. Reject pickled objects."""
    major, _ = np.lib.format.read_magic(file)
    read_header = (
        np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    )
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise InputError(
            f"{path} holds pickled objects, which could run code. Save it as numbers or text, "
            "such as with y.astype(str)"
        )
    return math.prod(shape) * dtype.itemsize


def _read_npy_stream(file: IO[bytes], path: Path) -> np.ndarray:
    require_memory(_read_npy_size(file, path), str(path))
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


def _read_npz(path: Path) -> Variables:
    with zipfile.ZipFile(path) as archive:
        require_memory(sum(member.file_size for member in archive.infolist()), str(path))
        names = [name for name in archive.namelist() if name.endswith(".npy")]
        variables = {name[:-4]: _read_npy_stream(archive.open(name), path) for name in names}
    if not {"format", "shape", "data"} <= variables.keys():
        return variables
    from scipy.sparse import load_npz

    return {"": load_npz(path)}


def _read_idx(path: Path) -> Variables:
    with open_bytes(path) as file:
        _, _, type_code, ndim = file.read(4)
        shape = struct.unpack(f">{ndim}I", file.read(4 * ndim))
        size = math.prod(shape) * np.dtype(IDX_TYPES[type_code]).itemsize
        require_memory(size, str(path))
        data = file.read(size)
    if len(data) < size:
        raise InputError(f"{path} is truncated: it has {len(data):,} of its {size:,} bytes of data")
    return {"": np.frombuffer(data, IDX_TYPES[type_code]).reshape(shape)}


def _read_octave_text(path: Path) -> Variables:
    with open_bytes(path) as file:
        return octave_text.parse_variables(file.read().decode("latin-1"), str(path))


def read_matrices(path: Path) -> Variables:
    """Read an array file or the output of Octave's `save -ascii`.

    In text, a name or a change of row length starts a new matrix.
    """
    if reader := find_array_reader(path):
        return reader(path)
    with open_bytes(path) as file:
        lines = file.read().decode("utf-8-sig", "replace").replace(",", " ").splitlines()
    rows = [
        line.replace(";", " ").split() for line in lines if line.strip() and line[0] not in "#%"
    ]
    row_groups = groupby(rows, lambda row: len(row) if len(row) > 2 or is_number(row[0]) else 0)
    try:
        matrices = [np.array(list(group), float) for width, group in row_groups if width]
    except ValueError:
        matrices = []
    if not matrices:
        raise InputError(f"{path} is neither a bpfast model nor a file of matrices")
    return {f"matrix{n}": matrix for n, matrix in enumerate(matrices, 1)}
