"""Flash attention for a decoding step, which has so few rows that it runs at the speed of memory.

Keys and values are multiplied where they lie, since packing would cost more than the products. The
pass over the keys prefetches their values, and the pass over those the next keys.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from xdsl.ir import Region

from onnxcc.backends.common.accesses import is_direct
from onnxcc.backends.common.attention import softmax, split_keys
from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.backends.common.memory import CACHE_LINE
from onnxcc.backends.common.schedules import OtherKind, Schedule, Subject
from onnxcc.backends.cpu.attention.blocks import Item
from onnxcc.backends.cpu.attention.flash import KEYS_PER_PART, FlashAttention, FlashBuilder
from onnxcc.backends.cpu.gemm import Share
from onnxcc.dialects import dims, scalar
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.arithmetic import fma
from onnxcc.dialects.builders.kernels import Cell, for_range
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.structured import AttentionOp
from onnxcc.lowering.provider import Frame, Work

BLOCK_KEYS = 64
TILE_ROWS = 4
SPARE_REGISTERS = 4
LONGEST_ROW = 512
"""The loop along a key is unrolled."""


@dataclass(frozen=True)
class DecodingAttention(Schedule):
    name = "cpu.decoding_attention"

    kc: int
    """How many keys it takes at a time."""
    keys_per_part: int
    """The most keys of a work item. With 0 the keys are never split."""

    @classmethod
    def default(cls, subject: Subject) -> Self:
        if not isinstance(op := subject.op, AttentionOp) or not softmax.is_online(op):
            raise OtherKind("it is no loop.attention with an online softmax")
        lanes = subject.target.lanes(op.dtype)
        if any(size not in range(lanes, LONGEST_ROW + 1, lanes) for size in op.sizes("n", "depth")):
            raise OtherKind(f"its keys and values are not whole vectors of up to {LONGEST_ROW}")
        if not (_row_load(subject, op.key, "depth") and _row_load(subject, op.value, "n")):
            raise OtherKind("its keys and values are not stored row by row")
        if _heads(op) > split_keys.MOST_ROWS:
            raise OtherKind(f"it has more than {split_keys.MOST_ROWS} rows")
        return cls(BLOCK_KEYS, KEYS_PER_PART)

    @classmethod
    def proposals(cls, subject: Subject) -> Iterator[tuple[Dim, Self]]:
        schedule, op = cls.default(subject), subject.op
        assert isinstance(op, AttentionOp)
        if split_keys.has_cache(op):
            yield dims.le(op.rows, max(_heads(op), TILE_ROWS)), schedule

    def check(self, subject: Subject) -> None:
        assert isinstance(subject.op, AttentionOp)
        self._as_flash(subject.op).check(subject)
        self.require("kc", range(1, 4097))

    def _as_flash(self, op: AttentionOp) -> FlashAttention:
        return FlashAttention(max(_heads(op), TILE_ROWS), self.kc, self.keys_per_part)

    def build(self, subject: Subject, frame: Frame) -> Work:
        assert isinstance(subject.op, AttentionOp)
        return DecodingBuilder(self._as_flash(subject.op), subject, subject.builder(frame)).share()


def _heads(op: AttentionOp) -> int:
    """The rows that every run has: the query heads that share these keys."""
    return max(math.prod(size for size in op.sizes("m") if isinstance(size, int)), 1)


def _row_load(subject: Subject, region: Region, kind: str) -> scalar.LoadOp | None:
    """The load of the region's elements, if those are contiguous along the axis `kind`."""
    op, analysis = subject.op, subject.analysis
    assert isinstance(op, AttentionOp)
    axis = analysis.iterators[op][op.axes(kind)[0]]
    loads = (x for x in region.block.ops if isinstance(x, scalar.LoadOp) and is_direct(x))
    return next((x for x in loads if dims.stride(analysis.address(x), axis) == 1), None)


