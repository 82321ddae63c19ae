"""The CPU's peak FLOP/s: independent vector multiply-adds on every core, without memory access."""

import functools
import time

import numba
import numpy as np

from bpfast.kernels.threads import count_usable_cores
from bpfast.kernels.tiled.simd import VECTOR_BYTES, load_vector, store_vector

ACCUMULATOR_COUNT = 12  # Enough independent dependency chains to hide the multiply-add latency.
ITERATION_COUNT = 5_000_000


@numba.njit
def _run_multiply_adds(vectors, iteration_count):
    # Separate variables keep the accumulators in registers.
    x, y = load_vector(vectors, 12, 0), load_vector(vectors, 13, 0)
    a0, a1, a2 = load_vector(vectors, 0, 0), load_vector(vectors, 1, 0), load_vector(vectors, 2, 0)
    a3, a4, a5 = load_vector(vectors, 3, 0), load_vector(vectors, 4, 0), load_vector(vectors, 5, 0)
    a6, a7, a8 = load_vector(vectors, 6, 0), load_vector(vectors, 7, 0), load_vector(vectors, 8, 0)
    a9, a10 = load_vector(vectors, 9, 0), load_vector(vectors, 10, 0)
    a11 = load_vector(vectors, 11, 0)
    for _ in range(iteration_count):
        a0, a1, a2, a3 = a0 * x + y, a1 * x + y, a2 * x + y, a3 * x + y
        a4, a5, a6, a7 = a4 * x + y, a5 * x + y, a6 * x + y, a7 * x + y
        a8, a9, a10, a11 = a8 * x + y, a9 * x + y, a10 * x + y, a11 * x + y
    # The store prevents dead-code elimination of the loop.
    store_vector(vectors, 0, 0, a0 + a1 + a2 + a3 + a4 + a5 + a6 + a7 + a8 + a9 + a10 + a11)


@numba.njit(parallel=True)
def _run_on_all_cores(vectors_by_core, iteration_count):
    for core in numba.prange(len(vectors_by_core)):
        _run_multiply_adds(vectors_by_core[core], iteration_count)


@functools.cache
def measure_peak_flops(dtype):
    lane_count = VECTOR_BYTES // np.dtype(dtype).itemsize
    core_count = count_usable_cores()
    vectors_by_core = np.full((core_count, ACCUMULATOR_COUNT + 2, lane_count), 0.5, dtype)
    min_seconds = np.inf
    for _ in range(10):
        start_time = time.perf_counter()
        _run_on_all_cores(vectors_by_core, ITERATION_COUNT)
        min_seconds = min(min_seconds, time.perf_counter() - start_time)
    return 2 * ACCUMULATOR_COUNT * lane_count * ITERATION_COUNT * core_count / min_seconds
