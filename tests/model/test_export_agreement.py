"""An export agrees with `predict` at any offset and scale of the features and targets."""

import numpy as np
import pandas as pd
import pytest
from export_helpers import compile_c_export, run_onnx
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.io import loadmat, savemat

import bpfast

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

Z = np.random.default_rng(0).normal(size=(80, 3))
# (scale, offset in units of the scale)
AFFINE_MAPS = st.tuples(
    st.integers(-40, 40).map(lambda exponent: 10.0**exponent),
    st.sampled_from([0, 1, -30, 1e3, -1e5, 1e8]),
)


@settings(max_examples=30)
@given(AFFINE_MAPS, AFFINE_MAPS, st.sampled_from([{"lam": 0.1, "iters": 20, "hidden": 4}, {}]))
@example((1.0, 0), (0.1, 1e8), {})
@example((1e40, 0), (1.0, 0), {})
def test_exports_agree_with_predict(tmp_path_factory, feature_map, target_map, options):
    (feature_scale, feature_offset), (target_scale, target_offset) = feature_map, target_map
    X, y = (
        feature_scale * (Z + feature_offset),
        target_scale * (np.sin(Z[:, 0]) + Z[:, 1] + target_offset),
    )
    model, directory = (
        bpfast.train(X, y, task="regress", **options),
        tmp_path_factory.mktemp("export"),
    )
    expected = model.predict(X)
    assert np.std(expected - y) < 0.5 * target_scale
    exported = [run_onnx(model, X, directory), compile_c_export(model, directory)(X)]
    if options:
        model.export(directory / "m.mat")
        exported.append(bpfast.load(directory / "m.mat").predict(X))
    for predictions in exported:
        np.testing.assert_allclose(predictions.ravel(), expected, rtol=0, atol=2e-3 * target_scale)


def test_sentinel_that_float32_rounds_is_missing_in_exports(tmp_path):
    frame = pd.DataFrame(Z, columns=list("abc")).assign(y=Z.sum(axis=1))
    frame.loc[::5, "a"] = -999.9
    frame.to_csv(tmp_path / "t.csv", index=False)
    model = bpfast.train(bpfast.read(tmp_path / "t.csv", missing=-999.9), lam=0.1)
    X = frame[list("abc")].to_numpy()
    expected = model.predict(np.where(X == -999.9, np.nan, X))
    for predictions in (
        run_onnx(model, X, tmp_path),
        compile_c_export(model, tmp_path)(X),
        model.predict(X.astype("f4")),
    ):
        np.testing.assert_allclose(predictions.ravel(), expected, atol=1e-3)


@pytest.mark.parametrize("name", ["copysign", "main", "int", "_Exit", "isnan", "y1"])
def test_c_export_compiles_under_a_reserved_name(tmp_path, name):
    model = bpfast.train(Z, Z[:, 0], lam=1, iters=2)
    np.testing.assert_allclose(
        compile_c_export(model, tmp_path, name)(Z).ravel(), model.predict(Z), atol=1e-5
    )


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.float64])
def test_digits_export_has_the_course_order_for_any_label_dtype(tmp_path, digits, dtype):
    X, y = digits
    savemat(tmp_path / "d.mat", {"X": X, "y": y.astype(dtype)[:, None]})
    bpfast.train(bpfast.read(tmp_path / "d.mat"), lam=1, iters=30).export(tmp_path / "m.mat")
    weights = loadmat(tmp_path / "m.mat")
    hidden = 1 / (1 + np.exp(-np.insert(X, 0, 1, axis=1) @ weights["Theta1"].T))
    predicted = (np.insert(hidden, 0, 1, axis=1) @ weights["Theta2"].T).argmax(axis=1) + 1
    assert np.mean(predicted % 10 == y % 10) > 0.9
