"""Sees a module as a list of steps, between which it can be cut, and estimates their costs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from onnxcc.dialects import graph, program
from onnxcc.dialects.attributes import dtype_of, shape_of
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.module import used_values
from onnxcc.distributed.balance import Step
from onnxcc.lowering.partition.estimates import TYPICAL_SIZE, host_time, typical_bytes
from onnxcc.runtime.library import MAX_RANK


class Row:
    """A step is an op that computes from the inputs, after the checks and binds that precede it.

    The other ops are repeated in each stage that needs them: inputs, views, and whatever comes
    from weights and sizes alone. So no weight crosses a cut, and no broadcast.
    """

    def __init__(self, module: ModuleOp) -> None:
        self.ops = list(module.ops)
        self.inputs = program.ports_of(self.ops, program.InputOp)
        self._parts: dict[Operation, list[program.InputOp]]
        self._parts = {op: parts for parts in self.inputs for op in parts}
        self.repeated: set[Operation] = set(self._parts)
        self.prologue: list[Operation] = []
        """The checks and binds before the first step. They need only the inputs' sizes."""
        self.steps: list[list[Operation]] = [[]]
        self.positions: dict[Operation, int] = {}
        """The first step by whose end each op could have run."""
        fixed: set[SSAValue] = set()
        for op in self.ops:
            self.positions[op] = len(self.steps) - 1
            is_cheap = isinstance(op, graph.TensorOp | program.ConstantOp)
            if is_cheap and not isinstance(op, graph.ContractionOp) and fixed >= {*used_values(op)}:
                fixed.update(op.results)
                self.repeated.add(op)
            elif isinstance(op, graph.ViewOp):
                self.repeated.add(op)
            elif self.steps == [[]] and _needs_only_sizes(op):
                self.prologue.append(op)
            elif not isinstance(op, program.PortOp | program.RandomOp | program.StringsOp):
                self.steps[-1].append(op)
                if op.results:
                    self.steps.append([])
        if len(self.steps) > 1:
            rest = self.steps.pop()
            self.steps[-1] += rest
        self.positions = {op: min(at, len(self.steps) - 1) for op, at in self.positions.items()}
        for parts in program.ports_of(self.ops, program.OutputOp):
            self.steps[max(self.position(op.value) for op in parts)] += parts

    def position(self, value: SSAValue) -> int:
        return self.positions[_owner(value)]

    def needs(self, ops: Iterable[Operation]) -> tuple[set[Operation], list[SSAValue]]:
        """`ops` with those that are repeated for them, and the values that they lack."""
        pending = list(ops)
        found, lacking = set(pending), dict[SSAValue, None]()
        while pending:
            for value in used_values(pending.pop()):
                if (owner := _owner(value)) in found:
                    continue
                if owner in self.repeated:
                    parts = self._parts.get(owner, [owner])
                    found.update(parts)
                    pending += parts
                else:
                    lacking[value] = None
        return found, list(lacking)

    def costs(self) -> list[Step]:
        needs = [self.needs(ops) for ops in self.steps]
        last_uses = {value: at for at, (_, lacking) in enumerate(needs) for value in lacking}
        sizes, barriers = [0] * (len(needs) + 1), [0] * (len(needs) + 1)
        for value, last in last_uses.items():
            fits_port = len(shape_of(value)) <= MAX_RANK and dtype_of(value) is not DType.STRING
            changes, amount = (sizes, typical_bytes(value)) if fits_port else (barriers, 1)
            changes[self.position(value) + 1] += amount
            changes[last + 1] -= amount
        totals = itertools.accumulate(sizes), itertools.accumulate(barriers)
        return [
            Step(sum(map(_work, ops)), _weights(found), math.inf if is_barred else size)
            for ops, (found, _), size, is_barred in zip(self.steps, needs, *totals, strict=False)
        ]


def _needs_only_sizes(op: Operation) -> bool:
    return isinstance(op, program.CheckOp | program.BindOp) and not op.operands


def _owner(value: SSAValue) -> Operation:
    assert isinstance(value.owner, Operation)
    return value.owner


def _work(op: Operation) -> int:
    if isinstance(op, graph.TensorOp):
        return host_time(op)
    arms = [sum(map(_work, region.block.ops)) for region in op.regions]
    return max(arms, default=0) * (TYPICAL_SIZE if isinstance(op, program.WhileOp) else 1)


def _weights(ops: Iterable[Operation]) -> dict[Hashable, int]:
    constants = (each for op in ops for each in op.walk() if isinstance(each, program.ConstantOp))
    return {op: typical_bytes(op.result) for op in constants}
