"""Follows an axis through the ops that treat each position along it apart from the others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeVar

from onnxcc.dialects import dims, graph
from onnxcc.dialects.attributes import shape_of

T = TypeVar("T")


def on_operands(op: graph.TensorOp, changes: Mapping[int, T]) -> list[dict[int, T]] | None:
    """Move changes to the result's axes onto each operand's. None if the op mixes such an axis."""
    moved: list[dict[int, T]] = [{} for _ in op.operands]
    for axis, change in changes.items():
        if (sources := _source_axes(op, axis)) is None:
            return None
        for operand, source in zip(moved, sources, strict=True):
            if source is not None:
                operand[source] = change
    return moved


def _source_axes(op: graph.TensorOp, axis: int) -> Sequence[int | None] | None:
    """For each operand, its axis that runs along `axis`, or None if it stays the same."""
    match op:
        case graph.ElementwiseOp() | graph.CastOp() | graph.WidenOp():
            return [axis if shape_of(x) else None for x in op.operands]
        case graph.RowOp() | graph.ReduceOp() if axis not in op.axes.data:
            return [axis]
        case graph.TransposeOp():
            return [op.perm.data[axis]]
        case graph.BroadcastOp():
            source = axis - len(op.shape) + len(shape_of(op.input))
            if source < 0 or shape_of(op.input)[source] == 1:
                return [None]
            return [source] if shape_of(op.input)[source] == op.shape[axis] else None
        case graph.SliceOp() if is_whole(op, axis):
            return [axis]
        case graph.ReshapeOp():
            return _reshaped_from(op, axis)
        case graph.GatherOp() if 0 <= axis - op.axis.data < len(shape_of(op.positions)):
            return [None, axis - op.axis.data]
        case graph.MatmulOp():
            m, n = len(op.shape) - 2, len(op.shape) - 1
            is_shared = axis == m or shape_of(op.weights)[axis] == 1
            return [None if axis == n else axis, None if is_shared else axis]
    return None


def is_whole(op: graph.SliceOp, axis: int) -> bool:
    place = op.starts.data[axis], op.steps.data[axis], op.shape[axis]
    return place == (0, 1, shape_of(op.input)[axis])


def _reshaped_from(op: graph.ReshapeOp, axis: int) -> list[int] | None:
    """The operand's axis that becomes `axis`, if the reshape leaves that axis intact."""
    source, ends = shape_of(op.input), (op.shape[:axis], op.shape[axis + 1 :])
    for other, size in enumerate(source):
        around = source[:other], source[other + 1 :]
        if size == op.shape[axis] and [*map(dims.product, around)] == [*map(dims.product, ends)]:
            return [other]
    return None
