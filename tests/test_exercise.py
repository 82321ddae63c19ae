"""Exercise 4 of the course, compared with reference values computed in Octave."""

import numpy as np
import pytest
from scipy.io import loadmat

import bpfast
from bpfast import kernels
from bpfast.inspection.gradient_check import create_check_problem
from bpfast.network import Activation, Output, unroll_layers


@pytest.fixture(scope="module")
def course_variables(shared):
    """The course's data and weights, and Octave's results for them, by variable name."""
    variables = {}
    for name in "ex4data1", "ex4weights", "octave_expected":
        variables.update(loadmat(shared / "ex4" / f"{name}.mat"))
    return variables


def assert_cost_and_gradient_match(actual, expected_cost, expected_gradient):
    cost, gradient = actual
    assert cost == pytest.approx(expected_cost.item(), rel=1e-12)
    error_norm = np.linalg.norm(gradient - expected_gradient.ravel())
    assert error_norm <= 1e-12 * np.linalg.norm(expected_gradient)


def test_bundled_digits_equal_the_course_data(course_variables):
    X, y = bpfast.load_digits(zero=10)
    assert abs(X - course_variables["X"]).max() < 1e-12
    assert np.array_equal(y, course_variables["y"].ravel())


@pytest.mark.parametrize("kernel", kernels.KERNEL_NAMES)
def test_costs_gradients_and_predictions_match_octave(course_variables, kernel):
    network = bpfast.Network((400, 25, 10))
    theta = unroll_layers([course_variables["Theta1"], course_variables["Theta2"]])
    for lam in 0, 1, 3:
        objective = bpfast.Objective(
            network, course_variables["X"], course_variables["y"], lam, kernel
        )
        assert_cost_and_gradient_match(
            objective(theta), course_variables[f"J{lam}"], course_variables[f"grad{lam}"]
        )
    assert np.array_equal(
        objective.outputs(theta).argmax(axis=1) + 1, course_variables["pred"].ravel()
    )


@pytest.mark.parametrize("kernel", kernels.KERNEL_NAMES)
@pytest.mark.parametrize("lam", [0, 3])
def test_gradient_check_problem_matches_octave(course_variables, kernel, lam):
    network, theta, X, y = create_check_problem()
    objective = bpfast.Objective(network, X, y, lam, kernel)
    assert_cost_and_gradient_match(
        objective(theta), course_variables[f"check_J{lam}"], course_variables[f"check_grad{lam}"]
    )
    assert bpfast.check_gradient(objective, theta).relative_difference < 1e-9


@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize("output", Output)
def test_gradient_check_accepts_a_correct_gradient_and_rejects_incorrect_ones(activation, output):
    rng = np.random.default_rng(0)
    network = bpfast.Network((4, 5, 3, 2), activation, output)
    X = rng.normal(size=(200, 4))
    objective = bpfast.Objective(network, X, X[:, 0] > 0, 1)
    theta = network.random_weights()
    assert bpfast.check_gradient(objective, theta).passed

    def evaluate_with_regularised_bias(theta):
        cost, gradient = objective(theta)
        gradient[:5] += theta[:5] / len(X)
        return cost, gradient

    def evaluate_with_nan_gradient(theta):
        return objective(theta)[0], theta * np.nan

    assert not bpfast.check_gradient(evaluate_with_regularised_bias, theta).passed
    assert not bpfast.check_gradient(evaluate_with_nan_gradient, theta).passed


def test_median_cost_and_accuracy_after_50_iterations_meet_their_bounds(digits):
    def compute_median_cost_and_accuracy(optimizer):
        models = (
            bpfast.train(*digits, lam=1, iters=50, seed=seed, optimizer=optimizer)
            for seed in range(15)
        )
        results = [model.evaluate(*digits) for model in models]
        return np.median([(result.cost, result.accuracy) for result in results], axis=0)

    cost, accuracy = compute_median_cost_and_accuracy("cg")
    assert cost <= 0.502
    assert 0.94 < accuracy < 0.965
    assert compute_median_cost_and_accuracy("lbfgs")[0] <= 0.36


def test_weight_layout_and_initial_range_match_the_exercise():
    network = bpfast.Network((400, 25, 10))
    theta = network.random_weights(seed=0)
    Theta1, Theta2 = network.layers(theta)
    assert (Theta1.shape, Theta2.shape) == ((25, 401), (10, 26))
    assert (Theta1[1, 0], Theta1[0, 1], Theta2[0, 0]) == (theta[1], theta[25], theta[10025])
    assert np.shares_memory(Theta2, theta)
    assert 0.119 < abs(theta).max() <= 0.12


def test_sigmoid_and_its_gradient_match_reference_values():
    np.testing.assert_allclose(bpfast.sigmoid([-1000, 0, 1]), [0, 0.5, 0.7310585786300049])
    np.testing.assert_allclose(
        bpfast.sigmoid_gradient([-1, 0, 40]), [0.19661193324148185, 0.25, np.exp(-40)]
    )


def test_labels_0_and_10_are_equivalent_for_the_digits(
    shared, digits, digits_model, course_variables
):
    course_model = bpfast.load(shared / "ex4/ex4weights.mat")
    digits_with_label_10 = course_variables["X"], course_variables["y"]
    assert (
        course_model.evaluate(*digits).accuracy
        == course_model.evaluate(*digits_with_label_10).accuracy
        == 0.9752
    )
    assert course_model.predict(digits[0][:1]) == [0]
    assert (
        digits_model.evaluate(*digits_with_label_10).accuracy
        == digits_model.evaluate(*digits).accuracy
    )
    model = bpfast.train(*digits_with_label_10, lam=1, iters=20)
    assert model.predict(digits[0][:1]) == [10]
    assert model.evaluate(*digits).accuracy == model.evaluate(*digits_with_label_10).accuracy


def test_labels_0_and_10_are_distinct_for_other_data():
    X = np.tile(np.eye(10), (3, 1))
    y = np.tile(np.arange(10), 3)
    result = bpfast.train(X, y, lam=0.01).evaluate(X, np.where(y == 0, 10, y))
    assert (result.accuracy, result.unseen) == (pytest.approx(0.9), (10,))
