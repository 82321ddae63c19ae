"""Steps 1-5 of backpropagation over one tile. Every driver is built from these.

`a` and `delta` have one row per unit (index `j` or `k`) and one column per example (index `e`).
Their loops process one vector of examples at a time.
"""

from __future__ import annotations

import numpy as np

from bpfast.kernels.compiling import jit_helper, jit_inline
from bpfast.kernels.tiled.activations import (
    apply_activation,
    compute_hypothesis,
    multiply_by_derivative,
)
from bpfast.kernels.tiled.arguments import KernelArguments, Strip
from bpfast.kernels.tiled.gemm import copy_matrix, multiply_matrices
from bpfast.kernels.tiled.memory import (
    Pointer,
    advance_pointer,
    as_matrix,
    as_pointer,
    call_function,
    cast_like,
    get_submatrix,
)
from bpfast.kernels.tiled.simd import (
    VectorValue,
    broadcast_scalar,
    get_lane_count,
    load_vector,
    reduce_add,
    select_lanes,
    store_vector,
)
from bpfast.kernels.tiled.tile import (
    LOSS_ROW,
    WEIGHT_ROW,
    Tile,
    get_activations,
    get_deltas,
    get_dropout_mask,
    get_example_scalars,
    get_layer,
    get_layer_weights,
    get_strip,
    get_targets,
    get_unit_count,
)


@jit_helper
def propagate_forward(args: KernelArguments, tile: Tile) -> None:
    """Step 1.  z2 = Theta1 * a1,  a2 = g(z2),  and so on. Also store each example's loss."""
    network, example_count, lane_count = args.network, tile.x.shape[0], get_lane_count(tile.x)
    activation, has_dropout = network.activation, args.minibatch.dropout > 0
    for layer in range(1, network.output_layer + 1):
        bias, Theta = get_layer_weights(args, tile, layer)
        a = get_activations(args, tile, layer)
        if layer == 1 and args.sparse.row_offsets:
            call_function(args.sparse.forward_function, (args, tile.x, tile.start))
            last_vector = (example_count - 1) // lane_count * lane_count
            for j in range(len(a)):  # padding lanes must not hold NaN
                store_vector(a, j, last_vector, broadcast_scalar(a, 0))
            copy_matrix(a, tile.x.T)
        else:
            multiply_matrices(a, Theta, get_activations(args, tile, layer - 1), False, tile.context)
        if layer == 1 and args.per_example.output:
            # Turn infinity into NaN, so that a saturated unit does not hide an infinite input.
            for e in range(0, example_count, lane_count):
                store_vector(a, 0, e, load_vector(a, 0, e) * 0 + load_vector(a, 0, e))
        if layer < network.output_layer:
            apply_activation(activation, a, bias)
            if has_dropout:
                _multiply_elementwise(a, get_dropout_mask(args, tile, layer))
        else:
            y, scalars = get_targets(args, tile), get_example_scalars(args, tile)
            for e in range(0, example_count, lane_count):
                loss = compute_hypothesis(network.output_activation, a, bias, y, e)
                weight = load_vector(scalars, WEIGHT_ROW, e)
                store_vector(scalars, LOSS_ROW, e, _apply_weight(weight, loss))


@jit_helper
def compute_output_delta(args: KernelArguments, tile: Tile) -> None:
    """Step 2.  delta3 = a3 - y"""
    layer = args.network.output_layer
    a, delta = get_activations(args, tile, layer), get_deltas(args, tile, layer)
    y, scalars = get_targets(args, tile), get_example_scalars(args, tile)
    for e in range(0, a.shape[1], get_lane_count(a)):
        weight = load_vector(scalars, WEIGHT_ROW, e)
        for k in range(a.shape[0]):
            error = load_vector(a, k, e) - load_vector(y, k, e)
            store_vector(delta, k, e, _apply_weight(weight, error))


@jit_helper
def set_one_hot_output_delta(args: KernelArguments, tile: Tile, output_index: int) -> None:
    """Replace step 2, so that step 3 computes the derivatives of `z[output_index]`."""
    delta = get_deltas(args, tile, args.network.output_layer)
    for k in range(len(delta)):
        for e in range(0, delta.shape[1], get_lane_count(delta)):
            store_vector(delta, k, e, broadcast_scalar(delta, 1 if k == output_index else 0))


@jit_helper
def compute_hidden_deltas(args: KernelArguments, tile: Tile) -> None:
    """Step 3.  delta2 = Theta2' * delta3 .* g'(z2),  and so on to the first hidden layer."""
    activation, dropout = args.network.activation, args.minibatch.dropout
    has_dropout, keep_probability = dropout > 0, broadcast_scalar(tile.x, 1 - dropout)
    for layer in range(args.network.output_layer - 1, 0, -1):
        _, Theta = get_layer_weights(args, tile, layer + 1)
        a, delta = get_activations(args, tile, layer), get_deltas(args, tile, layer)
        multiply_matrices(delta, Theta.T, get_deltas(args, tile, layer + 1), False, tile.context)
        multiply_by_derivative(activation, delta, a, keep_probability)
        if has_dropout:
            _multiply_elementwise(delta, get_dropout_mask(args, tile, layer))


@jit_helper
def _multiply_elementwise(values: np.ndarray, factors: np.ndarray) -> None:
    for j in range(values.shape[0]):
        for e in range(0, values.shape[1], get_lane_count(values)):
            store_vector(values, j, e, load_vector(values, j, e) * load_vector(factors, j, e))


