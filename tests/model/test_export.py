"""Exported models reproduce the predictions in ONNX Runtime, Octave and C."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from export_helpers import compile_c_export, run_octave
from scipy.io import savemat
from scipy.optimize import minimize
from sklearn import datasets

import bpfast
from bpfast.model_selection import candidates, racing

X, y = datasets.load_wine(return_X_y=True)
PROBLEMS = {
    "text labels": (X, np.array(["é", "b", "a"])[y], {}),
    "softmax": (X, 5 * y, {"output_activation": "softmax", "activation": "tanh", "hidden": (6, 5)}),
    "multilabel": (X, X[:, :2] > [13, 2], {"hidden": ()}),
    "multi-output regression": (X[:, 2:], 1e3 * X[:, :2], {"activation": "relu"}),
    "counts": (X, X[:, 4], {"output_activation": "exp", "activation": "identity"}),
    "year feature": (np.column_stack([X, 2006 + np.arange(len(X)) % 5]), y, {}),
    "large offset": (X + 1e7, y, {}),
}


def predict_matrix(model, inputs):
    """Return the regression predictions or class probabilities, with one row per example."""
    predict = model.predict if model.targets.task == "regress" else model.predict_proba
    return predict(inputs).reshape(len(inputs), -1)


@pytest.fixture(params=PROBLEMS)
def fitted_problem(request):
    """A model, its training inputs, and its output activations in the targets' units."""
    inputs, targets, options = PROBLEMS[request.param]
    model = bpfast.train(inputs, targets, lam=0.1, iters=30, **options)
    outputs = model.predict(inputs) if model.targets.task == "regress" else model.outputs(inputs)
    return model, inputs, outputs.reshape(len(inputs), -1)


