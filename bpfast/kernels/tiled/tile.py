"""A tile of examples: views of its memory, and the loading of examples into it.

A tile's values have one row per unit and one column per example, like the exercise's column vectors
side by side. Vectorisation runs along the examples, so no layer's width needs padding.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numba
import numpy as np
from numba import types
from numba.core.ccallback import CFunc

from bpfast.kernels.compiling import compile_callback, jit_helper, jit_inline
from bpfast.kernels.tiled.arguments import ARGUMENTS_TYPE, LAYER_DTYPE, STRIP_DTYPE, KernelArguments
from bpfast.kernels.tiled.gemm import (
    INDEX_BYTES,
    PANEL_BYTES,
    ThreadContext,
    copy_matrix,
    get_gemm_state,
)
from bpfast.kernels.tiled.memory import (
    Pointer,
    advance_pointer,
    as_matrix,
    as_pointer,
    call_function,
    cast_like,
    create_record_accessor,
    get_row_pointer,
    get_submatrix,
    to_address,
)
from bpfast.kernels.tiled.simd import broadcast_scalar, get_lane_count, store_vector
from bpfast.system.buffers import CACHE_LINE

get_layer = create_record_accessor(LAYER_DTYPE)
get_strip = create_record_accessor(STRIP_DTYPE)

# The rows of `get_example_scalars`.
SCALAR_ROW_COUNT = 3
LOSS_ROW, SQUARED_NORM_ROW, WEIGHT_ROW = range(SCALAR_ROW_COUNT)


class Tile(NamedTuple):
    x: np.ndarray  # the inputs, one row per example
    values: np.ndarray  # everything else, one column per example
    start: int  # the position of the first example
    context: ThreadContext


@jit_inline
def get_unit_count(args: KernelArguments, layer: int) -> int:
    return get_layer(args.network.layers, layer).unit_count


@jit_inline
def _get_layer_rows(args: KernelArguments, tile: Tile, section_row: int, layer: int) -> np.ndarray:
    record = get_layer(args.network.layers, layer)
    return get_submatrix(
        tile.values, section_row + record.first_row, record.unit_count, 0, tile.values.shape[1]
    )


@jit_inline
def get_activations(args: KernelArguments, tile: Tile, layer: int) -> np.ndarray:
    return tile.x.T if layer == 0 else _get_layer_rows(args, tile, 0, layer)


@jit_inline
def get_deltas(args: KernelArguments, tile: Tile, layer: int) -> np.ndarray:
    return _get_layer_rows(args, tile, args.layout.deltas_row, layer)


@jit_inline
def get_dropout_mask(args: KernelArguments, tile: Tile, layer: int) -> np.ndarray:
    """Return the multipliers: 0 for a dropped unit, and `1 / (1 - dropout)` otherwise."""
    return _get_layer_rows(args, tile, args.layout.dropout_row, layer)


@jit_inline
def get_targets(args: KernelArguments, tile: Tile) -> np.ndarray:
    output_count = get_unit_count(args, args.network.output_layer)
    return get_submatrix(
        tile.values, args.layout.targets_row, output_count, 0, tile.values.shape[1]
    )


@jit_inline
def get_example_scalars(args: KernelArguments, tile: Tile) -> np.ndarray:
    return get_submatrix(
        tile.values, args.layout.scalars_row, SCALAR_ROW_COUNT, 0, tile.values.shape[1]
    )


@jit_inline
def get_layer_weights(args: KernelArguments, tile: Tile, layer: int) -> tuple[Pointer, np.ndarray]:
    """Return the biases that feed `layer`, and its Theta without the bias column."""
    record = get_layer(args.network.layers, layer)
    bias = advance_pointer(as_pointer(args.network.theta, tile.x), record.theta_offset)
    if layer == 1 and args.layout.has_row_major_theta:
        return bias, _get_row_major_theta(args, tile.context)
    weights, input_count = advance_pointer(bias, record.unit_count), get_unit_count(args, layer - 1)
    return bias, as_matrix(weights, record.unit_count, input_count, 1, record.unit_count)


@jit_inline
def create_thread_context(args: KernelArguments, memory: Pointer, worker: int) -> ThreadContext:
    """Set up `worker`'s memory: one cache line of GEMM state, the panel, then scratch memory."""
    layout = args.layout
    start = advance_pointer(memory, layout.contexts_offset + worker * layout.context_size)
    panel = as_pointer(to_address(start) + CACHE_LINE, memory)
    packed_a = to_address(advance_pointer(start, layout.packed_a_offset))
    get_gemm_state(to_address(start), 0).packed_a = packed_a if layout.packed_a_offset else 0
    return ThreadContext(args.gemm_function, panel, to_address(start))


