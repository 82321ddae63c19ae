"""Files saved by released versions still load, and their results are still reproduced."""

import json
import pickle
import pickletools
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import run_python
from scipy import sparse
from sklearn import datasets

import bpfast

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("ignore::UserWarning")]

FORMAT_1, FORMAT_2 = (Path(__file__).with_name("released") / f"format-{n}" for n in (1, 2))
EXPECTED_1, EXPECTED_2 = (dict(np.load(path / "predictions.npz")) for path in (FORMAT_1, FORMAT_2))
WINE = datasets.load_wine(return_X_y=True)
PROBLEMS = {
    "wine": (lambda: WINE, {}),
    "diabetes": (
        lambda: datasets.load_diabetes(return_X_y=True),
        {"activation": "tanh", "hidden": (9, 5)},
    ),
    "pixels": (
        lambda: datasets.load_digits(return_X_y=True),
        {"activation": "relu", "output_activation": "softmax"},
    ),
    "digits": (bpfast.load_digits, {}),
    "sparse": (
        lambda: (sparse.csr_array(WINE[0]), WINE[1]),
        {"class_weight": "balanced", "validation": 0.2},
    ),
    "multilabel": (
        lambda: (WINE[0], WINE[0][:, :2] > [13, 2]),
        {"sample_weight": 1 + np.arange(178) % 3},
    ),
}


@pytest.mark.parametrize("name", ["table", "pictures", "values"])
def test_format_1_pickled_model_equals_its_file(name):
    pickled, saved = (
        open_stored_model(FORMAT_1 / f"{name}{suffix}") for suffix in (".pickle", ".npz")
    )
    X = EXPECTED_1[f"{name}.X"]
    assert np.array_equal(pickled.outputs(X), saved.outputs(X))
    assert (pickled.schema, pickled.picture, pickled.run) == (
        saved.schema,
        saved.picture,
        saved.run,
    )


@pytest.mark.parametrize("name", ["table", "pictures", "values", "multilabel"])
def test_format_1_model_keeps_predictions_after_load_and_save(name, tmp_path):
    model = bpfast.load(FORMAT_1 / f"{name}.npz")
    model.save(tmp_path / "copy.npz")
    X, expected_predictions = EXPECTED_1[f"{name}.X"], EXPECTED_1[f"{name}.predict"]
    for loaded in model, bpfast.load(tmp_path / "copy.npz"):
        rtol = 1e-4 if name == "pictures" else 1e-11
        np.testing.assert_allclose(loaded.outputs(X), EXPECTED_1[f"{name}.outputs"], rtol=rtol)
        assert loaded.predict(X).ravel().tolist() == pytest.approx(
            expected_predictions.ravel().tolist()
        )


def test_format_1_schema_encodes_table_unchanged():
    model = bpfast.load(FORMAT_1 / "table.npz")
    assert np.array_equal(bpfast.read(FORMAT_1 / "table.csv", model=model).X, EXPECTED_1["table.X"])


def test_format_1_estimator_predicts_and_resumes_training():
    X, y = datasets.load_iris(return_X_y=True)
    model = pickle.loads((FORMAT_1 / "classifier.pickle").read_bytes())
    np.testing.assert_allclose(model.predict_proba(X[::10]), EXPECTED_1["classifier.proba"])
    pickled_before_fit = pickle.dumps(model)
    np.testing.assert_allclose(
        model.fit(X, model.classes_[y]).loss_curve_, EXPECTED_1["classifier.curve"]
    )
    for pickled in pickled_before_fit, pickle.dumps(model):
        names = {
            argument for _, argument, _ in pickletools.genops(pickled) if isinstance(argument, str)
        }
        assert {name for name in names if "bpfast" in name} == {"bpfast.sklearn.estimators"}


@pytest.mark.parametrize("name", PROBLEMS)
def test_training_reproduces_released_costs(name):
    expected, (load_data, options) = (
        json.loads((FORMAT_1 / "costs.json").read_text()),
        PROBLEMS[name],
    )
    data = load_data()
    for optimizer in "lbfgs", "cg", "adam", "sgd":
        for seed in range(3):
            schedule_options = {"schedule": "linear", "batch_size": 50}
            run_options = options | (schedule_options if (optimizer, seed) == ("adam", 1) else {})
            model = bpfast.train(
                *data, lam=1, iters=12, optimizer=optimizer, seed=seed, **run_options
            )
            assert model.history[-1] == pytest.approx(
                expected[f"{name} {optimizer} {seed}"], rel=1e-8
            )