def test_onnx_export_matches_model(fitted_problem, tmp_path):
    model, inputs, expected = fitted_problem
    model.export(tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"])
    dtypes = {"tensor(float)": np.float32, "tensor(double)": np.float64}
    dtype = dtypes[session.get_inputs()[0].type]
    assert (dtype is np.float64) == (inputs.max() > 1e6)
    outputs, *classifier_outputs = session.run(None, {"X": inputs.astype(dtype)})
    np.testing.assert_allclose(outputs, expected, rtol=1e-4, atol=1e-4)
    if model.classes is not None:
        probabilities, labels = classifier_outputs
        np.testing.assert_allclose(probabilities, model.predict_proba(inputs), atol=1e-4)
        assert labels.tolist() == model.predict(inputs).tolist()


def test_mat_export_matches_model_in_octave_and_after_reload(fitted_problem, tmp_path):
    model, inputs, expected = fitted_problem
    model.export(tmp_path / "m.mat")
    savemat(tmp_path / "X.mat", {"a": inputs})
    script = f"""
        m = load('m.mat'); load X.mat; layer_count = {len(model.network.sizes) - 1};
        g = struct('sigmoid', @(z) 1 ./ (1 + exp(-z)), 'tanh', @tanh, 'relu', @(z) max(z, 0),
                   'identity', @(z) z, 'exp', @exp, 'softmax', @(z) exp(z) ./ sum(exp(z), 2));
        for n = 1:layer_count
          z = [ones(rows(a), 1) a] * m.(sprintf('Theta%d', n))';
          a = g.(merge(n < layer_count, {{m.activation}}, {{m.output_activation}}){{1}})(z);
        end
        dlmwrite('a.txt', a, ' ', 'precision', 17);"""
    run_octave(script, tmp_path)
    np.testing.assert_allclose(
        np.loadtxt(tmp_path / "a.txt", ndmin=2), expected, rtol=1e-5, atol=1e-7
    )
    reloaded_predictions = bpfast.load(tmp_path / "m.mat").predict(inputs)
    if model.targets.task == "regress":
        np.testing.assert_allclose(reloaded_predictions, model.predict(inputs))
    else:
        assert reloaded_predictions.tolist() == model.predict(inputs).tolist()


def test_digits_export_uses_course_label_order_in_octave(digits, digits_model, tmp_path):
    digits_model.export(tmp_path / "m.mat")
    savemat(tmp_path / "X.mat", {"X": digits[0][::50]})
    script = """
        load m.mat; load X.mat; g = @(z) 1 ./ (1 + exp(-z)); bias = ones(100, 1);
        [~, y] = max(g([bias g([bias X] * Theta1')] * Theta2'), [], 2);
        s.note = 'text'; c = {1, 'two'}; X = single(reshape(X, 100, 20, 20)); save out.mat X y s c"""
    run_octave(script, tmp_path)
    data, expected = bpfast.read(tmp_path / "out.mat"), digits_model.predict(digits[0][::50])
    assert np.array_equal(data.y, np.where(expected == 0, 10, expected))
    assert data.X.dtype == np.float32 and data.picture[:2] == (20, 20)


def test_c_export_matches_model(fitted_problem, tmp_path):
    model, inputs, _ = fitted_problem
    actual = compile_c_export(model, tmp_path)(inputs)
    np.testing.assert_allclose(actual, predict_matrix(model, inputs), rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Filled")
@pytest.mark.parametrize("name", ["exp", "2 layers"])
def test_exports_store_feature_names_and_impute_missing_values(tmp_path, name):
    frame = pd.DataFrame(X[:, :3], columns=["*/ é ??/", "b\\", "c"])
    model = bpfast.train(frame, y, lam=1, iters=20)
    frame.iloc[::2, 1] = np.nan
    expected = model.predict_proba(frame)
    np.testing.assert_allclose(compile_c_export(model, tmp_path, name)(frame.to_numpy()), expected)
    model.export(tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["inputs"]) == list(frame)
    actual = session.run(["probabilities"], {"X": frame.to_numpy(np.float32)})[0]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_jacobian_matches_central_differences(fitted_problem):
    model, inputs, _ = fitted_problem
    model.theta, rows = model.theta.astype(float), inputs[:9] + 1e-3 * np.pi
    steps = np.diag(1e-5 * inputs.std(axis=0))
    differences = [
        predict_matrix(model, rows + step) - predict_matrix(model, rows - step) for step in steps
    ]
    actual = model.jacobian(rows) * 2 * steps.diagonal()
    np.testing.assert_allclose(actual, np.stack(differences, axis=2), atol=2e-3 * abs(actual).max())


def test_from_weights_accepts_scipy_solution():
    network, labels = bpfast.Network((13, 4, 3)), np.array(["a", "b", "c"])[y]
    scaled = (X - X.mean(axis=0)) / X.std(axis=0)
    objective = bpfast.Objective(network, scaled, labels, 0.1)
    theta = minimize(objective, network.random_weights(), jac=True, method="L-BFGS-B").x
    model = bpfast.Model.from_weights(network, theta, ["a", "b", "c"])
    assert (model.predict(scaled) == labels).all()
    assert model.evaluate(scaled, labels, 0.1).cost == pytest.approx(objective(theta)[0])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "name",
    ["linear", "loglinear", "exact", "smooth", "curved", "selective", "proportional", "deep"],
)
def test_ensemble_of_each_configuration_has_correct_exports_and_jacobian(
    name, monkeypatch, tmp_path
):
    monkeypatch.setattr(racing, "CANDIDATE_FACTORIES", [getattr(candidates, f"create_{name}")])
    inputs = np.random.default_rng(0).uniform(1, 3, (200, 1 if name == "exact" else 3))
    targets = np.exp(2 * np.sin(3 * inputs[:, 0]) + inputs[:, -1])
    model = bpfast.train(
        inputs, np.column_stack([targets > 9, targets > 3]) if name == "deep" else targets
    )
    expected = predict_matrix(model, inputs)
    tolerance = 1e-4 * abs(expected).max()
    np.testing.assert_allclose(compile_c_export(model, tmp_path)(inputs), expected, atol=tolerance)
    model.export(tmp_path / "m.onnx")
    actual = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"X": inputs.astype("f4")})
    np.testing.assert_allclose(actual[0], expected, atol=tolerance)
    step = 1e-3 * np.eye(inputs.shape[1])[0]
    central_differences = (
        predict_matrix(model, inputs + step) - predict_matrix(model, inputs - step)
    ) / 2e-3
    assert (
        np.median(abs(model.jacobian(inputs)[..., 0] - central_differences))
        < 1e-2 * abs(central_differences).mean()
    )
