"""Liveness analysis of a module of kernels: which buffers may not lie in the same memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from collections.abc import Set as AbstractSet

from xdsl.ir import Block, Operation, SSAValue

from onnxcc.dialects import loop, program
from onnxcc.dialects.base import yielded
from onnxcc.dialects.module import used_values
from onnxcc.lowering.partition.copies import origin


def steps(block: Block) -> Iterator[Operation]:
    """The ops of `block` in order, with each partition's in its place."""
    for op in block.ops:
        if isinstance(op, program.PartitionOp):
            yield from list(op.body.block.ops)[:-1]
        else:
            yield op


def nested_steps(block: Block) -> Iterator[Operation]:
    """The steps of `block`, each followed by those of its branches or its loop body."""
    for op in steps(block):
        yield op
        if isinstance(op, program.IfOp | program.WhileOp):
            for region in op.regions:
                yield from nested_steps(region.block)


def buffer_of(value: SSAValue) -> SSAValue:
    """The origin of `value`. A device may read an input in place, so its copy is that input."""
    value = origin(value)
    if isinstance(value.owner, program.CopyOp) and not is_owned(value.owner.source):
        return buffer_of(value.owner.source)
    return value


def is_owned(value: SSAValue) -> bool:
    """Whether the library may write the buffer, as it may not write an input or a constant."""
    return not isinstance(buffer_of(value).owner, program.InputOp | program.ConstantOp)


def _buffers(values: Iterable[SSAValue]) -> set[SSAValue]:
    found = map(buffer_of, values)
    return {value for value in found if not isinstance(value.owner, program.ConstantOp)}


class Liveness:
    def __init__(self, block: Block) -> None:
        self.live_at: dict[SSAValue, AbstractSet[SSAValue]] = {}
        """For each buffer, those whose contents are still needed when it is first written."""
        outputs = (op.value for op in block.ops if isinstance(op, program.OutputOp))
        self._visit(block, _buffers(outputs))

    def interfere(self, a: SSAValue, b: SSAValue) -> bool:
        return a in self.live_at.get(b, ()) or b in self.live_at.get(a, ())

    def _visit(self, block: Block, live_out: AbstractSet[SSAValue]) -> set[SSAValue]:
        """Walks backwards from the end of the block, and gives what is live at its start."""
        live = set(live_out)
        for op in reversed(list(steps(block))):
            if isinstance(op, program.IfOp):
                live = self._branch(op, live)
            elif isinstance(op, program.WhileOp):
                live = self._loop(op, live)
            elif not _is_initial_copy(op):
                made = [value for value in op.results if is_owned(value)]
                live.difference_update(made)
                takes_over = isinstance(op, loop.AllocOp | loop.ReuseOp)
                used = _buffers(used_values(op))
                if isinstance(op, loop.AllocOp) and op.initializer is not None:
                    live |= _buffers(used_values(op.initializer)) - used - {op.result}
                for value in made:
                    self.live_at[value] = live | (set() if takes_over else {*used, *made})
                live |= used
        return live

    def _branch(self, op: program.IfOp, after: set[SSAValue]) -> set[SSAValue]:
        kept = after.difference(op.results)
        live = _buffers(op.operands)
        needed = [{*kept, *op.results} for _ in op.results]
        for region in op.regions:
            live |= self._visit(region.block, kept)
            values = yielded(region)
            for others, value in zip(needed, values, strict=True):
                others |= _buffers(values) - {buffer_of(value)}
        self.live_at.update(zip(op.results, needed, strict=True))
        return live

    def _loop(self, op: program.WhileOp, after: set[SSAValue]) -> set[SSAValue]:
        """The next step may read any outer buffer again, so those are live all through the body."""
        arguments = op.body.block.args
        used = (value for inner in op.body.block.ops for value in used_values(inner))
        outer = {value for value in _buffers(used) if not op.is_ancestor(value.owner)}
        kept = after.difference(op.results) | outer
        self._visit(op.body.block, kept)
        for initial, argument, result in zip(op.initial, arguments, op.results, strict=False):
            others = _buffers(op.operands) - {buffer_of(initial)}
            self.live_at[argument] = self.live_at[result] = {*kept, *others, *op.results}
        return kept | _buffers(op.operands)


def _is_initial_copy(op: Operation) -> bool:
    """Whether `op` copies a new buffer's source into it, which counts as part of the allocation."""
    return isinstance(op.prev_op, loop.AllocOp) and op.prev_op.initializer is op
