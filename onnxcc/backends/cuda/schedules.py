"""Chooses a nest's kernels by its structure, and among them by its sizes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from onnxcc.backends.common.accesses import Analysis
from onnxcc.backends.cuda import shapes
from onnxcc.backends.cuda.factors import Contraction, match_contraction
from onnxcc.backends.cuda.gemm import Plan, Product, sizes_of
from onnxcc.backends.cuda.shapes import BLOCK
from onnxcc.backends.cuda.teams import TeamBuilder
from onnxcc.backends.targets.processors import Target
from onnxcc.dialects import dims, loop, scalar
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.grid import WARP
from onnxcc.lowering.provider import Frame, GridWork, Schedule

SMALL_TILE, LARGE_TILE = 32, 128
FEWEST_LARGE_TILES = 96
"""With fewer, most cards would have idle processors."""
MOST_VECTORS = 2
"""Up to this many rows, a product only waits for its weights."""
LONG_ROW = 2048
"""From here on a block shares a row, not a warp."""
STAGE_BYTES = 80 << 10
INNER_STAGE_BYTES = 40 << 10
"""For a product inside a nest, whose own buffers need the rest."""


@dataclass(frozen=True)
class Scheduler:
    nest: loop.NestOp
    target: Target
    uses_tf32: bool

    def schedules(self) -> list[Schedule]:
        """The first kernel whose condition holds runs."""
        schedules: list[Schedule] = []
        is_left: Dim = 1
        for condition, schedule in self._candidates():
            if (applies := is_left * condition) != 0:
                schedules.append(_only_if(applies, schedule))
                is_left -= applies
        return schedules

    def _candidates(self) -> Iterator[tuple[Dim, Schedule]]:
        analysis = Analysis(self.nest)
        loops = [op for op in self.nest.body.block.ops if isinstance(op, loop.EachOp)]
        inner = [found for op in loops if (found := match_contraction(op, analysis))]
        if contraction := match_contraction(self.nest, analysis):
            yield from self._products(contraction)
        elif inner:
            yield 1, self._around(inner, analysis)
        elif (length := shapes.team_row(self.nest, analysis)) is not None:
            if not any(isinstance(op, scalar.ForOp) for op in self.nest.body.block.ops):
                yield dims.le(LONG_ROW, length), self._teams(BLOCK)
            yield 1, self._teams(WARP)
        else:
            yield 1, self._teams(BLOCK if _is_block_of_rows(self.nest, loops) else 1)

    def _products(self, contraction: Contraction) -> Iterator[tuple[Dim, Schedule]]:
        batch, rows, columns = sizes_of(contraction, self.nest.extents.data)
        may_be_few = math.gcd(*dims.terms(rows).values()) <= MOST_VECTORS
        if may_be_few and contraction.left.runs_along_depth and contraction.right.runs_along_depth:
            yield dims.le(rows, MOST_VECTORS), self._teams(WARP)
        width = _tile_width(contraction, columns)
        if width > SMALL_TILE:
            count = batch * dims.ceildiv(rows, LARGE_TILE) * dims.ceildiv(columns, width)
            is_large = dims.le(FEWEST_LARGE_TILES, count) * dims.lt(LARGE_TILE // 2, rows)
            yield is_large, self._tiled(contraction, LARGE_TILE, width)
        yield 1, self._tiled(contraction, SMALL_TILE, SMALL_TILE)

    def _teams(self, size: int) -> Schedule:
        return lambda frame: TeamBuilder(self.nest, frame, self.target).schedule(size)

    def _tiled(self, contraction: Contraction, rows: int, columns: int) -> Schedule:
        def schedule(frame: Frame) -> GridWork:
            plan = Plan.of(contraction, rows, columns, self.uses_tf32, STAGE_BYTES)
            body = TeamBuilder(self.nest, frame, self.target, plan.shared_bytes)
            return Product(plan, body).share()

        return schedule

    def _around(self, inner: list[Contraction], analysis: Analysis) -> Schedule:
        """As in attention: a block for each iteration, which runs the products inside."""

        def plan(contraction: Contraction) -> Plan:
            *_, columns = sizes_of(contraction, analysis.resolve(contraction.nest))
            width = _tile_width(contraction, columns)
            return Plan.of(contraction, SMALL_TILE, width, self.uses_tf32, INNER_STAGE_BYTES)

        def schedule(frame: Frame) -> GridWork:
            plans = list(map(plan, inner))
            body = TeamBuilder(self.nest, frame, self.target, max(x.shared_bytes for x in plans))
            for each in plans:
                body.scheduled[each.contraction.nest] = Product.later(each, body)
            return body.schedule(BLOCK)

        return schedule


def _is_block_of_rows(nest: loop.NestOp, loops: list[loop.EachOp]) -> bool:
    """Whether an iteration is itself several loops over a part of the nest's work."""
    return any(op.slots() and set(op.slots().values()) <= {*nest.body.block.args} for op in loops)


def _tile_width(contraction: Contraction, columns: Dim) -> int:
    """Sums of 8 bytes would not fit a thread's registers in any but the small tile."""
    if dtype_of(contraction.total.result).bytes > 4:
        return SMALL_TILE
    widths = (SMALL_TILE, LARGE_TILE // 2)
    return next((width for width in widths if dims.surely_le(columns, width)), LARGE_TILE)


def _only_if(condition: Dim, schedule: Schedule) -> Schedule:
    def conditional(frame: Frame) -> GridWork:
        work = schedule(frame)
        assert isinstance(work, GridWork)
        return replace(work, items=work.items * condition)

    return conditional
