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
from onnxcc.lowering.fusion.attention import find_chains, row_blocks
from onnxcc.lowering.fusion.elements import Elements, Place
from onnxcc.lowering.fusion.groups import WRITERS, Group, plan_groups
from onnxcc.lowering.fusion.origins import note_origins
from onnxcc.lowering.fusion.roots import Loops, allocate, build_anchor
from onnxcc.lowering.fusion.writers import build_writer
from onnxcc.lowering.provider import Provider


def fuse(module: ModuleOp, providers: Sequence[Provider], merges: bool = True) -> None:
    """Unless it `merges`, every op but a view gets a nest of its own."""
    chain_rows = {provider.name: provider.chain_rows for provider in providers}
    for block in tensor_blocks(module):
        if isinstance(partition := block.parent_op(), program.PartitionOp):
            _fuse_block(block, merges, chain_rows[partition.provider.data])


def _fuse_block(block: Block, merges: bool, chain_rows: int) -> None:
    groups = plan_groups(block, merges)
    chains = find_chains(groups)
    chained = {group for chain in chains.values() for group in chain}
    ops = [op for op in block.ops if isinstance(op, graph.TensorOp)]
    elements = Elements()
    buffers: dict[SSAValue, SSAValue] = {}
    for op in ops:
        if (group := groups.get(op)) is not None and group not in chained:
            with building(block, before=op):
                buffers[op.result] = buffer = allocate(op.dtype, op.shape)
                buffer.name_hint = op.result.name_hint
                if group in chains:
                    _build_chain(chains[group], group, Place(buffer), elements, chain_rows)
                else:
                    _build_group(group, Place(buffer), elements)
            note_origins(op, buffer, buffers)
    for op in reversed(ops):
        if op.result in buffers:
            op.result.replace_all_uses_with(buffers[op.result])
        block.erase_op(op)


def _build_chain(
    inner: Sequence[Group], last: Group, target: Place, elements: Elements, height: int
) -> None:
    assert inner[-1].anchor is not None
    with located(inner[-1].anchor.location), row_blocks(inner[-1].root.shape, height) as rows:
        for group in inner:
            _build_group(group, rows.place_for(group.root), elements, rows.loops)
        _build_group(last, target, elements, rows.loops)


def _build_group(
    group: Group, target: Place, elements: Elements, loops: Loops = scalars.nest
) -> None:
    root, anchor = group.root, group.anchor

    def finish(index: Sequence[Dim], element: Scalar) -> None:
        assert anchor is not None
        for view in group.views:
            index = view.result_index(index)
        elements.given = {anchor.result: element}
        target.store(elements.read(root.result, index), index)
        elements.given = {}

    if anchor is None:
        with loops(root.shape) as index:
            target.store(elements.compute(root, index), index)
    elif isinstance(anchor, WRITERS):
        build_writer(anchor, elements.read, target.buffer)
    else:
        with located(anchor.location):
            build_anchor(anchor, elements.read, finish, loops)
    elements.places[root.result] = target
