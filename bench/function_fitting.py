"""Function fitting: Levenberg-Marquardt, custom losses and the input Jacobian."""

import statistics
from functools import partial

import numpy as np

import bpfast
from bench.harness import (
    WorkerPool,
    compute_speedup,
    measure_median_seconds,
    print_speedup_summary,
    print_times,
)

ITERATION_COUNT = 10
# (rows, inputs, hidden units)
SHAPES = [
    (500, 3, 10),
    (700, 5, 18),
    (1000, 18, 50),
    (3000, 8, 20),
    (6000, 12, 30),
    (10_000, 23, 40),
    (50_000, 4, 14),
]


def _create_problem(row_count, input_count, hidden_size):
    """Return `X`, `y`, the network and its initial weights."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((row_count, input_count))
    y = np.sin(X @ rng.standard_normal((input_count, 3)) / input_count**0.5).sum(axis=1)
    network = bpfast.Network((input_count, hidden_size, 1), "tanh", "identity")
    return X, y, network, network.random_weights(0)


def _prepare_bpfast(row_count, input_count, hidden_size):
    X, y, _, _ = _create_problem(row_count, input_count, hidden_size)
    options = {"hidden": hidden_size, "activation": "tanh", "scale": "none", "lam": 0}

    def fit_network():
        model = bpfast.train(X, y, optimizer="lm", iters=ITERATION_COUNT, **options)
        return 2 * model.history[-1]  # The cost is half the mean squared error.

    return fit_network


def _prepare_numpy(row_count, input_count, hidden_size):
    from scipy.linalg import cho_solve

    X, y, network, initial_theta = _create_problem(row_count, input_count, hidden_size)
    X_with_bias = np.insert(X, 0, 1, axis=1)
    # `theta` holds the hidden layer, then the output bias, then the output weights.
    bias_index = network.offsets[1]
    J = np.ones((row_count, len(initial_theta)))  # The output bias's column stays 1.
    hidden_layer_jacobian = J[:, :bias_index].reshape(row_count, input_count + 1, -1)  # A view.

    def run_forward_pass(theta):
        a = np.tanh(X_with_bias @ theta[:bias_index].reshape(input_count + 1, -1))
        return a, a @ theta[bias_index + 1 :] + theta[bias_index] - y

    def fit_network():
        theta = initial_theta
        damping = 1e-3 * row_count
        a, residuals = run_forward_pass(theta)
        for _ in range(ITERATION_COUNT):
            delta = (1 - a * a) * theta[bias_index + 1 :]
            np.multiply(X_with_bias[:, :, None], delta[:, None], out=hidden_layer_jacobian)
            J[:, bias_index + 1 :] = a
            # NumPy dispatches this to syrk. SciPy's BLAS would contend with NumPy's for the cores.
            gauss_newton = J.T @ J
            gradient = residuals @ J
            while True:
                upper = np.linalg.cholesky(gauss_newton + damping * np.eye(len(theta))).T
                trial_theta = theta - cho_solve((upper, False), gradient, check_finite=False)
                trial_a, trial_residuals = run_forward_pass(trial_theta)
                if np.square(trial_residuals).sum() < np.square(residuals).sum():
                    break
                damping *= 10
            theta, a, residuals = trial_theta, trial_a, trial_residuals
            damping /= 10
        return np.square(residuals).mean()

    return fit_network


def _prepare_torch(row_count, input_count, hidden_size):
    import torch
    import torch_levenberg_marquardt as tlm

    X, y, network, initial_theta = _create_problem(row_count, input_count, hidden_size)
    X, y = torch.tensor(X), torch.tensor(y[:, None])

    def create_layer(Theta):
        layer = torch.nn.Linear(Theta.shape[1] - 1, len(Theta), dtype=torch.float64)
        layer.weight.data = torch.tensor(Theta[:, 1:].copy())
        layer.bias.data = torch.tensor(Theta[:, 0].copy())
        return layer

    def fit_network():
        Theta1, Theta2 = network.layers(initial_theta)
        model = torch.nn.Sequential(create_layer(Theta1), torch.nn.Tanh(), create_layer(Theta2))
        module = tlm.training.LevenbergMarquardtModule(
            model, tlm.loss.MSELoss(), solve_method="cholesky"
        )
        for _ in range(ITERATION_COUNT):
            module.training_step(X, y)
        return float((model(X) - y).square().mean().detach())

    return fit_network


def benchmark_levenberg_marquardt():
    """Ten Levenberg-Marquardt iterations from the same weights: time and final MSE."""
    implementations = {
        "bpfast": _prepare_bpfast,
        "NumPy": _prepare_numpy,
        "torch-lm": _prepare_torch,
    }
    speedups, mse_ratios = [], []
    with WorkerPool() as pool:
        for shape in SHAPES:
            jobs = {name: (prepare, shape) for name, prepare in implementations.items()}
            times = pool.time_jobs(jobs, round_count=3)
            mse, *peer_mses = (prepare(*shape)() for prepare in implementations.values())
            note = f"MSE {mse:.2g}; best peer's {min(peer_mses):.2g}"
            print_times("{:,} x {}-{}-1".format(*shape), times, note)
            speedups.append(compute_speedup(times))
            mse_ratios.append(mse / min(peer_mses))
    print_speedup_summary("per iteration", speedups)
    print(f"MSE relative to the best peer's: {statistics.geometric_mean(mse_ratios):.2f}")


def _compute_cross_entropy(z, y):
    """Return each row's loss, and its derivative by `z`."""
    exp_negative = np.exp(-abs(z))  # Cannot overflow.
    losses = (np.maximum(z, 0) - y * z + np.log1p(exp_negative)).sum(axis=1)
    return losses, np.where(z > 0, 1, exp_negative) / (1 + exp_negative) - y