def open_stored_model(path):
    return pickle.loads(path.read_bytes()) if path.suffix == ".pickle" else bpfast.load(path)


def iterate_round_trips(path, directory):
    """Yield the stored model, then its copies through a new file and through a new pickle."""
    model = open_stored_model(path)
    model.save(directory / "copy.npz")
    yield from (model, bpfast.load(directory / "copy.npz"), pickle.loads(pickle.dumps(model)))


@pytest.mark.parametrize("suffix", [".npz", ".pickle"])
@pytest.mark.parametrize("name", ["classifier", "regressor"])
def test_format_2_ensemble_keeps_predictions_and_metrics(name, suffix, tmp_path):
    frame = pd.read_csv(FORMAT_2 / "table.csv")
    for model in iterate_round_trips(FORMAT_2 / f"{name}{suffix}", tmp_path):
        np.testing.assert_allclose(model.outputs(frame), EXPECTED_2[f"{name}.outputs"], rtol=1e-4)
        assert model.predict(frame).tolist() == pytest.approx(
            EXPECTED_2[f"{name}.predict"].tolist(), abs=1e-4
        )
        held_out = [model.held_out.score, model.held_out.loss]
        assert held_out == EXPECTED_2[f"{name}.held_out"].tolist()
        assert model.evaluate(frame).cost == pytest.approx(EXPECTED_2[f"{name}.cost"], rel=1e-5)
        assert len(model.members) == 6 and model.run.recipe
        if name == "regressor":
            interval = model.predict_interval(frame, 0.8)
            np.testing.assert_allclose(interval, EXPECTED_2["regressor.interval"], atol=1e-4)


@pytest.mark.parametrize("suffix", [".npz", ".pickle"])
def test_format_2_image_model_keeps_outputs_and_layout(suffix, tmp_path):
    X = datasets.load_digits().data[-20:]
    for model in iterate_round_trips(FORMAT_2 / f"images{suffix}", tmp_path):
        np.testing.assert_allclose(model.outputs(X), EXPECTED_2["images.outputs"], rtol=1e-10)
        assert (model.picture.height, model.picture.width, model.picture.white) == (8, 8, 16)


def test_format_2_auto_estimator_keeps_probabilities():
    frame = pd.read_csv(FORMAT_2 / "table.csv", na_values=["-999.0"])
    frame["share"] = frame["share"].str.rstrip("%").astype(float)
    estimator = open_stored_model(FORMAT_2 / "auto.pickle")
    probabilities = estimator.predict_proba(frame[estimator.feature_names_in_])
    is_unchanged = np.arange(len(frame)) % 40 != 5  # the file has a sentinel in the other rows
    np.testing.assert_allclose(
        probabilities[is_unchanged], EXPECTED_2["auto.proba"][is_unchanged], atol=1e-5
    )


def test_format_2_mlp_estimator_predicts_and_resumes_training():
    X, y = datasets.load_iris(return_X_y=True)
    estimator = open_stored_model(FORMAT_2 / "mlp.pickle")
    np.testing.assert_allclose(estimator.predict_proba(X[::10]), EXPECTED_2["mlp.proba"])
    np.testing.assert_allclose(estimator.fit(X, y).loss_curve_, EXPECTED_2["mlp.curve"])


def test_format_2_pickle_opens_in_a_process_that_has_not_imported_bpfast():
    script = "import pickle, sys; print(*pickle.load(open(sys.argv[1], 'rb')).classes)"
    assert run_python("-c", script, FORMAT_2 / "classifier.pickle").stdout == "no yes\n"


def collect_key_paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value[:3] for path in collect_key_paths(item, prefix)}
    paths = set()
    for key, item in value.items() if isinstance(value, dict) else ():
        paths |= {prefix + key} | collect_key_paths(item, f"{prefix}{key}.")
    return paths


def test_every_released_json_key_is_still_printed(run):
    shutil.copy(FORMAT_2 / "table.csv", ".")
    for command, expected_keys in json.loads((FORMAT_2 / "json-keys.json").read_text()).items():
        actual_keys = collect_key_paths(run(*command.split(), "--json").json)
        assert set(expected_keys) <= actual_keys, command
