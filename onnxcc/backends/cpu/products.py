"""The schedule for matrix products and convolutions.

An item is a block of rows and columns. Its sums are gathered in scratch memory, a slice of the
depth at a time so that the inputs stay in the second-level cache and a panel in the first. Then
the epilogue takes them, row by row. A convolution is the same, with an address for each tap of
each row: no patch is ever copied.
"""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack

from xdsl.ir import Operation, SSAValue

from onnxcc.backends.bodies import BodyBuilder
from onnxcc.backends.contraction import Contraction
from onnxcc.backends.cpu.loops import grain, schedule_loops
from onnxcc.backends.cpu.microkernel import PanelProduct, Tile, multiply_panel
from onnxcc.backends.memory import Buffer
from onnxcc.dialects import dims, scalar
from onnxcc.dialects.attributes import TensorType, dtype_of, shape_of
from onnxcc.dialects.builders.arithmetic import select
from onnxcc.dialects.builders.kernels import Pointer, for_range, opaque
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import Dim, ceildiv, maximum, minimum
from onnxcc.dialects.dtypes import DType
from onnxcc.lowering.provider import THREADS, Work

MAX_ROWS = int(os.environ.get("MR", 144))
MAX_PANELS = int(os.environ.get("MP", 8))
KC = int(os.environ.get("KC", 384))
ITEMS_PER_THREAD = int(os.environ.get("IT", 4))


def schedule_product(contraction: Contraction, body: BodyBuilder) -> Work:
    tile = Tile.of(body.target, dtype_of(contraction.total.result))
    if contraction.panel_width != tile.columns:
        return schedule_loops(contraction.nest, body)
    return _Product(contraction, body, tile).build()


