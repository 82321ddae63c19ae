"""`train`, `train_many` and `tune`: fit quality, determinism and input validation."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import datasets
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import bpfast
from bpfast import InputError
from bpfast.arrays.targets import is_class_like
from bpfast.errors import DivergedError
from bpfast.model_selection.cross_validation import CrossValidator
from bpfast.training.options import Options
from bpfast.training.training_data import open_training_partitions, prepare_training_data

X, y = datasets.load_iris(return_X_y=True)
OPTIMIZERS = "lbfgs", "cg", "adam", "sgd"


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("repeat_count", [1, 25])
def test_xor_is_learned_with_default_options(seed, repeat_count):
    corners = [[0, 0], [0, 1], [1, 0], [1, 1]]
    model = bpfast.train(corners * repeat_count, [0, 1, 1, 0] * repeat_count, seed=seed)
    assert model.predict(corners).tolist() == [0, 1, 1, 0]


def sample_branin_function():
    points = np.random.default_rng(0).uniform([-5, 0], [10, 15], (200, 2))
    a, b = points.T
    return points, (b - 5.1 / 4 / np.pi**2 * a * a + 5 / np.pi * a - 6) ** 2 + 9.6 * np.cos(a) + 10


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "load_data",
    [sample_branin_function, lambda: datasets.load_diabetes(return_X_y=True)],
    ids=["branin", "diabetes"],
)
def test_default_regression_is_as_accurate_as_sklearn_at_any_scale(load_data):
    X_train, X_test, y_train, y_test = train_test_split(*load_data(), test_size=0.5, random_state=0)
    reference_scores = []
    for solver in "lbfgs", "adam":
        regressor = MLPRegressor(hidden_layer_sizes=25, solver=solver, random_state=0)
        pipeline = make_pipeline(StandardScaler(), regressor).fit(
            X_train, (y_train - y_train.mean()) / y_train.std()
        )
        reference_scores.append(pipeline.score(X_test, (y_test - y_train.mean()) / y_train.std()))

    feature_scales = np.geomspace(1e-6, 1e6, X_train.shape[1])
    X_train, X_test = (X_train + 1e4) * feature_scales, (X_test + 1e4) * feature_scales
    y_train, y_test = y_train * 1e9 + 1e13, y_test * 1e9 + 1e13
    model = bpfast.train(X_train, y_train)
    result = model.evaluate(X_test, y_test)
    assert result.r2 > max(reference_scores) - 0.02
    errors = model.predict(X_test) - y_test
    assert result.rmse == pytest.approx(np.sqrt(np.mean(errors**2)))


def test_spiral_training_continues_past_initial_plateau():
    rng = np.random.default_rng(0)
    angle, arm = rng.uniform(1, 9, 400), rng.integers(2, size=400)
    points = angle[:, None] * np.c_[np.cos(angle + arm * np.pi), np.sin(angle + arm * np.pi)]
    assert bpfast.train(points, arm).evaluate(points, arm).accuracy > 0.98


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.arange(260) % 26, True),
        (np.array([2.0, 3, 1, 2, 3]), True),
        (np.array([0.5, 1.5] * 9), False),
        (np.arange(50), False),
        (np.random.default_rng(0).poisson(9, 4000), False),
        (np.random.default_rng(0).integers(18, 90, 9000), False),
    ],
)
def test_is_class_like_distinguishes_labels_from_quantities(values, expected):
    assert is_class_like(values) == expected


@pytest.mark.parametrize("labels", [["cat", "dog", "=émeu"], [10, -3, 7], [1.0, 2.0, 4.0]])
def test_labels_keep_value_and_dtype_after_reload(labels, tmp_path):
    targets = np.array(labels)[y]
    bpfast.train(X, targets[:, None], lam=0.1).save(tmp_path / "m.npz")
    model = bpfast.load(tmp_path / "m.npz")
    assert model.classes.tolist() == sorted(labels) and model.predict(X).dtype == targets.dtype
    assert (model.predict(X) == targets).mean() > 0.97
    np.testing.assert_allclose(model.predict_proba(X).sum(axis=1), 1)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    ("targets", "output_activation"),
    [
        (y, "softmax"),
        (np.eye(3)[y], None),
        (X[:, 2:] > [3, 1.7], None),
        (X[:, 2:] * 100, None),
        (np.exp(X[:, 3]), "exp"),
    ],
)
def test_every_optimizer_learns_every_target_type(optimizer, targets, output_activation):
    options = {"batch_size": 16} if optimizer in ("adam", "sgd") else {}
    model = bpfast.train(
        X, targets, lam=0.01, optimizer=optimizer, output_activation=output_activation, **options
    )
    assert model.evaluate(X, targets).score > 0.9
    assert model.predict(X).shape == targets.shape


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_weights_are_identical_for_any_thread_count(digits, optimizer):
    settings = {
        "lam": 1,
        "iters": 3,
        "optimizer": optimizer,
        "dropout": 0.2 * (optimizer == "adam"),
    }
    first, *others = (bpfast.train(*digits, threads=n, **settings) for n in (1, 2, 3))
    assert all(np.array_equal(first.theta, other.theta) for other in others)
    assert not np.array_equal(first.theta, bpfast.train(*digits, seed=1, **settings).theta)


def test_integer_sample_weights_equal_repeated_rows():
    weights = np.arange(150) % 3
    weighted = bpfast.train(X, y, lam=1, iters=10, sample_weight=weights)
    repeated = bpfast.train(X.repeat(weights, axis=0), y.repeat(weights), lam=1, iters=10)
    np.testing.assert_allclose(weighted.theta, repeated.theta, atol=1e-9)


def test_balanced_class_weight_equals_explicit_sample_weights():
    labels = np.minimum(y, 1)
    balanced = bpfast.train(X, labels, lam=1, iters=10, class_weight="balanced")
    explicit = bpfast.train(X, labels, lam=1, iters=10, sample_weight=np.where(labels, 0.75, 1.5))
    assert np.array_equal(balanced.theta, explicit.theta)


def test_early_stopping_restores_best_weights_by_unregularised_loss():
    X_train, X_val, y_train, y_val = train_test_split(
        *datasets.load_diabetes(return_X_y=True), random_state=0
    )
    model = bpfast.train(X_train, y_train, lam=0.01, validation=(X_val, y_val))
    assert (
        model.run.stop == "validation" and model.validation_history[-1] > model.run.validation_loss
    )
    assert model.evaluate(X_val, y_val).loss == pytest.approx(model.validation_history.min())


def test_callback_stops_training_and_init_resumes_it():
    model = bpfast.train(X, y, lam=1, callback=lambda fit: fit.iteration == 7)
    assert (len(model.history), model.run.stop) == (7, "callback")
    assert (
        model.history[-1] == pytest.approx(model.evaluate(X, y).cost)
        and (np.diff(model.history) < 0).all()
    )
    resumed = bpfast.train(X[::2], y[::2], init=model, iters=1)
    assert resumed.lam == 1 and resumed.scaling is model.scaling
    assert resumed.history[0] < model.evaluate(X[::2], y[::2]).cost


@pytest.mark.parametrize("learning_rate", [30, 1e6])
def test_divergence_error_names_learning_rate(learning_rate):
    with pytest.raises(
        DivergedError, match=f"learning rate of {learning_rate:g}".replace("+", r"\+")
    ):
        bpfast.train(
            X,
            X[:, 0],
            lam=0,
            optimizer="sgd",
            activation="relu",
            learning_rate=learning_rate,
            iters=5,
        )


def test_dropout_drops_given_fraction_and_preserves_mean():
    initial_model = bpfast.train(
        np.ones((9, 1)),
        np.arange(9.0),
        hidden=2000,
        activation="identity",
        lam=0,
        iters=1,
        scale="none",
    )
    initial_model.theta[:] = 0
    theta1, theta2 = initial_model.network.layers(initial_model.theta)
    theta1[:, 0], theta2[:, 1:] = 1, 1 / 2000
    settings = {
        "optimizer": "sgd",
        "iters": 1,
        "momentum": 0,
        "learning_rate": 1e-9,
        "dropout": 0.25,
    }
    model = bpfast.train([[1]], [0.0], init=initial_model, **settings)
    is_updated = model.network.layers(model.theta)[0][:, 0] != 1
    assert is_updated.mean() == pytest.approx(0.75, abs=0.03)
    assert model.history[0] == pytest.approx(0.5, abs=0.05)


def test_tune_learns_scaling_inside_each_fold_and_refits_the_best():
    with open_training_partitions(X, y, Options()) as partitions:
        data, config = prepare_training_data(partitions, Options(lam=1, iters=1))
    folds = data.split_folds(test_fraction=0.2, fold_count=5, seed=0)
    (results,) = CrossValidator(data, folds, refits_scaling=True).cross_validate([config], "")
    assert sorted(np.concatenate([fold.test_indices for fold in folds])) == list(range(150))
    for fold, result in zip(folds, results, strict=True):
        assert np.bincount(y[fold.test_indices]).tolist() == [10] * 3
        expected_shift = X[fold.train_indices].mean(axis=0)
        np.testing.assert_allclose(result.model.encoding.scaling.shift, expected_shift)
    table, best, model = bpfast.tune(X, y, lam=[0.1, 100], hidden=[4, (6, 5)])
    assert len(table) == 4 and best.lam == 0.1 and best.score > 0.93
    assert np.array_equal(model.theta, bpfast.train(X, y, lam=0.1, hidden=best.hidden).theta)


def test_sparse_memory_mapped_and_integer_inputs_match_dense_floats(tmp_path):
    pixels, labels = datasets.load_digits(return_X_y=True)
    expected = bpfast.train(pixels, labels, lam=1, iters=5)
    assert expected.picture[:3] == (8, 8, "C") and not expected.scaling.shift.any()
    np.save(tmp_path / "X.npy", pixels.astype(np.uint8))
    np.save(tmp_path / "F.npy", np.asfortranarray(pixels, np.int16))
    for equivalent_input in (
        sparse.csc_array(pixels),
        *(np.load(tmp_path / f"{n}.npy", mmap_mode="r") for n in "XF"),
    ):
        np.testing.assert_allclose(
            bpfast.train(equivalent_input, labels, lam=1, iters=5).theta, expected.theta, atol=1e-10
        )


@pytest.mark.parametrize("optimizer", ["lbfgs", "adam"])
def test_a_memory_map_is_never_copied(tmp_path, monkeypatch, optimizer):
    monkeypatch.setattr("bpfast.optimizers.minibatch_solver.SHUFFLE_WINDOW_BYTES", 2**22)
    pixels = np.lib.format.open_memmap(tmp_path / "X.npy", "w+", np.uint8, (60_000, 1000))
    labels = np.arange(60_000) // 30_000  # Sorted, so shuffling only within windows would fail.
    pixels[:, :5] = 100 * labels[:, None] + np.random.default_rng(0).integers(100, size=(60_000, 5))
    settings = {"lam": 1, "iters": 3, "hidden": 4, "optimizer": optimizer}
    bpfast.train(pixels[::100], labels[::100], **settings)
    tracemalloc.start()
    model = bpfast.train(pixels, labels, **settings)
    accuracy, peak = model.evaluate(pixels, labels).accuracy, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert accuracy > 0.95 and peak < pixels.nbytes / 3


def test_data_frames_are_matched_by_name():
    frame = pd.DataFrame(X, columns=list("abcd")).assign(colour=np.array(["red", "blue", "red"])[y])
    for table in frame, frame[list("abcd")]:
        model = pickle.loads(pickle.dumps(bpfast.train(table, pd.Series(y), lam=1, iters=20)))
        assert np.array_equal(
            model.outputs(frame.iloc[:, ::-1].assign(more=1)), model.outputs(table)
        )
        with pytest.raises(InputError, match=r"lacks columns.*'a'"):
            model.predict(frame.drop(columns="a"))


def make_corrupt_features(value):
    copy = X.copy()
    copy[77, 2] = value
    return copy


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((make_corrupt_features(np.nan), y), {}, "nan at example 77, input 2"),
        ((make_corrupt_features(-np.inf), y), {}, "-inf at example 77"),
        ((X, make_corrupt_features(np.nan)[:, 2]), {}, "y is NaN or infinite at example 77"),
        ((X, ["a", None] * 75), {}, "y is None at example 1"),
        ((X, np.ma.masked_equal(y, 1)), {}, "y is masked at example 50"),
        ((X, np.arange(150).astype(str)), {}, "150 of the 150 labels are distinct"),
        ((X, y[:-1]), {}, "150 examples, but y has 149"),
        ((X[:0], y[:0]), {}, "no examples"),
        ((X[:, 0], y), {}, "a row for each example"),
        ((X.astype(str), y), {}, "real numbers"),
        ((X, 0 * y), {}, "two classes"),
        ((X, y), {"lam": -1}, "lam must be"),
        ((X, y), {"hidden": (3, 0)}, "1 unit or more"),
        ((X, y), {"hidden": (10**6, 10**6)}, "GB of memory"),
        ((X, y), {"classes": [0, 1]}, "label 2 is not among"),
        ((X, y), {"activation": "swish"}, "choose from sigmoid, tanh"),
        ((X, y), {"optimizer": "adam", "kernel": "loop"}, "needs the tiled kernel"),
        ((X, y), {"dropout": 0.5}, "dropout has no effect.*adam"),
        ((X, y), {"sample_weight": -np.ones(150)}, "not negative"),
        ((X, y), {"sample_weight": np.zeros(150)}, "weight is zero"),
        ((X, y), {"validation": 1.5}, "between 0 and 1"),
        ((X, -X[:, 0]), {"output_activation": "exp"}, "0 or more"),
    ],
)
def test_invalid_input_error_names_the_cause(data, options, message):
    with pytest.raises(InputError, match=message):
        bpfast.train(*data, **options)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("rows", [slice(None), slice(77, 78), slice(70, 80)])
def test_predict_rejects_non_finite_input_and_remains_usable(value, rows):
    model = bpfast.train(X, y, lam=1, iters=5)
    with pytest.raises(InputError, match="input 2"):
        model.predict(make_corrupt_features(value)[rows])
    np.testing.assert_allclose(model.outputs(X[:1]), model.outputs(X)[:1], rtol=1e-13)


def test_objective_rejects_mismatched_shapes_and_labels():
    network = bpfast.Network((4, 5, 3))
    with pytest.raises(InputError, match="flat vector of 43 weights"):
        bpfast.Objective(network, X, y)(np.zeros(42))
    with pytest.raises(InputError, match="takes 4 inputs"):
        bpfast.Objective(network, X[:, :3], y)
    with pytest.raises(InputError, match="Give classes="):
        bpfast.Objective(network, X[50:], y[50:])


@pytest.mark.parametrize("weight_scale", [1e-4, 1000])
def test_selected_lambda_scales_with_sample_weights(weight_scale):
    X, y = datasets.load_diabetes(return_X_y=True)
    unweighted = bpfast.train(X, y, lam="auto")
    weighted = bpfast.train(X, y, lam="auto", sample_weight=np.full(len(y), weight_scale))
    assert weighted.lam == pytest.approx(unweighted.lam * weight_scale)
    assert weighted.evaluate(X, y).r2 == pytest.approx(unweighted.evaluate(X, y).r2, abs=0.01)


def test_float32_scaling_gives_same_outputs():
    model = bpfast.train(X, y, lam=1, iters=20)
    expected = model.outputs(X)
    model.scaling = model.scaling._make(array.astype(np.float32) for array in model.scaling)
    np.testing.assert_allclose(model.outputs(X), expected, atol=1e-5)


@pytest.mark.parametrize("array_type", [sparse.csc_array, sparse.csr_array, sparse.coo_array])
def test_sparse_matrix_with_out_of_bounds_index_is_rejected(array_type):
    matrix = array_type(X)
    indices = matrix.coords[0] if array_type is sparse.coo_array else matrix.indices
    indices[3] = 10**9
    with pytest.raises(InputError, match="not a valid sparse matrix"):
        bpfast.train(matrix, y, lam=1)


@pytest.mark.parametrize("outliers", [[-9999], [1e12, 9999], [-200] * 6])
@pytest.mark.parametrize("array_type", [np.asarray, sparse.csr_array])
def test_outliers_do_not_suppress_their_feature(outliers, array_type):
    inputs = np.random.default_rng(0).normal(size=(300, 3))
    labels = inputs[:, 0] > 0
    inputs[: len(outliers), 0] = outliers
    model = bpfast.train(array_type(inputs), labels, lam=0.1, activation="relu", iters=100)
    assert model.evaluate(inputs[10:], labels[10:]).accuracy > 0.97


@pytest.mark.parametrize("threads", [1, None])
def test_train_many_is_bitwise_identical_to_train(threads):
    settings = [
        *({"seed": seed, "hidden": 3 + seed % 2, "lam": 0.1 * seed} for seed in range(7)),
        {"optimizer": "cg"},
        {"optimizer": "adam", "dropout": 0.1},
        {"dtype": "float32", "output_activation": "softmax"},
        {"iters": None},
        {"lam": "auto"},
        {"kernel": "vectorised", "scale": "none"},
        {"sample_weight": np.arange(150) % 3, "class_weight": "balanced"},
        *({"validation": 0.2, "seed": seed} for seed in range(2)),
    ]
    common_options = {"lam": 0.5, "iters": 30}
    for overrides, model in zip(
        settings, bpfast.train_many(X, y, settings, threads=threads, **common_options), strict=True
    ):
        # A callback forces the Python training loop instead of the compiled one.
        expected = bpfast.train(X, y, **common_options | overrides, callback=lambda _: False)
        assert np.array_equal(model.theta, expected.theta) and np.array_equal(
            model.history, expected.history
        )
        assert model.run._replace(seconds=0) == expected.run._replace(seconds=0)


def test_train_many_weights_do_not_depend_on_batching(monkeypatch):
    settings = [{"seed": seed} for seed in range(21)]
    expected = bpfast.train_many(X, y, settings, lam=0.01, iters=900, hidden=400)
    monkeypatch.setattr("bpfast.training.parallel.MAX_CONCURRENT_FITS", 2)
    for model, expected_model in zip(
        bpfast.train_many(X, y, settings[::10], lam=0.01, iters=900, hidden=400),
        expected[::10],
        strict=True,
    ):
        assert np.array_equal(model.theta, expected_model.theta)
    assert bpfast.train_many(X, y, []) == []
