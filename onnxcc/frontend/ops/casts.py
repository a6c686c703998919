"""Changes of element type."""

from __future__ import annotations

from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.arithmetic import clip, equal, is_nan, select
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend import python
from onnxcc.frontend.registry import operator

_MANTISSA_BITS, _EXPONENT_BIAS = 52, 1023  # of a float64
_CARRIES = {"down": 0, "nearest": 1 << (_MANTISSA_BITS - 1), "up": (1 << _MANTISSA_BITS) - 1}
"""Added to a float64's bits, each carries into the exponent exactly when its mode rounds up."""
_E8M0_BIAS, _E8M0_NAN = 127, 255


@operator("Cast")
def cast(x: Tensor, *, to: DType, saturate: bool = True, round_mode: str = "up") -> Tensor:
    if to is DType.STRING:
        return python.to_strings(x)
    if x.dtype is DType.STRING:
        x = python.to_numbers(x, to)
    if to is DType.F8E8M0:
        return _to_power_of_two(x, saturate, round_mode)
    if x.dtype.is_float and to.is_integer and to.bits < 8:
        # The standard leaves a value out of range open. Its reference implementation gives 0.
        low, high = to.limits
        x = x.strict_cast(x.dtype.widened)
        x = select((x > low - 1) & (x < high + 1), x, 0)
    elif saturate and to.is_float and to.bits == 8:
        x = clip(x if x.dtype is DType.F64 else x.strict_cast(DType.F32), *to.limits)
    return x.strict_cast(to)


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: bool = True, round_mode: str = "up") -> Tensor:
    return cast(x, to=like.dtype, saturate=saturate, round_mode=round_mode)


def _to_power_of_two(x: Tensor, saturate: bool, round_mode: str) -> Tensor:
    if round_mode not in _CARRIES:
        raise CompileError(f"there is no round_mode '{round_mode}'")
    magnitude = abs(x.cast(DType.F64))
    in_range = clip(magnitude, *DType.F8E8M0.limits)
    exponent = (bit_cast(in_range, to=DType.I64) + _CARRIES[round_mode]) >> _MANTISSA_BITS
    is_lost = is_nan(magnitude) if saturate else ~equal(in_range, magnitude)
    code = select(is_lost, _E8M0_NAN, exponent + (_E8M0_BIAS - _EXPONENT_BIAS))
    return bit_cast(code.cast(DType.U8), to=DType.F8E8M0)


@operator("BitCast")
def bit_cast(x: Tensor, *, to: DType) -> Tensor:
    source, result = (DType.U8 if dtype is DType.BOOL else dtype for dtype in (x.dtype, to))
    if DType.STRING in (source, result):
        raise CompileError("it does not take strings")
    if source.bits != result.bits:
        raise CompileError(f"{x.dtype} and {to} differ in width")
    return tensors.compute(x.shape, lambda *index: x[index].cast(source).bitcast(result).cast(to))
