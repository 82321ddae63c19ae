"""`MLPClassifier` and `MLPRegressor`: target encoding and prediction."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.base import ClassifierMixin, RegressorMixin, _fit_context
from sklearn.utils import Tags, column_or_1d
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.class_weight import compute_class_weight, compute_sample_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import _check_partial_fit_first_call, type_of_target, unique_labels
from sklearn.utils.validation import validate_data

from bpfast.arrays.samples import KERNEL_DTYPES, Inputs, Matrix, is_sparse
from bpfast.arrays.targets import TargetType
from bpfast.sklearn.mlp_base import BaseMLP

MAX_FAST_PATH_SIZE = 2**16  # The largest `X.size` that skips scikit-learn's array checks.


def _needs_no_conversion(X: Inputs, y: Inputs) -> bool:
    """Return whether to skip scikit-learn's checks, which cost ten iterations of a small fit."""
    if not (
        type(X) is type(y) is np.ndarray and X.dtype in KERNEL_DTYPES and y.dtype.kind in "fiu"
    ):
        return False
    has_valid_shape = X.ndim == 2 and y.shape == X.shape[:1] and 0 < X.size <= MAX_FAST_PATH_SIZE
    return has_valid_shape and bool(np.isfinite(X).all() and np.isfinite(y).all())


def _validate_arrays(
    estimator: BaseMLP, X: Inputs, y: Inputs, reset: bool, **extra_checks: bool
) -> tuple[Matrix, np.ndarray]:
    if _needs_no_conversion(X, y):
        return validate_data(estimator, X, y, reset=reset, skip_check_array=True)
    checks = {"accept_sparse": "csr", "dtype": KERNEL_DTYPES, "multi_output": True}
    X, y = validate_data(estimator, X, y, reset=reset, **checks, **extra_checks)
    return X, column_or_1d(y, warn=True) if y.ndim == 2 and y.shape[1] == 1 else y


@dataclass(repr=False, eq=False)
class MLPClassifier(ClassifierMixin, BaseMLP):
    """A multilayer perceptron classifier, compatible with scikit-learn's.

    It has the parameters, methods and attributes of `sklearn.neural_network.MLPClassifier`.
    Only the additions are listed here.

    Parameters
    ----------
    class_weight : dict, list of dict or "balanced", default=None
        A factor for each class, which multiplies the weights of its samples.
    dropout : float, default=0.0
        The fraction of hidden units that "adam" and "sgd" drop for each sample.
    n_jobs : int, default=None
        The maximum number of threads. None uses every core. Results do not depend on it.
    callback : callable, default=None
        Called with the estimator after each iteration. Returning True stops training.

    Attributes
    ----------
    validation_loss_curve_ : list of float or None
        The loss on the validation data after each iteration, if there is any.

    Notes
    -----
    `early_stopping`, `verbose` and `loss_curve_` also work with "lbfgs".

    Examples
    --------
    >>> from bpfast.sklearn import MLPClassifier
    >>> model = MLPClassifier(solver="lbfgs", random_state=0).fit([[0], [1]], ["off", "on"])
    >>> model.predict([[1]]).tolist()
    ['on']
    """

    hidden_layer_sizes: int | Sequence[int] = (100,)
    activation: str = "relu"
    class_weight: dict | list[dict] | str | None = field(default=None, kw_only=True)

    loss: ClassVar[str] = "log_loss"

    _parameter_constraints: ClassVar[dict[str, list]] = {
        **BaseMLP._parameter_constraints,
        "class_weight": [None, dict, list, StrOptions({"balanced"})],
    }

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _validate_and_encode(
        self, X: Inputs, y: Inputs, reset: bool, training: bool
    ) -> tuple[Matrix, np.ndarray, np.ndarray]:
        X, y = _validate_arrays(self, X, y, reset)
        if y.ndim == 2 and "multioutput" in type_of_target(y, input_name="y"):
            raise ValueError("Multioutput target data is not supported with label binarization")
        is_discrete = y.ndim == 1 and y.dtype.kind in "iubU"  # These are always class labels.
        labels = np.unique(y) if is_discrete else unique_labels(y)
        if training and not self._classes_are_fixed:
            self.classes_ = labels
        elif training and self.warm_start and set(labels) != set(self.classes_):
            raise ValueError(
                "warm_start can only be used where `y` has the same classes as in the previous "
                f"call to fit. Previously got {self.classes_}, `y` has {labels}"
            )
        elif not set(labels) <= set(self.classes_):
            raise ValueError(
                f"`y` has classes not in `self.classes_`. `self.classes_` has {self.classes_}. "
                f"'y' has {labels}."
            )
        if training:
            self._sparse_labels = is_sparse(y)
        if y.ndim == 2:
            y = y.toarray() if is_sparse(y) else y
            return X, y > 0, y
        codes = np.searchsorted(self.classes_, y).astype(np.int32)
        return X, codes if len(self.classes_) > 2 else codes[:, None], y

    def _get_output_spec(self, encoded: np.ndarray) -> tuple[int, str, TargetType]:
        if encoded.ndim == 1:
            return len(self.classes_), "softmax", TargetType.MULTICLASS
        return encoded.shape[1], "logistic", TargetType.MULTILABEL

    def _apply_class_weights(self, y: np.ndarray, weights: np.ndarray | None) -> np.ndarray | None:
        if self.class_weight is None:
            return weights
        if y.ndim == 2:
            factors = compute_sample_weight(self.class_weight, y)
        else:
            classes = np.unique(y) if self.class_weight == "balanced" else self.classes_
            class_weights = compute_class_weight(
                self.class_weight, classes=classes, y=y, sample_weight=weights
            )
            factors = np.nan_to_num(class_weights, posinf=0)[np.searchsorted(classes, y)]
        return factors if weights is None else factors * weights

    @available_if(BaseMLP._is_stochastic)
    @_fit_context(prefer_skip_nested_validation=True)
    def partial_fit(
        self,
        X: Inputs,
        y: Inputs,
        sample_weight: Inputs | None = None,
        classes: Inputs | None = None,
    ) -> Self:
        """Train for one epoch. The first call needs `classes`, the list of all labels."""
        if self.class_weight == "balanced":
            raise ValueError("class_weight='balanced' needs all the data: give partial_fit a dict.")
        if _check_partial_fit_first_call(self, classes) and np.shape(y)[1:] > (1,):
            self.classes_ = np.arange(np.shape(y)[1])
        return self._fit(X, y, sample_weight, None, incremental=True)

    def predict(self, X: Inputs) -> Matrix:
        """Return the class of each sample, or a 0/1 matrix for multilabel targets."""
        outputs = self._compute_outputs(X)
        if self.out_activation_ == "softmax":
            return self.classes_.take(outputs.argmax(axis=1))
        if outputs.shape[1] == 1:
            return self.classes_.take(outputs[:, 0] > 0.5, mode="clip")
        indicators = (outputs > 0.5).astype(int)
        return (
            sparse.csr_matrix(indicators) if getattr(self, "_sparse_labels", False) else indicators
        )

    def predict_proba(self, X: Inputs) -> np.ndarray:
        """Return the probability of each class, in the order of `classes_`."""
        outputs = self._compute_outputs(X)
        return np.concatenate([1 - outputs, outputs], axis=1) if outputs.shape[1] == 1 else outputs

    def predict_log_proba(self, X: Inputs) -> np.ndarray:
        """Return the logarithm of `predict_proba`."""
        return np.log(self.predict_proba(X))


