"""Flash attention (Dao et al., 2022), with an online softmax.

A work item is a block of rows. For each block of keys, it multiplies with the GEMM micro-kernel and
folds the scores into its accumulators, so the scores never leave the cache.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from onnxcc.backends.common.attention import softmax, split_keys
from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.backends.common.operations import lower_function
from onnxcc.backends.common.schedules import OtherKind, Schedule, Subject
from onnxcc.backends.cpu.attention.blocks import Blocks, Item
from onnxcc.backends.cpu.attention.hidden import is_hidden, query_bound
from onnxcc.backends.cpu.gemm import Share
from onnxcc.backends.cpu.loops import grain, items
from onnxcc.backends.cpu.tiles import Tile
from onnxcc.dialects import dims
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.arithmetic import equal, select
from onnxcc.dialects.builders.kernels import Cell, for_range, opaque, when
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import THREADS, Dim, ceildiv
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.structured import AttentionOp
from onnxcc.lowering.provider import Frame, Unsuitable, Work

BLOCK_ROWS, BLOCK_KEYS, KEYS_PER_PART = 144, 128, 256
BLOCK_BYTES = 512 << 10
"""The second-level cache that such a block needs."""
REGISTERS_PER_VECTOR = 8
"""An exponential is a long dependency chain, so as many run at once as there is room for."""
FEWEST_SHARED_ROWS = 32
"""Each block of rows packs the keys again, so blocks are smaller only if a thread would be idle."""
ASSUMED_PEAK = -4096.0
"""A row's highest score is assumed to reach this, so that keys before a window can be skipped."""


