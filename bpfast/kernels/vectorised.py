"""The reference implementation: steps 1-5 for all examples at once, in plain NumPy.

Each row of `a`, `z` and `delta` belongs to one example.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bpfast.arrays.samples import BLOCK_ITEMS, SampleView
from bpfast.network import Activation, Network, Output, unroll_layers


def sigmoid(z: ArrayLike) -> np.ndarray:
    """Compute the logistic function `g(z) = 1 / (1 + exp(-z))` elementwise.

    Parameters
    ----------
    z : array_like
        A scalar or an array of any shape.

    Returns
    -------
    numpy.ndarray or numpy.floating
        Values in [0, 1], with the shape of `z`. Large inputs saturate without a warning.

    Examples
    --------
    >>> import bpfast
    >>> float(bpfast.sigmoid(0))
    0.5
    >>> bpfast.sigmoid([-1000, 0, 1000]).tolist()
    [0.0, 0.5, 1.0]
    """
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(np.multiply(z, -1.0)))


def sigmoid_gradient(z: ArrayLike) -> np.ndarray:
    """Compute the logistic function's derivative `g'(z) = g(z) (1 - g(z))` elementwise.

    Parameters
    ----------
    z : array_like
        A scalar or an array of any shape: the input of `sigmoid`, not its output.

    Returns
    -------
    numpy.ndarray or numpy.floating
        Values in [0, 0.25], with the shape of `z`.

    Examples
    --------
    >>> import bpfast
    >>> float(bpfast.sigmoid_gradient(0))
    0.25
    >>> bpfast.sigmoid_gradient([-1, 0, 1]).round(4).tolist()
    [0.1966, 0.25, 0.1966]
    """
    # g' is an even function, and `1 - g` suffers no cancellation for z <= 0.
    g = sigmoid(-np.abs(z, dtype=np.result_type(np.asarray(z), 1.0)))
    return g * (1 - g)


def _compute_log_softmax(z: np.ndarray) -> np.ndarray:
    z = z - z.max(axis=1, keepdims=True)
    return z - np.log(np.exp(z).sum(axis=1, keepdims=True))


def _compute_half_poisson_deviance(z: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.exp(z) - y + y * (np.log(np.where(y > 0, y, 1)) - z)


# g(z), and g'(z) in terms of a = g(z)
ACTIVATIONS: dict[Activation, tuple[Callable, Callable]] = {
    Activation.SIGMOID: (sigmoid, lambda a: a * (1 - a)),
    Activation.TANH: (np.tanh, lambda a: 1 - a * a),
    Activation.RELU: (lambda z: np.maximum(z, 0), lambda a: a > 0),
    Activation.IDENTITY: (lambda z: z, lambda a: 1),
}

# h(z), and the loss per output. The loss takes z, so it stays finite when h rounds to 0 or 1.
OUTPUT_FUNCTIONS: dict[Output, tuple[Callable, Callable]] = {
    Output.SIGMOID: (sigmoid, lambda z, y: np.maximum(z, 0) - y * z + np.log1p(np.exp(-abs(z)))),
    Output.SOFTMAX: (
        lambda z: np.exp(_compute_log_softmax(z)),
        lambda z, y: -y * _compute_log_softmax(z),
    ),
    Output.IDENTITY: (lambda z: z, lambda z, y: (z - y) ** 2 / 2),
    Output.EXP: (np.exp, _compute_half_poisson_deviance),
}


# h'(z) in terms of h, which is also the loss's second derivative. Softmax is omitted because its
# Jacobian is not diagonal.
OUTPUT_DERIVATIVES: dict[Output, Callable] = {
    Output.SIGMOID: lambda h: h * (1 - h),
    Output.IDENTITY: np.ones_like,
    Output.EXP: lambda h: h,
}


@np.errstate(over="ignore")
def apply_output_activation(network: Network, z: np.ndarray) -> np.ndarray:
    h, _ = OUTPUT_FUNCTIONS[network.output_activation]
    return h(z)


class BackpropagationResult(NamedTuple):
    """The results of steps 1-4. `a` starts at the input layer; `z` and `delta` at the next one."""

    a: list[np.ndarray]
    z: list[np.ndarray]
    losses: np.ndarray
    delta: list[np.ndarray]
    Delta: list[np.ndarray]


def propagate_forward(
    network: Network, Thetas: list[np.ndarray], X: np.ndarray
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Step 1: return every layer's `a` and `z`."""
    g, _ = ACTIVATIONS[network.activation]
    h, _ = OUTPUT_FUNCTIONS[network.output_activation]
    a, z = [X], []
    for Theta in Thetas:
        z.append(a[-1] @ Theta[:, 1:].T + Theta[:, 0])
        a.append(h(z[-1]) if Theta is Thetas[-1] else g(z[-1]))
    return a, z


def compute_deltas(
    network: Network, Thetas: list[np.ndarray], a: list[np.ndarray], output_delta: np.ndarray
) -> list[np.ndarray]:
    """Step 3: return every layer's delta, given `output_delta`."""
    _, g_gradient = ACTIVATIONS[network.activation]
    delta = [output_delta]
    for layer in range(len(Thetas) - 1, 0, -1):
        delta.insert(0, delta[0] @ Thetas[layer][:, 1:] * g_gradient(a[layer]))
    return delta


def accumulate_gradients(delta: list[np.ndarray], a: list[np.ndarray]) -> list[np.ndarray]:
    """Step 4: return every layer's `Delta`."""
    return [
        np.column_stack([d.sum(0), d.T @ layer_input])
        for d, layer_input in zip(delta, a, strict=False)
    ]


def backpropagate(
    network: Network, Thetas: list[np.ndarray], X: np.ndarray, Y: np.ndarray, weights: np.ndarray
) -> BackpropagationResult:
    _, loss = OUTPUT_FUNCTIONS[network.output_activation]

    # Step 1: forward
    a, z = propagate_forward(network, Thetas, X)
    losses = weights * loss(z[-1], Y).sum(axis=1)

    # Step 2: output delta
    output_delta = weights[:, None] * (a[-1] - Y)

    # Step 3: hidden deltas
    delta = compute_deltas(network, Thetas, a, output_delta)

    # Step 4: accumulate
    return BackpropagationResult(a, z, losses, delta, accumulate_gradients(delta, a))


def compute_gauss_newton_matrix(
    network: Network, samples: SampleView, theta: np.ndarray
) -> np.ndarray:
    """Return the Gauss-Newton matrix `J'J`. `J` has one row per output of each example."""
    from bpfast.system.blas import limit_blas_threads

    Thetas, output_count = network.layers(theta), network.sizes[-1]
    matrix = np.zeros((len(theta), len(theta)))
    block_items = BLOCK_ITEMS // Thetas[0].shape[0]
    with limit_blas_threads():
        for X, _, weights in samples.iterate_blocks(output_count, block_items):
            a, _ = propagate_forward(network, Thetas, X)
            sqrt_hessian = np.sqrt(
                weights[:, None] * OUTPUT_DERIVATIVES[network.output_activation](a[-1])
            )
            biased_inputs = [
                np.column_stack([np.ones(len(X)), layer_input]) for layer_input in a[:-1]
            ]
            for one_hot in np.eye(output_count):
                pairs = zip(
                    biased_inputs,
                    compute_deltas(network, Thetas, a, sqrt_hessian * one_hot),
                    strict=True,
                )
                J = np.hstack(
                    [np.einsum("ei,ej->eij", *pair).reshape(len(X), -1) for pair in pairs]
                )
                matrix += J.T @ J
    return matrix


