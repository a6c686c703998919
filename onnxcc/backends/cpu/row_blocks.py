"""The schedule for several passes over short rows, as in a softmax: loop fission across rows.

A short row is one long chain of dependent instructions: a pass, the combining of its lanes, a
logarithm or a square root, and the next pass. Here a block of rows takes each pass in turn, so that
their chains overlap, and the arithmetic between two passes runs on a vector of rows.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from xdsl.ir import Operation, SSAValue

from onnxcc.backends.common.accesses import Access, cost, loaded_buffers, loops_in, stored_buffers
from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.backends.common.memory import CACHE_LINE, Buffer
from onnxcc.backends.common.schedules import OtherKind, Schedule, Subject
from onnxcc.backends.cpu.loops import grain, items_by_rows
from onnxcc.backends.cpu.vectorizing import SHORT_LOOP, choose_vectors
from onnxcc.dialects import dims, loop, scalar
from onnxcc.dialects.attributes import dtype_of, tensor_type
from onnxcc.dialects.builders.kernels import opaque
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.module import used_values
from onnxcc.lowering.provider import Frame, Work

ROWS = 16
LONGEST_ROW = 256
"""A longer row has enough independent work of its own."""
RowPass = scalar.ReduceOp | loop.EachOp


@dataclass(frozen=True)
class RowBlocks(Schedule):
    name = "cpu.row_blocks"

    rows: int
    """The rows that take each pass together."""

    @classmethod
    def default(cls, subject: Subject) -> Self:
        if not _makes_passes(subject.op) or choose_vectors(subject):
            raise OtherKind("it does not make several passes along its rows")
        return cls(ROWS)

    @classmethod
    def proposals(cls, subject: Subject) -> Iterator[tuple[Dim, Self]]:
        schedule = cls.default(subject)
        passes = [op for op in subject.nest.body.block.ops if isinstance(op, RowPass)]
        length = functools.reduce(dims.maximum, (dims.product(op.extents.data) for op in passes))
        if isinstance(length, int):
            yield dims.le(length, LONGEST_ROW), schedule
        elif any(map(_takes_exponentials, passes)):  # others gain too little for a second kernel
            yield dims.lt(SHORT_LOOP, length) * dims.le(length, LONGEST_ROW), schedule

    def check(self, subject: Subject) -> None:
        self.require("rows", range(1, 1025))

    def build(self, subject: Subject, frame: Frame) -> Work:
        nest, body = subject.nest, subject.builder(frame)
        *outer, length = subject.analysis.merged_extents(nest)
        counts = [*outer, dims.ceildiv(length, self.rows)]
        with items_by_rows(frame, counts) as (*index, number):
            first = opaque(number * self.rows)
            count = opaque(dims.clamp(length - first, 0, self.rows))
            _Block(body, nest, (*index, first), count, self.rows).build()
        item_cost = cost(list(nest.body.block.ops)) * dims.minimum(length, self.rows)
        return Work(dims.product(counts), grain(item_cost), body.scratch.bytes)


def _takes_exponentials(op: Operation) -> bool:
    return any(isinstance(x, scalar.ApplyOp) and x.function.data == "decay" for x in op.walk())


def _makes_passes(nest: loop.KernelOp) -> bool:
    if not isinstance(nest, loop.NestOp) or not nest.body.block.args:
        return False
    ops, loops = list(nest.body.block.ops), list(loops_in(nest))
    passes = [op for op in ops if isinstance(op, RowPass)]
    if len(passes) < 2 or passes != loops or any(op.slots() for op in passes):
        return False
    own = {op.result for op in ops if isinstance(op, loop.AllocOp)}
    between = (inner for op in ops if op not in passes for inner in op.walk())
    is_shared = any(not own.isdisjoint(op.operands) for op in between if isinstance(op, Access))
    return not is_shared and stored_buffers(nest) & loaded_buffers(nest) <= own


class _Block:
    """The rows of one work item. Each has its own buffers, and its own place for each total."""

    def __init__(
        self, body: BodyBuilder, nest: loop.NestOp, corner: Sequence[Dim], count: Dim, limit: int
    ) -> None:
        self.body, self.block = body, nest.body.block
        self.corner, self.count, self.limit = corner, count, limit
        self.kept: dict[SSAValue, Buffer] = {}
        self.own: dict[SSAValue, Buffer] = {}
        self.prelude: list[Operation] = []
        """The ops that need no pass, such as constants. Each stage repeats them."""
        self.staged: list[Operation] = []
        for op in self.block.ops:
            if isinstance(op, loop.AllocOp):
                type_ = tensor_type(op.result)
                line = CACHE_LINE // type_.dtype.bytes
                pitch = dims.ceildiv(type_.size, line) * line
                self.own[op.result] = body.scratch.array(type_.dtype, [limit, pitch])
            elif isinstance(op, RowPass) or stored_buffers(op) or self._needs_a_pass(op):
                self.staged.append(op)
            else:
                self.prelude.append(op)

    def _needs_a_pass(self, op: Operation) -> bool:
        return any(value.owner in self.staged for value in used_values(op))

    def build(self) -> None:
        """A pass is a stage of its own, and so are the ops between two."""
        for is_pass, ops in itertools.groupby(self.staged, lambda op: isinstance(op, RowPass)):
            for stage in [[op] for op in ops] if is_pass else [list(ops)]:
                self._stage(stage, is_pass)

    def _stage(self, ops: Sequence[Operation], is_pass: bool) -> None:
        body, needed = self.body, _used_by(ops)
        later = _used_by(self.staged[self.staged.index(ops[-1]) + 1 :])
        loaded = [value for value in self.kept if value in needed]
        stored = [value for op in ops for value in op.results if value in later]
        self.kept |= {x: body.scratch.array(dtype_of(x), [self.limit]) for x in stored}

        def visit(row: Dim) -> None:
            body.bind(self.block, [*self.corner[:-1], self.corner[-1] + row])
            for value, rows in self.own.items() if is_pass else ():
                start = rows.pointer + row * rows.shape[1]
                body.buffers[value] = Buffer(start.address, tensor_type(value))
            body.values.update((x, self.kept[x].load([row], body.lanes)) for x in loaded)
            for op in (*self.prelude, *ops):
                body.step(op)
            for value in stored:
                self.kept[value].store(body.value(value), [row], body.lanes)

        body.vector_loop(self.count, 1 if is_pass else body.target.lanes(), visit)


def _used_by(ops: Iterable[Operation]) -> set[SSAValue]:
    return {value for op in ops for value in used_values(op)}
