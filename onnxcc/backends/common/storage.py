"""Element types that processors lack. Kernels hold their bits, and convert to compute."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np

from onnxcc.backends.targets.processors import Target
from onnxcc.dialects.builders.arithmetic import (
    equal,
    is_nan,
    minimum,
    not_equal,
    round_even,
    select,
)
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.dtypes import DType

F32, I32, U32 = DType.F32, DType.I32, DType.U32


def held_as(dtype: DType) -> DType:
    """The type of the register that holds a value of `dtype`."""
    if dtype.widened is dtype:
        return dtype
    return DType.U16 if dtype.bytes == 2 else DType.U8


def stored_as(dtype: DType) -> DType:
    return DType.U8 if dtype is DType.BOOL else held_as(dtype)


def literal(value: float, dtype: DType) -> Scalar:
    bits = held_as(dtype)
    return Scalar.literal(dtype.convert(value).view(bits.numpy).item(), bits)


@dataclass(frozen=True)
class _Format:
    """The encoding of a narrow float. The codes here are those of magnitudes, without the sign."""

    mantissa: int
    bias: int
    sign: int
    highest: int
    overflow: int
    """The code that an overflow gives: infinity, NaN or the highest value."""
    nan: int
    has_infinity: bool
    has_negative_zero: bool


@cache
def _format(dtype: DType) -> _Format:
    def code(value: float) -> int:
        return int(dtype.convert(np.float32(value)).view(held_as(dtype).numpy))

    info = ml_dtypes.finfo(dtype.numpy)
    return _Format(
        mantissa=int(info.nmant),
        bias=1 - int(info.minexp),
        sign=1 << (dtype.bits - 1),
        highest=code(dtype.limits[1]),
        overflow=code(math.inf),
        nan=code(math.nan),
        has_infinity=math.isinf(dtype.number(math.inf)),
        has_negative_zero=not math.isnan(dtype.number(-0.0)) and code(-0.0) != 0,
    )


def decode(bits: Scalar, dtype: DType, target: Target) -> Scalar:
    """Convert the raw bits of a `dtype` to its value in `dtype.widened`."""
    if dtype.widened is dtype:
        return bits
    if dtype.is_integer:
        unused = 8 - dtype.bits
        return (bits << unused).cast(dtype.widened) >> unused
    if dtype is DType.F16 and target.converts_float16:
        return bits.bitcast(dtype).cast(F32)
    code = bits.cast(I32)
    if dtype is DType.BF16:
        return (code << 16).bitcast(F32)
    if dtype is DType.F8E8M0:
        power = select(equal(code, 0), 2.0**-127, (code << 23).bitcast(F32))
        return select(equal(code, 255), math.nan, power)
    form = _format(dtype)
    magnitude = code & (form.sign - 1)
    normal = ((magnitude << (23 - form.mantissa)) + ((127 - form.bias) << 23)).bitcast(F32)
    subnormal = magnitude.cast(F32) * 2.0 ** (1 - form.bias - form.mantissa)
    value = select(magnitude < 1 << form.mantissa, subnormal, normal)
    value = select(magnitude > form.highest, math.nan, value)
    if form.has_infinity:
        value = select(equal(magnitude, form.overflow), math.inf, value)
    if not form.has_negative_zero:
        value = select(equal(code, form.nan), math.nan, value)
    return select(code >= form.sign, -value, value)


def round_to_odd(value: Scalar) -> Scalar:
    """Round a float64 to float32 so that a second rounding, to a narrower type, is correct.

    Double rounding to nearest could create a false tie. So an inexact result is made odd, which no
    tie of a narrower type is.
    """
    nearest = value.cast(F32)
    back = nearest.cast(value.dtype)
    truncated = nearest.bitcast(U32) - (abs(back) > abs(value)).cast(U32)
    return (truncated | not_equal(back, value).cast(U32)).bitcast(F32)


def encode(value: Scalar, dtype: DType, target: Target) -> Scalar:
    """The bits of the nearest value of `dtype`, from a value in `dtype.widened`."""
    if dtype.widened is dtype:
        return value
    if dtype.is_integer:
        return value.cast(DType.U8) & ((1 << dtype.bits) - 1)
    if dtype is DType.F16 and target.converts_float16:
        return value.cast(dtype).bitcast(DType.U16)
    bits = abs(value).bitcast(U32)
    if dtype is DType.F8E8M0:
        nearest = select(value < 1.5 * 2.0**-127, 0, minimum((bits + (1 << 22)) >> 23, 255))
        return select(value > 0, nearest, 255).cast(DType.U8)
    form = _format(dtype)
    dropped = 23 - form.mantissa
    rounded = (bits + ((bits >> dropped) & 1) + ((1 << (dropped - 1)) - 1)) >> dropped
    code = rounded - ((127 - form.bias) << form.mantissa)
    if dtype is not DType.BF16:  # whose subnormals are float32's
        steps = round_even(abs(value) * 2.0 ** (form.bias - 1 + form.mantissa))
        code = select(abs(value) < 2.0 ** (1 - form.bias), steps.cast(I32).cast(U32), code)
    code = select(code > form.highest, form.overflow, code)
    is_negative = value.bitcast(I32) < 0
    if not form.has_negative_zero:
        is_negative &= code > 0
    code = select(is_negative, code | form.sign, code)
    return select(is_nan(value), form.nan, code).cast(held_as(dtype))
