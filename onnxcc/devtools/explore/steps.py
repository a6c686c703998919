"""Reads a module of nests as the steps of a run, and the buffers that pass between them."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from onnxcc.dialects import grid, kernel, loop, program, structured
from onnxcc.dialects.base import yielded
from onnxcc.dialects.module import used_values
from onnxcc.lowering.host.liveness import steps
from onnxcc.lowering.host.memory import plan_memory
from onnxcc.lowering.partition.copies import find_devices, origin
from onnxcc.lowering.provider import Provider

KINDS: dict[type[Operation], str] = {
    loop.NestOp: "kernel",
    structured.ContractOp: "kernel",
    structured.ConvOp: "kernel",
    structured.AttentionOp: "kernel",
    structured.SortOp: "kernel",
    program.InputOp: "input",
    program.OutputOp: "output",
    program.CopyOp: "copy",
    program.CallOp: "python",
    program.BindOp: "size",
    program.RandomOp: "random",
    program.IfOp: "if",
    program.WhileOp: "while",
}


@dataclass(frozen=True)
class Step:
    """A nest, or an op of the host program. A branch or a loop comes after the steps inside it."""

    op: Operation
    sources: list[int]
    """The steps that wrote what it reads."""
    result: SSAValue | None
    partition: int | None


@dataclass
class Life:
    """The steps from the first to the last in which a buffer holds its slot."""

    slot: int
    device: str
    first: int
    last: int


class Outline:
    def __init__(self, module: ModuleOp, providers: Sequence[Provider]) -> None:
        self.steps: list[Step] = []
        self.partitions: dict[program.PartitionOp, int] = {}
        self.lives: dict[SSAValue, Life] = {}
        self._devices = find_devices(module, providers)
        self._plan = plan_memory(module, self._devices)
        self._writers: dict[SSAValue, int] = {}
        self._read(module.body.block)

    def launches(self, scheduled: ModuleOp) -> list[tuple[int, str]]:
        """The step and the kernel of each launch, in the order of a profile's sites."""
        numbers = {id(step.op.location): number for number, step in enumerate(self.steps)}
        return [
            (numbers[id(op.location)], op.kernel.data)
            for op in scheduled.walk()
            if isinstance(op, kernel.LaunchOp | grid.LaunchGridOp)
        ]

    def _read(self, block: Block) -> None:
        for op in steps(block):
            now = len(self.steps)
            arguments = op.body.block.args if isinstance(op, program.WhileOp) else ()
            homes = map(self._plan.storage.home, op.results)  # coalesced buffers show as one
            for slots, values in ((self._plan.slots, homes), (self._plan.spares, arguments)):
                for value in filter(slots.__contains__, values):
                    self.lives.setdefault(value, Life(slots[value], self._devices[value], now, now))
            if isinstance(op, loop.KernelOp):
                # A launch inherits the location, so one that no other nest has identifies it.
                op.location = copy.copy(op.location)
                self._add(op, used_values(op), stored_by(op))
            elif isinstance(op, program.IfOp | program.WhileOp):
                for argument, initial in zip(arguments, op.operands[1:], strict=False):
                    if origin(initial) in self._writers:
                        self._writers[argument] = self._writers[origin(initial)]
                for region in op.regions:
                    self._read(region.block)
                    self._keep(yielded(region))
                passed = [value for region in op.regions for value in yielded(region)]
                self._add(op, [*op.operands, *passed], op.results)
            elif isinstance(op, loop.ReuseOp) and origin(op.source) in self._writers:
                self._writers[op.result] = self._writers[origin(op.source)]
            elif type(op) in KINDS:
                self._add(op, op.operands, op.results)

    def _add(self, op: Operation, used: Sequence[SSAValue], written: Sequence[SSAValue]) -> None:
        sources = {self._writers[each] for each in map(origin, used) if each in self._writers}
        self._writers.update((value, len(self.steps)) for value in written)
        holder, partition = op.parent_op(), None
        if isinstance(holder, program.PartitionOp):
            partition = self.partitions.setdefault(holder, len(self.partitions))
        self.steps.append(Step(op, sorted(sources), next(iter((*written, *used)), None), partition))
        arguments = (each for region in op.regions for each in region.block.args)
        self._keep([*used_values(op), *op.results, *arguments])

    def _keep(self, values: Iterable[SSAValue]) -> None:
        for value in map(origin, values):
            for each in self.lives.keys() & {value, self._plan.storage.home(value)}:
                self.lives[each].last = len(self.steps) - 1


def stored_by(nest: Operation) -> list[SSAValue]:
    """The buffers outside `nest` that it writes."""
    buffers = dict.fromkeys(op.destination for op in nest.walk() if isinstance(op, loop.StoreOp))
    return [buffer for buffer in buffers if not nest.is_ancestor(buffer.owner)]