@dataclass(frozen=True)
class FlashAttention(Schedule):
    name = "cpu.flash_attention"

    mc: int
    """The most rows of a work item."""
    kc: int
    """How many keys it takes at a time, or 0 for all at once."""
    keys_per_part: int
    """The most keys of a work item, if there are few rows. With 0 the keys are never split."""

    @classmethod
    def default(cls, subject: Subject) -> Self:
        if not isinstance(op := subject.op, AttentionOp):
            raise OtherKind("it is no loop.attention")
        if not softmax.is_online(op):
            return cls(BLOCK_ROWS, kc=0, keys_per_part=0)
        # Larger blocks pack and rescale less often, but a mask hides fewer of them whole.
        factor = 1 if softmax.can_hide_keys(op) else max(subject.target.l2_bytes // BLOCK_BYTES, 1)
        return cls(factor * BLOCK_ROWS, factor * BLOCK_KEYS, KEYS_PER_PART)

    def check(self, subject: Subject) -> None:
        op = subject.op
        assert isinstance(op, AttentionOp)
        self.require("mc", range(1, 1025))
        self.require("kc", range(0, 4097, Tile.of(subject.target, op.dtype).columns))
        self.require("keys_per_part", range(2**20 + 1))
        if (self.kc or self.keys_per_part) and not softmax.is_online(op):
            raise Unsuitable("it uses its final probabilities, so kc and keys_per_part must be 0")
        if op.workspace:
            raise Unsuitable("it has a workspace, which only carrying out a schedule may add")

    def build(self, subject: Subject, frame: Frame) -> Work:
        assert isinstance(subject.op, AttentionOp)
        return FlashBuilder(self, subject.op, subject.builder(frame)).share()


class FlashBuilder(Blocks):
    row_unit = 1
    """The rows of an item are a multiple of this."""

    def __init__(self, schedule: FlashAttention, op: AttentionOp, body: BodyBuilder) -> None:
        [keys], self.is_online = op.sizes("key"), softmax.is_online(op)
        is_one_block = not schedule.kc or dims.surely_le(keys, schedule.kc)
        rows = int(min(schedule.mc, max(dims.bounds(op.rows)[1], 1)))  # no scratch for more
        super().__init__(op, body, rows, keys if is_one_block else schedule.kc)
        self.skips_blocks = not is_one_block and softmax.can_hide_keys(op)
        self.keys_per_part = schedule.keys_per_part
        self.is_split = split_keys.is_split(op, self.keys_per_part) if op.workspace else 0

    def row_blocks(self) -> Dim:
        rows, heads = self.op.rows, dims.maximum(dims.product(self.op.sizes("batch")), 1)
        blocks = ceildiv(rows, self.mc)
        for per_thread, least_rows in ((2, FEWEST_SHARED_ROWS), (1, self.tile.rows)):
            wanted = ceildiv(per_thread * THREADS.dim, heads)
            blocks = dims.maximum(blocks, dims.minimum(wanted, rows // least_rows))
        return blocks

    def share(self) -> Work:
        """Build the kernel, whose items the threads share."""
        op, batch, blocks = self.op, self.op.sizes("batch"), self.row_blocks()
        parts = dims.select(self.is_split, ceildiv(self.keys, self.keys_per_part), 1)
        with items(self.body.frame, [*batch, opaque(blocks), opaque(parts)]) as (
            *outer,
            block,
            part,
        ):
            keys = Share.of(self.keys, parts, part)
            unit = self.row_unit
            units = Share.of(op.rows // unit, blocks, block)
            item = Item(outer, Share(units.start * unit, units.count * unit), keys)
            self.load_queries(item)
            self.fold_keys(item)
            if self.is_split != 1:
                with when(equal(integer(self.is_split), 0)):
                    self.finish(item)
            if self.is_split != 0:
                with when(equal(integer(self.is_split), 1)):
                    self.leave_partials(item, part)
        count = dims.product(batch) * blocks * parts
        cost = (op.rows + self.lanes) * self.keys * (self.depth + self.columns) // 4
        per_item = cost // dims.maximum(blocks * parts, 1)
        return Work(count, grain(per_item), self.body.scratch.bytes)

    def fold_keys(self, item: Item) -> None:
        """A skipped block is one whose every probability is exactly 0, so no bit changes.

        If a row's highest score stays below the one assumed, the item starts again without that.
        """
        if not self.skips_blocks:
            self.over_blocks(item, lambda keys: self.fold_block(item, keys))
            return
        reach, assumed = query_bound(self, item), Cell.holding(self.number(ASSUMED_PEAK))
        is_pending = Cell.holding(Scalar.literal(True, DType.BOOL))
        with kernels.while_true(is_pending.get):
            has_skipped = Cell.holding(Scalar.literal(False, DType.BOOL))

            def fold_unless_hidden(keys: Share) -> None:
                with when(is_hidden(self, item, keys, reach, assumed.get())):
                    has_skipped.set(assumed.get() > -math.inf)
                with kernels.otherwise():
                    self.fold_block(item, keys)

            self.over_blocks(item, fold_unless_hidden)
            falls_short = Cell.holding(Scalar.literal(False, DType.BOOL))
            with when(has_skipped.get()), for_range(0, item.rows.count) as row:
                falls_short.set(falls_short.get() | (self.highest.load([row], None) < ASSUMED_PEAK))
            is_pending.set(falls_short.get())
            assumed.set(self.number(-math.inf))

    def over_blocks(self, item: Item, fold: Callable[[Share], None]) -> None:
        with for_range(0, item.rows.count) as row:
            self.highest.store(self.number(-math.inf), [row], None)
            self.totals.store(self.number(0), [row], None)
            self.clear(
                self.accumulators.pointer + row * self.accumulators.shape[1],
                self.padded(self.columns),
            )
        with for_range(0, ceildiv(item.keys.count, dims.maximum(self.kc, 1))) as block:
            start = opaque(item.keys.start + block * self.kc)
            fold(Share(start, opaque(dims.clamp(item.keys.end - start, 0, self.kc))))

    def fold_block(self, item: Item, keys: Share) -> None:
        self.multiply_keys(item, keys)
        self.apply_scores(item, keys)
        self.exponentiate(item, keys)
        self.multiply_values(item, keys)

    def multiply_keys(self, item: Item, keys: Share) -> None:
        self.pack_keys(item, keys)
        self.multiply(item, self.queries, self.key_panels, self.depth, keys.count, self.scores)

    def multiply_values(self, item: Item, keys: Share) -> None:
        self.pack_values(item, keys)
        self.multiply(
            item, self.scores, self.value_panels, keys.count, self.columns, self.accumulators
        )

    def apply_scores(self, item: Item, keys: Share) -> None:
        """Turn the dot products into scores, and raise each row's highest."""
        body = self.body
        with for_range(0, item.rows.count) as row:
            self.previous.store(old := self.highest.load([row], None), [row], None)
            peak = Cell.holding(old, self.lanes)

            def score(key: Dim) -> Scalar:
                product = self.scores.load([row, key], body.lanes)
                [value] = self.run(self.op.score, item, row, product, key=keys.start + key)
                self.scores.store(value, [row, key], body.lanes)
                return value

            self.folded(keys.count, softmax.higher, peak, score)
            self.highest.store(kernels.combine_lanes(peak.get(), softmax.higher), [row], None)

    def decay(self, x: Scalar) -> Scalar:
        return lower_function("decay", [x], self.op.dtype, self.body.target)

    def exponentiate(self, item: Item, keys: Share) -> None:
        """Turn the scores into weights, and bring what the row has summed so far to their scale."""
        body, op = self.body, self.op
        vectors = body.target.vector_registers // REGISTERS_PER_VECTOR

        def rescaling(row: Dim) -> None:
            old, new = (x.load([row], body.lanes) for x in (self.previous, self.highest))
            self.previous.store(softmax.rescaling(old, new, self.decay), [row], body.lanes)

        def weigh(row: Dim, key: Dim, share: Scalar) -> None:
            [weight] = self.run(op.probability, item, row, share, key=keys.start + key)
            self.scores.store(weight, [row, key], body.lanes)

        self.along(item.rows.count, rescaling)
        with for_range(0, item.rows.count) as row:
            highest, factor = (x.load([row], None) for x in (self.highest, self.previous))
            shift = select(equal(highest, -math.inf), 0, highest)
            total = Cell.holding(self.number(0), self.lanes)

            def exponential(key: Dim) -> Scalar:
                power = self.decay(self.scores.load([row, key], body.lanes) - shift)
                if self.is_online:
                    weigh(row, key, power)
                else:
                    self.scores.store(power, [row, key], body.lanes)
                return power

            self.folded(keys.count, operator.add, total, exponential, vectors)
            whole = kernels.combine_lanes(total.get(), operator.add)
            self.totals.store(self.totals.load([row], None) * factor + whole, [row], None)
            if self.is_online:
                sums = self.accumulators.pointer + row * self.accumulators.shape[1]
                with for_range(0, self.columns, self.lanes) as n:
                    sums.store(sums.load(n, self.lanes) * factor, n)
            else:
                scale = softmax.inverse_total(op, whole)
                self.along(
                    keys.count,
                    lambda j: weigh(row, j, self.scores.load([row, j], body.lanes) * scale),
                )

    def finish(self, item: Item) -> None:
        op = self.op
        with for_range(0, item.rows.count) as row:
            total = self.totals.load([row], None)

            def element(n: Dim) -> None:
                result = self.accumulators.load([row, n], self.body.lanes)
                if self.is_online:
                    weigh = lambda share: self.run(op.probability, item, row, share)[0]  # noqa: E731
                    result = softmax.normalized(op, result, total, weigh)
                self.run(op.epilogue, item, row, result, n=n)

            self.along(self.columns, element)

    def leave_partials(self, item: Item, part: Dim) -> None:
        body, partials = self.body, self.body.buffers[self.op.workspace[0]]
        with for_range(0, item.rows.count) as row:

            def leave(field: Dim, value: Scalar) -> None:
                partials.store(value, [*item.batch, part, item.rows.start + row, field], body.lanes)

            self.along(
                self.columns, lambda n: leave(n, self.accumulators.load([row, n], body.lanes))
            )
            leave(self.columns, self.highest.load([row], None))
            leave(self.columns + 1, self.totals.load([row], None))
