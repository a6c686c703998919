"""The GEMM schedule for a small K, where much of the time goes to storing the results.

Each tile goes from its registers straight through the epilogue, whose stores then overlap the next
tile's arithmetic. The terms come in the micro-kernel's order, so the bits are the same.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

from onnxcc.backends.common.accesses import cost, is_direct, loaded_buffers, stored_buffers
from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.backends.common.memory import CACHE_LINE
from onnxcc.backends.common.schedules import OtherKind, Schedule, Subject
from onnxcc.backends.cpu.column_major import ColumnMajor
from onnxcc.backends.cpu.gemm import (
    MC_RANGE,
    PANELS,
    ROWS,
    Blocking,
    GemmBuilder,
    Item,
    check_nc,
    find_gemm,
)
from onnxcc.backends.cpu.operands import GemmOperands
from onnxcc.backends.cpu.tiles import Accumulators, Tile
from onnxcc.dialects import dims, loop
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.kernels import Pointer, for_range, opaque, otherwise, when
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import Dim
from onnxcc.lowering.provider import Frame, Work

MOST_K = 64
MOST_NARROW_K = 256
"""The largest K if N is three vectors, where the micro-kernel would multiply padding."""
MOST_EPILOGUE_COST = 12
"""An epilogue is built once for each row of a tile."""
LEAST_ROWS = 32
"""With fewer rows, too much of the last tile is wasted."""
TILES_AHEAD = 2


@dataclass(frozen=True)
class SmallKGemm(Schedule):
    name = "cpu.small_k_gemm"

    mc: int
    nc: int
    min_rows: int
    """With fewer rows, the kernel calls the micro-kernel, as `#cpu.gemm` does."""
    instruction: str

    @classmethod
    def default(cls, subject: Subject) -> Self:
        operands, tile = find_gemm(subject)
        k, [n] = operands.run * math.prod(operands.taps), operands.op.sizes("n")
        if not (isinstance(k, int) and isinstance(n, int) and 0 < k <= MOST_NARROW_K):
            raise OtherKind(f"it needs a fixed n, and a fixed k from 1 to {MOST_NARROW_K}")
        if operands.is_dequantized or not tile.dtype.is_float or tile.stored is not tile.dtype:
            raise OtherKind("it needs an rhs of floats, stored in the type of the result")
        if stored_buffers(operands.op) & loaded_buffers(operands.op):
            raise OtherKind("its tiles overlap, so the op must not read a buffer that it writes")
        return cls(ROWS, PANELS * tile.columns, LEAST_ROWS, tile.name)

    @classmethod
    def proposals(cls, subject: Subject) -> Iterator[tuple[Dim, Self]]:
        schedule, (operands, tile) = cls.default(subject), find_gemm(subject)
        k, [n] = operands.run * math.prod(operands.taps), operands.op.sizes("n")
        if (
            (_is_narrow(n, tile) or dims.surely_le(k, MOST_K))
            and dims.surely_le(cost(operands.epilogue), MOST_EPILOGUE_COST)
            and not dims.surely_le(operands.rows, LEAST_ROWS - 1)
            and ColumnMajor.find(operands.op, subject.analysis, tile.lanes) is None
        ):
            yield 1, schedule

    def check(self, subject: Subject) -> None:
        """Each block must hold a whole tile, and may have only half of `mc` rows."""
        tile = find_gemm(subject, self.instruction)[1]
        self.require("mc", range(2 * tile.rows, MC_RANGE.stop))
        check_nc(self, tile)
        self.require("min_rows", range(tile.rows, dims.MAX_SIZE + 1))

    def build(self, subject: Subject, frame: Frame) -> Work:
        operands, tile = find_gemm(subject, self.instruction)
        return _SmallKBuilder(operands, subject.builder(frame), tile, self).share()


def _is_narrow(columns: Dim, tile: Tile) -> bool:
    return dims.ceildiv(columns, tile.lanes) == 3


class _SmallKBuilder(GemmBuilder):
    def __init__(
        self, operands: GemmOperands, body: BodyBuilder, tile: Tile, schedule: SmallKGemm
    ) -> None:
        blocking = Blocking(schedule.mc, schedule.nc, MOST_NARROW_K)
        super().__init__(operands, body, tile, blocking)
        self.min_rows = schedule.min_rows

    def column_blocks(self, wanted: Dim) -> Dim:
        is_one_tile = _is_narrow(self.extents[-1], self.tile) and self.most_panels > 1
        return 1 if is_one_tile else super().column_blocks(wanted)

    def build_item(self, item: Item) -> None:
        if math.prod(n for n in self.row_shape if isinstance(n, int)) >= self.min_rows:
            self.build_tiles(item)
        elif dims.surely_le(self.rows, self.min_rows - 1):
            super().build_item(item)
        else:
            with when(integer(self.rows) >= self.min_rows):
                self.build_tiles(item)
            with otherwise():
                super().build_item(item)

    def build_tiles(self, item: Item) -> None:
        height, width, columns = self.tile.rows, self.tile.columns, self.extents[-1]
        assert isinstance(columns, int)
        if _is_narrow(columns, self.tile):
            height, width = max(height * 2 // 3, 1), columns
        whole, rest = divmod(columns, width)
        panels = opaque(dims.clamp(whole - item.panels.start, 0, item.panels.count))
        with for_range(0, item.rows.count, height) as start:
            # The last tile overlaps the one before, and stores some of the same results again.
            first = opaque(dims.minimum(start, item.rows.count - height))
            rows = [first + i for i in range(height)]
            if not self.operands.taps:
                self.prefetch_inputs(item, [row + TILES_AHEAD * height for row in rows])
            if whole:
                with for_range(0, panels) as panel:
                    self.build_tile(item, rows, panel, width)
            if rest:
                with when(integer(panels) < item.panels.count):
                    self.build_tile(item, rows, panels, rest)

    def build_tile(self, item: Item, rows: Sequence[Dim], panel: Dim, columns: int) -> None:
        first = panel * self.tile.columns
        for row, sums in zip(rows, self.sum_tile(item, rows, first, columns), strict=True):
            self.prefetch_results(item, row + TILES_AHEAD * len(rows), first)
            for start, vector in zip(range(0, columns, self.tile.lanes), sums, strict=True):
                total = kernels.shuffle([vector], range(min(columns - start, vector.lanes)))
                self.finish_vector(item, row, first + start, total)

    def finish_vector(self, item: Item, row: Dim, first: Dim, total: Scalar) -> None:
        self.body.vector_loop(
            total.lanes, total.lanes, lambda lane: self.finish_sum(item, row, first + lane, total)
        )

    def sum_tile(
        self, item: Item, rows: Sequence[Dim], first: Dim, columns: int
    ) -> list[list[Scalar]]:
        tile, taps, run = self.tile, self.operands.taps, self.run
        assert isinstance(run, int)
        unroll = max(n for n in range(1, tile.unroll + 1) if run % n == 0)
        weights: list[Pointer] = []
        for column in range(0, columns, tile.lanes):
            self.enter(item, 0, first + column)
            weights.append(self.address(self.operands.weights))
        block = Accumulators(tile, len(rows), len(weights) * tile.lanes)
        with ExitStack() as loops:
            tap = [loops.enter_context(for_range(0, extent)) for extent in taps]
            inputs = [self.input_run(item, row, tap) for row in rows]
            start = loops.enter_context(for_range(0, run // unroll)) * unroll
            for k in (start + i for i in range(unroll)):
                depth = dims.linearize(tap, taps) * run + k
                vectors = [panel.load(depth * tile.panel, tile.lanes) for panel in weights]
                block.add_product((source.load(k) for source in inputs), vectors)
        return list(block.get_rows())

    def prefetch_inputs(self, item: Item, rows: Sequence[Dim]) -> None:
        """All at once: inside the loop over K, prefetches make LLVM spill the accumulators."""
        assert isinstance(self.run, int)
        for row in rows:
            source = self.input_run(item, row, ())
            for offset in range(0, self.run, CACHE_LINE // source.dtype.bytes):
                (source + offset).prefetch()

    def prefetch_results(self, item: Item, row: Dim, column: Dim) -> None:
        """A store waits for its line to be read, and the processor foresees stores badly."""
        self.enter(item, row, column)
        for op in self.operands.epilogue:
            if isinstance(op, loop.StoreOp) and is_direct(op):
                buffer = self.body.buffers[op.destination]
                (buffer.pointer + dims.linearize(self.body.resolve(op), buffer.shape)).prefetch()
