"""Sparse bag-of-words inputs, against scikit-learn."""

import numpy as np
from scipy import sparse

from bench.estimators import LIBRARIES, create_estimator
from bench.harness import WorkerPool, compute_speedup, print_speedup_summary, print_times

# (rows, columns, hidden units)
SHAPES = (8000, 60_000, 100), (20_000, 10_000, 50), (5000, 200_000, 16)
TOKENS_PER_ROW = 130  # About 100 of them are distinct.
SETTINGS_BY_OPERATION = {
    "Adam": {"max_iter": 1},
    "L-BFGS": {"solver": "lbfgs", "max_iter": 5},
    "predict": {"max_iter": 1, "batch_size": 2000},
}


def _create_bag_of_words(row_count, column_count):
    """Token frequencies follow Zipf's law, and the columns are in random order."""
    rng = np.random.default_rng(0)
    ranks = (column_count ** rng.random((row_count, TOKENS_PER_ROW))).astype(int) - 1
    row_indices = np.arange(row_count).repeat(TOKENS_PER_ROW)
    column_indices = rng.permutation(column_count)[ranks.ravel()]
    values = np.full(ranks.size, 0.1)
    X = sparse.csr_array((values, (row_indices, column_indices)), (row_count, column_count))
    X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)
    return X, (X @ rng.standard_normal((column_count, 4))).argmax(axis=1)


def _prepare_operation(library, shape, operation):
    row_count, column_count, hidden_size = shape
    X, y = _create_bag_of_words(row_count, column_count)
    settings = SETTINGS_BY_OPERATION[operation]
    model = create_estimator(
        library, is_regression=False, hidden_layer_sizes=hidden_size, random_state=0, **settings
    )
    if operation == "predict":
        model.fit(X[:50], y[:50])
        return lambda: model.predict(X)
    return lambda: model.fit(X, y).loss_


def benchmark_sparse_inputs():
    """One epoch of Adam, five iterations of L-BFGS, and prediction, on sparse inputs."""
    with WorkerPool() as pool:
        for operation in SETTINGS_BY_OPERATION:
            speedups = []
            for shape in SHAPES:
                jobs = {name: (_prepare_operation, (name, shape, operation)) for name in LIBRARIES}
                times = pool.time_jobs(jobs, round_count=3 if operation == "predict" else 1)
                print_times("{}: {:,} x {:,}-{}-4".format(operation, *shape), times)
                speedups.append(compute_speedup(times))
            print_speedup_summary(operation, speedups)
