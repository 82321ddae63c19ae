"""General matrix multiplication (GEMM): cache-blocking loops around the micro-kernels."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numba
import numpy as np
from numba import types
from numba.core.ccallback import CFunc

from bpfast.kernels.compiling import compile_callback, jit_helper, jit_inline
from bpfast.kernels.tiled.memory import (
    Pointer,
    as_matrix,
    as_pointer,
    call_function,
    create_record_accessor,
    get_row_pointer,
    get_submatrix,
    to_address,
)
from bpfast.kernels.tiled.microkernels import (
    BLOCK_ROWS,
    BLOCK_VECTORS,
    DOT_COLUMNS,
    DOT_ROWS,
    get_max_block_rows,
    multiply_dot_block,
    multiply_indexed_block,
    multiply_outer_block,
    multiply_thin_block,
)
from bpfast.kernels.tiled.simd import (
    VECTOR_BYTES,
    broadcast_scalar,
    get_lane_count,
    is_all_zero,
    load_vector,
    store_vector,
    transpose_block,
)
from bpfast.system.buffers import CACHE_LINE

# A panel of B is PANEL_DEPTH rows by one block's width, so that it stays in the L1 cache.
PANEL_BYTES = 24 * 1024
PANEL_DEPTH = min(256, PANEL_BYTES // (BLOCK_VECTORS * VECTOR_BYTES))
# A packed block of A stays in the L2 cache. Packing is amortised only over a wide C.
PACKED_ROWS, PACKED_STRIDE = 144, PANEL_DEPTH + 16
MIN_PACKED_VECTORS = 8
# DOT_COLUMNS columns of B, this many vectors deep, stay in the L1 cache.
DOT_DEPTH_VECTORS = 32 * 1024 // (DOT_COLUMNS * VECTOR_BYTES)
INDEX_BYTES = 8
MAX_DOT_WIDTH = PANEL_BYTES // INDEX_BYTES  # dot products keep one index per column in the panel
ZERO_PROBE_ROWS = 6  # a panel is assumed dense if none of this many leading rows is zero

# The prefetching of the next tile's inputs, which continues across micro-kernel calls.
GEMM_STATE_DTYPE = np.dtype(
    [
        ("prefetch_address", np.int64),
        ("prefetch_stride", np.int64),  # bytes per micro-kernel iteration
        ("row_end", np.int64),  # for shuffled rows: the address at which to jump to the next row
        ("next_index", np.int64),  # the address of that row's index
        ("indices_end", np.int64),
        ("X", np.int64),
        ("row_bytes", np.int64),
        ("packed_a", np.int64),  # the address of the buffer for a block of a large A, or 0
    ]
)
get_gemm_state = create_record_accessor(GEMM_STATE_DTYPE)


class ThreadContext(NamedTuple):
    """The per-thread resources of `multiply_matrices`."""

    gemm_function: int  # the address of the result of `compile_gemm`
    panel: Pointer  # PANEL_BYTES of aligned scratch memory
    state: int  # the address of a GEMM_STATE_DTYPE record


@jit_inline
def _choose_block_size(remaining: int, max_size: int) -> int:
    """Return `max_size`, but split the last two blocks evenly to avoid a tiny remainder."""
    if remaining >= 2 * max_size:
        return max_size
    return (remaining + 1) >> 1 if remaining > max_size else remaining


@jit_helper
def copy_matrix(destination: np.ndarray, source: np.ndarray) -> None:
    """`destination[:] = source`, with no access outside them. `destination` has contiguous rows."""
    row_count, column_count = destination.shape
    lane_count = get_lane_count(destination)
    if column_count >= lane_count and source.strides[1] == source.itemsize:
        for i in range(row_count):
            for j in range(0, column_count, lane_count):
                left = min(j, column_count - lane_count)  # the last two vectors may overlap
                store_vector(destination, i, left, load_vector(source, i, left))
    elif column_count >= lane_count and row_count >= lane_count:
        for j in range(0, column_count, lane_count):
            left = min(j, column_count - lane_count)
            for i in range(0, row_count, lane_count):
                top = min(i, row_count - lane_count)
                transpose_block(destination, top, left, source.T, left, top)
    else:
        if row_count > column_count:  # make the inner loop the longer one, to reduce overhead
            destination, source = destination.T, source.T
            row_count, column_count = column_count, row_count
        for i in range(row_count):
            for j in range(column_count):
                destination[i, j] = source[i, j]


@jit_inline
def multiply_matrices(
    C: np.ndarray, A: np.ndarray, B: np.ndarray, accumulate: bool, context: ThreadContext
) -> None:
    """`C = A @ B`, or `C += A @ B` if `accumulate`.

    Each matrix has contiguous rows or contiguous columns. Access is in whole vectors, so C may be
    overwritten, and A and B read, up to the next multiple of the lane count along either axis.
    The values in that padding never affect the entries within `C.shape`.
    """
    call_function(context.gemm_function, (C, A, B, np.int64(accumulate), context))


@functools.cache
def compile_gemm(dtype: np.dtype) -> CFunc:
    """Compile GEMM, which is most of the machine code, as one callback that all drivers share."""
    item_type = numba.from_dtype(dtype)
    matrix_type = types.Array(item_type, 2, "A")
    context_type = types.NamedTuple(
        (types.int64, types.CPointer(item_type), types.int64), ThreadContext
    )
    return compile_callback(
        _dispatch_gemm, dtype.name, (*[matrix_type] * 3, types.int64, context_type)
    )


@jit_inline
def should_use_dot_products(row_count: int, depth: int, lane_count: int) -> bool:
    """Return whether a horizontal sum per entry of C costs less than transposing B."""
    return depth >= lane_count and row_count * lane_count <= 2 * depth


@jit_inline
def _advance_prefetch(context: ThreadContext, iteration_count: int) -> tuple[int, int]:
    """Return the prefetch address and stride for a micro-kernel call of `iteration_count`."""
    state = get_gemm_state(context.state, 0)
    if state.prefetch_address >= state.row_end and state.next_index < state.indices_end:
        row = as_pointer(state.next_index, np.int64)[0]
        state.prefetch_address = state.X + row * state.row_bytes
        state.row_end = state.prefetch_address + state.row_bytes
        state.next_index += INDEX_BYTES
    address = state.prefetch_address
    state.prefetch_address += iteration_count * state.prefetch_stride
    return address, state.prefetch_stride


def _dispatch_gemm(
    C: np.ndarray, A: np.ndarray, B: np.ndarray, accumulate: int, context: ThreadContext
) -> None:
    """Choose the axis to vectorise: the depth, the columns of C, or the rows of C."""
    if C.strides[1] != C.itemsize:
        C, A, B = C.T, B.T, A.T
    (row_count, depth), column_count, lane_count = A.shape, C.shape[1], get_lane_count(C)
    can_pack = get_gemm_state(context.state, 0).packed_a
    if (
        can_pack
        and row_count >= PACKED_ROWS // 2
        and column_count >= MIN_PACKED_VECTORS * lane_count
    ):
        _multiply_packed(C, A, B, accumulate, context)
    elif B.strides[1] != B.itemsize == A.strides[1] and should_use_dot_products(
        row_count, depth, lane_count
    ):
        _multiply_by_dot_products(C, A, B, accumulate, context)
    elif (
        4 * column_count <= lane_count <= row_count
        and A.strides[0] == A.itemsize
        and not accumulate
    ):
        _multiply_thin(C, A, B, context)
    else:
        # A NumPy boolean, because Numba would compile a specialisation for each literal.
        _multiply_by_panels(C, A, B, accumulate, context, is_packed=np.False_)


@jit_inline
def _are_rows_zero(B: np.ndarray, k: int) -> bool:
    """Return whether one vector of rows from `k` is zero in all DOT_COLUMNS columns of B."""
    magnitudes = broadcast_scalar(B, 0)
    for j in range(DOT_COLUMNS):
        magnitudes = magnitudes + abs(load_vector(B.T, j, k))
    return is_all_zero(magnitudes)


@jit_inline
def _trim_zero_rows(B: np.ndarray) -> tuple[int, int]:
    """Return the first row and the depth of B without leading and trailing zeros (image margins).

    Only whole iterations of the dot micro-kernel are dropped, so the sums are bitwise unchanged.
    """
    end, lane_count = B.shape[0], get_lane_count(B)
    while end >= 2 * lane_count and _are_rows_zero(B, end - lane_count):
        end -= lane_count
    start, next_start = 0, ((end - 1) & (lane_count - 1)) + 1  # the first iteration is partial
    while next_start + lane_count <= end and _are_rows_zero(B, start):
        start, next_start = next_start, next_start + lane_count
    return start, end - start


@jit_inline
def _multiply_by_dot_products(
    C: np.ndarray, A: np.ndarray, B: np.ndarray, accumulate: int, context: ThreadContext
) -> None:
    (row_count, depth), column_count, k = A.shape, C.shape[1], 0
    while k < depth:
        block_depth = _choose_block_size(depth - k, DOT_DEPTH_VECTORS * get_lane_count(C))
        for j in range(0, column_count, MAX_DOT_WIDTH):
            width = min(MAX_DOT_WIDTH, column_count - j)
            A_block = get_submatrix(A, 0, row_count, k, block_depth)
            B_block = get_submatrix(B, k, block_depth, j, width)
            C_block = get_submatrix(C, 0, row_count, j, width)
            _multiply_dot_panel(C_block, A_block, B_block, accumulate + k > 0, context)
        k += block_depth


@jit_inline
def _multiply_dot_panel(
    C: np.ndarray, A: np.ndarray, B: np.ndarray, accumulate: bool, context: ThreadContext
) -> None:
    (row_count, depth), i = A.shape, 0
    nonzero_ranges = as_pointer(to_address(context.panel), np.int64)
    while i < row_count:
        block_rows = _choose_block_size(row_count - i, DOT_ROWS)
        for j in range(0, C.shape[1], DOT_COLUMNS):
            if i == 0:
                columns = get_submatrix(B, 0, depth, j, DOT_COLUMNS)
                nonzero_ranges[j], nonzero_ranges[j + 1] = _trim_zero_rows(columns)
            k, block_depth = nonzero_ranges[j], nonzero_ranges[j + 1]
            C_block = get_submatrix(C, i, block_rows, j, DOT_COLUMNS)
            A_block = get_submatrix(A, i, block_rows, k, block_depth)
            address, stride = _advance_prefetch(context, block_depth // get_lane_count(C))
            B_block = get_submatrix(B, k, block_depth, j, DOT_COLUMNS)
            multiply_dot_block(C_block, A_block, B_block, 0, accumulate, address, stride, 0)
        i += block_rows


@jit_inline
def _multiply_thin(C: np.ndarray, A: np.ndarray, B: np.ndarray, context: ThreadContext) -> None:
    """Compute the transpose of C blockwise, since its few columns would leave most lanes idle."""
    (row_count, depth), column_count, lane_count, i = A.shape, C.shape[1], get_lane_count(C), 0
    while i < row_count:
        i = min(i, row_count - lane_count)  # the last two vectors may overlap
        vector_count = min((row_count - i) // lane_count, BLOCK_VECTORS)
        width = vector_count * lane_count
        transposed = as_matrix(context.panel, column_count, width, width, 1)
        address, stride = _advance_prefetch(context, depth)
        panel = get_submatrix(A.T, 0, depth, i, width)
        multiply_thin_block(transposed, B.T, panel, vector_count, False, address, stride, 0)
        for n in range(width):
            store_vector(C, i + n, 0, broadcast_scalar(C, 0))  # a delta's padding lanes must be 0
        for j in range(column_count):
            for n in range(width):
                C[i + n, j] = transposed[j, n]
        i += width


@jit_inline
def _multiply_packed(
    C: np.ndarray, A: np.ndarray, B: np.ndarray, accumulate: int, context: ThreadContext
) -> None:
    """BLIS-style blocking: pack each block of A into a buffer that stays in the L2 cache."""
    (row_count, depth), column_count = A.shape, C.shape[1]
    buffer = as_pointer(get_gemm_state(context.state, 0).packed_a, C)
    for k in range(0, depth, PANEL_DEPTH):
        block_depth, i = min(PANEL_DEPTH, depth - k), 0
        while i < row_count:
            block_rows = _choose_block_size(row_count - i, PACKED_ROWS)
            A_block = as_matrix(buffer, block_rows, block_depth, PACKED_STRIDE, 1)
            copy_matrix(A_block, get_submatrix(A, i, block_rows, k, block_depth))
            C_block = get_submatrix(C, i, block_rows, 0, column_count)
            B_block = get_submatrix(B, k, block_depth, 0, column_count)
            _multiply_by_panels(
                C_block, A_block, B_block, accumulate + k, context, is_packed=np.True_
            )
            i += block_rows


@jit_helper
def _find_nonzero_rows(panel: np.ndarray, row_indices: Pointer) -> int:
    """Write the indices of a full-width panel's non-zero rows, and return their count.

    Return `len(panel)` early if the first ZERO_PROBE_ROWS rows are all non-zero. In step 4 a row
    is a few pixels of one image, and a third of such rows are zero in the digits data set.
    """
    depth, count = len(panel), 0
    for k in range(depth):
        magnitudes = abs(load_vector(panel, k, 0))
        for vector in range(1, BLOCK_VECTORS):
            magnitudes = magnitudes + abs(load_vector(panel, k, vector * get_lane_count(panel)))
        row_indices[count] = k
        count += not is_all_zero(magnitudes)  # branchless
        if count == ZERO_PROBE_ROWS == k + 1:
            return depth
    return count


@jit_helper
def _multiply_by_panels(
    C: np.ndarray,
    A: np.ndarray,
    B: np.ndarray,
    accumulate: int,
    context: ThreadContext,
    is_packed: bool,
) -> None:
    """Multiply all of A by one L1-sized panel of B at a time. Any non-zero `accumulate` is true."""
    (row_count, depth), lane_count = A.shape, get_lane_count(C)
    total_vectors = (C.shape[1] + lane_count - 1) // lane_count
    for k in range(0, depth, PANEL_DEPTH):
        block_depth, first_vector = min(PANEL_DEPTH, depth - k), 0
        while first_vector < total_vectors:
            vector_count = _choose_block_size(total_vectors - first_vector, BLOCK_VECTORS)
            j, width, i = first_vector * lane_count, vector_count * lane_count, 0
            panel = get_submatrix(B, k, block_depth, j, width)
            row_indices, nonzero_depth = (
                as_pointer(to_address(context.panel), np.int64),
                block_depth,
            )
            if B.strides[1] != B.itemsize:
                padded_depth = (block_depth + lane_count - 1) // lane_count * lane_count
                panel = as_matrix(context.panel, padded_depth, width, width, 1)
                copy_matrix(panel, get_submatrix(B, k, padded_depth, j, width))
            elif (
                vector_count == BLOCK_VECTORS
                and row_count > 2 * BLOCK_ROWS
                and block_depth > 4 * ZERO_PROBE_ROWS
                and not is_packed
            ):
                nonzero_depth = _find_nonzero_rows(panel, row_indices)
            max_rows = get_max_block_rows(vector_count)
            if row_count > 2 * max_rows:  # balance the blocks: a short one stalls on FMA latency
                block_count = (row_count - 1) // max_rows + 1
                max_rows = (row_count - 1) // block_count + 1
            while i < row_count:
                block_rows = _choose_block_size(row_count - i, max_rows)
                C_block = get_submatrix(C, i, block_rows, j, width)
                A_block = get_submatrix(A, i, block_rows, k, block_depth)
                address, stride = _advance_prefetch(context, nonzero_depth)
                if is_packed:
                    address, stride = _get_panel_prefetch(B, j + width, width, i // max_rows)
                if nonzero_depth < block_depth:
                    multiply_indexed_block(
                        C_block,
                        get_submatrix(A, i, block_rows, k, nonzero_depth),
                        panel,
                        vector_count,
                        accumulate + k > 0,
                        address,
                        stride,
                        to_address(row_indices),
                    )
                else:
                    multiply_outer_block(
                        C_block,
                        A_block,
                        panel,
                        vector_count,
                        accumulate + k > 0,
                        address,
                        stride,
                        0,
                    )
                i += block_rows
            first_vector += vector_count


@jit_inline
def _get_panel_prefetch(B: np.ndarray, j: int, width: int, block_index: int) -> tuple[int, int]:
    """Return the address and stride with which a block prefetches the panel at column `j`.

    Each block covers one column of a column-major B, or one cache line per row otherwise.
    """
    start = to_address(get_row_pointer(B, 0)) + j * B.strides[1]
    if B.strides[1] != B.itemsize:
        return start + block_index * B.strides[1], B.itemsize if block_index < width else 0
    offset = block_index * CACHE_LINE
    return start + offset, B.strides[0] if offset <= width * B.itemsize else 0
