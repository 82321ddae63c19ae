"""Levenberg-Marquardt, compared with the NumPy reference and with SciPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, sparse

import bpfast

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(-1, 1, (400, 4))
y = np.sin(3 * X[:, 0]) * X[:, 1]
LM_OPTIONS = {"optimizer": "lm", "activation": "tanh", "hidden": 8}


@given(
    st.lists(st.integers(1, 17), min_size=2, max_size=4),
    st.integers(1, 700),
    st.sampled_from(["sigmoid", "tanh", "relu"]),
    st.sampled_from(["identity", "exp", "sigmoid"]),
    st.sampled_from([("float64", 1e-12), ("float32", 1e-4)]),
)
def test_tiled_gauss_newton_matrix_matches_reference(
    sizes, row_count, activation, output, precision
):
    random, network = np.random.default_rng(row_count), bpfast.Network(sizes, activation, output)
    data = random.random((row_count, sizes[0])), random.random((row_count, sizes[-1]))
    options = {"dtype": precision[0], "sample_weight": random.random(row_count)}
    theta = network.random_weights(row_count).astype(precision[0])
    tiled, expected = (
        bpfast.Objective(network, *data, kernel=kernel, **options).create_gauss_newton_function()(
            theta
        )
        for kernel in ("tiled", "vectorised")
    )
    np.testing.assert_allclose(tiled, expected, atol=precision[1] * abs(expected).max())


def test_gauss_newton_matrix_equals_hessian_at_zero_residual():
    network = bpfast.Network((4, 3, 2), "tanh", "exp")
    theta = network.random_weights()
    objective = bpfast.Objective(network, X, bpfast.Model.from_weights(network, theta).outputs(X))
    hessian = optimize.approx_fprime(theta, lambda theta: objective(theta)[1] * len(X))
    np.testing.assert_allclose(objective.create_gauss_newton_function()(theta), hessian, atol=1e-3)


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
def test_converges_to_minimum_of_regularised_cost(to_matrix):
    Y, weights = np.column_stack([y, X[:, 2] ** 2]), RANDOM.random(len(X))
    model = bpfast.train(
        to_matrix(X), Y, lam=0.1, iters=300, scale="none", sample_weight=weights, **LM_OPTIONS
    )
    objective = bpfast.Objective(model.network, X, Y, 0.1, sample_weight=weights)
    assert model.history[-1] == pytest.approx(objective(model.theta)[0])
    minimum_cost = optimize.minimize(objective, model.theta, jac=True, method="BFGS").fun
    assert model.history[-1] == pytest.approx(minimum_cost, rel=1e-5)


def test_relevance_determination_shrinks_irrelevant_inputs():
    noisy_y = y + 0.05 * RANDOM.standard_normal(len(y))
    model = bpfast.train(X, noisy_y, lam="auto", **LM_OPTIONS)
    weight_norms = np.linalg.norm(model.network.layers(model.theta)[0][:, 1:], axis=0)
    assert weight_norms[2:].max() < 0.1 * weight_norms[:2].min()
    assert np.std(model.predict(X) - y) < 0.02
    assert model.evaluate(X, noisy_y).cost == pytest.approx(model.history[-1])


def test_weights_are_bitwise_identical_across_thread_counts():
    first, second = (
        bpfast.train(X, y, iters=12, threads=n, **LM_OPTIONS | {"hidden": 60}).theta for n in (1, 2)
    )
    assert first.tobytes() == second.tobytes()


def test_unsupported_problem_errors_suggest_lbfgs():
    for labels, options in (y > 0, {}), (y, {"hidden": 1000}):
        with pytest.raises(bpfast.InputError, match="lbfgs"):
            bpfast.train(X, labels, **LM_OPTIONS | options)
