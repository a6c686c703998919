"""Splits a full reduction in two stages, so that threads can share the first."""

from __future__ import annotations

from onnxcc.dialects import dims, graph
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.tensors import Tensor

SHORTEST_ROW = 64
FEWEST_ELEMENTS = 1 << 15


def split_reduction(op: graph.ReduceOp) -> Tensor | None:
    """reduce(x) -> reduce(reduce(x, last axis)). The shape alone fixes the order."""
    x, (*outer, last) = Tensor(op.input), op.axes.data or (0,)
    if not outer or dims.product(op.shape) != 1 or dims.surely_le(x.size, FEWEST_ELEMENTS):
        return None
    if not dims.surely_le(SHORTEST_ROW, x.shape[last]):
        return None
    return tensors.reduce(op.combiner.data, tensors.reduce(op.combiner.data, x, [last]), outer)
