"""The integer GEMM for block-quantised weights, where the model lets the lhs be rounded to int8.

A work item first rounds its rows, with a scale for each block along k. A block of codes and one of
a row then make an exact integer dot product, which is scaled and added to the float accumulator.
Codes are unpacked in registers. A GEMV is a tile of one row, and gives the same bits.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from xdsl.ir import SSAValue

from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.backends.common.codes import PackedCodes
from onnxcc.backends.common.schedules import OtherKind, Schedule, Subject
from onnxcc.backends.cpu.dequantizing import Dequantizer
from onnxcc.backends.cpu.gemm import (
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
from onnxcc.backends.cpu.tiles import split
from onnxcc.backends.targets.matrix_instructions import MatrixInstruction
from onnxcc.dialects import dims
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.arithmetic import apply, fma, maximum
from onnxcc.dialects.builders.kernels import Cell, Pointer, for_range, opaque
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.dims import THREADS, Dim, ceildiv
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.structured import ContractOp
from onnxcc.lowering.provider import Frame, Work

F32, I32 = DType.F32, DType.I32
BLOCKS = (32, 16)
"""How many values share a scale. With more, the sums of `vpmaddubsw` would leave 16 bits."""
LARGEST_CODE = 127
LEAST_PEAK = 1e-36
"""A block's largest magnitude counts as at least this, so that its inverse is finite."""
ROUNDER = 1.5 * 2**23
"""Adding this rounds a float to an integer, which is then the low bits of the sum."""
FEWEST_SHARED_COLUMNS = 512
"""Each block of columns rounds the rows again, which a narrower one would not repay."""
FEWEST_SHARED_ROWS = 16
"""Each block of rows streams all the weights, so a smaller one would wait for memory."""
GEMV_PREFETCH_BYTES = 4096
"""One stream that is fetched this far ahead is faster than several that are not."""
LEAST_ITEM_BYTES = 256 << 10
"""A GEMV's items are no smaller unless a thread would be idle, since each starts a cold stream."""


@dataclass(frozen=True)
class BlockProduct:
    """What makes a contraction one of int8 blocks."""

    codes: PackedCodes
    block: int
    instruction: MatrixInstruction

    @staticmethod
    def of(subject: Subject) -> BlockProduct:
        op = subject.op
        if not isinstance(op, ContractOp) or op.int8_blocks is None:
            raise OtherKind("it is no loop.contract with int8_blocks")
        if not find_gemm(subject)[0].is_dequantized or op.dtype is not F32:
            raise OtherKind("the rhs is not quantised")
        if (codes := PackedCodes.of(op, subject.analysis)) is None:
            raise OtherKind("the rhs is not whole blocks of integer codes")
        most = math.gcd(codes.group, op.int8_blocks.data)
        if (block := next((size for size in BLOCKS if most % size == 0), None)) is None:
            raise OtherKind(f"its blocks are no multiple of {BLOCKS[-1]}")
        for row in subject.target.instructions:
            if row.intrinsic and _multiplies(row, codes.field.mask, block):
                return BlockProduct(codes, block, row)
        raise OtherKind(f"no instruction multiplies bytes by codes of {codes.bits} bits")

    @property
    def record(self) -> int:
        """The words of a rounded block: its bytes, its scale, and the sum of its bytes."""
        return self.block // 4 + 2


def _multiplies(row: MatrixInstruction, largest: int, block: int) -> bool:
    """Whether the instruction sums a block's bytes times codes of up to `largest` exactly."""
    if (row.m, row.k, row.types[1]) != (1, 4, DType.I8) or largest > row.types[0].limits[1]:
        return False
    pairs = row.partial_sums
    return pairs is None or block // 2 * largest * LARGEST_CODE <= pairs.limits[1]


@dataclass(frozen=True)
class BlockGemm(Schedule):
    name = "cpu.block_gemm"

    mc: int
    """The most rows of a work item."""
    nc: int
    """How many columns it accumulates before the epilogue takes them."""
    instruction: str
    """A row of the table of matrix instructions, and the register tile: `vpdpbusd.8x32`."""

    @classmethod
    def default(cls, subject: Subject) -> Self:
        product, (operands, tile) = BlockProduct.of(subject), find_gemm(subject)
        row_bytes = int(dims.bounds(operands.run)[1]) // product.block * product.record * 4
        height = 1 << tile.rows.bit_length() - 1
        cached = subject.target.l2_bytes // 2 // row_bytes // height * height
        mc = min(max(cached, FEWEST_SHARED_ROWS), ROWS, max(int(dims.bounds(operands.rows)[1]), 1))
        return cls(mc, PANELS * tile.columns, f"{product.instruction.name}.{height}x{tile.columns}")

    def check(self, subject: Subject) -> None:
        product, tile = BlockProduct.of(subject), find_gemm(subject)[1]
        self.require("mc", MC_RANGE)
        check_nc(self, tile)
        names = [f"{product.instruction.name}.{rows}x{tile.columns}" for rows in (1, 2, 4, 8)]
        self.require("instruction", names)

    def build(self, subject: Subject, frame: Frame) -> Work:
        return BlockBuilder(self, subject, subject.builder(frame)).share()


