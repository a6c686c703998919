"""Dead code, common subexpressions and equal weights."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from onnxcc.dialects import graph, program
from onnxcc.dialects.dims import Symbol
from onnxcc.dialects.dtypes import Array
from onnxcc.dialects.module import bound_symbols, structure, tensor_blocks, used_symbols
from onnxcc.rewrites.driver import erase, move_before, replace

FINGERPRINT_ELEMENTS = 256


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
        return op.result.type, _Bits(array)
    return None


class _Bits:
    """An array as a key. Only a sample is hashed, so most weights are never read in full."""

    def __init__(self, array: Array) -> None:
        self.array = array

    def __hash__(self) -> int:
        step = self.array.size // FINGERPRINT_ELEMENTS | 1  # an even step may stay in one column
        return hash(self.array.flat[::step].tobytes())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Bits):
            return NotImplemented
        a, b = self.array, other.array
        return a is b or np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}"))


def share_weights(module: ModuleOp) -> None:
    """Merge equal constants in scopes that CSE cannot join, such as the branches of an `if`."""
    seen: dict[Hashable, program.ConstantOp] = {}
    for op in [op for block in tensor_blocks(module) for op in block.ops]:
        if not isinstance(op, program.ConstantOp) or (key := _identity(op)) is None:
            continue
        if (kept := seen.setdefault(key, op)) is not op:
            if (first := next(iter(module.ops))) is not kept:
                move_before(kept, first)
            replace(op.result, kept.result)
            erase(op)
