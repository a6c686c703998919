"""Dead code and common subexpressions."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from onnxcc.dialects import graph, program
from onnxcc.dialects.dims import Symbol
from onnxcc.dialects.module import bound_symbols, structure, used_symbols
from onnxcc.rewrites.driver import erase, replace

LARGEST_COMPARED_CONSTANT = 1 << 16  # bytes


def eliminate_dead_code(module: ModuleOp) -> None:
    """Erase the ops that no output and no check needs."""
    _sweep(module.body.block, set())


def _sweep(block: Block, needed: set[Symbol]) -> None:
    for op in reversed(block.ops):
        removable = graph.TensorOp | program.ConstantOp | program.BindOp | program.RandomOp
        unused = all(result.first_use is None for result in op.results)
        is_dead = (
            isinstance(op, removable | program.CallOp | program.IfOp | program.WhileOp) and unused
        )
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
            if (earlier := seen.setdefault(key, op.results[0])) is not op.results[0]:
                replace(op.results[0], earlier)
                erase(op)
        else:
            for region in op.regions:
                _merge(region.block, seen.new_child())


def _identity(op: Operation) -> Hashable:
    if isinstance(op, graph.TensorOp):
        return structure(op, lambda value: value)
    if isinstance(op, program.ConstantOp) and (array := op.value.data.stored) is not None:
        small = array.nbytes <= LARGEST_COMPARED_CONSTANT
        return op.result.type, array.tobytes() if small else id(array)
    return None
