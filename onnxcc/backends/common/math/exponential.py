"""exp and log in float64, and the functions that follow from them."""

from __future__ import annotations

import math
from decimal import Context
from fractions import Fraction

from onnxcc.backends.common.math.floats import (
    Pair,
    decomposed,
    is_finite_positive,
    nearest,
    negated_by,
    or_limit,
    polynomial,
    power_of_two,
    scaled,
    series,
)
from onnxcc.dialects.builders.arithmetic import clip, equal, fma, maximum, minimum, select, sqrt
from onnxcc.dialects.builders.scalars import Scalar

LN2 = math.log(2)
LN2_HIGH = math.floor(LN2 * 2**40) / 2**40  # so that its product with any exponent is exact
LN2_LOW = float(Fraction(Context(prec=40).ln(2)) - Fraction(LN2_HIGH))
LOG_REACH = (3 - math.sqrt(8)) ** 2
"""The largest square of s = (m - 1) / (m + 1), for an m from `decomposed`."""
HUGE = 2.0**60
"""Above this magnitude, adding 1 changes nothing."""
_SCALED_ERFC = (
    *(1.2329951186255526, -0.13962111684056253, 0.015379652102619127),
    *(0.06809705425469505, -0.10103906603626016, 0.09373283499827546),
    *(-0.0663303658134497, 0.03716751553844642, -0.01619773404021866),
    *(0.005031969972671415, -0.00075777343482625, -0.00019925669365832713),
    *(0.0001506224355538403, -2.4399065923152382e-05, -1.122457422226363e-05),
    *(5.708855199403216e-06, 2.9930534208115295e-07, -8.228929299321569e-07),
    *(6.724741028727314e-08, 1.0597059762801646e-07, -1.2307439672359532e-08),
    *(-1.0584315800092537e-08,),
)
"""A Chebyshev fit of (1 + 2x) exp(x*x) erfc(x) in (x - 4) / (x + 4), for x from 0.5 to 27.5."""


def _reduced(x: Scalar, correction: Scalar | float = 0) -> tuple[Scalar, Pair]:
    """Range reduction: n and a small p with exp(x + correction) = 2**n * (1 + p)."""
    x = clip(x, -750, 750)
    n = nearest(x * (1 / LN2))
    r = Pair.sum(fma(n, -LN2_HIGH, x), fma(n, -LN2_LOW, correction))
    rest = series(r.high, lambda k: 1 / math.factorial(k + 2), LN2 / 2)
    return n, Pair(r.high, fma(r.high, fma(r.high, rest, r.low), r.low))


def exp(x: Scalar, correction: Scalar | float = 0) -> Scalar:
    """exp(x + correction), accurate enough that a result representable in float64 is exact."""
    n, p = _reduced(x, correction)
    return scaled((p + 1).rounded(), n)


def decay(x: Scalar) -> Scalar:
    return exp(-abs(x))


def _half_exp(x: Scalar) -> Scalar:
    n, p = _reduced(x)
    return scaled((p + 1).rounded(), n - 1)


def expm1(x: Scalar) -> Scalar:
    n, p = _reduced(x)
    n = maximum(n, -60)
    result = scaled((p + (1 - power_of_two(-minimum(n, 60)))).rounded(), n)
    return select(equal(x, 0), x, result)


def log(x: Scalar) -> Scalar:
    """log(1 + f) = 2 atanh(s), where s = f / (f + 2), and so 2s = f - s*f."""
    m, n = decomposed(x)
    f = m - 1
    s = f / (m + 1)
    rest = s * s * series(s * s, lambda k: 2 / (2 * k + 3), LOG_REACH)
    return or_limit(fma(n, LN2_HIGH, f + fma(s, rest - f, n * LN2_LOW)), x)


def log1p(x: Scalar) -> Scalar:
    whole = x + 1
    lost = select(is_finite_positive(whole), (x - (whole - 1)) / whole, 0)
    return select(equal(whole, 1), x, log(whole) + lost)


def sinh(x: Scalar) -> Scalar:
    e = expm1(abs(x))
    return negated_by(select(e > HUGE, _half_exp(abs(x)), (e + e / (e + 1)) * 0.5), x)


def cosh(x: Scalar) -> Scalar:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def tanh(x: Scalar) -> Scalar:
    e = expm1(2 * minimum(abs(x), 20))
    return negated_by(e / (e + 2), x)


def _log_of_sum(x: Scalar, excess: Scalar) -> Scalar:
    """log(1 + excess), where `excess` tends to 2x for large x and may have overflowed."""
    result = log1p(select(x > HUGE, x, excess))
    return select(x > HUGE, result + LN2, result)


def asinh(x: Scalar) -> Scalar:
    return negated_by(_log_of_sum(abs(x), abs(x) + x * x / (1 + sqrt(fma(x, x, 1)))), x)


def acosh(x: Scalar) -> Scalar:
    return select(x < 1, math.nan, _log_of_sum(x, (x - 1) + sqrt((x - 1) * (x + 1))))


def atanh(x: Scalar) -> Scalar:
    return negated_by(log1p(2 * abs(x) / (1 - abs(x))) * 0.5, x)


def _erf_near_zero(x: Scalar) -> Scalar:
    def coefficient(k: int) -> float:
        return 2 / math.sqrt(math.pi) * math.pow(-1, k) / (math.factorial(k) * (2 * k + 1))

    return x * series(x * x, coefficient, 0.25)


def _erfc_of_magnitude(x: Scalar) -> Scalar:
    a = minimum(abs(x), 27.5)
    square = Pair.product(a, a)
    factor = polynomial((a - 4) / (a + 4), _SCALED_ERFC) / fma(a, 2, 1)
    return exp(-square.high, -square.low) * factor


def erf(x: Scalar) -> Scalar:
    return select(abs(x) < 0.5, _erf_near_zero(x), negated_by(1 - _erfc_of_magnitude(x), x))


def erfc(x: Scalar) -> Scalar:
    tail = _erfc_of_magnitude(x)
    return select(abs(x) < 0.5, 1 - _erf_near_zero(x), select(x < 0, 2 - tail, tail))


_HYPERBOLIC = sinh, cosh, tanh, asinh, acosh, atanh
EXPANSIONS = {
    function.__name__: function
    for function in (exp, decay, expm1, log, log1p, erf, erfc, *_HYPERBOLIC)
}
