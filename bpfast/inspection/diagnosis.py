"""Comparison of a user's cost or gradient with the reference, to identify common mistakes."""

from __future__ import annotations

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np

from bpfast.inspection.gradient_check import compute_relative_difference
from bpfast.kernels.vectorised import accumulate_gradients, backpropagate, sigmoid_gradient
from bpfast.network import Activation, Output, unroll_layers, zero_bias_column
from bpfast.objective import Objective

TOLERANCE = 1e-5  # Above the rounding error of both `save -ascii` and float32.


class LayerDiagnosis(NamedTuple):
    relative_difference: float
    where: str  # The part of the layer that differs, or "" if it matches.
    causes: tuple[str, ...]


def diagnose_gradient(
    objective: Objective, theta: np.ndarray, user_gradient: np.ndarray
) -> list[LayerDiagnosis]:
    """Compare each layer of the flat `user_gradient` with that of `objective` at `theta`."""
    network, m, lam = objective.network, objective.total_weight, objective.lam
    layers = (
        network.layers(objective(theta)[1]),
        network.layers(theta),
        network.layers(user_gradient),
    )
    diagnoses, faulty_gradients = [], _simulate_delta_mistakes(objective, theta)
    for index, (expected, Theta, actual) in enumerate(zip(*layers, strict=True)):
        difference = compute_relative_difference(actual, expected)
        parts = {"the bias column": np.s_[:, :1], "the weights": np.s_[:, 1:]}
        norm = np.linalg.norm(expected + actual)
        differing_parts = [
            n
            for n, region in parts.items()
            if not np.linalg.norm((actual - expected)[region]) <= TOLERANCE * norm
        ]
        data_gradients = [("", expected - lam / m * zero_bias_column(Theta))]
        data_gradients += [
            (mistake, network.layers(data_gradient)[index])
            for mistake, data_gradient in faulty_gradients
        ]
        causes = (
            _find_gradient_mistakes(data_gradients, Theta, actual, m, lam)
            if differing_parts
            else ()
        )
        diagnoses.append(LayerDiagnosis(difference, " and ".join(differing_parts), causes))
    return diagnoses


def _simulate_delta_mistakes(
    objective: Objective, theta: np.ndarray
) -> list[tuple[str, np.ndarray]]:
    """Return the `Delta / m` that each mistake in step 2 or 3 gives in a sigmoid network."""
    network, Thetas = objective.network, objective.network.layers(theta)
    if (network.activation, network.output_activation) != (Activation.SIGMOID, Output.SIGMOID):
        return []
    wrong_column = "the wrong column of the next Theta is dropped: the bias is the first"
    # The description, whether the output delta is multiplied by g', the columns of Theta that are
    # used, and the argument of g'.
    mistakes: list[tuple[str, bool, slice, Callable]] = [
        ("sigmoidGradient is applied to a, in place of z", False, np.s_[1:], lambda a, z: a),
        (wrong_column, False, np.s_[:-1], lambda a, z: z),
        (wrong_column, False, np.s_[:-1], lambda a, z: np.insert(z, 0, 1, axis=1)[:, :-1]),
        ("the output δ is multiplied by a sigmoid gradient", True, np.s_[1:], lambda a, z: z),
    ]
    totals = np.zeros((len(mistakes), len(theta)))
    for block in objective.samples.iterate_blocks(network.sizes[-1]):
        a, z, _, correct_delta, _ = backpropagate(network, Thetas, *block)
        for total, (_, applies_derivative, columns, argument) in zip(totals, mistakes, strict=True):
            delta = [
                correct_delta[-1] * sigmoid_gradient(z[-1])
                if applies_derivative
                else correct_delta[-1]
            ]
            for n in range(len(Thetas) - 1, 0, -1):
                derivative = sigmoid_gradient(argument(a[n], z[n - 1]))
                delta.insert(0, delta[0] @ Thetas[n][:, columns] * derivative)
            total += unroll_layers(accumulate_gradients(delta, a))
    return [
        (mistake[0], total / objective.total_weight)
        for mistake, total in zip(mistakes, totals, strict=True)
    ]


