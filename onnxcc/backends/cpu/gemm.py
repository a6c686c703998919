"""The GEMM schedule, for matmuls and convolutions. Its block sizes are named as in BLIS.

A work item is a block of mc rows and nc columns. It accumulates in scratch memory, kc steps of k
at a time, so that the lhs stays in the second-level cache and a panel in the first. Then the
epilogue takes the block row by row. A convolution is an indirect GEMM, with an address for each tap
of each row: no patch is ever copied.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Self

from onnxcc.backends.common.accesses import is_direct
from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.backends.common.memory import CACHE_LINE, Buffer
from onnxcc.backends.common.schedules import OtherKind, Schedule, Subject
from onnxcc.backends.cpu.column_major import ColumnMajor
from onnxcc.backends.cpu.loops import grain
from onnxcc.backends.cpu.microkernel import (
    ROW_PANELS,
    PanelProduct,
    RowProduct,
    multiply_panel,
    multiply_row,
)
from onnxcc.backends.cpu.operands import GemmOperands
from onnxcc.backends.cpu.tiles import Tile
from onnxcc.dialects import dims, scalar
from onnxcc.dialects.attributes import TensorType
from onnxcc.dialects.builders.arithmetic import equal, select
from onnxcc.dialects.builders.kernels import Pointer, for_range, opaque, otherwise, when
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import THREADS, Dim, ceildiv, maximum, minimum
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.structured import RESULT, ContractOp
from onnxcc.lowering.provider import Frame, Unsuitable, Work

ROWS, PANELS = 144, 2 * ROW_PANELS
"""The default size of a block."""
MC_RANGE, KC_RANGE = range(1, 1025), range(1, 65537)
ITEMS_PER_THREAD = 4
"""Enough that a thread which is held up can be helped out."""
LEAST_ITEMS_PER_THREAD = 2
CACHED_WEIGHTS = 1 << 17
"""An rhs of up to this many elements is likely to stay in one core's cache."""
ROWS_AHEAD = 6
"""How far the epilogue prefetches."""
REQUANTISING_VECTORS = 4
"""Requantising is a long dependency chain, so several vectors at once hide its latency."""


