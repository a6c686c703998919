"""The functions behind every matrix product: rows times a panel, and one row times several.

A tile of sums stays in registers while the panel streams past. Rows are read in place through a
table of addresses, which is how one function serves matrices, views and convolutions alike. Each
sum takes its terms in order, so no choice of blocks changes a result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from onnxcc.backends.common import storage
from onnxcc.backends.common.memory import CACHE_LINE
from onnxcc.backends.targets.processors import Target
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.arithmetic import apply, equal, fma, not_equal, select
from onnxcc.dialects.builders.kernels import Cell, Pointer, Unit, for_range, opaque, when
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import MAX_SIZE, Dim, ceildiv, maximum, minimum
from onnxcc.dialects.dtypes import DType

ROW_PANELS = 4


@dataclass(frozen=True)
class Tile:
    """Rows of two vectors of sums, for one kind of product."""

    target: Target
    dtype: DType
    stored: DType
    """The type of the weights."""
    term: str = "mul"

    @property
    def rows(self) -> int:
        """`udot4` needs a register more, for the ones that it widens by."""
        return self.target.tile_rows - (self.term == "udot4")

    @property
    def lanes(self) -> int:
        return max(self.target.lanes(self.dtype), self.panel // 2)

    @property
    def panel(self) -> int:
        """How many columns the weights are packed by."""
        return (self.target.panel_bytes or 2 * self.target.vector_bytes) // self.dtype.bytes

    @property
    def span(self) -> int:
        """How many panels it takes at once: two if each is only a vector wide."""
        return self.columns // self.panel

    @property
    def columns(self) -> int:
        return 2 * self.lanes

    @property
    def unroll(self) -> int:
        """Registers run out where several steps are regrouped: LLVM does that to integer sums,
        and V8 moves every load ahead of all arithmetic."""
        stays_in_order = self.dtype.is_float or self.term == "dot4"
        return 4 if stays_in_order and not self.target.architecture.is_virtual else 1

    @property
    def is_dealt(self) -> bool:
        """Whether one vector has the even columns and one the odd: so bfloat16 widens fastest."""
        return self.stored is DType.BF16 and self.span == 1

    def load_inputs(self, rows: Sequence[Pointer]) -> Iterator[Iterator[Scalar]]:
        """For each of `unroll` steps, an element of each row. Each is loaded when it is needed."""
        count = min(self.lanes, self.unroll) if self.target.multiplies_by_lane else 1
        for start in range(0, self.unroll, count):
            if count == 1:
                yield (row.load(start) for row in rows)
                continue
            vectors = [row.load(start, count) for row in rows]
            for lane in range(count):
                yield (kernels.lane(vector, lane) for vector in vectors)

    def load_weights(self, row: Pointer, gap: Dim | None) -> list[Scalar]:
        """`gap` is how far on the second panel lies, if the tile spans two."""
        if self.is_dealt:
            pairs = Pointer(row.address, DType.U32).load(0, self.lanes)
            return [half.bitcast(self.dtype) for half in (pairs << 16, pairs & 0xFFFF0000)]
        starts = 0, self.lanes if gap is None else gap
        vectors = (row.load(start, self.lanes) for start in starts)
        return [storage.decode(vector, self.stored, self.target) for vector in vectors]

    def load_sums(self, row: Pointer) -> list[Scalar]:
        pair = [row.load(start, self.lanes) for start in (0, self.lanes)]
        if not self.is_dealt:
            return pair
        return [kernels.shuffle(pair, range(parity, self.columns, 2)) for parity in (0, 1)]

    def store_sums(self, pair: Sequence[Scalar], row: Pointer) -> None:
        order = [i % 2 * self.lanes + i // 2 for i in range(self.columns)]
        for start, vector in zip((0, self.lanes), pair, strict=True):
            lanes = order[start : start + self.lanes]
            row.store(kernels.shuffle(pair, lanes) if self.is_dealt else vector, start)

    def accumulate(self, total: Scalar, value: Scalar, weight: Scalar) -> Scalar:
        return (
            fma(value, weight, total)
            if self.term == "mul"
            else total + apply(self.term, value, weight)
        )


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
    gap: Dim | None
    """See `Tile.load_weights`."""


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
    _call(unit, "panel", _build_panel, tile, product)


def multiply_row(unit: Unit, tile: Tile, product: RowProduct) -> None:
    _call(unit, "row", _build_row, tile, product)


def _call(
    unit: Unit, kind: str, build: Callable[[Tile, Arguments], None], tile: Tile, product: Arguments
) -> None:
    """Call the function that `build` writes. A module has one of each kind for each tile."""
    name = f"{tile.term}_{kind}_{tile.stored.spelling}{tile.target.suffix}"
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
    zero = Scalar.literal(0, tile.dtype)
    sums = [[Cell.holding(zero, tile.lanes) for _ in range(2)] for _ in range(ROW_PANELS)]
    size = product.taps * product.run * tile.panel
    # Where there are fewer panels, the last is read again.
    starts = [minimum(i, product.panels - 1) * size for i in range(ROW_PANELS * tile.span)]
    panels = [product.first_panel + start for start in starts[:: tile.span]]
    gaps: list[Dim | None] = [None] * ROW_PANELS
    if tile.span > 1:
        gaps = [opaque(b - a) for a, b in zip(starts[::2], starts[1::2], strict=True)]
    with for_range(0, product.taps) as tap:
        source = Pointer(product.table.load(tap * product.table_stride), tile.dtype)
        with for_range(0, product.run) as k:
            value = kernels.splat(source.load(k), tile.lanes)
            for cells, panel, gap in zip(sums, panels, gaps, strict=True):
                row = tile.load_weights(panel + (tap * product.run + k) * tile.panel, gap)
                for cell, weight in zip(cells, row, strict=True):
                    cell.set(tile.accumulate(cell.get(), value, weight))
    for number, cells in enumerate(sums):
        tile.store_sums([cell.get() for cell in cells], product.sums + number * tile.columns)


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
    # Tiles of nearly equal height: a last one of a row or two could not fill the pipeline.
    tiles = opaque((product.rows + tile.rows - 1) // tile.rows)
    short, tall_tiles = opaque(product.rows // tiles), opaque(product.rows % tiles)
    steps = tiles * product.taps * (product.run // tile.unroll)
    fetched = min(tile.unroll, 2) * tile.panel * tile.stored.bytes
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
    zero = Scalar.literal(0, tile.dtype)
    sums = [[Cell.holding(zero, tile.lanes) for _ in range(2)] for _ in range(height)]
    corner = product.sums + first_row * product.sums_stride
    places = [(cells, corner + row * product.sums_stride) for row, cells in enumerate(sums)]
    with when(not_equal(integer(product.resumes), 0)):
        for cells, place in places:
            for cell, vector in zip(cells, tile.load_sums(place), strict=True):
                cell.set(vector)

    def step(factors: Iterable[Scalar], weights: Pointer) -> None:
        row = tile.load_weights(weights, product.gap)
        for factor, cells in zip(factors, sums, strict=True):
            value = kernels.splat(factor, tile.lanes)
            for cell, weight in zip(cells, row, strict=True):
                cell.set(tile.accumulate(cell.get(), value, weight))

    with for_range(0, product.taps) as tap:
        addresses = product.table + (tap * product.table_stride + first_row)
        inputs = [Pointer(addresses.load(r), tile.dtype) + product.start for r in range(height)]
        panel = product.panel + tap * product.run * tile.panel
        unrolled = opaque(product.run // tile.unroll * tile.unroll)
        with for_range(0, unrolled, tile.unroll) as k:
            columns = tile.load_inputs([source + k for source in inputs])
            for offset, factors in enumerate(columns):
                if offset < len(fetches):
                    fetches[offset].fetch()
                step(factors, panel + (k + offset) * tile.panel)
        with for_range(unrolled, product.run) as k:
            step((source.load(k) for source in inputs), panel + k * tile.panel)
    for cells, place in places:
        tile.store_sums([cell.get() for cell in cells], place)
