"""Gives each op to the first provider that takes it, and wraps each provider's runs of ops."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation

from onnxcc.dialects import graph, program
from onnxcc.dialects.base import node_of
from onnxcc.dialects.module import tensor_blocks
from onnxcc.errors import CompileError
from onnxcc.lowering.provider import Provider


def partition(module: ModuleOp, providers: Sequence[Provider]) -> None:
    for block in tensor_blocks(module):
        for provider, ops in _runs(block, providers):
            _wrap(ops, provider, block)


def _runs(block: Block, providers: Sequence[Provider]) -> list[tuple[Provider, list[Operation]]]:
    """Stretches of ops with one provider. Being consecutive, they cannot form a cycle."""
    runs: list[tuple[Provider, list[Operation]]] = []
    is_open = False
    for op in block.ops:
        if isinstance(op, graph.TensorOp):
            provider = next((p for p in providers if p.takes(op)), None)
            if provider is None:
                raise CompileError(f"{node_of(op)}: no provider takes {op.name}")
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
    assert following is not None
    for op in ops:
        body.add_op(block.detach_op(op))

    def is_outside(op: Operation) -> bool:
        return body.find_ancestor_op_in_block(op) is None

    values = [v for op in ops for v in op.results if any(is_outside(u.operation) for u in v.uses)]
    body.add_op(program.YieldOp.of(values))
    wrapper = program.PartitionOp.of((), [v.type for v in values], [body], provider=provider.name)
    block.insert_op_before(wrapper, following)
    for value, result in zip(values, wrapper.results, strict=True):
        result.name_hint = value.name_hint
        value.replace_uses_with_if(result, lambda use: is_outside(use.operation))
