"""Levenberg-Marquardt with Nielsen's damping, and MacKay's evidence update of each input's λ."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.linalg import lapack

from bpfast.errors import DivergedError, InputError, format_option
from bpfast.network import Network, Output
from bpfast.objective import NetworkCost
from bpfast.optimizers import SolverState
from bpfast.optimizers.stopping import MAX_ITERATIONS, StoppingCriteria, StopReason
from bpfast.system.blas import limit_blas_threads

MAX_WEIGHT_COUNT = 4000  # at this size, one Cholesky factorisation takes about a second
MIN_DAMPING, MAX_DAMPING = 1e-15, 1e10  # per unit of sample weight
LAMBDA_UPDATE_INTERVAL = 5  # iterations
MAX_LAMBDA_RATIO = 4.0  # the largest factor by which one update changes a λ
MIN_LAMBDA, MAX_LAMBDA = 1e-12, 1e4
CONVERGENCE_WINDOW = 3  # λ updates over which the loss must change by less than `ftol`


@dataclass(frozen=True)
class LevenbergMarquardt:
    initial_damping: float = 1e-3
    estimates_lambda: bool = False

    name: ClassVar[str] = "lm"
    step_name: ClassVar[str] = "iteration"
    uses_minibatches: ClassVar[bool] = False
    supports_custom_loss: ClassVar[bool] = False
    supports_classification: ClassVar[bool] = False
    max_weight_count: ClassVar[float] = MAX_WEIGHT_COUNT

    def create_stopping_criteria(self, iters: int | None) -> StoppingCriteria:
        if iters is not None:  # a λ update may raise the cost, so the window test does not apply
            return StoppingCriteria(iters, window=0 if self.estimates_lambda else 20)
        if self.estimates_lambda:
            return StoppingCriteria(MAX_ITERATIONS // 2, ftol=0.01)
        return StoppingCriteria(
            MAX_ITERATIONS, window=10, ftol=1e-3, min_cost_scale=1e-10, max_stalled_steps=20
        )

    def check_memory(self, network: Network, row_count: int) -> None:
        if network.weight_count > MAX_WEIGHT_COUNT:
            raise InputError(
                f"{format_option('optimizer', self.name)} supports at most {MAX_WEIGHT_COUNT:,} "
                f"weights, but a {network} network has {network.weight_count:,}. "
                f"Use {format_option('optimizer', 'lbfgs')}, or fewer hidden units"
            )

    def create_solver(
        self, objective: NetworkCost, theta: np.ndarray, seed: int, criteria: StoppingCriteria
    ) -> LevenbergMarquardtSolver:
        return LevenbergMarquardtSolver(
            objective,
            theta,
            estimates_lambda=self.estimates_lambda,
            ftol=criteria.ftol,
            damping=self.initial_damping,
        )


class LevenbergMarquardtSolver:
    """Works with losses summed over the examples, not averaged, and adds the λ term itself."""

    def __init__(
        self,
        objective: NetworkCost,
        theta: np.ndarray,
        estimates_lambda: bool,
        ftol: float,
        damping: float,
    ) -> None:
        self.data_term = objective.replace_lambda(0.0)
        self.estimates_lambda, self.ftol = estimates_lambda, ftol
        self.compute_gauss_newton = objective.create_gauss_newton_function()
        self.lambda_groups = _assign_lambda_groups(objective.network)
        self.lambdas = np.full(self.lambda_groups.max() + 1, objective.lam)
        self.lambdas[0] = 0
        self.point, self.initial_lambda = theta.copy(), objective.lam
        self.loss, self.gradient = math.nan, np.zeros(len(theta))
        self.damping, self.iterations, self.evaluation_count = damping, 0, 0
        self.losses_at_updates: list[float] = []  # the loss at each λ update

    @property
    def theta(self) -> np.ndarray:
        return self.point.copy()

    @property
    def cost(self) -> float:
        return (self.loss + self._compute_penalty(self.point)) / self.data_term.total_weight

    @property
    def lam(self) -> float:
        """The single λ that would give the current weights the same cost."""
        squared_weights = self.data_term.network.sum_squared_weights(self.point)
        if not (self.estimates_lambda and squared_weights):
            return self.initial_lambda
        return 2 * self._compute_penalty(self.point) / squared_weights

    def _compute_penalty(self, theta: np.ndarray) -> float:
        return float(np.einsum("i,i,i", self.lambdas[self.lambda_groups], theta, theta)) / 2

    def _evaluate_loss(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        self.evaluation_count += 1
        loss, gradient = self.data_term(theta)
        return loss * self.data_term.total_weight, gradient.astype(
            float
        ) * self.data_term.total_weight

    def run_iteration(self) -> StopReason | None:
        if not self.evaluation_count:
            self.loss, self.gradient = self._evaluate_loss(self.point)
            if not (math.isfinite(self.loss) and np.isfinite(self.gradient).all()):
                self.check_divergence(None)
        gauss_newton = self.compute_gauss_newton(self.point)
        with limit_blas_threads(), np.errstate(all="ignore"):
            if (
                self.estimates_lambda
                and self.iterations % LAMBDA_UPDATE_INTERVAL == LAMBDA_UPDATE_INTERVAL - 1
            ):
                recent_losses = self.losses_at_updates[-CONVERGENCE_WINDOW:]
                relative_change = max(
                    (abs(loss - self.loss) / (self.loss or 1) for loss in recent_losses), default=1
                )
                if len(recent_losses) == CONVERGENCE_WINDOW and relative_change < self.ftol:
                    return StopReason.CONVERGED
                self.losses_at_updates.append(self.loss)
                self._estimate_lambdas(gauss_newton)
            return self._take_damped_step(gauss_newton)

    def _take_damped_step(self, gauss_newton: np.ndarray) -> StopReason | None:
        decays, current_cost, growth = (
            self.lambdas[self.lambda_groups],
            self.cost * self.data_term.total_weight,
            2.0,
        )
        gradient = self.gradient + decays * self.point
        while self.damping < MAX_DAMPING:
            damping = self.damping * self.data_term.total_weight
            if (factor := _factorize_cholesky(gauss_newton, decays + damping)) is not None:
                step = lapack.dpotrs(factor, -gradient, lower=True)[0]
                trial = (self.point + step).astype(self.point.dtype)
                loss, trial_gradient = self._evaluate_loss(trial)
                predicted_decrease = step @ (damping * step - gradient) / 2
                gain_ratio = (
                    current_cost - loss - self._compute_penalty(trial)
                ) / predicted_decrease
                if gain_ratio > 0:
                    self.point, self.loss, self.gradient = trial, loss, trial_gradient
                    damping_factor = max(1 / 3, 1 - (2 * min(gain_ratio, 1) - 1) ** 3)
                    self.damping = max(self.damping * float(damping_factor), MIN_DAMPING)
                    self.iterations += 1
                    return None
            self.damping, growth = self.damping * growth, 2 * growth
        return StopReason.STALLED

    def _estimate_lambdas(self, gauss_newton: np.ndarray) -> None:
        """Set each λ to the noise variance over the variance of its well-determined weights."""
        decays, network = self.lambdas[self.lambda_groups], self.data_term.network
        jitter = 100 * np.finfo(self.point.dtype).eps * gauss_newton.diagonal().mean()
        if (factor := _factorize_cholesky(gauss_newton, decays + jitter)) is None:
            return
        inverse = np.tril(lapack.dtrtri(factor, lower=True, overwrite_c=True)[0])
        effective_parameters = (
            1 - (decays + jitter) * np.einsum("ij,ij->j", inverse, inverse)
        ).clip(0)
        degrees_of_freedom = (
            self.data_term.row_count * network.sizes[-1] - effective_parameters.sum()
        )
        noise_variance = 2 * self.loss / max(degrees_of_freedom, 1)
        if network.output_activation is not Output.IDENTITY:  # not a squared error, so cap it
            noise_variance = min(
                noise_variance, self.data_term.total_weight / self.data_term.row_count
            )
        squared_weights = np.bincount(self.lambda_groups, np.square(self.point, dtype=float))
        estimates = (
            noise_variance
            * np.bincount(self.lambda_groups, effective_parameters)
            / (squared_weights + 1e-300)
        )
        estimates = estimates.clip(self.lambdas / MAX_LAMBDA_RATIO, self.lambdas * MAX_LAMBDA_RATIO)
        mean_weight = self.data_term.total_weight / self.data_term.row_count
        self.lambdas[1:] = estimates[1:].clip(MIN_LAMBDA * mean_weight, MAX_LAMBDA * mean_weight)

    def reduce_learning_rate(self) -> bool:
        return False

    def check_divergence(self, theta: np.ndarray | None) -> None:
        if theta is None:
            raise DivergedError.from_non_finite_cost()

    def get_state(self) -> SolverState:
        arrays = {name: getattr(self, name).copy() for name in ("point", "gradient", "lambdas")}
        scalars = [self.loss, self.damping, self.iterations, self.evaluation_count]
        return arrays | {"numbers": scalars + self.losses_at_updates}

    def restore_state(self, state: SolverState) -> None:
        for name in "point", "gradient", "lambdas":
            getattr(self, name)[:] = state[name]
        self.loss, self.damping, self.iterations, self.evaluation_count, *losses = state["numbers"]
        self.losses_at_updates = losses


def _assign_lambda_groups(network: Network) -> np.ndarray:
    """Return each weight's λ group: 0 for biases, then one per input, then one per later layer."""
    lambda_groups = np.zeros(network.weight_count, np.intp)
    first_layer, *later_layers = network.layers(lambda_groups)
    first_layer[:] = np.arange(first_layer.shape[1])
    for group, Theta in enumerate(later_layers, first_layer.shape[1]):
        Theta[:, 1:] = group
    return lambda_groups


def _factorize_cholesky(matrix: np.ndarray, diagonal: np.ndarray) -> np.ndarray | None:
    """Return the Cholesky factor of `matrix + diag(diagonal)`, or None if not positive definite."""
    damped = matrix.copy()
    damped.ravel()[:: len(damped) + 1] += diagonal
    factor, info = lapack.dpotrf(damped.T, lower=True, overwrite_a=True, clean=False)
    return None if info else factor
