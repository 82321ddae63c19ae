"""The regularised cost and gradient, in optimised idiomatic code for each library.

Each `prepare_*` function returns the function to time, which returns `(cost, *gradients)`.
"""

import numpy as np

import bpfast

LAMBDA = 1.0


def create_jobs(case):
    return {
        "bpfast": (prepare_bpfast, (case,)),
        "NumPy": (prepare_numpy, (case,)),
        "PyTorch": (prepare_torch, (case,)),
        "JAX": (prepare_jax, (case,)),
    }


def get_tolerance(case):
    return 1e-9 if case.dtype == "float64" else 2e-3


def _compute_deviance_constant(case, Y):
    """Return the constant term of the Poisson deviance, which the peers compute only once."""
    if case.output_activation != "exp":
        return 0.0
    return float((Y * np.log(np.where(Y > 0, Y, 1)) - Y).sum(dtype=float)) / len(Y)


def prepare_bpfast(case, threads=None, kernel="tiled"):
    X, Y = case.create_data()
    if case.source != "dense" and case.output_activation in ("sigmoid", "softmax"):
        y, classes = Y.argmax(axis=1), range(Y.shape[1])
    else:
        y, classes = Y, None
    objective = bpfast.Objective(case.network, X, y, LAMBDA, kernel, threads, classes=classes)
    theta = case.network.random_weights(0).astype(case.dtype)
    return lambda: objective(theta)


def create_numpy_objective(case):
    """Return a function of the layers. It reuses its buffers, and computes one `exp` per unit."""
    X, Y = case.create_data()
    m = len(X)
    constant = _compute_deviance_constant(case, Y)
    layer_outputs = [np.empty((m, size), X.dtype) for size in case.layer_sizes[1:]]
    deltas = [np.empty_like(z) for z in layer_outputs]
    scratch_buffers = [np.empty_like(z) for z in layer_outputs]
    # A product with a vector of ones runs in BLAS, and is faster than `sum(axis=...)`.
    ones_per_row = np.ones(m, X.dtype)
    ones_per_output = np.ones(case.layer_sizes[-1], X.dtype)

    def apply_activation(z):
        if case.activation == "sigmoid":
            np.exp(np.negative(z, out=z), out=z)
            z += 1
            np.reciprocal(z, out=z)
        elif case.activation == "tanh":
            np.tanh(z, out=z)
        elif case.activation == "relu":
            np.maximum(z, 0, out=z)

    def multiply_by_derivative(delta, a, scratch):
        if case.activation == "sigmoid":
            delta *= a
            delta *= np.subtract(1, a, out=scratch)
        elif case.activation == "tanh":
            delta *= np.subtract(1, np.multiply(a, a, out=scratch), out=scratch)
        elif case.activation == "relu":
            delta *= a > 0

    def compute_loss_and_delta(z, delta, scratch):
        """Return the summed loss, and write the outputs minus `Y` to `delta`."""
        if case.output_activation == "identity":
            np.subtract(z, Y, out=delta)
            return np.vdot(delta, delta) / 2
        if case.output_activation == "softmax":
            z -= z.max(axis=1, keepdims=True)
        np.exp(z, out=delta)
        if case.output_activation == "sigmoid":
            delta /= np.add(delta, 1, out=scratch)
            loss = np.log(scratch, out=scratch).sum()
        elif case.output_activation == "softmax":
            row_sums = delta @ ones_per_output
            delta /= row_sums[:, None]
            loss = np.log(row_sums).sum()
        else:
            loss = delta.sum()
        delta -= Y
        return loss - np.vdot(z, Y)

    def compute_cost_and_gradient(layers):
        layer_inputs = [X, *layer_outputs]
        for index, (W, b) in enumerate(layers):
            np.matmul(layer_inputs[index], W, out=layer_outputs[index])
            layer_outputs[index] += b
            if index < len(layers) - 1:
                apply_activation(layer_outputs[index])
        loss = compute_loss_and_delta(layer_outputs[-1], deltas[-1], scratch_buffers[-1])
        cost = loss / m + constant
        gradients = []
        for index in reversed(range(len(layers))):
            W, delta = layers[index][0], deltas[index]
            cost += LAMBDA / (2 * m) * np.vdot(W, W)
            weight_gradient = (layer_inputs[index].T @ delta + LAMBDA * W) / m
            bias_gradient = ones_per_row @ delta / m
            gradients = [weight_gradient, bias_gradient, *gradients]
            if index > 0:
                np.matmul(delta, W.T, out=deltas[index - 1])
                multiply_by_derivative(
                    deltas[index - 1], layer_inputs[index], scratch_buffers[index - 1]
                )
        return cost, *gradients

    return compute_cost_and_gradient


