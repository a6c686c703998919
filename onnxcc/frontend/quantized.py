"""The arithmetic of quantised values, which stand for `(value - zero_point) * scale`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onnxcc.dialects.builders import contractions, tensors
from onnxcc.dialects.builders.arithmetic import V, clip, round_even
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.binding import call_standard

F32 = DType.F32


def scalar(parameter: Tensor) -> Tensor:
    return tensors.reshape(parameter, ())


def along(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """A scale or zero point for each element of `x`. A vector has one for each place on `axis`."""
    if parameter.size == 1 or not -x.rank <= axis < x.rank:
        return scalar(parameter)
    if parameter.rank == 1:
        parameter = tensors.reshape(parameter, [parameter.size, *[1] * (~axis % x.rank)])
    return tensors.broadcast_to(parameter, x.shape)


def zero_point_of(x: Tensor, zero_point: Tensor | None) -> Tensor:
    """The zero point that goes with `x`, which is 0 if the node gives none."""
    if zero_point is not None and zero_point.dtype is not x.dtype:
        raise CompileError(f"values of {x.dtype} cannot have a zero point of {zero_point.dtype}")
    return tensors.constant(0, x.dtype) if zero_point is None else zero_point


def packed_element(x: Tensor, index: Sequence[Dim], axis: int, bits: int) -> Scalar:
    """An element of bytes that each hold several along `axis`, the first in the lowest bits."""
    place, per_byte = index[axis], 8 // bits
    byte = x[tensors.replaced(index, axis, place // per_byte)].cast(DType.I32)
    return (byte >> (place % per_byte * bits)) & ((1 << bits) - 1)


def unpacked(x: Tensor, bits: int) -> Tensor:
    """The values of bytes that each hold several along the last axis, the first lowest."""
    spread = tensors.unsqueeze(x, x.rank)
    fields = [(spread >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    shape = tensors.replaced(x.shape, -1, x.shape[-1] * len(fields))
    return tensors.reshape(tensors.concat(fields, x.rank), shape)


def dequantize(x: V, scale: V, zero_point: V) -> V:
    """The real value, in float32."""
    return (x.cast(F32) - zero_point.cast(F32)) * scale.cast(F32)


def to_grid(steps: V, zero_point: V, saturate: bool = True) -> V:
    """Quantise a value that is already divided by its scale, to the type of `zero_point`.

    The order matters: an odd zero point added before the rounding would move the ties.
    """
    dtype, steps = zero_point.dtype, steps.widen()
    shifted = (round_even(steps) if dtype.is_integer else steps) + zero_point.cast(steps.dtype)
    return (clip(shifted, *dtype.limits) if saturate or dtype.is_integer else shifted).cast(dtype)


def round_to(code: V, dtype: DType) -> V:
    """Round a value that already includes its zero point, so that ties go to even codes.

    ONNX Runtime's QLinearAdd, QLinearMul and QLinearAveragePool round in this order.
    """
    return clip(round_even(code), *dtype.limits).cast(dtype)


def _centered(x: Tensor, zero_point: Tensor | None, axis: int) -> Tensor:
    """Subtract an operand's zero point. Integers become int32, so that the GEMM is exact."""
    if x.dtype.bits != 8:
        raise CompileError(f"it multiplies 8-bit values, not {x.dtype}")
    wide = F32 if x.dtype.is_float else DType.I32
    offset = zero_point_of(x, zero_point).cast(wide)
    return x.cast(wide) if offset.splat == 0 else x.cast(wide) - along(offset, x, axis)


def matmul(
    a: Tensor, a_zero_point: Tensor | None, b: Tensor, b_zero_point: Tensor | None
) -> Tensor:
    """The unscaled matmul. `a` may have a zero point for each row, and `b` one for each column."""
    left, right = _centered(a, a_zero_point, -2), _centered(b, b_zero_point, -1)
    if left.dtype is not right.dtype:
        left, right = left.cast(F32), right.cast(F32)
    return contractions.matmul(left, right)


def matmul_scale(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, total: Tensor) -> Tensor:
    """The scale of each element of `total`, the accumulator of `a @ b`."""
    if b.rank == 1:
        a_scale, b_scale = scalar(a_scale), scalar(b_scale)
    elif a.rank == 1:
        a_scale, b_scale = scalar(a_scale), tensors.reshape(b_scale, [b_scale.size])
    return along(a_scale.widen(), total, -2) * along(b_scale.widen(), total, -1)


def conv(
    x: Tensor,
    x_zero_point: Tensor | None,
    weights: Tensor,
    weights_zero_point: Tensor | None,
    bias: Tensor | None,
    attributes: Mapping[str, Any],
) -> Tensor:
    """The unscaled convolution. Each filter may have a zero point, and padding is a real 0."""
    image = _centered(x, None if x_zero_point is None else scalar(x_zero_point), 1)
    filters = _centered(weights, weights_zero_point, 0)
    return call_standard("Conv", [image, filters, bias], attributes)
