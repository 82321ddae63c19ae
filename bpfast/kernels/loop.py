"""The exercise's loop: steps 1-5, one example at a time.

Names follow the exercise's three-layer network. In a deeper network, steps 1 and 3 repeat for each
hidden layer `n`. As in the exercise, `a[0]` is the bias unit. The weight matrices are stored
row-major in one vector, starting at `offsets[n]`. Their rows, and `a`, are zero-padded to whole
cache lines. To step through this file in a debugger, set NUMBA_DISABLE_JIT=1.
"""

from __future__ import annotations

import math
from functools import partial

import numpy as np
from numba import prange

from bpfast.arrays.samples import SampleView
from bpfast.kernels.compiling import compile_entry_point, jit_helper, jit_reduction
from bpfast.kernels.threads import AdaptiveExecutor, choose_thread_count, start_thread_pool
from bpfast.network import Activation, Network, Output, unroll_layers
from bpfast.system.buffers import allocate_aligned_zeros, round_up

# Chunks depend only on the row count, so the thread count never changes the summation order.
MAX_CHUNKS = 16
ROW_MULTIPLE = 16  # items: whole cache lines in either dtype
MAX_EXP_ARGUMENT = 700  # `math.exp` overflows at about 709


@jit_helper
def g(activation: int, z: float) -> float:
    if activation == Activation.SIGMOID:
        return 1 / (1 + math.exp(min(-z, MAX_EXP_ARGUMENT)))
    if activation == Activation.TANH:
        return math.tanh(z)
    if activation == Activation.RELU:
        return 0.0 if z < 0 else z
    return z


@jit_helper
def g_gradient(activation: int, a: float) -> float:
    """`g'(z)`, from `a = g(z)`."""
    if activation == Activation.SIGMOID:
        return a * (1 - a)
    if activation == Activation.TANH:
        return 1 - a * a
    if activation == Activation.RELU:
        return 1.0 if a > 0 else 0.0
    return 1.0


@jit_helper
def compute_hypothesis(output: int, z: np.ndarray, y: np.ndarray, h: np.ndarray) -> float:
    """Write the outputs to `h` and return the loss, which is computed from `z` to stay finite."""
    loss, max_z, total = 0.0, z[0], 0.0
    if output == Output.SOFTMAX:
        for k in range(len(z)):
            max_z = max(max_z, z[k])
        for k in range(len(z)):
            total += math.exp(z[k] - max_z)
    for k in range(len(z)):
        if output == Output.SIGMOID:  # -y log(h) - (1 - y) log(1 - h)
            exp_minus_abs_z = math.exp(-abs(z[k]))
            h[k] = (1 if z[k] > 0 else exp_minus_abs_z) / (1 + exp_minus_abs_z)
            loss += (z[k] > 0) * z[k] - y[k] * z[k] + math.log1p(exp_minus_abs_z)
        elif output == Output.SOFTMAX:  # -y log(h)
            h[k] = math.exp(z[k] - max_z) / total
            loss += y[k] * (math.log(total) + (max_z - z[k]))
        elif output == Output.IDENTITY:
            h[k] = z[k]
            loss += (z[k] - y[k]) ** 2 / 2
        else:
            h[k] = math.exp(z[k])
            loss += h[k] - y[k] + (y[k] * (math.log(y[k]) - z[k]) if y[k] > 0 else 0.0)
    return loss


@jit_reduction
def multiply_vector(Theta: np.ndarray, a: np.ndarray, z: np.ndarray) -> None:
    """`z = Theta * a`"""
    for j in range(len(z)):
        row = Theta[j * len(a) :]
        total = z.dtype.type(0)
        for i in range(len(a)):
            total += row[i] * a[i]
        z[j] = total


@jit_helper
def multiply_transposed(
    Theta: np.ndarray, row_stride: int, delta: np.ndarray, result: np.ndarray
) -> None:
    """`result = (Theta' * delta)(2:end)`"""
    for i in range(len(result)):
        result[i] = 0
    for j in range(len(delta)):
        row = Theta[j * row_stride :]
        for i in range(len(result)):
            result[i] += row[i + 1] * delta[j]


@jit_helper
def add_outer_product(Delta: np.ndarray, delta: np.ndarray, a: np.ndarray) -> None:
    """`Delta = Delta + delta * a'`"""
    for j in range(len(delta)):
        row, delta_j = Delta[j * len(a) :], delta[j]
        for i in range(len(a)):
            row[i] += delta_j * a[i]


