"""GEMM micro-kernels, emitted as LLVM IR. Each computes a block of C entirely in registers.

Contract
--------
`kernel(C, A, B, vector_count, accumulate, prefetch_address, prefetch_stride, row_indices)`
computes `C = A @ B`, or `C += A @ B` if `accumulate`.

Shapes
    `A.shape` is `(row_count, depth)`. The shapes of B and C are ignored: their width is
    `vector_count` whole vectors, or DOT_COLUMNS items for `multiply_dot_block`. Each kernel below
    lists the `(row_count, vector_count)` that it supports. With any other it does nothing, or
    runs the wrong case: nothing is checked.
Layout
    All three matrices have the same dtype, and need only their items' alignment. C has contiguous
    rows and overlaps neither A nor B. Each kernel states the strides that A and B need.
Memory access
    Exactly `row_count` rows of C are written, over that full width. They are read only if
    `accumulate`. B is read over the same width, so the caller pads both to it.
Rounding
    An outer-product kernel sums each entry from 0 in order of `k`, with a fused multiply-add where
    the CPU has one. The dot kernel sums each lane that way, and then adds the lanes pairwise.
    `accumulate` adds the old C last. So an entry does not depend on its position in the block.
Prefetching
    Iteration `n` of the loop over `depth` prefetches `prefetch_address + n * prefetch_stride`
    (in bytes) into the L2 cache. That address need not be valid.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature

from bpfast.kernels.compiling import get_python_function, intrinsic, jit_inline
from bpfast.kernels.tiled import simd
from bpfast.kernels.tiled.simd import I8, I32, I64, Lowering, MatrixCursor, Values
from bpfast.system.buffers import CACHE_LINE

# A block's accumulators, one row of B and one item of A must fit in the registers.
BLOCK_VECTORS = 4 if simd.REGISTER_COUNT == 32 else 2
BLOCK_ROWS = 6
NARROW_BLOCK_ROWS = 8  # a block with fewer vectors needs more rows to fill the FMA pipelines

# So must a dot block's accumulators and operands. With 32 registers, LLVM loads all operands first.
DOT_COLUMNS = min(4, simd.VECTOR_BYTES // 8)  # at most the lane count, in either dtype
DOT_ROWS = min(6, (32 - DOT_COLUMNS) // (DOT_COLUMNS + 1)) if simd.REGISTER_COUNT == 32 else 3

MAX_THIN_ROWS = simd.VECTOR_BYTES // 16  # a quarter of the float32 lanes
_CASE_RADIX = 16  # exceeds every row count, so that each block shape has a unique switch case


@jit_inline
def get_max_block_rows(vector_count: int) -> int:
    return NARROW_BLOCK_ROWS if vector_count <= BLOCK_VECTORS // 2 else BLOCK_ROWS


class _BlockEmitter(NamedTuple):
    """A micro-kernel's arguments as LLVM values, and the code that all micro-kernels share."""

    builder: ir.IRBuilder
    vector_type: ir.VectorType
    C: MatrixCursor
    A: MatrixCursor
    B: MatrixCursor
    depth: ir.Value
    accumulate: ir.Value
    prefetch_address: ir.Value
    prefetch_stride: ir.Value
    row_indices: ir.Value

    @contextmanager
    def emit_loop(self, iteration_count: ir.Value) -> Iterator[ir.Value]:
        builder = self.builder
        with cgutils.for_range(builder, iteration_count) as loop:
            offset = builder.mul(loop.index, self.prefetch_stride)
            simd.emit_prefetch(builder, builder.gep(self.prefetch_address, [offset]), level=2)
            yield loop.index
            latch = builder.block
        # If unrolled, LLVM hoists the next iteration's loads and spills the accumulators.
        module = builder.module
        loop_id = module.add_metadata([latch.name])  # its first operand must be itself
        loop_id.operands = (loop_id, module.add_metadata(["llvm.loop.unroll.disable"]))
        latch.terminator.set_metadata("llvm.loop", loop_id)

    def emit_load(self, address: ir.Value) -> ir.Value:
        return simd.emit_load(self.builder, address, self.vector_type)

    def allocate_accumulators(self, row_count: int, column_count: int) -> list[list[ir.Value]]:
        allocate_zero = partial(cgutils.alloca_once_value, self.builder, self.vector_type(None))
        return [[allocate_zero() for _ in range(column_count)] for _ in range(row_count)]

    def emit_multiply_add(self, a: ir.Value, b: ir.Value, accumulator: ir.Value) -> None:
        builder = self.builder
        result = simd.emit_elementwise(builder, "fmuladd", a, b, builder.load(accumulator))
        builder.store(result, accumulator)

    def emit_stores(self, results: list[tuple[ir.Value, ir.Value]]) -> None:
        """Store or accumulate each `(address in C, vector)` of `results`."""
        builder = self.builder
        with builder.if_else(self.accumulate) as (accumulate_branch, overwrite_branch):
            with accumulate_branch:
                for address, value in results:
                    previous = simd.emit_load(builder, address, value.type)
                    simd.emit_store(builder, address, builder.fadd(previous, value))
            with overwrite_branch:
                for address, value in results:
                    simd.emit_store(builder, address, value)


