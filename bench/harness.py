"""Timing harness: run each implementation in its own process, and interleave the measurements.

A job is `(prepare, arguments)`. `prepare(*arguments)` does the untimed setup, and returns the
function to time. `prepare` must be a module-level function, so that it can be pickled.
"""

import multiprocessing
import statistics
import time
import warnings

import numpy as np
import psutil


def measure_median_seconds(function, min_seconds=0.3):
    """Call `function` repeatedly for at least `min_seconds`, and return the median duration."""
    durations = []
    deadline = time.perf_counter() + min_seconds
    while not durations or time.perf_counter() < deadline:
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


class WorkerPool:
    """One process per implementation. Idle ones are suspended, as their thread pools busy-wait."""

    def __init__(self):
        self._workers = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process, _ in self._workers.values():
            process.kill()
            process.join()

    def time_jobs(self, jobs, tolerance=None, round_count=5, seconds_per_round=0.2):
        """Return the median seconds per call, by name. `jobs` maps a name to a job.

        If `tolerance` is given, the jobs' results must agree to that relative tolerance.
        """
        checksums = {name: self._send_request(name, "prepare", job) for name, job in jobs.items()}
        if tolerance is not None:
            _check_agreement(checksums, tolerance)
        durations = {name: [] for name in jobs}
        for _ in range(round_count):
            for name in jobs:
                durations[name].append(self._send_request(name, "time", seconds_per_round))
        return {name: statistics.median(values) for name, values in durations.items()}

    def _send_request(self, name, command, payload):
        if name not in self._workers:
            self._workers[name] = _start_worker()
        process, connection = self._workers[name]
        psutil.Process(process.pid).resume()
        connection.send((command, payload))
        response = connection.recv()
        psutil.Process(process.pid).suspend()
        return response


def _start_worker():
    context = multiprocessing.get_context("spawn")
    parent_connection, child_connection = context.Pipe()
    process = context.Process(target=_handle_requests, args=(child_connection,))
    process.start()
    child_connection.close()
    return process, parent_connection


def _handle_requests(connection):
    warnings.simplefilter("ignore")
    function = None
    while True:
        command, payload = connection.recv()
        if command == "prepare":
            prepare, arguments = payload
            function = None  # Free the previous job's data before allocating the next.
            function = prepare(*arguments)
            connection.send(_compute_checksum(function()))  # This call is also the warm-up.
        else:
            connection.send(measure_median_seconds(function, payload))


def _compute_checksum(result):
    """Reduce an array, or `(cost, *gradients)`, to a few numbers. Return None for other results.

    Libraries order their weights differently, so arrays are compared by their L2 and L1 norms.
    """
    if isinstance(result, np.ndarray):
        return _compute_norms([result])
    if isinstance(result, tuple | list):
        cost, *gradients = result
        return [float(cost), *_compute_norms(gradients)]
    return None


def _compute_norms(arrays):
    values = np.concatenate([np.ravel(array) for array in arrays]).astype(float)
    return [np.sqrt(np.square(values).sum()), np.abs(values).sum()]


def _check_agreement(checksums, tolerance):
    reference_name, *other_names = checksums
    expected = checksums[reference_name]
    for name in other_names:
        if not np.allclose(expected, checksums[name], rtol=tolerance, atol=0):
            raise AssertionError(
                f"the checksum of {name}, {checksums[name]}, differs from that of "
                f"{reference_name}, {expected}, by more than tolerance={tolerance}"
            )


def compute_speedup(times):
    """Return the fastest peer's time divided by bpfast's."""
    return min(seconds for name, seconds in times.items() if name != "bpfast") / times["bpfast"]


def print_times(title, times, note=""):
    columns = "  ".join(f"{name} {1000 * seconds:.3g}" for name, seconds in times.items())
    print(f"{title:<58} {compute_speedup(times):5.2f}x   ms: {columns}  {note}", flush=True)


def print_speedup_summary(title, speedups):
    mean = statistics.geometric_mean(speedups)
    print(f"{title}: geometric mean {mean:.2f}x, minimum {min(speedups):.2f}x, n={len(speedups)}")
