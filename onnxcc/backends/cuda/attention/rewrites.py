"""Removes ops before attention that would each store a copy of the queries, keys or values."""

from __future__ import annotations

from xdsl.ir import SSAValue

from onnxcc.dialects import dims, graph
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.rewrites.attention import as_attention, steps_from
from onnxcc.rewrites.driver import Patterns
from onnxcc.rewrites.matching import either_order, viewed
from onnxcc.rewrites.views import viewed_as

SMALLEST_SCALE = 2.0**-8
"""Without a smaller one, the dot products could overflow."""

ATTENTION_OPERANDS = Patterns()


@ATTENTION_OPERANDS.add
def scale_scores(op: graph.MatmulOp) -> Tensor | None:
    """(q * a) @ (k * b) -> (q @ k) * (a * b). PyTorch exports attention with both scaled."""
    found = [_scaling(viewed(operand)) for operand in op.operands]
    if not any(found) or (steps := steps_from(op)) is None or as_attention(steps) is None:
        return None
    operands, scale = [], 1.0
    for operand, scaling in zip(op.operands, found, strict=True):
        operands.append(viewed_as(operand, scaling[0]) if scaling else Tensor(operand))
        scale *= scaling[1] if scaling else 1
    return tensors.rebuild(op, operands, op.shape) * scale


def _scaling(value: SSAValue) -> tuple[Tensor, float] | None:
    """The tensor and the constant that `value` is the product of."""
    for x, factor in (map(Tensor, pair) for pair in either_order(value, "mul")):
        if x.rank and (scale := factor.splat) is not None and SMALLEST_SCALE <= scale <= 1:
            return x, scale
    return None


@ATTENTION_OPERANDS.add
def slice_at_constant(op: graph.GatherOp) -> Tensor | None:
    """gather(x, constant) -> a view of x, as when a layer picks its cache from a stack."""
    x, positions, axis = Tensor(op.input), Tensor(op.positions), op.axis.data
    if positions.size != 1 or (position := positions.splat) is None:
        return None
    start = int(position) + (x.shape[axis] if position < 0 else 0)
    if not dims.surely_within(start, x.shape[axis]):
        return None
    return tensors.reshape(tensors.narrow(x, axis, start, 1), op.shape)
