"""Builds the kernel of flash attention.

A block takes some rows of one head, and each warp 16 of those. Tiles of keys and values pass
through shared memory in stages. The scores, the online softmax and the sums stay in registers.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xdsl.ir import Region

from onnxcc.backends.common import storage
from onnxcc.backends.common.accesses import steps
from onnxcc.backends.common.attention import softmax, split_keys
from onnxcc.backends.common.schedules import Subject
from onnxcc.backends.cuda.attention import survey
from onnxcc.backends.cuda.attention.products import Products
from onnxcc.backends.cuda.attention.tiles import Layout, Operand, Tile, fill
from onnxcc.backends.cuda.fragments import (
    COLUMNS,
    QUAD,
    ROWS,
    Fragment,
    FragmentCell,
    column_of,
    reduce_quad,
    row_of,
)
from onnxcc.backends.cuda.teams import Team, TeamBuilder
from onnxcc.backends.targets.processors import Target
from onnxcc.dialects import dims
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.base import yielded
from onnxcc.dialects.builders import grids, kernels
from onnxcc.dialects.builders.arithmetic import equal, fma, maximum, minimum, select
from onnxcc.dialects.builders.kernels import Cell, for_range, opaque, when
from onnxcc.dialects.builders.scalars import Scalar, integer, within
from onnxcc.dialects.dims import Dim, Shape, ceildiv
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.grid import WARP
from onnxcc.dialects.structured import AttentionOp
from onnxcc.lowering.provider import Frame, GridWork

BRANCH_COLUMNS = 32


@dataclass(frozen=True)
class Plan:
    """How a schedule lays out attention in shared memory: the queries, the stages, any barriers."""

    operands: Sequence[Operand]
    stages: int
    keys_per_part: int
    queries: Layout
    keys: Layout
    values: Layout
    barrier_bytes: int = 0

    @property
    def stage_bytes(self) -> int:
        return self.keys.bytes + self.values.bytes

    @property
    def shared_bytes(self) -> int:
        return self.queries.bytes + self.stages * self.stage_bytes + self.barrier_bytes


@dataclass(frozen=True)
class Span:
    """The tiles of keys that a block takes, and the keys that no mask touches."""

    first_tile: Dim
    tiles: Dim
    unmasked_start: Dim
    unmasked_end: Dim


def _decay(x: Scalar) -> Scalar:
    return grids.native("exp2", x * math.log2(math.e))


def _higher(a: Scalar, b: Scalar) -> Scalar:
    """`softmax.higher` in one instruction."""
    return grids.native("max", a, b)


class OnlineSoftmax:
    """The state of a thread's two rows. A total covers only the thread's own columns."""

    def __init__(self, op: AttentionOp, columns: int) -> None:
        self.zeroes_nan = softmax.zeroes_nan(op)
        self.highest, self.totals = (
            [Cell.holding(Scalar.literal(start, op.dtype)) for _ in range(2)]
            for start in (-math.inf, 0)
        )
        self.sums = FragmentCell(Fragment.zeros(ROWS, columns))

    def weigh(self, scores: Fragment) -> Fragment:
        """Turn scores into weights, and bring what the rows have summed so far to their scale."""
        factors, shifts = [], []
        for cell, own in zip(self.highest, scores.reduce_own(_higher), strict=True):
            old = cell.get()
            cell.set(new := _higher(old, reduce_quad(own, _higher)))
            factors.append(softmax.rescaling(old, new, _decay))
            shifts.append(select(equal(new, -math.inf), 0, new))
        weights = scores.map(lambda i, j, pair: _decay(pair - shifts[i]))
        for cell, factor, own in zip(
            self.totals, factors, weights.reduce_own(operator.add), strict=True
        ):
            cell.set(fma(cell.get(), factor, own))
        self.sums.set(self.sums.get().map(lambda i, j, pair: pair * factors[i]))
        zero = Scalar.literal(0, DType.F32)
        return weights.map(lambda i, j, pair: _higher(pair, zero)) if self.zeroes_nan else weights


class FlashKernel:
    def __init__(
        self,
        subject: Subject,
        frame: Frame,
        plan: Plan,
        products: Callable[[int, Target], Products],
    ) -> None:
        op = subject.op
        assert isinstance(op, AttentionOp)
        self.op, self.plan, self.mc, self.kc = op, plan, plan.queries.rows, plan.keys.rows
        threads = self.mc // ROWS * WARP
        self.body = TeamBuilder(op, frame, subject.target, plan.shared_bytes, threads)
        self.thread, [self.keys] = grids.thread_id(threads), op.sizes("key")
        self.products, self.lane = products(threads, subject.target), self.thread % WARP
        self.masks = survey.neutral_masks(op)
        workspace = {dtype_of(each).is_float: self.body.buffers[each] for each in op.workspace}
        self.partials, self.spans = workspace.get(True), workspace.get(False)
        self.is_split = split_keys.is_split(op, plan.keys_per_part) if self.partials else 0
        self.batch: Sequence[Dim] = ()
        self.top: Dim = 0
        """The block's first row."""

    def build(self) -> GridWork:
        """The last rows of a head go first, since a causal mask leaves them the most work.

        A block has one item. Out of a loop over several, enough would be hoisted to spill.
        """
        op, batch = self.op, self.op.sizes("batch")
        parts = self.partials.shape[len(batch)] if self.partials else 1
        counts = [*batch, ceildiv(op.rows, self.mc), dims.select(self.is_split, parts, 1)]
        *_, blocks, parts = sizes = list(map(opaque, counts))
        *self.batch, block, part = map(opaque, dims.delinearize(grids.block_id(), sizes))
        self.top = integer(blocks - 1 - block).index(blocks) * self.mc
        with self.body.unless_failed(), self.body.working_in(Team.of(1)):
            self.attend(part, parts)
        return self.body.work(dims.product(counts))

    def attend(self, part: Dim, parts: Dim) -> None:
        plan, products = self.plan, self.products
        queries = Tile(plan.queries, grids.shared_memory())
        fill(self.body, queries, plan.operands[0], self.op.rows - self.top, self.locate_query)
        span, state = self.span(part, parts), OnlineSoftmax(self.op, plan.values.columns)

        def fold(start: Dim, keys: Tile, values: Tile) -> None:
            weights = state.weigh(self.scores(products.dots(queries, keys), start, span))
            state.sums.set(products.accumulate(state.sums.get(), weights, values))

        self.stream(span, fold)
        for i, cell in enumerate(state.totals):
            total = reduce_quad(cell.get(), operator.add)
            is_row, is_split = integer(self.row(i)) < self.op.rows, integer(self.is_split) > 0
            if self.is_split != 1:
                with when(is_row & ~is_split):
                    self.finish(state.sums.get().pairs[i], i, total)
            if self.is_split != 0:
                with when(is_row & is_split):
                    self.leave_partials(state, i, total, part)

    # Rows

    def row(self, number: int) -> Dim:
        """One of the two rows that this thread holds."""
        return self.top + self.products.top + row_of(self.lane, number)

    def m_index(self, row: Dim) -> Shape:
        """A row past the end stands for the last one."""
        if self.op.rows % self.mc != 0:
            row = dims.minimum(row, self.op.rows - 1)
        row = integer(row).index(self.op.rows)
        return tuple(map(opaque, dims.delinearize(row, self.op.sizes("m"))))

    def index(self, number: int, **axes: Sequence[Dim]) -> Shape:
        return self.op.index(batch=self.batch, m=self.m_index(self.row(number)), **axes)

    def run(
        self, region: Region, number: int, value: Scalar, **axes: Sequence[Dim]
    ) -> list[Scalar]:
        return self.body.run_region(self.op, region, self.index(number, **axes), value)

    def locate_query(self, row: Dim, column: Dim) -> Shape:
        return self.op.index(batch=self.batch, m=self.m_index(self.top + row), depth=[column])

    # Keys

    def span(self, part: Dim, parts: Dim) -> Span:
        tiles = opaque(ceildiv(self.keys, self.kc))
        first, end = (opaque((part + i) * tiles // parts) for i in (0, 1))
        unmasked_end = 0 if self.masks else self.keys
        if self.spans is None:
            return Span(first, opaque(end - first), 0, unmasked_end)
        cells = [Cell.holding(integer(each)) for each in (first, end, 0, unmasked_end)]
        with when(integer(self.spans.shape[0]) > 0):
            found = (
                self.over_rows(survey.START, minimum) // self.kc,
                ceildiv(self.over_rows(survey.END, maximum), self.kc),
                self.over_rows(survey.START, maximum),
                self.over_rows(survey.UNMASKED_END, minimum),
            )
            for cell, value in zip(cells, found, strict=True):
                cell.set(integer(value))
        first, end, *unmasked = (cell.get().index(dims.MAX_SIZE) for cell in cells)
        return Span(first, opaque(dims.maximum(end - first, 0)), *unmasked)

    def over_rows(self, field: int, combine: Callable[[Scalar, Scalar], Scalar]) -> Dim:
        """Combine a field of the survey over the block's rows. Each warp does so for itself."""
        assert self.spans is not None
        found = []
        for start in range(0, self.mc, WARP):
            m = self.m_index(self.top + start + self.lane % self.mc)
            index = self.op.index(batch=self.batch, m=m)
            own = (
                0 if size == 1 else i
                for i, size in zip(index, self.spans.shape[1:-1], strict=False)
            )
            found.append(self.spans.load([0, *own, field], None))
        key = kernels.combine_lanes(kernels.shuffle(found, range(len(found))), combine)
        for distance in (1, 2, 4, 8, 16):
            key = combine(key, grids.warp_shuffle("xor", key, distance))
        return key.index(dims.MAX_SIZE)

    def stage(self, number: Dim) -> tuple[Tile, Tile]:
        plan = self.plan
        start = grids.shared_memory() + plan.queries.bytes
        start += opaque(number % plan.stages) * plan.stage_bytes
        return Tile(plan.keys, start), Tile(plan.values, start + plan.keys.bytes)

    def fetch(self, tile: Tile, operand: Operand, start: Dim) -> None:
        def locate(row: Dim, column: Dim) -> Shape:
            return self.op.index(batch=self.batch, key=[start + row], **{operand.kind: [column]})

        rows = self.kc if self.keys % self.kc == 0 else opaque(self.keys - start)
        fill(self.body, tile, operand, rows, locate)

    def publish_copies(self) -> None:
        """Let all warps multiply what this thread has waited for."""
        grids.barrier()

    def stream(self, span: Span, fold: Callable[[Dim, Tile, Tile], None]) -> None:
        """Build the loop that gives `fold` each tile's first key, its keys and its values."""
        ahead = self.plan.stages - 1
        with for_range(0, span.tiles + ahead) as step:
            grids.wait(ahead - 1)
            self.publish_copies()  # the oldest tile has arrived, and the stage before it is free
            with when(integer(step) < span.tiles):
                for tile, operand in zip(self.stage(step), self.plan.operands[1:], strict=True):
                    self.fetch(tile, operand, opaque(span.first_tile + step) * self.kc)
            grids.commit()
            with when(integer(step) >= ahead):
                number = integer(span.first_tile + step - ahead).index(dims.MAX_SIZE)
                fold(number * self.kc, *self.stage(step + 1))
        grids.wait(0)  # for the queries, if no key was in sight

    # Scores

    def scores(self, dots: Fragment, start: Dim, span: Span) -> Fragment:
        """A branch for each few columns keeps ptxas from loading all their masks at once."""
        if not self.masks and self.keys % self.kc == 0:
            return self.unmasked_scores(dots, start)
        done, rest = dots.split(0)
        while rest.columns:
            part, rest = rest.split(BRANCH_COLUMNS)
            done = done.joined(self.branch_on_mask(part, start + done.columns, span))
        return done

    def branch_on_mask(self, dots: Fragment, start: Dim, span: Span) -> Fragment:
        """Most keys lie in the span that no mask touches, and need no test and no load."""
        hidden = kernels.splat(Scalar.literal(-math.inf, DType.F32), 2)
        scores, first = FragmentCell(dots.map(lambda *_: hidden)), integer(start)
        if span.unmasked_end == 0:
            with when(first < self.keys):
                scores.set(self.masked_scores(dots, start))
            return scores.get()
        with when((first >= span.unmasked_start) & (first + dots.columns <= span.unmasked_end)):
            scores.set(self.unmasked_scores(dots, start))
        with kernels.otherwise():
            scores.set(self.masked_scores(dots, start))
        return scores.get()

    def own_keys(self, start: Dim) -> Dim:
        """This thread's first key from `start` on. The others lie at fixed distances from it.

        It passes through a cell, so that their addresses are not hoisted out of this branch.
        """
        pair = Cell.holding(integer(start // 2 + self.lane % QUAD))
        return pair.get().index(dims.MAX_SIZE) * 2

    def unmasked_scores(self, dots: Fragment, start: Dim) -> Fragment:
        body, region, first = self.body, self.op.score, self.own_keys(start)

        def score(i: int, j: int, product: Scalar) -> Scalar:
            body.bind_axes(self.op, self.index(i, key=[first + j * COLUMNS + member]))
            body.values[region.block.args[-1]] = product
            for step in steps(region):
                body.step(step)
                for mask in self.masks.keys() & step.results:
                    body.values[mask] = storage.literal(self.masks[mask], dtype_of(mask))
            return kernels.splat(body.value(yielded(region)[0]), 2)

        with body.working_in(Team.of(1), 2) as member:
            return dots.map(score)

    def masked_scores(self, dots: Fragment, start: Dim) -> Fragment:
        """A key past the end is read as the last one, and scores -inf."""
        first = self.own_keys(start)
        last = integer(dims.minimum(self.keys - 1 - first, self.kc)).cast(DType.I32)

        def score(i: int, j: int, product: Scalar) -> Scalar:
            if self.keys % self.kc == 0:
                key = first + j * COLUMNS + member
                return kernels.splat(self.run(self.op.score, i, product, key=[key])[0], 2)
            distance = kernels.iota(2, DType.I32) + j * COLUMNS
            key = (minimum(distance, last).cast(DType.I64) + first).index(self.keys)
            [value] = self.run(self.op.score, i, product, key=[key])
            return select(distance <= last, value, -math.inf)

        with self.body.working_in(Team.of(1), 2) as member:
            return dots.map(score)

    # Results

    def each_pair(self, pairs: Sequence[Scalar], visit: Callable[[Dim, Scalar], object]) -> None:
        """Visit the columns that this thread holds of a row, and that are no padding."""
        count = self.plan.operands[2].size
        width = 2 - count % 2
        for j, pair in enumerate(pairs[: -(-count // COLUMNS)]):
            for offset in range(0, 2, width):
                column = column_of(self.lane, j) + offset
                with (
                    when(within([column], [count])),
                    self.body.working_in(Team.of(1), width) as member,
                ):
                    visit(column + member, kernels.shuffle([pair], range(offset, offset + width)))

    def finish(self, sums: Sequence[Scalar], i: int, total: Scalar) -> None:
        op, zero = self.op, Scalar.literal(0, total.dtype)
        scale = select(total > 0, 1 / total, zero)
        blank = softmax.normalized(op, zero, total, lambda p: self.run(op.probability, i, p)[0])
        self.each_pair(sums, lambda n, x: self.run(op.epilogue, i, fma(x, scale, blank), n=[n]))

    def leave_partials(self, state: OnlineSoftmax, i: int, total: Scalar, part: Dim) -> None:
        def leave(field: Dim, value: Scalar) -> None:
            assert self.partials is not None
            self.partials.store(value, [*self.batch, part, self.row(i), field], self.body.lanes)

        self.each_pair(state.sums.get().pairs[i], leave)
        with when(equal(integer(self.lane % QUAD), 0)):
            for field, value in enumerate((state.highest[i].get(), total)):
                leave(self.plan.operands[2].size + field, value)
