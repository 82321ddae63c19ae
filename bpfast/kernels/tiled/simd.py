"""Explicit SIMD vectors for Numba. This is the only module that detects the hardware.

A `Vector` is one register of float32 or float64 lanes. It supports `+ - * /`, `<`, `>` and `abs`.
A scalar operand is cast to the vector's dtype and broadcast. There are no bounds checks: the last
vector of a row extends past its end, so rows are padded to whole vectors.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Context, Signature
from numba.extending import lower_builtin, models, register_model, type_callable

from bpfast.kernels.compiling import get_compilation_target, intrinsic

_triple, _, _features = get_compilation_target()
_IS_X86 = _triple.startswith("x86_64")
_feature_flags = set(_features.split(","))

if "+avx512f" in _feature_flags:
    VECTOR_BYTES, REGISTER_COUNT = 64, 32
elif "+avx" in _feature_flags:
    VECTOR_BYTES, REGISTER_COUNT = 32, 16
else:  # SSE2, or NEON
    VECTOR_BYTES, REGISTER_COUNT = 16, 16 if _IS_X86 else 32

VectorValue = np.ndarray  # annotates a value of the Numba type `Vector`
Values = Sequence[ir.Value]
Lowering = tuple[Signature, Callable]  # an intrinsic's signature and code generator

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)

_MXCSR_FLUSH_TO_ZERO, _MXCSR_DENORMALS_ARE_ZERO = 0x8000, 0x0040


class Vector(types.Type):
    def __init__(self, dtype: types.Float) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


class Mask(types.Type):
    """The per-lane result of comparing two vectors."""

    def __init__(self, dtype: types.Float) -> None:
        self.dtype = dtype
        super().__init__(f"Mask({dtype})")


def count_dtype_lanes(dtype: types.Float) -> int:
    return VECTOR_BYTES * 8 // dtype.bitwidth


def get_vector_type(dtype: types.Float) -> ir.VectorType:
    scalar = ir.DoubleType() if dtype.bitwidth == 64 else ir.FloatType()
    return ir.VectorType(scalar, count_dtype_lanes(dtype))


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, value_type: Vector) -> None:
        super().__init__(manager, value_type, get_vector_type(value_type.dtype))


@register_model(Mask)
class _MaskModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, value_type: Mask) -> None:
        super().__init__(
            manager, value_type, ir.VectorType(ir.IntType(1), count_dtype_lanes(value_type.dtype))
        )


# Emitters take and return LLVM values.


def emit_call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    value_type = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, value_type, name), arguments)


def emit_elementwise(builder: ir.IRBuilder, operation: str, *vectors: ir.Value) -> ir.Value:
    value_type = vectors[0].type
    name = f"llvm.{operation}.v{value_type.count}{value_type.element.intrinsic_name}"
    return emit_call(builder, name, value_type, *vectors)


def emit_shuffle(
    builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lane_indices: list[int]
) -> ir.Value:
    return builder.shuffle_vector(
        first, second, ir.VectorType(I32, len(lane_indices))(lane_indices)
    )


def emit_broadcast(builder: ir.IRBuilder, scalar: ir.Value, value_type: ir.VectorType) -> ir.Value:
    first_lane = builder.insert_element(value_type(None), scalar, I32(0))
    return emit_shuffle(builder, first_lane, first_lane, [0] * value_type.count)


def _emit_transpose_stage(
    builder: ir.IRBuilder, upper: ir.Value, codegen: ir.Value, distance: int
) -> tuple[ir.Value, ir.Value]:
    """Swap the off-diagonal groups of `distance` lanes between the rows `upper` and `lower`."""
    count = upper.type.count
    first = [count + lane - distance if lane & distance else lane for lane in range(count)]
    second = [count + lane if lane & distance else lane + distance for lane in range(count)]
    return emit_shuffle(builder, upper, codegen, first), emit_shuffle(
        builder, upper, codegen, second
    )


def emit_horizontal_sums(builder: ir.IRBuilder, vectors: list[ir.Value]) -> ir.Value:
    """Return a vector of each input's sum. `len(vectors)` is a power of two, at most the lanes."""
    count, distance = len(vectors), 1
    while distance < count:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors, distance = (
            [builder.fadd(*_emit_transpose_stage(builder, *pair, distance)) for pair in pairs],
            2 * distance,
        )
    (sums,) = vectors
    while (half := sums.type.count // 2) >= count:
        low, high = (list(range(start, start + half)) for start in (0, half))
        sums = builder.fadd(
            *(emit_shuffle(builder, sums, sums, indices) for indices in (low, high))
        )
    return sums


def emit_load(builder: ir.IRBuilder, address: ir.Value, value_type: ir.Type) -> ir.Value:
    return builder.load(builder.bitcast(address, value_type.as_pointer()), align=4)


def emit_store(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=4)


def emit_prefetch(builder: ir.IRBuilder, address: ir.Value, level: int) -> None:
    """Prefetch a cache line into cache `level` 1 or 2. An invalid `address` is harmless."""
    for_read, locality, data_cache = I32(0), I32(4 - level), I32(1)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_read, locality, data_cache)


