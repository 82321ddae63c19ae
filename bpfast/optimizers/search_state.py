"""A line-search method's state: a record of scalars, and a matrix `V` with one vector per row.

The algorithm is compiled functions of these two, so Python and `prange` run identical code.
"""

from __future__ import annotations

import ctypes
from ctypes import c_double, c_int64

import numpy as np

from bpfast.kernels.compiling import jit_helper, jit_inline
from bpfast.kernels.tiled.memory import as_matrix, as_pointer, create_record_accessor
from bpfast.kernels.tiled.simd import (
    broadcast_scalar,
    get_lane_count,
    load_vector,
    reduce_add,
    store_vector,
)

# The rows of V. They are NumPy integers because Numba compiles a specialisation per literal int.
SHARED_ROW_COUNT = 8  # a method's own rows follow these
_ROWS: list = list(np.arange(SHARED_ROW_COUNT))
POINT, GRADIENT, DIRECTION, TRIAL, TRIAL_GRADIENT, LOW_GRADIENT = _ROWS[:6]
THETA, THETA_GRADIENT = _ROWS[6:]  # these two are in the objective's dtype
ROW_MULTIPLE = 16  # each row is zero-padded to a multiple of this
METHOD_SCALAR_COUNT = 2 * ROW_MULTIPLE  # the method's own scalars, after the last row


class SearchState(ctypes.Structure):
    """Arrays and functions are stored as integer addresses."""

    __slots__ = ()
    _fields_ = (
        # Constant during a run
        ("vectors", c_int64),  # V
        ("row_count", c_int64),
        ("row_stride", c_int64),
        ("weight_count", c_int64),
        ("is_float32", c_int64),  # whether the objective's dtype is; V is always float64
        ("direction_function", c_int64),
        ("advance_function", c_int64),
        ("layer_sizes", c_int64),
        ("centred_layer_count", c_int64),
        ("input_means", c_int64),
        ("sufficient_decrease", c_double),  # Wolfe's c1
        ("curvature", c_double),  # Wolfe's c2
        ("gtol", c_double),
        # For a fit that runs entirely in compiled code. The first five match `StoppingCriteria`.
        ("max_iterations", c_int64),
        ("window", c_int64),
        ("max_evaluations", c_double),
        ("ftol", c_double),
        ("min_cost_scale", c_double),
        ("pass_table", c_int64),
        ("cost_history", c_int64),
        ("loss_scale", c_double),
        ("weight_decay", c_double),
        # The best point so far. Checkpoints store the fields from here on, in this order.
        ("iterations", c_int64),
        ("evaluation_count", c_int64),
        ("stop_code", c_int64),
        ("iterations_since_restart", c_int64),
        ("cost", c_double),
        ("slope", c_double),  # the directional derivative along DIRECTION
        # The current line search: the trial step, the lowest-cost step, and the bracket's other end
        ("trial_count", c_int64),
        ("is_bracketed", c_int64),
        ("step", c_double),
        ("trial_cost", c_double),
        ("trial_slope", c_double),
        ("low_step", c_double),
        ("low_cost", c_double),
        ("low_slope", c_double),
        ("high_step", c_double),
        ("high_cost", c_double),
        ("high_slope", c_double),
    )


_FIELD_NAMES = [name for name, *_ in SearchState._fields_]
MUTABLE_FIELDS = _FIELD_NAMES[_FIELD_NAMES.index("iterations") :]
get_search_state = create_record_accessor(np.dtype(SearchState))


@jit_inline
def get_vectors(search: SearchState) -> np.ndarray:
    start = as_pointer(search.vectors, np.float64)
    return as_matrix(start, search.row_count, search.row_stride, search.row_stride, 1)


@jit_helper
def combine_rows(
    V: np.ndarray, out: int, a: float, x: int, b: float, y: int, dot_row: int
) -> float:
    """Set `V[out] = a * V[x] + b * V[y]`, and return its dot product with `V[dot_row]`.

    BLAS would multithread these, which changes the rounding and competes with the kernel's threads.
    """
    lane_count, even, odd = get_lane_count(V), broadcast_scalar(V, 0), broadcast_scalar(V, 0)
    for n in range(0, V.shape[1], 2 * lane_count):
        first = a * load_vector(V, x, n) + b * load_vector(V, y, n)
        second = a * load_vector(V, x, n + lane_count) + b * load_vector(V, y, n + lane_count)
        store_vector(V, out, n, first)
        store_vector(V, out, n + lane_count, second)
        even = even + first * load_vector(V, dot_row, n)
        odd = odd + second * load_vector(V, dot_row, n + lane_count)
    return reduce_add(even + odd)
