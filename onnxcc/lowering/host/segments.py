"""The order of the host program's steps, and which of them may run at the same time.

In a parallel build, the CPU's kernels and the calls are tasks: the host only records them, each
with those that it waits for. It goes on as far as it can without their values, and then runs that
segment of the task graph, beside whatever it has launched on a GPU. A sequential build has no
tasks.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce

from xdsl.ir import Block, Operation, SSAValue

from onnxcc.dialects import loop, program
from onnxcc.dialects.dims import Symbol
from onnxcc.dialects.module import bound_symbols, used_symbols
from onnxcc.lowering.host.coalescing import Storage
from onnxcc.lowering.host.dependences import conflicts, shared_memory, touched
from onnxcc.lowering.host.liveness import steps
from onnxcc.lowering.provider import HOST, Provider

Tasks = int
"""A set of tasks, with a bit for each."""


@dataclass
class Order:
    """As it is made, this is the sequential order."""

    reordered: dict[Block, list[list[Operation]]] = field(default_factory=dict)
    awaited: dict[Operation, list[Operation]] = field(default_factory=dict)
    """For each task, the fewest of its segment that it must wait for."""
    bits: dict[Operation, Tasks] = field(default_factory=dict)
    finished: dict[Operation, Tasks] = field(default_factory=dict)
    """For each step, the tasks that have surely ended when it starts."""

    def segments(self, block: Block) -> list[list[Operation]]:
        return self.reordered.get(block) or [list(steps(block))]

    def finished_before(self, ops: Iterable[Operation]) -> Tasks:
        """The tasks that have surely ended when the first of `ops` starts."""
        return reduce(operator.and_, (self.finished.get(op, 0) for op in ops), -1)


class Segment:
    """The tasks that the host program has recorded since it last had them run."""

    def __init__(self, order: Order) -> None:
        self.order, self.count = order, 0
        self.numbers: dict[Operation, int] = {}

    def record(self, op: Operation) -> tuple[int, ...] | None:
        """Number the op's task, and give those that it waits for. None if it runs at once.

        An op comes again for each version of its kernels, of which a run takes one.
        """
        if op not in self.order.awaited:
            return None
        if op not in self.numbers:
            self.numbers[op] = self.count
            self.count += 1
        return tuple(self.numbers[task] for task in self.order.awaited[op])


def parallel_order(block: Block, providers: Sequence[Provider]) -> Order:
    planner = _Planner(
        {each.name: each.device for each in providers}, shared_memory(Storage(block))
    )
    planner.plan(block, set())
    return planner.order


class _Planner:
    def __init__(self, devices: Mapping[str, str], homes: Mapping[SSAValue, SSAValue]) -> None:
        self.devices, self.homes, self.order = devices, homes, Order()

    def device(self, op: Operation) -> str | None:
        """Where the op's work goes on after the host has passed it, if it does."""
        if isinstance(op, loop.KernelOp) and not op.is_empty:
            partition = op.parent_op()
            assert isinstance(partition, program.PartitionOp)
            return self.devices[partition.provider.data]
        return HOST if isinstance(op, program.CallOp) else None

    def plan(self, block: Block, outer_symbols: set[Symbol]) -> None:
        ops = list(steps(block))
        earlier = conflicts(ops, self.homes)
        segments = self.order.reordered[block] = self.split(
            self.levels(ops, earlier, outer_symbols)
        )
        bound = set(outer_symbols)
        for segment in segments:
            before = self.all_tasks()
            for op in segment:
                self.order.finished[op] = before
                if self.device(op) == HOST:
                    self.add_task(op, earlier[op])
                elif isinstance(op, program.IfOp | program.WhileOp):
                    for region in op.regions:
                        self.plan(region.block, bound)
                    before = self.all_tasks()
                bound.update(bound_symbols(op))

    def all_tasks(self) -> Tasks:
        return (1 << len(self.order.bits)) - 1

    def add_task(self, op: Operation, earlier: Sequence[Operation]) -> None:
        bits, finished = self.order.bits, self.order.finished
        self.order.awaited[op] = []
        for task in sorted(bits.keys() & earlier, key=bits.__getitem__, reverse=True):
            if not finished[op] & bits[task]:
                self.order.awaited[op].insert(0, task)
                finished[op] |= finished[task] | bits[task]
        bits[op] = 1 << len(bits)

    def levels(
        self,
        ops: Sequence[Operation],
        earlier: Mapping[Operation, Sequence[Operation]],
        outer_symbols: set[Symbol],
    ) -> dict[Operation, int]:
        """How often the host must wait before it can take each step."""
        levels: dict[Operation, int] = {}
        binders: dict[Symbol, Operation] = {}
        checked = drawn = 0
        for op in ops:
            symbols = used_symbols(op)
            needed = [*earlier[op], *(binders[each] for each in symbols if each in binders)]
            level = max((levels[each] + self.must_wait(op, each) for each in needed), default=0)
            # Whatever knows a size may rely on a check of it, but an engine makes its own.
            if symbols and not isinstance(op, program.CallOp):
                level = max(level, checked)
            if isinstance(op, program.CheckOp):
                level = checked = max(level, checked)
            if isinstance(op, program.RandomOp | program.IfOp | program.WhileOp):
                level = drawn = max(level, drawn)  # random keys are drawn in order
            levels[op] = level
            for symbol in set(bound_symbols(op)) - outer_symbols:
                binders.setdefault(symbol, op)
        last = max(levels.values(), default=0) + 1
        levels.update(
            (op, last) for op in ops if isinstance(op, program.OutputOp | program.YieldOp)
        )
        first_uses: dict[object, int] = {}
        for op in ops:
            for buffer in touched(op):
                first_uses[buffer.owner] = min(levels[op], first_uses.get(buffer.owner, last))
        levels.update((op, first_uses.get(op, last)) for op in ops if isinstance(op, loop.AllocOp))
        return levels

    def must_wait(self, op: Operation, earlier: Operation) -> bool:
        """Whether the host can take `op` only once the work of `earlier` has ended."""
        if isinstance(earlier, program.CallOp):
            return True  # the host reads the sizes of its results
        return self.device(earlier) not in (None, self.device(op))

    def split(self, levels: Mapping[Operation, int]) -> list[list[Operation]]:
        """Control flow has segments of its own, so the one before it ends there."""
        by_level: dict[int, list[list[Operation]]] = defaultdict(lambda: [[]])
        for op, level in levels.items():
            if isinstance(op, program.IfOp | program.WhileOp):
                by_level[level].append([])
            by_level[level][-1].append(op)
        return [segment for level in sorted(by_level) for segment in by_level[level] if segment]
