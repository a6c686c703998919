"""Chooses each convolution's vector axis: the filters, as in a GEMM, or the pixels.

A GEMM wants many filters in each group, and channels last. A direct convolution wants many pixels,
and channels first. Either transposes what comes in the other layout. Costs are in vector
multiply-adds, for one vector's worth of pixels.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from xdsl.ir import SSAValue

from onnxcc.backends.common.int16x2 import is_exact_in_float32
from onnxcc.backends.cpu.small_k import MOST_K
from onnxcc.backends.cpu.windows import MOST_TAPS
from onnxcc.backends.cpu.winograd import suits_winograd
from onnxcc.backends.targets.processors import Target
from onnxcc.dialects import graph
from onnxcc.dialects.attributes import shape_of
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.rewrites.driver import Pattern
from onnxcc.rewrites.matching import is_contiguous, stays_contiguous

TYPICAL_SIDE = 56
"""Stands in for a size that only a run knows."""
COPY, TRANSPOSE, SCATTER = 4, 20, 80
"""The costs of moving one vector: as it is, through a transposed block, and lane by lane."""
ADDRESS = 2
"""The cost of finding one pixel's address for one tap, which a GEMM does for each group."""
UNALIGNED = 1.1
"""How much a direct convolution loses by loads that straddle cache lines."""
STAGING, COLD_STAGING, CACHED_WEIGHTS = 1, 8, 1 << 17
"""The cost of copying a weight once for each image, and that if there are too many to be cached."""
WINDOW = 1.5
"""How much a depthwise window loses by loading more than a GEMM does."""
WINOGRAD, WINOGRAD_TRANSFORM = 4 / 9, 100
"""The share of the multiplications that remains, and what each channel's transforms cost."""


def direct_convolutions(target: Target) -> Pattern:
    def choose_vector_axis(op: graph.ConvOp) -> Tensor | None:
        """conv(x, w) -> a direct one, where that costs less. Small integers become floats."""
        channels, filters = shape_of(op.input)[-1], op.shape[-1]
        if op.is_direct or op.term != "mul" or 0 in (*shape_of(op.input), *op.shape):
            return None
        if not isinstance(channels, int) or not isinstance(filters, int):
            return None
        dtype = op.dtype if op.dtype.is_float else DType.F32
        costs = _Costs(op, channels, filters, target.lanes(dtype))
        if costs.along_filters() <= costs.along_pixels():
            return None
        if op.dtype is not dtype and not is_exact_in_float32(op):
            return None
        operands = [Tensor(value).cast(dtype) for value in op.operands]
        return tensors.rebuild(op, operands, op.shape, dtype, direct=1).cast(op.dtype)

    return choose_vector_axis


def typical(size: Dim, stride: int = 1) -> int:
    return size if isinstance(size, int) else math.ceil(TYPICAL_SIDE / stride)


def _padded(count: int, unit: int) -> int:
    return math.ceil(count / unit) * unit


@dataclass(frozen=True)
class _Costs:
    op: graph.ConvOp
    channels: int
    filters: int
    lanes: int

    @property
    def inputs(self) -> int:
        """How many elements of the image there are for each pixel of the result."""
        axes = zip(self.op.strides.data, self.op.window.data, strict=True)
        return self.channels * math.prod(map(min, axes))

    def along_filters(self) -> float:
        op, groups, taps = self.op, self.op.groups.data, math.prod(self.op.window.data)
        depth, columns = self.channels // groups, self.filters // groups
        cost: float
        if columns > 1:
            unit = self.lanes if taps * depth <= MOST_K else 2 * self.lanes
            cost = taps * self.channels * _padded(columns, unit)
            if op.dtype.is_integer:
                cost /= 4 if groups == 1 else math.gcd(depth, 4)
            elif suits_winograd(op) and Tensor(op.weights).is_known:
                cost = cost * WINOGRAD + WINOGRAD_TRANSFORM * (self.channels + self.filters)
            cost += groups * taps * self.lanes * ADDRESS
        elif depth == 1 and groups > 1 and taps <= MOST_TAPS:
            cost = taps * _padded(groups, self.lanes) * WINDOW
        else:  # the generic schedule
            cost = taps * groups * _padded(depth, self.lanes if depth > 1 else 1) * COPY
        cost += 0 if is_contiguous(op.input, -1) else TRANSPOSE * self.inputs
        turning = 2 * TRANSPOSE if columns > 1 else SCATTER
        return cost + (turning * self.filters if _is_stored_as_planes(op.result) else 0)

    def along_pixels(self) -> float:
        op = self.op
        *_, height, width = map(typical, (1, *op.shape[1:-1]))
        halo = (op.window.data[-1] - 1) * op.dilations.data[-1] // op.strides.data[-1]
        computed = _padded((height - 1) * (width + halo // 2) + width, self.lanes)
        k = typical(shape_of(op.weights)[0])
        staging = STAGING if k * self.filters <= CACHED_WEIGHTS else COLD_STAGING
        waste = (computed + staging * self.lanes) / (height * width)
        copy = COPY * _padded(width, self.lanes) / width
        cost = k * self.filters * UNALIGNED * waste
        cost += self.inputs * (copy if is_contiguous(op.input, -2) else TRANSPOSE * waste)
        return cost + self.filters * (
            copy if _is_stored_as_planes(op.result) else TRANSPOSE * waste
        )


def _is_stored_as_planes(value: SSAValue) -> bool:
    """Whether the views in the epilogue of `value` make its width the contiguous axis."""
    shape, views = shape_of(value), list[graph.BijectionOp]()
    while value.first_use is not None:
        follower = value.first_use.operation
        if isinstance(follower, graph.BijectionOp):
            views.append(follower)
        elif not isinstance(follower, graph.ElementwiseOp | graph.CastOp):
            break
        value = follower.result
    return bool(views) and shape[-2] != 1 and stays_contiguous(shape, views, -2)
