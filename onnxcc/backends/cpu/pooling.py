"""The schedule for pooling as a separable filter, with channels first or last.

A first pass combines the rows of a window into a line of scratch memory, and pads that line. A
second slides along the line. So a k by k window takes 2k steps, and no load needs a bounds test.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from onnxcc.backends.common import bounds
from onnxcc.backends.common.accesses import (
    Analysis,
    cost,
    is_direct,
    is_idempotent,
    loops_in,
    steps,
    widest_type,
)
from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.backends.common.memory import CACHE_LINE
from onnxcc.backends.common.schedules import OtherKind, Schedule, Subject
from onnxcc.backends.cpu.loops import grain, items
from onnxcc.dialects import dims, loop, scalar
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.base import yielded
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.arithmetic import apply, equal, select
from onnxcc.dialects.builders.kernels import Cell, Pointer, for_range, opaque
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import Atom, Dim, Variable
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.functions import identity
from onnxcc.lowering.provider import Frame, Work

LINE_ELEMENTS = 4096
"""The lines of a work item hold about this many elements, so that they stay in the first cache."""
MOST_LINES = 16
OPEN_SIZE = 256
"""What a size that only the run knows is taken to be."""
MOST_UNROLLED_TAPS = 16
MOST_SHUFFLED_STRIDE = 8
"""With a longer stride, the taps of one window fill the vectors, and not neighbouring windows."""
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
        pool = _match(subject)
        pixels, channels = (
            max(size, 1) if isinstance(size, int) else OPEN_SIZE
            for size in (pool.extents[pool.pixel], pool.channels)
        )
        step = channels * pool.stride
        # Neighbouring pieces overlap by a window, so each is many windows long.
        piece = max(LINE_ELEMENTS // step, math.ceil(8 * pool.span(1) / pool.stride))
        lines = LINE_ELEMENTS // (min(pixels, piece) * step)
        return cls(min(max(lines, 1), MOST_LINES), min(piece, 1 << 16))

    @classmethod
    def proposals(cls, subject: Subject) -> Iterator[tuple[Dim, Self]]:
        pool = _match(subject)
        has_channels_last = list(pool.extents)[-2:] == [pool.pixel, pool.channel]
        if not has_channels_last or math.prod(pool.taps.values()) > MOST_DIRECT_TAPS:
            yield 1, cls.default(subject)

    def check(self, subject: Subject) -> None:
        self.require("lines", range(1, 65))
        self.require("piece", range(1, (1 << 16) + 1))

    def build(self, subject: Subject, frame: Frame) -> Work:
        return _Passes(self, _match(subject), subject.nest_builder(frame)).share()


@dataclass(frozen=True)
class _Pool:
    """A nest that combines the elements of a window. Its last tap moves along a row of pixels."""

    nest: loop.NestOp
    total: scalar.ReduceOp
    image: scalar.LoadOp
    extents: dict[Variable, Dim]
    taps: dict[Variable, int]
    pixel: Variable
    channel: Variable | None
    """The axis within a pixel, if channels are last."""
    stride: int
    dilation: int
    row_tests: Sequence[Dim]
    """All are at least 0 if a window's row lies inside the image."""
    column_tests: Sequence[Dim]

    @property
    def channels(self) -> Dim:
        return 1 if self.channel is None else self.extents[self.channel]

    @property
    def columns(self) -> int:
        return list(self.taps.values())[-1]

    def span(self, windows: int) -> int:
        """How many pixels neighbouring windows cover."""
        return (windows - 1) * self.stride + (self.columns - 1) * self.dilation + 1