@jit_inline
def save_sparse_deltas(args: KernelArguments, tile: Tile, start: int) -> None:
    """For sparse rows, save the first layer's deltas, indexed from the position `start`.

    That layer's step 4 is deferred until all the positions have been processed.
    """
    if args.sparse.row_offsets:
        stride, saved = args.layout.input_stride, as_pointer(args.sparse.first_layer_deltas, tile.x)
        first_row = advance_pointer(saved, (tile.start - start) * stride)
        destination = as_matrix(first_row, len(tile.x), get_unit_count(args, 1), stride, 1)
        copy_matrix(destination, get_deltas(args, tile, 1).T)


@jit_helper
def accumulate_strip(
    args: KernelArguments, tile: Tile, strip: Strip, sums: Pointer, accumulate: bool
) -> None:
    """Step 4.  Delta1 += delta2 * a1',  for one strip. Unless `accumulate`, Delta starts at 0."""
    delta = get_deltas(args, tile, strip.layer)
    layer_input = get_activations(args, tile, strip.layer - 1)
    a = get_submatrix(layer_input, strip.first_input, strip.input_count, 0, tile.x.shape[0])
    if strip.input_count:
        multiply_matrices(_get_Delta(args, strip, sums), delta, a.T, accumulate, tile.context)
    if strip.first_input == 0:  # the bias unit's activation is 1
        for j in range(delta.shape[0]):
            sums[j] = sum_row(delta, j) + (sums[j] if accumulate else cast_like(0, sums))


@jit_inline
def accumulate_all_strips(
    args: KernelArguments, tile: Tile, Delta: Pointer, accumulate: bool
) -> None:
    for strip_index in range(args.network.strip_count):
        strip = get_strip(args.network.strips, strip_index)
        accumulate_strip(args, tile, strip, advance_pointer(Delta, strip.start), accumulate)


@jit_helper
def reduce_strip(args: KernelArguments, strip: Strip, accumulators: Pointer, count: int) -> Pointer:
    """End of step 4: sum `strip` of `count` Deltas, in order, into the first. Return that strip."""
    size = args.gradient.accumulator_size
    Deltas = as_matrix(accumulators, count, size, size, 1)
    for n in range(strip.start, strip.end, get_lane_count(Deltas)):
        sums = load_vector(Deltas, 0, n)
        for chunk in range(1, count):
            sums = sums + load_vector(Deltas, chunk, n)
        store_vector(Deltas, 0, n, sums)
    return advance_pointer(accumulators, strip.start)


@jit_helper
def compute_strip_gradient(
    args: KernelArguments,
    strip: Strip,
    sums: Pointer,
    loss_scale: float,
    weight_decay: float,
    gradient: Pointer,
) -> float:
    """Step 5.  gradient = Delta / m + lambda / m * Theta,  for one strip, in `theta`'s order.

    `loss_scale` is 1/m and `weight_decay` is lambda/m. Return the strip's regularisation cost.
    """
    start, bias_count, end = get_theta_range(args, strip)
    Delta = _get_Delta(args, strip, sums)
    unit_count, input_count = Delta.shape
    weight_gradient = advance_pointer(gradient, bias_count)
    copy_matrix(as_matrix(weight_gradient, input_count, unit_count, unit_count, 1), Delta.T)
    scale, decay = cast_like(loss_scale, sums), cast_like(weight_decay, sums)
    for n in range(bias_count):
        gradient[n] = scale * sums[n]
    theta = advance_pointer(as_pointer(args.network.theta, sums), start + bias_count)
    weight_count = end - start - bias_count
    for n in range(weight_count):
        weight_gradient[n] = scale * weight_gradient[n] + decay * theta[n]
    return weight_decay / 2 * sum_squares(theta, weight_count)


@jit_inline
def sum_squares(values: Pointer, count: int) -> float:
    row, lane_count = as_matrix(values, 1, count, count, 1), get_lane_count(values)
    even, odd = broadcast_scalar(row, 0), broadcast_scalar(row, 0)
    vectorised_count = count - count % (2 * lane_count)
    for n in range(0, vectorised_count, 2 * lane_count):
        first, second = load_vector(row, 0, n), load_vector(row, 0, n + lane_count)
        even, odd = even + first * first, odd + second * second
    total = reduce_add(even + odd)
    for n in range(vectorised_count, count):
        total += values[n] * values[n]
    return total


@jit_inline
def get_theta_range(args: KernelArguments, strip: Strip) -> tuple[int, int, int]:
    """Return the strip's start in `theta`, its count of leading biases, and its end."""
    layer = get_layer(args.network.layers, strip.layer)
    weights_start = layer.theta_offset + (1 + strip.first_input) * layer.unit_count
    bias_count = layer.unit_count if strip.first_input == 0 else 0
    end = weights_start + strip.input_count * layer.unit_count
    return weights_start - bias_count, bias_count, end


@jit_inline
def sum_row(matrix: np.ndarray, row: int) -> float:
    """Return the sum of `matrix[row]`, including its padding lanes."""
    sums, lane_count = load_vector(matrix, row, 0), get_lane_count(matrix)
    for e in range(lane_count, matrix.shape[1], lane_count):
        sums = sums + load_vector(matrix, row, e)
    return reduce_add(sums)


@jit_inline
def _get_Delta(args: KernelArguments, strip: Strip, sums: Pointer) -> np.ndarray:
    start = advance_pointer(sums, strip.weights_start - strip.start)
    unit_count = get_unit_count(args, strip.layer)
    return as_matrix(start, unit_count, strip.input_count, strip.unit_stride, strip.input_stride)


@jit_inline
def _apply_weight(weight: VectorValue, value: VectorValue) -> VectorValue:
    """Return `weight * value`, or 0 where `weight` is 0 even if `value` is not finite."""
    return select_lanes(weight > 0, weight * value, 0)
