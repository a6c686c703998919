"""The elementwise functions, shared by tensors, scalars and vectors, with their meaning in NumPy.

All operands have one type, except `select`'s first. Integers wrap, NaN propagates.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any

import numpy as np

from onnxcc.dialects.dtypes import Array, DType, Number


class Domain(Flag):
    BOOL = auto()
    INTEGER = auto()
    FLOAT = auto()
    STRING = auto()
    NUMBER = INTEGER | FLOAT
    BITS = BOOL | INTEGER
    ORDERED = BOOL | INTEGER | FLOAT
    ANY = ORDERED | STRING

    @staticmethod
    def of(dtype: DType) -> Domain:
        if dtype is DType.STRING:
            return Domain.STRING
        return (
            Domain.FLOAT if dtype.is_float else Domain.INTEGER if dtype.is_integer else Domain.BOOL
        )


@dataclass(frozen=True)
class Function:
    name: str
    arity: int
    domain: Domain
    numpy: Callable[..., Any]
    compares: bool = False

    def result_type(self, operands: Sequence[DType]) -> DType:
        """Raises TypeError for operands that the function does not take."""
        values = operands[1:] if self.name == "select" else operands
        if (
            len(operands) != self.arity
            or len(set(values)) != 1
            or Domain.of(values[0]) not in self.domain
            or (self.name in DOTS and values[0] is not DType.I32)
            or (self.name == "select" and operands[0] is not DType.BOOL)
        ):
            raise TypeError(f"{self.name} does not take {' and '.join(map(str, operands))}")
        return DType.BOOL if self.compares else values[0]

    def evaluate(self, *operands: Array) -> Array:
        dtypes = [DType.of(operand.dtype) for operand in operands]
        widened = (dtype.widened.convert(x) for dtype, x in zip(dtypes, operands, strict=True))
        with np.errstate(all="ignore"):
            return self.result_type(dtypes).convert(self.numpy(*widened))


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


@dataclass(frozen=True)
class Dot:
    """The exact dot product of the narrow integers that two int32 words hold, the first lowest."""

    lhs: DType
    rhs: DType
    rhs_limit: int | None = None
    """A promise that no rhs value has a larger magnitude. It allows instructions that saturate."""

    @property
    def count(self) -> int:
        return 32 // self.lhs.bits

    @property
    def rhs_range(self) -> tuple[int, int]:
        low, high = (-self.rhs_limit, self.rhs_limit) if self.rhs_limit else self.rhs.limits
        return int(low), int(high)

    def operands(self, a: Array, b: Array) -> list[tuple[Array, Array]]:
        """The pairs of narrow integers that are multiplied, as int32."""
        return [
            (_field(a, shift, self.lhs), _field(b, shift, self.rhs))
            for shift in range(0, 32, self.lhs.bits)
        ]

    def __call__(self, a: Array, b: Array) -> Any:
        return sum(x * y for x, y in self.operands(a, b))


def _field(words: Array, shift: int, dtype: DType) -> Array:
    return DType.I32.convert(dtype.convert(words >> shift))


DOTS = {
    "udot4_7bit": Dot(DType.U8, DType.I8, rhs_limit=64),
    "udot4": Dot(DType.U8, DType.I8),
    "dot4": Dot(DType.I8, DType.I8),
    "dot2": Dot(DType.I16, DType.I16),
}
"""The int8x4 and int16x2 dot products. Where several would do, the first is the fastest."""


def _each(function: Callable[[float], float]) -> Callable[[Array], Array]:
    return lambda x: np.asarray(np.frompyfunc(function, 1, 1)(x), x.dtype)


def _popcount(x: Array) -> Any:
    return sum((x >> bit) & 1 for bit in range(8 * x.itemsize))


def _fma(a: Array, b: Array, c: Array) -> Any:
    return (a.astype(np.float64) if a.dtype.kind == "f" else a) * b + c


_TRANSCENDENTAL: dict[str, Callable[..., Any]] = {
    "exp": np.exp,
    "decay": lambda x: np.exp(-np.abs(x)),  # cheaper than exp, as it cannot overflow
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "erf": _each(math.erf),
    "erfc": _each(math.erfc),
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
}

FUNCTIONS = {
    function.name: function
    for function in (
        Function("add", 2, Domain.NUMBER, np.add),
        Function("sub", 2, Domain.NUMBER, np.subtract),
        Function("mul", 2, Domain.NUMBER, np.multiply),
        Function("fma", 3, Domain.NUMBER, _fma),  # rounds once where the target can
        *(Function(name, 2, Domain.INTEGER, dot) for name, dot in DOTS.items()),
        Function("div", 2, Domain.NUMBER, _divide),  # integers: truncates; x / 0 is 0
        Function("rem", 2, Domain.NUMBER, np.fmod),  # has the dividend's sign
        Function("pow", 2, Domain.FLOAT, np.power),
        Function("min", 2, Domain.ORDERED, np.minimum),
        Function("max", 2, Domain.ORDERED, np.maximum),
        Function("neg", 1, Domain.NUMBER, np.negative),
        Function("abs", 1, Domain.NUMBER, np.abs),
        Function("and", 2, Domain.BITS, np.bitwise_and),
        Function("or", 2, Domain.BITS, np.bitwise_or),
        Function("xor", 2, Domain.BITS, np.bitwise_xor),
        Function("not", 1, Domain.BITS, np.invert),
        Function("popcount", 1, Domain.INTEGER, _popcount),
        Function("shl", 2, Domain.INTEGER, np.left_shift),  # any count may shift every bit out
        Function("shr", 2, Domain.INTEGER, np.right_shift),
        Function("eq", 2, Domain.ANY, np.equal, compares=True),
        Function("ne", 2, Domain.ANY, np.not_equal, compares=True),
        Function("lt", 2, Domain.ORDERED, np.less, compares=True),
        Function("le", 2, Domain.ORDERED, np.less_equal, compares=True),
        Function("select", 3, Domain.ANY, np.where),
        Function("sqrt", 1, Domain.FLOAT, np.sqrt),
        Function("floor", 1, Domain.FLOAT, np.floor),
        Function("ceil", 1, Domain.FLOAT, np.ceil),
        Function("round", 1, Domain.FLOAT, np.rint),  # ties go to even
        *(Function(name, 1, Domain.FLOAT, numpy) for name, numpy in _TRANSCENDENTAL.items()),
    )
}

COMBINERS = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
"""The functions that may combine the values of a reduction, a scan or a scatter."""


def identity(combiner: str, dtype: DType) -> Number:
    """The result of combining no values."""
    low, high = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    return {"add": 0, "mul": 1, "min": high, "max": low}[combiner]
