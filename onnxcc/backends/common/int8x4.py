"""Multiplies bytes as int8x4 dot products.

An operand need not have the instruction's type. With zero points or the other sign it is
`x = a + c` or `w = b + d`, where a and b are bytes of the right types, and c and d do not change
along K. Then `x @ w = a @ b + c * sum(w) + sum(a) * d`, exactly, also where int32 wraps.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from xdsl.ir import SSAValue

from onnxcc.backends.common.channels import contiguous_k, padded_image
from onnxcc.backends.common.int16x2 import (
    LOOKBACK,
    as_dot_product,
    is_exact_in_float32,
    value_range,
)
from onnxcc.dialects import dims, graph
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import Array, DType
from onnxcc.dialects.functions import DOTS, Dot
from onnxcc.rewrites.matching import varies_with

FEWEST_COLUMNS = 16
"""With a smaller N, a pass that sums the lhs costs more than int8x4 saves over int16x2."""

_CENTRES = {DType.I8: 0, DType.U8: 128}


@dataclass(frozen=True)
class _Bytes:
    """A proof that `value + sum(zero_points) - middle` fits in an int8."""

    value: Tensor
    middle: int
    zero_points: tuple[Tensor, ...] = ()
    """They broadcast to the value, and have a K of 1. One known number is part of `middle`."""
    codes: Tensor | None = None
    """Bytes in memory that differ from the value only by `middle` and the zero points, if any."""

    @property
    def stored_type(self) -> DType:
        return DType.U8 if self.codes is None else self.codes.dtype

    def needs_offset(self, dtype: DType) -> bool:
        return self.middle != _CENTRES[dtype] or bool(self.zero_points)

    def offset(self, dtype: DType) -> Tensor:
        """What the value exceeds `narrowed(dtype)` by."""
        offset = Tensor.literal(self.middle - _CENTRES[dtype], DType.I32)
        for zero_point in self.zero_points:
            offset -= zero_point
        return offset

    def narrowed(self, dtype: DType) -> Tensor:
        if self.codes is not None and self.codes.dtype is dtype:
            return self.codes
        return (self.value - _spread(self.offset(dtype), self.value.shape)).cast(dtype)

    def zero(self, dtype: DType) -> Tensor | None:
        """The narrowed form of 0, which a convolution pads with, if it surely fits in `dtype`."""
        low = high = _CENTRES[dtype] - self.middle
        for least, most in (value_range(each.value) for each in self.zero_points):
            low, high = low + least, high + most
        fits = dtype.limits[0] <= low and high <= dtype.limits[1]
        return (-self.offset(dtype)).cast(dtype) if fits else None


def use_int8x4(op: graph.ContractionOp, term: str, allows_passes: bool) -> Tensor | None:
    """A contraction of int32 values that span a byte -> one of a quarter of the K.

    Without `allows_passes`, it declines where the lhs would have to be summed or padded first.
    """
    dot, weights = DOTS[term], Tensor(op.weights)
    lhs = _as_bytes(op.input, -1 if isinstance(op, graph.MatmulOp) else None)
    if lhs is None or (rhs := _split_weights(weights, dot)) is None:
        return None
    rhs_codes, rhs_offset = rhs
    columns = weights.shape[-1] // (op.groups.data if isinstance(op, graph.ConvOp) else 1)
    if rhs_offset is not None and not (allows_passes and dims.bounds(columns)[1] >= FEWEST_COLUMNS):
        return None
    changes: dict[str, dims.Shape] = {}
    if not isinstance(op, graph.ConvOp) or op.is_unpadded or not lhs.needs_offset(dot.lhs):
        lhs_codes = lhs.narrowed(dot.lhs)
    elif allows_passes and (zero := lhs.zero(dot.lhs)) is not None:
        lhs_codes = padded_image(op, lhs.narrowed(dot.lhs), lhs.value.shape[-1], zero)
        changes["pads"] = (0,) * len(op.pads.data)
    else:
        return None

    result = as_dot_product(op, term, lhs_codes, rhs_codes, **changes)
    if lhs.needs_offset(dot.lhs):
        result += _spread(_summed(weights, -2), op.shape) * _spread(lhs.offset(dot.lhs), op.shape)
    if rhs_offset is not None:
        result += _lhs_totals(op, lhs_codes, changes) * _spread(rhs_offset, op.shape)
    return result


def lhs_type(op: graph.ContractionOp) -> DType | None:
    """The type in which the lhs is best read, if its values span a byte."""
    found = _as_bytes(op.input, -1 if isinstance(op, graph.MatmulOp) else None)
    return None if found is None else found.stored_type


def add_channel(op: graph.ConvOp, dtype: DType) -> Tensor | None:
    """Store an image as `dtype` with its padding and one more channel, whose weights are zero."""
    found, known = _as_bytes(op.input, None), Tensor(op.weights).known
    if known is None or known.dtype == object or found is None:
        return None
    if (zero := found.zero(dtype)) is None:
        return None
    image = padded_image(op, found.narrowed(dtype), contiguous_k(op) + 1, zero)
    filters = known.shape[1]
    by_tap = known.reshape(math.prod(op.window.data), -1, filters)
    weights = tensors.constant(np.pad(by_tap, [(0, 0), (0, 1), (0, 0)]).reshape(-1, filters))
    operands = [image.cast(op.dtype) - zero.cast(op.dtype), weights]
    return tensors.rebuild(op, operands, op.shape, pads=(0,) * len(op.pads.data))


def _split_weights(weights: Tensor, dot: Dot) -> tuple[Tensor, Tensor | None] | None:
    """Values that `dot` takes, and what the weights of each column exceed them by, if anything."""
    if (values := weights.weights) is not None and values.size:
        (low, high), (least, most) = value_range(weights.value), dot.rhs_range
        if least <= low and high <= most:
            return weights, None
        # Weights that need an offset are no 7-bit weights, whatever their span.
        if dot.rhs_limit or (excess := _excess(values.array, least, most)) is None:
            return None
        codes = tensors.constant(values.array - excess, weights.dtype)
        return codes, tensors.constant(excess, weights.dtype)
    if dot.rhs_limit or (found := _as_bytes(weights.value, -2)) is None:
        return None
    if not found.needs_offset(dot.rhs):
        return weights, None
    return found.narrowed(dot.rhs), found.offset(dot.rhs)


def _excess(weights: Array, low: int, high: int) -> Array | None:
    """For each column, the least shift that brings it between `low` and `high`, if all have one."""
    above = weights.max(axis=-2, keepdims=True).astype(np.int64) - high
    below = weights.min(axis=-2, keepdims=True).astype(np.int64) - low
    return None if (above > below).any() else np.clip(0, above, below).astype(weights.dtype)


def _summed(x: Tensor, axis: int) -> Tensor:
    total = tensors.reduce("add", x, [axis % x.rank])
    return tensors.reshape(total, tensors.replaced(x.shape, axis, 1))


def _spread(x: Tensor, shape: dims.Shape) -> Tensor:
    return tensors.broadcast_to(x, shape) if x.rank else x


def _lhs_totals(op: graph.ContractionOp, codes: Tensor, changes: dict[str, dims.Shape]) -> Tensor:
    """For each element of the result, the sum of the `codes` that it multiplies."""
    wide = codes.cast(op.dtype)
    if not isinstance(op, graph.ConvOp):
        return _spread(_summed(wide, -1), op.shape)
    groups, pixels = op.groups.data, op.shape[:-1]
    by_group = tensors.reshape(wide, (*wide.shape[:-1], groups, contiguous_k(op)))
    by_pixel = tensors.reshape(_summed(by_group, -1), by_group.shape[:-1])
    ones = tensors.constant(np.ones((math.prod(op.window.data), groups), np.int32))
    by_window = tensors.rebuild(op, [by_pixel, ones], (*pixels, groups), None, **changes)
    filters = (*pixels, groups, op.shape[-1] // groups)
    return tensors.reshape(_spread(tensors.unsqueeze(by_window, by_window.rank), filters), op.shape)


def _as_bytes(value: SSAValue, k_axis: int | None, steps: int = LOOKBACK) -> _Bytes | None:
    """Zero points may vary along all axes but `k_axis`. Without one, they must be scalars."""
    op, x = value.owner, Tensor(value)
    if x.dtype in _CENTRES:
        return _Bytes(x, _CENTRES[x.dtype], codes=x)
    if x.dtype is not DType.I32 or not steps:
        return None
    if x.weights is not None:
        low, high = value_range(value)
        return _Bytes(x, max(high - 127, min(low + 128, 0))) if high - low < 256 else None
    if isinstance(op, graph.CastOp):
        found = _as_bytes(op.input, k_axis, steps - 1)
        return replace(found, value=x) if found else None
    if isinstance(op, graph.ViewOp):
        found = _as_bytes(op.input, k_axis if _only_adds_batch_axes(op) else None, steps - 1)
        return replace(found, value=x, codes=None) if found else None
    if not isinstance(op, graph.ElementwiseOp) or op.function.data != "sub":
        return None
    minuend, zero_point = map(Tensor, op.inputs)
    if minuend.shape != x.shape or not (found := _as_bytes(minuend.value, k_axis, steps - 1)):
        return None
    if isinstance(number := zero_point.splat, int) and abs(number) < 2**8:
        return replace(found, value=x, middle=found.middle - number)
    if zero_point.rank:
        if k_axis is None or _varies_along(zero_point, k_axis):
            return None
        zero_point = tensors.narrow(zero_point, k_axis, 0, 1)
    return replace(found, value=x, zero_points=(*found.zero_points, zero_point))


def _only_adds_batch_axes(op: graph.ViewOp) -> bool:
    source = Tensor(op.input)
    keeps_order = isinstance(op, graph.ReshapeOp | graph.BroadcastOp)
    return keeps_order and source.rank >= 2 and op.shape[-source.rank :] == source.shape


def _varies_along(x: Tensor, axis: int) -> bool:
    """It counts as varying if the axis may be empty, since its first element is then no value."""
    axes = [dims.Variable(None, size) for size in x.shape]
    is_filled = dims.surely_le(1, x.shape[axis])
    return not is_filled or varies_with(axes[axis], x.value, [each.dim for each in axes])


def widen_in_window(op: graph.ConvOp) -> Tensor | None:
    """A depthwise convolution of bytes -> one of floats that reads the bytes, padding and all.

    It has no K to fill words with, and a float's multiply-add is one instruction.
    """
    if op.dtype is not DType.I32 or op.term != "mul" or not op.is_depthwise:
        return None
    found = _as_bytes(op.input, None)
    if found is None or (zero := found.zero(dtype := found.stored_type)) is None:
        return None
    if not is_exact_in_float32(op):
        return None
    codes, pads = found.narrowed(dtype), (0,) * len(op.pads.data)
    image = codes if op.is_unpadded else padded_image(op, codes, op.groups.data, zero)
    operands = [image.cast(DType.F32) - zero.cast(DType.F32), Tensor(op.weights).cast(DType.F32)]
    return tensors.rebuild(op, operands, op.shape, DType.F32, pads=pads).cast(op.dtype)