class _Product:
    def __init__(self, contraction: Contraction, body: BodyBuilder, tile: Tile) -> None:
        self.contraction, self.body, self.tile = contraction, body, tile
        extents = contraction.nest.extents.data
        self.batch_shape = [extents[axis] for axis in contraction.batch]
        self.row_shape = [extents[axis] for axis in contraction.rows]
        self.rows, self.columns = dims.product(self.row_shape), extents[-1]
        self.taps, self.run = math.prod(contraction.taps), contraction.run
        self.panels = ceildiv(self.columns, tile.columns)

        # A slice of the depth is several whole taps, or a part of one.
        depth = KC
        self.parts = maximum(ceildiv(self.run, depth + depth // 2), 1)
        self.taps_per_slice = max(depth // max(self.run, 1), 1) if isinstance(self.run, int) else 1

        self.row_blocks = ceildiv(self.rows, MAX_ROWS)
        others = dims.product(self.batch_shape) * self.row_blocks
        wanted = ceildiv(ITEMS_PER_THREAD * THREADS.dim, maximum(others, 1))
        self.column_blocks = minimum(maximum(ceildiv(self.panels, MAX_PANELS), wanted), self.panels)

        self.stride = MAX_PANELS * tile.columns + tile.columns
        self.sums = body.scratch.take(tile.dtype, MAX_ROWS * self.stride)
        self.table = body.scratch.take(DType.ADDRESS, self.taps * MAX_ROWS)
        self.zeros = body.scratch.take(tile.dtype, self.run if contraction.guard else 0)

    def build(self) -> Work:
        frame = self.body.frame
        if self.contraction.guard is not None:
            zeros = Buffer(self.zeros.address, TensorType.of(self.tile.dtype, [self.run]))
            zero = Scalar.literal(0, self.tile.dtype)
            self.body.vector_loop(
                self.run, self.tile.lanes, lambda i: zeros.store(zero, [i], self.body.lanes)
            )
        counts = [*self.batch_shape, self.row_blocks, self.column_blocks]
        with for_range(frame.first_item, frame.end_item) as item:
            *batch, row_block, column_block = map(
                opaque, dims.delinearize(item, [*map(opaque, counts)])
            )
            first_row, rows = _share(self.rows, self.row_blocks, row_block)
            first_panel, panels = _share(self.panels, self.column_blocks, column_block)
            self.fill_table(batch, first_row, rows)
            self.multiply(batch, rows, first_panel, panels)
            self.finish(batch, first_row, rows, first_panel, panels)
        items = dims.product(counts)
        steps = (
            dims.product(self.batch_shape) * self.rows * self.panels * (self.taps * self.run + 16)
        )
        return Work(items, grain(4 * steps // maximum(items, 1)), self.body.scratch.bytes)

    def enter(self, batch: Sequence[Dim], row: Dim, column: Dim) -> None:
        """Set the nest's axes."""
        contraction = self.contraction
        index = dict(zip(contraction.batch, batch, strict=True))
        index.update(zip(contraction.rows, dims.delinearize(row, self.row_shape), strict=True))
        outer = [index[axis] for axis in range(len(index))]
        self.body.bind(contraction.nest.body.block, [*outer, column])

    def address(self, load: scalar.LoadOp) -> Pointer:
        position = dims.linearize(self.body.resolve(load), shape_of(load.source))
        return self.body.buffers[load.source].pointer + position

    def fill_table(self, batch: Sequence[Dim], first_row: Dim, rows: Dim) -> None:
        contraction, body, total = self.contraction, self.body, self.contraction.total
        with for_range(0, rows) as row, ExitStack() as loops:
            self.enter(batch, opaque(first_row + row), 0)
            tap = [loops.enter_context(for_range(0, extent)) for extent in contraction.taps]
            body.bind(total.body.block, [*tap, *[0] * (len(total.extents.data) - len(tap))])
            address = self.address(contraction.input).address
            if contraction.guard is not None:
                address = select(self.compute(contraction.guard), address, self.zeros.address)
            self.table.store(address, dims.linearize(tap, contraction.taps) * MAX_ROWS + row)

    def compute(self, value: SSAValue) -> Scalar:
        """A value that follows from the axes alone."""
        if isinstance(op := value.owner, Operation):
            for operand in op.operands:
                self.compute(operand)
            self.body.step(op)
        return self.body.value(value)

    def multiply(self, batch: Sequence[Dim], rows: Dim, first_panel: Dim, panels: Dim) -> None:
        tile, total = self.tile, self.contraction.total
        self.enter(batch, 0, first_panel * tile.columns)
        self.body.bind(total.body.block, [0] * len(total.extents.data))
        weights = self.address(self.contraction.weights)
        panel_size = self.taps * self.run * tile.columns
        tap_slices = ceildiv(self.taps, self.taps_per_slice)
        with for_range(0, tap_slices) as tap_slice, for_range(0, self.parts) as part:
            first_tap, taps = _share(self.taps, tap_slices, tap_slice)
            start, run = _share(self.run, self.parts, part)
            done = first_tap * self.run + start
            with for_range(0, panels) as panel:
                here = panel * panel_size + done * tile.columns
                # After the last panel comes the next slice of the first, or else the next item.
                following = integer((done + taps * run) * tile.columns)
                following = select(following < panel_size, following, integer(panels * panel_size))
                following = select(
                    integer(panel + 1) < panels, integer(here + panel_size), following
                )
                product = PanelProduct(
                    table=self.table + first_tap * MAX_ROWS,
                    table_stride=MAX_ROWS,
                    rows=rows,
                    taps=taps,
                    start=start,
                    run=run,
                    panel=weights + here,
                    upcoming=weights + following.index(),
                    sums=self.sums + panel * tile.columns,
                    sums_stride=self.stride,
                    resumes=tap_slice + part,
                )
                multiply_panel(self.body.frame.unit, tile, product)

    def finish(
        self, batch: Sequence[Dim], first_row: Dim, rows: Dim, first_panel: Dim, panels: Dim
    ) -> None:
        body, width = self.body, self.tile.columns
        sums = Buffer(self.sums.address, TensorType.of(self.tile.dtype, [MAX_ROWS, self.stride]))
        columns = panels * width
        if self.columns % width != 0:
            columns = opaque(dims.clamp(self.columns - first_panel * width, 0, columns))
        with for_range(0, rows) as row:

            def element(column: Dim) -> None:
                self.enter(batch, opaque(first_row + row), first_panel * width + column)
                body.values[self.contraction.total.result] = sums.load([row, column], body.lanes)
                for op in self.contraction.epilogue:
                    body.step(op)

            body.vector_loop(columns, body.target.lanes(), element)


def _share(total: Dim, parts: Dim, part: Dim) -> tuple[Dim, Dim]:
    """The start and the length of one of `parts` nearly equal shares."""
    if parts == 1:
        return 0, total
    total, parts = opaque(total), opaque(parts)
    start, end = (opaque(total * boundary // parts) for boundary in (part, part + 1))
    return start, integer(end - start).index(dims.MAX_SIZE)