def _find_gradient_mistakes(
    data_gradients: list[tuple[str, np.ndarray]],
    Theta: np.ndarray,
    actual: np.ndarray,
    m: float,
    lam: float,
) -> tuple[str, ...]:
    """Return the smallest set of mistakes that reproduces `actual`, or () if none does."""
    loss_scales = {
        "": 1,
        "1/m is left out of the accumulated Δ": m,
        "the sign of δ is reversed": -1,
    }
    decays = {
        "": lam / m,
        "the λ term is left out": 0,
        "the λ term is not divided by m": lam,
        "the λ term is halved: it is λ/m, as the cost's 1/2 cancels": lam / m / 2,
        "the λ term is doubled": 2 * lam / m,
        "λ is left out of the λ term, as if it were 1": 1 / m,
    }
    regularised = {"": zero_bias_column(Theta), "the bias column is regularised": Theta}
    orders = {
        "": actual,
        "it is unrolled by row, where the course goes by column": actual.ravel("F").reshape(
            actual.shape
        ),
    }
    matches = [
        tuple(filter(None, (mistake, loss_scale, decay, part, order)))
        for (mistake, data_gradient), loss_scale, decay, part, order in product(
            data_gradients, loss_scales, decays, regularised, orders
        )
        if compute_relative_difference(
            orders[order],
            loss_scales[loss_scale] * data_gradient + decays[decay] * regularised[part],
        )
        < TOLERANCE / (m if loss_scales[loss_scale] == m else 1) + 1e-7
    ]
    return min(matches, key=len, default=())


def diagnose_cost(
    objective: Objective, theta: np.ndarray, user_cost: float, tolerance: float
) -> tuple[str, ...]:
    """Return the smallest set of mistakes that reproduces `user_cost`, or () if none does."""
    network, m, lam = objective.network, objective.total_weight, objective.lam
    Y, weights = objective.samples.get_targets_and_weights(network.sizes[-1])
    h, loss = objective.outputs(theta), objective.replace_lambda(0)(theta)[0] * m
    with np.errstate(all="ignore"):
        positive_term = float(weights @ -np.where(Y > 0, Y * np.log(h), 0).sum(axis=1))
    squared_error, Thetas = float(weights @ np.square(h - Y).sum(axis=1)), network.layers(theta)
    losses = {
        "": loss,
        "the term (1 - y) log(1 - h) is left out": positive_term,
        "the term (1 - y) log(1 - h) has the wrong sign": 2 * positive_term - loss,
        "the sign of the sum is reversed": -loss,
        "the logarithm is to base 10, and not the natural one": loss / np.log(10),
        "it is the squared error, and not the cross-entropy": squared_error / 2,
    }
    loss_scales = {
        "": 1 / m,
        "1/m is left out of the sum": 1,
        "the sum is divided by 2m": 0.5 / m,
        "the mean is taken over the outputs too": 1 / Y.shape[1] / m,
    }
    decays = {
        "": lam / 2 / m,
        "the λ term is left out": 0,
        "the λ term lacks its 1/2": lam / m,
        "the λ term is not divided by m": lam / 2,
        "the λ term is λ/2*m, and not λ/(2*m)": lam / 2 * m,
        "λ is left out of the λ term, as if it were 1": 0.5 / m,
    }
    regularised = {
        "": network.sum_squared_weights(theta),
        "the bias column is regularised": np.square(theta).sum(),
        "the last column is left out of the λ term, in place of the first": sum(
            np.square(Theta[:, :-1]).sum() for Theta in Thetas
        ),
        "only Theta1 is regularised": np.square(Thetas[0][:, 1:]).sum(),
    }
    matches = [
        tuple(filter(None, (total, loss_scale, decay, part)))
        for total, loss_scale, decay, part in product(losses, loss_scales, decays, regularised)
        if abs(
            losses[total] * loss_scales[loss_scale] + decays[decay] * regularised[part] - user_cost
        )
        <= tolerance
    ]
    return min(matches, key=len, default=())
