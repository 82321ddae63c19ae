"""The exercise's gradient check: backpropagation against central differences."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bpfast.network import Network, unroll_layers
from bpfast.objective import CostFunction, Objective

STEP = 1e-4
TOLERANCE = 1e-9
MAX_TOLERANCE = 1e-3
MAX_CHECKED_WEIGHTS = 64  # A larger network is checked on a sample of about this size.


class GradientCheck(NamedTuple):
    """The numerical and analytic derivatives at the weights `indices`. True if they agree."""

    cost: float
    indices: np.ndarray
    numerical: np.ndarray
    analytic: np.ndarray
    relative_difference: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.relative_difference < self.tolerance

    def __float__(self) -> float:
        return self.relative_difference

    def __bool__(self) -> bool:
        return self.passed


def check_gradient(objective: CostFunction, theta: ArrayLike, seed: int = 0) -> GradientCheck:
    """Compare an analytic gradient with central differences.

    Parameters
    ----------
    objective : callable
        An `Objective`, or any function that maps `theta` to `(cost, gradient)`.
    theta : array-like of shape (n_weights,)
        The point at which to check. It is converted to float64.
    seed : int, default=0
        The seed that samples the weights to check, if there are more than 64.

    Returns
    -------
    GradientCheck
        True if `norm(numerical - analytic) / norm(numerical + analytic)` is below its `tolerance`.

    Notes
    -----
    The tolerance is 1e-9. Where finite differences are less accurate, as near a minimum or a
    ReLU's kink, they are recomputed with other step sizes, and the tolerance grows with their
    measured error, up to 1e-3.

    Examples
    --------
    >>> import bpfast
    >>> network = bpfast.Network((2, 3, 2))
    >>> objective = bpfast.Objective(network, [[0.0, 1.0], [1.0, 0.5]], [0, 1], lam=1)
    >>> bool(bpfast.check_gradient(objective, network.random_weights()).passed)
    True
    """
    theta = np.array(theta, np.float64)
    layer_offsets: tuple[int, ...] = (0, len(theta))
    if isinstance(objective, Objective):
        samples = objective.samples.cast_to(np.dtype(np.float64))
        network, lam = objective.network, objective.lam
        objective = Objective.from_samples(
            network, samples, lam, objective.kernel, objective.threads
        )
        layer_offsets = network.offsets
    cost, gradient = objective(theta)
    indices = _sample_weight_indices(layer_offsets, seed)
    analytic = np.asarray(gradient, np.float64)[indices]

    def estimate_gradient(step: float) -> np.ndarray:
        return _compute_central_differences(
            lambda perturbed: objective(perturbed)[0], theta, indices, step
        )

    numerical, tolerance = estimate_gradient(STEP), TOLERANCE
    if not compute_relative_difference(numerical, analytic) < TOLERANCE:
        numerical, error = _refine_estimate(estimate_gradient)
        tolerance = min(max(TOLERANCE, 4 * error), MAX_TOLERANCE)
    difference = compute_relative_difference(numerical, analytic)
    return GradientCheck(float(cost), indices, numerical, analytic, difference, tolerance)


def _refine_estimate(estimate_gradient: Callable[[float], np.ndarray]) -> tuple[np.ndarray, float]:
    """Return the estimate that agrees best with another step size, and their difference."""
    large_step_estimates = [estimate_gradient(40 * STEP / 2**n) for n in range(3)]
    # Richardson extrapolation.
    estimates = [(4 * fine - coarse) / 3 for coarse, fine in pairwise(large_step_estimates)]
    if compute_relative_difference(*estimates) > 100 * TOLERANCE:
        # A non-differentiable point lies within those steps, so try smaller ones.
        estimates += [estimate_gradient(STEP / 10**n) for n in range(1, 5)]
    errors = [compute_relative_difference(*pair) for pair in pairwise(estimates)]
    best = int(np.argmin(errors))
    return estimates[max(best, 1)], errors[best]


def compute_relative_difference(first: np.ndarray, second: np.ndarray) -> float:
    squared_difference, squared_sum = (
        np.square(first - second).sum(),
        np.square(first + second).sum(),
    )
    with np.errstate(divide="ignore"):
        return 0.0 if squared_difference == 0 else float(np.sqrt(squared_difference / squared_sum))


def create_check_problem() -> tuple[Network, np.ndarray, np.ndarray, np.ndarray]:
    """Return the exercise's 3-5-3 network, its weights, and its five examples and labels."""

    def create_sine_matrix(rows: int, columns: int) -> np.ndarray:
        return (np.sin(np.arange(1, rows * columns + 1)) / 10).reshape(columns, rows).T

    theta = unroll_layers([create_sine_matrix(5, 4), create_sine_matrix(3, 6)])
    return Network((3, 5, 3)), theta, create_sine_matrix(5, 3), np.array([2, 3, 1, 2, 3])


def _sample_weight_indices(layer_offsets: tuple[int, ...], seed: int) -> np.ndarray:
    """Return all indices of a small network, or each layer's first bias and a random sample."""
    if layer_offsets[-1] <= MAX_CHECKED_WEIGHTS:
        return np.arange(layer_offsets[-1])
    generator, count_per_layer = (
        np.random.default_rng(seed),
        max(2, MAX_CHECKED_WEIGHTS // (len(layer_offsets) - 1)),
    )
    sampled = [
        generator.integers(layer_offsets[n], layer_offsets[n + 1], count_per_layer)
        for n in range(len(layer_offsets) - 1)
    ]
    return np.unique(np.concatenate([layer_offsets[:-1], *sampled]))


def _compute_central_differences(
    cost: Callable[[np.ndarray], float], theta: np.ndarray, indices: np.ndarray, step: float
) -> np.ndarray:
    derivatives, perturbed = np.empty(len(indices)), theta.copy()
    for n, index in enumerate(indices):
        perturbed[index] = theta[index] + step
        upper_cost = cost(perturbed)
        perturbed[index] = theta[index] - step
        derivatives[n] = (upper_cost - cost(perturbed)) / (2 * step)
        perturbed[index] = theta[index]
    return derivatives
