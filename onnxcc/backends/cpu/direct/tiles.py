"""The register tile of a direct convolution: filters by vectors of pixels.

Its vectors either run on from one row into the next, which fills them even if rows are short, or
are stacked below each other, so that the rows of a window share their loads.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

from onnxcc.backends.cpu.direct.blocks import Block, Span
from onnxcc.dialects import dims
from onnxcc.dialects.builders.arithmetic import fma
from onnxcc.dialects.builders.kernels import Cell, Pointer, for_range
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.dims import Dim, ceildiv

MOST_FILTERS, MOST_VECTORS = 12, 12
MOST_STACKED_FILTERS = 4
"""More filters share each load among themselves."""
LATENCY = 8
"""How many independent multiply-adds keep a core busy."""


@dataclass(frozen=True)
class PixelTile:
    filters: int
    vectors: int
    is_stacked: bool
    lanes: int
    registers: int

    @staticmethod
    def choices(filters: int, lanes: int, registers: int) -> Iterator[PixelTile]:
        """The tiles that fit the registers, with room for one operand and two to spare."""
        for count in range(min(filters, MOST_FILTERS), 0, -1):
            for vectors in range(MOST_VECTORS, 0, -1):
                if count * vectors + min(count, vectors) + 2 <= registers:
                    yield PixelTile(count, vectors, False, lanes, registers)
                if filters <= MOST_STACKED_FILTERS and count * vectors + count + 2 <= registers:
                    yield PixelTile(count, vectors, True, lanes, registers)

    @property
    def shape(self) -> tuple[int, int]:
        """Its rows and columns, where a row runs on into the next unless it is stacked."""
        return (self.vectors, self.lanes) if self.is_stacked else (1, self.vectors * self.lanes)

    def step(self, pitch: Dim) -> Dim:
        """The distance between its vectors, in a plane with rows of this `pitch`."""
        return pitch if self.is_stacked else self.lanes

    def pieces(self, rows: Span) -> list[range]:
        """The rows of the window that are unrolled together, as many as the registers allow.

        LLVM completes one accumulator after another, so each row keeps weights and an input live.
        """
        if not self.is_stacked:
            return [range(1)]
        room = (self.registers - self.filters * self.vectors - 1) // (self.filters + 1)
        count = math.ceil(rows.window / max(room, 1))
        return [
            range(rows.window * i // count, rows.window * (i + 1) // count) for i in range(count)
        ]

    def estimate(self, block: Block, filters: int) -> Dim:
        """The time for one column of taps, where a multiply-add takes 1 and a vector's load 2."""
        rows, columns = block.rows, block.columns
        tiles = dims.product(map(ceildiv, self.cover(block, rows.block, columns.block), self.shape))
        vectors = rows.window * self.vectors
        if self.is_stacked:
            reads = (
                {self._source(rows, t, v) for t in piece for v in range(self.vectors)}
                for piece in self.pieces(rows)
            )
            vectors = sum(map(len, reads))
        products = rows.window * max(self.filters * self.vectors, LATENCY)
        loads = 2 * vectors + rows.window * self.filters
        step = 8 * max(products, loads) + min(products, loads)
        return rows.blocks * columns.blocks * ceildiv(filters, self.filters) * tiles * step

    def cover(self, block: Block, rows: Dim, columns: Dim) -> tuple[Dim, Dim]:
        """What the tiles must cover for some of a block's rows and columns."""
        return (rows, columns) if self.is_stacked else (1, (rows - 1) * block.pitch + columns)

    def accumulate(
        self, block: Block, depth: int, planes: Pointer, weights: Pointer
    ) -> list[list[Scalar]]:
        """The vectors of each filter. The weights lie in the order [channel, *tap, filter]."""
        zero = Scalar.literal(0, planes.dtype)
        cells = [
            [Cell.holding(zero, self.lanes) for _ in range(self.vectors)]
            for _ in range(self.filters)
        ]
        extents = [depth, *(span.window for span in block.spans)]
        rolled = [*extents[:-2], 1 if self.is_stacked else extents[-2]]
        with ExitStack() as loops:
            channel, *outer = (loops.enter_context(for_range(0, extent)) for extent in rolled)
            for piece in self.pieces(block.rows):
                with for_range(0, extents[-1]) as column:
                    tap = [*outer, column]
                    image = planes + channel * block.channel + block.offset(tap)
                    kernel = weights + dims.linearize([channel, *tap], extents) * self.filters
                    self._multiply(block, piece, image, kernel, cells)
        return [[cell.get() for cell in row] for row in cells]

    def _multiply(
        self, block: Block, piece: range, image: Pointer, kernel: Pointer, cells: list[list[Cell]]
    ) -> None:
        terms = [(t, f, v) for t in piece for f in range(self.filters) for v in range(self.vectors)]
        # The operand that needs fewer registers stays in them, and the other streams past.
        if self.is_stacked or self.filters < self.vectors:
            terms.sort(key=lambda term: self._source(block.rows, term[0], term[2]))
        inputs: dict[tuple[int, int], Scalar] = {}
        weights: dict[tuple[int, int], Scalar] = {}
        for t, f, v in terms:
            phase, shift = source = self._source(block.rows, t, v)
            if source not in inputs:
                offset = phase * block.columns.phases * block.plane + shift * self.step(block.pitch)
                inputs[source] = image.load(offset, self.lanes)
            if (t, f) not in weights:
                weights[t, f] = kernel.load(t * block.columns.window * self.filters + f)
            cells[f][v].set(fma(weights[t, f], inputs[source], cells[f][v].get()))

    @staticmethod
    def _source(rows: Span, tap: int, vector: int) -> tuple[int, int]:
        """The phase that one of its vectors reads for a row of the window, and the place there."""
        return tap % rows.phases, tap // rows.phases * rows.hop + vector
