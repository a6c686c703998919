"""Splits reductions to one value in two stages, so that threads can share the first."""

from __future__ import annotations

from onnxcc.dialects import dims, graph
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.origins import absorb
from onnxcc.rewrites.driver import erase_unused, replace

SHORTEST_ROW = 64
FEWEST_ELEMENTS = 1 << 15
_SIGNS = {"max": 1, "min": -1}


def split_reduction(op: graph.ReduceOp) -> Tensor | None:
    """reduce(x) -> reduce(reduce(x, last axis)). The shape alone fixes the order."""
    x, (*outer, last) = Tensor(op.input), op.axes.data or (0,)
    if not outer or dims.product(op.shape) != 1 or dims.surely_le(x.size, FEWEST_ELEMENTS):
        return None
    if not dims.surely_le(SHORTEST_ROW, x.shape[last]):
        return None
    return tensors.reduce(op.combiner.data, tensors.reduce(op.combiner.data, x, [last]), outer)


def merge_extremes(op: graph.ReduceOp) -> Tensor | None:
    """max(x), min(x) -> max(x * [1, -1]) * [1, -1], which reads each row from memory once."""
    if (other := _opposite_extreme(op)) is None:
        return None
    x, signs = Tensor(op.input), [_SIGNS[each.combiner.data] for each in (op, other)]
    row = x.shape[-1] if dims.surely_le(SHORTEST_ROW, x.shape[-1]) else x.size
    rows = tensors.reshape(x, [1 if row == x.size else dims.product(x.shape[:-1]), 1, row])
    factors = tensors.constant([[sign] for sign in signs], x.dtype)
    by_row = tensors.reduce("max", rows * factors, [2])
    if isinstance(merged := by_row.value.owner, graph.ReduceOp):
        absorb(merged, [other])
    both = tensors.reshape(tensors.reduce("max", by_row, [0]) * factors, [2])
    first, second = (tensors.reshape(tensors.entry(both, i), op.shape) for i in range(2))
    replace(other.result, second.value)
    erase_unused(other)
    return first


def _opposite_extreme(op: graph.ReduceOp) -> graph.ReduceOp | None:
    """For the minimum or the maximum of all of a float tensor, a later op that finds the other."""
    if not op.shape or dims.product(op.shape) != 1 or not op.dtype.is_float:
        return None
    for other in (use.operation for use in op.input.uses):
        if (
            isinstance(other, graph.ReduceOp)
            and {op.combiner.data, other.combiner.data} == _SIGNS.keys()
            and other.shape == op.shape
            and other.parent is op.parent
            and op.is_before_in_block(other)
        ):
            return other
    return None


REDUCTION_PATTERNS = merge_extremes, split_reduction
