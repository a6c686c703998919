"""Loop-invariant code motion for tensor ops, such as the packing of weights.

It works on partitions, since providers add such ops. The loop may run no step, so only ops that
cannot fail are moved.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from onnxcc.dialects import dims, graph, program
from onnxcc.dialects.dims import Symbol
from onnxcc.dialects.module import bound_symbols, used_symbols
from onnxcc.rewrites.driver import move_before, replace

FREE = graph.ViewOp | graph.SizesOp | graph.WordsOp | graph.DequantizeOp
"""Ops that are computed where they are read. They are cloned out of the loop, not moved."""


def hoist_invariants(module: ModuleOp) -> None:
    _visit(module.body.block, set())


def _visit(block: Block, bound: set[Symbol]) -> None:
    for op in block.ops:
        if isinstance(op, program.PartitionOp):
            _visit(op.body.block, bound)
        elif isinstance(op, program.IfOp | program.WhileOp):
            for region in op.regions:
                _visit(region.block, set(bound))
        if isinstance(op, program.WhileOp):
            _hoist(op, block, set(bound))
        bound.update(bound_symbols(op))


def _hoist(loop: program.WhileOp, block: Block, safe: set[Symbol]) -> None:
    """Hoist invariants. `safe` has the symbols bound before the loop and not yet checked in it."""
    for part in loop.body.block.ops:
        is_partition = isinstance(part, program.PartitionOp)
        invariants: dict[graph.TensorOp, None] = {}
        for op in part.regions[0].block.ops if is_partition else [part]:
            if isinstance(op, program.ConstantOp):
                move_before(op, loop)
            elif isinstance(op, program.CheckOp):
                safe.difference_update(dims.symbols(op.condition.data))
            elif isinstance(op, graph.TensorOp) and _may_move(op, safe):
                sources = (value.owner for value in op.operands)
                if all(each in invariants or not loop.is_ancestor(each) for each in sources):
                    invariants[op] = None
        if isinstance(part, program.PartitionOp) and (results := _results(list(invariants))):
            block.insert_op_before(_extract(list(invariants), results, part.provider.data), loop)


def _may_move(op: graph.TensorOp, safe: set[Symbol]) -> bool:
    if isinstance(op, graph.GatherOp | graph.UpdateOp | graph.ComputeOp):
        return False
    divides = isinstance(op, graph.ElementwiseOp) and op.function.data in ("div", "rem")
    is_yielded = any(isinstance(use.operation, program.YieldOp) for use in op.result.uses)
    return not (is_yielded or (divides and op.dtype.is_integer)) and safe >= {*used_symbols(op)}


def _results(invariants: Sequence[graph.TensorOp]) -> list[SSAValue]:
    """The hoisted values that the loop still reads, directly or through views."""
    leaving: set[Operation] = set()
    results: list[SSAValue] = []
    for op in reversed(invariants):
        is_read = any(use.operation not in leaving for use in op.result.uses)
        if not (is_read and isinstance(op, FREE)):
            leaving.add(op)
            results += [op.result] * is_read
    return results


def _extract(
    ops: Sequence[graph.TensorOp], results: Sequence[SSAValue], provider: str
) -> program.PartitionOp:
    """Clone `ops` into a partition that replaces `results`. DCE removes the originals."""
    copies: dict[SSAValue, SSAValue] = {}
    body = Block([op.clone(copies) for op in ops])
    body.add_op(program.YieldOp.of([copies[value] for value in results]))
    partition = program.PartitionOp.of((), [v.type for v in results], [body], provider=provider)
    for old, new in zip(results, partition.results, strict=True):
        replace(old, new)
    return partition
