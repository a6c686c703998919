"""Helpers with which patterns match the ops that define a value."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from xdsl.ir import SSAValue

from onnxcc.dialects import dims, graph
from onnxcc.dialects.attributes import dtype_of, shape_of
from onnxcc.dialects.dims import Dim

MAX_VIEW_DEPTH = 8
"""How many views are folded into one index expression."""


def arguments(value: SSAValue, function: str) -> Sequence[SSAValue]:
    """The operands of `value`, if it is the result of `function`; else none."""
    op = value.owner
    return op.inputs if isinstance(op, graph.ElementwiseOp) and op.function.data == function else ()


def either_order(value: SSAValue, function: str) -> Iterator[Sequence[SSAValue]]:
    if pair := arguments(value, function):
        yield from (pair, pair[::-1])


def viewed(value: SSAValue) -> SSAValue:
    """What `value` is a view of, with the same element type."""
    while isinstance(op := value.owner, graph.ViewOp) and op.dtype is dtype_of(op.input):
        value = op.input
    return value


def varies_with(
    variable: dims.Variable, value: SSAValue, index: Sequence[Dim], steps: int = 16
) -> bool:
    """Whether the element of `value` at `index` may change with `variable`."""
    op = value.owner
    if variable not in dims.leaves(*index):
        return False
    if steps > 0 and isinstance(op, graph.ViewOp):
        return varies_with(variable, op.input, op.source_index(index), steps - 1)
    if steps > 0 and isinstance(op, graph.ElementwiseOp | graph.CastOp):
        operands = (x for x in op.operands if shape_of(x))
        return any(varies_with(variable, x, index, steps - 2) for x in operands)
    return True


def is_contiguous(value: SSAValue, axis: int) -> bool:
    """Whether `axis` runs through consecutive elements of whatever `value` is a view of."""
    axes = [dims.Variable(None, size) for size in shape_of(value)]
    index: dims.Shape = tuple(each.dim for each in axes)
    if shape_of(value)[axis] == 1:
        return True
    for _ in range(MAX_VIEW_DEPTH):
        if not isinstance(value.owner, graph.ViewOp):
            return dims.stride(dims.linearize(index, shape_of(value)), axes[axis]) == 1
        index, value = value.owner.source_index(index), value.owner.input
    return False


def stays_contiguous(
    shape: dims.Shape, views: Sequence[graph.BijectionOp], axis: int, run: int | None = None
) -> bool:
    """Whether an axis of `shape` has a stride of 1 after `views`, at least within each `run`."""
    index: list[Dim] = [dims.Variable(None, size).dim for size in shape]
    step = dims.Variable(None, run or shape[axis])
    index[axis] = step.dim + (dims.Variable(None, shape[axis] // run).dim * run if run else 0)
    for view in views:
        index, shape = list(view.result_index(index)), view.shape
    return dims.stride(dims.linearize(index, shape), step) == 1