@dataclass(repr=False, eq=False)
class MLPRegressor(RegressorMixin, BaseMLP):
    """A multilayer perceptron regressor, compatible with scikit-learn's.

    It has the parameters, methods and attributes of `sklearn.neural_network.MLPRegressor`.
    Only the additions are listed here.

    Parameters
    ----------
    dropout : float, default=0.0
        The fraction of hidden units that "adam" and "sgd" drop for each sample.
    n_jobs : int, default=None
        The maximum number of threads. None uses every core. Results do not depend on it.
    callback : callable, default=None
        Called with the estimator after each iteration. Returning True stops training.

    Attributes
    ----------
    validation_loss_curve_ : list of float or None
        The loss on the validation data after each iteration, if there is any.

    Notes
    -----
    `early_stopping`, `verbose` and `loss_curve_` also work with "lbfgs".

    Examples
    --------
    >>> from bpfast.sklearn import MLPRegressor
    >>> model = MLPRegressor(solver="lbfgs", random_state=0).fit([[0], [1], [2]], [1, 3, 5])
    >>> model.predict([[1]]).round().tolist()
    [3.0]
    """

    loss: str = "squared_error"
    hidden_layer_sizes: int | Sequence[int] = (100,)
    activation: str = "relu"

    _parameter_constraints: ClassVar[dict[str, list]] = {
        **BaseMLP._parameter_constraints,
        "loss": [StrOptions({"squared_error", "poisson"})],
    }

    def _validate_and_encode(
        self, X: Inputs, y: Inputs, reset: bool, training: bool
    ) -> tuple[Matrix, np.ndarray, np.ndarray]:
        X, y = _validate_arrays(self, X, y, reset, y_numeric=True)
        return X, (y.toarray() if is_sparse(y) else y).reshape(X.shape[0], -1), y

    def _get_output_spec(self, encoded: np.ndarray) -> tuple[int, str, TargetType]:
        return (
            encoded.shape[1],
            "exp" if self.loss == "poisson" else "identity",
            TargetType.CONTINUOUS,
        )

    @available_if(BaseMLP._is_stochastic)
    @_fit_context(prefer_skip_nested_validation=True)
    def partial_fit(self, X: Inputs, y: Inputs, sample_weight: Inputs | None = None) -> Self:
        """Train for one epoch."""
        return self._fit(X, y, sample_weight, None, incremental=True)

    def predict(self, X: Inputs) -> np.ndarray:
        """Return the predictions, as a matrix if there are several outputs."""
        outputs = self._compute_outputs(X)
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs


# `dataclass` is used only to generate `__init__`. Dask would hash and copy a dataclass by its
# fields, and lose the fitted attributes.
for _estimator in BaseMLP, MLPClassifier, MLPRegressor:
    del _estimator.__dataclass_fields__
