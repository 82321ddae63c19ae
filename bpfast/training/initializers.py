"""Initial weights. The tanh initializers spread the units over the range of standardised inputs."""

from __future__ import annotations

import numpy as np

from bpfast.arrays.samples import SampleView
from bpfast.network import Network

UNIFORM_HALF_RANGE = 1.7  # Of a uniform distribution, in standard deviations.
# For each example and unit. With less, the last layer's weights grow beyond 10,000.
RIDGE = 1e-17
RANDOM_FEATURE_SLOPES = 0.17 / 1.7 ** np.arange(5)
RANDOM_FEATURE_OVERHANG = 1.3  # Fixed units must extend beyond the ends of the data.


def initialize_nguyen_widrow(network: Network, seed: int, steepness: float = 0.55) -> np.ndarray:
    theta, random = network.random_weights(seed), np.random.default_rng([seed, 3])
    first, *_, last = network.layers(theta)
    input_count, unit_count = network.sizes[:2]
    slope = steepness * unit_count ** (1 / input_count)
    first[:, 1:] *= slope / UNIFORM_HALF_RANGE / np.linalg.norm(first[:, 1:], axis=1, keepdims=True)
    centers = 2 * (np.arange(unit_count) + random.random(unit_count)) / unit_count - 1
    first[:, 0] = slope * centers * np.sign(first[:, 1])
    last *= 0.03  # Start near the mean of the targets.
    return theta


def fit_random_features(
    network: Network, seed: int, train: SampleView, test: SampleView
) -> np.ndarray:
    """Fit the last layer to `train` by ridge regression. `test` selects the first layer's slope."""
    from scipy.linalg import lapack  # Loading LAPACK is slow, and few fits need it.

    from bpfast.system.blas import limit_blas_threads

    X, Y, weights = next(train.iterate_blocks(network.sizes[-1]))
    test_X, test_Y, test_weights = next(test.iterate_blocks(network.sizes[-1]))
    unit_theta = initialize_nguyen_widrow(network, seed, steepness=1.0)
    network.layers(unit_theta)[0][:, 0] *= RANDOM_FEATURE_OVERHANG
    row_scales, column_count = np.sqrt(weights / weights.mean())[:, None], network.sizes[1] + 1
    ridge_rows = np.sqrt(RIDGE * len(X) * column_count) * np.eye(column_count)
    right_side = np.vstack([row_scales * Y, np.zeros((column_count, Y.shape[1]))])
    results = []
    with limit_blas_threads():
        for slope in RANDOM_FEATURE_SLOPES:
            first, last = network.layers(theta := slope * unit_theta)
            design = np.vstack([row_scales * _compute_features(first, X), ridge_rows])
            _, solution, _ = lapack.dgels(design, right_side, lwork=64 * right_side.size)
            last[:] = solution[:column_count].T
            errors = np.square(_compute_features(first, test_X) @ last.T - test_Y).sum(axis=1)
            results.append((errors @ test_weights, theta))
    return min(results, key=lambda result: result[0])[1]


def _compute_features(first: np.ndarray, X: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(X)), np.tanh(first[:, 0] + X @ first[:, 1:].T)])
