"""`bpfast.train` with no option, as estimators that take raw data frames."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Self

import numpy as np
from joblib import effective_n_jobs
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    _check_sample_weight,
    check_array,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from bpfast.api import train
from bpfast.arrays.samples import Inputs, is_sparse
from bpfast.model.migrations import migrate_pickled_model
from bpfast.model.model import Model
from bpfast.tables import frames


class _AutoEstimator(BaseEstimator):
    """As in scikit-learn, columns are matched by position, after a check of any string names."""

    def __init__(
        self, *, random_state: int | np.random.RandomState | None = 0, n_jobs: int | None = None
    ) -> None:
        self.random_state, self.n_jobs = random_state, n_jobs

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags

    def __setstate__(self, state: dict) -> None:
        super().__setstate__(state)
        if isinstance(fields := state.get("model_"), dict):  # As version 0.2.0 stored it.
            self.model_ = Model.from_dict(migrate_pickled_model(fields), "the pickle")
            self.model_.threads = self._threads

    @property
    def _threads(self) -> int | None:
        return None if self.n_jobs is None else effective_n_jobs(self.n_jobs)

    def _validate_features(self, X: Inputs, reset: bool) -> Inputs:
        if frames.is_frame(X):
            X = frames.normalize_frame(X) if hasattr(X, "collect") else X  # A polars `LazyFrame`.
            return validate_data(self, X, reset=reset, skip_check_array=True)
        if not reset and hasattr(self, "feature_names_in_") and np.asarray(X).dtype == object:
            return validate_data(self, X, reset=False, dtype=None, ensure_all_finite=False)
        finite = True if is_sparse(X) else "allow-nan"
        return validate_data(self, X, reset=reset, accept_sparse="csr", ensure_all_finite=finite)

    def _fit_model(
        self, X: Inputs, y: np.ndarray, sample_weight: ArrayLike | None, **options: object
    ) -> Self:
        check_consistent_length(X := self._validate_features(X, reset=True), y)
        if isinstance(X, np.ndarray):  # Only a table's missing values are imputed.
            is_empty = np.isnan(X.astype(float, copy=False)).all(axis=0)
            options["keep"] = np.flatnonzero(~is_empty).tolist()
            X = frames.name_columns(X, list(map(str, range(X.shape[1]))))
        seed = self.random_state
        seed = seed if isinstance(seed, int) else int(check_random_state(seed).randint(2**31))
        weights = None if sample_weight is None else _check_sample_weight(sample_weight, y)
        self.model_ = train(
            X, y, monitor=None, sample_weight=weights, seed=seed, threads=self._threads, **options
        )
        return self

    def _prepare_features(self, X: Inputs) -> Inputs:
        check_is_fitted(self)
        X, schema = self._validate_features(X, reset=False), self.model_.schema
        if schema is None:
            return X
        is_matrix = isinstance(X, np.ndarray) and X.dtype != object
        is_encoded = (
            schema.width == len(schema.inputs) == self.n_features_in_ and schema.is_numeric.all()
        )
        if is_encoded and (is_sparse(X) or (is_matrix and not np.isnan(X).any())):
            return X
        return frames.name_columns(
            X.toarray() if is_sparse(X) else X, schema.order[: self.n_features_in_]
        )

    def _validate_targets(self, y: ArrayLike | None, dtype: type | None) -> np.ndarray:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        array = check_array(y, ensure_2d=False, dtype=dtype, input_name="y")
        return column_or_1d(array, warn=dtype is None) if array.shape[1:] == (1,) else array


class AutoClassifier(ClassifierMixin, _AutoEstimator):
    """A classifier that selects its own networks by cross-validation.

    Parameters
    ----------
    class_weight : dict or "balanced", optional
    random_state : int, RandomState or None, default 0
    n_jobs : int, optional
        The most cores to use. By default it uses them all.

    Attributes
    ----------
    model_ : bpfast.Model
    classes_ : ndarray

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from bpfast.sklearn import AutoClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> AutoClassifier().fit(X, y).score(X, y) > 0.9
    True
    """

    def __init__(
        self,
        *,
        class_weight: str | Mapping[object, float] | None = None,
        random_state: int | np.random.RandomState | None = 0,
        n_jobs: int | None = None,
    ) -> None:
        super().__init__(random_state=random_state, n_jobs=n_jobs)
        self.class_weight = class_weight

    def fit(self, X: Inputs, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        check_classification_targets(labels := column_or_1d(self._validate_targets(y, None)))
        self.classes_, class_weight = np.unique(labels), self.class_weight
        if len(self.classes_) < 2:
            raise ValueError("y has only one class, and training needs two or more")
        if isinstance(class_weight, dict):  # A fold may lack some of its keys.
            factors = compute_class_weight(class_weight, classes=self.classes_, y=labels)
            class_weight = dict(zip(self.classes_.tolist(), factors, strict=True))
        return self._fit_model(
            X, labels, sample_weight, classes=self.classes_, class_weight=class_weight
        )

    def predict_proba(self, X: Inputs) -> np.ndarray:
        X = self._prepare_features(X)
        probabilities = self.model_.predict_proba(X).astype(float)
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def predict(self, X: Inputs) -> np.ndarray:
        indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[indices]


class AutoRegressor(RegressorMixin, _AutoEstimator):
    """A regressor that selects its own networks by cross-validation.

    Parameters
    ----------
    random_state : int, RandomState or None, default 0
    n_jobs : int, optional
        The most cores to use. By default it uses them all.

    Attributes
    ----------
    model_ : bpfast.Model

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from bpfast.sklearn import AutoRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> AutoRegressor().fit(X, y).score(X, y) > 0.4
    True
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Inputs, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        return self._fit_model(X, self._validate_targets(y, float), sample_weight, task="regress")

    def predict(self, X: Inputs) -> np.ndarray:
        X = self._prepare_features(X)
        return self.model_.predict(X).astype(float, copy=False)
