"""Reads a module of nests as the steps of a run, and the buffers that pass between them."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from onnxcc.dialects import grid, kernel, loop, program
from onnxcc.dialects.base import yielded
from onnxcc.dialects.module import nested_ops, used_values
from onnxcc.lowering.host.liveness import nested_steps, steps
from onnxcc.lowering.host.memory import plan_memory
from onnxcc.lowering.partition.copies import find_devices, origin
from onnxcc.lowering.provider import Provider

_HOST_KINDS: dict[type[Operation], str] = {
    program.InputOp: "input",
    program.OutputOp: "output",
    program.CopyOp: "copy",
    program.CallOp: "python",
    program.BindOp: "size",
    program.RandomOp: "random",
    program.IfOp: "if",
    program.WhileOp: "while",
}


@dataclass
class Step:
    """A nest, or an op of the host program. A branch or a loop comes after the steps inside it."""

    partition: int | None
    ops: list[Operation] = field(default_factory=list)
    """A nest comes with those that its schedule has added, such as the merging of split-K."""
    sources: set[int] = field(default_factory=set)
    """The steps that wrote what it reads."""
    result: SSAValue | None = None

    @property
    def op(self) -> Operation:
        return self.ops[0]

    @property
    def kind(self) -> str:
        return _HOST_KINDS.get(type(self.op), "kernel")


@dataclass
class Life:
    """The steps from the first to the last in which some values hold a slot."""

    values: Sequence[SSAValue]
    """More than one if they are coalesced."""
    slot: int
    device: str
    is_spare: bool
    first: int = -1
    last: int = -1


def mark_kernels(module: ModuleOp) -> None:
    """Give each nest a location object of its own. Its launches inherit it, and so lead back."""
    for op in nested_steps(module.body.block):
        if isinstance(op, loop.KernelOp):
            op.location = copy.copy(op.location)


class Outline:
    def __init__(self, module: ModuleOp, providers: Sequence[Provider]) -> None:
        """`module` has marked kernels, and the buffers and nests that their schedules need."""
        self.steps: list[Step] = []
        self.partitions: dict[program.PartitionOp, int] = {}
        self.lives: dict[SSAValue, Life] = {}
        self._devices = find_devices(module, providers)
        self._plan = plan_memory(module, self._devices)
        self._writers: dict[SSAValue, int] = {}
        self._unborn: list[Life] = []
        self._read(module.body.block)

    def launches(self, lowered: ModuleOp) -> list[tuple[int, str]]:
        """The step and the kernel of each launch, in the order of a profile's sites."""
        nests = ((n, step) for n, step in enumerate(self.steps) if step.kind == "kernel")
        numbers = {id(step.op.location): number for number, step in nests}
        return [
            (numbers[id(op.location)], op.kernel.data)
            for op in nested_ops(lowered)
            if isinstance(op, kernel.LaunchOp | grid.LaunchGridOp)
        ]

    def _read(self, block: Block) -> None:
        plan = self._plan
        for op in steps(block):
            arguments = op.body.block.args if isinstance(op, program.WhileOp) else ()
            for value in filter(plan.slots.__contains__, map(plan.storage.home, op.results)):
                self._allocate(plan.storage.members(value), plan.slots[value], is_spare=False)
            for value in filter(plan.spares.__contains__, arguments):
                self._allocate([value], plan.spares[value], is_spare=True)
            if isinstance(op, loop.KernelOp):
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
                self._keep([*used_values(op), *arguments])
            elif isinstance(op, loop.ReuseOp) and origin(op.source) in self._writers:
                self._writers[op.result] = self._writers[origin(op.source)]
            elif type(op) in _HOST_KINDS and (op.operands or op.results):
                self._add(op, op.operands, op.results)

    def _allocate(self, values: Sequence[SSAValue], slot: int, is_spare: bool) -> None:
        if values[0] not in self.lives:
            self.lives[values[0]] = Life(values, slot, self._devices[values[0]], is_spare)
            self._unborn.append(self.lives[values[0]])

    def _add(self, op: Operation, used: Sequence[SSAValue], written: Sequence[SSAValue]) -> None:
        holder, partition = op.parent_op(), None
        if isinstance(holder, program.PartitionOp):
            partition = self.partitions.setdefault(holder, len(self.partitions))
        is_added = self.steps and self.steps[-1].op.location is op.location
        if not (is_added and isinstance(op, loop.KernelOp)):
            self.steps.append(Step(partition))
        step, now = self.steps[-1], len(self.steps) - 1
        step.ops.append(op)
        step.sources |= {self._writers.get(value, now) for value in map(origin, used)} - {now}
        step.result = next(iter((*written, *used)), None)
        self._writers.update((value, now) for value in written)
        for life in self._unborn:
            life.first = life.last = now
        self._unborn.clear()
        self._keep([*used, *written])

    def _keep(self, values: Iterable[SSAValue]) -> None:
        for value in map(origin, values):
            for each in self.lives.keys() & {value, self._plan.storage.home(value)}:
                self.lives[each].last = len(self.steps) - 1


def stored_by(nest: Operation) -> list[SSAValue]:
    """The buffers outside `nest` that it writes."""
    stores = (op for op in nested_ops(nest) if isinstance(op, loop.StoreOp))
    buffers = dict.fromkeys(op.destination for op in stores)
    return [buffer for buffer in buffers if not nest.is_ancestor(buffer.owner)]