@dataclass(frozen=True)
class Share:
    start: Dim
    count: Dim

    @staticmethod
    def of(total: Dim, parts: Dim, part: Dim) -> Share:
        """One of `parts` nearly equal shares of `total`."""
        if parts == 1:
            return Share(0, total)
        total, parts = opaque(total), opaque(parts)
        start, end = (opaque(total * boundary // parts) for boundary in (part, part + 1))
        return Share(start, integer(end - start).index(dims.MAX_SIZE))

    @property
    def end(self) -> Dim:
        return self.start + self.count


@dataclass(frozen=True)
class Item:
    batch: Sequence[Dim]
    rows: Share
    panels: Share


def find_gemm(subject: Subject, instruction: str | None = None) -> tuple[GemmOperands, Tile]:
    """The operands, and the named tile or else the best. Raises `Unsuitable` if there is none."""
    if not isinstance(op := subject.op, ContractOp):
        raise OtherKind("it is no loop.contract")
    operands = GemmOperands.of(op, subject.analysis)
    usual = operands.tiles(subject.target)
    if instruction is None:
        return operands, usual[0]
    for tile in (tile for each in usual for tile in each.heights() if tile.name == instruction):
        return operands, tile
    spans = (f"'{tiles[0].name}' to '{tiles[-1].name}'" for tiles in map(Tile.heights, usual))
    raise Unsuitable(f"instruction must be {' or '.join(spans)}, not {instruction!r}")


def check_nc(schedule: Schedule, tile: Tile) -> None:
    schedule.require("nc", range(tile.columns, 4097, tile.columns))


@dataclass(frozen=True)
class Blocking:
    mc: int
    """The most rows of a work item."""
    nc: int
    """The most columns of a work item."""
    kc: int
    """The length of a slice of k. Slices are made equal, and may be a quarter longer."""


@dataclass(frozen=True)
class Gemm(Blocking, Schedule):
    name = "cpu.gemm"

    instruction: str
    """A row of the table of matrix instructions, and the register tile: `fma.6x16`."""

    @classmethod
    def default(cls, subject: Subject) -> Self:
        operands, tile = find_gemm(subject)
        if operands.is_dequantized:
            raise Unsuitable("the rhs is computed, which needs #cpu.dequantizing_gemm")
        kc = subject.target.l2_bytes // 2 // (ROWS * tile.dtype.bytes)
        return cls(ROWS, PANELS * tile.columns, kc, tile.name)

    def check(self, subject: Subject) -> None:
        self.require("mc", MC_RANGE)
        check_nc(self, find_gemm(subject, self.instruction)[1])
        self.require("kc", KC_RANGE)

    def neighbours(self, subject: Subject) -> Iterator[Self]:
        tile = find_gemm(subject, self.instruction)[1]
        for other in tile.heights():
            if abs(other.rows - tile.rows) in (2, 4):
                yield replace(self, instruction=other.name)
        yield from super().neighbours(subject)

    def build(self, subject: Subject, frame: Frame) -> Work:
        operands, tile = find_gemm(subject, self.instruction)
        return GemmBuilder(operands, subject.builder(frame), tile, self).share()


class GemmBuilder:
    items_per_thread = ITEMS_PER_THREAD

    def __init__(
        self, operands: GemmOperands, body: BodyBuilder, tile: Tile, blocking: Blocking
    ) -> None:
        self.operands, self.body, self.tile = operands, body, tile
        self.mc, self.most_panels = blocking.mc, blocking.nc // tile.columns
        self.op = operands.op
        self.extents, self.row_shape = self.op.sizes(*RESULT), self.op.sizes("m")
        self.taps, self.run = math.prod(operands.taps), operands.run

        # A slice of k is several whole taps, or a part of one.
        kc = blocking.kc
        taps_per_slice = max(kc // max(self.run, 1), 1) if isinstance(self.run, int) else 1
        self.tap_slices = ceildiv(self.taps, taps_per_slice)
        self.run_slices = maximum(ceildiv(self.run, kc + kc // 4), 1)

        # GEMV stores `ROW_PANELS` at a time. One more spreads the rows over the cache's sets.
        self.stride = (math.ceil(self.most_panels / ROW_PANELS) * ROW_PANELS + 1) * tile.columns
        self.sums = body.scratch.take(tile.dtype, self.mc * self.stride)
        self.table = body.scratch.take(DType.ADDRESS, self.taps * self.mc)
        self.zeros = body.scratch.take(tile.dtype, self.run if operands.guard else 0)

    @property
    def rows(self) -> Dim:
        return self.operands.rows

    @property
    def panels(self) -> Dim:
        return ceildiv(self.extents[-1], self.tile.columns)

    def stored_panels(self, item: Item, first: Dim) -> Dim:
        """How many stored panels lie between the item's `first` panel and its end.

        `Item` counts by the tile's width, which may span two of those that are stored.
        """
        if self.tile.span == 1:
            return item.panels.count - first
        end = minimum(item.panels.end * self.tile.span, ceildiv(self.extents[-1], self.tile.panel))
        return opaque(end - (item.panels.start + first) * self.tile.span)

    def gap(self, item: Item, panel: Dim) -> Dim | None:
        """A tile that lacks a second panel reads the first twice."""
        if self.tile.span == 1:
            return None
        return dims.lt(1, self.stored_panels(item, panel)) * self.taps * self.run * self.tile.panel

    @property
    def least_rows(self) -> int:
        """The fewest rows that a block is cut down to, to give more threads work."""
        return self.tile.rows

    def column_blocks(self, wanted: Dim) -> Dim:
        return minimum(maximum(ceildiv(self.panels, self.most_panels), wanted), self.panels)

    def blocks(self) -> list[Dim]:
        """How many items there are along the batch's axes, the rows and the columns.

        Columns are split first, so that each thread reads weights of its own. Rows are split
        further only if that leaves threads idle.
        """
        batch, rows = self.op.sizes("batch"), ceildiv(self.rows, self.mc)

        def wanted(per_thread: int, others: Dim) -> Dim:
            return ceildiv(per_thread * THREADS.dim, maximum(dims.product(batch) * others, 1))

        columns = self.column_blocks(wanted(self.items_per_thread, rows))
        least = min(LEAST_ITEMS_PER_THREAD, self.items_per_thread)
        for_threads = minimum(wanted(least, columns), self.rows // self.least_rows)
        return [*batch, rows if self.mc == 1 else maximum(rows, for_threads), columns]

    def share(self) -> Work:
        """Build a whole kernel, whose items the threads share."""
        frame, counts = self.body.frame, self.blocks()
        self.build(counts, frame.first_item, frame.end_item)
        items, outputs = dims.product(counts), dims.product(self.extents)
        cost = outputs * (self.taps * self.run // 4 + len(self.operands.epilogue))
        # With few rows, streaming a large rhs takes longer than the arithmetic.
        weights = self.extents[-1] * self.taps * self.run
        cost += 2 * weights * dims.lt(CACHED_WEIGHTS, weights)
        return Work(items, grain(cost // maximum(items, 1)), self.body.scratch.bytes)

    def build(self, counts: Sequence[Dim], first: Dim, end: Dim) -> None:
        body = self.body
        if self.operands.guard is not None:
            zeros = Buffer(self.zeros.address, TensorType.of(self.tile.dtype, [self.run]))
            zero = Scalar.literal(0, self.tile.dtype)
            body.vector_loop(
                self.run, self.tile.lanes, lambda i: zeros.store(zero, [i], body.lanes)
            )
        with for_range(first, end) as number:
            index = dims.delinearize(number, [opaque(count) for count in counts])
            *batch, row_block, column_block = map(opaque, index)
            rows = Share.of(self.rows, counts[-2], row_block)
            self.build_item(Item(batch, rows, Share.of(self.panels, counts[-1], column_block)))

    def build_item(self, item: Item) -> None:
        self.fill_table(item)
        self.multiply(item)
        self.finish(item)

    def enter(self, item: Item, row: Dim, column: Dim = 0, tap: Sequence[Dim] = ()) -> None:
        """Set the contraction's axes. `row` and `column` count from the item's."""
        index = self.op.index(
            batch=item.batch,
            m=dims.delinearize(opaque(item.rows.start + row), self.row_shape),
            n=[item.panels.start * self.tile.columns + column],
            k=[*tap, *[0] * len(self.op.axes("k"))],
        )
        self.body.bind_axes(self.op, index)

    def position(self, load: scalar.LoadOp) -> Dim:
        return dims.linearize(self.body.resolve(load), load.indexed.shape)

    def address(self, load: scalar.LoadOp) -> Pointer:
        return self.body.source(load).pointer + self.position(load)

    def prefetch_panel(
        self, load: scalar.LoadOp, item: Item, panel: Dim, k: Dim, ahead: Dim, size: int
    ) -> None:
        """Prefetch `size` bytes of a stored panel, `ahead` bytes beyond what step `k` loads."""
        self.enter(item, 0, panel * self.tile.panel, [k])
        start = self.address(load).holding(DType.U8)
        for line in range(0, size, CACHE_LINE):
            (start + (ahead + line)).prefetch()

    def input_run(self, item: Item, row: Dim, tap: Sequence[Dim]) -> Pointer:
        self.enter(item, row, tap=tap)
        address = self.address(self.operands.input).address
        if self.operands.guard is not None:
            address = select(self.body.compute(self.operands.guard), address, self.zeros.address)
        return Pointer(address, self.tile.dtype)

    def fill_table(self, item: Item) -> None:
        operands = self.operands
        with for_range(0, item.rows.count) as row, ExitStack() as loops:
            tap = [loops.enter_context(for_range(0, extent)) for extent in operands.taps]
            address = self.input_run(item, row, tap).address
            self.table.store(address, dims.linearize(tap, operands.taps) * self.mc + row)

    def next_inputs(self, item: Item) -> tuple[Pointer, Dim]:
        """Where the next block of rows is likely to read, and how many elements to fetch there."""
        source, last_tap = self.operands.input, [count - 1 for count in self.operands.taps]
        self.enter(item, 0, tap=last_tap)
        first = opaque(self.position(source))
        self.enter(item, item.rows.count, tap=last_tap)
        is_last = dims.le(self.panels, item.panels.end) * dims.lt(item.rows.end, self.rows)
        return self.address(source), is_last * maximum(opaque(self.position(source)) - first, 0)

    def multiply(self, item: Item) -> None:
        if self.rows == 1 or self.mc == 1:
            self.multiply_row(item)
        elif isinstance(self.rows, int):
            self.multiply_rows(item)
        else:
            with when(equal(integer(item.rows.count), 1)):
                self.multiply_row(item)
            with otherwise():
                self.multiply_rows(item)

    def multiply_row(self, item: Item) -> None:
        self.enter(item, 0)
        weights, width = self.address(self.operands.weights), self.tile.columns
        with for_range(0, item.panels.count, ROW_PANELS) as panel:
            first = weights + panel * self.taps * self.run * width
            left, sums = self.stored_panels(item, panel), self.sums + panel * width
            product = RowProduct(self.table, self.mc, self.taps, self.run, first, left, sums)
            multiply_row(self.body.frame.unit, self.tile, product)

    def multiply_rows(self, item: Item) -> None:
        width, panels = self.tile.columns, item.panels.count
        next_inputs, next_count = self.next_inputs(item)
        calls = [self.tap_slices, self.run_slices, panels]
        per_call = opaque(next_count // opaque(dims.product(calls)))
        self.enter(item, 0)
        weights, panel_size = self.address(self.operands.weights), self.taps * self.run * width
        panel_end = self.taps * self.run * self.tile.panel
        with for_range(0, self.tap_slices) as i, for_range(0, self.run_slices) as j:
            taps = Share.of(self.taps, self.tap_slices, i)
            steps = Share.of(self.run // self.tile.step, self.run_slices, j)
            run = Share(steps.start * self.tile.step, steps.count * self.tile.step)
            done = (taps.start * self.run + run.start) * self.tile.panel
            # After the last panel comes the next slice of the first, or else the next item.
            next_slice = integer(done + taps.count * run.count * self.tile.panel)
            afterwards = select(next_slice < panel_end, next_slice, panels * panel_size)
            with for_range(0, panels) as panel:
                here = panel * panel_size + done
                following = select(integer(panel + 1) < panels, here + panel_size, afterwards)
                product = PanelProduct(
                    table=self.table + taps.start * self.mc,
                    table_stride=self.mc,
                    rows=item.rows.count,
                    taps=taps.count,
                    start=run.start,
                    run=run.count,
                    panel=weights + here,
                    next_panel=weights + following.index(),
                    next_inputs=next_inputs + dims.linearize([i, j, panel], calls) * per_call,
                    next_input_bytes=per_call * self.tile.dtype.bytes,
                    sums=self.sums + panel * width,
                    sums_stride=self.stride,
                    resumes=i + j,
                    gap=self.gap(item, panel),
                    padding=self.zeros if self.op.finite and self.operands.guard else None,
                )
                multiply_panel(self.body.frame.unit, self.tile, product)

    def fetch_operands(self, item: Item, row: Dim, columns: Dim) -> None:
        """Prefetch a row of the epilogue's bytes: the processor does not follow such short runs."""
        analysis = self.body.analysis
        axes = analysis.axes(self.op)
        for op in self.operands.epilogue:
            if (
                isinstance(op, scalar.LoadOp)
                and op.indexed.dtype.bytes == 1
                and op.source in self.body.frame.buffers
                and is_direct(op)
                and dims.stride(analysis.address(op), axes[-1]) == 1
            ):
                with for_range(0, columns, CACHE_LINE) as column:
                    self.enter(item, row, column)
                    self.address(op).prefetch()

    def columns(self, item: Item) -> Dim:
        total, width = self.extents[-1], self.tile.columns
        if total % width == 0:
            return item.panels.count * width
        if self.panels == 1:
            return total
        return opaque(dims.clamp(total - item.panels.start * width, 0, item.panels.count * width))

    def finish(self, item: Item) -> None:
        body, columns = self.body, self.columns(item)
        sums = Buffer(self.sums.address, TensorType.of(self.tile.dtype, [self.mc, self.stride]))
        lanes = body.target.lanes(self.tile.dtype)
        is_in_squares = self.mc % lanes == 0 and self.stride % lanes == 0
        if is_in_squares and (turned := ColumnMajor.find(self.op, body.analysis, lanes)):
            rows, first = (item.rows.start, item.rows.count), item.panels.start * self.tile.columns
            turned.finish(body, sums, item.batch, rows, (first, columns))
            return
        vectors = 1 if self.tile.dtype.is_float else REQUANTISING_VECTORS
        with for_range(0, item.rows.count) as row:
            self.fetch_operands(item, row + ROWS_AHEAD, columns)

            def element(column: Dim) -> None:
                self.finish_sum(item, row, column, sums.load([row, column], body.lanes))

            body.vector_loop(columns, body.target.lanes() * vectors, element)

    def finish_sum(self, item: Item, row: Dim, column: Dim, total: Scalar) -> None:
        self.enter(item, row, column)
        self.body.values[self.op.accumulator] = total
        for op in self.operands.epilogue:
            self.body.step(op)
