"""The schedule for pooling as a separable filter, with channels first or last.

A first pass combines the rows of a window into a line of scratch memory, and pads that line. A
second slides along the line. So a k by k window takes 2k steps, and no load needs a bounds test.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Self

from onnxcc.backends.common import bounds
from onnxcc.backends.common.accesses import (
    cost,
    steps,
    widest_type,
)
from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.backends.common.memory import CACHE_LINE, Lanes
from onnxcc.backends.common.schedules import Schedule, Subject
from onnxcc.backends.cpu.loops import grain, items_by_rows
from onnxcc.backends.cpu.pooling.geometry import Pool, find_pool
from onnxcc.dialects import dims
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.arithmetic import apply, equal, select
from onnxcc.dialects.builders.kernels import Cell, Pointer, for_range, opaque
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import Atom, Dim
from onnxcc.dialects.functions import identity
from onnxcc.lowering.provider import Frame, Work

LINE_ELEMENTS = 4096
"""The lines of a work item hold about this many elements, so that they stay in the first cache."""
MOST_LINES = 32
LONGEST_PIECE = 1 << 16
OPEN_SIZE = 256
"""What a size that only the run knows is taken to be."""
MOST_UNROLLED_TAPS = 16
MOST_SHUFFLED_STRIDE = 8
"""With a longer stride, the taps of one window fill the vectors, and not neighbouring windows."""
FEW_CHANNELS = 4
MOST_DIRECT_TAPS = 9
"""With channels last, a window this small is faster in one pass, by `cpu.window`."""


@dataclass(frozen=True)
class SeparablePool(Schedule):
    name = "cpu.separable_pool"

    lines: int
    """How many lines are filled before any is read. A load right after its stores would stall."""
    piece: int
    """The most windows along a line."""

    @classmethod
    def default(cls, subject: Subject) -> Self:
        pool = find_pool(subject)
        outer = [1, *(pool.extents[axis] for axis in pool.outer_axes)]
        height, pixels, channels = (
            max(size, 1) if isinstance(size, int) else OPEN_SIZE
            for size in (outer[-1], pool.extents[pool.row.pixel], pool.channels)
        )
        step = channels * pool.row.stride
        # Neighbouring pieces overlap by a window, so each is many windows long.
        piece = max(LINE_ELEMENTS // step, 8 * pool.row.taps * pool.row.dilation // pool.row.stride)
        piece = min(max(piece, 1), LONGEST_PIECE)
        lines = min(max(LINE_ELEMENTS // (min(pixels, piece) * step), 1), MOST_LINES)
        return cls(math.ceil(height / math.ceil(height / lines)), piece)

    @classmethod
    def proposals(cls, subject: Subject) -> Iterator[tuple[Dim, Self]]:
        pool = find_pool(subject)
        row, (*outer, last) = pool.row, pool.extents
        is_column = last is row.pixel and (row.stride, row.tap) == (1, None)
        slides_over_channels = last is row.channel or (is_column and not pool.column_tests)
        is_small = pool.rows * row.taps <= MOST_DIRECT_TAPS
        # The first pass fills its vectors even if a pixel's channels cannot.
        is_thin = row.taps > row.stride and dims.surely_le(pool.channels, FEW_CHANNELS)
        if is_thin or not (outer and slides_over_channels and is_small):
            yield 1, cls.default(subject)

    def check(self, subject: Subject) -> None:
        self.require("lines", range(1, 65))
        self.require("piece", range(1, LONGEST_PIECE + 1))

    def build(self, subject: Subject, frame: Frame) -> Work:
        return _Passes(self, find_pool(subject), subject.nest_builder(frame)).share()


class _Passes:
    def __init__(self, schedule: SeparablePool, pool: Pool, body: BodyBuilder) -> None:
        self.schedule, self.pool, self.row, self.body = schedule, pool, pool.row, body
        self.combiner, dtype = pool.total.combiner.data, dtype_of(pool.total.result)
        self.neutral = Scalar.literal(identity(self.combiner, dtype), dtype)
        self.lanes = body.target.lanes(dtype)
        self.pixels = pool.extents[self.row.pixel]
        self.most_windows = dims.clamp(self.pixels, 1, schedule.piece)
        # Whole vectors are stored and loaded past the end of a line.
        spare = self.lanes * (min(self.row.stride, MOST_SHUFFLED_STRIDE) + 2)
        unit = CACHE_LINE // dtype.bytes
        self.pitch = dims.ceildiv(self.length(self.most_windows) + spare, unit) * unit
        self.lines = body.scratch.take(dtype, self.pitch * schedule.lines)
        self.padding = body.scratch.take(dtype, self.pitch if pool.row_tests else 0)

    def length(self, windows: Dim) -> Dim:
        """The elements of a line."""
        return self.row.span(windows) * self.pool.channels

    def share(self) -> Work:
        """A work item is some lines of one piece. Each piece pads the lines, so it is outermost."""
        pool, frame, lines = self.pool, self.body.frame, self.schedule.lines
        *planes, height = [pool.extents[axis] for axis in pool.outer_axes] or [1]
        counts = [*planes, dims.ceildiv(height, lines)]
        share, pieces = dims.product(counts), dims.ceildiv(self.pixels, self.schedule.piece)
        if pool.row_tests:
            self.pad(self.padding, self.length(self.most_windows))
        if pieces == 1:
            self.build_piece(frame, counts, height, 0)
        else:
            first, end, size = frame.first_item, frame.end_item, dims.maximum(share, 1)
            with for_range(opaque(first // size), opaque(dims.ceildiv(end, size))) as number:
                first, end = (
                    opaque(dims.clamp(x - number * share, 0, share)) for x in (first, end)
                )
                part = replace(frame, first_item=first, end_item=end)
                self.build_piece(part, counts, height, number * self.schedule.piece)
        epilogue = cost([op for op in steps(pool.nest.body) if op is not pool.total])
        each = pool.rows * self.row.stride + self.row.taps + epilogue
        elements = dims.minimum(height, lines) * self.most_windows * pool.channels
        return Work(share * pieces, grain(elements * each), self.body.scratch.bytes)

    def build_piece(self, frame: Frame, counts: Sequence[Dim], height: Dim, first: Dim) -> None:
        pool, lines = self.pool, self.schedule.lines
        windows = opaque(dims.minimum(self.pixels - first, self.schedule.piece))
        start, end = self.columns_inside(first, windows)
        aligned = self.lines + (-start % self.lanes if isinstance(start, int) else 0)
        if pool.column_tests:
            with for_range(0, lines) as number:
                line = aligned + number * self.pitch
                self.pad(line, start)
                self.pad(line + end, self.length(windows) - end)
        with items_by_rows(frame, counts) as (*plane, block):
            top = opaque(block * lines)
            bottom = opaque(dims.minimum(top + lines, height))
            for build in (partial(self.fill, start, end), partial(self.slide, windows)):
                with for_range(top, bottom) as number:
                    index: dict[Atom, Dim] = {self.row.pixel: first}
                    index.update(zip(pool.outer_axes, (*plane, number), strict=False))
                    build(aligned + opaque(number - top) * opaque(self.pitch), index)

    def columns_inside(self, first: Dim, windows: Dim) -> tuple[Dim, Dim]:
        """The elements of a line that lie inside the image, for windows from `first` on."""
        row, inequalities = self.row, []
        origin = self.row_start({row.pixel: first})
        for test in self.pool.column_tests:
            slope = dims.stride(test, row.pixel)
            assert isinstance(slope, int)
            inequalities.append((slope, dims.substitute(test, origin) * row.stride))
        start, end = bounds.interior(inequalities, row.span(windows))
        return opaque(start * self.pool.channels), opaque(end * self.pool.channels)

    def row_start(self, index: dict[Atom, Dim]) -> dict[Atom, Dim]:
        return index | {axis: 0 for axis in (self.row.tap, self.row.channel) if axis is not None}

    def pad(self, place: Pointer, count: Dim) -> None:
        """Store at least `count` neutral elements, in whole vectors."""
        if count != 0:
            with for_range(0, dims.ceildiv(count, self.lanes)) as step:
                place.store(kernels.splat(self.neutral, self.lanes), step * self.lanes)

    def fill(self, start: Dim, end: Dim, line: Pointer, index: dict[Atom, Dim]) -> None:
        """The first pass. A row outside the image reads a row of padding."""
        pool, body = self.pool, self.body
        address = body.analysis.address(pool.image)

        def row(number: Dim) -> Pointer:
            taps = dims.delinearize(number, list(pool.row_taps.values()))
            at = self.row_start(index) | dict(zip(pool.row_taps, taps, strict=True))
            first = body.source(pool.image).pointer + (dims.substitute(address, at) + start)
            if not pool.row_tests:
                return first
            tests = (integer(dims.substitute(test, at)) >= 0 for test in pool.row_tests)
            inside = reduce(operator.and_, tests)
            return Pointer(select(inside, first.address, self.padding.address), first.dtype)

        def build(place: Dim) -> None:
            first, lanes = self.vector_at(place)
            count, mask = lanes.count, lanes.mask
            if count < _power_of_two(count) and body.target.masks_loads(line.dtype):
                count = _power_of_two(count)
                mask = kernels.first_lanes(lanes.count, count)
            total = self.fold(pool.rows, count, lambda n: row(n).load(first, count, mask))
            (line + start).store(
                total if mask is None else select(mask, total, self.neutral), first
            )

        body.overlapping_loop(end - start, self.lanes, build)

    def slide(self, windows: Dim, line: Pointer, index: dict[Atom, Dim]) -> None:
        """The second pass, with the nest's other ops as its epilogue."""
        pool, row, body = self.pool, self.row, self.body
        width = body.target.lanes(widest_type(pool.nest))

        def finish(total: Scalar, window: Dim, channel: Dim = 0) -> None:
            at = index | {row.pixel: index[row.pixel] + window}
            body.bind(pool.nest.body.block, [at.get(axis, channel) for axis in pool.extents])
            wanted = range(body.lanes.count if body.lanes else 1)
            body.values[pool.total.result] = kernels.shuffle([total], wanted)
            for op in steps(pool.nest.body):
                if op is not pool.total:
                    body.step(op)

        def across_channels(window: Dim, channel: Dim) -> None:
            first, lanes = self.vector_at(channel)
            place, step = line + window * row.stride * pool.channels, row.dilation * pool.channels
            count = _power_of_two(lanes.count)
            total = self.fold(row.taps, count, lambda n: place.load(first + n * step, count))
            finish(total, window, channel)

        def across_windows(window: Dim) -> None:
            first, lanes = self.vector_at(window)
            count = _power_of_two(lanes.count)
            term = partial(self.tap_of_windows, line + first * row.stride, count)
            finish(self.fold(row.taps, count, term), window)

        if row.channel is not None:
            with for_range(0, windows) as each:
                body.overlapping_loop(pool.channels, width, partial(across_channels, each))
        elif row.stride <= MOST_SHUFFLED_STRIDE:
            body.overlapping_loop(windows, width, across_windows)
        else:
            with for_range(0, windows) as each:
                finish(self.across_taps(line + each * row.stride, row.taps), each)

    def tap_of_windows(self, line: Pointer, count: int, tap: Dim) -> Scalar:
        """One tap of `count` neighbouring windows. Taps within one stride load the same vectors."""
        stride, offset = self.row.stride, tap * self.row.dilation
        if count == 1:
            return line.load(offset)
        phase = offset % stride if isinstance(offset, int) else 0
        run = line.load(offset - phase, count * stride)
        return kernels.shuffle([run], range(phase, count * stride, stride))

    def across_taps(self, window: Pointer, taps: int) -> Scalar:
        """Combine one window, whose taps fill ever narrower vectors."""
        step = self.row.dilation
        width = min(self.lanes, 1 << taps.bit_length() - 1) if step == 1 else 1
        vector = self.fold(taps // width, width, lambda n: window.load(n * width * step, width))
        total = kernels.combine_lanes(vector, partial(apply, self.combiner))
        if rest := taps % width:
            return apply(self.combiner, total, self.across_taps(window + (taps - rest), rest))
        return total

    def vector_at(self, place: Dim) -> tuple[Dim, Lanes]:
        """The first position and the lanes of the vector that is being built."""
        lanes = self.body.lanes or Lanes(1)
        return place - lanes.index, lanes

    def fold(self, count: int, lanes: int, term: Callable[[Dim], Scalar]) -> Scalar:
        """Combine `count` terms as a tree, or if they are many, as a loop over small trees."""

        def tree(first: Dim, size: int, *earlier: Scalar) -> Scalar:
            return _combined(self.combiner, [*earlier, *(term(first + n) for n in range(size))])

        if count <= MOST_UNROLLED_TAPS:
            return tree(0, count)
        size = MOST_UNROLLED_TAPS // 2
        head = count % size or size
        total = Cell.holding(tree(0, head), lanes)
        with for_range(0, (count - head) // size) as step:
            total.set(tree(head + step * size, size, total.get()))
        return total.get()


def _power_of_two(count: int) -> int:
    """The least power of two from `count` on."""
    return 1 << (count - 1).bit_length()


def _combined(combiner: str, terms: Sequence[Scalar]) -> Scalar:
    """Combine as a tree. A float extreme tests for NaN once, which halves its instructions."""
    if combiner not in ("min", "max") or not terms[0].dtype.is_float or len(terms) < 3:
        return _tree(partial(apply, combiner), terms)
    extreme = _tree(lambda a, b: select(a < b if combiner == "max" else b < a, b, a), terms)
    # One comparison tells whether either of two values is NaN.
    pairs = (terms[n : n + 2] for n in range(0, len(terms), 2))
    numbers = (_tree(operator.and_, [equal(x, x) for x in pair]) for pair in pairs)
    return select(reduce(operator.and_, numbers), extreme, math.nan)


def _tree(combine: Callable[[Scalar, Scalar], Scalar], terms: Sequence[Scalar]) -> Scalar:
    half = len(terms) // 2
    return combine(_tree(combine, terms[:half]), _tree(combine, terms[half:])) if half else terms[0]