class MatrixCursor:
    """An element of a 2-D array, from which emitters compute relative addresses."""

    def __init__(
        self,
        context: BaseContext,
        builder: ir.IRBuilder,
        value_type: types.Type,
        value: ir.Value,
        row: ir.Value | int,
        column: ir.Value | int,
    ):
        array = context.make_array(value_type)(context, builder, value)
        self.builder = builder
        self.strides = cgutils.unpack_tuple(builder, array.strides)
        self.origin = builder.bitcast(array.data, I8.as_pointer())
        self.origin = self.emit_address(row, column)

    def emit_address(
        self, row: ir.Value | int, column: ir.Value | int = 0, vector: int = 0
    ) -> ir.Value:
        address = self.origin
        for index, stride in zip((row, column), self.strides, strict=True):
            if not isinstance(index, int) or index:
                offset = self.builder.mul(I64(index) if isinstance(index, int) else index, stride)
                address = self.builder.gep(address, [offset])
        return self.builder.gep(address, [I64(vector * VECTOR_BYTES)])


def _as_vector(
    context: BaseContext,
    builder: ir.IRBuilder,
    value: ir.Value,
    value_type: types.Type,
    dtype: types.Float,
) -> ir.Value:
    if isinstance(value_type, Vector):
        return value
    return emit_broadcast(
        builder, context.cast(builder, value, value_type, dtype), get_vector_type(dtype)
    )


def _register_binary_operator(
    function: Callable,
    result_class: type,
    emit_operation: Callable[[ir.Value, ir.Value, ir.Value], ir.Value],
) -> None:
    @type_callable(function)
    def create_typer(_: Context) -> Callable:
        def typer(left: types.Type, right: types.Type) -> types.Type | None:
            vectors = [value_type for value_type in (left, right) if isinstance(value_type, Vector)]
            return result_class(vectors[0].dtype) if vectors else None

        return typer

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        dtype = signature.return_type.dtype
        pairs = zip(values, signature.args, strict=True)
        return emit_operation(
            builder, *(_as_vector(context, builder, *pair, dtype) for pair in pairs)
        )

    for operand_types in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        lower_builtin(function, *operand_types)(codegen)


def _register_unary_operator(
    function: Callable, emit_operation: Callable[[ir.Value, ir.Value], ir.Value]
) -> None:
    type_callable(function)(lambda _: lambda value: value if isinstance(value, Vector) else None)
    lower_builtin(function, Vector)(
        lambda _, builder, __, values: emit_operation(builder, values[0])
    )


_CONTRACT_FLAGS = ("contract",)
_register_binary_operator(
    operator.add, Vector, lambda builder, a, b: builder.fadd(a, b, flags=_CONTRACT_FLAGS)
)
_register_binary_operator(
    operator.sub, Vector, lambda builder, a, b: builder.fsub(a, b, flags=_CONTRACT_FLAGS)
)
_register_binary_operator(
    operator.mul, Vector, lambda builder, a, b: builder.fmul(a, b, flags=_CONTRACT_FLAGS)
)
_register_binary_operator(operator.truediv, Vector, lambda builder, a, b: builder.fdiv(a, b))
_register_binary_operator(operator.lt, Mask, lambda builder, a, b: builder.fcmp_ordered("<", a, b))
_register_binary_operator(operator.gt, Mask, lambda builder, a, b: builder.fcmp_ordered(">", a, b))
_register_unary_operator(operator.neg, lambda builder, a: builder.fneg(a))
_register_unary_operator(abs, lambda builder, a: emit_elementwise(builder, "fabs", a))


# Intrinsics, which compiled code calls as functions.


@intrinsic
def get_lane_count(_: Context, like: types.Type) -> Lowering:
    """Return the lane count for `like`'s dtype, as a compile-time constant."""
    return types.int64(like), lambda *_: I64(count_dtype_lanes(like.dtype))


@intrinsic
def broadcast_scalar(_: Context, like: types.Type, scalar: types.Type) -> Lowering:
    """Return a vector of `like`'s dtype with `scalar` in every lane."""

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        return _as_vector(context, builder, values[1], signature.args[1], like.dtype)

    return Vector(like.dtype)(like, scalar), codegen


@intrinsic
def load_vector(_: Context, matrix: types.Type, row: types.Type, column: types.Type) -> Lowering:
    """Load the vector that starts at `matrix[row, column]`. Rows must be contiguous."""

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, values: Values
    ) -> ir.Value:
        cursor = MatrixCursor(context, builder, matrix, *values)
        return emit_load(builder, cursor.origin, get_vector_type(matrix.dtype))

    return Vector(matrix.dtype)(matrix, types.int64, types.int64), codegen


