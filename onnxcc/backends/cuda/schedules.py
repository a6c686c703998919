"""Chooses a nest's kernels by its structure, and among them by its sizes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from onnxcc.backends.common.accesses import Analysis
from onnxcc.backends.cuda import shapes
from onnxcc.backends.cuda.gemm import Gemm, Plan, sizes_of
from onnxcc.backends.cuda.operands import GemmOperands, is_worth_tiling
from onnxcc.backends.cuda.shapes import BLOCK
from onnxcc.backends.cuda.teams import TeamBuilder
from onnxcc.backends.targets.processors import Target
from onnxcc.dialects import dims, loop, scalar
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.expansion import expanded
from onnxcc.dialects.grid import WARP
from onnxcc.dialects.structured import AttentionOp, ContractOp
from onnxcc.lowering.provider import Frame, GridWork, Schedule, Unsuitable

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
    op: loop.KernelOp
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
        op = self.op
        if isinstance(op, AttentionOp):
            yield 1, self._blocked_attention(op)
            return
        if isinstance(op, ContractOp):
            with suppress(Unsuitable):
                yield from self._gemms(GemmOperands.of(op, Analysis(op)))
                return
        nest = expanded(op).nest if isinstance(op, ContractOp) else op
        assert isinstance(nest, loop.NestOp)
        if (length := shapes.team_row(nest, Analysis(nest))) is not None:
            if not any(isinstance(inner, scalar.ForOp) for inner in nest.body.block.ops):
                yield dims.le(LONG_ROW, length), self._teams(BLOCK)
            yield 1, self._teams(WARP)
        else:
            yield 1, self._teams(1)

    def _gemms(self, operands: GemmOperands) -> Iterator[tuple[Dim, Schedule]]:
        batch, rows, columns = sizes_of(operands.op, operands.op.extents.data)
        may_be_few = math.gcd(*dims.terms(rows).values()) <= MOST_VECTORS
        if may_be_few and operands.lhs.runs_along_depth and operands.rhs.runs_along_depth:
            yield dims.le(rows, MOST_VECTORS), self._teams(WARP)
        width = _tile_width(operands, columns)
        if width > SMALL_TILE:
            count = batch * dims.ceildiv(rows, LARGE_TILE) * dims.ceildiv(columns, width)
            is_large = dims.le(FEWEST_LARGE_TILES, count) * dims.lt(LARGE_TILE // 2, rows)
            yield is_large, self._tiled(operands, LARGE_TILE, width)
        yield 1, self._tiled(operands, SMALL_TILE, SMALL_TILE)

    def _teams(self, size: int) -> Schedule:
        def schedule(frame: Frame) -> GridWork:
            nest = self.op
            if isinstance(nest, ContractOp):
                nest, frame = (expansion := expanded(nest)).nest, frame.of(expansion)
            return TeamBuilder(nest, frame, self.target).schedule(size)

        return schedule

    def _tiled(self, operands: GemmOperands, rows: int, columns: int) -> Schedule:
        def schedule(frame: Frame) -> GridWork:
            plan = Plan.of(operands, rows, columns, self.uses_tf32, STAGE_BYTES)
            body = TeamBuilder(self.op, frame, self.target, plan.shared_bytes)
            return Gemm(plan, body).share()

        return schedule

    def _blocked_attention(self, op: AttentionOp) -> Schedule:
        """A block for each few rows, which runs both products and the softmax between them."""

        def schedule(frame: Frame) -> GridWork:
            expansion = expanded(op, SMALL_TILE, is_worth_tiling)
            nest, analysis, plans = expansion.nest, Analysis(expansion.nest), []
            for inner in (each for each in nest.walk() if isinstance(each, ContractOp)):
                operands = GemmOperands.of(inner, analysis)
                width = _tile_width(operands, inner.sizes("n")[0])
                plans.append(
                    Plan.of(operands, SMALL_TILE, width, self.uses_tf32, INNER_STAGE_BYTES)
                )
            reserved = max((plan.shared_bytes for plan in plans), default=0)
            body = TeamBuilder(nest, frame.of(expansion), self.target, reserved)
            body.scheduled = {plan.operands.op: Gemm.later(plan, body) for plan in plans}
            return body.schedule(BLOCK)

        return schedule


def _tile_width(operands: GemmOperands, columns: Dim) -> int:
    """Sums of 8 bytes would not fit a thread's registers in any but the small tile."""
    if operands.op.dtype.bytes > 4:
        return SMALL_TILE
    widths = (SMALL_TILE, LARGE_TILE // 2)
    return next((width for width in widths if dims.surely_le(columns, width)), LARGE_TILE)


def _only_if(condition: Dim, schedule: Schedule) -> Schedule:
    def conditional(frame: Frame) -> GridWork:
        work = schedule(frame)
        assert isinstance(work, GridWork)
        return replace(work, items=work.items * condition)

    return conditional