def prepare_numpy(case):
    objective = create_numpy_objective(case)
    layers = case.create_peer_layers()
    return lambda: objective(layers)


def create_torch_objective(case):
    """Return a cost function without arguments, which uses fused operations, and its parameters."""
    import torch
    from torch.nn import functional

    X, Y = case.create_data()
    m = len(X)
    constant = _compute_deviance_constant(case, Y)
    X, Y = torch.from_numpy(X), torch.from_numpy(Y)
    labels = Y.argmax(dim=1)
    layers = [
        (torch.tensor(W, requires_grad=True), torch.tensor(b, requires_grad=True))
        for W, b in case.create_peer_layers()
    ]
    activation = {
        "sigmoid": torch.sigmoid_,
        "tanh": torch.tanh_,
        "relu": torch.relu_,
        "identity": lambda z: z,
    }[case.activation]
    loss = {
        "sigmoid": lambda z: functional.binary_cross_entropy_with_logits(z, Y, reduction="sum"),
        "softmax": lambda z: functional.cross_entropy(z, labels, reduction="sum"),
        "identity": lambda z: functional.mse_loss(z, Y, reduction="sum") / 2,
        "exp": lambda z: functional.poisson_nll_loss(z, Y, reduction="sum"),
    }[case.output_activation]

    def compute_cost():
        a = X
        for W, b in layers[:-1]:
            a = activation(torch.addmm(b, a, W))
        squared_norm = sum(W.view(-1).dot(W.view(-1)) for W, _ in layers)
        W, b = layers[-1]
        return (loss(torch.addmm(b, a, W)) + LAMBDA / 2 * squared_norm) / m + constant

    return compute_cost, [parameter for layer in layers for parameter in layer]


def prepare_torch(case):
    import torch

    compute_cost, parameters = create_torch_objective(case)

    def compute_cost_and_gradient():
        cost = compute_cost()
        gradients = torch.autograd.grad(cost, parameters)
        return cost.item(), *(gradient.numpy() for gradient in gradients)

    return compute_cost_and_gradient


def create_jax_loss(case):
    """Return a function from `(layers, X, Y)` to the loss, summed over the rows."""
    import jax
    from jax import numpy as jnp

    jax.config.update("jax_enable_x64", case.dtype == "float64")
    activation = getattr(jax.nn, case.activation)
    loss = {
        "sigmoid": lambda z, Y: jax.nn.softplus(z) - Y * z,
        "softmax": lambda z, Y: -Y * jax.nn.log_softmax(z),
        "identity": lambda z, Y: (z - Y) ** 2 / 2,
        "exp": lambda z, Y: jnp.exp(z) - Y * z,
    }[case.output_activation]

    def compute_loss(layers, X, Y):
        a = X
        for W, b in layers[:-1]:
            a = activation(a @ W + b)
        W, b = layers[-1]
        return loss(a @ W + b, Y).sum()

    return compute_loss


def compute_squared_norm(layers):
    """Return the sum of the squared weights, excluding the biases."""
    return sum((W * W).sum() for W, _ in layers)


def apply_jax_adam_step(state, gradients, step, learning_rate):
    """Return the next `state`, which is `(layers, first_moments, second_moments)`."""
    import jax
    from jax import numpy as jnp

    layers, first_moments, second_moments = state
    first_moments = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first_moments, gradients)
    second_moments = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second_moments, gradients)
    step_size = learning_rate * jnp.sqrt(1 - 0.999**step) / (1 - 0.9**step)
    layers = jax.tree.map(
        lambda w, m, v: w - step_size * m / (jnp.sqrt(v) + 1e-8),
        layers,
        first_moments,
        second_moments,
    )
    return layers, first_moments, second_moments


def prepare_jax(case):
    import jax

    compute_loss = create_jax_loss(case)
    X, Y = case.create_data()
    constant = _compute_deviance_constant(case, Y)

    def compute_cost(layers, X, Y):
        penalty = LAMBDA / 2 * compute_squared_norm(layers)
        return (compute_loss(layers, X, Y) + penalty) / len(X) + constant

    objective = jax.jit(jax.value_and_grad(compute_cost))
    arguments = jax.device_put((case.create_peer_layers(), X, Y))
    return lambda: jax.tree.leaves(jax.block_until_ready(objective(*arguments)))
