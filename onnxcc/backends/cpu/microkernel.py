"""The function behind every matrix product: a block of rows times one panel of weights.

A tile of sums stays in registers while the panel streams past. Rows are read in place through a
table of addresses, which is how one function serves matrices, views and convolutions alike. Each
sum takes its terms in order, so no choice of blocks changes a result.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from onnxcc.backends.memory import CACHE_LINE
from onnxcc.backends.targets import Target
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.arithmetic import equal, fma, not_equal, select
from onnxcc.dialects.builders.kernels import Cell, Pointer, Unit, for_range, opaque, when
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import MAX_SIZE, Dim, ceildiv, maximum, minimum
from onnxcc.dialects.dtypes import DType

UNROLL = 4


@dataclass(frozen=True)
class Tile:
    dtype: DType
    rows: int
    vectors: int
    lanes: int

    @staticmethod
    def of(target: Target, dtype: DType) -> Tile:
        """As many sums as leave registers for a row of the panel and one input, or its product."""
        vectors = 2
        rows = min((target.vector_registers - vectors - 2) // vectors, 8)
        return Tile(dtype, rows, vectors, target.lanes(dtype))

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


@dataclass(frozen=True)
class PanelProduct:
    """The arguments: `sums[row] += table[tap, row][start : start + run] @ panel[tap]`."""

    table: Pointer
    table_stride: Dim
    rows: Dim
    taps: Dim
    start: Dim
    run: Dim
    panel: Pointer
    next_panel: Pointer
    """That of the next call. It is fetched into the cache meanwhile, a little with each step."""
    next_inputs: Pointer
    next_input_bytes: Dim
    """So is this much of the inputs of a later call."""
    sums: Pointer
    sums_stride: Dim
    resumes: Dim
    """0 to start the sums from zero."""


def multiply_panel(unit: Unit, tile: Tile, product: PanelProduct) -> None:
    name, arguments = f"multiply_panel_{tile.dtype.spelling}", list(vars(product).values())
    if name not in unit.names:
        types = [DType.ADDRESS if isinstance(a, Pointer) else DType.I64 for a in arguments]
        with unit.function(name, types) as parameters:
            fields: dict[str, Any] = {
                field: Pointer(value, a.dtype) if isinstance(a, Pointer) else value.index(MAX_SIZE)
                for (field, a), value in zip(vars(product).items(), parameters, strict=True)
            }
            for field, value in zip(fields, parameters, strict=True):
                value.value.name_hint = field
            _build(tile, replace(product, **fields))
    unit.call(name, *(a.address if isinstance(a, Pointer) else a for a in arguments))


class _Stream:
    """Memory that is prefetched in steps of `advance` bytes."""

    def __init__(self, start: Pointer, advance: Dim) -> None:
        self.place, self.advance = Cell.holding(start.address), opaque(advance)

    def fetch(self) -> None:
        line = Pointer(self.place.get(), DType.U8)
        line.prefetch()
        self.place.set((line + self.advance).address)


def _build(tile: Tile, product: PanelProduct) -> None:
    # Tiles of nearly equal height: a last one of a row or two could not fill the pipeline.
    tiles = opaque((product.rows + tile.rows - 1) // tile.rows)
    short, tall_tiles = opaque(product.rows // tiles), opaque(product.rows % tiles)
    steps = tiles * product.taps * (product.run // UNROLL)
    half_step = UNROLL * tile.columns * tile.dtype.bytes // 2
    panel = _Stream(product.next_panel, ceildiv(half_step, maximum(tiles, 1)))
    inputs = _Stream(
        product.next_inputs, minimum(ceildiv(product.next_input_bytes, steps), CACHE_LINE)
    )
    first_row = Cell.holding(integer(0))
    for height in range(tile.rows, 0, -1):
        count = select(equal(integer(short), height), integer(tiles - tall_tiles), 0)
        count = select(equal(integer(short), height - 1), integer(tall_tiles), count)
        with for_range(0, count.index()):
            row = first_row.get()
            _build_tile(tile, product, row.index(MAX_SIZE), height, (panel, inputs, panel))
            first_row.set(row + height)


def _build_tile(
    tile: Tile, product: PanelProduct, first_row: Dim, height: int, fetches: Sequence[_Stream]
) -> None:
    zero = Scalar.literal(0, tile.dtype)
    sums = [[Cell.holding(zero, tile.lanes) for _ in range(tile.vectors)] for _ in range(height)]
    corner = product.sums + first_row * product.sums_stride
    places = [
        (cell, row * product.sums_stride + vector * tile.lanes)
        for row, cells in enumerate(sums)
        for vector, cell in enumerate(cells)
    ]
    with when(not_equal(integer(product.resumes), 0)):
        for cell, place in places:
            cell.set(corner.load(place, tile.lanes))

    def step(inputs: Sequence[Pointer], weights: Pointer, k: int) -> None:
        row = [
            weights.load(k * tile.columns + v * tile.lanes, tile.lanes) for v in range(tile.vectors)
        ]
        for source, cells in zip(inputs, sums, strict=True):
            value = kernels.splat(source.load(k), tile.lanes)
            for cell, weight in zip(cells, row, strict=True):
                cell.set(fma(value, weight, cell.get()))

    with for_range(0, product.taps) as tap:
        addresses = product.table + (tap * product.table_stride + first_row)
        inputs = [Pointer(addresses.load(r), tile.dtype) + product.start for r in range(height)]
        panel = product.panel + tap * product.run * tile.columns
        unrolled = opaque(product.run // UNROLL * UNROLL)
        with for_range(0, unrolled, UNROLL) as k:
            for offset in range(UNROLL):
                if offset < len(fetches):
                    fetches[offset].fetch()
                step([source + k for source in inputs], panel + k * tile.columns, offset)
        with for_range(unrolled, product.run) as k:
            step([source + k for source in inputs], panel + k * tile.columns, 0)
    for cell, place in places:
        corner.store(cell.get(), place)
