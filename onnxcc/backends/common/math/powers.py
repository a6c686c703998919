"""`pow` and `fmod`, as C defines them."""

from __future__ import annotations

import math
from fractions import Fraction

from onnxcc.backends.common.math.exponential import LN2, LN2_HIGH, LN2_LOW, LOG_REACH, exp
from onnxcc.backends.common.math.floats import (
    F32,
    F64,
    I32,
    Pair,
    decomposed,
    is_finite_positive,
    nearest,
    negated_by,
    or_limit,
    power_of_two,
    scaled,
    series,
    split_mantissa,
)
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.arithmetic import clip, equal, floor, fma, maximum, select
from onnxcc.dialects.builders.scalars import Scalar

LARGEST_POWER = 2.0**64
"""Exponents are clipped to this, which already takes any base but 1 to zero or infinity."""


def power(x: Scalar, y: Scalar) -> Scalar:
    """x**y. A representable result is exact, so that it may be cast to an integer."""
    raise_to = _float32_power if x.dtype is F32 else _float64_power
    magnitude = raise_to(abs(x), clip(y, -LARGEST_POWER, LARGEST_POWER))
    is_whole, is_even = equal(floor(y), y), equal(floor(y * 0.5) * 2, y)
    result = select(is_whole & ~is_even, negated_by(magnitude, x), magnitude)
    result = select(is_finite_positive(-x) & ~is_whole, math.nan, result)
    return select(equal(x, 1) | equal(y, 0), 1, result)


def _float32_power(x: Scalar, y: Scalar) -> Scalar:
    """2**(y * log2(x)) in float64, with only as many terms as float32 needs."""
    m, n = (part.cast(F64) for part in decomposed(x))
    s = (m - 1) / (m + 1)
    log2 = fma(s, series(s * s, lambda k: 2 / LN2 / (2 * k + 1), LOG_REACH, bits=36), n)
    t = clip(y.cast(F64) * or_limit(log2, x.cast(F64)), -160, 160)
    rest = series(t - nearest(t), lambda k: LN2**k / math.factorial(k), 0.5, bits=30)
    return (rest * power_of_two(nearest(t))).cast(F32)


def _float64_power(x: Scalar, y: Scalar) -> Scalar:
    logarithm = _precise_log(x)
    t = logarithm * y
    correction = select(is_finite_positive(x) & (abs(t.high) < 750), t.low, 0)
    return exp(or_limit(logarithm.high, x) * y, correction)


def _precise_log(x: Scalar) -> Pair:
    """log(x) to about 64 bits, since exp magnifies an error in its argument up to 745 times."""
    m, n = decomposed(x)
    quotient = (m - 1) / (m + 1)
    s = Pair(quotient, (Pair.sum(m, 1) * -quotient + (m - 1)).rounded() / (m + 1))
    square = s * s
    rest = square.rounded() * series(square.high, lambda k: 2 / (2 * k + 5), LOG_REACH)
    two_thirds = Pair.literal(2 / 3, float(Fraction(2, 3) - Fraction(2 / 3)))
    return s * (square * (two_thirds + rest) + 2) + Pair(n * LN2_HIGH, n * LN2_LOW)


def remainder(x: Scalar, y: Scalar) -> Scalar:
    """fmod by long division in float64. Each step takes so few quotient bits that it is exact."""
    divisor = abs(y)
    digits, _ = decomposed(divisor)
    left = kernels.Cell.holding(select((abs(x) < math.inf) & (divisor > 0), abs(x), math.nan))
    with kernels.while_true(lambda: kernels.any_lane(left.get() >= divisor)):
        before = left.get()
        multiple = maximum(divisor, scaled(digits, decomposed(before)[1] - 24))
        count = (before / multiple).cast(I32).cast(F64)  # 1 too many if it was rounded up
        upper, lower = split_mantissa(multiple)
        after = fma(-count, lower, fma(-count, upper, before))
        left.set(select(before >= divisor, select(after < 0, after + multiple, after), before))
    return negated_by(left.get(), x)
