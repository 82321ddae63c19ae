"""`MLPClassifier` and `MLPRegressor` are drop-in replacements for scikit-learn's."""

import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import datasets, neural_network
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale
from sklearn.utils.estimator_checks import parametrize_with_checks

import bpfast.sklearn
from bpfast.sklearn import MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X, y = datasets.load_wine(return_X_y=True)
X = scale(X)
PROBLEMS = {
    "multiclass": ("MLPClassifier", np.array(list("cab"))[y], {}),
    "binary": ("MLPClassifier", y > 0, {"activation": "logistic"}),
    "multilabel": ("MLPClassifier", (X[:, :3] > 0).astype(int), {"activation": "tanh"}),
    "regression": ("MLPRegressor", X[:, 0] ** 2, {}),
    "multi-output regression": ("MLPRegressor", X[:, :2] ** 2, {"activation": "identity"}),
    "counts": ("MLPRegressor", y + (X[:, 0] > 0), {"loss": "poisson"}),
}


def create_estimator_pair(problem, **overrides):
    """Return bpfast's estimator, scikit-learn's with the same parameters, and the targets."""
    class_name, targets, problem_settings = PROBLEMS[problem]
    settings = {"hidden_layer_sizes": (9, 7), "random_state": 1, "alpha": 0.3}
    settings |= problem_settings | overrides
    estimator = getattr(bpfast.sklearn, class_name)(**settings)
    reference = getattr(neural_network, class_name)(**settings)
    return estimator, reference, targets


def list_parameters(estimator):
    parameters = inspect.signature(type(estimator)).parameters.values()
    return [(parameter.name, parameter.kind, parameter.default) for parameter in parameters]


@parametrize_with_checks([MLPClassifier(), MLPRegressor(), MLPRegressor(solver="lbfgs")])
def test_estimator_passes_sklearn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("problem", ["multiclass", "regression"])
def test_signature_and_public_attributes_include_sklearns(problem):
    estimator, reference, targets = create_estimator_pair(problem, max_iter=2)
    expected = list_parameters(reference)
    assert list_parameters(estimator)[: len(expected)] == expected
    estimator.fit(X, targets)
    reference.fit(X, targets)
    assert {name for name in dir(reference) if name[0] != "_"} <= set(dir(estimator))


@pytest.mark.parametrize("problem", PROBLEMS)
@pytest.mark.parametrize(
    "settings",
    [
        {"solver": "adam", "tol": 0.02, "n_iter_no_change": 2},
        {"solver": "sgd", "learning_rate": "invscaling", "power_t": 0.1},
        {
            "solver": "sgd",
            "learning_rate": "adaptive",
            "tol": 0.1,
            "n_iter_no_change": 1,
            "nesterovs_momentum": False,
        },
    ],
)
def test_unshuffled_fit_matches_sklearn_at_every_epoch(problem, settings):
    estimator, reference, targets = create_estimator_pair(
        problem, shuffle=False, batch_size=50, max_iter=20, **settings
    )
    for model in estimator, reference:
        model.fit(X, targets, sample_weight=1 + np.arange(len(X)) % 3)
    for name in "loss_curve_", "loss_", "best_loss_", "n_iter_", "t_", "n_layers_", "n_outputs_":
        np.testing.assert_allclose(getattr(estimator, name), getattr(reference, name), rtol=1e-9)
    for actual, expected in zip(
        estimator.coefs_ + estimator.intercepts_,
        reference.coefs_ + reference.intercepts_,
        strict=True,
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-9)
    assert estimator.out_activation_ == reference.out_activation_


@pytest.mark.parametrize("problem", PROBLEMS)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_predictions_match_sklearn_given_equal_weights(problem, dtype):
    estimator, reference, targets = create_estimator_pair(problem, max_iter=30)
    for model in estimator, reference:
        model.fit(X.astype(dtype), targets)
    estimator.predict(X[:1])
    for actual, expected in zip(
        estimator.coefs_ + estimator.intercepts_,
        reference.coefs_ + reference.intercepts_,
        strict=True,
    ):
        actual[:] = expected
    replaced = pickle.loads(pickle.dumps(estimator))
    replaced.coefs_, replaced.intercepts_ = reference.coefs_, reference.intercepts_
    method = "predict_proba" if hasattr(reference, "classes_") else "predict"
    for model in estimator, replaced:
        for inputs in X, X[:1], X.astype(dtype), sparse.csc_array(X), X.tolist():
            actual, expected = getattr(model, method)(inputs), getattr(reference, method)(inputs)
            np.testing.assert_allclose(
                actual, expected, atol=1e-12 if expected.dtype == float else 1e-5, strict=True
            )
        assert model.score(X, targets) == pytest.approx(reference.score(X, targets))


@pytest.mark.parametrize("problem", ["multiclass", "multi-output regression"])
def test_lbfgs_loss_matches_sklearn(problem):
    estimator, reference, targets = create_estimator_pair(
        problem, solver="lbfgs", max_iter=2000, hidden_layer_sizes=(), tol=1e-7
    )
    assert estimator.fit(X, targets).loss_ == pytest.approx(
        reference.fit(X, targets).loss_, rel=2e-3
    )
    assert (
        len(estimator.loss_curve_) == estimator.n_iter_
        and estimator.loss_curve_[-1] == estimator.loss_
    )