def _emit_outer_products(
    row_count: int, vector_count: int, block: _BlockEmitter, is_indexed: bool = False
) -> None:
    builder, vector_type, C, A, B = block.builder, block.vector_type, block.C, block.A, block.B
    accumulators = block.allocate_accumulators(row_count, vector_count)
    for row in range(row_count):
        for vector in range(0, vector_count, CACHE_LINE // simd.VECTOR_BYTES):
            simd.emit_prefetch(builder, C.emit_address(row, vector=vector), level=1)
    with block.emit_loop(block.depth) as index:
        k = builder.load(builder.gep(block.row_indices, [index])) if is_indexed else index
        b_row = [block.emit_load(B.emit_address(k, vector=n)) for n in range(vector_count)]
        for row in range(row_count):
            a = simd.emit_load(builder, A.emit_address(row, k), vector_type.element)
            for b, accumulator in zip(b_row, accumulators[row], strict=True):
                block.emit_multiply_add(
                    simd.emit_broadcast(builder, a, vector_type), b, accumulator
                )
    results = [
        (C.emit_address(row, vector=vector), builder.load(accumulators[row][vector]))
        for row in range(row_count)
        for vector in range(vector_count)
    ]
    block.emit_stores(results)


def _emit_dot_products(row_count: int, block: _BlockEmitter) -> None:
    builder, vector_type, C, A, B = block.builder, block.vector_type, block.C, block.A, block.B
    accumulators = block.allocate_accumulators(row_count, DOT_COLUMNS)
    lane_count = I64(vector_type.count)

    def emit_iteration(k: ir.Value, mask: ir.Value | None = None) -> None:
        a_vectors = []
        for row in range(row_count):
            a = block.emit_load(A.emit_address(row, k))
            a_vectors.append(a if mask is None else builder.select(mask, a, vector_type(None)))
        for column in range(DOT_COLUMNS):
            b = block.emit_load(B.emit_address(k, column))
            for row in range(row_count):
                block.emit_multiply_add(a_vectors[row], b, accumulators[row][column])

    # A masked first iteration handles the remainder of `depth`, so nothing is read past the end.
    iteration_count = builder.udiv(builder.sub(block.depth, I64(1)), lane_count)
    head_length = builder.sub(block.depth, builder.mul(iteration_count, lane_count))
    index_type = ir.VectorType(I32, vector_type.count)
    limits = simd.emit_broadcast(builder, builder.trunc(head_length, I32), index_type)
    emit_iteration(
        0, mask=builder.icmp_signed("<", index_type(list(range(vector_type.count))), limits)
    )
    with block.emit_loop(iteration_count) as index:
        emit_iteration(builder.add(head_length, builder.mul(index, lane_count)))
    sums = [
        simd.emit_horizontal_sums(builder, list(map(builder.load, row))) for row in accumulators
    ]
    block.emit_stores([(C.emit_address(row), sums[row]) for row in range(row_count)])


def _create_microkernel(
    emitters: dict[tuple[int, int], Callable[[_BlockEmitter], None]],
) -> Callable:
    """Return an intrinsic that switches at run time on the keys `(row_count, vector_count)`."""

    @intrinsic
    def multiply_block(
        _: Context,
        C: types.Type,
        A: types.Type,
        B: types.Type,
        vector_count: types.Type,
        accumulate: types.Type,
        prefetch_address: types.Type,
        prefetch_stride: types.Type,
        row_indices: types.Type,
    ) -> Lowering:
        def codegen(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values
        ) -> None:
            c, a, b = (
                MatrixCursor(context, builder, signature.args[n], values[n], row=0, column=0)
                for n in range(3)
            )
            vector_count, accumulate, prefetch_address, prefetch_stride, row_indices = values[3:]
            shape = context.make_array(A)(context, builder, values[1]).shape
            row_count, depth = cgutils.unpack_tuple(builder, shape)
            block = _BlockEmitter(
                builder=builder,
                vector_type=simd.get_vector_type(C.dtype),
                C=c,
                A=a,
                B=b,
                depth=depth,
                accumulate=accumulate,
                prefetch_address=builder.inttoptr(prefetch_address, I8.as_pointer()),
                prefetch_stride=prefetch_stride,
                row_indices=builder.inttoptr(row_indices, I64.as_pointer()),
            )
            exit_block = builder.append_basic_block()
            selector = builder.add(builder.mul(vector_count, I64(_CASE_RADIX)), row_count)
            switch = builder.switch(selector, exit_block)
            for (case_rows, case_vectors), emit_case in emitters.items():
                case_block = builder.append_basic_block()
                switch.add_case(I64(case_vectors * _CASE_RADIX + case_rows), case_block)
                builder.position_at_end(case_block)
                emit_case(block)
                builder.branch(exit_block)
            builder.position_at_end(exit_block)

        return types.void(C, A, B, types.int64, types.boolean, *[types.int64] * 3), codegen

    return multiply_block


# A sum of outer products, for up to BLOCK_VECTORS vectors and `get_max_block_rows` rows. B has
# contiguous rows. A is read one item at a time, so it may have any strides.
multiply_outer_block = _create_microkernel(
    {
        (row_count, vector_count): partial(_emit_outer_products, row_count, vector_count)
        for vector_count in range(1, BLOCK_VECTORS + 1)
        for row_count in range(1, get_python_function(get_max_block_rows)(vector_count) + 1)
    }
)

# The same, exactly BLOCK_VECTORS wide, summing only over the `k` in the int64 array at the address
# `row_indices`. `A.shape[1]` is that array's length. The other kernels ignore `row_indices`.
multiply_indexed_block = _create_microkernel(
    {
        (row_count, BLOCK_VECTORS): partial(
            _emit_outer_products, row_count, BLOCK_VECTORS, is_indexed=True
        )
        for row_count in range(1, BLOCK_ROWS + 1)
    }
)

# The same as `multiply_outer_block`, for up to MAX_THIN_ROWS rows.
multiply_thin_block = _create_microkernel(
    {
        (row_count, vector_count): partial(_emit_outer_products, row_count, vector_count)
        for vector_count in range(1, BLOCK_VECTORS + 1)
        for row_count in range(1, MAX_THIN_ROWS + 1)
    }
)

# Dot products, for up to DOT_ROWS rows, with `vector_count` 0. A has contiguous rows, B has
# contiguous columns, and `depth` is at least one vector.
multiply_dot_block = _create_microkernel(
    {(row_count, 0): partial(_emit_dot_products, row_count) for row_count in range(1, DOT_ROWS + 1)}
)