def _match(subject: Subject) -> _Pool:
    nest, analysis = subject.nest, subject.nest_analysis
    total, *others = [*loops_in(nest)] or [None]
    if others or not isinstance(total, scalar.ReduceOp) or total.parent_op() is not nest:
        raise OtherKind("it is not one reduction for each element")
    image, tests = _padded_load(total, analysis)
    sizes = zip(analysis.axes(total), total.extents.data, strict=True)
    taps = {tap: size for tap, size in sizes if isinstance(size, int) and size > 0}
    if len(taps) < max(len(total.extents.data), 1) or not is_idempotent(nest):
        raise OtherKind("its reduction is no fixed window")
    extents = dict(zip(analysis.axes(nest), analysis.resolve(nest), strict=True))
    address, tap = analysis.address(image), list(taps)[-1]
    indices = [dims.leaves(index) for index in analysis.resolve(image)]
    sliding = [axis for axis in extents if any({axis, tap} <= index for index in indices)]
    contiguous = (axis for axis in extents if dims.stride(address, axis) == 1)
    for channel in (*(axis for axis in contiguous if axis not in dims.leaves(*tests)), None):
        unit = 1 if channel is None else extents[channel]
        strides = {axis: n for axis in sliding if (n := _stride_in(unit, address, axis))}
        strides.pop(channel, None)  # type: ignore[arg-type]
        if strides and (dilation := _stride_in(unit, address, tap)):
            break
    else:
        raise OtherKind("its window does not slide along contiguous pixels")
    pixel = min(strides, key=strides.__getitem__)
    rows = [test for test in tests if dims.leaves(test).isdisjoint((pixel, tap))]
    columns = [test for test in tests if test not in rows]
    for test in columns:
        slopes = dims.stride(test, pixel), dims.stride(test, tap)
        if not (
            bounds.variables_of(test) == {pixel, tap}
            and isinstance(slopes[0], int)
            and isinstance(slopes[1], int)
            and slopes[0] * dilation == slopes[1] * strides[pixel]
        ):
            raise OtherKind("its padding is not that of rows and columns")
    geometry = pixel, channel, strides[pixel], dilation
    return _Pool(nest, total, image, extents, taps, *geometry, rows, columns)


def _padded_load(total: scalar.ReduceOp, analysis: Analysis) -> tuple[scalar.LoadOp, list[Dim]]:
    """The load that is the reduction's term, and the slack of each bounds test around it."""
    term, tests = yielded(total.body)[0].owner, list[Dim | None]()
    if isinstance(term, scalar.IfOp) and len(term.results) == 1:
        padding = yielded(term.otherwise)[0].owner
        neutral = identity(total.combiner.data, dtype_of(total.result))
        if isinstance(padding, scalar.ConstantOp) and padding.value.data == neutral:
            tests += (bounds.slack(test, analysis) for test in bounds.conjuncts(term.condition))
            term = yielded(term.then)[0].owner
    has_checks = any(isinstance(op, scalar.CheckOp) for op in total.walk())
    if not isinstance(term, scalar.LoadOp) or not is_direct(term) or None in tests or has_checks:
        raise OtherKind("its reduction does not read one padded image")
    if dtype_of(term.result) is DType.BOOL:
        raise OtherKind("its elements are no numbers")
    return term, [test for test in tests if test is not None]


