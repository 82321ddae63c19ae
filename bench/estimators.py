"""Minibatch training and the scikit-learn estimators, against scikit-learn and JAX."""

import time
import tracemalloc
import warnings
from functools import partial

import numpy as np

from bench import gradients
from bench.cases import EX4, Case, load_images
from bench.harness import WorkerPool, measure_median_seconds, print_speedup_summary, print_times

LIBRARIES = "bpfast", "scikit-learn"


def _create_table_case(row_count, *layer_sizes, dtype="float32"):
    output_activation = "softmax" if layer_sizes[-1] > 1 else "identity"
    return Case(row_count, layer_sizes, "relu", output_activation, dtype)


def _create_fashion_case(*hidden_sizes, row_count=60_000):
    return Case(row_count, (784, *hidden_sizes, 10), "relu", "softmax", "float32", "fashion")


SMALL_TABLE = _create_table_case(200, 10, 100, 1, dtype="float64")
LARGE_TABLE = _create_table_case(100_000, 8, 32, 32, 32, 1)
# (case, batch size)
EPOCH_CASES = [
    (_create_fashion_case(100), 200),
    (_create_fashion_case(32), 32),
    (_create_fashion_case(128, 64), 512),
    (_create_fashion_case(64, row_count=5000), 4),
    (_create_table_case(20_000, 16, 64, 64, 26), 200),
    (_create_table_case(20_000, 30, 16, 3), 1),
    (_create_table_case(2000, 50, 100, 1), 1),
    (SMALL_TABLE, 200),
    (_create_table_case(1000, 20, 50, 3, dtype="float64"), 16),
    (_create_table_case(5000, 100, 100, 50, 25, 5, dtype="float64"), 64),
    (_create_table_case(100_000, 54, 100, 7, dtype="float64"), 200),
    (LARGE_TABLE, 512),
]


def create_estimator(library, is_regression, **settings):
    if library == "bpfast":
        from bpfast.sklearn import MLPClassifier, MLPRegressor
    else:
        from sklearn.neural_network import MLPClassifier, MLPRegressor
    if is_regression:
        return MLPRegressor(**settings)
    return MLPClassifier(**settings)


def _create_case_estimator(library, case, **settings):
    is_regression = case.output_activation == "identity"
    return create_estimator(
        library, is_regression, hidden_layer_sizes=case.hidden_sizes, **settings
    )


def _create_estimator_data(case):
    """Return `X` and a one-dimensional `y`."""
    X, Y = case.create_data()
    if case.output_activation == "identity":
        return X, Y[:, 0]
    return X, Y.argmax(axis=1)


