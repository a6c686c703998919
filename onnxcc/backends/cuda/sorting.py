"""Sorts and top-k: a block sorts a chunk in shared memory, and further kernels merge the chunks.

The network is Batcher's bitonic one, in the form whose comparators all point the same way, so a row
needs no padding. A key's position breaks ties, which makes the sort stable.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from onnxcc.backends.common.schedules import OtherKind, Schedule, Subject
from onnxcc.backends.cuda.shapes import BLOCK
from onnxcc.backends.cuda.teams import Team, TeamBuilder
from onnxcc.dialects import dims
from onnxcc.dialects.builders import grids
from onnxcc.dialects.builders.arithmetic import equal, minimum, select
from onnxcc.dialects.builders.kernels import Cell, for_range, opaque, when, while_true
from onnxcc.dialects.builders.scalars import Scalar, integer, within
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.structured import SortOp
from onnxcc.lowering.provider import Frame, GridWork

CHUNK = 2048
"""The most keys that a block sorts. `merging.py` cuts longer rows into such chunks."""
U32 = DType.U32


def _slots(op: SortOp) -> int:
    """The room for a row in shared memory: a power of two."""
    longest = int(min(dims.bounds(op.sizes("key")[0])[1], CHUNK))
    return 1 << max(longest - 1, 1).bit_length()


@dataclass(frozen=True)
class BitonicSort(Schedule):
    name = "cuda.sort"

    rows: int
    """How many rows a block sorts at once."""

    @classmethod
    def default(cls, subject: Subject) -> Self:
        if not isinstance(subject.op, SortOp):
            raise OtherKind("it is no loop.sort")
        return cls(max(2 * BLOCK // _slots(subject.op), 1))  # a pair for each thread

    def check(self, subject: Subject) -> None:
        assert isinstance(subject.op, SortOp)
        self.require("rows", range(1, CHUNK // _slots(subject.op) + 1))

    def build(self, subject: Subject, frame: Frame) -> GridWork:
        assert isinstance(subject.op, SortOp)
        body = TeamBuilder(subject.op, frame, subject.target)
        return _SortBuilder(subject.op, self.rows, body).build()


class _SortBuilder:
    def __init__(self, op: SortOp, rows: int, body: TeamBuilder) -> None:
        self.op, self.rows, self.body, self.slots = op, rows, body, _slots(op)
        self.wanted, self.count = op.sizes("n", "key")
        assert dims.surely_le(self.count, self.slots)
        self.batch, self.thread = dims.product(op.sizes("batch")), grids.thread_id(BLOCK)
        self.keys, self.positions = (
            body.arena.take(rows * self.slots * dtype.bytes).holding(dtype)
            for dtype in (op.operand_dtype, U32)
        )

    def build(self) -> GridWork:
        items = dims.ceildiv(self.batch, self.rows) * dims.le(1, self.wanted)
        with (
            self.body.unless_failed(),
            for_range(grids.block_id(), items, grids.block_count()) as i,
        ):
            self._fill(i * self.rows)
            self._sort()
            self._finish(i * self.rows)
        return self.body.work(items)

    def _index(self, row: Dim, n: Dim = 0, key: Dim = 0) -> Shape:
        return self.op.index(batch=dims.delinearize(row, self.op.sizes("batch")), n=[n], key=[key])

    def _fill(self, first: Dim) -> None:
        """A block that reaches beyond the last row repeats it."""
        with for_range(self.thread, self.rows * self.count, BLOCK) as number:
            row, position = dims.delinearize(number, [self.rows, self.count])
            index = self._index(opaque(dims.minimum(first + row, self.batch - 1)), key=position)
            with self.body.working_in(Team.of(1)):
                [key] = self.body.run_region(self.op, self.op.key, index)
            self.keys.store(key, row * self.slots + position)
            self.positions.store(integer(position).cast(U32), row * self.slots + position)
        grids.barrier()

    def _sort(self) -> None:
        """Merge sorted runs into ones twice as long, in steps of falling distance."""
        run, distance = (Cell.holding(Scalar.literal(1, U32)) for _ in range(2))
        count = integer(self.count).cast(U32)
        pairs = dims.minimum(self.rows * self.slots // 2, (self.rows - 1) * self.slots + self.count)
        with while_true(lambda: run.get() < count):
            length, gap = run.get(), distance.get()
            # A merge's first step pairs each run with the mirror image of the next.
            flipped = select(equal(gap, length), 2 * gap - 1, gap)
            with for_range(self.thread, pairs, BLOCK) as number:
                pair = integer(number).cast(U32)
                low = 2 * pair - (pair & (gap - 1))
                with when((low ^ flipped) & (self.slots - 1) < count):
                    self._order(low.index(), (low ^ flipped).index())
            grids.barrier()
            is_merged = equal(gap, 1)
            run.set(select(is_merged, 2 * length, length))
            distance.set(select(is_merged, 2 * length, gap >> 1))

    def _order(self, low: Dim, high: Dim) -> None:
        (a, b), (i, j) = ([x.load(at) for at in (low, high)] for x in (self.keys, self.positions))
        with when((b < a) | (equal(a, b) & (j < i))):
            for place, key, position in (low, b, j), (high, a, i):
                self.keys.store(key, place)
                self.positions.store(position, place)

    def _finish(self, first: Dim) -> None:
        with for_range(self.thread, self.rows * self.wanted, BLOCK) as number:
            row, n = dims.delinearize(number, [self.rows, self.wanted])
            with when(within([first + row], [self.batch])), self.body.working_in(Team.of(1)):
                # A thread whose check failed has left its positions unwritten.
                position = self.positions.load(row * self.slots + n).cast(DType.I64)
                position = minimum(position, self.count - 1)
                self.body.run_region(
                    self.op, self.op.epilogue, self._index(first + row, n), position
                )
        grids.barrier()
