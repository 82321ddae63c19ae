"""Typed views of raw addresses for compiled code, with no run-time cost and no bounds checks."""

from __future__ import annotations

from collections.abc import Callable

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.np.arrayobj import populate_array

from bpfast.kernels.compiling import intrinsic
from bpfast.kernels.tiled.simd import I64, Lowering, Values

Pointer = np.ndarray  # annotates a C pointer, which is indexed like an array but has no length


@intrinsic
def as_pointer(_: Context, address: types.Type, like: types.Type) -> Lowering:
    """Cast `address` to a pointer to the dtype of `like`: a scalar type, array or pointer."""
    result_type = types.CPointer(like.dtype)

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, values: Values
    ) -> ir.Value:
        return builder.inttoptr(values[0], context.get_value_type(result_type))

    return result_type(types.int64, like), codegen


@intrinsic
def cast_like(_: Context, number: types.Type, like: types.Type) -> Lowering:
    """Cast `number` to `like`'s dtype. Otherwise float32 arithmetic would widen to float64."""
    return like.dtype(like.dtype, like), lambda _, __, ___, values: values[0]


@intrinsic
def advance_pointer(_: Context, start: types.Type, item_count: types.Type) -> Lowering:
    """Return the pointer `item_count` items after `start`."""
    return start(start, types.int64), lambda _, builder, __, values: builder.gep(
        values[0], [values[1]]
    )


@intrinsic
def as_matrix(
    _: Context,
    start: types.Type,
    row_count: types.Type,
    column_count: types.Type,
    row_stride: types.Type,
    column_stride: types.Type,
) -> Lowering:
    """Return a 2-D view of the memory at the pointer `start`. Strides are in items."""
    result_type = types.Array(start.dtype, 2, "A")

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, values: Values
    ) -> ir.Value:
        array = context.make_array(result_type)(context, builder)
        itemsize = I64(start.dtype.bitwidth // 8)
        strides = [builder.mul(stride, itemsize) for stride in values[3:]]
        populate_array(array, values[0], list(values[1:3]), strides, itemsize, meminfo=None)
        return array._getvalue()

    return result_type(start, *[types.int64] * 4), codegen


@intrinsic
def get_row_pointer(_: Context, array: types.Type, row: types.Type) -> Lowering:
    """Return a pointer to a contiguous row. LLVM can vectorise over it, unlike a strided view."""

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, values: Values
    ) -> ir.Value:
        view = context.make_array(array)(context, builder, values[0])
        offset = builder.mul(values[1], builder.extract_value(view.strides, 0))
        address = builder.add(builder.ptrtoint(view.data, I64), offset)
        return builder.inttoptr(address, view.data.type)

    return types.CPointer(array.dtype)(array, types.int64), codegen


@intrinsic
def get_submatrix(
    _: Context,
    array: types.Type,
    row: types.Type,
    row_count: types.Type,
    column: types.Type,
    column_count: types.Type,
) -> Lowering:
    """Return `array[row:, column:][:row_count, :column_count]`.

    Unlike slicing, this does not clamp the bounds, and it compiles quickly.
    """

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, values: Values
    ) -> ir.Value:
        view = context.make_array(array)(context, builder, values[0])
        address = builder.ptrtoint(view.data, I64)
        for axis, index in enumerate((values[1], values[3])):
            stride = builder.extract_value(view.strides, axis)
            address = builder.add(address, builder.mul(index, stride))
        view.data = builder.inttoptr(address, view.data.type)
        shape = builder.insert_value(view.shape, values[2], 0)
        view.shape = builder.insert_value(shape, values[4], 1)
        view.nitems = builder.mul(values[2], values[4])
        return view._getvalue()

    return array(array, *[types.int64] * 4), codegen


@intrinsic
def to_address(_: Context, start: types.Type) -> Lowering:
    """Convert the pointer `start` to an integer."""
    return types.int64(start), lambda _, builder, __, values: builder.ptrtoint(values[0], I64)


@intrinsic
def swap_atomically(_: Context, location: types.Type, value: types.Type) -> Lowering:
    """Atomically store `value` at the pointer `location`, and return the previous value."""

    def codegen(_: BaseContext, builder: ir.IRBuilder, __: Signature, values: Values) -> ir.Value:
        return builder.atomic_rmw("xchg", values[0], values[1], "monotonic")

    return types.int64(location, types.int64), codegen


@intrinsic
def call_function(_: Context, function: types.Type, arguments: types.Type) -> Lowering:
    """Call the `compile_callback` result at the address `function`.

    The types in the tuple `arguments` must match its signature exactly.
    """

    def codegen(_: BaseContext, builder: ir.IRBuilder, __: Signature, values: Values) -> None:
        unpacked = [builder.extract_value(values[1], n) for n in range(len(arguments))]
        function_type = ir.FunctionType(ir.VoidType(), [value.type for value in unpacked])
        builder.call(builder.inttoptr(values[0], function_type.as_pointer()), unpacked)

    return types.void(types.int64, arguments), codegen


def create_record_accessor(record_dtype: np.dtype) -> Callable:
    """Return an intrinsic that maps an array's address and an index to that record."""
    record = numba.from_dtype(record_dtype)

    @intrinsic
    def get_record(_: Context, table: types.Type, index: types.Type) -> Lowering:
        def codegen(
            context: BaseContext, builder: ir.IRBuilder, _: Signature, values: Values
        ) -> ir.Value:
            location = builder.add(values[0], builder.mul(values[1], I64(record.size)))
            return builder.inttoptr(location, context.get_value_type(record))

        return record(types.int64, types.int64), codegen

    return get_record
