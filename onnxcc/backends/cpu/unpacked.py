"""The GEMM schedules for an rhs that is not in panels, because it is new in each run.

Packing it would cost more than multiplying it by a few rows, so those read it where it lies. More
rows pack a block at a time, inside the kernel. Both take the terms in the micro-kernel's order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.backends.common.schedules import OtherKind, Schedule, Subject
from onnxcc.backends.cpu.gemm import (
    KC_RANGE,
    MC_RANGE,
    Blocking,
    GemmBuilder,
    Item,
    Share,
    check_nc,
)
from onnxcc.backends.cpu.microkernel import PanelProduct, multiply_panel
from onnxcc.backends.cpu.operands import GemmOperands
from onnxcc.backends.cpu.tiles import Tile
from onnxcc.dialects import dims
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.arithmetic import fma, select
from onnxcc.dialects.builders.kernels import Pointer, for_range, opaque
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.dims import Dim, ceildiv, minimum
from onnxcc.dialects.structured import ContractOp
from onnxcc.lowering.provider import Frame, Unsuitable, Work

FEW_ROWS = 8
"""With more, packing the rhs pays."""
AXPY_COLUMNS = 2048
"""Long runs suit the hardware's prefetcher, and the sums still fit the first-level cache."""
AXPY_STEPS = 8
"""How many rows of the rhs are added between a load of the sums and their store."""
PACKING_COLUMNS, PACKING_STEPS = 128, 256


def find_matmul(subject: Subject) -> tuple[GemmOperands, Tile]:
    """The operands of a plain matmul of floats, whatever the layout of its rhs."""
    op = subject.op
    found = GemmOperands.plain(op, subject.analysis) if isinstance(op, ContractOp) else None
    if found is None:
        raise OtherKind("it is no matmul of two stored matrices of floats, with n above 1")
    return found, Tile.of(subject.target, found.op.dtype)


def is_in_panels(subject: Subject) -> bool:
    assert isinstance(subject.op, ContractOp)
    try:
        GemmOperands.of(subject.op, subject.analysis).tiles(subject.target)
    except Unsuitable:
        return False
    return True


def runs_along(kind: str, operands: GemmOperands, subject: Subject) -> bool:
    """Whether the elements of the rhs are consecutive along "n" or "k"."""
    analysis, [axis] = subject.analysis, operands.op.axes(kind)
    variable = analysis.iterators[operands.op][axis]
    return dims.stride(analysis.address(operands.weights), variable) == 1


@dataclass(frozen=True)
class AxpyGemm(Schedule):
    name = "cpu.axpy_gemm"

    mc: int
    nc: int

    @classmethod
    def default(cls, subject: Subject) -> Self:
        find_matmul(subject)
        return cls(FEW_ROWS, AXPY_COLUMNS)

    @classmethod
    def proposals(cls, subject: Subject) -> Iterator[tuple[Dim, Self]]:
        operands, _ = find_matmul(subject)
        if runs_along("n", operands, subject) and not is_in_panels(subject):
            yield dims.le(operands.rows, FEW_ROWS), cls.default(subject)

    def check(self, subject: Subject) -> None:
        self.require("mc", MC_RANGE)
        check_nc(self, find_matmul(subject)[1])

    def build(self, subject: Subject, frame: Frame) -> Work:
        operands, tile = find_matmul(subject)
        blocking = Blocking(self.mc, self.nc, AXPY_STEPS)
        return _AxpyBuilder(operands, subject.builder(frame), tile, blocking).share()


@dataclass(frozen=True)
class PackingGemm(Blocking, Schedule):
    name = "cpu.packing_gemm"

    @classmethod
    def default(cls, subject: Subject) -> Self:
        """Each block of rows packs the rhs again, so it is as tall as half the cache allows."""
        tile = find_matmul(subject)[1]
        rows = subject.target.l2_bytes // 2 // (PACKING_STEPS * tile.dtype.bytes)
        return cls(rows, PACKING_COLUMNS, PACKING_STEPS)

    def check(self, subject: Subject) -> None:
        self.require("mc", MC_RANGE)
        check_nc(self, find_matmul(subject)[1])
        self.require("kc", KC_RANGE)

    def build(self, subject: Subject, frame: Frame) -> Work:
        operands, tile = find_matmul(subject)
        is_transposed = runs_along("k", operands, subject)
        return _PackingBuilder(operands, subject.builder(frame), tile, self, is_transposed).share()


class UnpackedBuilder(GemmBuilder):
    """Reads the rhs through its region, so that any view and a 16-bit type will do."""

    def rhs(self, item: Item, column: Dim, k: Dim) -> Scalar:
        """A vector of the rhs, whose inactive lanes are zero. `column` counts from the item's."""
        first = item.panels.start * self.tile.columns
        index = self.op.index(batch=item.batch, n=[first + column], k=[k])
        return self.active(self.body.run_region(self.op, self.op.rhs, index)[0])

    def active(self, value: Scalar) -> Scalar:
        lanes = self.body.lanes
        assert lanes is not None
        vector = kernels.splat(value, lanes.count)
        return vector if lanes.mask is None else select(lanes.mask, vector, 0)

    def along(
        self, count: Dim, step: Callable[[Dim, Dim], object], narrow_tail: bool = False
    ) -> None:
        """A loop of vectors. `step` takes the index of every lane, and that of the first."""

        def build(index: Dim) -> None:
            assert self.body.lanes is not None
            step(index, index - self.body.lanes.index)

        self.body.vector_loop(count, self.tile.lanes, build, narrow_tail)

    @property
    def zero(self) -> Scalar:
        return kernels.splat(Scalar.literal(0, self.tile.dtype), self.tile.lanes)


