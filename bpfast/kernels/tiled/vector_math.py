"""Vector `exp`, `log` and related functions, accurate to a few ULP. Numba has none.

They keep their C library names.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature

from bpfast.kernels.compiling import intrinsic, jit_inline
from bpfast.kernels.tiled.simd import Lowering, Values, VectorValue, emit_elementwise, select_lanes


class FloatFormat(NamedTuple):
    mantissa_bits: int
    exponent_bias: int
    exp_degree: int
    log_degree: int


FORMATS_BY_BIT_WIDTH = {
    64: FloatFormat(mantissa_bits=52, exponent_bias=1023, exp_degree=12, log_degree=10),
    32: FloatFormat(mantissa_bits=23, exponent_bias=127, exp_degree=6, log_degree=4),
}

# log(2) as a sum. LN2_HIGH has few significant bits, so its product with an exponent is exact.
LN2_HIGH = 355 / 512
LN2_LOW = -2.1219444005469058277e-4


class _VectorEmitter:
    """Emits arithmetic on LLVM vectors of `x`'s type. Python numbers become constant vectors."""

    def __init__(self, builder: ir.IRBuilder, x: ir.Value, dtype: types.Float) -> None:
        self.builder, self.float_type = builder, x.type
        self.integer_type = ir.VectorType(ir.IntType(dtype.bitwidth), x.type.count)
        self.format = FORMATS_BY_BIT_WIDTH[dtype.bitwidth]

    def as_vector(self, value: ir.Value) -> ir.Value:
        if isinstance(value, int | float):
            vector_type = self.integer_type if isinstance(value, int) else self.float_type
            return vector_type([value] * vector_type.count)
        return value

    def emit_fma(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        return emit_elementwise(
            self.builder, "fmuladd", self.as_vector(a), self.as_vector(b), self.as_vector(c)
        )

    def emit_polynomial(self, x: ir.Value, coefficients: list[float]) -> ir.Value:
        result = coefficients[-1]
        for coefficient in reversed(coefficients[:-1]):
            result = self.emit_fma(result, x, coefficient)
        return result


@intrinsic
def _reduce_exp_argument(_: Context, x: types.Type) -> Lowering:
    """Return `(scale, remainder)` such that `exp(x) = scale * exp(remainder)`.

    `x` is clamped so that `scale` stays a normal number. NaN propagates.
    """

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        emitter = _VectorEmitter(builder, values[0], x.dtype)
        value, limit = values[0], (emitter.format.exponent_bias - 1) * math.log(2)
        lower, upper = emitter.as_vector(-limit), emitter.as_vector(limit)
        value = builder.select(builder.fcmp_ordered(">", lower, value), lower, value)
        value = builder.select(builder.fcmp_ordered("<", upper, value), upper, value)
        # Adding this rounds to an integer, and leaves the biased exponent in the low bits.
        rounding_constant = 1.5 * 2.0**emitter.format.mantissa_bits + emitter.format.exponent_bias
        rounded = emitter.emit_fma(value, 1 / math.log(2), rounding_constant)
        exponent = builder.fsub(rounded, emitter.as_vector(rounding_constant))
        remainder = emitter.emit_fma(
            exponent, -LN2_LOW, emitter.emit_fma(exponent, -LN2_HIGH, value)
        )
        scale = builder.shl(
            builder.bitcast(rounded, emitter.integer_type),
            emitter.as_vector(emitter.format.mantissa_bits),
        )
        parts = builder.bitcast(scale, emitter.float_type), remainder
        return context.make_tuple(builder, signature.return_type, parts)

    return types.UniTuple(x, 2)(x), codegen


def _create_polynomial(coefficients: Callable[[FloatFormat], list[float]]) -> Callable:
    @intrinsic
    def evaluate_polynomial(_: Context, x: types.Type) -> Lowering:
        def codegen(
            _: BaseContext, builder: ir.IRBuilder, __: Signature, values: Values
        ) -> ir.Value:
            emitter = _VectorEmitter(builder, values[0], x.dtype)
            return emitter.emit_polynomial(values[0], coefficients(emitter.format))

        return x(x), codegen

    return evaluate_polynomial


def _compute_pade_coefficients(degree: int) -> list[float]:
    """Return the coefficients of `N` in the Padé approximant `exp(x) = N(x) / N(-x)`."""
    return [math.comb(degree, k) / math.perm(2 * degree, k) for k in range(degree + 1)]


_evaluate_exp_taylor = _create_polynomial(
    lambda float_format: [1 / math.factorial(n) for n in range(float_format.exp_degree + 1)]
)
# A function that divides anyway uses the Padé approximant, which needs half the terms.
# Its even and odd parts are polynomials in `x * x`.
_evaluate_pade_even = _create_polynomial(
    lambda float_format: _compute_pade_coefficients(float_format.exp_degree // 2)[::2]
)
_evaluate_pade_odd = _create_polynomial(
    lambda float_format: _compute_pade_coefficients(float_format.exp_degree // 2)[1::2]
)


@intrinsic
def log(_: Context, x: types.Type) -> Lowering:
    """Return the natural logarithm of `x`, which must be positive and finite."""

    def codegen(_: BaseContext, builder: ir.IRBuilder, __: Signature, values: Values) -> ir.Value:
        emitter = _VectorEmitter(builder, values[0], x.dtype)
        # x = 2**exponent * significand, with significand between sqrt(1/2) and sqrt(2)
        bits = builder.bitcast(values[0], emitter.integer_type)
        shifted_bits = builder.sub(
            bits, builder.bitcast(emitter.as_vector(math.sqrt(0.5)), emitter.integer_type)
        )
        mantissa_bits, one = emitter.as_vector(emitter.format.mantissa_bits), emitter.as_vector(1.0)
        exponent = builder.ashr(shifted_bits, mantissa_bits)
        significand = builder.sub(bits, builder.shl(exponent, mantissa_bits))
        significand = builder.bitcast(significand, emitter.float_type)
        ratio = builder.fdiv(builder.fsub(significand, one), builder.fadd(significand, one))
        atanh_coefficients = [2 / (2 * n + 1) for n in range(emitter.format.log_degree + 1)]
        log_significand = builder.fmul(
            ratio, emitter.emit_polynomial(builder.fmul(ratio, ratio), atanh_coefficients)
        )
        return emitter.emit_fma(
            builder.sitofp(exponent, emitter.float_type), math.log(2), log_significand
        )

    return x(x), codegen


@jit_inline
def exp(x: VectorValue) -> VectorValue:
    scale, remainder = _reduce_exp_argument(x)
    return scale * _evaluate_exp_taylor(remainder)


@jit_inline
def sigmoid(z: VectorValue) -> VectorValue:
    scale, remainder = _reduce_exp_argument(-z)
    even, odd = (
        _evaluate_pade_even(remainder * remainder),
        remainder * _evaluate_pade_odd(remainder * remainder),
    )
    return (even - odd) / (scale * (even + odd) + (even - odd))


@jit_inline
def tanh(z: VectorValue) -> VectorValue:
    scale, remainder = _reduce_exp_argument(z + z)
    even, odd = (
        _evaluate_pade_even(remainder * remainder),
        remainder * _evaluate_pade_odd(remainder * remainder),
    )
    return ((scale - 1) * (even + odd) + (odd + odd)) / ((scale + 1) * (even + odd) - (odd + odd))


@jit_inline
def log1p(x: VectorValue) -> VectorValue:
    rounded = 1 + x
    return log(rounded) + (x - (rounded - 1)) / rounded


@jit_inline
def clamp_below(minimum: VectorValue | float, x: VectorValue) -> VectorValue:
    """Return the elementwise maximum. NaN in `x` propagates."""
    return select_lanes(x < minimum, minimum, x)
