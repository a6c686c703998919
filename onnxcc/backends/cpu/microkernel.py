"""The GEMM micro-kernel, which multiplies rows by a panel, and the GEMV kernel for a lone row.

A tile of accumulators stays in registers while the panel streams past. Rows are read in place
through a table of addresses, which is how one function serves matrices, views and convolutions
alike. Each accumulator takes its terms in order, so no choice of blocks changes a result.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, TypeVar

from onnxcc.backends.common.memory import CACHE_LINE
from onnxcc.backends.cpu.tiles import Accumulators, Tile
from onnxcc.dialects.builders.arithmetic import equal, fma, not_equal, select
from onnxcc.dialects.builders.kernels import Cell, Pointer, Unit, for_range, opaque, when
from onnxcc.dialects.builders.scalars import integer
from onnxcc.dialects.dims import MAX_SIZE, Dim, ceildiv, maximum, minimum
from onnxcc.dialects.dtypes import DType

ROW_PANELS = 4
LEAST_HEIGHT = 4
"""A tile of this many rows has enough accumulators to hide their latency."""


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
    """The next call's panel. It is fetched into the cache meanwhile, a little with each step."""
    next_inputs: Pointer
    next_input_bytes: Dim
    """How much of a later call's lhs is fetched likewise."""
    sums: Pointer
    sums_stride: Dim
    resumes: Dim
    """0 to start the sums from zero."""
    gap: Dim | None
    """See `Tile.load_rhs`."""
    scales: Pointer | None = None
    """If given, the taps are consecutive runs of one row. Each is summed from zero, and added to
    the sums times its own row of these."""
    padding: Pointer | None = None
    """If given, a tile skips each tap for which all its rows have this address."""


@dataclass(frozen=True)
class RowProduct:
    """The arguments: `sums[panel] = table[tap] @ panel[tap]`, for up to `ROW_PANELS` tiles."""

    table: Pointer
    table_stride: Dim
    taps: Dim
    run: Dim
    first_panel: Pointer
    panels: Dim
    sums: Pointer


Arguments = TypeVar("Arguments", PanelProduct, RowProduct)


def multiply_panel(unit: Unit, tile: Tile, product: PanelProduct) -> None:
    kind = "gemm" if product.scales is None else "scaled_gemm"
    _call(
        unit, kind if product.padding is None else f"{kind}_skipping", _build_panel, tile, product
    )


def multiply_row(unit: Unit, tile: Tile, product: RowProduct) -> None:
    _call(unit, "gemv", _build_row, tile.for_gemv(), product)


def _call(
    unit: Unit, kind: str, build: Callable[[Tile, Arguments], None], tile: Tile, product: Arguments
) -> None:
    """Call the function that `build` writes. A module has one of each kind for each tile."""
    layout = f"{tile.term}_{tile.stored.spelling}x{tile.interleave}"
    name = f"{kind}_{tile.name.replace('.', '_')}_{layout}{tile.target.suffix}"
    given = {field: value for field, value in vars(product).items() if value is not None}
    arguments = given.values()
    if name not in unit.names:
        types = [DType.ADDRESS if isinstance(a, Pointer) else DType.I64 for a in arguments]
        with unit.function(name, types) as parameters:
            fields: dict[str, Any] = {
                field: Pointer(value, a.dtype) if isinstance(a, Pointer) else value.index(MAX_SIZE)
                for (field, a), value in zip(given.items(), parameters, strict=True)
            }
            for field, value in zip(fields, parameters, strict=True):
                value.value.name_hint = field
            build(tile, replace(product, **fields))
    unit.call(name, *(a.address if isinstance(a, Pointer) else a for a in arguments))


def _build_row(tile: Tile, product: RowProduct) -> None:
    """One row is bound by memory, which is fastest with several streams and no prefetching."""
    blocks = [Accumulators(tile, 1, tile.columns) for _ in range(ROW_PANELS)]
    size = product.taps * product.run * tile.panel
    # Where there are fewer panels, the last is read again.
    starts = [minimum(i, product.panels - 1) * size for i in range(ROW_PANELS * tile.span)]
    panels = [product.first_panel + start for start in starts[:: tile.span]]
    gaps: list[Dim | None] = [None] * ROW_PANELS
    if tile.span > 1:
        gaps = [opaque(b - a) for a, b in zip(starts[::2], starts[1::2], strict=True)]
    with for_range(0, product.taps) as tap:
        source = Pointer(product.table.load(tap * product.table_stride), tile.dtype)
        with for_range(0, product.run, tile.step) as k:
            lhs = [source.load(k, tile.step)]
            for block, panel, gap in zip(blocks, panels, gaps, strict=True):
                row = panel + (tap * product.run + k) * tile.panel
                block.add_product(lhs, tile.load_rhs(row, gap))
    for number, block in enumerate(blocks):
        [results] = block.get_rows()
        tile.store_accumulators(results, product.sums + number * tile.columns)


