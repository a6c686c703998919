"""Coalescing, as in a register allocator: a value that is passed on stays in its memory.

What an `if` or a `while` passes on joins the storage of the result, unless two of their buffers are
live at once. Only what has not joined is copied.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import product

from xdsl.ir import Block, Operation, SSAValue

from onnxcc.dialects import loop, program
from onnxcc.dialects.base import yielded
from onnxcc.errors import CompileError
from onnxcc.lowering.host.liveness import Liveness, buffer_of, is_owned, nested_steps
from onnxcc.lowering.partition.copies import origin, passings


class Storage:
    """Which buffers of a module lie in the same memory, one after the other."""

    def __init__(self, block: Block) -> None:
        self.block, self.steps = block, list(nested_steps(block))
        self.coalesced: dict[SSAValue, list[SSAValue]] = {}
        for op in self.steps:
            if isinstance(op, program.WhileOp):
                for pair in zip(op.results, op.body.block.args, strict=False):
                    self._merge(*pair)
        for op in self.steps:
            if isinstance(op, loop.ReuseOp) and not self._coalesce(op.source, op.result):
                raise CompileError(f"{op.name} takes a buffer that is not its to overwrite")
        for op in reversed(self.steps):  # inner copies first, since they run most often
            for value, result in reversed(list(_passed(op))):
                self._coalesce(value, result)

    @cached_property
    def liveness(self) -> Liveness:
        return Liveness(self.block)

    def members(self, buffer: SSAValue) -> Sequence[SSAValue]:
        """The buffers with the same memory. The first stands for them all."""
        return self.coalesced.get(buffer := origin(buffer), [buffer])

    def home(self, buffer: SSAValue) -> SSAValue:
        return self.members(buffer)[0]

    def swapped(self, op: program.WhileOp) -> list[SSAValue]:
        """The arguments whose next values are computed elsewhere, and so need a spare buffer."""
        carried = zip(op.body.block.args, yielded(op.body)[1:], strict=False)
        return [old for old, new in carried if self.home(old) is not self.home(new)]

    def _coalesce(self, value: SSAValue, result: SSAValue) -> bool:
        if self.home(value) is self.home(result):
            return True
        if not is_owned(value) or self._interfere(self.members(value), self.members(result)):
            return False
        self._merge(value, result)
        return True

    def _interfere(self, first: Sequence[SSAValue], second: Sequence[SSAValue]) -> bool:
        return any(self.liveness.interfere(*pair) for pair in product(first, second))

    def _merge(self, first: SSAValue, second: SSAValue) -> None:
        members = [*self.members(first), *self.members(second)]
        self.coalesced.update((each, members) for each in members)

    @cached_property
    def outputs(self) -> dict[int, Sequence[SSAValue]]:
        """By the number of an output, the buffers that are computed in the caller's memory."""
        found: dict[SSAValue, int] = {}
        for number, (op, *_) in enumerate(program.ports_of(self.block.ops, program.OutputOp)):
            members = self.members(op.value)
            is_fixed = all(map(self._stays_put, members)) and _have_one_shape(members)
            if op.row is None and is_fixed:
                found.setdefault(members[0], number)
        return {number: self.members(home) for home, number in found.items()}

    def _stays_put(self, buffer: SSAValue) -> bool:
        if isinstance(op := buffer.owner, program.WhileOp):
            arguments, place = op.body.block.args, op.results.index(buffer)
            return place < len(arguments) and arguments[place] not in self.swapped(op)
        return is_owned(buffer)

    @cached_property
    def updated_inputs(self) -> dict[int, SSAValue]:
        """By the number of an output, the input that it starts as a copy of, and may lie in."""
        sources: dict[SSAValue, list[SSAValue]] = {}
        for op in self.steps:
            for source, copy in _copied(op):
                if isinstance(buffer_of(source).owner, program.InputOp):
                    sources.setdefault(self.home(copy), []).append(buffer_of(source))
        return {
            number: source
            for number, members in self.outputs.items()
            for source in reversed(sources.get(members[0], ()))
            if not self._interfere([source], members)
        }


def _passed(op: Operation) -> Iterator[tuple[SSAValue, SSAValue]]:
    """Each value that becomes a result of an `if`, or a carried value of a `while`."""
    collected = op.results[len(op.initial) :] if isinstance(op, program.WhileOp) else ()
    for user, place, result in passings(op):
        if result not in collected:
            yield user.operands[place], result


def _copied(op: Operation) -> Iterator[tuple[SSAValue, SSAValue]]:
    if isinstance(op, loop.AllocOp) and op.source is not None:
        yield op.source, op.result
    yield from _passed(op)


def _have_one_shape(buffers: Sequence[SSAValue]) -> bool:
    """Whether those that one run uses have equal shapes. Each arm of a branch may have its own."""
    if len({buffer.type for buffer in buffers}) <= 1:
        return True
    for op in (buffer.owner for buffer in buffers):
        if isinstance(op, program.IfOp) and all(op.is_ancestor(each.owner) for each in buffers):
            arms = ([x for x in buffers if arm.is_ancestor(x.owner)] for arm in op.regions)
            return all(map(_have_one_shape, arms))
    return False
