"""The GEMV schedule: one row times a matrix, which runs at the speed of memory.

It streams several panels at once, and decodes quantised weights in registers. The GEMM schedules
take the same path for a block that turns out to have one row.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from onnxcc.backends.common.schedules import Schedule, Subject
from onnxcc.backends.cpu.dequantizing import UNROLL, DequantizingBuilder
from onnxcc.backends.cpu.gemm import PANELS, Blocking, GemmBuilder, check_nc, find_gemm
from onnxcc.dialects.dims import Dim
from onnxcc.lowering.provider import Frame, Work


@dataclass(frozen=True)
class Gemv(Schedule):
    name = "cpu.gemv"

    nc: int
    """The most columns of a work item."""
    instruction: str
    """A row of the table of matrix instructions, and a tile of one row: `fma.1x16`."""

    @classmethod
    def default(cls, subject: Subject) -> Self:
        tile = find_gemm(subject)[1].for_gemv()
        return cls(PANELS * tile.columns, tile.name)

    @classmethod
    def proposals(cls, subject: Subject) -> Iterator[tuple[Dim, Self]]:
        if find_gemm(subject)[0].rows == 1:
            yield from super().proposals(subject)

    def check(self, subject: Subject) -> None:
        operands, best = find_gemm(subject)
        tiles = [best] if operands.is_dequantized else operands.tiles(subject.target)
        self.require("instruction", dict.fromkeys(tile.for_gemv().name for tile in tiles))
        check_nc(self, best)

    def build(self, subject: Subject, frame: Frame) -> Work:
        operands, tile = find_gemm(subject, self.instruction)
        builder = DequantizingBuilder if operands.is_dequantized else GemmBuilder
        blocking = Blocking(mc=1, nc=self.nc, kc=UNROLL)  # a single row has no slices of k
        return builder(operands, subject.builder(frame), tile, blocking).share()
