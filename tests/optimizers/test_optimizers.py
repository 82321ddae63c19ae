from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

import bpfast
from bpfast.kernels.threads import AdaptiveExecutor
from bpfast.optimizers import create_optimizer
from bpfast.optimizers.stopping import StoppingCriteria, StopReason

SCIPY_METHODS = {"lbfgs": "L-BFGS-B", "cg": "CG"}


def start_solver(name, function, point, gtol=0.0):
    """Start a solver on any `function`, presented as the cost of a network with no inputs."""

    def evaluate_objective(x):
        return function(x)

    objective = evaluate_objective
    objective.network, objective.input_means = (
        SimpleNamespace(sizes=(0, len(point)), activation=None),
        np.empty(0),
    )
    objective.dtype, objective.lam = point.dtype, 0.0
    return create_optimizer(name, gtol=gtol).create_solver(objective, point, 0, StoppingCriteria(1))


def evaluate_rosenbrock(x):
    return optimize.rosen(x), optimize.rosen_der(x)


def run_until_stop(solver):
    for _ in range(5000):
        if stop := solver.run_iteration():
            return stop


@pytest.mark.parametrize("method", SCIPY_METHODS)
def test_rosenbrock_evaluation_count_is_comparable_to_scipy(method):
    start = np.tile([-1.2, 1], 5)
    expected = optimize.minimize(
        evaluate_rosenbrock, start, jac=True, method=SCIPY_METHODS[method], options={"gtol": 1e-5}
    )
    solver = start_solver(method, evaluate_rosenbrock, start, gtol=1e-5)
    assert run_until_stop(solver) is StopReason.CONVERGED
    assert solver.cost <= expected.fun + 1e-8 and solver.evaluation_count < 2 * expected.nfev


@pytest.mark.parametrize("method", SCIPY_METHODS)
def test_convex_minimum_matches_scipy(method):
    random, network = np.random.default_rng(0), bpfast.Network((6, 3))
    objective = bpfast.Objective(
        network, random.normal(2, 1, (80, 6)), random.integers(3, size=80), 1
    )
    expected = optimize.minimize(
        objective, network.random_weights(), jac=True, method="BFGS", tol=1e-9
    )
    solver = create_optimizer(method).create_solver(
        objective, network.random_weights(), 0, StoppingCriteria(1)
    )
    assert run_until_stop(solver) is StopReason.STALLED
    np.testing.assert_allclose(solver.theta, expected.x, atol=1e-5)


@given(st.integers(0, 999), st.floats(-8, 3), st.sampled_from(list(SCIPY_METHODS)))
def test_each_step_satisfies_strong_wolfe_conditions(seed, exponent, method):
    def evaluate_scaled(x):
        return tuple(10**exponent * part for part in evaluate_rosenbrock(x))

    point, (decrease, curvature) = (
        np.random.default_rng(seed).normal(size=4),
        create_optimizer(method).wolfe_constants,
    )
    solver = start_solver(method, evaluate_scaled, point)
    for _ in range(5):
        solver.run_iteration()
        (cost, gradient), (new_cost, new_gradient) = (
            evaluate_scaled(point),
            evaluate_scaled(solver.theta),
        )
        displacement, point = solver.theta - point, solver.theta
        assert solver.cost == new_cost <= cost + decrease * gradient @ displacement
        assert abs(new_gradient @ displacement) <= curvature * abs(gradient @ displacement)


@pytest.mark.parametrize("method", SCIPY_METHODS)
def test_line_search_backtracks_from_nan_cost(method):
    def evaluate_with_nan_region(x):
        return (np.nan, x * np.nan) if x[0] > 0.11 else ((x[0] - 0.1) ** 2, 2 * (x - 0.1))

    solver = start_solver(method, evaluate_with_nan_region, np.array([-0.3]), gtol=1e-9)
    assert run_until_stop(solver) is StopReason.CONVERGED and solver.theta == pytest.approx(0.1)


def test_centring_makes_lbfgs_invariant_to_input_means():
    random, network = np.random.default_rng(0), bpfast.Network((3, 4, 4, 2))
    X, costs = random.normal(size=(30, 3)), []
    for mean in 0, 50:
        theta = network.random_weights()
        first_layer = network.layers(theta)[0]
        # compensate for the shifted inputs
        first_layer[:, 0] -= mean * first_layer[:, 1:].sum(axis=1)
        objective = bpfast.Objective(network, X + mean, X[:, 0] > 0, 2)
        solver = create_optimizer("lbfgs").create_solver(objective, theta, 0, StoppingCriteria(1))
        costs.append([solver.run_iteration() or solver.cost for _ in range(8)])
        assert solver.cost == pytest.approx(objective(solver.theta)[0], rel=1e-13)
    np.testing.assert_allclose(*costs, rtol=1e-9)


@pytest.mark.parametrize(
    ("parallel_ms", "min_serial_calls", "max_serial_calls"), [(0.6, 0, 1), (8, 800, 1000)]
)
def test_executor_falls_back_to_serial_only_after_sustained_slowdown(
    monkeypatch, parallel_ms, min_serial_calls, max_serial_calls
):
    clock, thread_counts = [0.0], []

    def run_task(threads):
        thread_counts.append(threads)
        stall_ms = 100 if len(thread_counts) == 20 else 0
        clock[0] += (1 if threads == 1 else parallel_ms + stall_ms) / 1000

    monkeypatch.setattr("bpfast.kernels.threads.time.perf_counter", lambda: clock[0])
    executor = AdaptiveExecutor(2)
    for _ in range(1000):
        executor.run_task(run_task)
    assert (
        min_serial_calls <= thread_counts.count(1) <= max_serial_calls
        and thread_counts.count(2) > 5
    )
