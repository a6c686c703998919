"""Top-k by threshold filtering. With k equal to the row's length, it is a full sort.

A first pass stores a row's keys, and the minima of a few times k interleaved groups. Any value
that k of those minima reach is a threshold that the k lowest keys reach too, and few others do.
A second pass collects the keys that reach it, and only those are sorted.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from onnxcc.backends.common.accesses import cost, has_uniform_loops, steps
from onnxcc.backends.common.bodies import INTERLEAVED_VECTORS, BodyBuilder
from onnxcc.backends.common.memory import Buffer
from onnxcc.backends.common.schedules import OtherKind, Schedule, Subject
from onnxcc.backends.cpu.loops import grain, items
from onnxcc.backends.cpu.sorting.candidates import Candidates
from onnxcc.dialects import dims
from onnxcc.dialects.attributes import TensorType
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.arithmetic import (
    equal,
    maximum,
    minimum,
    not_equal,
    select,
    trailing_zeros,
)
from onnxcc.dialects.builders.kernels import Cell, combine_lanes, for_range, opaque, when
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.structured import SortOp
from onnxcc.lowering.provider import Frame, Work

GROUPS_PER_KEY = 4
"""With four groups for each key wanted, about 15% more keys than wanted reach the threshold."""


def sort_of(subject: Subject) -> SortOp:
    if not isinstance(subject.op, SortOp):
        raise OtherKind("it is no loop.sort")
    return subject.op


@dataclass(frozen=True)
class TopK(Schedule):
    name = "cpu.top_k"

    most_ranked: int
    """Up to this many candidates get a rank sort, and more a radix sort."""
    digit_bits: int
    """The widest digit of the radix sort."""

    @classmethod
    def default(cls, subject: Subject) -> Self:
        sort_of(subject)
        return cls(most_ranked=12 * subject.target.lanes(), digit_bits=11)

    def check(self, subject: Subject) -> None:
        self.require("most_ranked", range(1, 4097))
        self.require("digit_bits", range(1, 17))

    def build(self, subject: Subject, frame: Frame) -> Work:
        op, body = sort_of(subject), subject.builder(frame)
        row = _Row(op, body, self)
        with items(frame, op.sizes("batch")) as batch:
            row.read_keys(batch)
            row.finish(batch, row.select(row.threshold()))
        row_cost = row.length * cost(steps(op.key)) + 256 * row.wanted + 4096
        rows = dims.product(op.sizes("batch")) * dims.lt(0, row.wanted)
        return Work(rows, grain(row_cost), body.scratch.bytes)


class _Row:
    def __init__(self, op: SortOp, body: BodyBuilder, schedule: TopK) -> None:
        self.op, self.body, self.schedule, self.dtype = op, body, schedule, op.operand_dtype
        self.wanted, self.length = op.sizes("n", "key")
        self.lanes = body.target.lanes(self.dtype)
        self.step = self.lanes * INTERLEAVED_VECTORS
        self.region_lanes = body.target.lanes() if has_uniform_loops(op) else 1
        grouped = dims.clamp(GROUPS_PER_KEY * self.wanted, 1, dims.maximum(self.length, 1))
        self.groups = dims.ceildiv(grouped, self.step) * self.step
        self.keys = self._buffer(self.length + self.step)
        self.minima = self._buffer(self.groups)

    def _buffer(self, count: Dim) -> Buffer:
        address = self.body.scratch.take(self.dtype, count).address
        return Buffer(address, TensorType.of(self.dtype, [count]))

    def _filled(self, value: float) -> Scalar:
        return kernels.splat(Scalar.literal(value, self.dtype), self.lanes)

    def read_keys(self, batch: Shape) -> None:
        op, body, groups = self.op, self.body, opaque(self.groups)
        with for_range(0, groups, self.lanes) as group:
            self.minima.pointer.store(self._filled(self.dtype.limits[1]), group)
        with for_range(0, self.length, groups) as start:

            def read(group: Dim) -> None:
                [key] = body.run_region(op, op.key, (*batch, 0, start + group))
                self.keys.store(key, [start + group], body.lanes)
                least = minimum(self.minima.load([group], body.lanes), key)
                self.minima.store(least, [group], body.lanes)

            count = opaque(dims.clamp(self.length - start, 0, groups))
            body.vector_loop(count, self.region_lanes, read)

    def threshold(self) -> Scalar:
        """Bisect for a value that at least k minima reach, and not many more."""
        lowest, highest = self.dtype.limits
        lows, highs = Cell.holding(self._filled(highest)), Cell.holding(self._filled(lowest))
        with for_range(0, self.groups, self.lanes) as group:
            minima = self.minima.pointer.load(group, self.lanes)
            lows.set(minimum(lows.get(), minima))
            highs.set(maximum(highs.get(), minima + 1))  # that of an empty group wraps around
        low = Cell.holding(combine_lanes(lows.get(), minimum))
        high = Cell.holding(combine_lanes(highs.get(), maximum))
        found = Cell.holding(Scalar.literal(highest, self.dtype))
        reached, enough = Cell.holding(integer(self.length)), self.wanted + self.wanted // 8 + 4
        with kernels.while_true(lambda: (low.get() < high.get()) & (reached.get() > enough)):
            a, b = low.get(), high.get()
            middle = (a & b) + ((a ^ b) >> 1)  # the sum could overflow
            count = self._count_minima(middle)
            suffices = count >= self.wanted
            low.set(select(suffices, a, middle + 1))
            for cell, value in ((high, middle), (found, middle), (reached, count)):
                cell.set(select(suffices, value, cell.get()))
        return found.get()

    def _count_minima(self, bound: Scalar) -> Scalar:
        counts = Cell.holding(self._filled(0))
        with for_range(0, self.groups, self.lanes) as group:
            reaches = self.minima.pointer.load(group, self.lanes) <= bound
            counts.set(counts.get() + reaches.cast(self.dtype))
        return combine_lanes(counts.get().cast(DType.I64), lambda a, b: a + b)

    def select(self, threshold: Scalar) -> Candidates:
        """Collect and sort the keys that reach the threshold.

        Ties or periodic data can let many through. Whenever the list fills, it is cut to its best
        k, and later keys must beat the last of those.
        """
        most = dims.minimum(2 * self.wanted + self.step, self.length)
        best = Candidates(self.body.scratch, self.dtype, most + self.step, self.lanes)
        bound, cursor = Cell.holding(threshold), Cell.holding(integer(0))
        with kernels.while_true(lambda: cursor.get() < self.length):
            with kernels.while_true(
                lambda: (cursor.get() < self.length) & (best.count.get() <= most)
            ):
                self._collect(cursor.get(), bound.get(), best)
                cursor.set(cursor.get() + self.step)
            self._sort(best, most + self.step)
            best.count.set(integer(self.wanted))
            last = best.columns()[0].load(self.wanted - 1)
            bound.set(last - 1)
            with when(equal(last, self.dtype.limits[0])):  # nothing beats it
                cursor.set(integer(self.length))
        return best

    def _collect(self, start: Scalar, bound: Scalar, best: Candidates) -> None:
        keys = self.keys.pointer
        hits = kernels.mask_bits(keys.load(start.index(), self.step) <= bound)
        with when(not_equal(hits, 0)):
            rest = Cell.holding(hits & ((integer(1) << (self.length - start)) - 1))
            with kernels.while_true(lambda: not_equal(rest.get(), 0)):
                bits = rest.get()
                position = start + trailing_zeros(bits)
                best.append(keys.load(position.index()), position)
                rest.set(bits & (bits - 1))

    def _sort(self, best: Candidates, capacity: Dim) -> None:
        most_ranked = self.schedule.most_ranked
        if dims.surely_le(dims.minimum(capacity, self.length), most_ranked):
            best.rank_sort(most_ranked)
            return
        with when(best.count.get() <= most_ranked):
            best.rank_sort(most_ranked)
        with kernels.otherwise():
            best.radix_sort(self.schedule.digit_bits)

    def finish(self, batch: Shape, best: Candidates) -> None:
        op, body = self.op, self.body
        positions = Buffer(best.columns()[1].address, TensorType.of(DType.I64, [self.wanted]))

        def write(n: Dim) -> None:
            body.run_region(op, op.epilogue, (*batch, n, 0), positions.load([n], body.lanes))

        body.vector_loop(self.wanted, self.region_lanes, write)
