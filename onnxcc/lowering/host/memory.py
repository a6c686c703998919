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
from onnxcc.lowering.host.coalescing import Storage
from onnxcc.lowering.host.liveness import is_owned
from onnxcc.lowering.host.segments import Order, Tasks
from onnxcc.lowering.partition.copies import Devices
from onnxcc.lowering.partition.estimates import typical_bytes


@dataclass
class MemoryPlan:
    storage: Storage
    slots: dict[SSAValue, int] = field(default_factory=dict)
    """Each buffer's slot. Buffers that are coalesced have the same."""
    spares: dict[SSAValue, int] = field(default_factory=dict)
    """For a loop's argument whose next value is computed elsewhere, the slot that it is sent to."""
    outputs: dict[SSAValue, int] = field(default_factory=dict)
    """The buffers that are outputs of the model, and so are allocated for the caller."""
    sizes: list[int] = field(default_factory=list)
    """The typical size of each slot."""


def plan_memory(module: ModuleOp, devices: Devices, order: Order | None = None) -> MemoryPlan:
    """The slots have one numbering, and each serves one device."""
    storage = Storage(module.body.block)
    planner = _Planner(devices, order or Order(), storage)
    for number, members in storage.outputs.items():
        planner.plan.outputs.update((buffer, number) for buffer in members)
    planner.plan_block(module.body.block)
    return planner.plan


class _Planner:
    def __init__(self, devices: Devices, order: Order, storage: Storage) -> None:
        self.plan, self.devices, self.order = MemoryPlan(storage), devices, order
        self.storage = storage
        self.free: dict[str, list[int]] = defaultdict(list)
        self.tasks: dict[int, Tasks] = defaultdict(int)
        """The tasks that have used each slot."""

    def plan_block(self, block: Block) -> None:
        """Coalesced buffers hold their slot from the first one's start to the last one's end."""
        ops = [op for segment in self.order.segments(block) for op in segment]
        plan, home = self.plan, self.storage.home
        users: dict[SSAValue, list[Operation]] = {}
        for op in ops:
            for value in _buffers(op):
                if value not in plan.outputs and value not in plan.slots:
                    users.setdefault(home(value), [])
            for value in users.keys() & map(home, (*used_values(op), *_buffers(op))):
                users[value].append(op)
        born: dict[Operation, list[SSAValue]] = defaultdict(list)
        dying: dict[Operation, list[SSAValue]] = defaultdict(list)
        for value, its_users in users.items():
            born[its_users[0]].append(value)
            dying[its_users[-1]].append(value)
        for op in ops:
            for value in born[op]:
                members = self.storage.members(value)
                plan.slots.update(dict.fromkeys(members, self.place(members, users[value])))
            swapped = self.storage.swapped(op) if isinstance(op, program.WhileOp) else []
            plan.spares.update((value, self.place([value], [op])) for value in swapped)
            if isinstance(op, program.IfOp | program.WhileOp):
                for region in op.regions:
                    self.plan_block(region.block)
            for slots, values in ((plan.slots, dying[op]), (plan.spares, swapped)):
                for value in values:
                    self.free[self.devices[value]].append(slots[value])

    def place(self, buffers: Sequence[SSAValue], users: Sequence[Operation]) -> int:
        """The free slot that fits best; of equal ones the last freed, which is in the cache."""
        size, sizes = max(map(typical_bytes, buffers)), self.plan.sizes
        free = self.free[self.devices[buffers[0]]]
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
        for op in users:
            self.tasks[slot] |= self.order.bits.get(op, 0)
        return slot


def _buffers(op: Operation) -> list[SSAValue]:
    """The results that need memory. The runtime holds a device's inputs and weights."""
    return [value for value in op.results if is_owned(value)]
