"""Distributed training on local Dask workers."""

import statistics
import time

import numpy as np

import bpfast

ITERATION_COUNT = 30


def _measure_evaluation_seconds(X, y, **options):
    """Return the median seconds per evaluation of the cost and gradient during training."""
    records = []

    def record_iteration(run):
        records.append((time.perf_counter(), run.solver.evaluation_count))

    bpfast.train(
        X, y, lam=1, iters=ITERATION_COUNT, scale="none", callback=record_iteration, **options
    )
    seconds, evaluation_counts = np.diff(records, axis=0).T
    return statistics.median(seconds / evaluation_counts)


def _repeat_digits(row_count):
    X, y = bpfast.load_digits()
    return np.resize(X, (row_count, 400)), np.resize(y, row_count)


def _create_dask_arrays(partition_rows, partition_count):
    import dask
    import dask.array as da

    X_partitions, y_partitions = [], []
    for _ in range(partition_count):
        X, y = dask.delayed(_repeat_digits, pure=False, nout=2)(partition_rows)
        X_partitions.append(da.from_delayed(X, (partition_rows, 400), float))
        y_partitions.append(da.from_delayed(y, (partition_rows,), int))
    return da.concatenate(X_partitions), da.concatenate(y_partitions)


def benchmark_cluster():
    """One worker against two on a million digits, and the overhead per evaluation."""
    from distributed import Client, LocalCluster

    settings = {"threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    times = {}
    for worker_count in 1, 2:
        overheads = []
        with LocalCluster(n_workers=worker_count, **settings) as cluster, Client(cluster):
            times[worker_count] = _measure_evaluation_seconds(*_create_dask_arrays(250_000, 4))
            for partition_count in 2, 8, 100:
                seconds = _measure_evaluation_seconds(*_create_dask_arrays(1000, partition_count))
                overheads.append(f"{1000 * seconds:.1f} ms with {partition_count}")
        print(
            f"{worker_count} worker(s): {1000 * times[worker_count]:.0f} ms; "
            f"on partitions of 1,000 rows: {', '.join(overheads)}"
        )
    local_seconds = _measure_evaluation_seconds(*_repeat_digits(1_000_000), threads=1)
    print(
        f"speedup with two workers {times[1] / times[2]:.2f}x; "
        f"one thread without Dask {1000 * local_seconds:.0f} ms"
    )
