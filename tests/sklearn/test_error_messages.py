"""The MLP estimators' errors use scikit-learn's parameter and class names."""

import numpy as np
import pytest

from bpfast.sklearn import MLPClassifier, MLPRegressor


@pytest.mark.parametrize(
    ("y", "expected_name"),
    [
        ([0, 0, 0, 1], "'True'"),  # As scikit-learn's test_early_stopping_stratified expects.
        ([False, False, False, True], "'True'"),
        (["ham", "ham", "ham", "spam"], "'spam'"),
        ([3, 3, 3, 7], "7"),
    ],
)
def test_early_stopping_error_names_class_with_one_member(y, expected_name):
    with pytest.raises(ValueError, match=rf"too few members are: \[{expected_name}\]"):
        MLPClassifier(early_stopping=True).fit([[1, 2], [2, 3], [3, 4], [4, 5]], y)


def test_divergence_error_names_learning_rate_init():
    X = np.random.default_rng(0).normal(size=(50, 3))
    estimator = MLPRegressor(solver="sgd", learning_rate_init=1e6, random_state=0)
    with pytest.raises(ValueError, match="Lower learning_rate_init,"):
        estimator.fit(X, 100 * X[:, 0])
