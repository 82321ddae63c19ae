"""A change of variables that improves conditioning, as if each layer's inputs had mean 0.

`Theta * a + bias` equals `Theta * (a - mean) + centred_bias`. Only the biases change, and they are
not regularised, so the cost is unchanged and `X` is not modified. It halves L-BFGS's iterations.
"""

from __future__ import annotations

import numpy as np

from bpfast.kernels.compiling import jit_helper
from bpfast.kernels.tiled.memory import Pointer, advance_pointer, as_pointer
from bpfast.network import Activation, Network
from bpfast.optimizers.search_state import SearchState

SIGMOID_MEAN = 0.5


def build_layer_input_means(network: Network, input_means: np.ndarray) -> np.ndarray:
    """Return `input_means`, followed by an assumed mean for each hidden unit if it is a sigmoid."""
    if network.activation is not Activation.SIGMOID:
        return input_means
    return np.concatenate([input_means, np.full(sum(network.sizes[1:-1]), SIGMOID_MEAN)])


@jit_helper
def shift_biases(search: SearchState, values: Pointer, sign: float, is_gradient: bool) -> None:
    """Add `sign * Theta * means` to each layer's biases. For a gradient, apply the transpose."""
    sizes, means = (
        as_pointer(search.layer_sizes, np.int64),
        as_pointer(search.input_means, np.float64),
    )
    for layer in range(search.centred_layer_count):
        input_count, unit_count = sizes[layer], sizes[layer + 1]
        for i in range(input_count):
            weights, mean = advance_pointer(values, (i + 1) * unit_count), sign * means[i]
            destination, source = (weights, values) if is_gradient else (values, weights)
            for j in range(unit_count):
                destination[j] += mean * source[j]
        values, means = (
            advance_pointer(values, (input_count + 1) * unit_count),
            advance_pointer(means, input_count),
        )
