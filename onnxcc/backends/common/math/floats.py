"""Building blocks of the expansions: series, a float's bit fields and double-double arithmetic."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxcc.dialects.builders.arithmetic import equal, fma, select
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.dtypes import DType

F32, F64, I32, U64 = DType.F32, DType.F64, DType.I32, DType.U64
PRECISION = {F32: 24, F64: 53}
HIGHEST_EXPONENT = {F32: 127, F64: 1023}
"""The highest exponent of each type, which is also its exponent bias."""
_BITS = {F32: DType.U32, F64: U64}


def polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """Evaluate a polynomial by Horner's rule. The lowest power's coefficient comes first."""
    total = Scalar.literal(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def series(x: Scalar, coefficient: Callable[[int], float], reach: float, bits: int = 0) -> Scalar:
    """A power series, truncated for |x| up to `reach` at `bits` or else the type's precision."""
    negligible = abs(coefficient(0)) * 2.0 ** -(bits or PRECISION[x.dtype] + 2)
    count = next(k for k in itertools.count(1) if abs(coefficient(k)) * reach**k < negligible)
    return polynomial(x, [coefficient(k) for k in range(count)])


def _bits(x: Scalar) -> Scalar:
    return x.bitcast(_BITS[x.dtype])


def negated_by(x: Scalar, other: Scalar) -> Scalar:
    """-x where `other` has its sign bit set, and elsewhere x."""
    return (_bits(x) ^ _bits(other) ^ _bits(abs(other))).bitcast(x.dtype)


def nearest(x: Scalar) -> Scalar:
    """The nearest integer to a float64 below 2**51. A zero is always positive."""
    return (x + 1.5 * 2**52) - 1.5 * 2**52


def power_of_two(n: Scalar) -> Scalar:
    """2**n, for an integral float64 `n` in the range of normal exponents."""
    return (_bits(n + (2.0**52 + HIGHEST_EXPONENT[F64])) << 52).bitcast(F64)


def scaled(x: Scalar, n: Scalar) -> Scalar:
    """x * 2**n in two steps, so that only the final result can overflow or become subnormal."""
    half = nearest(n * 0.5)
    return x * power_of_two(half) * power_of_two(n - half)


def decomposed(x: Scalar) -> tuple[Scalar, Scalar]:
    """m and n with x = m * 2**n and sqrt(1/2) <= m < sqrt(2), for a finite, positive x."""
    dtype, width, bias = x.dtype, PRECISION[x.dtype] - 1, HIGHEST_EXPONENT[x.dtype]
    is_subnormal = x < 2.0 ** (1 - bias)
    lowest = _bits(Scalar.literal(math.sqrt(0.5), dtype))
    bits = _bits(select(is_subnormal, x * 2.0**width, x)) + ((bias << width) - lowest)
    n = (bits >> width).cast(I32).cast(dtype) - bias
    return ((bits & (2**width - 1)) + lowest).bitcast(dtype), select(is_subnormal, n - width, n)


def is_finite_positive(x: Scalar) -> Scalar:
    return (x > 0) & (x < math.inf)


def or_limit(logarithm: Scalar, x: Scalar) -> Scalar:
    """Extend `logarithm`, which is log(x) for finite positive x, to all other x."""
    limit = select(equal(x, 0), -math.inf, select(x < 0, math.nan, x))
    return select(is_finite_positive(x), logarithm, limit)


def split_mantissa(x: Scalar) -> tuple[Scalar, Scalar]:
    """Split a float64 into its upper 26 bits and the other 27, for Dekker's exact product."""
    upper = (_bits(x) >> 27 << 27).bitcast(F64)
    return upper, x - upper


@dataclass(frozen=True)
class Pair:
    """A double-double: the sum of two float64 values, of which `low` is much the smaller."""

    high: Scalar
    low: Scalar

    @staticmethod
    def literal(high: float, low: float) -> Pair:
        return Pair(Scalar.literal(high, F64), Scalar.literal(low, F64))

    @staticmethod
    def sum(a: Scalar, b: Scalar | float) -> Pair:
        high = a + b
        share = high - a
        return Pair(high, (a - (high - share)) + (b - share))

    @staticmethod
    def product(a: Scalar, b: Scalar) -> Pair:
        high = a * b
        low = -high
        for left, right in itertools.product(split_mantissa(a), split_mantissa(b)):
            low = fma(left, right, low)
        return Pair(high, low)

    def __add__(self, other: Pair | Scalar | float) -> Pair:
        if isinstance(other, Pair):
            return Pair(self.high, self.low + other.low) + other.high
        total = Pair.sum(self.high, other)
        return Pair(total.high, total.low + self.low)

    def __mul__(self, other: Pair | Scalar) -> Pair:
        if isinstance(other, Pair):
            most = self * other.high
            return Pair(most.high, fma(self.high, other.low, most.low))
        most = Pair.product(self.high, other)
        return Pair(most.high, fma(self.low, other, most.low))

    def rounded(self) -> Scalar:
        return self.high + self.low