@intrinsic
def store_vector(
    _: Context, matrix: types.Type, row: types.Type, column: types.Type, value: types.Type
) -> Lowering:
    def codegen(context: BaseContext, builder: ir.IRBuilder, _: Signature, values: Values) -> None:
        emit_store(builder, MatrixCursor(context, builder, matrix, *values[:3]).origin, values[3])

    return types.void(matrix, types.int64, types.int64, Vector(matrix.dtype)), codegen


@intrinsic
def select_lanes(
    _: Context, mask: types.Type, if_true: types.Type, if_false: types.Type
) -> Lowering:
    def codegen(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        pairs = zip(values[1:], signature.args[1:], strict=True)
        operands = [_as_vector(context, builder, *pair, mask.dtype) for pair in pairs]
        return builder.select(values[0], *operands)

    return Vector(mask.dtype)(mask, if_true, if_false), codegen


@intrinsic
def prefetch_cache_line(_: Context, start: types.Type) -> Lowering:
    """Prefetch the cache line at the pointer `start` into the L1 cache."""

    def codegen(_: BaseContext, builder: ir.IRBuilder, __: Signature, values: Values) -> None:
        emit_prefetch(builder, builder.bitcast(values[0], I8.as_pointer()), level=1)

    return types.void(start), codegen


@intrinsic
def reduce_add(_: Context, value: types.Type) -> Lowering:
    """Return the pairwise sum of a vector's lanes."""

    def codegen(_: BaseContext, builder: ir.IRBuilder, __: Signature, values: Values) -> ir.Value:
        return builder.extract_element(emit_horizontal_sums(builder, [values[0]]), I32(0))

    return value.dtype(value), codegen


@intrinsic
def is_all_zero(_: Context, value: types.Type) -> Lowering:
    """Return whether every lane is 0."""

    def codegen(_: BaseContext, builder: ir.IRBuilder, __: Signature, values: Values) -> ir.Value:
        value_type = values[0].type
        nonzero_mask, bits = (
            builder.fcmp_unordered("!=", values[0], value_type(None)),
            ir.IntType(value_type.count),
        )
        return builder.icmp_unsigned("==", builder.bitcast(nonzero_mask, bits), bits(0))

    return types.boolean(value), codegen


@intrinsic
def transpose_block(
    _: Context,
    destination: types.Type,
    i: types.Type,
    j: types.Type,
    source: types.Type,
    k: types.Type,
    n: types.Type,
) -> Lowering:
    """Transpose the lanes-by-lanes block at `source[k, n]` to `destination[i, j]`."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, _: Signature, values: Values) -> None:
        destination_cursor = MatrixCursor(context, builder, destination, *values[:3])
        source_cursor = MatrixCursor(context, builder, source, *values[3:])
        value_type = get_vector_type(destination.dtype)
        rows = [
            emit_load(builder, source_cursor.emit_address(row), value_type)
            for row in range(value_type.count)
        ]
        distance = 1
        while distance < value_type.count:
            for row in (row for row in range(value_type.count) if not row & distance):
                rows[row], rows[row + distance] = _emit_transpose_stage(
                    builder, rows[row], rows[row + distance], distance
                )
            distance *= 2
        for row, vector in enumerate(rows):
            emit_store(builder, destination_cursor.emit_address(row), vector)

    index = types.int64
    return types.void(destination, index, index, source, index, index), codegen


def _emit_mxcsr_instruction(builder: ir.IRBuilder, instruction: str, value: ir.Value) -> ir.Value:
    if not _IS_X86:  # Arm handles denormal numbers at full speed
        return value
    slot = cgutils.alloca_once_value(builder, value)
    emit_call(builder, f"llvm.x86.sse.{instruction}", ir.VoidType(), slot)
    return builder.load(slot)


@intrinsic
def flush_denormals(_: Context) -> Lowering:
    """Make this thread treat denormal numbers, which are slow, as 0. Return the previous mode."""

    def codegen(_: BaseContext, builder: ir.IRBuilder, __: Signature, ___: Values) -> ir.Value:
        previous_mode = _emit_mxcsr_instruction(builder, "stmxcsr", I32(0))
        _emit_mxcsr_instruction(
            builder,
            "ldmxcsr",
            builder.or_(previous_mode, I32(_MXCSR_FLUSH_TO_ZERO | _MXCSR_DENORMALS_ARE_ZERO)),
        )
        return previous_mode

    return types.int32(), codegen


@intrinsic
def restore_float_mode(_: Context, mode: types.Type) -> Lowering:
    def codegen(_: BaseContext, builder: ir.IRBuilder, __: Signature, values: Values) -> None:
        _emit_mxcsr_instruction(builder, "ldmxcsr", values[0])

    return types.void(types.int32), codegen
