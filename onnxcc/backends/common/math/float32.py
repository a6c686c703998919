"""The functions that networks spend their time in, tuned for float32.

The coefficients are minimax fits or Taylor series, lowest power first. `erf` and `tanh` are within
7 units in the last place, and the others except `erfc` within 4. NaN and infinity are as in NumPy.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from onnxcc.backends.common.math.floats import F32, I32, or_limit, polynomial
from onnxcc.dialects.builders.arithmetic import clip, equal, fma, minimum, select
from onnxcc.dialects.builders.scalars import Scalar

MANTISSA_BITS, EXPONENT_BIAS = 23, 127
LN2_HIGH = 0.693145751953125  # so few bits that its product with any exponent is exact
LN2_LOW = math.log(2) - LN2_HIGH
EXP_SERIES = (1, 1, 0.49999994, 0.16666521, 0.04166839, 0.008368736, 0.0013814559)
UNDERFLOW = 104.0  # from here on, exp(-x) rounds to 0
ROUNDER = 1.5 * 2**MANTISSA_BITS  # adding it rounds to an integer, and leaves that in the low bits


def _power_of_two(bits: Scalar) -> Scalar:
    """The power of two whose biased exponent is in the low bits of `bits`."""
    return (bits << MANTISSA_BITS).bitcast(F32)


def exp(x: Scalar) -> Scalar:
    """exp(x) = 2**n * exp(r), where r = x - n * ln(2) is small."""
    x = clip(x, -UNDERFLOW, 89.0)
    shifted = fma(x, 1 / math.log(2), ROUNDER + 2 * EXPONENT_BIAS)
    n = shifted - (ROUNDER + 2 * EXPONENT_BIAS)
    series = polynomial(_minus_n_ln2(x, n), EXP_SERIES)
    # Scale in two steps, so that only the final result can overflow or become subnormal.
    half = fma(n, 0.5, ROUNDER + EXPONENT_BIAS).bitcast(I32)
    return series * _power_of_two(half) * _power_of_two(shifted.bitcast(I32) - half)


def _minus_n_ln2(x: Scalar, n: Scalar) -> Scalar:
    return fma(n, -LN2_LOW, fma(n, -LN2_HIGH, x))


def _exp_of_minus(x: Scalar) -> Scalar:
    """exp(-x) for x from 0 to `UNDERFLOW`. Scaling by 2**lift keeps the power of two normal."""
    lift = 32
    shifted = fma(x, -1 / math.log(2), ROUNDER + EXPONENT_BIAS + lift)
    n = (ROUNDER + EXPONENT_BIAS + lift) - shifted
    lowered = [(-1) ** power * term / 2**lift for power, term in enumerate(EXP_SERIES)]
    return polynomial(_minus_n_ln2(x, n), lowered) * _power_of_two(shifted.bitcast(I32))


def decay(x: Scalar) -> Scalar:
    return _exp_of_minus(minimum(abs(x), UNDERFLOW))


def log(x: Scalar) -> Scalar:
    """log(x) = n * ln(2) + log(1 + f), where 1 + f lies between sqrt(1/2) and sqrt(2)."""
    is_tiny = x < 2.0**-126
    bits = select(is_tiny, x * 2.0**MANTISSA_BITS, x).bitcast(I32)
    exponent = (bits - Scalar.literal(math.sqrt(0.5), F32).bitcast(I32)) >> MANTISSA_BITS
    f = (bits - (exponent << MANTISSA_BITS)).bitcast(F32) - 1
    n = select(is_tiny, exponent - MANTISSA_BITS, exponent).cast(F32)
    low = (-0.49999988, 0.33333325, -0.25001583, 0.20001976, -0.16609077)
    series = polynomial(f, (*low, 0.14181778, -0.13242978, 0.12904698, -0.07622113))
    return or_limit(fma(n, LN2_HIGH, fma(n, LN2_LOW, fma(f * f, series, f))), x)


def log1p(x: Scalar) -> Scalar:
    """log(1 + x). The quotient corrects the rounding error of 1 + x."""
    whole = x + 1
    is_plain = equal(whole, 1) | equal(x, math.inf)
    return select(is_plain, x, log(whole) * (x / (whole - 1)))


def expm1(x: Scalar) -> Scalar:
    series = x * polynomial(x, [1 / math.factorial(power) for power in range(1, 10)])
    return select(abs(x) < 0.5, series, exp(x) - 1)


def _saturating(x: Scalar, limit: float, above: Sequence[float], below: Sequence[float]) -> Scalar:
    """An odd rational function of x, clipped so that it is 1 from `limit` on."""
    x = clip(x, -limit, limit)
    square = x * x
    return clip(x * polynomial(square, above) / polynomial(square, below), -1, 1)


def erf(x: Scalar) -> Scalar:
    above = (1.1283791, 0.1935459, 0.053101864, 0.0038833823, 0.0002845672, 1.9867814e-06)
    below = (1, 0.50485814, 0.11535035, 0.015207326, 0.0011855813, 3.7420235e-05)
    return _saturating(x, 4.25, above, below)


def erfc(x: Scalar) -> Scalar:
    """1 - erf(x) without the cancellation. Rounding x*x costs up to 80 units in the far tail."""
    a = minimum(abs(x), 10.1)
    above = polynomial(a, (1, 1.0223932, 0.47680554, 0.095895655))
    below = polynomial(a, (1, 2.1507537, 1.903924, 0.8445415, 0.16999055))
    tail = _exp_of_minus(a * a) * (above / below)
    return select(x < 0, 2 - tail, tail)


def tanh(x: Scalar) -> Scalar:
    above = (1, 0.13374475, 0.0034878103, 2.0481175e-05, 1.3177509e-08)
    below = (1, 0.46707788, 0.025847385, 0.0003272919, 7.7040403e-07)
    return _saturating(x, 10, above, below)


EXPANSIONS: Mapping[str, Callable[..., Scalar]] = {
    function.__name__: function for function in (exp, decay, expm1, log, log1p, erf, erfc, tanh)
}
