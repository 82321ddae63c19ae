"""Many small fits, against JAX's `vmap` over the networks."""

from itertools import pairwise

import numpy as np

import bpfast
from bench import gradients
from bench.cases import Case
from bench.harness import WorkerPool, compute_speedup, print_speedup_summary, print_times

FIT_COUNT = 200
ITERATION_COUNT = 100
LAMBDA = 0.01
CASES = [
    Case(150, (4, 12, 1), "tanh", "identity"),
    Case(100, (2, 20, 1), "tanh", "identity"),
    Case(300, (8, 16, 3), "sigmoid", "softmax"),
    Case(500, (6, 12, 12, 1), "relu", "identity", "float32"),
    Case(1000, (10, 30, 1), "tanh", "identity"),
    Case(700, (3, 8, 2), "tanh", "identity", "float32"),
]


def _create_data(case):
    rng = np.random.default_rng(0)
    input_count, output_count = case.layer_sizes[0], case.layer_sizes[-1]
    X = rng.standard_normal((case.row_count, input_count))
    Y = np.sin(X @ rng.standard_normal((input_count, output_count)))
    if case.output_activation == "softmax":
        Y = np.eye(output_count)[Y.argmax(axis=1)]
    return X.astype(case.dtype), Y.astype(case.dtype)


def _prepare_bpfast(case):
    X, Y = _create_data(case)
    settings = [{"seed": seed} for seed in range(FIT_COUNT)]
    options = {
        "hidden": case.hidden_sizes,
        "activation": case.activation,
        "output_activation": case.output_activation,
    }

    def fit_models():
        models = bpfast.train_many(X, Y, settings, lam=LAMBDA, iters=ITERATION_COUNT, **options)
        # Early convergence would give bpfast less work than JAX.
        assert np.mean([model.run.iterations for model in models]) > 0.95 * ITERATION_COUNT

    return fit_models


def _prepare_jax(case):
    """Run `ITERATION_COUNT` full-batch Adam steps for every network, under one `jit`."""
    import jax
    from jax import numpy as jnp

    compute_loss = gradients.create_jax_loss(case)
    X, Y = jax.device_put(_create_data(case))

    def compute_cost(layers):
        penalty = LAMBDA / 2 * gradients.compute_squared_norm(layers)
        return (compute_loss(layers, X, Y) + penalty) / len(X)

    def run_step(state, step):
        layer_gradients = jax.grad(compute_cost)(state[0])
        return gradients.apply_jax_adam_step(state, layer_gradients, step, 0.01), None

    def fit_network(key):
        shapes = list(pairwise(case.layer_sizes))
        layer_keys = jax.random.split(key, len(shapes))
        layers = []
        for layer_key, (input_count, unit_count) in zip(layer_keys, shapes, strict=True):
            W = jax.random.normal(layer_key, (input_count, unit_count), case.dtype)
            layers.append((W / input_count**0.5, jnp.zeros(unit_count, case.dtype)))
        zeros = jax.tree.map(jnp.zeros_like, layers)
        steps = jnp.arange(1, ITERATION_COUNT + 1, dtype=case.dtype)
        final_state, _ = jax.lax.scan(run_step, (layers, zeros, zeros), steps)
        return final_state[0]

    fit_networks = jax.jit(jax.vmap(fit_network))
    keys = jax.random.split(jax.random.key(0), FIT_COUNT)

    def fit_models():
        jax.block_until_ready(fit_networks(keys))

    return fit_models


def benchmark_train_many():
    """200 fits of 100 iterations, including the construction of the models."""
    speedups = []
    with WorkerPool() as pool:
        for case in CASES:
            jobs = {"bpfast": (_prepare_bpfast, (case,)), "JAX": (_prepare_jax, (case,))}
            times = pool.time_jobs(jobs, round_count=3)
            print_times(str(case), times)
            speedups.append(compute_speedup(times))
    print_speedup_summary(f"{FIT_COUNT} fits", speedups)