class _Stream:
    """Memory that is prefetched in steps of `advance` bytes, as is that `gap` elements on."""

    def __init__(self, start: Pointer, advance: Dim, gap: Dim | None = None) -> None:
        self.twin = None if gap is None else gap * start.dtype.bytes
        self.place, self.advance = Cell.holding(start.address), opaque(advance)

    def fetch(self) -> None:
        line = Pointer(self.place.get(), DType.U8)
        line.prefetch()
        if self.twin is not None:
            (line + self.twin).prefetch()
        self.place.set((line + self.advance).address)


def _build_panel(tile: Tile, product: PanelProduct) -> None:
    fetched = min(tile.unroll, 2) * tile.panel * tile.stored.bytes
    # Few rows take lower tiles, since it takes this many to prefetch every line of the next panel.
    for_prefetching = minimum(fetched // CACHE_LINE, product.rows // LEAST_HEIGHT)
    # Tiles of nearly equal height: a last one of a row or two could not fill the pipeline.
    tiles = opaque(maximum((product.rows + tile.rows - 1) // tile.rows, for_prefetching))
    short, tall_tiles = opaque(product.rows // tiles), opaque(product.rows % tiles)
    steps = tiles * product.taps * (product.run // tile.unroll)
    panel = _Stream(product.next_panel, ceildiv(fetched, maximum(tiles, 1)), product.gap)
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
    corner = product.sums + first_row * product.sums_stride
    places = [corner + row * product.sums_stride for row in range(height)]

    def rows_of(tap: Dim, start: Dim) -> list[Pointer]:
        addresses = product.table + (tap * product.table_stride + first_row)
        return [Pointer(addresses.load(r), tile.dtype) + start for r in range(height)]

    def add_run(block: Accumulators, inputs: Sequence[Pointer], tap: Dim) -> None:
        panel = product.panel + tap * product.run * tile.panel

        def multiply(start: Dim, end: Dim, words: int, streams: Sequence[_Stream]) -> None:
            with for_range(start, end, words) as k:
                steps = tile.load_lhs([source + k for source in inputs], words)
                for offset, lhs in zip(range(0, words, tile.step), steps, strict=True):
                    for stream in streams[offset : offset + tile.step]:
                        stream.fetch()
                    row = panel + (k + offset) * tile.panel
                    block.add_product(lhs, tile.load_rhs(row, product.gap))

        if product.scales is not None:  # the run is whole turns, and the panel is in the cache
            multiply(0, product.run, tile.unroll, ())
            return
        unrolled = opaque(product.run // tile.unroll * tile.unroll)
        multiply(0, unrolled, tile.unroll, fetches)
        if tile.unroll > tile.step:
            multiply(unrolled, product.run, tile.step, ())

    if product.scales is not None:
        inputs = rows_of(0, product.start)
        with for_range(0, product.taps) as tap:
            block = Accumulators(tile, height, tile.columns)
            add_run(block, [source + tap * product.run for source in inputs], tap)
            scales = tile.load_accumulators(product.scales + tap * tile.columns)
            for results, place in zip(block.get_rows(), places, strict=True):
                terms = zip(results, scales, tile.load_accumulators(place), strict=True)
                tile.store_accumulators([fma(*each) for each in terms], place)
        return

    block = Accumulators(tile, height, tile.columns)
    with when(not_equal(integer(product.resumes), 0)):
        block.set_rows(map(tile.load_accumulators, places))
    with for_range(0, product.taps) as tap:
        inputs = rows_of(tap, product.start)
        with _unless_padding(product, inputs):
            add_run(block, inputs, tap)
    for results, place in zip(block.get_rows(), places, strict=True):
        tile.store_accumulators(results, place)


def _unless_padding(
    product: PanelProduct, inputs: Sequence[Pointer]
) -> AbstractContextManager[None]:
    if product.padding is None:
        return nullcontext()
    zeros = (product.padding + product.start).address
    return when(reduce(operator.or_, (not_equal(source.address, zeros) for source in inputs)))
