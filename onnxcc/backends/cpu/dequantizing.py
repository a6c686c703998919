"""The GEMM schedule for weights that are dequantised on the fly, as from codes and scales.

Several rows share that work: a slice of a panel is dequantised into scratch memory for the
micro-kernel. A GEMV dequantises in registers. Where a group of steps along k shares a scale, both
apply that to the group's sum. They take the terms in the same order.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from xdsl.ir import Operation, SSAValue

from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.backends.common.codes import Field, Scaled
from onnxcc.backends.common.schedules import OtherKind, Schedule, Subject
from onnxcc.backends.cpu.gemm import (
    KC_RANGE,
    MC_RANGE,
    PANELS,
    ROWS,
    Blocking,
    GemmBuilder,
    Item,
    Share,
    check_nc,
    find_gemm,
)
from onnxcc.backends.cpu.microkernel import PanelProduct, multiply_panel
from onnxcc.backends.cpu.operands import GemmOperands
from onnxcc.backends.cpu.tiles import Accumulators, Tile
from onnxcc.dialects import dims, scalar
from onnxcc.dialects.attributes import shape_of
from onnxcc.dialects.base import yielded
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.arithmetic import fma
from onnxcc.dialects.builders.kernels import Pointer, for_range, opaque
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.dims import Dim, Shape, ceildiv, maximum, minimum
from onnxcc.dialects.module import used_values
from onnxcc.lowering.provider import Frame, Work

UNROLL = 8
"""Eight 4-bit codes share a word, which is then loaded once and shifted by constants."""
SLICE_BYTES = 16 << 10
"""A dequantised slice stays in the first-level cache."""
ROW_PANELS = 2
"""Enough accumulators to hide the latency of adding, yet registers are left for dequantising."""
PREFETCH_BYTES = 2048
"""How far ahead a GEMV fetches codes. It does too much arithmetic to hide the wait otherwise."""
BYTE_UNROLL, BYTE_PANELS = 2, 4
"""Codes that are plain bytes share no load and need few registers."""


@dataclass(frozen=True)
class DequantizingGemm(Blocking, Schedule):
    name = "cpu.dequantizing_gemm"

    instruction: str

    @classmethod
    def default(cls, subject: Subject) -> Self:
        operands, tile = find_gemm(subject)
        if not operands.is_dequantized:
            raise OtherKind("the rhs is read as it is stored, which needs #cpu.gemm")
        kc = SLICE_BYTES // (tile.columns * tile.dtype.bytes)
        return cls(ROWS, PANELS * tile.columns, kc, tile.name)

    def check(self, subject: Subject) -> None:
        self.require("mc", MC_RANGE)
        check_nc(self, find_gemm(subject, self.instruction)[1])
        self.require("kc", range(UNROLL, KC_RANGE.stop, UNROLL))

    def build(self, subject: Subject, frame: Frame) -> Work:
        operands, tile = find_gemm(subject, self.instruction)
        return DequantizingBuilder(operands, subject.builder(frame), tile, self).share()


class Dequantizer:
    """Gives the rows of one stored panel as vectors. What several rows read is loaded once."""

    def __init__(self, builder: GemmBuilder, item: Item, panel: Dim) -> None:
        self.builder, self.body, self.item, self.panel = builder, builder.body, item, panel
        self.loaded: dict[tuple[scalar.LoadOp, Shape], Scalar] = {}

    def row(self, value: SSAValue, k: Dim) -> Scalar:
        """A value of the rhs region, for each column."""
        width = self.builder.tile.panel

        def build(lane: Dim) -> None:
            self.builder.enter(self.item, 0, self.panel * width + lane, [k])
            self.compute([value], set())

        self.body.vector_loop(width, width, build)
        return kernels.splat(self.body.value(value), width)

    def compute(self, values: Sequence[SSAValue], done: set[Operation]) -> None:
        for op in (value.owner for value in values):
            if isinstance(op, Operation) and op not in done:
                done.add(op)
                self.build(op, done)

    def build(self, op: Operation, done: set[Operation]) -> None:
        body, value = self.body, op.results[0]
        # Masking and setting the exponent pay only as one instruction, AVX-512's ternary logic.
        if "avx512f" in body.target.features and (field := Field.of(value)) is not None:
            self.compute([field.shift, field.word, field.zero_point], done)
            if isinstance(shift := body.values[field.shift], int):
                word, zero_point = body.value(field.word), body.value(field.zero_point)
                body.values[value] = field.extract(word, shift, zero_point)
                return
        self.compute(used_values(op), done)
        if not isinstance(op, scalar.LoadOp):
            body.step(op)
            return
        if (key := (op, tuple(body.resolve(op)))) not in self.loaded:
            self.loaded[key] = body.source(op).load(key[1], body.lanes)
        body.values[value] = self.loaded[key]

    def load_zero_points(self, weight: SSAValue, k: Dim) -> None:
        """Ahead of the loop over a group, so that what follows from them is computed only once."""
        if (field := Field.of(weight)) is not None:
            self.row(field.zero_point, k)


class DequantizingBuilder(GemmBuilder):
    def __init__(
        self, operands: GemmOperands, body: BodyBuilder, tile: Tile, blocking: Blocking
    ) -> None:
        super().__init__(operands, body, tile, blocking)
        are_bytes = operands.weights.indexed.dtype.bytes == 1
        unroll, self.row_panels = (BYTE_UNROLL, BYTE_PANELS) if are_bytes else (UNROLL, ROW_PANELS)
        self.unroll = math.gcd(self.run, unroll) if isinstance(self.run, int) else 1
        self.scaled = Scaled.of(self.op, body.analysis)
        self.weight = yielded(self.op.rhs)[0] if self.scaled is None else self.scaled.unscaled
        self.group = self.unroll if self.scaled is None else self.scaled.group
        self.groups = self.run // self.group
        most_groups = max(blocking.kc // self.group, 1)
        self.slices = maximum(ceildiv(self.groups, most_groups), 1)
        self.slice_size = most_groups * self.group * tile.panel
        self.dequantized = body.scratch.take(tile.dtype, self.slice_size * tile.span)
        self.scales = body.scratch.take(tile.dtype, most_groups * tile.columns)

    @property
    def least_rows(self) -> int:
        """Each block of rows dequantises the weights again."""
        return 2 * self.tile.rows

    @contextmanager
    def steps(self, first: Dim) -> Iterator[list[Dim]]:
        """A loop over the group that starts at `first`, with several values of k in each turn."""
        with for_range(0, self.group // self.unroll) as turn:
            yield [first + turn * self.unroll + i for i in range(self.unroll)]

    def multiply(self, item: Item) -> None:
        if self.scaled is not None:
            zero = kernels.splat(Scalar.literal(0, self.tile.dtype), self.tile.columns)
            with for_range(0, item.rows.count) as row, for_range(0, item.panels.count) as panel:
                self.sums.store(zero, row * self.stride + panel * self.tile.columns)
        super().multiply(item)

    def multiply_row(self, item: Item) -> None:
        """The panels of a turn lie far apart, so that each stream of codes goes on in the next."""
        count, together = self.stored_panels(item, 0), self.row_panels * self.tile.span
        whole = opaque(count // together)
        with for_range(0, whole) as group:
            self.sum_panels(item, [group + whole * i for i in range(together)])
        with for_range(whole * together, count) as panel:
            self.sum_panels(item, [panel])

    def sum_panels(self, item: Item, panels: Sequence[Dim]) -> None:
        tile, width, scaled = self.tile.panel_wide(), self.tile.panel, self.scaled
        source = Pointer(self.table.load(0), tile.dtype)
        readers = [Dequantizer(self, item, panel) for panel in panels]

        def add_group(blocks: Sequence[Accumulators], first: Dim) -> None:
            with self.steps(first) as steps:
                for panel in panels:
                    self.prefetch_codes(item, panel, steps[0])
                for k in steps:
                    lhs = [source.load(k)]
                    for block, reader in zip(blocks, readers, strict=True):
                        block.add_product(lhs, [reader.row(self.weight, k)])

        def results(blocks: Sequence[Accumulators]) -> Iterator[tuple[Scalar, Pointer]]:
            for block, panel in zip(blocks, panels, strict=True):
                yield next(block.get_rows())[0], self.sums + panel * width

        if scaled is None:
            blocks = [Accumulators(tile, 1, width) for _ in panels]
            with for_range(0, self.groups) as number:
                add_group(blocks, number * self.group)
            for total, place in results(blocks):
                place.store(total)
            return
        with for_range(0, self.groups) as number:
            for reader in readers:
                reader.load_zero_points(self.weight, number * self.group)
            blocks = [Accumulators(tile, 1, width) for _ in panels]
            add_group(blocks, number * self.group)
            for (total, place), reader in zip(results(blocks), readers, strict=True):
                scale = reader.row(scaled.scale, number * self.group)
                place.store(fma(total, scale, place.load(0, width)))

    def prefetch_codes(self, item: Item, panel: Dim, k: Dim) -> None:
        """Prefetch as many codes as a turn from `k` reads, further on in the panel's stream."""
        load = self.operands.weights
        rows = dims.bounds(shape_of(load.source)[-2])[1] / max(dims.bounds(self.run)[1], 1)
        size = math.ceil(rows * self.unroll * self.tile.panel * load.indexed.dtype.bytes)
        self.prefetch_panel(load, item, panel, k, PREFETCH_BYTES, size)

    def dequantize_slice(self, item: Item, panel: Dim, groups: Share, parts: Dim) -> None:
        width = self.tile.panel
        with for_range(0, parts) as part, for_range(0, groups.count) as number:
            reader = Dequantizer(self, item, panel * self.tile.span + part)
            first = opaque(groups.start + number) * self.group
            if self.scaled is not None:
                reader.load_zero_points(self.weight, first)
                scales = reader.row(self.scaled.scale, first)
                self.scales.store(scales, number * self.tile.columns + part * width)
            rows = self.dequantized + (part * self.slice_size + number * self.group * width)
            with self.steps(first) as steps:
                for k in steps:
                    rows.store(reader.row(self.weight, k), (k - first) * width)

    def next_codes(self, item: Item, panel: Dim, groups: Share) -> Pointer:
        """Where the next slice's codes start: in the next panel, or further along the first."""
        is_last = dims.le(item.panels.count, panel + 1)
        column = opaque((1 - is_last) * (panel + 1)) * self.tile.columns
        group = opaque((groups.start + is_last * groups.count) % maximum(self.groups, 1))
        self.enter(item, 0, column, [group * self.group])
        return self.address(self.operands.weights).holding(self.tile.dtype)

    def multiply_rows(self, item: Item) -> None:
        span, is_scaled = self.tile.span, self.scaled is not None
        with for_range(0, self.slices) as number, for_range(0, item.panels.count) as panel:
            groups = Share.of(self.groups, self.slices, number)
            parts = 1 if span == 1 else minimum(self.stored_panels(item, panel), span)
            self.dequantize_slice(item, panel, groups, parts)
            product = PanelProduct(
                table=self.table,
                table_stride=self.mc,
                rows=item.rows.count,
                taps=groups.count if is_scaled else 1,
                start=groups.start * self.group,
                run=self.group if is_scaled else groups.count * self.group,
                panel=self.dequantized,
                next_panel=self.next_codes(item, panel, groups),
                next_inputs=self.dequantized,
                next_input_bytes=0,
                sums=self.sums + panel * self.tile.columns,
                sums_stride=self.stride,
                resumes=number,
                gap=None if span == 1 else (parts - 1) * self.slice_size,
                scales=self.scales if is_scaled else None,
            )
            multiply_panel(self.body.frame.unit, self.tile, product)