@jit_inline
def get_scratch(context: ThreadContext) -> Pointer:
    return as_pointer(to_address(context.panel) + PANEL_BYTES, context.panel)


@jit_inline
def _get_row_major_theta(args: KernelArguments, context: ThreadContext) -> np.ndarray:
    unit_count, input_count = get_unit_count(args, 1), get_unit_count(args, 0)
    return as_matrix(get_scratch(context), unit_count, input_count, args.layout.input_stride, 1)


@jit_inline
def copy_row_major_theta(args: KernelArguments, context: ThreadContext) -> None:
    """Copy Theta1 row-major into `context` if enabled, so that step 1 need not transpose `X`."""
    if args.layout.has_row_major_theta:
        unit_count, input_count = get_unit_count(args, 1), get_unit_count(args, 0)
        weights = advance_pointer(as_pointer(args.network.theta, context.panel), unit_count)
        Theta = as_matrix(weights, unit_count, input_count, 1, unit_count)
        copy_matrix(_get_row_major_theta(args, context), Theta)


@jit_inline
def split_range(
    start: int, end: int, index: int, part_count: int, alignment: int
) -> tuple[int, int]:
    """Return part `index` of `part_count` near-equal subranges, cut at multiples of `alignment`."""
    group_count = (end - start + alignment - 1) // alignment
    part_start = start + group_count * index // part_count * alignment
    return part_start, min(end, start + group_count * (index + 1) // part_count * alignment)


@jit_helper
def get_tile(
    args: KernelArguments, memory: Pointer, slot: int, context: ThreadContext, start: int, end: int
) -> Tile:
    """Return a view of tile buffer `slot` for the positions `start` to `end`."""
    layout, samples, example_count = args.layout, args.samples, end - start
    # Sparse rows are never copied. For them, `x` is the buffer for the first layer's product.
    width = get_unit_count(args, 1 if args.sparse.row_offsets else 0)
    buffer = advance_pointer(memory, slot * layout.tile_size)
    x = as_matrix(buffer, example_count, width, layout.input_stride, 1)
    # The last rows are always copied, so that vector loads stay inside X.
    if samples.can_read_in_place and end + 2 * get_lane_count(memory) <= samples.row_count:
        first_row = advance_pointer(as_pointer(samples.X, memory), start * width)
        x = as_matrix(first_row, example_count, width, width, 1)
    values_start = advance_pointer(buffer, layout.tile_capacity * layout.input_stride)
    values = as_matrix(values_start, layout.dropout_row, example_count, layout.value_stride, 1)
    return Tile(x, values, start, context)


@jit_inline
def get_row_index(args: KernelArguments, position: int) -> int:
    row_indices = args.samples.row_indices
    return as_pointer(row_indices, np.int64)[position] if row_indices else position


def _convert_rows(args: KernelArguments, x: np.ndarray, X: Pointer, start: int) -> None:
    """Copy dense rows from position `start` into `x`: cast, scaled and clipped to their bounds."""
    samples, (example_count, input_count) = args.samples, x.shape
    shift, factor = as_pointer(samples.shift, np.float64), as_pointer(samples.factor, np.float64)
    lower, upper = as_pointer(samples.lower_bounds, x), as_pointer(samples.upper_bounds, x)
    feature_indices = as_pointer(samples.feature_indices, np.int64)
    for e in range(example_count):
        source = advance_pointer(X, get_row_index(args, start + e) * samples.column_count)
        destination = get_row_pointer(x, e)
        if samples.lower_bounds:
            for i in range(input_count):
                raw = source[feature_indices[i] if samples.feature_indices else i]
                value = cast_like((raw - shift[i]) * factor[i], x)
                value = lower[i] if value < lower[i] else value
                value = upper[i] if value > upper[i] else value
                # An infinite input becomes NaN, so that clipping hides only an overflow.
                destination[i] = value + cast_like(raw * 0, x)
        elif samples.shift:
            for i in range(input_count):
                destination[i] = (source[i] - shift[i]) * factor[i]
        else:
            for i in range(input_count):
                destination[i] = source[i]


@functools.cache
def compile_row_converter(dtype: np.dtype, source_dtype: np.dtype) -> CFunc:
    tile_type = types.Array(numba.from_dtype(dtype), 2, "A")
    source_type = types.CPointer(numba.from_dtype(source_dtype))
    argument_types = ARGUMENTS_TYPE, tile_type, source_type, types.int64
    return compile_callback(_convert_rows, f"{dtype}_{source_dtype}", argument_types)


@jit_helper
def load_tile(args: KernelArguments, tile: Tile, prefetch_position: int) -> None:
    """Load the tile's inputs, targets and sample weights.

    Later GEMM calls prefetch the inputs that start at `prefetch_position`.
    """
    samples, example_count = args.samples, len(tile.x)
    row_bytes, state = samples.row_bytes, get_gemm_state(tile.context.state, 0)
    state.prefetch_stride = args.layout.prefetch_stride_bytes
    state.X, state.row_bytes = samples.X, row_bytes
    state.prefetch_address = state.row_end = samples.X + prefetch_position * row_bytes
    state.next_index = state.indices_end = 0
    if samples.row_indices:
        prefetch_end = min(prefetch_position + example_count, args.schedule.end)
        state.next_index = samples.row_indices + INDEX_BYTES * prefetch_position
        state.indices_end = samples.row_indices + INDEX_BYTES * prefetch_end
    # Copy dense rows, unless `tile.x` is already a view of X.
    if row_bytes and to_address(get_row_pointer(tile.x, 0)) != samples.X + tile.start * row_bytes:
        call_function(samples.convert_function, (args, tile.x, samples.X, tile.start))

    y, scalars = get_targets(args, tile), get_example_scalars(args, tile)
    weights, output_count = get_row_pointer(scalars, WEIGHT_ROW), y.shape[0]
    lane_count = get_lane_count(y)
    if samples.labels:
        for k in range(output_count):
            for e in range(0, example_count, lane_count):
                store_vector(y, k, e, broadcast_scalar(y, 0))
        for e in range(example_count):
            label = as_pointer(samples.labels, np.int32)[get_row_index(args, tile.start + e)]
            get_row_pointer(y, label)[e] = 1
    elif samples.targets:
        for k in range(output_count):
            y_row, column = (
                get_row_pointer(y, k),
                advance_pointer(as_pointer(samples.targets, y), k),
            )
            for e in range(example_count):
                y_row[e] = column[get_row_index(args, tile.start + e) * output_count]
    if samples.weights:
        for e in range(example_count):
            weights[e] = as_pointer(samples.weights, y)[get_row_index(args, tile.start + e)]
    else:
        for e in range(0, example_count, lane_count):
            store_vector(scalars, WEIGHT_ROW, e, broadcast_scalar(y, 1))
    padding_count = -example_count & (lane_count - 1)
    for e in range(example_count, example_count + padding_count):
        weights[e] = 0  # the last vector's padding lanes must contribute nothing
