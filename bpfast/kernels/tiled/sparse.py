"""The first layer's steps 1, 4 and 5 for sparse rows. Everything else is as for dense rows.

A scaled row is `baseline`, the scaled all-zero row, plus offsets at its non-zeros.
`Theta1 * baseline` is the same for every example, so it is precomputed and added like a bias. The
columns are split into COLUMN_BLOCK_COUNT blocks by index alone, and each block belongs to one
worker, so no sum depends on the worker count.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numba
import numpy as np
from numba import types
from numba.core.ccallback import CFunc

from bpfast.arrays.samples import SampleView
from bpfast.kernels.compiling import compile_callback, jit_helper, jit_inline
from bpfast.kernels.tiled.arguments import ARGUMENTS_TYPE, KernelArguments
from bpfast.kernels.tiled.memory import (
    Pointer,
    advance_pointer,
    as_matrix,
    as_pointer,
    call_function,
    cast_like,
    get_row_pointer,
)
from bpfast.kernels.tiled.simd import (
    VECTOR_BYTES,
    flush_denormals,
    get_lane_count,
    load_vector,
    prefetch_cache_line,
    restore_float_mode,
    store_vector,
)
from bpfast.kernels.tiled.steps import sum_squares
from bpfast.kernels.tiled.tile import get_row_index, get_unit_count
from bpfast.system.buffers import CACHE_LINE

COLUMN_BLOCK_COUNT = 64
PREFETCH_DISTANCE = 6  # in non-zeros
UPDATE_SEGMENT_SIZE = 1024  # weights that go through step 5 and the update together


class SparseRows(NamedTuple):
    """A scaled CSR matrix in the compute dtype. The fields match those of `SparseArguments`."""

    row_offsets: np.ndarray
    column_indices: np.ndarray
    values: np.ndarray
    baseline: np.ndarray | None

    @classmethod
    def from_samples(cls, samples: SampleView) -> SparseRows:
        X, baseline = samples.X, None
        assert not isinstance(X, np.ndarray)
        values = X.data
        if (scaling := samples.scaling) is not None:
            zero_row = np.zeros(X.shape[1])
            if (bounds := samples.bounds) is not None:
                zero_row = zero_row.clip(*bounds)
                values = values.clip(bounds.low[X.indices], bounds.high[X.indices])
                values = values - zero_row[X.indices]
            values, baseline = values * scaling.factor[X.indices], scaling.transform(zero_row)
        return cls(
            row_offsets=np.ascontiguousarray(X.indptr, np.int64),
            column_indices=np.ascontiguousarray(X.indices, np.int32),
            values=np.ascontiguousarray(values, samples.dtype),
            baseline=baseline.astype(samples.dtype)
            if baseline is not None and baseline.any()
            else None,
        )

    def compute_squared_norms(self) -> np.ndarray:
        """Return the squared Euclidean norm of each scaled row, including `baseline`."""
        values, row_count = self.values, len(self.row_offsets) - 1
        if self.baseline is None:
            terms, baseline_squared = values * values, 0.0
        else:
            terms = values * (values + 2 * self.baseline[self.column_indices])
            baseline_squared = np.square(self.baseline).sum()
        row_indices = np.repeat(np.arange(row_count), np.diff(self.row_offsets))
        sums = np.bincount(row_indices, weights=terms, minlength=row_count)
        return (sums + baseline_squared).astype(values.dtype)


@jit_helper
def _add_scaled(destination: Pointer, factor: float, source: Pointer, count: int) -> None:
    """`destination += factor * source` (AXPY), with no access past `count` items."""
    vectorised_count = count & -get_lane_count(destination)
    sums, terms = as_matrix(destination, 1, count, count, 1), as_matrix(source, 1, count, count, 1)
    for n in range(0, vectorised_count, get_lane_count(destination)):
        store_vector(sums, 0, n, load_vector(sums, 0, n) + factor * load_vector(terms, 0, n))
    for n in range(vectorised_count, count):
        destination[n] += factor * source[n]


@jit_inline
def _prefetch_column(column: Pointer, count: int) -> None:
    for n in range(0, count, CACHE_LINE * get_lane_count(column) // VECTOR_BYTES):
        prefetch_cache_line(advance_pointer(column, n))


def _multiply_first_layer(args: KernelArguments, z: np.ndarray, start: int) -> None:
    """Step 1.  z = Theta1 * x,  without the bias: one row per example from position `start`."""
    sparse, (example_count, unit_count) = args.sparse, z.shape
    row_offsets = as_pointer(sparse.row_offsets, np.int64)
    columns, values = as_pointer(sparse.column_indices, np.int32), as_pointer(sparse.values, z)
    Theta = advance_pointer(as_pointer(args.network.theta, z), unit_count)
    # Row 0 holds `Theta1 * baseline` for the other rows to copy, so it is computed last.
    baseline_z = get_row_pointer(z, 0)
    for j in range(unit_count):
        baseline_z[j] = 0
    if sparse.baseline:
        for block in range(COLUMN_BLOCK_COUNT):
            _add_scaled(
                baseline_z,
                cast_like(1, z),
                _get_baseline_product(args, baseline_z, block),
                unit_count,
            )
    for e in range(example_count - 1, -1, -1):
        row, z_row = get_row_index(args, start + e), get_row_pointer(z, e)
        for j in range(unit_count):
            z_row[j] = baseline_z[j]
        for entry in range(row_offsets[row], row_offsets[row + 1]):
            if entry + PREFETCH_DISTANCE < row_offsets[row + 1]:
                prefetch_offset = columns[entry + PREFETCH_DISTANCE] * unit_count
                _prefetch_column(advance_pointer(Theta, prefetch_offset), unit_count)
            Theta_column = advance_pointer(Theta, columns[entry] * unit_count)
            _add_scaled(z_row, values[entry], Theta_column, unit_count)


def _compute_first_layer_gradient(
    args: KernelArguments,
    scratch: Pointer,
    start: int,
    end: int,
    worker: int,
    worker_count: int,
    loss_scale: float,
    weight_decay: float,
    update_number: int,
) -> None:
    """Steps 4 and 5 for `worker`'s columns, from the deltas of the positions `start` to `end`.

    If `update_number` is 0, the gradient goes to `args.gradient.output`. Otherwise it goes to the
    optimiser's update function.
    """
    sparse, unit_count, stride = args.sparse, get_unit_count(args, 1), args.layout.input_stride
    Delta, values = (
        as_pointer(sparse.first_layer_Delta, scratch),
        as_pointer(sparse.values, scratch),
    )
    row_offsets = as_pointer(sparse.row_offsets, np.int64)
    columns = as_pointer(sparse.column_indices, np.int32)
    entries = advance_pointer(
        as_pointer(sparse.selected_entries, np.int64), worker * (sparse.max_row_length + 1)
    )
    start_block = COLUMN_BLOCK_COUNT * worker // worker_count
    end_block = COLUMN_BLOCK_COUNT * (worker + 1) // worker_count
    start_column = _get_first_column(args, start_block)
    end_column = _get_first_column(args, end_block)

    # Step 4, for the non-zeros. The baseline's term needs only the sum of the deltas.
    delta_sum = scratch
    for j in range(unit_count):
        delta_sum[j] = 0
    for position in range(start, end):
        delta = advance_pointer(
            as_pointer(sparse.first_layer_deltas, scratch), (position - start) * stride
        )
        row, entry_count = get_row_index(args, position), 0
        _add_scaled(delta_sum, cast_like(1, values), delta, unit_count)
        for entry in range(row_offsets[row], row_offsets[row + 1]):
            entries[entry_count] = entry  # branchless: a branch would often be mispredicted
            entry_count += (columns[entry] >= start_column) & (columns[entry] < end_column)
        for n in range(entry_count):
            if n + PREFETCH_DISTANCE < entry_count:
                prefetch_offset = columns[entries[n + PREFETCH_DISTANCE]] * unit_count
                _prefetch_column(advance_pointer(Delta, prefetch_offset), unit_count)
            Delta_column = advance_pointer(Delta, columns[entries[n]] * unit_count)
            _add_scaled(Delta_column, values[entries[n]], delta, unit_count)

    # Step 5, one segment of columns at a time.
    theta = advance_pointer(as_pointer(args.network.theta, values), unit_count)
    segment_columns = UPDATE_SEGMENT_SIZE // unit_count + 1
    for block in range(start_block, end_block):
        squared_weights, block_end = 0.0, _get_first_column(args, block + 1)
        for column in range(_get_first_column(args, block), block_end, segment_columns):
            column_count = min(segment_columns, block_end - column)
            offset, weight_count = column * unit_count, column_count * unit_count
            sums, weights = advance_pointer(Delta, offset), advance_pointer(theta, offset)
            if sparse.baseline:
                for i in range(column_count):
                    factor = as_pointer(sparse.baseline, values)[column + i]
                    _add_scaled(
                        advance_pointer(sums, i * unit_count), factor, delta_sum, unit_count
                    )
            theta_offset = unit_count + offset  # the biases come first
            if update_number:
                gradient = advance_pointer(scratch, stride)
            else:
                gradient = advance_pointer(as_pointer(args.gradient.output, values), theta_offset)
            scale, decay = cast_like(loss_scale, values), cast_like(weight_decay, values)
            for n in range(weight_count):
                gradient[n] = scale * sums[n] + decay * weights[n]
                sums[n] = 0
            squared_weights += sum_squares(weights, weight_count)
            if update_number:
                call_function(
                    args.minibatch.update_function,
                    (args, gradient, theta_offset, weight_count, update_number),
                )
        penalties = as_pointer(sparse.block_penalties, np.float64)
        if update_number:
            penalties[block] = weight_decay / 2 * squared_weights * (end - start) + penalties[block]
            if sparse.baseline:
                _update_baseline_product(args, values, block)
        else:
            penalties[block] = weight_decay / 2 * squared_weights


@jit_inline
def _get_first_column(args: KernelArguments, block: int) -> int:
    return get_unit_count(args, 0) * block // COLUMN_BLOCK_COUNT


@jit_inline
def _get_baseline_product(args: KernelArguments, like: Pointer, block: int) -> Pointer:
    products = as_pointer(args.sparse.baseline_products, like)
    return advance_pointer(products, block * args.layout.input_stride)


@jit_helper
def _update_baseline_product(args: KernelArguments, like: Pointer, block: int) -> None:
    """Recompute `block`'s term of `Theta1 * baseline`. `like` only supplies the dtype."""
    unit_count, product = get_unit_count(args, 1), _get_baseline_product(args, like, block)
    for j in range(unit_count):
        product[j] = 0
    for i in range(_get_first_column(args, block), _get_first_column(args, block + 1)):
        Theta_column = advance_pointer(as_pointer(args.network.theta, like), (1 + i) * unit_count)
        _add_scaled(product, as_pointer(args.sparse.baseline, like)[i], Theta_column, unit_count)


def run_baseline_products(
    args: KernelArguments,
    memory: Pointer,
    start_stage: int,
    end_stage: int,
    worker: int,
    worker_count: int,
) -> None:
    """A driver that computes each column block's term of `Theta1 * baseline`."""
    float_mode = flush_denormals()
    start_block = COLUMN_BLOCK_COUNT * worker // worker_count
    for block in range(start_block, COLUMN_BLOCK_COUNT * (worker + 1) // worker_count):
        _update_baseline_product(args, memory, block)
    restore_float_mode(float_mode)


@functools.cache
def compile_forward_function(dtype: np.dtype) -> CFunc:
    argument_types = ARGUMENTS_TYPE, types.Array(numba.from_dtype(dtype), 2, "A"), types.int64
    return compile_callback(_multiply_first_layer, dtype.name, argument_types)


@functools.cache
def compile_gradient_function(dtype: np.dtype) -> CFunc:
    scratch_type = types.CPointer(numba.from_dtype(dtype))
    scalar_types = *[types.int64] * 4, types.float64, types.float64, types.int64
    return compile_callback(
        _compute_first_layer_gradient, dtype.name, (ARGUMENTS_TYPE, scratch_type, *scalar_types)
    )
