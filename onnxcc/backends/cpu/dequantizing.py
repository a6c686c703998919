"""The GEMM schedule for weights that are dequantised on the fly, as from codes and scales.

Several rows share that work: a slice of a panel is dequantised into scratch memory for the
micro-kernel. A GEMV dequantises in registers. Both take the terms in the same order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from onnxcc.backends.common import accesses
from onnxcc.backends.common.bodies import BodyBuilder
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
from onnxcc.dialects import scalar
from onnxcc.dialects.base import yielded
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.kernels import Pointer, for_range, opaque
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.dims import Dim, Shape, ceildiv, maximum, minimum
from onnxcc.lowering.provider import Frame, Work

UNROLL = 8
"""Eight 4-bit codes share a word, which is then loaded once and shifted by constants."""
SLICE_BYTES = 16 << 10
"""A dequantised slice stays in the first-level cache."""
ROW_PANELS = 2
"""Enough accumulators to hide the latency of adding, yet registers are left for dequantising."""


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


class DequantizingBuilder(GemmBuilder):
    def __init__(
        self, operands: GemmOperands, body: BodyBuilder, tile: Tile, blocking: Blocking
    ) -> None:
        super().__init__(operands, body, tile, blocking)
        self.unroll = math.gcd(self.run, UNROLL) if isinstance(self.run, int) else 1
        self.steps = self.run // self.unroll
        most_steps = blocking.kc // self.unroll
        self.slices = maximum(ceildiv(self.steps, most_steps), 1)
        self.slice_size = most_steps * self.unroll * tile.panel
        self.dequantized = body.scratch.take(tile.dtype, self.slice_size * tile.span)

    @property
    def least_rows(self) -> int:
        """Each block of rows dequantises the weights again."""
        return 2 * self.tile.rows

    def dequantizer(self, item: Item, panel: Dim) -> Callable[[Dim], Scalar]:
        """Gives row k of a stored panel as one vector. What several rows read is loaded once."""
        body, width = self.body, self.tile.panel
        loaded: dict[tuple[scalar.LoadOp, Shape], Scalar] = {}

        def dequantize(k: Dim) -> Scalar:
            def build(lane: Dim) -> None:
                self.enter(item, 0, panel * width + lane, [k])
                for op in accesses.steps(self.op.rhs):
                    if not isinstance(op, scalar.LoadOp):
                        body.step(op)
                        continue
                    if (key := (op, tuple(body.resolve(op)))) not in loaded:
                        loaded[key] = body.source(op).load(key[1], body.lanes)
                    body.values[op.result] = loaded[key]

            body.vector_loop(width, width, build)
            return kernels.splat(body.value(yielded(self.op.rhs)[0]), width)

        return dequantize

    def multiply_row(self, item: Item) -> None:
        count, together = self.stored_panels(item, 0), ROW_PANELS * self.tile.span
        whole = opaque(count // together)
        with for_range(0, whole) as group:
            self.sum_panels(item, [group * together + i for i in range(together)])
        with for_range(whole * together, count) as panel:
            self.sum_panels(item, [panel])

    def sum_panels(self, item: Item, panels: Sequence[Dim]) -> None:
        tile, width = self.tile.panel_wide(), self.tile.panel
        source = Pointer(self.table.load(0), tile.dtype)
        blocks = [Accumulators(tile, 1, width) for _ in panels]
        with for_range(0, self.steps) as step:
            dequantizers = [self.dequantizer(item, panel) for panel in panels]
            for k in (step * self.unroll + i for i in range(self.unroll)):
                lhs = [source.load(k)]
                for block, dequantize in zip(blocks, dequantizers, strict=True):
                    block.add_product(lhs, [dequantize(k)])
        for block, panel in zip(blocks, panels, strict=True):
            [[results]] = block.get_rows()
            self.sums.store(results, panel * width)

    def multiply_rows(self, item: Item) -> None:
        width, span = self.tile.panel, self.tile.span
        with for_range(0, self.slices) as number, for_range(0, item.panels.count) as panel:
            steps = Share.of(self.steps, self.slices, number)
            parts = 1 if span == 1 else minimum(self.stored_panels(item, panel), span)
            with for_range(0, parts) as part, for_range(0, steps.count) as step:
                dequantize, first = (
                    self.dequantizer(item, panel * span + part),
                    opaque(steps.start + step),
                )
                for i in range(self.unroll):
                    row = dequantize(first * self.unroll + i)
                    self.dequantized.store(
                        row, part * self.slice_size + (step * self.unroll + i) * width
                    )
            product = PanelProduct(
                table=self.table,
                table_stride=self.mc,
                rows=item.rows.count,
                taps=1,
                start=steps.start * self.unroll,
                run=steps.count * self.unroll,
                panel=self.dequantized,
                next_panel=self.dequantized,
                next_inputs=self.dequantized,
                next_input_bytes=0,
                sums=self.sums + panel * self.tile.columns,
                sums_stride=self.stride,
                resumes=number,
                gap=None if span == 1 else (parts - 1) * self.slice_size,
            )
            multiply_panel(self.body.frame.unit, self.tile, product)
