"""Activation functions, their derivatives and the losses, on one vector of examples at a time."""

from __future__ import annotations

import math

import numpy as np

from bpfast.kernels.compiling import jit_helper, jit_inline
from bpfast.kernels.tiled.memory import Pointer
from bpfast.kernels.tiled.simd import (
    VectorValue,
    broadcast_scalar,
    get_lane_count,
    load_vector,
    select_lanes,
    store_vector,
)
from bpfast.kernels.tiled.vector_math import clamp_below, exp, log, log1p, sigmoid, tanh
from bpfast.network import Activation, Output

MAX_FACTORS_PER_LOG = 64  # a product of this many factors, each at most 2, fits in float32


@jit_helper
def apply_activation(activation: int, a: np.ndarray, bias: Pointer) -> None:
    """`a = g(a + bias)`. Each function has its own loop, to keep its constants in registers."""
    for j in range(a.shape[0]):
        bias_j, columns = broadcast_scalar(a, bias[j]), range(0, a.shape[1], get_lane_count(a))
        if activation == Activation.SIGMOID:
            for e in columns:
                store_vector(a, j, e, sigmoid(load_vector(a, j, e) + bias_j))
        elif activation == Activation.TANH:
            for e in columns:
                store_vector(a, j, e, tanh(load_vector(a, j, e) + bias_j))
        else:
            minimum = broadcast_scalar(a, 0 if activation == Activation.RELU else -math.inf)
            for e in columns:
                store_vector(a, j, e, clamp_below(minimum, load_vector(a, j, e) + bias_j))


@jit_helper
def multiply_by_derivative(
    activation: int, delta: np.ndarray, a: np.ndarray, keep_probability: VectorValue
) -> None:
    """`delta *= g'(z)`, where `g(z) = a * keep_probability` undoes dropout's scaling."""
    if activation == Activation.IDENTITY:
        return
    for j in range(a.shape[0]):
        for e in range(0, a.shape[1], get_lane_count(a)):
            g = load_vector(a, j, e) * keep_probability
            if activation == Activation.SIGMOID:
                derivative = g * (1 - g)
            elif activation == Activation.TANH:
                derivative = 1 - g * g
            else:
                derivative = select_lanes(g > 0, 1, 0)
            store_vector(delta, j, e, load_vector(delta, j, e) * derivative)


@jit_inline
def compute_hypothesis(
    output: int, a: np.ndarray, bias: Pointer, y: np.ndarray, e: int
) -> VectorValue:
    """Replace the last matrix product in `a` with the outputs, and return the losses.

    It processes the vector of examples that starts at column `e`.
    """
    output_count = a.shape[0]
    loss = zero = broadcast_scalar(a, 0)
    if output == Output.SIGMOID:
        # A sum of log(1 + x) is the log of a product. Tracking product - 1 preserves precision.
        product_minus_one = zero
        for k in range(output_count):
            z = load_vector(a, k, e) + bias[k]
            exp_minus_abs_z = exp(-abs(z))
            store_vector(a, k, e, select_lanes(z > 0, 1, exp_minus_abs_z) / (1 + exp_minus_abs_z))
            loss = loss + (clamp_below(0, z) - z * load_vector(y, k, e))
            product_minus_one = product_minus_one * exp_minus_abs_z + (
                product_minus_one + exp_minus_abs_z
            )
            if (k + 1) % MAX_FACTORS_PER_LOG == 0 or k + 1 == output_count:
                loss, product_minus_one = loss + log1p(product_minus_one), zero
    elif output == Output.SOFTMAX:
        max_z, exp_sum, target_sum = load_vector(a, 0, e) + bias[0], zero, zero
        for k in range(output_count):
            max_z = clamp_below(max_z, load_vector(a, k, e) + bias[k])
        for k in range(output_count):
            z = load_vector(a, k, e) + bias[k] - max_z
            exp_z, target = exp(z), load_vector(y, k, e)
            store_vector(a, k, e, exp_z)
            loss, exp_sum, target_sum = loss - target * z, exp_sum + exp_z, target_sum + target
        loss, normalizer = loss + target_sum * log(exp_sum), 1 / exp_sum
        for k in range(output_count):
            store_vector(a, k, e, load_vector(a, k, e) * normalizer)
    else:
        for k in range(output_count):
            z, target = load_vector(a, k, e) + bias[k], load_vector(y, k, e)
            if output == Output.IDENTITY:
                h, loss = z, loss + 0.5 * (z - target) * (z - target)
            else:
                h = exp(z)
                loss = loss + (h - target + target * (log(select_lanes(target > 0, target, 1)) - z))
            store_vector(a, k, e, h)
    return loss
