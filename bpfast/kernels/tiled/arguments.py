"""The records that Python fills in and compiled code reads.

Sizes are run-time values, never types, so a new network shape needs no compilation. Arrays and
functions are stored as integer addresses, and 0 means absent. Offsets, sizes and strides count
items unless their name says bytes. `__slots__` makes assigning to a misspelt field an error.
"""

from __future__ import annotations

import ctypes
from ctypes import c_double, c_int64

import numba
import numpy as np

# Layer 0 is the input layer.
LAYER_DTYPE = np.dtype(
    [
        ("unit_count", np.int64),
        ("theta_offset", np.int64),  # of the weight matrix that feeds this layer
        ("first_row", np.int64),  # within a tile's activations, deltas or dropout mask
    ]
)

# A strip is a range of columns of one layer's Theta, contiguous in `theta`. It is the unit of
# work in steps 4 and 5.
STRIP_DTYPE = np.dtype(
    [
        ("layer", np.int64),
        ("first_input", np.int64),  # the strip that starts at input 0 also holds the biases
        ("input_count", np.int64),
        ("start", np.int64),  # its offset in an accumulator: first the biases, then the weights
        ("weights_start", np.int64),
        ("end", np.int64),
        ("unit_stride", np.int64),  # one of the two strides is 1, and that axis is vectorised
        ("input_stride", np.int64),
        ("work_fraction", np.float64),  # its midpoint in the total work, 0 to 1: selects a worker
    ]
)
Strip = np.record  # annotates a record of STRIP_DTYPE


class NetworkArguments(ctypes.Structure):
    """The architecture and the weights."""

    __slots__ = ()
    _fields_ = (
        ("layers", c_int64),  # array of LAYER_DTYPE
        ("output_layer", c_int64),  # its index
        ("strips", c_int64),  # array of STRIP_DTYPE
        ("strip_count", c_int64),
        ("activation", c_int64),
        ("output_activation", c_int64),
        ("theta", c_int64),
    )


class SampleArguments(ctypes.Structure):
    """The examples. A position is an index into `row_indices`, or into `X` if that is absent."""

    __slots__ = ()
    _fields_ = (
        ("X", c_int64),  # dense rows, or the CSR values
        ("row_count", c_int64),
        ("column_count", c_int64),
        ("row_bytes", c_int64),  # 0 for sparse rows
        ("convert_function", c_int64),  # copies rows of `X` into a tile
        ("can_read_in_place", c_int64),  # whether GEMM may read `X` without that copy
        ("shift", c_int64),
        ("factor", c_int64),
        ("feature_indices", c_int64),  # the column of `X` for each input
        ("lower_bounds", c_int64),
        ("upper_bounds", c_int64),
        ("labels", c_int64),
        ("targets", c_int64),
        ("weights", c_int64),
        ("row_indices", c_int64),
    )


class SparseArguments(ctypes.Structure):
    """CSR rows and their buffers. See `sparse.py`."""

    __slots__ = ()
    _fields_ = (
        ("row_offsets", c_int64),  # absent for dense rows
        ("column_indices", c_int64),
        ("values", c_int64),
        ("baseline", c_int64),  # the all-zero row after scaling
        ("baseline_products", c_int64),  # each column block's term of `Theta1 * baseline`
        ("squared_norms", c_int64),
        ("max_row_length", c_int64),
        ("selected_entries", c_int64),  # per worker: scratch for the indices of a row's non-zeros
        ("first_layer_deltas", c_int64),  # one row per position
        ("first_layer_Delta", c_int64),  # in `theta`'s order; all zero between steps
        ("block_penalties", c_int64),  # each column block's λ term
        ("forward_function", c_int64),
        ("gradient_function", c_int64),
    )


