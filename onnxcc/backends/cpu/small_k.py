"""The schedule for products of little depth, which spend much of their time on the results.

Each tile of sums goes from its registers straight through the epilogue, whose stores then overlap
the next tile's arithmetic. The terms come in the micro-kernel's order, so the bits are the same.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack

from onnxcc.backends.common.accesses import cost, is_direct
from onnxcc.backends.common.memory import CACHE_LINE
from onnxcc.backends.cpu.gemm import Gemm, Item
from onnxcc.backends.cpu.microkernel import Tile
from onnxcc.backends.cpu.operands import GemmOperands
from onnxcc.dialects import dims, loop
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.kernels import Cell, Pointer, for_range, opaque, otherwise, when
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import Dim

MOST_DEPTH = 64
MOST_NARROW_DEPTH = 256
"""For rows of three vectors, of whose two panels a quarter is padding."""
MOST_EPILOGUE_COST = 12
"""An epilogue is built once for each row of a tile."""
LEAST_ROWS = 32
"""With fewer, too much of the last tile is wasted."""
TILES_AHEAD = 2


def has_small_k(operands: GemmOperands, tile: Tile) -> bool:
    run, columns = operands.run, operands.op.sizes("n")[0]
    if not isinstance(run, int) or not isinstance(columns, int):
        return False
    most_depth = MOST_NARROW_DEPTH if _is_narrow(columns, tile) else MOST_DEPTH
    return (
        0 < run * math.prod(operands.taps) <= most_depth
        and tile.dtype.is_float
        and tile.stored is tile.dtype
        and dims.surely_le(cost(operands.epilogue), MOST_EPILOGUE_COST)
    )


def _is_narrow(columns: Dim, tile: Tile) -> bool:
    return dims.ceildiv(columns, tile.lanes) == 3


class SmallKGemm(Gemm):
    def blocks(self, wanted: Dim) -> list[Dim]:
        *others, columns = super().blocks(wanted)
        return [*others, 1 if _is_narrow(self.extents[-1], self.tile) else columns]

    def build_item(self, item: Item) -> None:
        if math.prod(n for n in self.row_shape if isinstance(n, int)) >= LEAST_ROWS:
            self.build_tiles(item)
        elif dims.surely_le(self.rows, LEAST_ROWS - 1):
            super().build_item(item)
        else:
            with when(integer(self.rows) >= LEAST_ROWS):
                self.build_tiles(item)
            with otherwise():
                super().build_item(item)

    def build_tiles(self, item: Item) -> None:
        height, width, columns = self.tile.rows, self.tile.columns, self.extents[-1]
        assert isinstance(columns, int)
        if _is_narrow(columns, self.tile):
            height, width = height * 2 // 3, columns
        whole, rest = divmod(columns, width)
        panels = opaque(dims.clamp(whole - item.panels.start, 0, item.panels.count))
        with for_range(0, item.rows.count, height) as start:
            # The last tile overlaps the one before, and stores some of the same results again.
            # So an epilogue must not read the buffer that it writes.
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
        zero = Scalar.literal(0, tile.dtype)
        sums = [[Cell.holding(zero, tile.lanes) for _ in weights] for _ in rows]
        with ExitStack() as loops:
            tap = [loops.enter_context(for_range(0, extent)) for extent in taps]
            inputs = [self.input_run(item, row, tap) for row in rows]
            start = loops.enter_context(for_range(0, run // unroll)) * unroll
            for k in (start + i for i in range(unroll)):
                depth = dims.linearize(tap, taps) * run + k
                vectors = [panel.load(depth * tile.panel, tile.lanes) for panel in weights]
                for cells, source in zip(sums, inputs, strict=True):
                    value = kernels.splat(source.load(k), tile.lanes)
                    for cell, weight in zip(cells, vectors, strict=True):
                        cell.set(tile.accumulate(cell.get(), value, weight))
        return [[cell.get() for cell in cells] for cells in sums]

    def prefetch_inputs(self, item: Item, rows: Sequence[Dim]) -> None:
        """All at once: inside the loop over the depth, prefetches make LLVM spill the sums."""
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