def benchmark_custom_loss():
    """The ex4 gradient with a cross-entropy written in NumPy, against the built-in loss."""
    network = bpfast.Network((400, 25, 10))
    X, y = bpfast.load_digits()
    theta = network.random_weights()
    custom_objective = bpfast.Objective(network, X, y, lam=1, loss=_compute_cross_entropy)
    builtin_objective = bpfast.Objective(network, X, y, lam=1)
    for _ in range(2):  # The first round includes compilation, and is discarded.
        custom_seconds = measure_median_seconds(partial(custom_objective, theta), 1)
        builtin_seconds = measure_median_seconds(partial(builtin_objective, theta), 1)
    print(
        f"custom {1000 * custom_seconds:.2f} ms; built-in {1000 * builtin_seconds:.2f} ms; "
        f"ratio {custom_seconds / builtin_seconds:.2f}"
    )


def benchmark_jacobian():
    """`model.jacobian` against JAX's `jacrev`, and against one gradient."""
    import jax

    jax.config.update("jax_enable_x64", True)
    X, y, network, theta = _create_problem(20_000, 12, 30)
    model = bpfast.Model.from_weights(network, theta)
    Theta1, Theta2 = network.layers(theta)

    def compute_output(x):  # The output bias does not affect the Jacobian.
        return Theta2[:, 1:] @ jax.numpy.tanh(Theta1[:, 1:] @ x + Theta1[:, 0])

    jax_jacobian = jax.jit(jax.vmap(jax.jacrev(compute_output)))
    np.testing.assert_allclose(model.jacobian(X), jax_jacobian(X), atol=1e-12)
    objective = bpfast.Objective(network, X, y)
    times = {
        "bpfast": measure_median_seconds(lambda: model.jacobian(X)),
        "JAX": measure_median_seconds(lambda: np.asarray(jax_jacobian(X))),
    }
    print_times("20,000 x 12-30-1", times)
    print(f"one gradient: {1000 * measure_median_seconds(lambda: objective(theta)):.2f} ms")
