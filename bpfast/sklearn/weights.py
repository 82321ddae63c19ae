"""`coefs_` and `intercepts_` as views of one flat weight vector, and prediction from it."""

from __future__ import annotations

import operator

import numpy as np
from sklearn.utils.validation import check_is_fitted, validate_data

from bpfast.arrays.samples import FLOAT_DTYPES, Inputs, Matrix
from bpfast.arrays.validation import create_sample_view
from bpfast.errors import InputError
from bpfast.kernels.threads import count_usable_cores
from bpfast.kernels.tiled.inference import PerExampleEvaluator, Predictor
from bpfast.network import Network, unroll_layers

ACTIVATION_ALIASES = {"logistic": "sigmoid"}  # scikit-learn's names that differ from bpfast's.


class FlatWeights:
    """A flat weight vector, and the views of it that an estimator exposes."""

    def __init__(self, network: Network, theta: np.ndarray, activations: tuple[str, str]) -> None:
        self.network, self.theta, self.activations = network, theta, activations
        layers = network.layers(theta)
        self.coefs = [Theta[:, 1:].T for Theta in layers]
        self.intercepts = [Theta[:, 0] for Theta in layers]
        self._views = self.coefs + self.intercepts
        self.predictor = Predictor(network, theta)
        self._float64_predictor: Predictor | None = None

    def is_exposed_by(self, estimator: WeightsMixin) -> bool:
        """Return whether `estimator` still has these views and activations."""
        arrays = [*estimator.coefs_, *estimator.intercepts_]
        return (
            len(arrays) == len(self._views)
            and all(map(operator.is_, arrays, self._views))
            and self.activations == (estimator.activation, estimator.out_activation_)
        )

    def get_predictor(self, dtype: np.dtype) -> Predictor:
        """Return the predictor for inputs of `dtype`, following NumPy's type promotion."""
        if self.theta.dtype == FLOAT_DTYPES[0] or np.can_cast(dtype, FLOAT_DTYPES[1]):
            return self.predictor
        self._float64_predictor = self._float64_predictor or Predictor(
            self.network, self.theta.astype(FLOAT_DTYPES[0])
        )
        self._float64_predictor.theta[:] = self.theta  # The user may have edited `coefs_`.
        return self._float64_predictor


class WeightsMixin:
    """Keeps predictions consistent with `coefs_`, which users may edit in place or replace."""

    activation: str
    out_activation_: str
    n_jobs: int | None

    def _create_network(self, sizes: list[int]) -> Network:
        activations = self.activation, self.out_activation_
        return Network(sizes, *(ACTIVATION_ALIASES.get(name, name) for name in activations))

    def _expose_weights(self, network: Network, theta: np.ndarray) -> None:
        self._flat = flat = FlatWeights(network, theta, (self.activation, self.out_activation_))
        self.coefs_, self.intercepts_ = list(flat.coefs), list(flat.intercepts)

    def _update_weights(self, network: Network, theta: np.ndarray) -> None:
        """Update in place if possible, so that references to `coefs_[i]` stay current."""
        flat = self._get_flat_weights()
        if flat is vars(self).get("_flat") and flat.theta.dtype == theta.dtype:
            flat.theta[:] = theta
        else:
            self._expose_weights(network, theta)

    def _get_flat_weights(self) -> FlatWeights:
        flat = vars(self).get("_flat")
        if flat is not None and "coefs_" in vars(self) and flat.is_exposed_by(self):
            return flat
        check_is_fitted(self, "coefs_")
        pairs = zip(self.intercepts_, self.coefs_, strict=True)
        layers = [np.vstack([intercept, coef]).T for intercept, coef in pairs]
        network = self._create_network([layers[0].shape[1] - 1, *(len(Theta) for Theta in layers)])
        theta = unroll_layers(layers)
        theta = network.validate_theta(theta, FLOAT_DTYPES[theta.dtype == np.float32])
        return FlatWeights(network, theta, (self.activation, self.out_activation_))

    def __getstate__(self) -> dict:
        state = dict(super().__getstate__())  # type: ignore[call-overload]
        state.pop("_flat", None)  # It holds memory addresses, which are invalid after unpickling.
        return state

    def __setstate__(self, state: dict) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        if "coefs_" in state:
            flat = self._get_flat_weights()
            self._expose_weights(flat.network, flat.theta)

    def _get_thread_count(self) -> int | None:
        if self.n_jobs is None or self.n_jobs > 0:
            return self.n_jobs
        return max(1, count_usable_cores() + 1 + self.n_jobs)

    def _validate_inputs(self, X: Inputs) -> Matrix:
        return validate_data(self, X, accept_sparse="csr", reset=False)

    def _compute_outputs(self, X: Inputs) -> np.ndarray:
        flat, feature_names = self._get_flat_weights(), vars(self).get("feature_names_in_")
        array = X if feature_names is None else None
        if feature_names is not None and list(getattr(X, "columns", ())) == feature_names.tolist():
            array = X.to_numpy() if hasattr(X, "to_numpy") else None
        if type(array) is np.ndarray and array.dtype.kind in "fiub":
            try:
                return flat.get_predictor(array.dtype).compute_outputs(
                    array, self._get_thread_count()
                )
            except InputError:
                pass  # Fall back to the slower validation, for scikit-learn's error message.
        X = self._validate_inputs(X)
        return flat.get_predictor(X.dtype).compute_outputs(X, self._get_thread_count())

    def hidden_activations(self, X: Inputs) -> list[np.ndarray]:
        """Compute the activations of the hidden layers.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The inputs.

        Returns
        -------
        list of ndarray of shape (n_samples, n_units)
            One array per hidden layer.
        """
        flat, X = self._get_flat_weights(), self._validate_inputs(X)
        theta = flat.get_predictor(X.dtype).theta
        evaluator = PerExampleEvaluator(
            flat.network, create_sample_view(X, theta.dtype), self._get_thread_count()
        )
        return evaluator.compute_activations(theta)[:-1]
