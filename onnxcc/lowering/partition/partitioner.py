"""Wraps each provider's ops in partitions that are as large as they can be."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from onnxcc.dialects import graph, program
from onnxcc.dialects.module import tensor_blocks
from onnxcc.lowering.partition.ordering import gather_providers
from onnxcc.lowering.partition.placement import Placement, Placements, can_follow, place
from onnxcc.lowering.provider import HOST, Provider
from onnxcc.rewrites.matching import MAX_VIEW_DEPTH


def partition(module: ModuleOp, providers: Sequence[Provider]) -> None:
    placements = place(module, providers)
    for block in tensor_blocks(module):
        ops = [op for op in block.ops if isinstance(op, graph.TensorOp)]
        if any(placements[op].provider.name != HOST for op in ops):
            gather_providers(block, placements)
            _repeat_views(block, placements)
        for provider, run in _runs(block, placements):
            _wrap(run, provider, block)


def _repeat_views(block: Block, placements: Placements) -> None:
    """Clone into each run the views that it reads, since a view that leaves a run is stored."""

    def localize(
        op: Operation, provider: Provider, own: dict[object, SSAValue], depth: int
    ) -> None:
        for user in op.walk():
            for position, value in enumerate(user.operands):
                view = value.owner
                if (
                    view not in own
                    and depth < MAX_VIEW_DEPTH
                    and isinstance(view, graph.TensorOp)
                    and view.parent is block
                    and can_follow(view)
                    and provider.takes(view)
                ):
                    repeated = view.clone()
                    repeated.location = view.location
                    block.insert_op_before(repeated, op)
                    own[view], placements[repeated] = repeated.result, Placement(provider)
                    localize(repeated, provider, own, depth + 1)
                user.operands[position] = own.get(view, value)

    for provider, run in _runs(block, placements):
        ops = [op for op in run if isinstance(op, graph.TensorOp)]
        own: dict[object, SSAValue] = {op: op.result for op in ops}
        for op in ops:
            localize(op, provider, own, 0)
    for view in reversed(block.ops):
        if can_follow(view) and view.results[0].first_use is None:
            block.erase_op(view)


def _runs(block: Block, placements: Placements) -> list[tuple[Provider, list[Operation]]]:
    """The runs of consecutive ops with one provider. Being consecutive, they form no cycle."""
    runs: list[tuple[Provider, list[Operation]]] = []
    is_open = False
    for op in block.ops:
        if isinstance(op, graph.TensorOp):
            provider = placements[op].provider
            if not is_open or runs[-1][0] is not provider:
                runs.append((provider, []))
            runs[-1][1].append(op)
            is_open = True
        elif is_open and isinstance(op, program.BindOp | program.CheckOp):
            runs[-1][1].append(op)
        elif not isinstance(op, program.ConstantOp | program.RandomOp):
            is_open = False
    return runs


def _wrap(ops: Sequence[Operation], provider: Provider, block: Block) -> None:
    """Put a partition where the last of `ops` is, so that the constants among them come first."""
    body, following = Block(), ops[-1].next_op
    for op in ops:
        body.add_op(block.detach_op(op))

    def is_outside(op: Operation) -> bool:
        return body.find_ancestor_op_in_block(op) is None

    values = [v for op in ops for v in op.results if any(is_outside(u.operation) for u in v.uses)]
    body.add_op(program.YieldOp.of(values))
    wrapper = program.PartitionOp.of((), [v.type for v in values], [body], provider=provider.name)
    if following is None:  # hand-written IR need not end in an output
        block.add_op(wrapper)
    else:
        block.insert_op_before(wrapper, following)
    for value, result in zip(values, wrapper.results, strict=True):
        result.name_hint = value.name_hint
        value.replace_uses_with_if(result, lambda use: is_outside(use.operation))