@jit_helper
def backpropagate_chunk(parameters: tuple, data: tuple, chunk: int, accumulators: tuple) -> None:
    """Run steps 1-4 on one chunk of the examples, accumulating into its own J and Delta."""
    Theta, offsets, sizes, padded_sizes, activation, output = parameters
    X, Y, weights, H = data
    J, Deltas, vectors = accumulators
    Delta, a, z, delta = Deltas[chunk], vectors[chunk, 0], vectors[chunk, 1], vectors[chunk, 2]
    last, loss = len(sizes) - 1, 0.0

    for t in range(len(X) * chunk // len(J), len(X) * (chunk + 1) // len(J)):
        # Step 1: forward.  a1 = [1; x],  z2 = Theta1 * a1,  a2 = [1; g(z2)],  and so on
        a1 = a[0, : padded_sizes[0]]
        a1[0] = 1
        for i in range(sizes[0]):
            a1[i + 1] = X[t, i]
        for n in range(1, last):
            z2, a2 = z[n, : sizes[n]], a[n, : padded_sizes[n]]
            multiply_vector(Theta[offsets[n - 1] :], a1, z2)
            a2[0] = 1
            for j in range(len(z2)):
                a2[j + 1] = g(activation, z2[j])
            a1 = a2
        z3, a3, y = z[last, : sizes[last]], H[t], Y[t]
        multiply_vector(Theta[offsets[last - 1] :], a1, z3)
        loss += weights[t] * compute_hypothesis(output, z3, y, a3)

        # Step 2: output delta.  delta3 = a3 - y
        delta3 = delta[last, : sizes[last]]
        for k in range(len(y)):
            delta3[k] = weights[t] * (a3[k] - y[k])

        # Step 3: hidden delta.  delta2 = (Theta2' * delta3)(2:end) .* g'(z2)
        for n in range(last - 1, 0, -1):
            delta2, a2 = delta[n, : sizes[n]], a[n]
            multiply_transposed(Theta[offsets[n] :], padded_sizes[n], delta3, delta2)
            for j in range(len(delta2)):
                delta2[j] *= g_gradient(activation, a2[j + 1])
            delta3 = delta2

        # Step 4: accumulate.  Delta1 += delta2 * a1',  Delta2 += delta3 * a2'
        for n in range(last):
            add_outer_product(
                Delta[offsets[n] :], delta[n + 1, : sizes[n + 1]], a[n, : padded_sizes[n]]
            )
    J[chunk] += loss


def backpropagate_all_chunks(
    parameters: tuple, data: tuple, accumulators: tuple, parallel: bool
) -> None:
    """First phase of the reduction: each chunk accumulates its own loss and `Delta`."""
    chunk_count = len(accumulators[0])
    if parallel:
        for chunk in prange(chunk_count):
            backpropagate_chunk(parameters, data, np.int64(chunk), accumulators)
    else:
        for serial_chunk in range(chunk_count):
            backpropagate_chunk(parameters, data, serial_chunk, accumulators)


class Kernel:
    compiled_gradient = None

    def __init__(self, network: Network, samples: SampleView, threads: int | None) -> None:
        self.network, self.samples = network, samples
        self.executor = AdaptiveExecutor(
            choose_thread_count(threads, samples.row_count * network.weight_count)
        )
        self.sizes = np.array(network.sizes)
        self.padded_sizes = np.array([round_up(size + 1, ROW_MULTIPLE) for size in network.sizes])
        self.offsets = np.cumsum([0, *(self.sizes[1:] * self.padded_sizes[:-1])])

    def compute_gradient(
        self, theta: np.ndarray, loss_scale: float, weight_decay: float
    ) -> tuple[float, np.ndarray]:
        J, Deltas, _ = self._run_backpropagation(theta)

        # Step 5: average.  Theta_grad = Delta / m,  plus lambda / m * Theta outside the bias column
        J *= loss_scale
        gradients = []
        for Theta, Delta in zip(self.network.layers(theta), Deltas, strict=True):
            Theta_grad = loss_scale * Delta
            Theta_grad[:, 1:] += weight_decay * Theta[:, 1:]
            gradients.append(Theta_grad)
        J += weight_decay / 2 * self.network.sum_squared_weights(theta)
        return J, unroll_layers(gradients)

    def compute_outputs(self, theta: np.ndarray) -> np.ndarray:
        _, _, outputs = self._run_backpropagation(theta)
        return np.concatenate(outputs)

    def _get_layer_views(self, flat: np.ndarray) -> list[np.ndarray]:
        layers = zip(
            np.split(flat, self.offsets[1:-1]), self.sizes, self.padded_sizes, strict=False
        )
        return [
            matrix.reshape(-1, row_stride)[:, : input_count + 1]
            for matrix, input_count, row_stride in layers
        ]

    def _run_backpropagation(
        self, theta: np.ndarray
    ) -> tuple[float, list[np.ndarray], list[np.ndarray]]:
        def allocate_zeros(*shape: int) -> np.ndarray:
            return allocate_aligned_zeros(math.prod(shape), theta.dtype).reshape(shape)

        network, chunk_count = self.network, min(MAX_CHUNKS, self.samples.row_count)
        row_major_theta = allocate_zeros(self.offsets[-1])
        views = self._get_layer_views(row_major_theta)
        for view, Theta in zip(views, network.layers(theta), strict=True):
            view[:] = Theta
        activation_codes = int(network.activation), int(network.output_activation)
        parameters = row_major_theta, self.offsets, self.sizes, self.padded_sizes, *activation_codes
        J, Delta = np.zeros(chunk_count), allocate_zeros(chunk_count, len(row_major_theta))
        # Each chunk has its own a, z and delta for every layer.
        vectors = allocate_zeros(chunk_count, 3, len(self.sizes), self.padded_sizes.max())
        accumulators, outputs = (J, Delta, vectors), []
        for X, Y, weights in self.samples.iterate_blocks(network.sizes[-1]):
            outputs.append(np.empty_like(Y))
            data = *map(_as_read_only, (X, Y, weights)), outputs[-1]
            self.executor.run_task(
                partial(_run_chunks, parameters, data, accumulators), size=len(X)
            )
        # Second phase of the reduction: sum the chunks in a fixed order.
        return float(J.sum()), self._get_layer_views(Delta.sum(axis=0)), outputs


def _run_chunks(parameters: tuple, data: tuple, accumulators: tuple, threads: int) -> None:
    start_thread_pool()
    compiled = compile_entry_point(
        backpropagate_all_chunks, parameters[0].dtype.name, parallel=True
    )
    compiled(parameters, data, accumulators, threads > 1)


def _as_read_only(array: np.ndarray) -> np.ndarray:
    """Return a read-only view. Writability is part of Numba's type, so mixing would recompile."""
    view = array.view()
    view.flags.writeable = False
    return view
