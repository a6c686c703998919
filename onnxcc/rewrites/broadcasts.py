"""Moves a broadcast between axes of one name up to where a tensor is stored anyway.

Such a broadcast almost never repeats anything. But fusion cannot know that, and would store its
operand: a matmul would lose its epilogue, and attention would store its scores.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from onnxcc.dialects import dims, graph
from onnxcc.dialects.attributes import shape_of
from onnxcc.dialects.base import dims_in
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.insertion import building
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim, Shape, Symbol
from onnxcc.dialects.module import bound_symbols, tensor_blocks
from onnxcc.rewrites.axes import compares_hinted_sizes
from onnxcc.rewrites.driver import erase, replace

Sizes = dict[int, Dim]
"""For some axes of a tensor, the sizes that they are broadcast to."""


def hoist_broadcasts(module: ModuleOp) -> None:
    """broadcast(op(x)) -> op(broadcast(x)), if nothing else reads op(x)."""
    for block in tensor_blocks(module):
        _sweep(block)


def _sweep(block: Block) -> None:
    unchecked: set[Symbol] = set()  # the symbols that a later op binds or compares
    for op in list(reversed(block.ops)):
        if compares_hinted_sizes(op):
            unchecked.update(dims.symbols(*dims_in(op)))
        unchecked.update(bound_symbols(op))
        if not isinstance(op, graph.TensorOp) or not (wider := _wider_axes(op)):
            continue
        operands = _operand_axes(op, wider)
        if operands is None or not unchecked.isdisjoint(dims.symbols(*wider.values())):
            continue
        with building(block, before=op):
            inputs = list(map(_broadcast, op.operands, operands))
            hoisted = tensors.rebuild(op, inputs, _with_sizes(op.shape, wider)).value
        hoisted.name_hint = op.result.name_hint
        for user in [use.operation for use in op.result.uses]:
            replace(user.results[0], hoisted)
            erase(user)
        erase(op)


def _wider_axes(op: graph.TensorOp) -> Sizes:
    """The axes that all users broadcast alike, if all only broadcast between equally named axes."""
    users = [use.operation for use in op.result.uses]
    views = [u for u in users if isinstance(u, graph.BroadcastOp) and u.parent is op.parent]
    if len(views) < len(users) or len({view.shape for view in views}) != 1:
        return {}
    shape = views[0].shape
    if list(map(dims.hinted, shape)) != list(map(dims.hinted, op.shape)):
        return {}
    return {axis: size for axis, size in enumerate(shape) if size != op.shape[axis]}


def _operand_axes(op: graph.TensorOp, wider: Sizes) -> Sequence[Sizes] | None:
    """How to broadcast each operand instead of the result. None if the op mixes such an axis."""
    match op:
        case graph.ElementwiseOp() | graph.CastOp() | graph.WidenOp():
            return [wider if shape_of(x) else {} for x in op.operands]
        case graph.RowOp() if wider.keys().isdisjoint(op.axes.data):
            return [wider]
        case graph.TransposeOp():
            return [{op.perm.data[axis]: size for axis, size in wider.items()}]
        case graph.BroadcastOp():
            return [{}]
        case graph.SliceOp() if all(_is_whole(op, axis) for axis in wider):
            return [wider]
        case graph.ReshapeOp():
            sources = {_source_axis(op, axis): size for axis, size in wider.items()}
            kept = {axis: size for axis, size in sources.items() if axis is not None}
            return [kept] if len(kept) == len(wider) else None
        case graph.GatherOp():
            axes = range(op.axis.data, op.axis.data + len(shape_of(op.positions)))
            if all(axis in axes for axis in wider):
                return [{}, {axis - axes.start: size for axis, size in wider.items()}]
        case graph.MatmulOp():
            m, n, weights = len(op.shape) - 2, len(op.shape) - 1, shape_of(op.weights)
            left = {axis: size for axis, size in wider.items() if axis != n}
            right = {a: size for a, size in wider.items() if a != m and weights[a] != 1}
            return [left, right]
    return None


def _is_whole(op: graph.SliceOp, axis: int) -> bool:
    place = op.starts.data[axis], op.steps.data[axis], op.shape[axis]
    return place == (0, 1, shape_of(op.input)[axis])


def _source_axis(op: graph.ReshapeOp, axis: int) -> int | None:
    """The operand's axis that becomes `axis`, if the reshape leaves that axis intact."""
    source, ends = shape_of(op.input), (op.shape[:axis], op.shape[axis + 1 :])
    for other, size in enumerate(source):
        around = source[:other], source[other + 1 :]
        if size == op.shape[axis] and [*map(dims.product, around)] == [*map(dims.product, ends)]:
            return other
    return None


def _with_sizes(shape: Shape, sizes: Sizes) -> Shape:
    return tuple(sizes.get(axis, size) for axis, size in enumerate(shape))


def _broadcast(value: SSAValue, sizes: Sizes) -> Tensor:
    x = Tensor(value)
    if not sizes:
        return x
    return tensors.build(graph.BroadcastOp, [x], x.dtype, _with_sizes(x.shape, sizes))