class LayoutArguments(ctypes.Structure):
    """The workspace's memory: all the tiles, then one `ThreadContext` per worker.

    A tile holds its inputs (one row per example), then its values (one column per example).
    """

    __slots__ = ()
    _fields_ = (
        ("tile_capacity", c_int64),  # in examples
        ("input_stride", c_int64),
        ("value_stride", c_int64),
        # The first row of each section of a tile's values. The activations start at row 0.
        ("scalars_row", c_int64),  # loss, squared gradient norm and sample weight
        ("deltas_row", c_int64),
        ("targets_row", c_int64),
        ("dropout_row", c_int64),
        ("tile_size", c_int64),
        ("contexts_offset", c_int64),
        ("context_size", c_int64),
        ("packed_a_offset", c_int64),  # of GEMM's packing buffer in a context, or 0 for none
        ("prefetch_stride_bytes", c_int64),
        ("has_row_major_theta", c_int64),  # whether each context holds a row-major copy of Theta1
        # A separate array for the Gauss-Newton and input-Jacobian drivers: one matrix per worker
        ("work_matrices", c_int64),
        ("work_matrix_rows", c_int64),
    )


class ScheduleArguments(ctypes.Structure):
    """The positions of the current call, and their distribution over the workers."""

    __slots__ = ()
    _fields_ = (
        ("start", c_int64),
        ("end", c_int64),
        ("chunk_count", c_int64),
        ("claims", c_int64),  # per chunk: the last `call_id` in which a worker claimed it
        ("call_id", c_int64),
    )


class GradientArguments(ctypes.Structure):
    """The buffers and coefficients of steps 4 and 5."""

    __slots__ = ()
    _fields_ = (
        ("accumulators", c_int64),  # one Delta per chunk or tile
        ("accumulator_size", c_int64),
        ("output", c_int64),
        ("loss_scale", c_double),  # 1/m
        ("weight_decay", c_double),  # λ/m
        ("cost_terms", c_int64),  # one λ term per strip, then one loss per chunk
    )


class PerExampleArguments(ctypes.Structure):
    """Outputs with one row per example."""

    __slots__ = ()
    _fields_ = (
        ("output", c_int64),  # receives `row_count` rows of each tile's values, transposed
        ("first_row", c_int64),
        ("row_count", c_int64),
        ("input_jacobian", c_int64),
    )


class GaussNewtonArguments(ctypes.Structure):
    """See `gauss_newton.py`. A work matrix holds a tile's factors, then their pair products."""

    __slots__ = ()
    _fields_ = (
        ("blocks", c_int64),  # array of BLOCK_DTYPE
        ("block_count", c_int64),
        ("pairs", c_int64),
        ("factor_row_count", c_int64),
        ("accumulators", c_int64),  # one per chunk
        ("accumulator_size", c_int64),
    )


class MinibatchArguments(ctypes.Structure):
    """The optimiser's update rule and state, and dropout."""

    __slots__ = ()
    _fields_ = (
        ("batch_size", c_int64),
        ("lam", c_double),
        ("update_function", c_int64),
        ("learning_rate", c_double),
        ("update_count", c_int64),  # batches processed before this call
        ("hyperparameters", c_int64),
        ("moments", c_int64),
        ("moment_stride", c_int64),
        ("dropout", c_double),
        ("dropout_seed", c_int64),
    )


class KernelArguments(ctypes.Structure):
    """One contiguous block. Reading a nested field compiles to one load at a constant offset."""

    __slots__ = ()
    _fields_ = (
        ("gemm_function", c_int64),
        ("network", NetworkArguments),
        ("samples", SampleArguments),
        ("sparse", SparseArguments),
        ("layout", LayoutArguments),
        ("schedule", ScheduleArguments),
        ("gradient", GradientArguments),
        ("per_example", PerExampleArguments),
        ("gauss_newton", GaussNewtonArguments),
        ("minibatch", MinibatchArguments),
    )


ARGUMENTS_DTYPE = np.dtype(KernelArguments)
ARGUMENTS_TYPE = numba.from_dtype(ARGUMENTS_DTYPE)
