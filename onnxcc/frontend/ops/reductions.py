"""Reductions and running totals along axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from onnxcc.dialects import dims
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.arithmetic import equal, exp, is_nan, log, select, sqrt
from onnxcc.dialects.builders.shapes import as_size, require
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.functions import identity
from onnxcc.frontend.axes import axis_of
from onnxcc.frontend.ops.generators import coordinates
from onnxcc.frontend.ops.padding import pad_with
from onnxcc.frontend.progressions import closed_form
from onnxcc.frontend.registry import Node, operator

_sum = partial(tensors.reduce, "add")


def _real(x: Tensor) -> Tensor:
    return x if x.dtype.is_float else x.cast(DType.F64)


def _mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    if x.dtype.is_integer:  # so that the sum has room
        x = x.cast(DType.U64 if x.dtype.is_unsigned else DType.I64)
    return tensors.mean(x, axes)


def _sum_of_squares(x: Tensor, axes: Sequence[int]) -> Tensor:
    return _sum(x * x, axes)


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    highest = tensors.reduce("max", x, axes)
    shift = select(abs(highest) < math.inf, highest, 0)
    return log(_sum(exp(x - shift), axes)) + shift


REDUCTIONS: Mapping[str, Callable[[Tensor, Sequence[int]], Tensor]] = {
    "ReduceSum": _sum,
    "ReduceProd": partial(tensors.reduce, "mul"),
    "ReduceMin": partial(tensors.reduce, "min"),
    "ReduceMax": partial(tensors.reduce, "max"),
    "ReduceMean": _mean,
    "ReduceSumSquare": _sum_of_squares,
    "ReduceL1": lambda x, axes: _sum(abs(x), axes),
    "ReduceL2": lambda x, axes: sqrt(_sum_of_squares(_real(x), axes)),
    "ReduceLogSum": lambda x, axes: log(_sum(_real(x), axes)),
    "ReduceLogSumExp": lambda x, axes: _log_sum_exp(_real(x), axes),
}


@operator(*REDUCTIONS)
def reduce(
    x: Tensor,
    axes: Sequence[int] = (),
    *,
    keepdims: bool = True,
    noop_with_empty_axes: bool = False,
    node: Node,
) -> Tensor:
    if not axes and not noop_with_empty_axes:
        axes = range(x.rank)
    # As in PyTorch, a scalar takes axis 0 or -1: a Squeeze may have left nothing else.
    axes = sorted({axis_of(axis, max(x.rank, 1)) for axis in axes})[: x.rank]
    if (result := closed_form(node.op_type, x, axes)) is None:
        result = REDUCTIONS[node.op_type](x.widen(), axes).cast(x.dtype)
    return result if keepdims else tensors.squeeze(result, *axes)


def positions_along(x: Tensor, axis: int) -> Tensor:
    """Each element's position, as an int32 where that is enough: a vector holds twice as many."""
    dtype = DType.I32 if dims.surely_le(x.shape[axis], dims.MAX_SIZE) else DType.I64
    return coordinates(x.shape, axis).cast(dtype)


def position_of_extreme(combiner: str, x: Tensor, axis: int, last: bool = False) -> Tensor:
    """Where the "min" or "max" is along `axis`, which stays. A NaN beats every number."""
    is_extreme = equal(x, tensors.reduce(combiner, x, [axis]))
    if x.dtype.is_float:
        is_extreme |= is_nan(x)
    candidates = select(is_extreme, positions_along(x, axis), 0 if last else x.shape[axis])
    return tensors.reduce("max" if last else "min", candidates, [axis]).cast(DType.I64)


@operator("ArgMax", "ArgMin")
def arg_extreme(
    x: Tensor, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False, node: Node
) -> Tensor:
    axis, combiner = axis_of(axis, x.rank), node.op_type.removeprefix("Arg").lower()
    result = position_of_extreme(combiner, x, axis, select_last_index)
    has_answer = dims.maximum(dims.lt(0, x.shape[axis]), dims.eq(result.size, 0))
    require(has_answer, "an empty axis has no extreme")
    return result if keepdims else tensors.squeeze(result, axis)


@operator("CumSum", "CumProd")
def accumulate(
    x: Tensor, axis: Dim, *, exclusive: bool = False, reverse: bool = False, node: Node
) -> Tensor:
    combiner = "add" if node.op_type == "CumSum" else "mul"
    lines, axis = (x, axis_of(axis, x.rank)) if isinstance(axis, int) else (_around(x, axis), 1)
    size = lines.shape[axis]

    def in_direction(each: Tensor) -> Tensor:
        return tensors.narrow(each, axis, size - 1, size, -1) if reverse else each

    lines = in_direction(lines)
    if exclusive:
        neutral = Tensor.literal(identity(combiner, x.dtype), x.dtype)
        lines = pad_with(lines, {axis: (1, -1)}, neutral)
    return tensors.reshape(in_direction(tensors.scan(combiner, lines, axis)), x.shape)


def _around(x: Tensor, axis: Dim) -> Tensor:
    """View `x` with three axes, of which the middle one is `axis`. That may be fed at run time."""
    message = "axis {} is out of range for rank {}"
    require(dims.le(-x.rank, axis) * dims.lt(axis, x.rank), message, axis, x.rank)
    axis = as_size(axis % x.rank)

    def joined(is_included: Callable[[Dim, Dim], Dim]) -> Dim:
        size: Dim = 1
        for position, factor in enumerate(x.shape):
            size = as_size(size * dims.select(is_included(position, axis), factor, 1))
        return size

    return tensors.reshape(
        x, [joined(dims.lt), joined(dims.eq), joined(lambda a, b: dims.lt(b, a))]
    )
