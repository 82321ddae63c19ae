"""Access to Numba's thread pool, and the choice between parallel and serial execution.

GNU OpenMP kills a forked child, and the workqueue layer aborts under two Python threads. So only
one caller at a time runs `prange`, and other callers do the same work serially. The results are
bitwise identical either way.
"""

from __future__ import annotations

import functools
import math
import multiprocessing
import operator
import time
from collections.abc import Callable

import numba

from bpfast.errors import InputError, format_option
from bpfast.kernels.compiling import numba_config
from bpfast.system.forking import is_single_threaded, thread_pool_lock

# Less work (weight count times row count) than this does not amortise waking a thread.
MIN_MULTIPLY_ADDS_PER_THREAD = 50_000


@functools.cache
def count_usable_cores() -> int:
    """Return the core count, limited by a container's CPU quota and by NUMBA_NUM_THREADS."""
    from joblib import cpu_count

    return min(cpu_count(), numba_config.NUMBA_NUM_THREADS)


def choose_thread_count(threads: int | None, multiply_adds: float) -> int:
    """Return the thread count for `multiply_adds`: at most `threads`, or the cores if None."""
    if threads is not None and (not hasattr(threads, "__index__") or threads < 1):
        raise InputError(
            f"{format_option('threads')} must be an integer of at least 1, not {threads!r}"
        )
    useful_count = int(multiply_adds // MIN_MULTIPLY_ADDS_PER_THREAD)
    if useful_count < 2 or is_single_threaded.get():
        return 1
    return min(useful_count, count_usable_cores() if threads is None else operator.index(threads))


@functools.cache
def start_thread_pool() -> None:
    """Start Numba's threads, and undo its side effect of setting the process start method."""
    was_unset = multiprocessing.get_start_method(allow_none=True) is None
    numba.get_num_threads()
    if was_unset:
        multiprocessing.set_start_method(None, force=True)


def run_on_threads(threads: int, task: Callable[[int], None]) -> None:
    """Call `task(threads)` if the thread pool is available, and `task(1)` otherwise."""
    if threads == 1 or is_single_threaded.get() or not thread_pool_lock.acquire(blocking=False):
        task(1)
        return
    try:
        start_thread_pool()
        previous_count = numba.get_num_threads()
        thread_count = min(threads, numba_config.NUMBA_NUM_THREADS)
        if thread_count == previous_count:
            task(threads)
            return
        numba.set_num_threads(thread_count)
        try:
            task(threads)
        finally:
            numba.set_num_threads(previous_count)
    finally:
        thread_pool_lock.release()


class AdaptiveExecutor:
    """Runs a repeated task in parallel, and temporarily serially while parallel calls are slower.

    Under CPU contention, every barrier waits for the OS to reschedule a preempted thread. The
    slowdown score accumulates the excess of parallel over serial time, in units of a serial call.
    """

    MAX_SCORE_PER_CALL = 2  # so that a single stall cannot trigger the fallback
    MAX_SLOWDOWN_SCORE = 3  # above this, fall back to serial execution
    BACKOFF_FACTOR = 40  # seconds of serial execution per excess second, ignoring the worst call
    MAX_BACKOFF_SECONDS = 5.0

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._call_count = 0
        self._min_parallel_seconds = self._min_serial_seconds = math.inf  # per unit of `size`
        self._slowdown_score = self._excess_seconds = self._max_excess_seconds = 0.0
        self._serial_backoff_seconds = 0.0

    def run_task(self, task: Callable[[int], None], size: float = 1.0) -> None:
        """Call `task(thread_count)`, whose duration must be proportional to `size`."""
        if self.threads == 1:
            task(1)
            return
        self._call_count += 1
        # Time one serial call, late enough that it adds little to the total.
        is_serial_probe = self._call_count == self.threads**2 + 1
        is_serial = self._serial_backoff_seconds > 0 or is_serial_probe
        start_time = time.perf_counter()
        run_on_threads(1 if is_serial else self.threads, task)
        seconds = time.perf_counter() - start_time
        if is_serial:
            self._min_serial_seconds = min(self._min_serial_seconds, seconds / size)
            self._serial_backoff_seconds -= seconds
            return

        self._min_parallel_seconds = min(self._min_parallel_seconds, seconds / size)
        serial_seconds = size * min(
            self._min_serial_seconds, self.threads * self._min_parallel_seconds
        )
        self._slowdown_score += min(seconds / serial_seconds - 1, self.MAX_SCORE_PER_CALL)
        self._excess_seconds += seconds - serial_seconds
        self._max_excess_seconds = max(self._max_excess_seconds, seconds - serial_seconds)
        if self._slowdown_score > self.MAX_SLOWDOWN_SCORE:
            backoff = self.BACKOFF_FACTOR * (self._excess_seconds - self._max_excess_seconds)
            self._serial_backoff_seconds = min(backoff, self.MAX_BACKOFF_SECONDS)
        if not 0 < self._slowdown_score <= self.MAX_SLOWDOWN_SCORE:
            self._slowdown_score = self._excess_seconds = self._max_excess_seconds = 0.0
