"""Reductions along axes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.frontend.axes import axis_of
from onnxcc.frontend.registry import Node, operator

REDUCTIONS: Mapping[str, Callable[[Tensor, Sequence[int]], Tensor]] = {
    "ReduceSum": partial(tensors.reduce, "add"),
    "ReduceProd": partial(tensors.reduce, "mul"),
    "ReduceMin": partial(tensors.reduce, "min"),
    "ReduceMax": partial(tensors.reduce, "max"),
    "ReduceMean": tensors.mean,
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
    axes = sorted({axis_of(axis, x.rank) for axis in axes})
    result = REDUCTIONS[node.op_type](x, axes)
    return result if keepdims else tensors.squeeze(result, *axes)
