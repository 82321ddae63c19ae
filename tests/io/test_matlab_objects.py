"""MATLAB files with objects, such as string, categorical and table, which SciPy cannot decode."""

import struct

import numpy as np
import pytest
from scipy.io import savemat

import bpfast

X = np.column_stack([np.random.default_rng(0).random((60, 3)), np.arange(60) % 2])
LABELS = np.arange(60) % 3
INT8, INT32, UINT32, MATRIX = 1, 5, 6, 14  # Element types of the MAT-file format.
UINT32_CLASS, OPAQUE_CLASS = 13, 17


def encode_element(element_type, payload):
    return struct.pack("=II", element_type, len(payload)) + payload + bytes(-len(payload) % 8)


def encode_object(name, matlab_class):
    metadata = (
        encode_element(UINT32, struct.pack("=II", UINT32_CLASS, 0))
        + encode_element(INT32, struct.pack("=ii", 6, 1))
        + encode_element(INT8, b"")
        + encode_element(UINT32, struct.pack("=6I", 0xDD000000, 2, 1, 1, 1, 1))
    )
    flags = encode_element(UINT32, struct.pack("=II", OPAQUE_CLASS, 0))
    names = b"".join(encode_element(INT8, text.encode()) for text in (name, "MCOS", matlab_class))
    return encode_element(MATRIX, flags + names + encode_element(MATRIX, metadata))


def write_mat_file(directory, arrays, **object_classes):
    path = directory / "data.mat"
    savemat(path, arrays)
    with path.open("ab") as file:
        for name, matlab_class in object_classes.items():
            file.write(encode_object(name, matlab_class))
    return path


@pytest.mark.parametrize("matlab_class", ["string", "categorical"])
@pytest.mark.parametrize("name", ["y", "diagnosis"])
def test_labels_in_object_raise_error_that_names_variable(tmp_path, name, matlab_class):
    path = write_mat_file(tmp_path, {"X": X}, **{name: matlab_class})
    with pytest.raises(bpfast.InputError, match=rf"'{name}'.*cellstr\({name}\)"):
        bpfast.read(path)


@pytest.mark.parametrize("options", [{}, {"target": "y"}])
def test_other_vector_does_not_replace_labels_in_object(tmp_path, options):
    path = write_mat_file(tmp_path, {"X": X, "fold": LABELS}, y="categorical", title="string")
    with pytest.raises(bpfast.InputError, match=r"cellstr\(y\)"):
        bpfast.read(path, **options)


def test_labels_in_hdf5_object_raise_error(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "data.mat", "w") as file:
        file["X"], file["y"] = X, np.ones((1, 6), np.uint32)
        file["y"].attrs.update(MATLAB_class=np.bytes_("string"), MATLAB_object_decode=3)
    with pytest.raises(bpfast.InputError, match=r"cellstr\(y\)"):
        bpfast.read(tmp_path / "data.mat")


def test_target_option_selects_column_despite_object(tmp_path):
    data = bpfast.read(write_mat_file(tmp_path, {"X": X}, title="string"), target="last")
    np.testing.assert_array_equal(data.y, X[:, -1])


@pytest.mark.filterwarnings("error")
def test_objects_beside_numeric_labels_are_skipped_and_named(tmp_path):
    data = bpfast.read(write_mat_file(tmp_path, {"X": X, "y": LABELS}, T="table", title="string"))
    np.testing.assert_array_equal(data.X, X)
    np.testing.assert_array_equal(data.y, LABELS)
    assert "'T', 'title'" in " ".join(data.notes)
