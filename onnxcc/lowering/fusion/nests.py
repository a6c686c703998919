"""The passes `fuse` and `make-loops`: each fusion group becomes a buffer and a kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from onnxcc.dialects import graph, program
from onnxcc.dialects.builders.insertion import building, located
from onnxcc.dialects.builders.scalars import Scalar, allocate, nest, store
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.module import tensor_blocks
from onnxcc.lowering.fusion.attention import build_attention
from onnxcc.lowering.fusion.elements import Elements
from onnxcc.lowering.fusion.groups import WRITERS, Group, plan_groups
from onnxcc.lowering.fusion.origins import note_origins
from onnxcc.lowering.fusion.roots import build_root
from onnxcc.lowering.fusion.splitting import build_split_nest
from onnxcc.lowering.fusion.suppression import build_tiled_suppress
from onnxcc.lowering.fusion.updates import copied_tensor, sink_updates
from onnxcc.lowering.fusion.writers import build_writer
from onnxcc.lowering.provider import Provider


def fuse(module: ModuleOp, providers: Sequence[Provider], merges: bool = True) -> None:
    """Unless it `merges`, every op but a view gets a kernel of its own."""
    by_name = {provider.name: provider for provider in providers}
    for block in tensor_blocks(module):
        if isinstance(partition := block.parent_op(), program.PartitionOp):
            provider = by_name[partition.provider.data]
            sink_updates(block)
            groups = plan_groups(block, merges, provider)
            _fuse_block(block, groups, provider)


def _fuse_block(block: Block, groups: Mapping[graph.TensorOp, Group], provider: Provider) -> None:
    ops = [op for op in block.ops if isinstance(op, graph.TensorOp)]
    elements = Elements()
    for op in ops:
        if (group := groups.get(op)) is not None:
            with building(block, before=op):
                buffer = allocate(op.dtype, op.shape, _source_buffer(op, elements.buffers))
                buffer.name_hint = op.result.name_hint
                _build_group(group, buffer, elements, provider)
            note_origins(op, buffer, elements.buffers)
            elements.buffers[op.result] = buffer
    for op in reversed(ops):
        if op.result in elements.buffers:
            op.result.replace_all_uses_with(elements.buffers[op.result])
        block.erase_op(op)


def _source_buffer(op: graph.TensorOp, buffers: Mapping[SSAValue, SSAValue]) -> SSAValue | None:
    """The buffer that the op's first nest only copies, if there is one."""
    source = copied_tensor(op, buffers)
    if source is None or isinstance(source.owner, graph.TensorOp):
        return None if source is None else buffers.get(source)
    return source


def _build_group(group: Group, buffer: SSAValue, elements: Elements, provider: Provider) -> None:
    output, root = group.output, group.root

    def finish(index: Sequence[Dim], element: Scalar) -> None:
        assert root is not None
        for view in group.views:
            index = view.result_index(index)
        with elements.giving(root.result, element):
            store(elements.read(output.result, index), buffer, index)

    def compute(index: Sequence[Dim]) -> None:
        store(elements.compute(output, index), buffer, index)

    if root is None and provider.splits_axes:
        build_split_nest(output.shape, compute)
    elif root is None:
        with nest(output.shape) as index:
            compute(index)
    elif isinstance(root, graph.SuppressOp) and provider.suppresses_in_tiles:
        build_tiled_suppress(root, elements.read, buffer)
    elif isinstance(root, WRITERS):
        build_writer(root, elements.read, buffer)
    elif group.attention is not None:
        with located(group.attention.softmax.location):
            build_attention(group.attention, elements, finish)
    else:
        with located(root.location):
            build_root(root, elements.read, finish)
