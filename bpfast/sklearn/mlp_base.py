"""The base class of the MLP estimators: their parameters and the training procedure."""

from __future__ import annotations

import functools
import re
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, _fit_context
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier as SklearnMLPClassifier
from sklearn.utils import Tags, check_random_state
from sklearn.utils._param_validation import Interval
from sklearn.utils.validation import _check_sample_weight

from bpfast.arrays.samples import Inputs, Matrix, SampleView
from bpfast.arrays.targets import TargetEncoder, TargetType
from bpfast.arrays.validation import attach_targets, attach_weights, create_sample_view
from bpfast.ensemble import Ensemble
from bpfast.errors import DivergedError
from bpfast.metrics.accumulator import ValidationScore
from bpfast.metrics.scorer import LocalScorer
from bpfast.model.migrations import migrate_pickled_mlp
from bpfast.network import Network
from bpfast.objective import Objective
from bpfast.optimizers import Optimizer, create_optimizer, list_settings
from bpfast.optimizers.stopping import StoppingCriteria, StopReason
from bpfast.preprocessing.preprocessor import LabelledSamples
from bpfast.sklearn import warm_start
from bpfast.sklearn.recorder import Recorder
from bpfast.sklearn.weights import WeightsMixin
from bpfast.training.training_run import TrainingRun

SCIPY_FTOL = 2.22e-9  # The default of SciPy's L-BFGS-B, which scikit-learn uses.


_thread_local = threading.local()


def _get_seeded_generator(state: int | np.random.RandomState | None) -> np.random.RandomState:
    """Return a generator that is valid until this thread's next call.

    Reseeding a generator is ten times faster than creating one.
    """
    if type(state) is not int:
        return check_random_state(state)
    if not hasattr(_thread_local, "random"):
        _thread_local.random = np.random.RandomState()
    _thread_local.random.seed(state)
    return _thread_local.random


Validator = Callable[[np.ndarray], ValidationScore]


def _create_validator(
    network: Network, target_type: TargetType, samples: SampleView, threads: int | None
) -> Validator:
    scorer = LocalScorer(
        LabelledSamples(samples), TargetEncoder(target_type, network.sizes[-1]), threads
    )
    return lambda theta: scorer(Ensemble(network, (theta,))).validation_score