class _AxpyBuilder(UnpackedBuilder):
    items_per_thread = 1

    def multiply(self, item: Item) -> None:
        columns = self.columns(item)
        with for_range(0, item.rows.count) as row, for_range(0, columns, self.tile.lanes) as column:
            self.sums.store(self.zero, row * self.stride + column)
        unrolled = opaque(self.run // AXPY_STEPS * AXPY_STEPS)
        for start, end, count in ((0, unrolled, AXPY_STEPS), (unrolled, self.run, 1)):
            if start != end:
                with for_range(start, end, count) as k:
                    self.add_rows(item, columns, [k + i for i in range(count)])

    def add_rows(self, item: Item, columns: Dim, steps: list[Dim]) -> None:
        def add(column: Dim, first: Dim) -> None:
            vectors = [self.rhs(item, column, k) for k in steps]
            lanes = vectors[0].lanes
            with for_range(0, item.rows.count) as row:
                source = Pointer(self.table.load(row), self.tile.dtype)
                total = self.sums.load(row * self.stride + first, lanes)
                for k, vector in zip(steps, vectors, strict=True):
                    total = fma(kernels.splat(source.load(k), lanes), vector, total)
                self.sums.store(total, row * self.stride + first)

        self.along(columns, add, narrow_tail=True)


class _PackingBuilder(UnpackedBuilder):
    items_per_thread = 2

    def __init__(
        self,
        operands: GemmOperands,
        body: BodyBuilder,
        tile: Tile,
        blocking: Blocking,
        is_transposed: bool,
    ) -> None:
        super().__init__(operands, body, tile, blocking)
        self.pack = self.pack_columns if is_transposed else self.pack_rows
        # Fewer panels take longer slices, so that the rows of the lhs are read in long runs.
        most = blocking.kc + blocking.kc // 4
        factor = self.most_panels // dims.clamp(self.panels, 1, self.most_panels)
        self.run_slices = opaque(dims.maximum(ceildiv(self.run, most * factor), 1))
        # Transposing stores whole squares. One more row spreads the panels over the cache's sets.
        size = (ceildiv(most, tile.lanes) * tile.lanes + 1) * tile.panel
        self.panel_size = opaque(size * factor)
        self.packed = body.scratch.take(tile.dtype, self.most_panels * tile.span * size)

    @property
    def least_rows(self) -> int:
        return 2 * self.tile.rows

    def place(self, column: Dim, k: Dim) -> Pointer:
        width = self.tile.panel
        return self.packed + (column // width * self.panel_size + k * width + column % width)

    def pack_rows(self, item: Item, run: Share) -> None:
        columns, lanes = self.columns(item), self.tile.lanes
        filled = opaque(ceildiv(columns, lanes) * lanes)
        with for_range(0, run.count) as k:

            def copy(column: Dim, first: Dim) -> None:
                self.place(first, k).store(self.rhs(item, column, run.start + k))

            self.along(columns, copy)
            # What lies beyond the last column is never used, but subnormal numbers there are slow.
            with for_range(filled, item.panels.count * self.tile.columns, lanes) as column:
                self.place(column, k).store(self.zero)

    def pack_columns(self, item: Item, run: Share) -> None:
        """Transposes squares in registers. The last column stands in for those beyond it."""
        last, lanes = opaque(self.columns(item) - 1), self.tile.lanes
        with for_range(0, item.panels.count * self.tile.columns, lanes) as column:
            columns = [opaque(minimum(column + i, last)) for i in range(lanes)]

            def transpose(k: Dim, first: Dim) -> None:
                square = [self.rhs(item, each, run.start + k) for each in columns]
                corner = self.place(column, first)
                for i, vector in enumerate(kernels.transpose(square)):
                    corner.store(vector, i * self.tile.panel)

            self.along(run.count, transpose)

    def multiply(self, item: Item) -> None:
        tile, size = self.tile, self.tile.span * self.panel_size
        with for_range(0, self.run_slices) as number:
            self.pack(item, run := Share.of(self.run, self.run_slices, number))
            with for_range(0, item.panels.count) as panel:
                product = PanelProduct(
                    table=self.table,
                    table_stride=self.mc,
                    rows=item.rows.count,
                    taps=1,
                    start=run.start,
                    run=run.count,
                    panel=self.packed + panel * size,
                    next_panel=self.packed + (panel + 1) * size,
                    next_inputs=self.packed,
                    next_input_bytes=0,
                    sums=self.sums + panel * tile.columns,
                    sums_stride=self.stride,
                    resumes=number,
                    gap=None if tile.span == 1 else self.panel_size,
                )
                multiply_panel(self.body.frame.unit, tile, product)
