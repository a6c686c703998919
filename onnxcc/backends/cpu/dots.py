"""The GEMM schedule whose vectors run along K, so that each result is a dot product.

It suits a few rows times a transposed matrix, which would take longer to pack than to multiply,
and a matrix times a few columns, which would leave most lanes of a panel empty. Each result sums
one vector in order and then its lanes as a tree, so no choice of blocks changes a bit.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Self

from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.backends.common.schedules import Schedule, Subject
from onnxcc.backends.cpu.gemm import MC_RANGE, PANELS, Blocking, Item, check_nc
from onnxcc.backends.cpu.operands import GemmOperands
from onnxcc.backends.cpu.tiles import Tile
from onnxcc.backends.cpu.unpacked import UnpackedBuilder, find_matmul, is_in_panels, runs_along
from onnxcc.dialects import dims
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.arithmetic import equal, fma, not_equal, select
from onnxcc.dialects.builders.kernels import Cell, Pointer, for_range, opaque, otherwise, when
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import Dim, ceildiv, le, maximum, minimum
from onnxcc.lowering.provider import Frame, Work

BLOCK_ROWS = 128
FEW_ROWS = 12
"""With more, transposing the rhs into panels pays."""
STEPS_PER_RESULT = 8
"""Adding up the lanes of each result pays if K is this many times the shorter of M and N."""
ROWS_PER_COPY = 4
LONGEST_COPY = 1 << 16
"""Columns are copied to lie along K only if this many rows read each, and up to this K."""
STREAMS = 4
"""The side of a tile: enough accumulators to hide the latency of adding."""


def is_thin(columns: Dim, k: Dim, tile: Tile) -> Dim:
    """Whether dot products beat a panel that is half padding or more."""
    return le(columns, tile.lanes) * le(STEPS_PER_RESULT * columns, k)


@dataclass(frozen=True)
class DotGemm(Schedule):
    name = "cpu.dot_gemm"

    mc: int
    nc: int

    @classmethod
    def default(cls, subject: Subject) -> Self:
        return cls(BLOCK_ROWS, 2 * PANELS * find_matmul(subject)[1].columns)

    @classmethod
    def proposals(cls, subject: Subject) -> Iterator[tuple[Dim, Self]]:
        operands, tile = find_matmul(subject)
        if is_in_panels(subject):
            return
        rows, (columns, k) = operands.rows, operands.op.sizes("n", "k")
        condition = is_thin(columns, k, tile)
        if runs_along("k", operands, subject):
            condition = maximum(condition, le(rows, FEW_ROWS) * le(STEPS_PER_RESULT * rows, k))
        else:
            condition *= le(ROWS_PER_COPY * columns, rows) * le(k, LONGEST_COPY)
        yield condition, cls.default(subject)

    def check(self, subject: Subject) -> None:
        self.require("mc", MC_RANGE)
        check_nc(self, find_matmul(subject)[1])

    def build(self, subject: Subject, frame: Frame) -> Work:
        operands, tile = find_matmul(subject)
        blocking, copies = Blocking(self.mc, self.nc, 1), not runs_along("k", operands, subject)
        return _DotBuilder(operands, subject.builder(frame), tile, blocking, copies).share()


class _DotBuilder(UnpackedBuilder):
    def __init__(
        self,
        operands: GemmOperands,
        body: BodyBuilder,
        tile: Tile,
        blocking: Blocking,
        copies: bool,
    ) -> None:
        super().__init__(operands, body, tile, blocking)
        self.copies, self.pitch = copies, ceildiv(self.run, tile.lanes) * tile.lanes
        size = minimum(self.extents[-1], blocking.nc) * self.pitch
        self.copy = body.scratch.take(tile.dtype, size if copies else 0)
        self.copied = Cell.holding(integer(-1))
        """Which columns of which matrix the copy holds. Items that follow often share them."""

    def copy_columns(self, item: Item) -> None:
        place = [*item.batch, item.panels.start], [*self.op.sizes("batch"), self.panels]
        wanted = integer(dims.linearize(*place))
        with when(not_equal(self.copied.get(), wanted)), for_range(0, self.columns(item)) as column:

            def copy(k: Dim, first: Dim) -> None:
                self.copy.store(self.rhs(item, column, k), column * self.pitch + first)

            self.along(self.run, copy)
        self.copied.set(wanted)

    def multiply(self, item: Item) -> None:
        if self.copies:
            self.copy_columns(item)
        most_columns = STREAMS if self.tile.target.vector_registers > 16 else STREAMS - 1
        height, width = _side(self.rows, STREAMS), _side(self.extents[-1], most_columns)
        # A lone row or column is bound by memory, and gets a tile of its own.
        lone_row = equal(integer(item.rows.count), 1), 1, _side(self.extents[-1], STREAMS)
        lone_column = equal(integer(self.columns(item)), 1), height, 1
        tiles = [] if isinstance(self.rows, int) or self.copies else [lone_row]
        tiles += [] if isinstance(self.extents[-1], int) else [lone_column]
        self.first_that_fits(item, tiles, height, width)

    def first_that_fits(
        self, item: Item, tiles: Sequence[tuple[Scalar, int, int]], height: int, width: int
    ) -> None:
        if not tiles:
            self.sum_tiles(item, height, width)
            return
        (fits, *shape), *others = tiles
        with when(fits):
            self.sum_tiles(item, *shape)
        with otherwise():
            self.first_that_fits(item, others, height, width)

    def sum_tiles(self, item: Item, height: int, width: int) -> None:
        """The longer operand is read once, in the outer loop.

        A tile's rows lie far apart, so that each goes on where it ended, as one long stream.
        """
        rows, columns = item.rows.count, self.columns(item)
        down, across = opaque(ceildiv(rows, height)), opaque(ceildiv(columns, width))
        is_tall = integer(across) < down
        with for_range(0, maximum(down, across)) as i, for_range(0, minimum(down, across)) as j:
            row, column = (
                select(is_tall, integer(a), integer(b)).index(dims.MAX_SIZE)
                for a, b in ((i, j), (j, i))
            )
            self.sum_tile(
                item,
                [opaque(minimum(row + n * down, rows - 1)) for n in range(height)],
                [opaque(minimum(column + n * across, columns - 1)) for n in range(width)],
            )

    def sum_tile(self, item: Item, rows: Sequence[Dim], columns: Sequence[Dim]) -> None:
        lanes = self.tile.lanes
        sources = [Pointer(self.table.load(row), self.tile.dtype) for row in rows]
        cells = [[Cell.holding(self.zero) for _ in columns] for _ in rows]

        def step(k: Dim, first: Dim) -> None:
            assert self.body.lanes is not None
            if self.copies:
                rhs = [self.copy.load(column * self.pitch + first, lanes) for column in columns]
            else:
                rhs = [self.rhs(item, column, k) for column in columns]
            for source, line in zip(sources, cells, strict=True):
                lhs = self.active(source.load(first, lanes, self.body.lanes.mask))
                for vector, cell in zip(rhs, line, strict=True):
                    cell.set(fma(lhs, vector, cell.get()))

        self.along(self.run, step)
        totals = _lane_sums([cell.get() for line in cells for cell in line])
        for (row, column), total in zip(product(rows, columns), totals, strict=False):
            self.sums.store(total, row * self.stride + column)


def _lane_sums(vectors: Sequence[Scalar]) -> list[Scalar]:
    """Each vector's sum, and then some spare values. Their trees of halves share instructions."""
    run = vectors[0].lanes
    while run := run // 2:
        pairs = [vectors[i : i + 2] for i in range(0, len(vectors), 2)]
        lower = [i for i in range(len(pairs[0]) * vectors[0].lanes) if not i & run]
        halves = lower, [i + run for i in lower]
        vectors = [
            operator.add(*(kernels.shuffle([pair[0], pair[-1]], half) for half in halves))
            for pair in pairs
        ]
    return [kernels.lane(vector, i) for vector in vectors for i in range(vector.lanes)]


def _side(count: Dim, most: int) -> int:
    """The side of the fewest equal tiles that cover `count`."""
    return -(-count // -(-count // most)) if isinstance(count, int) and count else most
