"""`bpfast check` diagnoses common errors in a student's cost and gradient."""

import numpy as np
import pytest

from bpfast import sigmoid, sigmoid_gradient
from bpfast.inspection.gradient_check import create_check_problem
from bpfast.network import unroll_layers

# The forward pass in the exercise's notation, for m = 5. With λ = 3, λ / (2m) is 0.3.
network, theta, X, y = create_check_problem()
Theta1, Theta2 = network.layers(theta)
Y = np.eye(3)[y - 1]
a1 = np.insert(X, 0, 1, axis=1)
z2 = a1 @ Theta1.T
a2 = np.insert(sigmoid(z2), 0, 1, axis=1)
h = sigmoid(a2 @ Theta2.T)
LOSS = -(Y * np.log(h) + (1 - Y) * np.log(1 - h)).sum() / 5
SQUARED_WEIGHT_SUM = (Theta1[:, 1:] ** 2).sum() + (Theta2[:, 1:] ** 2).sum()


@pytest.mark.parametrize(
    ("cost", "expected_message"),
    [
        (LOSS + 0.3 * SQUARED_WEIGHT_SUM, "is correct"),
        (LOSS, "λ term is left out"),
        (LOSS + 0.3 * theta @ theta, "bias column is regularised"),
        (5 * LOSS + 0.3 * SQUARED_WEIGHT_SUM, "1/m is left out"),
        (LOSS + 7.5 * SQUARED_WEIGHT_SUM, "λ/2*m"),
    ],
    ids=[
        "correct",
        "unregularised",
        "regularised-bias",
        "sum-instead-of-mean",
        "operator-precedence",
    ],
)
def test_check_diagnoses_errors_in_a_cost(cost, expected_message, run):
    expected_status = 0 if expected_message == "is correct" else 1
    result = run("check", "--lambda", 3, "--cost", f"{cost:.6f}", status=expected_status)
    assert expected_message in result.output


@pytest.mark.parametrize(
    ("delta3", "weight_columns", "derivative_input", "expected_message"),
    [
        (h - Y, Theta2[:, 1:], a2[:, 1:], "applied to a"),
        (h - Y, Theta2[:, :-1], z2, "wrong column"),
        ((h - Y) * h * (1 - h), Theta2[:, 1:], z2, "output δ"),
    ],
    ids=["derivative-of-activation", "last-column-dropped", "squared-error-delta"],
)
def test_check_diagnoses_errors_in_backpropagation(
    delta3, weight_columns, derivative_input, expected_message, tmp_path, run
):
    delta2 = delta3 @ weight_columns * sigmoid_gradient(derivative_input)
    path = tmp_path / "gradient.txt"
    np.savetxt(path, unroll_layers([delta2.T @ a1, delta3.T @ a2]) / 5)
    result = run("check", "--lambda", 0, "--gradient", path, status=1)
    assert expected_message in result.output
