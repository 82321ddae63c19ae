"""Recording of a training run as scikit-learn's fitted attributes, messages and warnings."""

from __future__ import annotations

import warnings

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning

from bpfast.objective import Objective
from bpfast.optimizers.stopping import StopReason
from bpfast.training.training_run import TrainingRun


class Recorder:
    def __init__(self, estimator: BaseEstimator, run: TrainingRun, objective: Objective) -> None:
        self.estimator, self.run, self.objective = estimator, run, objective
        self.is_stochastic, self.loss_scale = estimator.solver != "lbfgs", estimator._loss_scale
        self.recorded_count = 0
        self.rate = getattr(run.solver, "learning_rate", None)
        self.losses: list[float] = []
        # L-BFGS minimises the sum over the outputs, where scikit-learn reports their mean.
        self.rescales_loss = self.loss_scale != 1 and not self.is_stochastic
        # The callback to use without `verbose` or a user callback.
        self.quiet_callback = self._record_loss if self.rescales_loss else None

    @staticmethod
    def reset_attributes(estimator: BaseEstimator) -> None:
        estimator.n_iter_, estimator.t_, estimator.loss_curve_ = 0, 0, []
        estimator.validation_scores_ = estimator.validation_loss_curve_ = None
        estimator.best_loss_ = estimator.best_validation_score_ = None

    def _compute_loss(self) -> float:
        run = self.run
        if not self.rescales_loss:
            return run.cost
        objective = self.objective
        penalty = (
            objective.lam
            / 2
            * objective.network.sum_squared_weights(run.theta)
            / objective.total_weight
        )
        return (run.cost - penalty) * self.loss_scale + penalty

    def _record_loss(self, _: TrainingRun) -> None:
        self.losses.append(self._compute_loss())

    def _update_attributes(self) -> None:
        estimator, run, unrecorded = self.estimator, self.run, slice(self.recorded_count, None)
        losses = (self.losses if self.rescales_loss else run.costs)[unrecorded]
        estimator.loss_curve_ += losses
        estimator.t_ += len(losses) * self.objective.samples.row_count
        estimator.n_iter_, estimator.loss_ = run.iteration, self._compute_loss()
        if run.validate is not None:
            if estimator.validation_scores_ is None:
                estimator.validation_scores_, estimator.validation_loss_curve_ = [], []
            for loss, score in run.validation_scores[unrecorded]:
                estimator.validation_scores_.append(score)
                estimator.validation_loss_curve_.append(loss * self.loss_scale)
            estimator.best_validation_score_ = max(estimator.validation_scores_, default=-np.inf)
        if not estimator.early_stopping:
            previous_best = np.inf if estimator.best_loss_ is None else estimator.best_loss_
            estimator.best_loss_ = min([previous_best, *losses])
        self.recorded_count = run.iteration

    def record_iteration(self, run: TrainingRun) -> object:
        estimator = self.estimator
        self._record_loss(run)
        self._update_attributes()
        if estimator.verbose:
            print(f"Iteration {run.iteration}, loss = {estimator.loss_:.8f}")
            if run.validation_scores:
                print(f"Validation score: {run.validation_scores[-1].score:f}")
            rate = getattr(run.solver, "learning_rate", None)
            if estimator.learning_rate == "adaptive" and rate != self.rate:
                print(f"{self._describe_plateau()} Setting learning rate to {rate:f}")
                self.rate = rate
        if estimator.callback is None:
            return False
        estimator._expose_weights(self.objective.network, run.theta)
        return estimator.callback(estimator)

    def _describe_plateau(self) -> str:
        estimator = self.estimator
        metric = "Validation score" if estimator.early_stopping else "Training loss"
        return (
            f"{metric} did not improve more than tol={estimator.tol:f} for "
            f"{estimator.n_iter_no_change} consecutive epochs."
        )

    def finish(self, warn: bool) -> None:
        run, stop = self.run, self.run.stop_reason
        assert stop is not None
        self._update_attributes()
        if stop is StopReason.INTERRUPTED:
            warnings.warn("Training interrupted by user.", stacklevel=2)
        elif stop is StopReason.VALIDATION or (stop is StopReason.CONVERGED and self.is_stochastic):
            if self.estimator.verbose:
                print(f"{self._describe_plateau()} Stopping.")
        elif warn and stop is StopReason.ITERATIONS and self.is_stochastic:
            message = (
                f"Stochastic Optimizer: Maximum iterations ({run.iteration}) reached and the "
                "optimization hasn't converged yet."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        elif warn and stop in (StopReason.ITERATIONS, StopReason.EVALUATIONS):
            message = (
                f"lbfgs failed to converge after {run.iteration} iteration(s): {stop.description}. "
                "Raise max_iter or max_fun, or scale the data."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
