"""The memory plan: buffers that are never live together share a slot of the workspace.

A slot is as large as the largest buffer that it has held, so the plan needs no size at compile
time, and a run at sizes already seen allocates nothing. No task waits for a slot: a buffer takes
one only if the tasks that used it have ended by then in any case.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from onnxcc.dialects import loop, program
from onnxcc.dialects.module import used_values
from onnxcc.lowering.host.segments import Order, Tasks
from onnxcc.lowering.partition.copies import Devices, origin
from onnxcc.lowering.partition.estimates import typical_bytes


@dataclass
class MemoryPlan:
    slots: dict[SSAValue, int] = field(default_factory=dict)
    """Each buffer's slot. A loop's argument has the spare slot that its next value goes to."""
    outputs: dict[SSAValue, int] = field(default_factory=dict)
    """The buffers that are outputs of the model, and so are allocated for the caller."""
    sizes: list[int] = field(default_factory=list)
    """The typical size of each slot."""


def plan_memory(module: ModuleOp, devices: Devices, order: Order | None = None) -> MemoryPlan:
    """The slots have one numbering, and each serves one device."""
    planner = _Planner(devices, order or Order())
    for position, (op, *_) in enumerate(program.ports_of(module.ops, program.OutputOp)):
        if op.row is None and isinstance(origin(op.value).owner, loop.AllocOp | program.CopyOp):
            planner.plan.outputs.setdefault(origin(op.value), position)
    planner.plan_block(module.body.block)
    return planner.plan


class _Planner:
    def __init__(self, devices: Devices, order: Order) -> None:
        self.plan, self.devices, self.order = MemoryPlan(), devices, order
        self.free: dict[str, list[int]] = defaultdict(list)
        self.tasks: dict[int, Tasks] = defaultdict(int)
        """Those that have used each slot."""

    def plan_block(self, block: Block) -> None:
        ops = [op for segment in self.order.segments(block) for op in segment]
        users: dict[SSAValue, list[Operation]] = {}
        for op in ops:
            for value in users.keys() & map(origin, used_values(op)):
                users[value].append(op)
            users.update((value, [op]) for value in _buffers(op) if value not in self.plan.outputs)
        dying: dict[Operation, list[SSAValue]] = defaultdict(list)
        for value, (*_, last) in users.items():
            dying[last].append(value)
        for op in ops:
            for value in _buffers(op):
                if value in users:
                    self.place(value, users[value])
            if isinstance(op, program.IfOp | program.WhileOp):
                for region in op.regions:
                    self.plan_block(region.block)
            for value in dying[op]:
                self.free[self.devices[value]].append(self.plan.slots[value])

    def place(self, buffer: SSAValue, users: Sequence[Operation]) -> None:
        """In the free slot that fits best; of equal ones the last freed, which is in the cache."""
        size, sizes, free = typical_bytes(buffer), self.plan.sizes, self.free[self.devices[buffer]]
        finished = self.order.finished_before(
            op for op in users if not isinstance(op, loop.AllocOp)
        )
        if idle := [slot for slot in reversed(free) if not self.tasks[slot] & ~finished]:
            slot = min(idle, key=lambda slot: (sizes[slot] < size, abs(sizes[slot] - size)))
            free.remove(slot)
            sizes[slot] = max(sizes[slot], size)
        else:
            slot = len(sizes)
            sizes.append(size)
        self.plan.slots[buffer] = slot
        for op in users:
            self.tasks[slot] |= self.order.bits.get(op, 0)


def _buffers(op: Operation) -> list[SSAValue]:
    if isinstance(op, program.WhileOp):
        return [*op.results, *op.body.block.args]
    if isinstance(op, program.CopyOp):
        # The runtime holds the device's inputs and weights.
        is_held = isinstance(origin(op.source).owner, program.InputOp | program.ConstantOp)
        return [] if is_held else [op.result]
    holders = loop.AllocOp | program.IfOp | program.RandomOp | program.CallOp
    return list(op.results) if isinstance(op, holders) else []