def _stride_in(unit: Dim, address: Dim, axis: Variable) -> int:
    """How many `unit`s a step along `axis` advances, or 0 if that is no positive integer."""
    step = dims.stride(address, axis)
    if step is None or not isinstance(count := step // unit, int) or count * unit != step:
        return 0
    return max(count, 0)


class _Passes:
    def __init__(self, schedule: SeparablePool, pool: _Pool, body: BodyBuilder) -> None:
        self.schedule, self.pool, self.body = schedule, pool, body
        dtype = dtype_of(pool.total.result)
        self.combiner = pool.total.combiner.data
        self.neutral = Scalar.literal(identity(self.combiner, dtype), dtype)
        self.lanes = body.target.lanes(dtype)
        self.windows = dims.clamp(pool.extents[pool.pixel], 1, schedule.piece)
        # Whole vectors are stored and loaded past the end of a line.
        spare = self.lanes * (min(pool.stride, MOST_SHUFFLED_STRIDE) + 2)
        unit = CACHE_LINE // dtype.bytes
        self.pitch = dims.ceildiv(self.length(self.windows) + spare, unit) * unit
        self.lines = body.scratch.take(dtype, self.pitch * schedule.lines)
        self.padding = body.scratch.take(dtype, self.pitch if pool.row_tests else 0)

    def length(self, windows: Dim) -> Dim:
        """The elements of a line."""
        return (windows * self.pool.stride + self.pool.span(0)) * self.pool.channels

    def share(self) -> Work:
        pool, lines, piece = self.pool, self.schedule.lines, self.schedule.piece
        others = [axis for axis in pool.extents if axis not in (pool.pixel, pool.channel)]
        *planes, rows = [pool.extents[axis] for axis in others] or [1]
        pixels = pool.extents[pool.pixel]
        pieces = 1 if dims.surely_le(pixels, piece) else dims.ceildiv(pixels, piece)
        counts = [*planes, dims.ceildiv(rows, lines), pieces]
        if pool.row_tests:
            self.pad(self.padding, self.length(self.windows))
        with items(self.body.frame, counts) as (*plane, block, number):
            windows = opaque(dims.minimum(pixels - number * piece, piece))
            height = opaque(dims.minimum(rows - block * lines, lines))
            start, end = self.columns_inside(number * piece, windows)
            shift = -start % self.lanes if isinstance(start, int) else 0  # aligns the stores
            for build in (
                lambda line, index: self.fill(line, index, start, end, self.length(windows)),
                lambda line, index: self.slide(line, index, windows),
            ):
                with for_range(0, height) as row:
                    index: dict[Atom, Dim] = {pool.pixel: number * piece}
                    index.update(zip(others, (*plane, block * lines + row), strict=False))
                    build(self.lines + (row * self.pitch + shift), index)
        taps = math.prod(pool.taps.values()) // pool.columns * pool.stride + pool.columns
        epilogue = cost([op for op in steps(pool.nest.body) if op is not pool.total])
        elements = dims.minimum(rows, lines) * self.windows * pool.channels
        work = dims.product(counts) * dims.minimum(pixels, 1)
        return Work(work, grain(elements * (taps + epilogue)), self.body.scratch.bytes)

    def columns_inside(self, first: Dim, windows: Dim) -> tuple[Dim, Dim]:
        """The elements of a line that lie inside the image, for windows from `first` on."""
        pool, inequalities = self.pool, []
        origin: dict[Atom, Dim] = {pool.pixel: first, list(pool.taps)[-1]: 0}
        for test in pool.column_tests:
            slope = dims.stride(test, pool.pixel)
            assert isinstance(slope, int)
            inequalities.append((slope, dims.substitute(test, origin) * pool.stride))
        start, end = bounds.interior(inequalities, windows * pool.stride + pool.span(0))
        return opaque(start * pool.channels), opaque(end * pool.channels)

    def pad(self, place: Pointer, count: Dim) -> None:
        """Store at least `count` neutral elements, in whole vectors."""
        if count != 0:
            with for_range(0, dims.ceildiv(count, self.lanes)) as step:
                place.store(kernels.splat(self.neutral, self.lanes), step * self.lanes)

    def fill(self, line: Pointer, index: dict[Atom, Dim], start: Dim, end: Dim, size: Dim) -> None:
        """The first pass. A row outside the image reads a row of padding."""
        pool, body = self.pool, self.body
        *row_taps, column_tap = pool.taps
        shape = [pool.taps[tap] for tap in row_taps]
        address = body.analysis.address(pool.image)
        origin = index | {axis: 0 for axis in (column_tap, pool.channel) if axis is not None}

        def row(number: Dim) -> Pointer:
            at = origin | dict(zip(row_taps, dims.delinearize(number, shape), strict=True))
            first = body.source(pool.image).pointer + (dims.substitute(address, at) + start)
            if not pool.row_tests:
                return first
            tests = (integer(dims.substitute(test, at)) >= 0 for test in pool.row_tests)
            inside = functools.reduce(operator.and_, tests)
            return Pointer(select(inside, first.address, self.padding.address), first.dtype)

        def build(place: Dim) -> None:
            first, count, mask = self.vector_at(place)
            total = self.fold(math.prod(shape), count, lambda n: row(n).load(first, count, mask))
            (line + start).store(total, first)

        if pool.column_tests:
            self.pad(line, start)
        body.overlapping_loop(end - start, self.lanes, build)
        if pool.column_tests:
            self.pad(line + end, size - end)

    def slide(self, line: Pointer, index: dict[Atom, Dim], windows: Dim) -> None:
        """The second pass, with the nest's other ops as its epilogue."""
        pool, body = self.pool, self.body
        width = body.target.lanes(widest_type(pool.nest))

        def finish(total: Scalar, window: Dim, channel: Dim = 0) -> None:
            at = index | {pool.pixel: index[pool.pixel] + window}
            body.bind(pool.nest.body.block, [at.get(axis, channel) for axis in pool.extents])
            body.values[pool.total.result] = total
            for op in steps(pool.nest.body):
                if op is not pool.total:
                    body.step(op)

        def across_channels(window: Dim, channel: Dim) -> None:
            first, count, _ = self.vector_at(channel)
            place, step = line + window * pool.stride * pool.channels, pool.dilation * pool.channels
            total = self.fold(pool.columns, count, lambda n: place.load(first + n * step, count))
            finish(total, window, channel)

        def across_windows(window: Dim) -> None:
            first, count, _ = self.vector_at(window)
            term = functools.partial(self.tap_of_windows, line + first * pool.stride, count)
            finish(self.fold(pool.columns, count, term), window)

        if pool.channel is not None:
            with for_range(0, windows) as each:
                body.overlapping_loop(pool.channels, width, lambda c: across_channels(each, c))
        elif pool.stride <= MOST_SHUFFLED_STRIDE:
            body.overlapping_loop(windows, width, across_windows)
        else:
            with for_range(0, windows) as each:
                finish(self.across_taps(line + each * pool.stride, pool.columns), each)

    def tap_of_windows(self, line: Pointer, count: int, tap: Dim) -> Scalar:
        """One tap of `count` neighbouring windows. Taps within one stride load the same vectors."""
        stride, offset = self.pool.stride, tap * self.pool.dilation
        if count == 1:
            return line.load(offset)
        phase = offset % stride if isinstance(offset, int) else 0
        run = line.load(offset - phase, count * stride)
        return kernels.shuffle([run], range(phase, count * stride, stride))

    def across_taps(self, window: Pointer, taps: int) -> Scalar:
        """Combine one window, whose taps fill ever narrower vectors."""
        step = self.pool.dilation
        width = min(self.lanes, 1 << taps.bit_length() - 1) if step == 1 else 1
        vector = self.fold(taps // width, width, lambda n: window.load(n * width * step, width))
        total = kernels.combine_lanes(vector, functools.partial(apply, self.combiner))
        if rest := taps % width:
            return apply(self.combiner, total, self.across_taps(window + (taps - rest), rest))
        return total

    def vector_at(self, place: Dim) -> tuple[Dim, int, Scalar | None]:
        """The first position, the width and the mask of the vector that is being built."""
        lanes = self.body.lanes
        return (place, 1, None) if lanes is None else (place - lanes.index, lanes.count, lanes.mask)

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


def _combined(combiner: str, terms: Sequence[Scalar]) -> Scalar:
    """Combine as a tree. A float extreme tests for NaN once, which halves its instructions."""
    if combiner not in ("min", "max") or not terms[0].dtype.is_float or len(terms) < 3:
        return _tree(functools.partial(apply, combiner), terms)
    extreme = _tree(lambda a, b: select(a < b if combiner == "max" else b < a, b, a), terms)
    # One comparison tells whether either of two values is NaN.
    pairs = (terms[n : n + 2] for n in range(0, len(terms), 2))
    numbers = (_tree(operator.and_, [equal(x, x) for x in pair]) for pair in pairs)
    return select(functools.reduce(operator.and_, numbers), extreme, math.nan)


def _tree(combine: Callable[[Scalar, Scalar], Scalar], terms: Sequence[Scalar]) -> Scalar:
    half = len(terms) // 2
    return combine(_tree(combine, terms[:half]), _tree(combine, terms[half:])) if half else terms[0]