def _get_epoch_count(case):
    return int(np.clip(100_000 // case.row_count, 4, 200))


def _prepare_estimator_fit(library, case, batch_size):
    X, y = _create_estimator_data(case)
    model = _create_case_estimator(
        library,
        case,
        batch_size=batch_size,
        max_iter=_get_epoch_count(case),
        n_iter_no_change=10**6,
    )
    return lambda: model.fit(X, y).loss_


def _prepare_jax_fit(case, batch_size):
    """Run Adam under `lax.scan`, with the data on the device and each batch gathered in the loop."""
    import jax
    from jax import numpy as jnp

    compute_loss = gradients.create_jax_loss(case)
    batch_count = case.row_count // batch_size
    X, Y, initial_layers = jax.device_put((*case.create_data(), case.create_peer_layers()))

    def compute_cost(layers, X, Y):
        penalty = 5e-5 * gradients.compute_squared_norm(layers)  # scikit-learn's `alpha` / 2.
        return (compute_loss(layers, X, Y) + penalty) / batch_size

    @jax.jit
    def run_epoch(state, batches, X, Y):
        def run_step(state, indices):
            adam_state, step = state
            layers = adam_state[0]
            cost, layer_gradients = jax.value_and_grad(compute_cost)(layers, X[indices], Y[indices])
            adam_state = gradients.apply_jax_adam_step(adam_state, layer_gradients, step, 1e-3)
            return (adam_state, step + 1), cost

        state, costs = jax.lax.scan(run_step, state, batches)
        return state, costs.mean()

    zeros = jax.tree.map(jnp.zeros_like, initial_layers)
    rng = np.random.default_rng(0)

    def fit_network():
        state = (initial_layers, zeros, zeros), jnp.ones((), case.dtype)
        for _ in range(_get_epoch_count(case)):
            indices = rng.permutation(case.row_count)[: batch_count * batch_size]
            state, cost = run_epoch(state, indices.reshape(batch_count, batch_size), X, Y)
        return float(cost)

    return fit_network


def benchmark_epochs():
    """One epoch of Adam: the time of a complete fit, divided by its number of epochs."""
    speedups = {"scikit-learn": [], "JAX": []}
    with WorkerPool() as pool:
        for case, batch_size in EPOCH_CASES:
            jobs = {name: (_prepare_estimator_fit, (name, case, batch_size)) for name in LIBRARIES}
            jobs["JAX"] = _prepare_jax_fit, (case, batch_size)
            fit_times = pool.time_jobs(jobs, round_count=3, seconds_per_round=0.1)
            times = {name: seconds / _get_epoch_count(case) for name, seconds in fit_times.items()}
            for peer in speedups:
                speedups[peer].append(times[peer] / times["bpfast"])
            note = f"scikit-learn {speedups['scikit-learn'][-1]:.1f}x"
            print_times(f"{case} batch {batch_size}", times, note)
    for peer, peer_speedups in speedups.items():
        print_speedup_summary(f"against {peer}", peer_speedups)


def _prepare_predict(library, case, row_count):
    X, y = _create_estimator_data(case)
    model = _create_case_estimator(library, case, max_iter=1, shuffle=False, random_state=0)
    model.fit(X, y)
    X_query = X[:row_count]
    return lambda: model.predict(X_query)


def benchmark_predict():
    """`predict` on one row, and on 5,000."""
    cases = (
        _create_table_case(5000, 20, 100, 5, dtype="float64"),
        _create_table_case(5000, 10, 100, 1, dtype="float64"),
        _create_fashion_case(100, row_count=5000),
    )
    with WorkerPool() as pool:
        for case in cases:
            for row_count in 1, 5000:
                jobs = {name: (_prepare_predict, (name, case, row_count)) for name in LIBRARIES}
                times = pool.time_jobs(jobs, tolerance=1e-2)
                print_times(str(case._replace(row_count=row_count)), times)


def _fit_small_regressor(library, seed):
    """Return the number of iterations."""
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((200, 5))
    y = np.sin(X[:, 0]) + X[:, 1] * X[:, 2] + 0.1 * rng.standard_normal(200)
    settings = {"solver": "lbfgs", "max_iter": 100, "tol": 0, "random_state": seed}
    model = create_estimator(library, is_regression=True, hidden_layer_sizes=25, **settings)
    return model.fit(X, y).n_iter_


def benchmark_many_fits():
    """1,000 L-BFGS fits of 200 x 5-25-1 under joblib, excluding worker startup."""
    from joblib import Parallel, delayed

    fit_task = delayed(_fit_small_regressor)
    durations = {library: [] for library in LIBRARIES}
    with Parallel(n_jobs=-1) as parallel:
        for _ in range(3):
            for library in LIBRARIES:
                parallel(fit_task(library, seed) for seed in range(20))  # Warm up the workers.
                start_time = time.perf_counter()
                iteration_counts = parallel(fit_task(library, seed) for seed in range(1000))
                durations[library].append(time.perf_counter() - start_time)
                assert np.mean(iteration_counts) > 99
    times = {library: np.median(values) for library, values in durations.items()}
    print_times("1,000 fits of 100 iterations", times)


def benchmark_quality():
    """Held-out scores with the same settings, averaged over five seeds."""
    from sklearn import datasets
    from sklearn.model_selection import train_test_split
    from sklearn.preprocessing import scale

    warnings.simplefilter("ignore")
    X_fashion, y_fashion = load_images("fashion")
    X_friedman, y_friedman = datasets.make_friedman1(3000, noise=1, random_state=0)
    X_cancer, y_cancer = datasets.load_breast_cancer(return_X_y=True)
    problems = [
        ("Fashion-MNIST", X_fashion[:20_000], y_fashion[:20_000], {"max_iter": 10}),
        ("digits, sgd", *load_images("digits"), {"solver": "sgd", "max_iter": 30}),
        ("digits, lbfgs", *load_images("digits"), {"solver": "lbfgs", "max_iter": 50}),
        ("breast cancer", scale(X_cancer), y_cancer, {}),
        ("Friedman 1", scale(X_friedman), scale(y_friedman), {"early_stopping": True}),
    ]
    for name, X, y, settings in problems:
        is_regression = y.dtype.kind == "f"
        scores = {library: [] for library in LIBRARIES}
        for seed in range(5):
            X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=seed)
            for library in LIBRARIES:
                model = create_estimator(library, is_regression, random_state=seed, **settings)
                scores[library].append(model.fit(X_train, y_train).score(X_test, y_test))
        columns = [f"{library} {np.mean(scores[library]):.4f}" for library in LIBRARIES]
        print(f"{name:<16}", *columns)


def benchmark_memory():
    """Peak memory allocated by `fit`, after a warm-up fit."""
    warnings.simplefilter("ignore")
    for case, solver in (
        (_create_fashion_case(100), "adam"),
        (LARGE_TABLE, "adam"),
        (SMALL_TABLE, "adam"),
        (EX4, "lbfgs"),
    ):
        X, y = _create_estimator_data(case)
        columns = []
        for library in LIBRARIES:
            model = _create_case_estimator(library, case, solver=solver, max_iter=2).fit(X, y)
            tracemalloc.start()
            model.fit(X, y)
            _, peak_bytes = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            columns.append(f"{library} {peak_bytes / 1e6:.2f} MB")
        print(f"{case!s:<58} {solver:<6}", *columns)


def benchmark_auto_lambda():
    """The time to select λ, as a multiple of one fit with the selected λ."""
    from sklearn import datasets

    import bpfast

    X_fashion, y_fashion = load_images("fashion")
    problems = {
        "digits": load_images("digits"),
        "Fashion-MNIST, 20,000": (X_fashion[:20_000], y_fashion[:20_000]),
        "Friedman 1, 100,000": datasets.make_friedman1(100_000, noise=1, random_state=1),
        "noisy classes, 50,000": datasets.make_classification(
            50_000, 40, n_informative=15, flip_y=0.2, random_state=1
        ),
    }
    for name, (X, y) in problems.items():
        bpfast.train(X, y, lam=1, iters=1)  # Compile before timing.
        model = bpfast.train(X, y, lam="auto")
        fit_seconds = measure_median_seconds(partial(bpfast.train, X, y, lam=model.lam))
        selection_seconds = model.run.seconds - fit_seconds
        print(
            f"{name:<24} λ = {model.lam:<6g} one fit {fit_seconds:.2f} s; "
            f"selection adds {selection_seconds / fit_seconds:.1f} times that"
        )
