"""Folds chains of views. Fusion makes any view free, but short chains let other patterns match."""

from __future__ import annotations

from xdsl.ir import SSAValue

from onnxcc.dialects import dims, graph
from onnxcc.dialects.attributes import shape_of
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.rewrites.driver import CANONICAL
from onnxcc.rewrites.matching import viewed


@CANONICAL.add
def drop_idle_view(op: graph.ReshapeOp | graph.BroadcastOp) -> Tensor | None:
    """A reshape or broadcast to the same shape does nothing."""
    return Tensor(op.input) if shape_of(op.input) == op.shape else None


@CANONICAL.add
def drop_idle_slice(op: graph.SliceOp) -> Tensor | None:
    """A slice of everything does nothing."""
    is_whole = set(op.starts.data) <= {0} and set(op.steps.data) <= {1}
    return Tensor(op.input) if is_whole and shape_of(op.input) == op.shape else None


@CANONICAL.add
def merge_reshapes(outer: graph.ReshapeOp) -> Tensor | None:
    """reshape(reshape(x)) -> reshape(x)"""
    if isinstance(inner := outer.input.owner, graph.ReshapeOp):
        return tensors.rebuild(outer, [Tensor(inner.input)], outer.shape)
    return None


@CANONICAL.add
def merge_transposes(outer: graph.TransposeOp) -> Tensor | None:
    """transpose(transpose(x, p), q) -> transpose(x, p[q])"""
    if isinstance(inner := outer.input.owner, graph.TransposeOp):
        perm = [inner.perm.data[axis] for axis in outer.perm.data]
        return tensors.transpose(Tensor(inner.input), perm)
    return None


@CANONICAL.add
def merge_slices(outer: graph.SliceOp) -> Tensor | None:
    """slice(slice(x)) -> slice(x)"""
    if isinstance(inner := outer.input.owner, graph.SliceOp):
        starts = inner.source_index(outer.starts.data)
        steps = [a * b for a, b in zip(inner.steps.data, outer.steps.data, strict=True)]
        if all(len(str(start)) < dims.LONGEST_SIZE for start in starts):
            return tensors.strided(Tensor(inner.input), starts, outer.shape, steps)
    return None


@CANONICAL.add
def merge_broadcasts(outer: graph.BroadcastOp) -> Tensor | None:
    """broadcast(broadcast(x)) -> broadcast(x)"""
    if isinstance(inner := outer.input.owner, graph.BroadcastOp):
        return tensors.rebuild(outer, [Tensor(inner.input)], outer.shape)
    return None


@CANONICAL.add
def transpose_before_broadcast(outer: graph.TransposeOp) -> Tensor | None:
    """transpose(broadcast(x)) -> broadcast(transpose(x))"""
    if isinstance(inner := outer.input.owner, graph.BroadcastOp):
        small = tensors.to_rank(Tensor(inner.input), len(outer.shape))
        return tensors.rebuild(inner, [tensors.transpose(small, outer.perm.data)], outer.shape)
    return None


def viewed_as(view: SSAValue, x: Tensor) -> Tensor:
    """The views that lead to `view`, taken of `x` in place of their source."""
    if viewed(view) is view:
        return x
    op = view.owner
    assert isinstance(op, graph.ViewOp)
    return tensors.rebuild(op, [viewed_as(op.input, x)], op.shape, x.dtype)
