"""Multiplies two tiles in shared memory: with FMAs, or on the tensor cores with `mma.sync`."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from onnxcc.backends.common import storage
from onnxcc.backends.cuda.epilogues import Accumulators
from onnxcc.backends.cuda.fragments import Fragment
from onnxcc.backends.cuda.layouts import ldmatrix_position, lhs_position
from onnxcc.backends.targets.matrix_instructions import GPU_INSTRUCTIONS
from onnxcc.backends.targets.processors import Target
from onnxcc.dialects.builders import grids, kernels
from onnxcc.dialects.builders.arithmetic import fma
from onnxcc.dialects.builders.kernels import Cell, Pointer, for_range
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.grid import ALIGNMENT, WARP


@dataclass(frozen=True)
class Tiling:
    """A block's tile. With split-K, each of `split_k` groups of threads takes a part of `kc`."""

    mc: int
    nc: int
    kc: int
    split_k: int
    threads: int


@dataclass(frozen=True)
class Layout:
    """An operand's tile in shared memory. A line holds the vectors that threads bring in."""

    dtype: DType
    extent: int
    kc: int
    runs_along_k: bool

    @property
    def lines(self) -> tuple[int, int]:
        """How many lines the tile has, and their length."""
        return (self.extent, self.kc) if self.runs_along_k else (self.kc, self.extent)

    @property
    def stride(self) -> int:
        """The padding puts what a warp reads at once into different banks."""
        return self.lines[1] + (ALIGNMENT // self.dtype.bytes if self.runs_along_k else 8)

    @property
    def bytes(self) -> int:
        return self.lines[0] * self.stride * self.dtype.bytes

    def position(self, own: Dim, k: Dim) -> Dim:
        return own * self.stride + k if self.runs_along_k else k * self.stride + own


@dataclass(frozen=True)
class Tile:
    layout: Layout
    start: Pointer

    def read(self, own: Dim, k: Dim, lanes: int, target: Target) -> Scalar:
        bits = self.start.load(self.layout.position(own, k), lanes)
        return storage.decode(bits, self.layout.dtype, target)


class RegisterTile(ABC):
    """Keeps a thread's share of the accumulators in registers."""

    def __init__(self, tiling: Tiling, target: Target) -> None:
        self.tiling, self.target, self.threads = tiling, target, tiling.threads // tiling.split_k
        thread = grids.thread_id(tiling.threads)
        self.split, self.rank = thread // self.threads, thread % self.threads
        self.kc = tiling.kc // tiling.split_k

    @abstractmethod
    def multiply(self, left: Tile, right: Tile) -> None:
        """Add the product over this thread's part of the slice of k."""

    @abstractmethod
    def accumulators(self, left: Layout, right: Layout) -> Accumulators:
        """The sums over this thread's parts of k."""


class FmaTile(RegisterTile):
    """The threads form a square, and each has a few rows and columns of the tile."""

    STEP = 4

    def __init__(self, tiling: Tiling, target: Target, dtype: DType) -> None:
        super().__init__(tiling, target)
        self.side = math.isqrt(self.threads)
        self.down, self.across = self.rank // self.side, self.rank % self.side
        zero, columns = Scalar.literal(0, dtype), tiling.nc // self.side
        self.cells = [Cell.holding(zero, columns) for _ in range(tiling.mc // self.side)]

    def _runs(self, layout: Layout, place: Dim) -> tuple[list[Dim], int]:
        """Where a thread's runs of rows or of columns start, and their length."""
        count = layout.extent // self.side
        run = 1 if layout.runs_along_k else min(count, self.STEP)
        return [(i * self.side + place) * run for i in range(count // run)], run

    def _values(self, tile: Tile, place: Dim, k: Dim) -> list[list[Scalar]]:
        """For each of the next steps of k, the elements of a thread's rows or columns."""
        (starts, run), steps = self._runs(tile.layout, place), range(self.STEP)
        if tile.layout.runs_along_k:
            vectors = [tile.read(start, k, self.STEP, self.target) for start in starts]
            return [[kernels.lane(vector, step) for vector in vectors] for step in steps]
        lines = (
            [tile.read(start, k + step, run, self.target) for start in starts] for step in steps
        )
        return [[kernels.lane(vector, i) for vector in line for i in range(run)] for line in lines]

    def multiply(self, left: Tile, right: Tile) -> None:
        with for_range(0, self.kc // self.STEP) as step:
            k, totals = self.split * self.kc + step * self.STEP, [x.get() for x in self.cells]
            pairs = self._values(left, self.down, k), self._values(right, self.across, k)
            for rows, columns in zip(*pairs, strict=True):
                vector = kernels.shuffle(columns, range(len(columns)))
                totals = [fma(x, vector, total) for x, total in zip(rows, totals, strict=True)]
            for cell, total in zip(self.cells, totals, strict=True):
                cell.set(total)

    def accumulators(self, left: Layout, right: Layout) -> Accumulators:
        (_, height), (starts, run) = self._runs(left, self.down), self._runs(right, self.across)

        def place(number: Dim) -> tuple[Dim, Dim]:
            i, j = number // len(starts), number % len(starts)
            row = (i // height * self.side + self.down) * height + i % height
            return row, (j * self.side + self.across) * run

        runs = [range(i * run, (i + 1) * run) for i in range(len(starts))]
        totals = [cell.get() for cell in self.cells]
        return Accumulators([kernels.shuffle([x], lanes) for x in totals for lanes in runs], place)


class MmaTile(RegisterTile):
    """Each warp has a rectangle of the tile, in pieces of 16 by 8."""

    SIDE = 16
    """What `ldmatrix` loads at once, and so the least height and width of a rectangle."""

    def __init__(self, tiling: Tiling, target: Target, instruction: str) -> None:
        super().__init__(tiling, target)
        row, self.kind = GPU_INSTRUCTIONS[instruction], instruction.removeprefix("mma.")
        self.step, self.height, self.width = self.step_of(instruction), tiling.mc, tiling.nc
        self.takes_words = row.types[0].bytes != 2
        # The squarest rectangle loads the fewest fragments.
        while self.height * self.width * (self.threads // WARP) > tiling.mc * tiling.nc:
            if self.width >= self.height:
                self.width //= 2
            else:
                self.height //= 2
        warp, self.lane, across = self.rank // WARP, self.rank % WARP, tiling.nc // self.width
        self.top, self.start = warp // across * self.height, warp % across * self.width
        self.cells = {
            (top, start): Cell.holding(Scalar.literal(0, row.accumulator), 4)
            for top in range(0, self.height, 16)
            for start in range(0, self.width, 8)
        }

    @staticmethod
    def step_of(instruction: str) -> int:
        """The instruction's k, in the elements of a contraction: for integers, those are words."""
        row = GPU_INSTRUCTIONS[instruction]
        return row.k if row.accumulator.is_float else row.k_words

    def _fragment(self, tile: Tile, own: Dim, k: Dim) -> Scalar:
        """Load 16 rows or columns. The words hold the upper and lower 8, for each half of k."""
        lane, layout = self.lane, tile.layout
        # `ldmatrix` cannot transpose words, nor widen the halves that tf32 may be stored as.
        if self.takes_words and not (layout.runs_along_k and layout.dtype.bytes == 4):
            places = (lhs_position(DType.I32, lane, word) for word in range(4))
            words = [tile.read(own + i, k + j, 1, self.target) for i, j in places]
            return kernels.shuffle(words, range(4)).bitcast(DType.I32)
        i, j = ldmatrix_position(layout.dtype, lane, layout.runs_along_k)
        line = tile.start + layout.position(own + i, k + j)
        return grids.load_matrices(line, transposed=not layout.runs_along_k)

    def multiply(self, left: Tile, right: Tile) -> None:
        for step in range(0, self.kc, self.step):
            k = self.split * self.kc + step
            rows = [self._fragment(left, self.top + i, k) for i in range(0, self.height, 16)]
            pairs = [self._fragment(right, self.start + i, k) for i in range(0, self.width, 16)]
            columns = [kernels.shuffle([pair], [i, i + 2]) for pair in pairs for i in (0, 1)]
            for (row, column), cell in self.cells.items():
                cell.set(grids.mma(self.kind, rows[row // 16], columns[column // 8], cell.get()))

    def accumulators(self, left: Layout, right: Layout) -> Accumulators:
        totals, across = [cell.get() for cell in self.cells.values()], self.width // 8
        bands = [totals[i : i + across] for i in range(0, len(totals), across)]
        return Accumulators.of(Fragment.of_tiles(bands), self.top, self.start, self.lane)
