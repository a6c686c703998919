"""Moves a broadcast between axes of one name up to where a tensor is stored anyway.

Such a broadcast almost never repeats anything. But fusion cannot know that, and would store its
operand: a matmul would lose its epilogue, and attention would store its scores.
"""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from onnxcc.dialects import dims, graph
from onnxcc.dialects.base import dims_in
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.insertion import building
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim, Shape, Symbol
from onnxcc.dialects.module import bound_symbols, tensor_blocks
from onnxcc.rewrites.axes import compares_hinted_sizes
from onnxcc.rewrites.driver import erase, replace
from onnxcc.rewrites.independence import on_operands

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
        operands = [{}] if isinstance(op, graph.BroadcastOp) else on_operands(op, wider)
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


def _with_sizes(shape: Shape, sizes: Sizes) -> Shape:
    return tuple(sizes.get(axis, size) for axis, size in enumerate(shape))


def _broadcast(value: SSAValue, sizes: Sizes) -> Tensor:
    x = Tensor(value)
    if not sizes:
        return x
    return tensors.build(graph.BroadcastOp, [x], x.dtype, _with_sizes(x.shape, sizes))
