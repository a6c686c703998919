"""Arithmetic, logic and comparisons."""

from __future__ import annotations

from functools import reduce

from onnxcc.dialects import dims
from onnxcc.dialects.builders import arithmetic, scalars, tensors
from onnxcc.dialects.builders.arithmetic import apply, not_equal, select
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.frontend.registry import Node, operator

UNARY = ("Abs", "Neg", "Not", "Sqrt", "Exp", "Log", "Erf", "Tanh", "Floor", "Ceil", "Round")
BINARY = ("Add", "Sub", "Mul", "And", "Or", "Xor")
COMPARISONS = {"Equal": "eq", "Less": "lt", "LessOrEqual": "le"}


@operator(*UNARY)
def unary(x: Tensor, *, node: Node) -> Tensor:
    return apply(node.op_type.lower(), x)


@operator(*BINARY, *COMPARISONS)
def binary(a: Tensor, b: Tensor, *, node: Node) -> Tensor:
    return apply(COMPARISONS.get(node.op_type, node.op_type.lower()), a, b)


@operator("Greater")
def greater(a: Tensor, b: Tensor) -> Tensor:
    return a > b


@operator("GreaterOrEqual")
def greater_or_equal(a: Tensor, b: Tensor) -> Tensor:
    return a >= b


def nonzero_divisor(divisor: Tensor) -> Tensor:
    """The divisor, with a check that no integer in it is zero."""
    known = divisor.known
    if not divisor.dtype.is_integer or (
        known is not None and known.dtype != object and known.all()
    ):
        return divisor
    if known is not None and known.dtype == object:
        for value in known.flat:
            tensors.require(1 - dims.eq(value, 0), "integer division by zero")
        return divisor

    def element(*index: Dim) -> Scalar:
        value = divisor[index]
        scalars.check(not_equal(value, 0), "integer division by zero")
        return value

    return tensors.compute(divisor.shape, element)


@operator("Div")
def div(a: Tensor, b: Tensor) -> Tensor:
    return a / nonzero_divisor(b)


@operator("Pow")
def power(x: Tensor, exponent: Tensor) -> Tensor:
    if exponent.splat == 2:
        return tensors.broadcast_to(x * x, tensors.broadcast_shapes(x.shape, exponent.shape))
    if x.dtype.is_integer and exponent.dtype.is_integer:
        return _integer_power(x, exponent)
    wide = x.dtype.widened if x.dtype.is_float else DType.F64
    return arithmetic.power(x.cast(wide), exponent.cast(wide)).cast(x.dtype)


def _integer_power(x: Tensor, exponent: Tensor) -> Tensor:
    """By squaring, since a float64 cannot hold every int64. A negative power truncates."""
    shape = tensors.broadcast_shapes(x.shape, exponent.shape)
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


@operator("Where")
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return select(condition, x, y)
