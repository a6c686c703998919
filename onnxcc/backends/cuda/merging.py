"""Splits the sort of long rows into a sort of chunks, and merges that all blocks share.

In a merge, each element finds its own place: binary searches count the elements of the other runs
that precede it. A top-k keeps only the first k of each run.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from xdsl.ir import SSAValue

from onnxcc.backends.cuda.sorting import CHUNK
from onnxcc.dialects import dims
from onnxcc.dialects.builders import scalars
from onnxcc.dialects.builders.arithmetic import equal, select
from onnxcc.dialects.builders.insertion import building, located
from onnxcc.dialects.builders.scalars import Scalar, allocate, integer, load, store
from onnxcc.dialects.builders.structured import build_structured
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.expansion import Inliner
from onnxcc.dialects.structured import SortOp

FAN_IN, MOST_MERGES = 16, 3
"""A merge takes this many runs, except that the last one takes all that are left."""

Write = Callable[[Shape, Dim, Dim, Scalar, Scalar], object]
"""Takes the row, the merged run, the place in it, the key and its position in the row."""


@dataclass(frozen=True)
class _Runs:
    """Sorted parts of each row, as buffers of [*batch, count, room]."""

    keys: SSAValue
    positions: SSAValue
    count: Dim
    room: Dim
    span: int
    """How many of the row's elements a run comes from."""

    def write(self, row: Shape, run: Dim, place: Dim, key: Scalar, position: Scalar) -> None:
        store(key, self.keys, (*row, run, place))
        store(position, self.positions, (*row, run, place))


def split_sort(op: SortOp) -> None:
    """Replace `op`, if its rows may be long. Kernels that a run's sizes do not need are empty."""
    if (is_long := dims.lt(CHUNK, op.sizes("key")[0])) == 0:
        return
    assert op.parent is not None
    with building(op.parent, before=op), located(op.location):
        sorter = _Sorter(op)
        if is_long != 1:
            sorter.sort_short_rows(1 - is_long)
        runs = sorter.sort_chunks(is_long)
        for _ in range(MOST_MERGES - 1):
            if not dims.surely_le(runs.count, FAN_IN):
                merged = sorter.allocate(dims.ceildiv(runs.count, FAN_IN), runs.span * FAN_IN)
                sorter.merge(runs, FAN_IN, merged.write)
                runs = merged
        sorter.merge(runs, runs.count, lambda row, _, n, key, at: sorter.finish(row, n, at))
    op.parent.erase_op(op)


class _Sorter:
    def __init__(self, op: SortOp) -> None:
        self.op, self.inliner, self.batch = op, Inliner(op), op.sizes("batch")
        self.wanted, self.length = op.sizes("n", "key")

    def key(self, row: Shape, position: Dim) -> Scalar:
        return self.inliner.inline(self.op.key, self.op.index(batch=row, key=[position]))[0]

    def finish(self, row: Shape, n: Dim, position: Scalar) -> None:
        self.inliner.inline(self.op.epilogue, self.op.index(batch=row, n=[n]), position)

    def allocate(self, count: Dim, span: int) -> _Runs:
        shape = *self.batch, count, dims.minimum(self.wanted, span)
        buffers = (allocate(dtype, shape) for dtype in (self.op.operand_dtype, DType.I64))
        return _Runs(next(buffers), next(buffers), count, shape[-1], span)

    def sort_short_rows(self, is_short: Dim) -> None:
        wanted, length = (dims.minimum(size, CHUNK) for size in (self.wanted, self.length))
        build_structured(
            SortOp,
            DType.I64,
            [*(("batch", size) for size in self.batch), ("n", wanted * is_short), ("key", length)],
            lambda index: self.key(index[:-2], index[-1]),
            lambda index, position: self.finish(index[:-2], index[-2], position),
        )

    def sort_chunks(self, is_long: Dim) -> _Runs:
        """The last chunk is padded with the highest key, which a stable sort leaves at its end."""
        runs = self.allocate(dims.ceildiv(self.length, CHUNK) * is_long, CHUNK)

        def key(index: Shape) -> Scalar:
            *row, run, _, place = index
            position, dtype = run * CHUNK + place, self.op.operand_dtype
            return scalars.guarded(
                scalars.within([position], [self.length]),
                lambda: self.key(tuple(row), position),
                Scalar.literal(dtype.limits[1], dtype),
            )

        def epilogue(index: Shape, place: Scalar) -> None:
            found, (*row, run, n, _) = key((*index[:-1], place.index(CHUNK))), index
            runs.write(tuple(row), run, n, found, place + run * CHUNK)

        axes = [("batch", size) for size in (*self.batch, runs.count)]
        build_structured(
            SortOp, DType.I64, [*axes, ("n", runs.room), ("key", CHUNK)], key, epilogue
        )
        return runs

    def merge(self, runs: _Runs, fan_in: Dim, write: Write) -> None:
        def size_of(run: Dim) -> Scalar:
            return integer(dims.clamp(self.length - run * runs.span, 0, runs.room))

        def place_element(row: Shape, run: Dim, i: Dim) -> list[Scalar]:
            key, group = load(runs.keys, (*row, run, i)), run // fan_in

            def preceding(member: Dim) -> Scalar:
                other = group * fan_in + member

                def bisect(low: Scalar, high: Scalar) -> list[Scalar]:
                    middle = (low + high) >> 1
                    found = load(runs.keys, (*row, other, middle.index(runs.room)))
                    precedes = (found < key) | (equal(found, key) & (integer(other) < run))
                    return [select(precedes, middle + 1, low), select(precedes, high, middle)]

                ends = [integer(0), select(equal(integer(other), run), 0, size_of(other))]
                return scalars.repeat_while(ends, lambda low, high: low < high, bisect)[0]

            def keep() -> list[Scalar]:
                position = load(runs.positions, (*row, run, i))
                write(row, group, place.index(self.wanted), key, position)
                return []

            place = scalars.reduce_over("add", [fan_in], preceding) + i
            return [*scalars.branch(place < self.wanted, keep, list)]

        with scalars.nest([*self.batch, runs.count, runs.room]) as index:
            row, (run, i) = index[:-2], index[-2:]
            scalars.branch(integer(i) < size_of(run), lambda: place_element(row, run, i), list)
