"""Finds the concats that make a loop's value longer, so that its buffer can grow in place."""

from __future__ import annotations

from functools import reduce

from xdsl.ir import BlockArgument, Operation, SSAValue

from onnxcc.dialects import graph, program
from onnxcc.dialects.base import yielded
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.builders.updates import append


def append_to_carried(op: graph.ConcatOp) -> Tensor | None:
    """concat(x, a, b) -> append(append(x, a), b), along the leading axis of a carried x."""
    axis, (first, *rest) = op.axis.data, map(Tensor, op.inputs)
    is_leading = all(size == 1 for size in op.shape[:axis])
    if not is_leading or isinstance(first.shape[axis], int):
        return None
    if not _is_in_loop(op) or not _is_carried(first.value):
        return None
    return reduce(lambda x, rows: append(x, rows, axis), rest, first)


def _is_carried(value: SSAValue) -> bool:
    """Whether `value` is a loop's argument, or may be made from one in the same memory."""
    pending, seen = [value], {value}
    while pending and not isinstance(pending[-1], BlockArgument):
        new = set(_sources(pending.pop())) - seen
        pending += new
        seen |= new
    return bool(pending)


def _is_in_loop(op: Operation | None) -> bool:
    return op is not None and (isinstance(op, program.WhileOp) or _is_in_loop(op.parent_op()))


def _sources(value: SSAValue) -> list[SSAValue]:
    match op := value.owner:
        case graph.UpdateOp() | graph.ConcatOp() | graph.ReshapeOp():
            return [op.operands[0]]
        case program.IfOp():
            return [yielded(region)[op.results.index(value)] for region in op.regions]
        case program.WhileOp():
            return [x for x, y in zip(op.initial, op.results, strict=False) if y is value]
    return []
