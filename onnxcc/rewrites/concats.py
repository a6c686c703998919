"""Moves arithmetic into the parts of a concat, as when a rotary embedding swaps two halves.

A concat is always stored. Once the ops after it are moved inside, nothing else needs to be.
"""

from __future__ import annotations

from xdsl.ir import SSAValue

from onnxcc.dialects import graph
from onnxcc.dialects.attributes import shape_of
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.rewrites.driver import Patterns

SINK_CONCATS = Patterns(once=True)
MAX_DEPTH = 6
"""The most elementwise ops that are looked through, and so duplicated for the two parts."""


@SINK_CONCATS.add
def into_parts(op: graph.ElementwiseOp) -> Tensor | None:
    """f(concat(a, b), y) -> concat(f(a, y[:n]), f(b, y[n:])), where a and b come from slices."""
    for value in op.inputs:
        concat = value.owner
        if not isinstance(concat, graph.ConcatOp) or not value.has_one_use():
            continue
        sizes = [shape_of(part)[-1] for part in concat.inputs]
        is_pair = len(sizes) == 2 and concat.axis.data == len(op.shape) - 1
        if not is_pair or not all(isinstance(size, int) for size in sizes):
            continue
        if all(_reads_slice(part, MAX_DEPTH) for part in concat.inputs):
            first, second = sizes
            parts = _columns(op, 0, first, MAX_DEPTH), _columns(op, first, second, MAX_DEPTH)
            return tensors.concat(parts, concat.axis.data)
    return None


def _reads_slice(value: SSAValue, depth: int) -> bool:
    op = value.owner
    if depth and isinstance(op, graph.ElementwiseOp):
        return any(_reads_slice(operand, depth - 1) for operand in op.inputs)
    return isinstance(op, graph.SliceOp)


def _columns(op: graph.ElementwiseOp, start: Dim, count: Dim, depth: int) -> Tensor:
    """A slice of the op's result along the last axis, computed from slices of its operands."""

    def operand(value: SSAValue) -> Tensor:
        source = value.owner
        if not shape_of(value):
            return Tensor(value)
        if depth and isinstance(source, graph.ElementwiseOp) and _has_one_user(value):
            return _columns(source, start, count, depth - 1)
        if isinstance(source, graph.ConcatOp) and source.axis.data == len(op.shape) - 1:
            offset: Dim = 0
            for part in map(Tensor, source.inputs):
                if (offset, part.shape[-1]) == (start, count):
                    return part
                offset += part.shape[-1]
        return tensors.narrow(Tensor(value), -1, start, count)

    shape = tensors.replaced(op.shape, -1, count)
    return tensors.rebuild(op, [operand(value) for value in op.inputs], shape)


def _has_one_user(value: SSAValue) -> bool:
    return len({use.operation for use in value.uses}) == 1
