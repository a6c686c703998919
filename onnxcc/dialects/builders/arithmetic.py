"""Operators and elementwise functions that work alike on tensors, scalars and vectors."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Self, TypeAlias, TypeVar

from onnxcc.dialects.attributes import Nominal
from onnxcc.dialects.dims import Poly
from onnxcc.dialects.dtypes import DType, Number
from onnxcc.dialects.functions import FUNCTIONS
from onnxcc.errors import CompileError

Literal: TypeAlias = Number | Poly
"""A number or a size. It takes the element type of the other operand."""


class Operand(metaclass=Nominal):
    """A value of the IR being built. `==` is identity: compare elements with `equal`."""

    dtype: DType
    __array_ufunc__ = None  # so that a NumPy number on the left defers to this class

    @classmethod
    @abstractmethod
    def literal(cls, value: Literal, dtype: DType) -> Self: ...

    @classmethod
    @abstractmethod
    def _apply(cls, function: str, operands: Sequence[Self], dtype: DType) -> Self: ...

    @abstractmethod
    def cast(self, dtype: DType) -> Self: ...

    def strict_cast(self, dtype: DType) -> Self:
        """A cast that the model asks for, so that no rewrite may skip its rounding."""
        return self.cast(dtype)

    def widen(self) -> Self:
        return self.cast(self.dtype.widened)

    def __bool__(self) -> bool:
        raise TypeError("this value is not known at compile time")

    def __add__(self, other: Self | Literal) -> Self:
        return apply("add", self, other)

    def __radd__(self, other: Literal) -> Self:
        return apply("add", other, self)

    def __sub__(self, other: Self | Literal) -> Self:
        return apply("sub", self, other)

    def __rsub__(self, other: Literal) -> Self:
        return apply("sub", other, self)

    def __mul__(self, other: Self | Literal) -> Self:
        return apply("mul", self, other)

    def __rmul__(self, other: Literal) -> Self:
        return apply("mul", other, self)

    def __truediv__(self, other: Self | Literal) -> Self:
        return apply("div", self, other)

    def __rtruediv__(self, other: Literal) -> Self:
        return apply("div", other, self)

    def __neg__(self) -> Self:
        return apply("neg", self)

    def __abs__(self) -> Self:
        return apply("abs", self)

    def __and__(self, other: Self | Literal) -> Self:
        return apply("and", self, other)

    def __or__(self, other: Self | Literal) -> Self:
        return apply("or", self, other)

    def __xor__(self, other: Self | Literal) -> Self:
        return apply("xor", self, other)

    def __invert__(self) -> Self:
        return apply("not", self)

    def __lshift__(self, other: Self | Literal) -> Self:
        return apply("shl", self, other)

    def __rshift__(self, other: Self | Literal) -> Self:
        return apply("shr", self, other)

    def __lt__(self, other: Self | Literal) -> Self:
        return apply("lt", self, other)

    def __le__(self, other: Self | Literal) -> Self:
        return apply("le", self, other)

    def __gt__(self, other: Self | Literal) -> Self:
        return apply("lt", other, self)

    def __ge__(self, other: Self | Literal) -> Self:
        return apply("le", other, self)


V = TypeVar("V", bound=Operand)


def apply(function: str, *operands: V | Literal) -> V:
    """Apply an elementwise function. At least one operand must not be a literal."""
    typed = [operand for operand in operands if isinstance(operand, Operand)]
    kind, dtype = type(typed[0]), typed[-1].dtype
    values = []
    for operand in operands:
        if isinstance(operand, float) and not dtype.is_float and not operand.is_integer():
            raise CompileError(f"{function} does not take {dtype} and the number {operand}")
        values.append(operand if isinstance(operand, Operand) else kind.literal(operand, dtype))
    try:
        result = _result_type(function, *[value.dtype for value in values])
    except TypeError as error:
        raise CompileError(str(error)) from None
    return kind._apply(function, values, result)


@cache
def _result_type(function: str, *dtypes: DType) -> DType:
    return FUNCTIONS[function].result_type(dtypes)


def select(condition: V, then: V | Literal, otherwise: V | Literal) -> V:
    """Choose by `condition`. Both choices are computed, and at most one may be a literal."""
    return apply("select", condition, then, otherwise)


def equal(a: V, b: V | Literal) -> V:
    return apply("eq", a, b)


def not_equal(a: V, b: V | Literal) -> V:
    return apply("ne", a, b)


def is_nan(x: V) -> V:
    return apply("ne", x, x)


def minimum(a: V, b: V | Literal) -> V:
    return apply("min", a, b)


def maximum(a: V, b: V | Literal) -> V:
    return apply("max", a, b)


def clip(x: V, low: V | Literal, high: V | Literal) -> V:
    return minimum(maximum(x, low), high)


def fma(a: V, b: V | Literal, c: V | Literal) -> V:
    return apply("fma", a, b, c)


def remainder(a: V, b: V | Literal) -> V:
    """The remainder with the sign of `a`, as in C."""
    return apply("rem", a, b)


def popcount(x: V) -> V:
    return apply("popcount", x)


def trailing_zeros(x: V) -> V:
    """The position of the lowest set bit. LLVM makes one instruction of this idiom."""
    return popcount(~x & (x - 1))


def power(a: V, b: V | Literal) -> V:
    return apply("pow", a, b)


def sqrt(x: V) -> V:
    return apply("sqrt", x)


def floor(x: V) -> V:
    return apply("floor", x)


def ceil(x: V) -> V:
    return apply("ceil", x)


def round_even(x: V) -> V:
    return apply("round", x)


def exp(x: V) -> V:
    return apply("exp", x)


def log(x: V) -> V:
    return apply("log", x)


def tanh(x: V) -> V:
    return apply("tanh", x)


def erf(x: V) -> V:
    return apply("erf", x)


def sigmoid(x: V) -> V:
    return 1 / (1 + exp(-x))
