"""sin, cos, tan and their inverses, in float32 or float64."""

from __future__ import annotations

import math
from functools import cache

from onnxcc.backends.common.math.floats import (
    F32,
    F64,
    HIGHEST_EXPONENT,
    I32,
    PRECISION,
    U64,
    Pair,
    nearest,
    negated_by,
    power_of_two,
    series,
)
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.arithmetic import equal, fma, select, sqrt
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.dtypes import DType

NEAR = 2.0**20
"""The limit of Cody-Waite reduction: below it, n times 33 bits of pi/2 is exact in float64."""
DIGIT = 24
"""The bits of a digit in long multiplication. A few digit products add up exactly in float64."""
LEADING_ZEROS = 2
"""Zero digits in front of 1/(2 pi), so that the last bit of any float above `NEAR` has one."""
PI_BITS = 2048


@cache
def _pi() -> int:
    """pi * 2**PI_BITS, by Machin's formula. The last dozen bits are wrong."""

    def arccot(x: int) -> int:
        odd = range(1, int(PI_BITS / math.log2(x)), 2)
        return sum(((2 - k % 4) << PI_BITS) // (k * pow(x, k)) for k in odd)

    return 16 * arccot(5) - 4 * arccot(239)


def _half_pi(*widths: int) -> list[float]:
    """Split pi/2 into floats of `widths` significant bits."""
    parts, rest, unit = [], _pi(), PI_BITS + 2
    for width in widths:
        unit -= width
        part, rest = divmod(rest, 1 << unit)
        parts.append(math.ldexp(part, unit - PI_BITS - 1))
    return parts


def _reduced(x: Scalar) -> tuple[Scalar, Scalar]:
    """Range reduction: r and n with x = r + n * pi/2 modulo 2 pi, and |r| at most pi/4."""
    r = x.cast(F64)
    n = nearest(r * (2 / math.pi))
    for part in _half_pi(33, 53) if x.dtype is F32 else _half_pi(33, 33, 33, 53):
        r = fma(n, -part, r)
    cells = [kernels.Cell.holding(value) for value in (r.cast(x.dtype), n.cast(I32))]
    argument = kernels.Cell.holding(x)  # keeps the slow path from being hoisted
    with kernels.when(kernels.any_lane(is_far := abs(x) > NEAR)):
        for cell, value in zip(cells, _reduced_large(argument.get()), strict=True):
            cell.set(select(is_far, value, cell.get()))
    return cells[0].get(), cells[1].get()


def _reduced_large(x: Scalar) -> tuple[Scalar, Scalar]:
    """Payne-Hanek reduction: multiply x by 1/(2 pi), skipping the digits of whole turns."""
    wide, precision = x.cast(F64), PRECISION[x.dtype]
    exponent = (abs(wide).bitcast(U64) >> 52).cast(I32) - HIGHEST_EXPONENT[F64]
    place = (exponent + (1 - precision + LEADING_ZEROS * DIGIT)) / DIGIT  # of the last bit
    rest = wide * power_of_two((DIGIT * (LEADING_ZEROS - place)).cast(F64))  # an integer
    digits: list[Scalar] = []
    for position in reversed(range(math.ceil((precision + DIGIT - 1) / DIGIT))):
        digits.insert(0, nearest(rest * 2.0 ** (-DIGIT * position)))
        rest = fma(digits[0], -(2.0 ** (DIGIT * position)), rest)

    columns = len(digits) + 2  # enough for the float that lies closest to a multiple of pi/2
    turns = _digits_of_turns(place, len(digits) + columns - 1, x.dtype)
    n, fraction = Scalar.literal(0, F64), Pair.literal(0, 0)
    for column in range(columns):
        total = Scalar.literal(0, F64)
        for digit, other in zip(digits, turns[column:], strict=False):
            total = fma(digit, other, total)
        fraction += total * (4 * 2.0 ** (-DIGIT * (column + 1)))
        whole = nearest(fraction.high)
        n, fraction = n + whole, Pair(fraction.high - whole, fraction.low)
    return (fraction * Pair.literal(*_half_pi(53, 53))).rounded().cast(x.dtype), n.cast(I32)


def _digits_of_turns(place: Scalar, count: int, dtype: DType) -> list[Scalar]:
    """`count` digits of 1/(2 pi) from `place` on, picked by a barrel shifter over constants."""
    bits = (HIGHEST_EXPONENT[dtype] // DIGIT + LEADING_ZEROS).bit_length()
    ends = (DIGIT * (i + 1 - LEADING_ZEROS) for i in range(count + 2**bits - 1))
    row = [Scalar.literal((1 << PI_BITS + end) // (2 * _pi()) % 2**DIGIT, F64) for end in ends]
    for step in (1 << bit for bit in reversed(range(bits))):
        stays = equal(place & step, 0)
        row = [select(stays, *pair) for pair in zip(row, row[step:], strict=False)]
    return row


def _sine_and_cosine(r: Scalar) -> tuple[Scalar, Scalar]:
    square, reach = r * r, (math.pi / 4) ** 2
    sine = r * series(square, lambda k: (-1) ** k / math.factorial(2 * k + 1), reach)
    return sine, series(square, lambda k: (-1) ** k / math.factorial(2 * k), reach)


def _sine(r: Scalar, quarter_turns: Scalar) -> Scalar:
    value = select(equal(quarter_turns & 1, 0), *_sine_and_cosine(r))
    return select(equal(quarter_turns & 2, 0), value, -value)


def sin(x: Scalar) -> Scalar:
    return _sine(*_reduced(x))


def cos(x: Scalar) -> Scalar:
    r, n = _reduced(x)
    return _sine(r, n + 1)


def tan(x: Scalar) -> Scalar:
    r, n = _reduced(x)
    (sine, cosine), is_even = _sine_and_cosine(r), equal(n & 1, 0)
    return select(is_even, sine, -cosine) / select(is_even, cosine, sine)


def _angle(x: Scalar, y: Scalar) -> Scalar:
    """atan2(y, x) in the first quadrant, expanded around the nearest multiple of pi/4."""
    slope = math.tan(math.pi / 8)
    is_flat, is_steep = y < x * slope, x < y * slope

    def choose(flat: Scalar, between: Scalar, steep: Scalar) -> Scalar:
        return select(is_flat, flat, select(is_steep, steep, between))

    t = choose(y, y - x, -x) / choose(x, y + x, y)
    rest = t * t * series(t * t, lambda k: (-1) ** (k + 1) / (2 * k + 3), slope**2)
    return choose(*(Scalar.literal(k * math.pi / 4, t.dtype) for k in range(3))) + fma(t, rest, t)


def _other_leg(x: Scalar) -> Scalar:
    return sqrt(select(abs(x) < 0.5, fma(-x, x, 1), (1 - x) * (1 + x)))


def atan(x: Scalar) -> Scalar:
    return negated_by(_angle(Scalar.literal(1, x.dtype), abs(x)), x)


def asin(x: Scalar) -> Scalar:
    return negated_by(_angle(_other_leg(x), abs(x)), x)


def acos(x: Scalar) -> Scalar:
    angle = _angle(abs(x), _other_leg(x))
    return select(x < 0, math.pi - angle, angle)


EXPANSIONS = {function.__name__: function for function in (sin, cos, tan, asin, acos, atan)}
