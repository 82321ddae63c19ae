"""`AutoClassifier` and `AutoRegressor` follow scikit-learn's estimator protocol."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.inspection import permutation_importance
from sklearn.model_selection import cross_val_score
from sklearn.utils.estimator_checks import check_estimator

from bpfast.sklearn import AutoClassifier, AutoRegressor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("estimator", [AutoClassifier(), AutoRegressor()], ids=str)
def test_estimator_passes_sklearn_checks(estimator):
    results = check_estimator(estimator, on_fail=None)
    assert len(results) > 40
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}


def test_unprocessed_frames_work_with_sklearn_utilities_and_pickle():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"size": rng.normal(size=300), "noise": rng.normal(size=300)})
    X["town"] = rng.choice(["Ulm", "Bern"], 300)
    y = np.where((X["size"] > 0) ^ (X.town == "Ulm"), "yes", "no")
    X.loc[::30, ["noise", "town"]] = None
    assert cross_val_score(AutoClassifier(), X, y, cv=3).min() > 0.85
    assert CalibratedClassifierCV(AutoClassifier(), cv=2).fit(X, y).score(X, y) > 0.85
    fitted = AutoRegressor().fit(X, 1.0 * (y == "yes"))
    size, noise, town = permutation_importance(fitted, X, 1.0 * (y == "yes")).importances_mean
    assert min(size, town) > 10 * abs(noise)
    pickled = pickle.dumps(fitted)
    # Every later release must resolve each class path in a pickle, so there are only these.
    assert re.findall(rb"bpfast(?:\.[a-z]+)+", pickled) == [
        b"bpfast.sklearn.auto",
        b"bpfast.model.model",
    ]
    assert np.array_equal(pickle.loads(pickled).predict(X), fitted.predict(X))


X = np.random.default_rng(0).normal(size=(120, 3))
y = X[:, 0] > 0


def test_arrays_are_positional_after_a_fit_on_integer_column_names():
    fitted, rows = AutoClassifier().fit(pd.DataFrame(X, columns=[2, 0, 1]), y), X.copy()
    rows[0, 2] = np.nan
    np.testing.assert_allclose(
        fitted.predict_proba(rows)[1:], fitted.predict_proba(X)[1:], atol=1e-6
    )


def test_all_nan_column_is_ignored():
    rows = np.column_stack([np.full(120, np.nan), X])
    assert AutoClassifier().fit(rows, y).score(rows, y) > 0.9


def test_frame_is_positional_after_a_fit_on_an_array():
    fitted = AutoClassifier().fit(X, y)
    assert np.array_equal(fitted.predict(pd.DataFrame(X, columns=list("cab"))), fitted.predict(X))


def test_class_weight_may_name_an_absent_class():
    assert AutoClassifier(class_weight={0: 1, 1: 2, 2: 5}).fit(
        X, y.astype(int)
    ).classes_.tolist() == [0, 1]
