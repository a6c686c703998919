"""Attention's two products, for the 16 rows of one warp: on the tensor cores, or with FMAs.

Both leave a `Fragment`, and the second takes its lhs from one, so scores stay in registers.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace

from onnxcc.backends.cuda.attention.tiles import Tile
from onnxcc.backends.cuda.fragments import (
    COLUMNS,
    QUAD,
    ROWS,
    Fragment,
    FragmentCell,
    column_of,
    row_of,
)
from onnxcc.backends.targets.processors import Target
from onnxcc.dialects.builders import grids, kernels
from onnxcc.dialects.builders.arithmetic import fma
from onnxcc.dialects.builders.kernels import for_range
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.grid import WARP

HALF_K = 16
"""The k of every instruction that multiplies 16-bit floats."""


class Products(ABC):
    def __init__(self, threads: int, target: Target) -> None:
        self.target, self.lane = target, grids.thread_id(threads) % WARP
        self.top = grids.thread_id(threads) // WARP * ROWS
        """The warp's first row among the block's."""

    @abstractmethod
    def dots(self, queries: Tile, keys: Tile) -> Fragment:
        """queries @ transpose(keys)"""

    @abstractmethod
    def accumulate(self, sums: Fragment, weights: Fragment, values: Tile) -> Fragment:
        """sums + weights @ values"""


def as_halves(weights: Fragment, dtype: DType) -> list[Scalar]:
    """For each 16 columns, the lhs of an instruction. Its layout is that of two accumulators."""
    words = [
        grids.pack_halves(pair, dtype) for both in zip(*weights.pairs, strict=True) for pair in both
    ]
    return [kernels.shuffle(words[i : i + 4], range(4)) for i in range(0, len(words), 4)]


class HalfProducts(Products):
    """`mma.sync` on float16 or bfloat16. Each `ldmatrix` gives the rhs of two instructions."""

    def dots(self, queries: Tile, keys: Tile) -> Fragment:
        lane, tiles = self.lane, Fragment.zeros(ROWS, keys.layout.rows).tiles()
        for k in range(0, keys.layout.columns, HALF_K):
            row = queries.at(self.top + lane % 16, k + lane // 16 * 8)
            lhs = grids.load_matrices(row, transposed=False)
            for j in range(0, len(tiles), 2):
                row = keys.at(j * COLUMNS + lane // 16 * 8 + lane % 8, k + lane // 8 % 2 * 8)
                rhs = grids.load_matrices(row, transposed=False)
                tiles[j : j + 2] = _multiply_two(keys.layout.dtype, lhs, rhs, tiles[j : j + 2])
        return Fragment.of_tiles([tiles])

    def accumulate(self, sums: Fragment, weights: Fragment, values: Tile) -> Fragment:
        lane, tiles, dtype = self.lane, sums.tiles(), values.layout.dtype
        for step, lhs in enumerate(as_halves(weights, dtype)):
            for j in range(0, len(tiles), 2):
                row = values.at(step * HALF_K + lane % 16, j * COLUMNS + lane // 16 * 8)
                rhs = grids.load_matrices(row, transposed=True)
                tiles[j : j + 2] = _multiply_two(dtype, lhs, rhs, tiles[j : j + 2])
        return Fragment.of_tiles([tiles])


def _multiply_two(dtype: DType, lhs: Scalar, rhs: Scalar, tiles: list[Scalar]) -> list[Scalar]:
    halves = (kernels.shuffle([rhs], lanes) for lanes in ((0, 1), (2, 3)))
    return [grids.mma(dtype.spelling, lhs, *both) for both in zip(halves, tiles, strict=True)]


class Tf32Products(Products):
    """`mma.sync` on TF32, whose thread 4g + t gives the terms t and t + 4 of each 8."""

    def dots(self, queries: Tile, keys: Tile) -> Fragment:
        group, term = self.lane // QUAD, self.lane % QUAD
        sums = FragmentCell(Fragment.zeros(ROWS, keys.layout.rows))
        with for_range(0, keys.layout.columns // 8) as step:
            terms = [step * 8 + term + i for i in (0, 4)]
            rows = [self.top + row_of(self.lane, i) for i in (0, 1)]
            lhs = self._words(queries, [(row, k) for k in terms for row in rows])
            tiles = [
                grids.mma("tf32", lhs, self._words(keys, [(j * 8 + group, k) for k in terms]), tile)
                for j, tile in enumerate(sums.get().tiles())
            ]
            sums.set(Fragment.of_tiles([tiles]))
        return sums.get()

    def accumulate(self, sums: Fragment, weights: Fragment, values: Tile) -> Fragment:
        """The order of the terms is free, so a thread gives the pair of keys that it holds."""
        tiles = sums.tiles()
        for step, own in enumerate(weights.tiles()):
            lhs = kernels.shuffle([own], [0, 2, 1, 3]).bitcast(DType.I32)
            keys = [column_of(self.lane, step) + i for i in (0, 1)]
            for j, tile in enumerate(tiles):
                rhs = self._words(values, [(key, j * COLUMNS + self.lane // QUAD) for key in keys])
                tiles[j] = grids.mma("tf32", lhs, rhs, tile)
        return Fragment.of_tiles([tiles])

    def _words(self, tile: Tile, places: list[tuple[Dim, Dim]]) -> Scalar:
        elements = [tile.read(row, column, 1, self.target) for row, column in places]
        return kernels.shuffle(elements, range(len(elements))).bitcast(DType.I32)


class FmaProducts(Products):
    STEP = 4

    def dots(self, queries: Tile, keys: Tile) -> Fragment:
        sums = FragmentCell(Fragment.zeros(ROWS, keys.layout.rows))
        with for_range(0, keys.layout.columns // self.STEP) as step:

            def read(tile: Tile, row: Dim) -> Scalar:
                return tile.read(row, step * self.STEP, self.STEP, self.target)

            lhs = [read(queries, self.top + row_of(self.lane, i)) for i in (0, 1)]
            starts = (column_of(self.lane, j) for j in range(keys.layout.rows // COLUMNS))
            rhs = [(read(keys, start), read(keys, start + 1)) for start in starts]

            def add(i: int, j: int, pair: Scalar) -> Scalar:
                for k in range(self.STEP):
                    both = kernels.shuffle(rhs[j], [k, self.STEP + k])
                    pair = fma(kernels.lane(lhs[i], k), both, pair)
                return pair

            sums.set(sums.get().map(add))
        return sums.get()

    def accumulate(self, sums: Fragment, weights: Fragment, values: Tile) -> Fragment:
        """Wide heads take several passes, so that a row of the values fits beside the sums."""
        done, rest = sums.split(0)
        while rest.columns:
            part, rest = rest.split(128 if sums.columns <= 128 else 64)
            columns = replace(values, start=values.at(0, done.columns))
            done = done.joined(self._add_keys(part, weights, columns))
        return done

    def _add_keys(self, sums: Fragment, weights: Fragment, values: Tile) -> Fragment:
        """The threads that share a row take turns to hand out their weights.

        Unrolled, this would spill. Registers have no run-time index, so the weights rotate instead.
        """
        totals, queue = FragmentCell(sums), FragmentCell(weights)
        with for_range(0, weights.columns // COLUMNS) as step:
            head, rest = queue.get().split(COLUMNS)
            queue.set(rest.joined(head))
            with for_range(0, QUAD) as turn:
                sums, source = totals.get(), self.lane // QUAD * QUAD + turn
                for member in (0, 1):
                    own = (kernels.lane(pair, member) for [pair] in head.pairs)
                    lhs = [grids.warp_shuffle("index", weight, source) for weight in own]
                    sums = self._add_key(sums, lhs, values, step * COLUMNS + 2 * turn + member)
                totals.set(sums)
        return totals.get()

    def _add_key(self, sums: Fragment, weights: list[Scalar], values: Tile, key: Dim) -> Fragment:
        starts = (column_of(self.lane, j) for j in range(sums.columns // COLUMNS))
        rhs = [values.read(key, start, 2, self.target) for start in starts]
        return sums.map(lambda i, j, pair: fma(weights[i], rhs[j], pair))
