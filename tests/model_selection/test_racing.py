"""Model selection by racing, which `train` runs when no network option is given."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import bpfast
from bpfast.model_selection import racing
from bpfast.training.monitor import TrainingMonitor


def make_table(row_count=1200, seed=0):
    """Return a noisy step function of numeric and categorical columns, with missing values."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=["a", "b", "noise"])
    frame["town"] = rng.choice(["Ulm", *"ABCDEFGHIJK"], row_count)
    steps = 3 * (frame.a > 0.5) + 2 * (frame.b > -1) + (frame.town == "Ulm")
    frame["y"] = steps + 0.4 * rng.normal(size=row_count) - 4
    frame.loc[::17, "b"] = np.nan
    return frame


pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def model():
    model = bpfast.train(make_table(), target="y")
    assert model.encoding.feature_indices is not None and len(model.members) == racing.MAX_FOLDS
    return model


def test_ensemble_fits_step_function_better_than_single_network(model):
    single_network = bpfast.train(make_table(), target="y", lam="auto")
    assert single_network.run.recipe is None and len(single_network.members) == 1
    assert (
        model.evaluate(make_table(3000, 1)).rmse
        < 0.95 * single_network.evaluate(make_table(3000, 1)).rmse
    )


@pytest.mark.parametrize(
    "options", [{"seed": 3}, {"threads": 1}, {"validation": 0.2}, {"task": "regress"}]
)
def test_data_and_runtime_options_keep_model_selection_enabled(options):
    assert bpfast.train(make_table(100), target="y", **options).run.recipe


@pytest.mark.parametrize(
    "options", [{"hidden": 25}, {"iters": 5}, {"scale": "auto"}, {"dtype": "float64"}]
)
def test_network_options_train_a_single_network(options):
    model = bpfast.train(make_table(100), target="y", **options)
    assert model.run.recipe is None and model.network.sizes[1:] == (25, 1)


def test_seed_determines_weights_across_thread_counts_and_train_many(model):
    (single_threaded,) = bpfast.train_many(make_table(), None, [{"threads": 1}], target="y")
    assert np.array_equal(single_threaded.theta, model.theta)
    assert not np.array_equal(bpfast.train(make_table(), target="y", seed=1).theta, model.theta)


def test_xor_is_learned_from_four_rows():
    X = [[0, 0], [0, 1], [1, 0], [1, 1]]
    for seed in range(5):
        model = bpfast.train(X, [0, 1, 1, 0], seed=seed)
        assert model.predict(X).tolist() == [0, 1, 1, 0] and model.held_out is None


@pytest.mark.parametrize("row_count", [5, 30, 500])
@pytest.mark.parametrize("noise", [0, 0.05])
def test_linear_function_is_extrapolated(row_count, noise):
    x = np.linspace(0, 10, row_count)[:, None]
    y = 2 * x[:, 0] + 1.5 + noise * np.random.default_rng(0).normal(size=row_count)
    assert bpfast.train(x, y).predict([[30.0]]) == pytest.approx(61.5, rel=0.02)


@pytest.mark.parametrize(("noise", "max_error"), [(0, 1e-4), (0.1, 0.06)])
def test_ten_period_sine_is_fitted(noise, max_error):
    rng = np.random.default_rng(1)
    x, x_test = rng.random((400, 1)), np.linspace(0.01, 0.99, 1000)[:, None]
    model = bpfast.train(x, np.sin(20 * np.pi * x[:, 0]) + noise * rng.normal(size=400))
    assert np.std(model.predict(x_test) - np.sin(20 * np.pi * x_test[:, 0])) < max_error


def test_grid_samples_are_not_split_as_a_time_series():
    x = np.linspace(0, 1, 200)[:, None]
    assert bpfast.train(x, np.sin(20 * x[:, 0])).held_out.r2 > 0.9999


def test_multiplicative_effects_are_learned_with_positive_predictions():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 20))
    mean = np.exp(0.15 * X.sum(axis=1))
    model = bpfast.train(X[:1000], rng.poisson(3 * mean[:1000]) + 0.0, task="regress")
    assert model.predict(X[1000:]).min() > 0 and model.evaluate(X[1000:], 3 * mean[1000:]).r2 > 0.85


def test_sample_and_class_weights_shift_probabilities():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(300, 2)), np.arange(300) % 2
    for options in {"sample_weight": 1 + 8 * y}, {"class_weight": {1: 9}}:
        assert bpfast.train(X, y, **options).predict_proba(X)[:, 1].mean() == pytest.approx(
            0.9, abs=0.04
        )


def test_multi_output_and_multilabel_targets_are_learned():
    X = np.random.default_rng(0).normal(size=(900, 4))
    values = np.column_stack([1000 * np.sin(X[:, 0]), X[:, 1] * X[:, 2]])
    for y in values, (values > 0).astype(int):
        assert bpfast.train(X[:600], y[:600]).evaluate(X[600:], y[600:]).score > 0.9


def test_sparse_features_are_learned_without_expansion():
    X = sparse.random_array((1500, 30_000), density=0.001, rng=0, format="csr")
    y = np.arange(1500) % 2
    X = sparse.hstack([X, sparse.csr_array(np.eye(2)[y])], format="csr")
    model = bpfast.train(X[:1000], y[:1000])
    assert model.encoding.feature_indices is None
    assert model.evaluate(X[1000:], y[1000:]).accuracy > 0.98


