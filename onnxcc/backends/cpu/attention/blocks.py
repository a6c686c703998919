"""The scratch memory of flash attention, and how blocks of its operands get there.

Keys and values are packed a block at a time, so they are read where they lie, in either layout and
through whatever was fused into them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from xdsl.ir import Region

from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.backends.common.memory import Buffer
from onnxcc.backends.cpu.gemm import Share
from onnxcc.backends.cpu.microkernel import PanelProduct, multiply_panel
from onnxcc.backends.cpu.tiles import Tile
from onnxcc.dialects import dims, scalar
from onnxcc.dialects.attributes import TensorType
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.arithmetic import select
from onnxcc.dialects.builders.kernels import Cell, Pointer, for_range, opaque, when
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import Dim, ceildiv
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.structured import AttentionOp


@dataclass(frozen=True)
class Item:
    batch: Sequence[Dim]
    rows: Share
    keys: Share


class Blocks:
    """Holds `mc` rows, and `kc` keys at a time."""

    def __init__(self, op: AttentionOp, body: BodyBuilder, mc: int, kc: Dim) -> None:
        self.op, self.body, self.tile = op, body, Tile.of(body.target, op.dtype)
        self.columns, self.keys, self.depth = op.sizes("n", "key", "depth")
        self.lanes, self.mc, self.kc = body.target.lanes(op.dtype), mc, self.padded(kc)
        depth, width = ceildiv(self.depth, self.lanes) * self.lanes, self.padded(self.columns)
        # The extra vector keeps the rows from all falling into the same sets of the cache.
        self.queries = self.scratch(self.mc, self.depth)
        self.scores = self.scratch(self.mc, self.kc + self.lanes)
        self.accumulators = self.scratch(self.mc, width + self.lanes)
        self.highest, self.previous, self.totals = (self.scratch(self.mc) for _ in range(3))
        self.key_rows = self.scratch(self.kc, depth)
        self.key_panels = self.scratch(self.kc // self.tile.panel, depth, self.tile.panel)
        self.value_panels = self.scratch(width // self.tile.panel, self.kc, self.tile.panel)
        self.tables = {
            x: body.scratch.take(DType.ADDRESS, self.mc) for x in (self.queries, self.scores)
        }

    def padded(self, count: Dim) -> Dim:
        return ceildiv(count, self.tile.columns) * self.tile.columns

    def scratch(self, *shape: Dim) -> Buffer:
        start = self.body.scratch.take(self.op.dtype, dims.product(shape))
        return Buffer(start.address, TensorType.of(self.op.dtype, shape))

    def number(self, value: float) -> Scalar:
        return Scalar.literal(value, self.op.dtype)

    def clear(self, start: Pointer, count: Dim) -> None:
        """`count` is a whole number of vectors."""
        with for_range(0, count, self.lanes) as i:
            start.store(kernels.splat(self.number(0), self.lanes), i)

    def run(
        self, region: Region, item: Item, row: Dim, *values: Scalar, **axes: Dim
    ) -> list[Scalar]:
        """Build one of the op's regions. `row` counts from the item's first."""
        rows = dims.delinearize(opaque(item.rows.start + row), self.op.sizes("m"))
        others = {kind: [position] for kind, position in axes.items()}
        index = self.op.index(batch=item.batch, m=list(map(opaque, rows)), **others)
        return self.body.run_region(self.op, region, index, *values)

    def along(self, count: Dim, step: Callable[[Dim], object]) -> None:
        self.body.vector_loop(count, self.lanes, step, narrow_tail=False)

    def folded(
        self,
        count: Dim,
        combine: Callable[[Scalar, Scalar], Scalar],
        partial: Cell,
        term: Callable[[Dim], Scalar],
        vectors: int = 1,
    ) -> None:
        """Combine `term(i)` for each i below `count` into `partial`, `vectors` at a time."""

        def step(i: Dim) -> None:
            value = kernels.splat(term(i), self.body.lanes.count if self.body.lanes else 1)
            new = combine(old := partial.get(), kernels.combine_lanes(value, combine, self.lanes))
            mask = self.body.lanes.mask if self.body.lanes else None
            partial.set(new if mask is None else select(mask, new, old))

        width = self.lanes * vectors
        self.body.interleaved_loop(count, width, step, narrow_tail=False, dtype=self.op.dtype)

    def load_queries(self, item: Item) -> None:
        body = self.body
        with for_range(0, item.rows.count) as row:
            for buffer, table in self.tables.items():
                table.store((buffer.pointer + row * buffer.shape[1]).address, row)

            def copy(d: Dim) -> None:
                [query] = self.run(self.op.query, item, row, depth=d)
                self.queries.store(query, [row, d], body.lanes)

            self.along(self.depth, copy)

    def runs_along_keys(self, region: Region) -> bool:
        analysis = self.body.analysis
        key = analysis.iterators[self.op][self.op.axes("key")[0]]
        loads = (op for op in region.walk() if isinstance(op, scalar.LoadOp))
        return sum(analysis.contiguous_accesses(load, key) for load in loads) > 0

    def visit(
        self,
        region: Region,
        kind: str,
        item: Item,
        keys: Share,
        visit: Callable[[Dim, Dim, Scalar], None],
    ) -> None:
        """Build each element of the block's keys or values, in vectors along their memory."""

        def element(key: Dim, other: Dim) -> None:
            [value] = self.run(region, item, 0, key=keys.start + key, **{kind: other})
            visit(key, other, value)

        if self.runs_along_keys(region):
            with for_range(0, self.op.sizes(kind)[0]) as other:
                self.along(keys.count, lambda key: element(key, other))
        else:
            with for_range(0, keys.count) as key:
                self.along(self.op.sizes(kind)[0], lambda other: element(key, other))

    def store_in(self, panels: Buffer, k: Dim, column: Dim, element: Scalar) -> None:
        panels.store(
            element, [column // self.tile.panel, k, column % self.tile.panel], self.body.lanes
        )

    def clear_last_panels(self, panels: Buffer, columns: Dim) -> None:
        """What lies beyond the last column is never used, but subnormal numbers there are slow."""
        if columns % self.tile.columns != 0:
            with when(integer(columns % self.tile.columns) > 0):
                size = panels.shape[1] * self.tile.columns
                self.clear(panels.pointer + columns // self.tile.columns * size, size)

    def pack_keys(self, item: Item, keys: Share) -> None:
        lanes, rows, panels = self.lanes, self.key_rows, self.key_panels
        if self.runs_along_keys(self.op.key):
            self.clear_last_panels(panels, keys.count)
            self.visit(
                self.op.key, "depth", item, keys, lambda j, d, x: self.store_in(panels, d, j, x)
            )
            return
        depth, padded = rows.shape[1], opaque(self.padded(keys.count))
        self.visit(
            self.op.key, "depth", item, keys, lambda j, d, x: rows.store(x, [j, d], self.body.lanes)
        )
        self.clear(rows.pointer + keys.count * depth, (padded - keys.count) * depth)
        with for_range(0, padded, lanes) as key, for_range(0, depth, lanes) as d:
            square = [rows.pointer.load((key + i) * depth + d, lanes) for i in range(lanes)]
            corner = dims.linearize(
                [key // self.tile.panel, d, key % self.tile.panel], panels.shape
            )
            start = panels.pointer + corner
            for i, vector in enumerate(kernels.transpose(square)):
                start.store(vector, i * self.tile.panel)

    def pack_values(self, item: Item, keys: Share) -> None:
        self.clear_last_panels(self.value_panels, self.columns)
        self.visit(self.op.value, "n", item, keys, partial(self.store_in, self.value_panels))

    def multiply(
        self, item: Item, lhs: Buffer, panels: Buffer, k: Dim, n: Dim, result: Buffer
    ) -> None:
        tile, panel_size = self.tile, panels.shape[1] * self.tile.panel
        with for_range(0, ceildiv(n, tile.columns)) as number:
            panel = panels.pointer + number * tile.span * panel_size
            product = PanelProduct(
                table=self.tables[lhs],
                table_stride=0,
                rows=item.rows.count,
                taps=1,
                start=0,
                run=k,
                panel=panel,
                next_panel=panel + tile.span * panel_size,
                next_inputs=panel,
                next_input_bytes=0,
                sums=result.pointer + number * tile.columns,
                sums_stride=result.shape[1],
                resumes=int(result is self.accumulators),
                gap=None if tile.span == 1 else panel_size,
            )
            multiply_panel(self.body.frame.unit, tile, product)
