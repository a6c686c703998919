"""Sinks transposes towards the outputs, where they meet their inverses and cancel.

A convolution works with channels last, between two transposes. Once those have sunk through the
ops in between, a whole network stays in that layout.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xdsl.ir import SSAValue

from onnxcc.dialects import dims, graph, scalar
from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.replay import replay
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.rewrites.driver import Patterns
from onnxcc.rewrites.views import merge_transposes

SINK_TRANSPOSES = Patterns([merge_transposes], once=True)


def _transposition(values: Sequence[SSAValue]) -> graph.TransposeOp | None:
    return next((v.owner for v in values if isinstance(v.owner, graph.TransposeOp)), None)


def _before(transpose: graph.TransposeOp, value: SSAValue) -> Tensor:
    """`value` in the layout of the transpose's input."""
    x, perm = Tensor(value), transpose.perm.data
    return tensors.transpose(x, [perm.index(axis) for axis in range(x.rank)])


def _has_fixed_layout(op: graph.TensorOp) -> bool:
    """Whether `op` is a concat that leaves the block, as a KV cache does.

    A transpose adds a copy.
    """
    leaves = any(not isinstance(use.operation, graph.TensorOp) for use in op.result.uses)
    return leaves and isinstance(op, graph.ConcatOp)


@SINK_TRANSPOSES.add
def cancel_across_reshape(outer: graph.TransposeOp) -> Tensor | None:
    """transpose(reshape(transpose(x))) -> reshape(x), as when an image's pixels become tokens."""
    reshape = outer.input.owner
    if not isinstance(reshape, graph.ReshapeOp) or not (inner := _transposition([reshape.input])):
        return None
    x, index = Tensor(inner.input), [dims.Variable(None, size).dim for size in outer.shape]
    source = inner.source_index(reshape.source_index(outer.source_index(index)))
    if dims.linearize(source, x.shape) != dims.linearize(index, outer.shape):
        return None
    return tensors.rebuild(reshape, [x], outer.shape)


@SINK_TRANSPOSES.add
def through_op(
    op: graph.ElementwiseOp
    | graph.CastOp
    | graph.SliceOp
    | graph.ConcatOp
    | graph.ReduceOp
    | graph.RowOp
    | graph.ScanOp,
) -> Tensor | None:
    """f(transpose(x)) -> transpose(f(x)), with the axes that f names renumbered."""
    if (transpose := _transposition(op.operands)) is None or _has_fixed_layout(op):
        return None
    perm = transpose.perm.data
    changes: dict[str, Any] = {}
    match op:
        case graph.SliceOp():
            changes["starts"] = transpose.source_index(op.starts.data)
            changes["steps"] = transpose.source_index(op.steps.data)
        case graph.ConcatOp() | graph.ScanOp():
            changes["axis"] = perm[op.axis.data]
        case graph.ReduceOp() | graph.RowOp():
            changes["axes"] = tuple(sorted(perm[axis] for axis in op.axes.data))
    inputs = [_before(transpose, value) for value in op.operands]
    result = tensors.rebuild(op, inputs, transpose.source_index(op.shape), **changes)
    return tensors.transpose(result, perm)


@SINK_TRANSPOSES.add
def through_gather(op: graph.GatherOp) -> Tensor | None:
    """gather(transpose(x)) -> transpose(gather(x)), where a list of positions keeps the rank."""
    transpose, positions = _transposition([op.input]), Tensor(op.positions)
    if transpose is None or positions.rank != 1:
        return None
    perm = transpose.perm.data
    result = tensors.gather(Tensor(transpose.input), positions, perm[op.axis.data])
    return tensors.transpose(result, perm)


@SINK_TRANSPOSES.add
def through_compute(op: graph.ComputeOp) -> Tensor | None:
    """Compute in the layout of a transposed source, if that makes reading it contiguous."""
    for load in op.walk():
        if isinstance(load, scalar.LoadOp) and (transpose := _transposition([load.source])):
            innermost = transpose.perm.data.index(len(transpose.shape) - 1)
            if len(transpose.shape) == len(op.shape) and _follows_axis(load, op, innermost):
                return _compute_before(op, transpose)
    return None


def _follows_axis(load: scalar.LoadOp, op: graph.ComputeOp, axis: int) -> bool:
    slots = load.slots()
    used = [slots.get(atom) for atom in dims.leaves(load.indices.data[axis])]
    return op.body.block.args[axis] in used


def _load_source(value: SSAValue, index: Sequence[Dim]) -> Scalar:
    if transpose := _transposition([value]):
        return scalars.load(transpose.input, transpose.source_index(index))
    return scalars.load(value, index)


def _compute_before(op: graph.ComputeOp, transpose: graph.TransposeOp) -> Tensor:
    def element(*index: Dim) -> Scalar:
        return replay(op, transpose.result_index(index), _load_source)

    shape: Shape = transpose.source_index(op.shape)
    return tensors.transpose(tensors.compute(shape, element), transpose.perm.data)
