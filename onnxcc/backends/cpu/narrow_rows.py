"""Reduces down a few columns, such as a point's coordinates, with many rows in each vector."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from onnxcc.backends.common.accesses import Access, is_direct, loops_in
from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.backends.common.memory import Lanes
from onnxcc.backends.common.schedules import Subject
from onnxcc.backends.cpu.vectorizing import FEW_LANES
from onnxcc.dialects import dims, scalar
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.arithmetic import apply
from onnxcc.dialects.builders.kernels import Cell, for_range, opaque, when
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.functions import identity
from onnxcc.dialects.module import used_values


def reduces_narrow_rows(subject: Subject) -> bool:
    """Whether the nest's one loop is a long reduction of short rows that follow each other."""
    nest, analysis = subject.nest, subject.nest_analysis
    match list(loops_in(nest)), analysis.merged_extents(nest)[-1]:
        case [scalar.ReduceOp() as op], int(columns) if 1 < columns <= FEW_LANES:
            axes, ops = (*analysis.axes(op), analysis.axes(nest)[-1]), list(op.body.block.ops)
            return (
                len(axes) == 2
                and not dims.surely_le(analysis.resolve(op)[0], subject.target.lanes())
                and not any(inner.regions for inner in ops)
                and all(
                    is_direct(inner)
                    and [dims.stride(analysis.address(inner), x) for x in axes] == [columns, 1]
                    for inner in ops
                    if isinstance(inner, Access)
                )
            )
    return False


class NarrowRowsBuilder(BodyBuilder):
    def _reduce(self, op: scalar.ReduceOp) -> Scalar:
        if (
            (narrow := self.lanes) is None
            or narrow.mask is not None
            or not 1 < narrow.count <= FEW_LANES
        ):
            return super()._reduce(op)
        dtype, combiner, rows = dtype_of(op.result), op.combiner.data, self.target.lanes()
        nothing = Scalar.literal(identity(combiner, dtype), dtype)
        count = dims.maximum(self.resolve(op)[0], 0)
        total, whole = Cell.holding(nothing, narrow.count), opaque(count // rows)
        with when(integer(whole) > 0), self._inside(wide := Lanes(rows * narrow.count)):
            # A cell for each register, since LLVM scalarises a loop's value of three registers.
            cells = [Cell.holding(nothing, rows) for _ in range(narrow.count)]
            outside = dict(self.values)
            self._repeat_columns(op, narrow, wide)
            with for_range(0, whole) as step:
                self.run(op.body.block, step * rows + wide.index // narrow.count)
                totals = self.combined(op, _joined(cells))
                for start, cell in zip(range(0, wide.count, rows), cells, strict=True):
                    cell.set(kernels.shuffle([totals], range(start, start + rows)))
            total.set(kernels.combine_lanes(_joined(cells), partial(apply, combiner), narrow.count))
            self.values.update(outside)
        with for_range(whole * rows, count) as row:
            self.run(op.body.block, row)
            total.set(self.combined(op, total.get()))
        return total.get()

    def _repeat_columns(self, op: scalar.ReduceOp, narrow: Lanes, wide: Lanes) -> None:
        """Widen what the reduction takes from outside, so that each of its rows has a copy."""
        lane = dims.as_atom(narrow.index)
        assert lane is not None
        for value in (x for x in dict.fromkeys(used_values(op)) if x in self.values):
            if not isinstance(built := self.values[value], Scalar):
                self.values[value] = dims.substitute(built, {lane: wide.index % narrow.count})
            elif built.lanes > 1:
                columns = [i % narrow.count for i in range(wide.count)]
                self.values[value] = kernels.shuffle([built], columns)


def _joined(cells: Sequence[Cell]) -> Scalar:
    """Two to four vectors, end to end."""
    vectors, lanes = [cell.get() for cell in cells], cells[0].lanes
    halves = [kernels.shuffle(pair, range(2 * lanes)) for pair in (vectors[:2], vectors[-2:])]
    skipped = (4 - len(cells)) * lanes
    return kernels.shuffle(halves, [*range(2 * lanes), *range(2 * lanes + skipped, 4 * lanes)])