@dataclass(repr=False, eq=False, kw_only=True)
class BaseMLP(WeightsMixin, BaseEstimator):
    solver: str = "adam"
    alpha: float = 0.0001
    batch_size: int | str = "auto"
    learning_rate: str = "constant"
    learning_rate_init: float = 0.001
    power_t: float = 0.5
    max_iter: int = 200
    shuffle: bool = True
    random_state: int | np.random.RandomState | None = None
    tol: float = 1e-4
    verbose: bool | int = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: int = 10
    max_fun: int = 15000
    dropout: float = 0.0
    n_jobs: int | None = None
    callback: Callable[[BaseEstimator], object] | None = None

    _parameter_constraints: ClassVar[dict[str, list]] = {
        **SklearnMLPClassifier._parameter_constraints,
        "dropout": [Interval(Real, 0, 1, closed="left")],
        "n_jobs": [
            None,
            Interval(Integral, 1, None, closed="left"),
            Interval(Integral, None, -1, closed="right"),
        ],
        "callback": [None, callable],
    }

    @classmethod
    @functools.cache  # scikit-learn would inspect the signature on every fit.
    def _get_param_names(cls) -> list[str]:
        return super()._get_param_names()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _validate_and_encode(
        self, X: Inputs, y: Inputs, reset: bool, training: bool
    ) -> tuple[Matrix, np.ndarray, np.ndarray]:
        """Return the validated `X`, the encoded `y` and the validated `y`."""
        raise NotImplementedError

    def _get_output_spec(self, encoded: np.ndarray) -> tuple[int, str, TargetType]:
        """Return the output count, the output activation and the target type."""
        raise NotImplementedError

    def _apply_class_weights(self, y: np.ndarray, weights: np.ndarray | None) -> np.ndarray | None:
        return weights

    @_fit_context(prefer_skip_nested_validation=True)
    def fit(
        self,
        X: Inputs,
        y: Inputs,
        sample_weight: Inputs | None = None,
        *,
        X_val: Inputs | None = None,
        y_val: Inputs | None = None,
        sample_weight_val: Inputs | None = None,
    ) -> Self:
        """Fit the network.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The inputs.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The targets.
        sample_weight : array-like of shape (n_samples,), optional
            The weight of each sample in the loss.
        X_val, y_val, sample_weight_val : array-like, optional
            Validation data, which is scored after each iteration. Early stopping uses it instead
            of `validation_fraction`.

        Returns
        -------
        self
        """
        if (X_val is None) != (y_val is None):
            raise ValueError("X_val and y_val must be given together.")
        if X_val is None and sample_weight_val is not None:
            raise ValueError("sample_weight_val needs X_val and y_val.")
        validation = None if X_val is None else (X_val, y_val, sample_weight_val)
        return self._fit(X, y, sample_weight, validation, incremental=False)

    def _is_stochastic(self) -> bool:
        if self.solver == "lbfgs":
            raise AttributeError(
                "partial_fit is only available for stochastic optimizers. "
                f"{self.solver} is not stochastic."
            )
        return True

    def _fit(
        self,
        X: Inputs,
        y: Inputs,
        weights: Inputs | None,
        validation: tuple | None,
        incremental: bool,
    ) -> Self:
        hidden = np.ravel(self.hidden_layer_sizes).tolist()
        if any(size <= 0 for size in hidden):
            raise ValueError(f"hidden_layer_sizes must be > 0, got {hidden}.")
        if incremental and self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True")
        is_first_fit = not (hasattr(self, "coefs_") and (self.warm_start or incremental))
        self._classes_are_fixed = incremental or not is_first_fit
        X, encoded, labels = self._validate_and_encode(X, y, reset=is_first_fit, training=True)
        self.n_outputs_, self.out_activation_, target_type = self._get_output_spec(encoded)
        if is_first_fit:
            network = self._create_network([X.shape[1], *hidden, self.n_outputs_])
        else:
            network = self._get_flat_weights().network
        samples = self._create_samples(network, X, encoded, labels, weights, None)
        if is_first_fit or not hasattr(self, "_memory"):
            self._initialize_fit(network, samples, is_first_fit)

        validation_samples = None
        if validation is not None:
            X_val, y_val, weights_val = validation
            checked = self._validate_and_encode(X_val, y_val, reset=False, training=False)
            validation_samples = self._create_samples(network, *checked, weights_val, samples.dtype)
        elif self.early_stopping:
            is_binary = target_type is TargetType.MULTILABEL and labels.ndim == 1
            samples, validation_samples = self._split_validation(
                samples, labels if is_binary else None
            )
        if (
            self.solver != "lbfgs"
            and self.batch_size != "auto"
            and int(self.batch_size) > samples.row_count
        ):
            warnings.warn(
                "Got `batch_size` less than 1 or larger than sample size. "
                "It is going to be clipped",
                stacklevel=2,
            )
        validator = None
        if validation_samples is not None:
            validator = _create_validator(
                network, target_type, validation_samples, self._get_thread_count()
            )
        if samples.weights is not None and incremental and not samples.weights.any():
            return self
        try:
            self._run_solver(
                Objective.from_samples(
                    network, samples, self.alpha, "tiled", self._get_thread_count()
                ),
                validator,
                incremental,
            )
        except ValueError:
            if is_first_fit:  # The initial weights must not make the estimator appear fitted.
                del self.coefs_, self.intercepts_
            raise
        return self

    def _create_samples(
        self,
        network: Network,
        X: Inputs,
        encoded: np.ndarray,
        y: np.ndarray,
        weights: Inputs | None,
        dtype: np.dtype | None,
    ) -> SampleView:
        checked = None
        if weights is not None:
            checked = _check_sample_weight(weights, X, allow_all_zero_weights=True)
        samples = attach_targets(create_sample_view(X, dtype), encoded, network)
        return attach_weights(samples, self._apply_class_weights(y, checked))

    def _initialize_fit(self, network: Network, samples: SampleView, is_first_fit: bool) -> None:
        """Draw initial weights as scikit-learn does, so that a seed gives the same weights."""
        random = _get_seeded_generator(self.random_state)
        if is_first_fit:
            self._create_optimizer().check_memory(network, samples.row_count)
            self._expose_weights(network, np.empty(network.weight_count, samples.dtype))
            for coef, intercept in zip(self.coefs_, self.intercepts_, strict=True):
                bound = np.sqrt((2 if self.activation == "logistic" else 6) / sum(coef.shape))
                coef[:] = random.uniform(-bound, bound, coef.shape)
                intercept[:] = random.uniform(-bound, bound, intercept.shape)
        self.n_layers_ = len(network.sizes)
        self._memory = warm_start.create_initial_state(int(random.randint(2**31)))
        Recorder.reset_attributes(self)

    def _create_optimizer(self) -> Optimizer:
        is_adam = self.solver == "adam"
        settings = {
            "gtol": self.tol,
            "batch_size": 200 if self.batch_size == "auto" else int(self.batch_size),
            "learning_rate": self.learning_rate_init,
            "schedule": "constant" if is_adam else self.learning_rate,
            "invscaling_power": self.power_t,
            "momentum": self.beta_1 if is_adam else self.momentum,
            "beta2": self.beta_2,
            "epsilon": self.epsilon,
            "nesterov": self.nesterovs_momentum,
            "shuffle": self.shuffle,
            "dropout": self.dropout,
            "lambda_per_batch": True,
            "loss_scale": self._loss_scale,
            "divergence_ratio": 0,
        }
        # As in scikit-learn, a parameter of another solver is ignored.
        names = list_settings(self.solver)
        if self.dropout and "dropout" not in names:
            raise ValueError(f"dropout needs solver='adam' or 'sgd', not {self.solver!r}")
        return create_optimizer(
            self.solver, **{name: settings[name] for name in names & settings.keys()}
        )

    @property
    def _loss_scale(self) -> float:
        """scikit-learn averages the squared error over the outputs."""
        return 1 / self.n_outputs_ if self.out_activation_ == "identity" else 1.0

    def _create_stopping_criteria(self, incremental: bool) -> StoppingCriteria:
        criteria = StoppingCriteria(
            1 if incremental else self.max_iter,
            tol=self.tol,
            max_stalled_steps=self.n_iter_no_change,
        )
        if self.solver != "lbfgs":
            return criteria
        return criteria._replace(
            max_evaluations=self.max_fun, window=1, ftol=SCIPY_FTOL, min_cost_scale=1.0
        )

    def _split_validation(
        self, samples: SampleView, stratify: np.ndarray | None
    ) -> tuple[SampleView, SampleView]:
        if stratify is not None and self.classes_.tolist() == [0, 1]:
            # Pass a boolean column as scikit-learn does, so that its error names the class 'True'.
            stratify = stratify.astype(bool)[:, None]
        train_indices, validation_indices = train_test_split(
            np.arange(samples.row_count),
            test_size=self.validation_fraction,
            random_state=self._memory["seed"],
            stratify=stratify,
        )
        if len(validation_indices) < 2:
            raise ValueError(
                "The validation set is too small. Increase 'validation_fraction' or the size of "
                "your dataset."
            )
        return samples.select_rows(train_indices), samples.select_rows(validation_indices)

    def _run_solver(
        self, objective: Objective, validator: Validator | None, incremental: bool
    ) -> None:
        optimizer = self._create_optimizer()
        criteria = self._create_stopping_criteria(incremental)
        theta = self._get_flat_weights().theta
        update_rule = None
        if self.solver != "lbfgs":
            update_rule = warm_start.get_update_rule(self.solver, self.nesterovs_momentum)
        solver = optimizer.create_solver(objective, theta, self._memory["seed"], criteria)
        run = TrainingRun(
            solver,
            criteria,
            optimizer.step_name,
            validator,
            "score" if self.early_stopping else None,
        )
        warm_start.restore_state(self._memory, run, update_rule, theta)
        recorder = Recorder(self, run, objective)
        try:
            run.run_until_stopped(
                recorder.record_iteration
                if self.verbose or self.callback
                else recorder.quiet_callback
            )
        except KeyboardInterrupt:
            run.stop_reason = StopReason.INTERRUPTED
        except DivergedError as error:
            detail = re.sub(r"\blearning_rate\b", "learning_rate_init", str(error))
            raise DivergedError(
                "Solver produced non-finite parameter weights. The input data may contain large "
                f"values and need to be preprocessed. In detail: {detail}."
            ) from None
        self._update_weights(objective.network, run.best_theta)
        recorder.finish(warn=not incremental)
        has_converged = not incremental and run.stop_reason in (
            StopReason.CONVERGED,
            StopReason.VALIDATION,
        )
        self._memory = warm_start.capture_state(
            run, None if has_converged else update_rule, self._memory["seed"]
        )

    def __setstate__(self, state: dict) -> None:
        super().__setstate__(migrate_pickled_mlp(state))
