"""Arithmetic, logic and comparisons."""

from __future__ import annotations

import math
from functools import reduce

import numpy as np

from onnxcc.dialects import dims
from onnxcc.dialects.builders import arithmetic, scalars, tensors
from onnxcc.dialects.builders.arithmetic import apply, equal, not_equal, select
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.shapes import broadcast_shapes, require
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.registry import Node, operator

UNARY = (
    *("Abs", "Neg", "Not", "BitwiseNot", "Floor", "Ceil", "Round"),
    *("Sqrt", "Exp", "Expm1", "Log", "Log1p", "Erf"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan"),
    *("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
)
BINARY = ("Add", "Sub", "Mul", "And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor")
COMPARISONS = {"Equal": "eq", "Less": "lt", "LessOrEqual": "le"}
SHIFTS = {"LEFT": "shl", "RIGHT": "shr"}


def _function_of(node: Node) -> str:
    return COMPARISONS.get(node.op_type, node.op_type.removeprefix("Bitwise").lower())


@operator(*UNARY)
def unary(x: Tensor, *, node: Node) -> Tensor:
    return apply(_function_of(node), x)


@operator(*BINARY, *COMPARISONS)
def binary(a: Tensor, b: Tensor, *, node: Node) -> Tensor:
    return apply(_function_of(node), a, b)


@operator("BitShift")
def bit_shift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    if direction not in SHIFTS:
        raise CompileError(f"there is no direction '{direction}'")
    return apply(SHIFTS[direction], x, count)


@operator("Sign")
def sign(x: Tensor) -> Tensor:
    return select(x > 0, 1, select(x < 0, -1, x))


@operator("IsNaN")
def is_nan(x: Tensor) -> Tensor:
    return arithmetic.is_nan(x)


@operator("IsInf")
def is_inf(x: Tensor, *, detect_negative: bool = True, detect_positive: bool = True) -> Tensor:
    wide = x.widen()  # some narrow floats have no infinity to compare with
    return (equal(wide, -math.inf) & detect_negative) | (equal(wide, math.inf) & detect_positive)


@operator("Greater")
def greater(a: Tensor, b: Tensor) -> Tensor:
    return a > b


@operator("GreaterOrEqual")
def greater_or_equal(a: Tensor, b: Tensor) -> Tensor:
    return a >= b


def nonzero_divisor(divisor: Tensor) -> Tensor:
    """The divisor, with a check that no integer in it is zero."""
    if not divisor.dtype.is_integer or (divisor.weights and divisor.weights.ask(np.all)):
        return divisor
    if divisor.weights is None and (known := divisor.known) is not None:
        for value in known.flat:
            require(1 - dims.eq(value, 0), "integer division by zero")
        return divisor

    def element(*index: Dim) -> Scalar:
        value = divisor[index]
        scalars.check(not_equal(value, 0), "integer division by zero")
        return value

    return tensors.compute(divisor.shape, element)


@operator("Div")
def div(a: Tensor, b: Tensor) -> Tensor:
    return a / nonzero_divisor(b)


@operator("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: bool = False) -> Tensor:
    """The result has the sign of `b`, or with `fmod` that of `a`."""
    rest = arithmetic.remainder(a, nonzero_divisor(b))
    if fmod or a.dtype.is_unsigned:
        return rest
    is_zero, is_negative = equal(rest, 0), b < 0
    if a.dtype.is_float:
        rest = select(is_zero, select(is_negative, -abs(rest), abs(rest)), rest)
    return select(is_zero | equal(rest < 0, is_negative), rest, rest + b)


@operator("Pow")
def power(x: Tensor, exponent: Tensor) -> Tensor:
    if exponent.splat is not None and (simple := _simple_power(x, exponent.splat)) is not None:
        return tensors.broadcast_to(simple, broadcast_shapes(x.shape, exponent.shape))
    if x.dtype.is_integer and exponent.dtype.is_integer:
        return _integer_power(x, exponent)
    # A float32 would lose whether a large integer exponent is odd.
    wide = DType.F32 if x.dtype.widened is exponent.dtype.widened is DType.F32 else DType.F64
    return arithmetic.power(x.cast(wide), exponent.cast(wide)).cast(x.dtype)


def _simple_power(x: Tensor, exponent: float) -> Tensor | None:
    """x**exponent by a few multiplications or a square root, or None for other exponents."""
    if exponent == 2:
        return x * x
    if abs(exponent) not in (0.5, 1, 2, 3, 4) or (exponent < 1 and not x.dtype.is_float):
        return None
    base = x.widen()
    if abs(exponent) == 0.5:  # unlike a square root, the power is positive at -0 and -inf
        base = select(equal(base, -math.inf), math.inf, abs(arithmetic.sqrt(base)))
    factors = [1 / base if exponent < 0 else base] * math.ceil(abs(exponent))
    return reduce(Tensor.__mul__, factors).cast(x.dtype)


def _integer_power(x: Tensor, exponent: Tensor) -> Tensor:
    """Exponentiation by squaring, since float64 cannot hold every int64.

    Negative powers truncate.
    """
    shape = broadcast_shapes(x.shape, exponent.shape)
    bases, counts = (tensors.broadcast_to(each.widen(), shape) for each in (x, exponent))

    def step(result: Scalar, square: Scalar, bits: Scalar) -> list[Scalar]:
        return [select(not_equal(bits & 1, 0), result * square, result), square * square, bits >> 1]

    def element(*index: Dim) -> Scalar:
        base, count = bases[index], counts[index]
        base = select(count < 0, 1 / base, base)
        initial = [Scalar.literal(1, base.dtype), base, abs(count).cast(DType.U64)]
        return scalars.repeat_while(initial, lambda *values: values[2] > 0, step)[0]

    return tensors.compute(shape, element).cast(x.dtype)


@operator("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


@operator("Sum", "Min", "Max")
def combine(first: Tensor, *others: Tensor, node: Node) -> Tensor:
    function = {"Sum": "add", "Min": "min", "Max": "max"}[node.op_type]
    return reduce(lambda a, b: apply(function, a, b), others, first)


@operator("Mean")
def mean(first: Tensor, *others: Tensor) -> Tensor:
    total = sum((x.widen() for x in others), first.widen())
    return (total / (1 + len(others))).cast(first.dtype)


@operator("Where")
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return select(condition, x, y)