class Kernel:
    compiled_gradient = None

    def __init__(self, network: Network, samples: SampleView, threads: int | None) -> None:
        self.network, self.samples = network, samples  # `threads` is unused: BLAS has its own pool

    @np.errstate(all="ignore")
    def compute_gradient(
        self, theta: np.ndarray, loss_scale: float, weight_decay: float
    ) -> tuple[float, np.ndarray]:
        Thetas = self.network.layers(theta)
        loss, Delta = 0.0, np.zeros_like(theta)
        for block in self.samples.iterate_blocks(self.network.sizes[-1]):
            result = backpropagate(self.network, Thetas, *block)
            loss += float(result.losses.sum(dtype=np.float64))
            Delta += unroll_layers(result.Delta)

        # Step 5: average, and regularise all but the biases
        theta_without_biases = theta.copy()
        for Theta in self.network.layers(theta_without_biases):
            Theta[:, 0] = 0
        cost = loss_scale * loss + weight_decay / 2 * float(
            np.square(theta_without_biases, dtype=np.float64).sum()
        )
        return cost, loss_scale * Delta + weight_decay * theta_without_biases

    @np.errstate(all="ignore")
    def compute_outputs(self, theta: np.ndarray) -> np.ndarray:
        Thetas = self.network.layers(theta)
        blocks = self.samples.iterate_blocks(self.network.sizes[-1])
        return np.concatenate(
            [propagate_forward(self.network, Thetas, X)[0][-1] for X, _, _ in blocks]
        )