class BlockBuilder(GemmBuilder):
    def __init__(self, schedule: BlockGemm, subject: Subject, body: BodyBuilder) -> None:
        operands, tile = find_gemm(subject)
        super().__init__(operands, body, tile, Blocking(schedule.mc, schedule.nc, kc=1))
        self.product = BlockProduct.of(subject)
        self.height = int(schedule.instruction.partition(".")[2].partition("x")[0])
        self.k_blocks = self.run // self.product.block
        self.row_words = self.k_blocks * self.product.record
        self.rounded = body.scratch.take(I32, self.mc * self.row_words)

    @property
    def panel_bytes(self) -> Dim:
        return self.run * self.product.codes.bits // 8 * self.tile.columns

    def blocks(self) -> list[Dim]:
        """Wide matrices are split by columns first, then all by rows, then by columns again."""
        batch, threads = self.op.sizes("batch"), THREADS.dim
        work = self.panels * self.panel_bytes * ceildiv(self.rows, self.height)
        per_thread = dims.clamp(work // (LEAST_ITEM_BYTES * threads), 1, self.items_per_thread)
        wanted = ceildiv(per_thread * threads, dims.maximum(dims.product(batch), 1))
        wide = dims.maximum(self.extents[-1] // FEWEST_SHARED_COLUMNS, 1)
        shared = dims.minimum(ceildiv(wanted, wide), self.rows // FEWEST_SHARED_ROWS)
        rows = dims.maximum(ceildiv(self.rows, self.mc), shared)
        return [*batch, rows, dims.minimum(ceildiv(wanted, dims.maximum(rows, 1)), self.panels)]

    def build_item(self, item: Item) -> None:
        with for_range(0, item.rows.count) as row:
            source = self.input_run(item, row, ())
            with for_range(0, self.k_blocks) as block:
                self.round(source + block * self.product.block, self.record(row, block))
        with for_range(0, item.panels.count, self.most_panels) as first:
            count = opaque(dims.clamp(item.panels.count - first, 0, self.most_panels))
            part = Item(item.batch, item.rows, Share(opaque(item.panels.start + first), count))
            self.multiply(part)
            self.finish(part)

    def record(self, row: Dim, block: Dim) -> Pointer:
        return self.rounded + (row * self.row_words + block * self.product.record)

    def round(self, source: Pointer, record: Pointer) -> None:
        """Round a block symmetrically. One with a NaN or an infinity gets a scale of NaN."""
        size, fields = self.product.block, 8 // self.product.codes.bits
        values = source.load(0, size)
        # As integers, magnitudes keep their order, and NaN is the largest.
        peak = kernels.combine_lanes(abs(values).bitcast(I32), maximum).bitcast(F32)
        peak = maximum(peak, LEAST_PEAK)
        rounded = fma(values, kernels.splat(LARGEST_CODE / peak, size), ROUNDER).bitcast(I32)
        codes = rounded - Scalar.literal(ROUNDER, F32).bitcast(I32)
        # A mask picks the same field from each byte of a word of codes, so the bytes follow suit.
        words = range(0, size, 4 * fields)
        order = [w + i * fields + field for w in words for field in range(fields) for i in range(4)]
        record.holding(DType.I8).store(kernels.shuffle([rounded.cast(DType.I8)], order))
        record.holding(F32).store(peak * (1 / LARGEST_CODE) + (peak - peak), size // 4)
        total = -kernels.combine_lanes(codes, operator.add)
        if (zero_point := self.product.codes.zero_point) is None:
            record.holding(F32).store(total.cast(F32), size // 4 + 1)
        else:
            record.store(total * zero_point, size // 4 + 1)

    def multiply(self, item: Item) -> None:
        """Tiles of the full height, and then of each lower power of two that the rest holds."""
        heights = [self.height >> i for i in range(self.height.bit_length())]
        with for_range(0, item.panels.count) as panel:
            done: Dim = 0
            for height in (x for x in heights if x <= self.mc):
                tiles = opaque((item.rows.count - done) // height)
                with for_range(0, tiles) as number:
                    self.multiply_tile(item, opaque(done + number * height), height, panel)
                done = opaque(done + tiles * height)

    def multiply_tile(self, item: Item, first: Dim, height: int, panel: Dim) -> None:
        tile, codes, size = self.tile, self.product.codes, self.product.block
        stored = [panel * tile.span]
        if tile.span > 1:  # a tile that lacks a second stored panel reads the first twice
            stored.append(opaque(stored[0] + dims.lt(1, self.stored_panels(item, panel))))
        zero = Scalar.literal(0, F32)
        totals = [[Cell.holding(zero, tile.lanes) for _ in range(2)] for _ in range(height)]
        with for_range(0, self.k_blocks) as block:
            records = [self.record(first, block) + i * self.row_words for i in range(height)]
            sums = self.dot_products(item, stored, records, block * size)
            scales = self.vectors(item, stored, codes.scale, block * size)
            if codes.zero_point is None:
                zero_points = self.vectors(item, stored, codes.field.zero_point, block * size)
            for record, cells, integers in zip(records, totals, sums, strict=True):
                scale, negated_sum = (record.holding(F32).load(size // 4 + i) for i in (0, 1))
                for i, (cell, whole) in enumerate(zip(cells, integers, strict=True)):
                    product = whole.cast(F32)
                    if codes.zero_point is None:
                        product = fma(zero_points[i], negated_sum, product)
                    cell.set(fma(product * scales[i], scale, cell.get()))
        for i, cells in enumerate(totals):
            row = self.sums + ((first + i) * self.stride + panel * tile.columns)
            tile.store_accumulators([cell.get() for cell in cells], row)

    def vectors(self, item: Item, stored: Sequence[Dim], value: SSAValue, k: Dim) -> list[Scalar]:
        """A value of the rhs region, for the columns of each accumulator."""
        rows = (Dequantizer(self, item, panel).row(value, k) for panel in stored)
        return [vector for row in rows for vector in split(row, self.tile.lanes)]

    def dot_products(
        self, item: Item, stored: Sequence[Dim], records: Sequence[Pointer], k: Dim
    ) -> list[list[Scalar]]:
        """The integer sums of one block. A zero point that all weights share is subtracted."""
        codes, instruction, lanes = self.product.codes, self.product.instruction, self.tile.lanes
        size, fields, zero = self.product.block, 8 // codes.bits, Scalar.literal(0, I32)
        has_pairs = instruction.partial_sums is not None
        starts = [zero if codes.zero_point is None else x.load(size // 4 + 1) for x in records]
        ahead = GEMV_PREFETCH_BYTES if len(records) == 1 else self.panel_bytes // self.tile.span
        sums = [[Cell.holding(zero if has_pairs else x, lanes) for _ in range(2)] for x in starts]

        def add_words(number: Dim) -> None:
            first = k + number * 4 * fields
            for panel in stored:
                self.prefetch_panel(
                    codes.load, item, panel, first, ahead, self.tile.panel * I32.bytes
                )
            words = self.vectors(item, stored, codes.field.word, first)
            for field in range(fields):
                weights = [_field(word, field, codes.bits) for word in words]
                for record, cells in zip(records, sums, strict=True):
                    values = kernels.splat(record.load(number * fields + field), lanes)
                    for cell, weight in zip(cells, weights, strict=True):
                        # Only the codes may be unsigned.
                        pair = (
                            (weight, values)
                            if instruction.types[0].is_unsigned
                            else (values, weight)
                        )
                        cell.set(
                            kernels.multiply_accumulate(
                                instruction.name, *pair, cell.get(), has_pairs
                            )
                        )

        if len(records) == 1:
            for number in range(size // (4 * fields)):
                add_words(number)
        else:
            with for_range(0, size // (4 * fields)) as step:
                add_words(step)
        if not has_pairs:
            return [[cell.get() for cell in cells] for cells in sums]
        return [
            [apply("dot2", cell.get(), 0x10001) + start for cell in cells]
            for cells, start in zip(sums, starts, strict=True)
        ]


def _field(words: Scalar, field: int, bits: int) -> Scalar:
    """One of the codes in each byte, as a byte."""
    return words if bits == 8 else (words >> field * bits) & ((1 << bits) - 1) * 0x01010101
