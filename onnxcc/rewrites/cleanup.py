"""Dead code, common subexpressions and equal weights."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from onnxcc.dialects import graph, program
from onnxcc.dialects.dims import Symbol
from onnxcc.dialects.module import bound_symbols, structure, tensor_blocks, used_symbols
from onnxcc.rewrites.driver import erase, move_before, replace

_REMOVABLE = (
    graph.TensorOp,
    program.ConstantOp,
    program.BindOp,
    program.RandomOp,
    program.CallOp,
    program.IfOp,
    program.WhileOp,
)


def eliminate_dead_code(module: ModuleOp) -> None:
    """Erase the ops that no output and no check needs."""
    _sweep(module.body.block, set())


def _sweep(block: Block, needed: set[Symbol]) -> None:
    for op in reversed(block.ops):
        is_dead = isinstance(op, _REMOVABLE) and all(x.first_use is None for x in op.results)
        if is_dead and needed.isdisjoint(bound_symbols(op)):
            erase(op)
            continue
        if isinstance(op, program.IfOp | program.WhileOp | program.PartitionOp):
            for region in op.regions:
                _sweep(region.block, needed)
        needed.update(used_symbols(op))


def eliminate_common_subexpressions(module: ModuleOp) -> None:
    """Merge ops that give the same value."""
    _merge(module.body.block, ChainMap())


def _merge(block: Block, seen: ChainMap[Hashable, SSAValue]) -> None:
    for op in block.ops:
        if (key := _identity(op)) is not None:
            if (earlier := seen.get(key)) is None:
                seen[key] = op.results[0]
            else:
                replace(op.results[0], earlier)
                erase(op)
        else:
            for region in op.regions:
                _merge(region.block, seen.new_child())


def _identity(op: Operation) -> Hashable:
    if isinstance(op, graph.TensorOp):
        return structure(op, lambda value: value)
    if isinstance(op, program.ConstantOp):
        return op.result.type, op.value.data.identity
    return None


def share_weights(module: ModuleOp) -> None:
    """Merge equal constants in scopes that CSE cannot join, such as the branches of an `if`."""
    seen: dict[Hashable, program.ConstantOp] = {}
    for op in [op for block in tensor_blocks(module) for op in block.ops]:
        if not isinstance(op, program.ConstantOp):
            continue
        if (kept := seen.setdefault(_identity(op), op)) is not op:
            if (first := next(iter(module.ops))) is not kept:
                move_before(kept, first)
            replace(op.result, kept.result)
            erase(op)
