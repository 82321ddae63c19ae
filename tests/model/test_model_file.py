"""Loading and saving model files, including old, corrupt and partly written ones."""

import json
import resource
import zipfile

import numpy as np
import pytest
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st

import bpfast
from bpfast import InputError
from bpfast.model import archive as model_archive

pytestmark = pytest.mark.quick

MODEL_PATH = ROOT / "tests/released/format-1/table-small.npz"
ROWS = [[1, 0, 0, 20.0], [0, 0, 1, 90.0]]


def contains_fields(actual, expected):
    """Compare recursively, allowing the dictionaries in `actual` to have extra keys."""
    if isinstance(expected, dict):
        return all(contains_fields(actual[key], value) for key, value in expected.items())
    if isinstance(expected, list):
        return all(contains_fields(*pair) for pair in zip(actual, expected, strict=True))
    return actual == expected


def test_archive_written_by_numpy_2_0_loads(tmp_path):
    with np.load(MODEL_PATH) as stored, zipfile.ZipFile(tmp_path / "m.npz", "w") as archive:
        for name, array in ({"allow_pickle": False} | dict(stored)).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
    assert bpfast.load(tmp_path / "m.npz").predict(ROWS).tolist() == ["small", "large"]


def test_format_1_model_loads_every_field():
    model = bpfast.load(MODEL_PATH)
    with np.load(MODEL_PATH) as stored:
        header = json.loads(stored["bpfast"].tobytes())
        fields = json.loads(json.dumps(model.to_dict(), default=np.ndarray.tolist))
        assert header.pop("format") == 1
        for column in header["schema"]["inputs"]:
            assert not column.pop("percent")
            if column["categories"]:  # Format 1 stored unused values for categorical columns.
                assert column.pop("fill") == column.pop("known") == 0
        assert contains_fields(
            fields, header | {name: stored[name].tolist() for name in stored.files[1:]}
        )
    assert model.predict(ROWS).tolist() == ["small", "large"]
    np.testing.assert_allclose(
        model.outputs(ROWS)[:, 0], [0.029682662382363802, 0.9933577148201143], rtol=1e-12
    )


def test_newer_format_error_names_file_and_version(tmp_path, monkeypatch):
    model = bpfast.load(MODEL_PATH)
    with monkeypatch.context() as patch:
        patch.setattr("bpfast.model.model.FORMAT", 99)
        model.save(tmp_path / "new.npz")
    with pytest.raises(InputError, match=r"new\.npz has model format 99"):
        bpfast.load(tmp_path / "new.npz")


@given(st.integers(64, MODEL_PATH.stat().st_size - 1), st.booleans())
def test_corruption_raises_with_file_name_or_leaves_outputs_unchanged(
    tmp_path_factory, byte_index, is_truncated
):
    data, path = bytearray(MODEL_PATH.read_bytes()), tmp_path_factory.getbasetemp() / "corrupt.npz"
    data[byte_index] ^= 0x55
    path.write_bytes(data[:byte_index] if is_truncated else data)
    try:
        model = bpfast.load(path)
    except InputError as error:
        assert "corrupt.npz" in str(error)
    else:
        assert not is_truncated and np.array_equal(
            model.outputs(ROWS), bpfast.load(MODEL_PATH).outputs(ROWS)
        )


@pytest.mark.parametrize("field_name", ["theta", "input_scaling", "classes"])
def test_array_of_inconsistent_shape_is_rejected_on_load(tmp_path, field_name):
    fields = bpfast.load(MODEL_PATH).to_dict()
    with (tmp_path / "m.npz").open("wb") as file:
        model_archive.write_archive(file, fields | {field_name: fields[field_name][..., :-1]})
    with pytest.raises(InputError, match="damaged"):
        bpfast.load(tmp_path / "m.npz")


def test_failed_write_preserves_existing_file(tmp_path, digits_model):
    (path := tmp_path / "m.npz").write_bytes(MODEL_PATH.read_bytes())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"m\.npz"):
            digits_model.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == MODEL_PATH.read_bytes()
