"""The schedule for reductions and scans along an outer axis.

One column at a time would touch a new cache line, and often a new page, at each step. So a work
item keeps the running values of many columns in scratch memory, and streams whole rows past them.
Each column is still combined in order, so the split among threads does not change a result.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

from onnxcc.backends.common.accesses import cost, is_direct, loops_in, stored_buffers
from onnxcc.backends.common.bodies import INTERLEAVED_VECTORS, BodyBuilder
from onnxcc.backends.common.schedules import OtherKind, Schedule, Subject
from onnxcc.backends.cpu.loops import grain, items, shared_piece
from onnxcc.backends.cpu.vectorizing import CHEAP_BODY
from onnxcc.dialects import dims, loop, scalar
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.builders.kernels import Cell, for_range, opaque
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.functions import identity
from onnxcc.lowering.provider import Frame, Work

ROWS, COLUMNS = 8, 2048
CACHED_ROWS = 64
"""A loop of up to this many steps finds its rows still cached when the next columns come."""
Carrier = scalar.ReduceOp | scalar.ForOp


@dataclass(frozen=True)
class Stream(Schedule):
    name = "cpu.stream"

    rows: int
    """The steps for which running values stay in registers."""
    columns: int
    """The most columns of a work item. There are fewer if threads would be left idle."""

    @classmethod
    def default(cls, subject: Subject) -> Self:
        _carrier(subject)
        return cls(ROWS, COLUMNS)

    def check(self, subject: Subject) -> None:
        self.require("rows", range(1, 1025))
        self.require("columns", range(16, 65537, 16))

    def build(self, subject: Subject, frame: Frame) -> Work:
        carrier, body = _carrier(subject), subject.builder(frame)
        *outer, length = subject.analysis.merged_extents(subject.nest)
        lanes = subject.target.lanes()
        piece = shared_piece(length, dims.product(outer), self.columns, lanes)
        counts = [*outer, dims.ceildiv(length, piece)]
        with items(frame, counts) as (*index, number):
            first = opaque(number * opaque(piece))
            unit = lanes if length % lanes == 0 else 1
            count = unit * opaque(dims.clamp(length - first, 0, piece) // unit)
            columns = _Columns(body, subject.nest, carrier, (*index, first), count, self.columns)
            columns.start()
            columns.advance(_steps(subject, carrier), self.rows)
            columns.finish()
        item_cost = cost(list(subject.nest.body.block.ops)) * dims.minimum(length, piece)
        return Work(dims.product(counts), grain(item_cost), body.scratch.bytes)


def _steps(subject: Subject, carrier: Carrier) -> Shape:
    if isinstance(carrier, scalar.ReduceOp):
        return subject.analysis.merged_extents(carrier)
    return carrier.extents.data


def _carrier(subject: Subject) -> Carrier:
    """The nest's one loop. It must be long, carry values, and touch rows along the last axis."""
    nest = subject.op
    if isinstance(nest, loop.NestOp) and nest.body.block.args:
        match list(loops_in(nest)):
            case [scalar.ReduceOp() | scalar.ForOp() as carrier] if _streams(subject, carrier):
                return carrier
    raise OtherKind("it is no long reduction or scan along an outer axis")


def _streams(subject: Subject, carrier: Carrier) -> bool:
    nest, analysis = subject.nest, subject.analysis
    if carrier.parent_op() is not nest or not carrier.results or carrier.slots():
        return False
    before = [op for op in nest.body.block.ops if op.is_before_in_block(carrier)]
    if any(isinstance(op, loop.AllocOp) for op in nest.walk()) or any(map(stored_buffers, before)):
        return False
    return (
        all(is_direct(op) for op in carrier.walk() if isinstance(op, scalar.LoadOp))
        and analysis.contiguous_accesses(carrier, analysis.axes(nest)[-1]) > 0
        and not dims.surely_le(_steps(subject, carrier)[-1], CACHED_ROWS)
        and not dims.surely_le(analysis.merged_extents(nest)[-1], subject.target.lanes())
    )


class _Columns:
    """The columns of one work item, and their running values."""

    def __init__(
        self,
        body: BodyBuilder,
        nest: loop.NestOp,
        carrier: Carrier,
        corner: Shape,
        count: Dim,
        limit: int,
    ) -> None:
        self.body, self.carrier, self.corner, self.count = body, carrier, corner, count
        self.block = nest.body.block
        ops = list(self.block.ops)
        self.before, self.after = ops[: ops.index(carrier)], ops[ops.index(carrier) + 1 :]
        self.running = [
            body.scratch.array(dtype, [limit]) for dtype in map(dtype_of, carrier.results)
        ]

    def _sweep(self, update: Callable[[Dim], None], vectors: int = 1) -> None:
        """Call `update` for each vector of columns, after the ops that come before the loop."""

        def visit(column: Dim) -> None:
            self.body.bind(self.block, [*self.corner[:-1], self.corner[-1] + column])
            for op in self.before:
                self.body.step(op)
            update(column)

        self.body.interleaved_loop(self.count, vectors * self.body.target.lanes(), visit)

    def _load(self, column: Dim) -> list[Scalar]:
        return [buffer.load([column], self.body.lanes) for buffer in self.running]

    def _store(self, column: Dim, values: Sequence[Scalar]) -> None:
        for buffer, value in zip(self.running, values, strict=True):
            buffer.store(value, [column], self.body.lanes)

    def start(self) -> None:
        def initial() -> list[Scalar]:
            if isinstance(self.carrier, scalar.ForOp):
                return [self.body.value(value) for value in self.carrier.initial]
            dtype = dtype_of(self.carrier.result)
            return [Scalar.literal(identity(self.carrier.combiner.data, dtype), dtype)]

        self._sweep(lambda column: self._store(column, initial()))

    def advance(self, steps: Shape, rows: int) -> None:
        with ExitStack() as loops:
            outer = [loops.enter_context(for_range(0, count)) for count in steps[:-1]]
            first = loops.enter_context(for_range(0, steps[-1], rows))

            def update(column: Dim) -> None:
                cells = [Cell.holding(value) for value in self._load(column)]
                with for_range(first, dims.minimum(first + rows, steps[-1])) as row:
                    values = self._step((*outer, row), [cell.get() for cell in cells])
                    for cell, value in zip(cells, values, strict=True):
                        cell.set(value)
                self._store(column, [cell.get() for cell in cells])

            is_cheap = dims.surely_le(cost(list(self.carrier.body.block.ops)), CHEAP_BODY)
            self._sweep(update, INTERLEAVED_VECTORS if is_cheap else 1)

    def _step(self, index: Shape, values: Sequence[Scalar]) -> list[Scalar]:
        if isinstance(self.carrier, scalar.ForOp):
            return self.body.run(self.carrier.body.block, *index, *values)
        self.body.run(self.carrier.body.block, *index)
        return [self.body.combined(self.carrier, *values)]

    def finish(self) -> None:
        def epilogue(column: Dim) -> None:
            self.body.values.update(zip(self.carrier.results, self._load(column), strict=True))
            for op in self.after:
                self.body.step(op)

        if self.after:
            self._sweep(epilogue)
