"""Multiplies bytes four at a time, on targets that have an instruction for it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from xdsl.ir import SSAValue

from onnxcc.backends.cpu.int16x2 import LOOKBACK, as_dot_product, depth_of
from onnxcc.backends.cpu.packing import has_few_channels, padded_image
from onnxcc.dialects import graph
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.functions import LARGEST_UDOT4_WEIGHT

_CENTRES = {DType.I8: 0, DType.U8: 128}


@dataclass(frozen=True)
class _Bytes:
    """Of a value for which `value + sum(zero_points) - middle` surely fits in an int8."""

    middle: int
    zero_points: tuple[SSAValue, ...] = ()
    """The scalars that only a run knows. The others are part of `middle`."""
    codes: Tensor | None = None
    """Bytes of the value's shape that it differs from by one number, if there are such."""


def join_bytes(op: graph.ContractionOp) -> Tensor | None:
    """A product of int32 values that fit in a byte -> one of a quarter of the depth."""
    weights = _as_bytes(op.weights, LOOKBACK)
    is_signed = weights is not None and (weights.middle, weights.zero_points) == (0, ())
    return _in_fours(op, "dot4", DType.I8) if is_signed else None


def join_unsigned_bytes(op: graph.ContractionOp) -> Tensor | None:
    """The same with unsigned inputs, for weights of 7 bits, as quantisers' `reduce_range` gives."""
    weights = Tensor(op.weights).known
    if op.dtype is not DType.I32 or weights is None or weights.dtype == object:
        return None
    is_small = max(weights.max(initial=0), -int(weights.min(initial=0))) <= LARGEST_UDOT4_WEIGHT
    return _in_fours(op, "udot4", DType.U8) if is_small else None


def lacks_one_channel(op: graph.ContractionOp) -> bool:
    """As a colour image does, for its pixels to be whole words."""
    return isinstance(op, graph.ConvOp) and has_few_channels(op) and depth_of(op) % 4 == 3


def add_channel(op: graph.ConvOp) -> Tensor | None:
    """Give such an image of bytes that channel, and its padding with it."""
    if op.dtype is not DType.I32 or op.term != "mul" or not lacks_one_channel(op):
        return None
    found, known = _as_bytes(op.input, LOOKBACK), Tensor(op.weights).known
    if known is None or known.dtype == object or found is None or found.zero_points:
        return None
    if not 0 <= (zero := _CENTRES[DType.U8] - found.middle) < 256:
        return None
    depth, filters = depth_of(op), known.shape[1]
    image = padded_image(op, (Tensor(op.input) + zero).cast(DType.U8), depth + 1, zero)
    by_tap = known.reshape(math.prod(op.window.data), -1, filters)
    weights = tensors.constant(np.pad(by_tap, [(0, 0), (0, 1), (0, 0)]).reshape(-1, filters))
    pads = (0,) * len(op.pads.data)
    return tensors.rebuild(op, [image.cast(op.dtype) - zero, weights], op.shape, pads=pads)


def _in_fours(op: graph.ContractionOp, term: str, dtype: DType) -> Tensor | None:
    """The input may lie around another centre than `dtype`: x @ w = (x - c) @ w + c * sum(w).

    That of a convolution with padding may not, since the padding would not move with it.
    """
    if op.dtype is not DType.I32 or op.term != "mul" or depth_of(op) % 4 != 0 or depth_of(op) == 0:
        return None
    if (found := _as_bytes(op.input, LOOKBACK)) is None:
        return None
    is_centred = (found.middle, found.zero_points) == (_CENTRES[dtype], ())
    if not is_centred and isinstance(op, graph.ConvOp) and not op.is_unpadded:
        return None
    centre = Tensor.literal(found.middle - _CENTRES[dtype], op.dtype)
    for zero_point in found.zero_points:
        centre -= Tensor(zero_point)
    if (codes := found.codes) is None or codes.dtype is not dtype:
        codes = (Tensor(op.input) - centre).cast(dtype)
    product, weights = as_dot_product(op, term, codes), Tensor(op.weights)
    if is_centred:
        return product
    totals = tensors.reduce("add", weights, [weights.rank - 2])
    return product + tensors.reshape(totals, tensors.replaced(weights.shape, -2, 1)) * centre


def _as_bytes(value: SSAValue, steps: int) -> _Bytes | None:
    op, x = value.owner, Tensor(value)
    if (known := x.known) is not None and known.dtype != object:
        wide = x.dtype.widened.convert(known)
        if wide.min(initial=0) >= -128 and wide.max(initial=0) < 128:
            return _Bytes(0)
    if x.dtype in _CENTRES:
        return _Bytes(_CENTRES[x.dtype], codes=x)
    if not steps or x.dtype is not DType.I32:
        return None
    if isinstance(op, graph.ViewOp | graph.CastOp) and Tensor(op.input).dtype.is_integer:
        found = _as_bytes(op.input, steps - 1)
        return replace(found, codes=None) if found and isinstance(op, graph.ViewOp) else found
    if isinstance(op, graph.ElementwiseOp) and op.function.data == "sub":
        minuend, zero_point = op.inputs
        if Tensor(zero_point).rank or not (found := _as_bytes(minuend, steps - 1)):
            return None
        if isinstance(number := Tensor(zero_point).splat, int) and abs(number) < 2**8:
            return replace(found, middle=found.middle - number)
        return replace(found, zero_points=(*found.zero_points, zero_point))
    return None
