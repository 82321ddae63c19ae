"""Readers for MATLAB and HDF5 (MATLAB 7.3) files. A struct's fields are named `name.field`."""

from __future__ import annotations

import math
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bpfast.arrays.samples import is_sparse
from bpfast.errors import import_optional
from bpfast.io.streams import open_bytes, read_head
from bpfast.system.limits import require_memory

if TYPE_CHECKING:
    import h5py

# Placeholders for variables that cannot be decoded. They are compared by identity.
UNDECODED = np.empty((0, 0))  # An object, a function handle or a mixed cell array.
UNDECODED_TEXT = np.empty((0, 0))  # An object of `TEXT_CLASSES`, which may hold the labels.
TEXT_CLASSES = ("string", "categorical")


def _get_placeholder(matlab_class: str | bytes | None) -> np.ndarray:
    if isinstance(matlab_class, bytes):
        matlab_class = matlab_class.decode("latin-1")
    return UNDECODED_TEXT if matlab_class in TEXT_CLASSES else UNDECODED


def _load_variables(path: Path) -> list[tuple[str, np.ndarray]]:
    """Return the name and value of each variable, after checking that they fit in memory."""
    from scipy.io import loadmat, whosmat
    from scipy.io.matlab import varmats_from_mat

    with open_bytes(path) as file:
        streams = [file]
        try:
            headers = whosmat(file)
        except TypeError:
            # SciPy cannot list an object, which has no shape. Before version 1.18 it also names
            # every object "None", so each variable is loaded separately.
            file.seek(0)
            streams = [stream for name, stream in varmats_from_mat(file) if name]
            headers = []
            for stream in streams:
                with suppress(TypeError):
                    headers += whosmat(stream)
        shapes = [shape for _, shape, matlab_class in headers if matlab_class != "sparse"]
        require_memory(sum(8 * math.prod(map(int, shape)) for shape in shapes), str(path))
        items = [item for stream in streams for item in loadmat(stream).items()]
    return [(name, value) for name, value in items if not name.startswith("__")]


def read_matlab(path: Path) -> dict[str, np.ndarray]:
    from scipy.io.matlab import MatlabOpaque

    variables = {}
    pending = _load_variables(path)
    for name, value in pending:
        if is_sparse(value) or value.dtype.kind in "biufc":
            variables[name] = value
        elif value.dtype.kind == "U":
            variables[name] = np.char.rstrip(value)
        elif type(value) is np.ndarray and value.dtype.names and value.size == 1:
            pending += [(f"{name}.{field}", value[field].item()) for field in value.dtype.names]
        elif value.dtype == object and all(np.shape(cell) == (1,) for cell in value.flat):
            variables[name] = np.array([cell.item() for cell in value.flat])  # A cellstr.
        elif isinstance(value, MatlabOpaque):
            # The fields end with the class and metadata. Before SciPy 1.18, the first is the name.
            fields = value.item()
            object_name = fields[0].decode("latin-1") if name == "None" else name
            variables[object_name] = _get_placeholder(fields[-2])
        else:
            variables[name] = UNDECODED
    return variables


def read_hdf5(path: Path) -> dict[str, np.ndarray]:
    hdf5 = import_optional("h5py", "files")
    from_matlab = read_head(path, 6) == b"MATLAB"
    items: dict[str, h5py.HLObject] = {}
    byte_counts = []

    def collect_item(name: str, item: h5py.HLObject) -> None:
        is_local = isinstance(item, hdf5.Dataset) and not (item.external or item.is_virtual)
        byte_counts.append(item.nbytes if is_local and item.shape else 0)
        if name.startswith("#") or "MATLAB_sparse" in item.parent.attrs:
            return
        if "MATLAB_sparse" in item.attrs or (is_local and item.shape):
            items[name.removesuffix("/value").replace("/", ".")] = item

    with hdf5.File(path, "r") as file:
        file.visititems(collect_item)
        require_memory(sum(byte_counts), str(path))
        return {name: _read_hdf5_item(item, from_matlab) for name, item in items.items()}


def _read_hdf5_item(item: h5py.HLObject, from_matlab: bool) -> np.ndarray:
    if "MATLAB_sparse" in item.attrs:
        from scipy.sparse import csc_array

        parts = [item[name][()] if name in item else np.empty(0) for name in ("data", "ir", "jc")]
        shape = int(item.attrs["MATLAB_sparse"]), len(parts[2]) - 1
        return csc_array((parts[0], *(part.astype(np.int64) for part in parts[1:])), shape)
    matlab_class = item.attrs.get("MATLAB_class")
    if "MATLAB_object_decode" in item.attrs:
        return _get_placeholder(matlab_class)
    if "MATLAB_empty" in item.attrs:
        return UNDECODED
    if matlab_class == b"char":
        return np.array(["".join(map(chr, row)).rstrip() for row in item[()].T])
    if matlab_class == b"cell":
        cells = [item.file[reference] for reference in item[()].flat]
        is_cellstr = all(cell.attrs.get("MATLAB_class") == b"char" for cell in cells)
        return (
            np.array(["".join(_read_hdf5_item(cell, True).flat) for cell in cells])
            if is_cellstr
            else UNDECODED
        )
    if item.dtype.kind in "OS" and import_optional("h5py", "files").check_string_dtype(item.dtype):
        return item.asstr()[()].astype(str)
    if item.dtype.kind not in "biuf":
        return UNDECODED
    if from_matlab or item.name.endswith("/value"):  # MATLAB and Octave store column-major.
        return item[()].T
    return item[()]