@pytest.mark.parametrize(
    "settings", [{}, {"solver": "sgd", "dropout": 0.3}, {"early_stopping": True}]
)
def test_warm_start_after_pickling_equals_uninterrupted_fit(settings):
    settings = settings | {"random_state": 0, "batch_size": 32, "n_iter_no_change": 99}
    single_fit = MLPClassifier(max_iter=20, **settings).fit(X, y)
    resumed = MLPClassifier(max_iter=10, warm_start=True, **settings).fit(X, y)
    resumed = pickle.loads(pickle.dumps(resumed)).fit(X, y)
    assert resumed.loss_curve_ == single_fit.loss_curve_ and np.array_equal(
        resumed.coefs_[0], single_fit.coefs_[0]
    )


def test_partial_fit_runs_one_epoch_and_ignores_zero_weight_samples():
    single_fit = MLPClassifier(max_iter=3, random_state=0).fit(X, y)
    incremental = MLPClassifier(random_state=0)
    for _ in range(3):
        incremental.partial_fit(X, y, classes=[0, 1, 2])
        incremental.partial_fit(X[:5], y[:5], sample_weight=np.zeros(5))
    assert np.array_equal(incremental.coefs_[0], single_fit.coefs_[0])
    mostly_zero_weighted = MLPClassifier(batch_size=2, max_iter=3).fit(
        X, y, sample_weight=np.arange(178) % 9 == 0
    )
    assert np.isfinite(mostly_zero_weighted.loss_curve_).all()
    with pytest.raises(ValueError, match="classes not in"):
        incremental.partial_fit(X, y + 1)


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_explicit_validation_set_stops_early_and_restores_best_weights(solver):
    noisy_labels = np.where(np.arange(178) % 5 == 0, (y + 1) % 3, y)
    model = MLPClassifier(solver=solver, early_stopping=True, random_state=0, n_iter_no_change=5)
    model.fit(X[::2], noisy_labels[::2], X_val=X[1::2], y_val=y[1::2])
    assert len(model.validation_loss_curve_) == len(model.validation_scores_) == model.n_iter_ < 100
    assert model.score(X[1::2], y[1::2]) == pytest.approx(max(model.validation_scores_))
    assert model.best_loss_ is None and model.best_validation_score_ == max(
        model.validation_scores_
    )


@pytest.mark.parametrize("solver", ["sgd", "lbfgs"])
def test_callback_stops_fit_verbose_prints_loss_and_max_iter_warns(solver, capsys):
    scores = []

    def record_score(model):
        scores.append(model.score(X, y))
        return model.n_iter_ == 4

    model = MLPClassifier(solver=solver, callback=record_score, verbose=True, random_state=0).fit(
        X, y
    )
    assert model.n_iter_ == len(scores) == 4 and scores[-1] == model.score(X, y)
    assert f"Iteration 4, loss = {model.loss_:.8f}" in capsys.readouterr().out
    with pytest.warns(ConvergenceWarning):
        MLPClassifier(solver=solver, max_iter=2).fit(X, y)


def test_class_weight_equals_sample_weight_and_hidden_activations_match_numpy():
    class_weighted = MLPClassifier(class_weight={0: 5}, max_iter=5, random_state=0).fit(X, y)
    sample_weighted = MLPClassifier(max_iter=5, random_state=0).fit(
        X, y, sample_weight=np.where(y == 0, 5, 1)
    )
    assert np.array_equal(class_weighted.coefs_[0], sample_weighted.coefs_[0])
    (hidden,) = class_weighted.hidden_activations(X)
    np.testing.assert_allclose(
        hidden,
        np.maximum(X @ class_weighted.coefs_[0] + class_weighted.intercepts_[0], 0),
        atol=1e-14,
    )


def test_divergence_error_names_learning_rate():
    with pytest.raises(ValueError, match=r"non-finite.*learning rate of 50"):
        MLPRegressor(solver="sgd", learning_rate_init=50).fit(X, 100 * X[:, 0])


def test_parallel_grid_search_accepts_frames_and_column_order_is_checked():
    frame = pd.DataFrame(X).add_prefix("x")
    pipeline = make_pipeline(StandardScaler(), MLPClassifier(random_state=0))
    search = GridSearchCV(pipeline, {"mlpclassifier__alpha": [1e-3, 1e3]}, n_jobs=2).fit(frame, y)
    assert search.best_params_ == {"mlpclassifier__alpha": 1e-3} and search.best_score_ > 0.95
    with pytest.raises(ValueError, match="feature names"):
        MLPClassifier(max_iter=1).fit(frame, y).predict(frame.iloc[:, ::-1])


def test_warm_start_resets_exhausted_learning_rate_schedule():
    settings = {"solver": "sgd", "learning_rate": "adaptive", "learning_rate_init": 0.05}
    model = MLPClassifier(8, warm_start=True, max_iter=3000, tol=1e-3, random_state=0, **settings)
    assert model.fit(X, y).n_iter_ < 3000
    assert model.fit(X, 2 - y).score(X, 2 - y) > 0.95


def test_failed_fit_leaves_estimator_unfitted():
    model = MLPRegressor(solver="sgd", random_state=0)
    with pytest.raises(ValueError, match="learning rate"):
        model.fit(1e3 * X, 1e3 * y)
    with pytest.raises(NotFittedError):
        model.predict(X)


def test_partial_fit_changes_the_weights_in_place():
    model = MLPRegressor(random_state=0).partial_fit(X, y)
    weights, initial_weights = model.coefs_[0], model.coefs_[0].copy()
    assert model.partial_fit(X, y).coefs_[0] is weights and not np.array_equal(
        weights, initial_weights
    )


def test_early_stopping_error_names_boolean_class():
    with pytest.raises(ValueError, match=r"too few members are: \['True'\]"):
        MLPClassifier(early_stopping=True).fit(X, np.arange(len(X)) == 3)