def test_memory_mapped_input_gives_identical_weights(tmp_path):
    X = np.random.default_rng(0).normal(size=(500, 5))
    np.save(tmp_path / "X.npy", X)
    y = (X[:, 0] > 0) ^ (X[:, 1] > 0.5)
    mapped = bpfast.train(np.load(tmp_path / "X.npy", mmap_mode="r"), y)
    assert np.array_equal(mapped.theta, bpfast.train(X, y).theta)


def test_digits_held_out_accuracy_exceeds_95_percent(digits):
    assert bpfast.train(*digits).held_out.accuracy > 0.95


def test_merged_network_matches_ensemble_outputs(model):
    frame = make_table(50, 2)
    inputs = next(model.transform(frame).iterate_blocks(1))[0]
    merged = bpfast.Model.from_weights(model.network, model.theta)
    assert merged.outputs(inputs) == pytest.approx(model.outputs(frame), abs=1e-5)
    per_example = bpfast.per_example(model, frame, frame.y)
    assert per_example.inner_products(3)[7] == pytest.approx(
        per_example.gradient(3) @ per_example.gradient(7), rel=1e-3
    )


def test_ensemble_round_trips_and_continues_training(model, tmp_path):
    model.save(tmp_path / "m.npz")
    loaded, frame = bpfast.load(tmp_path / "m.npz"), make_table(200, 2)
    assert np.array_equal(loaded.predict_interval(frame), model.predict_interval(frame))
    assert loaded.held_out == model.held_out and loaded.run == model.run
    continued = bpfast.train(frame, target="y", init=loaded, iters=5)
    assert continued.evaluate(frame).loss < model.evaluate(frame).loss
    assert continued.evaluate(frame).cost == pytest.approx(continued.history[-1], rel=1e-3)


def test_cli_commands_accept_an_ensemble(model, run):
    model.save("m.npz")
    make_table().to_csv("t.csv", index=False)
    traced = run("trace", "m.npz", "t.csv", "--json").json
    assert traced["prediction"] == pytest.approx(model.predict(make_table())[0], abs=1e-5)
    explained = run("explain", "m.npz", "t.csv", "--example", 1, "--train", "t.csv", "--json").json
    assert explained["inputs"]["town"] == make_table().town[1]
    top_supporter = explained["supporters"][0]
    assert top_supporter["inputs"]["a"] == pytest.approx(make_table().a[top_supporter["example"]])
    run("check", "m.npz", "t.csv")
    run("export", "m.npz", "m.c")
    assert "--lambda auto" in run("export", "m.npz", "m.mat", status=1).output


@pytest.mark.parametrize("completed_rounds", [0, 2, 4])
def test_interrupted_model_selection_resumes_to_identical_weights(
    run, monkeypatch, model, completed_rounds
):
    make_table().to_csv("t.csv", index=False)
    run("train", "t.csv", "--out", "uninterrupted.npz")
    round_indices = iter(range(100))

    def raise_interrupt(*_):
        if next(round_indices) == completed_rounds:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(TrainingMonitor, "finish_round", raise_interrupt)
        run("train", "t.csv", "--out", "resumed.npz", status=130)
    assert bpfast.load("resumed.npz").evaluate(make_table()).r2 > 0.3
    run("train", "--resume", "--out", "resumed.npz")
    assert np.array_equal(bpfast.load("resumed.npz").theta, bpfast.load("uninterrupted.npz").theta)


def test_extreme_values_on_the_regression_line_are_fitted():
    X = np.random.default_rng(0).uniform(0, 10, (500, 2))
    X[:3, 0] = 3000, 2000, 1000
    assert bpfast.train(X, X @ [2, 1]).predict([[100, 1]]) == pytest.approx(201, rel=0.01)


def test_single_outlier_does_not_degrade_the_fit():
    X = np.random.default_rng(0).uniform(0, 10, (1500, 2))
    y = X @ [2, 1]
    X[7, 0] = -9999
    assert bpfast.train(X[:500], y[:500]).evaluate(X[500:], y[500:]).r2 > 0.99


@pytest.mark.parametrize("row_count", [1, 30, 300])
def test_constant_target_is_predicted(row_count):
    X = np.random.default_rng(0).normal(size=(row_count, 3))
    assert bpfast.train(X, np.full(row_count, 2.5)).predict(X) == pytest.approx(2.5, abs=0.01)


def test_duplicate_rows_share_a_fold_except_in_factorial_data():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(25, 5)), rng.normal(size=25)
    assert bpfast.train(X.repeat(8, 0), y.repeat(8)).held_out.r2 < 0.5
    learnable_y = X.sum(axis=1)  # The control, which a constant predictor fails.
    assert bpfast.train(X.repeat(8, 0), learnable_y.repeat(8)).held_out.r2 > 0.9
    codes, effects = rng.integers(60, size=1200), rng.normal(size=60)
    assert bpfast.train(np.eye(60)[codes], effects[codes]).held_out.r2 > 0.95


def test_autocorrelated_rows_use_blocked_folds_despite_noise_features():
    rng = np.random.default_rng(0)
    walks = rng.normal(size=(1500, 4)).cumsum(axis=0)
    X = np.column_stack([walks[:, :3], rng.normal(size=(1500, 6))])
    y = walks[:, 3]  # It is independent of X, but adjacent rows have similar values.
    assert bpfast.train(X, y).held_out.r2 < 0.6
    # Controls: shuffling leaks adjacent rows into the folds, and a true dependence is learned.
    order = rng.permutation(1500)
    assert bpfast.train(X[order], y[order]).held_out.r2 > 0.7
    assert bpfast.train(X, X[:, 0] - X[:, 1]).held_out.r2 > 0.9
