"""Turns each partition's tensor ops into buffers and the loop nests that fill them."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from onnxcc.dialects import graph, program
from onnxcc.dialects.builders import scalars
from onnxcc.dialects.builders.insertion import building, located
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.module import tensor_blocks
from onnxcc.lowering.anchors import allocate, build_anchor
from onnxcc.lowering.elements import Elements
from onnxcc.lowering.groups import WRITERS, Group, plan_groups
from onnxcc.lowering.writers import build_writer


def fuse(module: ModuleOp) -> None:
    for block in tensor_blocks(module):
        if isinstance(block.parent_op(), program.PartitionOp):
            _fuse_block(block)


def _fuse_block(block: Block) -> None:
    groups = plan_groups(block)
    ops = [op for op in block.ops if isinstance(op, graph.TensorOp)]
    buffers: dict[SSAValue, SSAValue] = {}
    for op in ops:
        if op in groups:
            with building(block, before=op):
                buffers[op.result] = _build_group(groups[op], Elements(buffers))
    for op in reversed(ops):
        if op.result in buffers:
            op.result.replace_all_uses_with(buffers[op.result])
        block.erase_op(op)


def _build_group(group: Group, elements: Elements) -> SSAValue:
    root, anchor = group.root, group.anchor
    target = allocate(root.dtype, root.shape)
    target.name_hint = root.result.name_hint

    def finish(index: Sequence[Dim], element: Scalar) -> None:
        assert anchor is not None
        for view in group.views:
            index = view.result_index(index)
        elements.given = {anchor.result: element}
        scalars.store(elements.read(root.result, index), target, index)
        elements.given = {}

    if anchor is None:
        with scalars.nest(root.shape) as index:
            scalars.store(elements.compute(root, index), target, index)
    elif isinstance(anchor, WRITERS):
        build_writer(anchor, elements.read, target)
    else:
        with located(anchor.location):
            build_anchor(anchor, elements.read, finish)
    return target