class DecodingBuilder(FlashBuilder):
    def __init__(self, schedule: FlashAttention, subject: Subject, body: BodyBuilder) -> None:
        op = subject.op
        assert isinstance(op, AttentionOp)
        super().__init__(schedule, op, body)
        self.subject, self.skips_blocks = subject, False
        self.row_unit = _heads(op)
        self.height = max(rows for rows in range(1, TILE_ROWS + 1) if self.row_unit % rows == 0)
        self.partial_sums = self.scratch(self.height, self.kc, self.lanes)

    def row_blocks(self) -> Dim:
        return dims.ceildiv(self.op.rows // self.row_unit, self.mc // self.row_unit)

    def vector(self, region: Region, item: Item, key: Dim, kind: str, start: Dim) -> Scalar:
        found: list[Scalar] = []
        self.along(
            self.lanes,
            lambda i: found.extend(self.run(region, item, 0, key=key, **{kind: start + i})),
        )
        return kernels.splat(found[0], self.lanes)

    def prefetch(self, region: Region, item: Item, key: Dim, kind: str, part: range) -> None:
        load = _row_load(self.subject, region, kind)
        assert load is not None
        self.body.bind_axes(self.op, self.op.index(batch=item.batch, key=[key]))
        row = self.body.source(load).pointer
        row += dims.linearize(self.body.resolve(load), load.indexed.shape)
        for start in part[:: CACHE_LINE // row.dtype.bytes]:
            (row + start).prefetch()

    def multiply_keys(self, item: Item, keys: Share) -> None:
        """Each dot product leaves a vector of partial sums, and those are added up side by side."""
        lanes, op, sums = self.lanes, self.op, self.partial_sums
        with for_range(0, item.rows.count, self.height) as first:
            rows = [self.queries.pointer + (first + i) * self.depth for i in range(self.height)]
            with for_range(0, keys.count) as key:
                self.prefetch(op.value, item, keys.start + key, "n", _span(self.columns))
                totals = [kernels.splat(self.number(0), lanes)] * self.height
                for d in _span(self.depth)[::lanes]:
                    vector = self.vector(op.key, item, keys.start + key, "depth", d)
                    pairs = zip(rows, totals, strict=True)
                    totals = [fma(row.load(d, lanes), vector, total) for row, total in pairs]
                for i, total in enumerate(totals):
                    sums.pointer.store(total, (i * self.kc + key) * lanes)
            with for_range(0, self.height) as row, for_range(0, keys.count, lanes) as key:
                square = sums.pointer + (row * self.kc + key) * lanes
                scores = kernels.sum_each([square.load(j * lanes, lanes) for j in range(lanes)])
                self.scores.pointer.store(scores, (first + row) * self.scores.shape[1] + key)

    def multiply_values(self, item: Item, keys: Share) -> None:
        lanes, op, stride = self.lanes, self.op, self.accumulators.shape[1]
        registers = self.body.target.vector_registers - SPARE_REGISTERS
        width = lanes << (registers // self.height).bit_length() - 1
        with for_range(0, item.rows.count, self.height) as first:
            rows = [self.accumulators.pointer + (first + i) * stride for i in range(self.height)]
            for start in _span(self.columns)[::width]:
                part = _span(self.columns)[start : start + width]
                cells = [[Cell.holding(row.load(n, lanes)) for n in part[::lanes]] for row in rows]
                with for_range(0, keys.count) as key:
                    next_key = keys.end + key
                    self.prefetch(
                        op.key, item, next_key, "depth", _span(self.depth)[part.start : part.stop]
                    )
                    weights = [self.scores.load([first + i, key], None) for i in range(self.height)]
                    for j, n in enumerate(part[::lanes]):
                        vector = self.vector(op.value, item, keys.start + key, "n", n)
                        for weight, own in zip(weights, cells, strict=True):
                            own[j].set(fma(weight, vector, own[j].get()))
                for row, own in zip(rows, cells, strict=True):
                    for n, cell in zip(part[::lanes], own, strict=True):
                        row.store(cell.get(), n)


def _span(size: Dim) -> range:
    assert isinstance(size, int)
    return range(size)
