"""The schedule for windows that slide over channels, as in depthwise convolution and pooling.

Several neighbouring pixels take a vector of channels together, with the window unrolled, so that
each input and each weight is loaded once for all of them. A tap outside the image reads a row of
padding: addresses are chosen once for all channels, and the loop over those has no branch.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Self

from xdsl.ir import Operation
from xdsl.traits import Pure

from onnxcc.backends.common.accesses import cost, is_direct, loops_in, steps
from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.backends.common.memory import CACHE_LINE, Buffer
from onnxcc.backends.common.schedules import OtherKind, Schedule, Subject
from onnxcc.backends.cpu.loops import grain, items_by_rows
from onnxcc.dialects import dims, loop, scalar
from onnxcc.dialects.attributes import TensorType, dtype_of
from onnxcc.dialects.base import yielded
from onnxcc.dialects.builders.arithmetic import select
from onnxcc.dialects.builders.kernels import Pointer, for_range, otherwise, when
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import Atom, Dim, Shape
from onnxcc.dialects.functions import identity
from onnxcc.lowering.provider import Frame, Unsuitable, Work

VECTORS = 2
MOST_PIXELS = 4
"""Their accumulators leave half of sixteen registers to the inputs and the weights."""
WIDE_WINDOW = 7
"""From this width on, twice the pixels pay for their code by the loads that they share."""
MOST_TAPS = 49
"""The window is unrolled, so this bounds the size of the code."""


@dataclass(frozen=True)
class Window(Schedule):
    name = "cpu.window"

    pixels: int
    """How many neighbours share their loads."""
    vectors: int
    """How many vectors of channels each pixel takes at once."""

    @classmethod
    def default(cls, subject: Subject) -> Self:
        window = _match(subject)
        most, vectors, pixels = MOST_PIXELS, VECTORS, window.nest.extents.data[-2]
        if window.taps[-1] >= WIDE_WINDOW:
            most, vectors = 2 * most, VECTORS * subject.target.vector_registers // 32
        if not isinstance(pixels, int) or pixels <= 0:
            return cls(MOST_PIXELS, VECTORS)
        return cls(math.ceil(pixels / math.ceil(pixels / most)), vectors)

    def check(self, subject: Subject) -> None:
        self.require("pixels", range(1, 9))
        self.require("vectors", (1, 2, 4))

    def build(self, subject: Subject, frame: Frame) -> Work:
        return _Slider(self, _match(subject), subject.nest_builder(frame)).share()


@dataclass(frozen=True)
class _Match:
    """A nest over `[..., pixel, channel]` that starts with a small reduction over one image."""

    nest: loop.NestOp
    total: scalar.ReduceOp
    taps: Sequence[int]
    image: scalar.LoadOp
    guard: scalar.IfOp | None
    """Gives the image's element, or else a constant."""


def _match(subject: Subject) -> _Match:
    nest, analysis = subject.nest, subject.nest_analysis
    total = next((op for op in nest.body.block.ops if not op.has_trait(Pure)), None)
    axes = analysis.axes(nest)
    if len(axes) < 2 or not isinstance(total, scalar.ReduceOp) or list(loops_in(nest)) != [total]:
        raise OtherKind("it is not one reduction for each pixel and channel")
    reads = [op for op in steps(total.body) if not op.has_trait(Pure)]
    if not reads or not all(isinstance(op, scalar.LoadOp) for op in reads[1:]):
        raise OtherKind("its reduction does not read one image")
    *_, pixel, channel = axes
    image = reads[0]
    guard = image if isinstance(image, scalar.IfOp) else None
    if guard is not None:
        if not _is_padded_load(guard) or channel in analysis.dependencies(guard.condition):
            raise Unsuitable("its reduction has a branch other than the padding of whole pixels")
        image = steps(guard.then)[0]
    if not isinstance(image, scalar.LoadOp) or not analysis.axes(total):
        raise OtherKind("its reduction does not read one image")
    address, tap = analysis.address(image), analysis.axes(total)[-1]
    if not is_direct(image):
        raise OtherKind("its reduction reads at indices that come from data")
    # A reduction along a whole axis is no near miss: a window's taps add to an outer axis.
    indices = map(dims.leaves, analysis.resolve(image))
    slides = any(tap in leaves and not leaves.isdisjoint(axes) for leaves in indices)
    refusal = Unsuitable if slides else OtherKind
    taps = [extent for extent in total.extents.data if isinstance(extent, int)]
    if len(taps) < len(total.extents.data) or not 1 < math.prod(taps) <= MOST_TAPS:
        raise refusal(f"its reduction is no fixed window of 2 to {MOST_TAPS} taps")
    if dims.stride(address, channel) != 1 or not {pixel, tap} <= dims.leaves(address):
        raise refusal("its window does not slide over pixels whose channels are contiguous")
    return _Match(nest, total, taps, image, guard)


def _is_padded_load(op: scalar.IfOp) -> bool:
    return (
        len(op.results) == 1
        and steps(op.then) == [yielded(op.then)[0].owner]
        and isinstance(yielded(op.otherwise)[0].owner, scalar.ConstantOp)
        and all(inner.has_trait(Pure) for inner in steps(op.otherwise))
    )


class _Slider:
    def __init__(self, schedule: Window, window: _Match, body: BodyBuilder) -> None:
        self.schedule, self.window, self.body = schedule, window, body
        *self.outer, self.pixels, self.channels = body.resolve(window.nest)
        self.row_type = TensorType.of(dtype_of(window.image.result), [self.channels])
        self.padding = body.scratch.take(self.row_type.dtype, self.channels if window.guard else 0)

    def share(self) -> Work:
        body, size = self.body, self.schedule.pixels
        self.fill_padding()
        counts = [*self.outer, dims.ceildiv(self.pixels, size)]
        with items_by_rows(body.frame, counts) as (*outer, block):
            if self.pixels % size == 0:
                self.build_block(outer, block * size, size)
            else:
                with when(integer((block + 1) * size) <= self.pixels):
                    self.build_block(outer, block * size, size)
                with otherwise():
                    self.build_rest(outer, self.pixels // size * size, self.pixels % size)
        item_cost = cost(list(self.window.nest.body.block.ops)) * size * self.channels
        return Work(dims.product(counts), grain(item_cost), body.scratch.bytes)

    def build_rest(self, outer: Sequence[Dim], first: Dim, count: Dim) -> None:
        size = count if isinstance(count, int) else 1
        with for_range(0, count // size) as step:
            self.build_block(outer, first + step, size)

    def fill_padding(self) -> None:
        if (guard := self.window.guard) is None:
            return
        body, row = self.body, Buffer(self.padding.address, self.row_type)
        constant = yielded(guard.otherwise)[0]
        assert isinstance(constant.owner, Operation)
        body.step(constant.owner)
        value = body.value(constant)
        body.vector_loop(
            self.channels, body.target.lanes(), lambda i: row.store(value, [i], body.lanes)
        )

    def build_block(self, outer: Sequence[Dim], first: Dim, size: int) -> None:
        body, total = self.body, self.window.total
        dtype, (*slow_taps, fast_taps) = dtype_of(total.result), map(range, self.window.taps)
        rows = list(itertools.product(*slow_taps))
        ops = list(self.window.nest.body.block.ops)
        before, after = ops[: ops.index(total)], ops[ops.index(total) + 1 :]

        def build(channel: Dim) -> None:
            def enter(pixel: int) -> None:
                body.bind(self.window.nest.body.block, [*outer, first + pixel, channel])
                for op in before:
                    body.step(op)

            sums = [Scalar.literal(identity(total.combiner.data, dtype), dtype)] * size
            for row in rows:
                loaded: dict[Hashable, Scalar] = {}
                for pixel in range(size):
                    enter(pixel)
                    for tap in fast_taps:
                        self.build_term((*outer, first + pixel), channel, (*row, tap), loaded)
                        sums[pixel] = body.combined(total, sums[pixel])
            self.prefetch((*outer, first + size), channel, rows, size)
            for pixel, result in enumerate(sums):
                enter(pixel)
                body.values[total.result] = result
                for op in after:
                    body.step(op)

        body.vector_loop(self.channels, self.schedule.vectors * body.target.lanes(), build)

    def build_term(
        self, pixel: Shape, channel: Dim, tap: Shape, loaded: dict[Hashable, Scalar]
    ) -> None:
        body, block = self.body, self.window.total.body.block
        body.bind(block, tap)
        for op in steps(self.window.total.body):
            if isinstance(op, scalar.LoadOp):
                index = body.resolve(op)
                if (key := (op, *index)) not in loaded:
                    loaded[key] = body.source(op).load(index, body.lanes)
                body.values[op.result] = loaded[key]
            elif isinstance(op, scalar.IfOp):
                inside, start = body.value(op.condition), self.channels_at(pixel, tap)
                address = select(inside, start.address, self.padding.address)
                if address.value not in loaded:
                    row = Buffer(address, self.row_type)
                    loaded[address.value] = row.load([channel], body.lanes)
                body.values[op.results[0]] = loaded[address.value]
            else:
                body.step(op)

    def channels_at(self, pixel: Shape, tap: Shape) -> Pointer:
        """Where the channels that a tap reads begin."""
        analysis, window = self.body.analysis, self.window
        axes = [*analysis.axes(window.nest), *analysis.axes(window.total)]
        index: dict[Atom, Dim] = dict(zip(axes, [*pixel, 0, *tap], strict=True))
        position = dims.substitute(analysis.address(window.image), index)
        return self.body.source(window.image).pointer + position

    def prefetch(self, pixel: Shape, channel: Dim, rows: Sequence[Shape], size: int) -> None:
        """Fetch a share of what the next block is the first to read: its window's last rows."""
        analysis, lanes = self.body.analysis, self.body.lanes
        axis = analysis.axes(self.window.nest)[-2]
        step = dims.stride(analysis.address(self.window.image), axis)
        if lanes is None or not isinstance(step, int) or not isinstance(self.channels, int):
            return
        stride = min(math.ceil(step / max(self.channels, 1)), self.window.taps[-1])
        for row in list(reversed(rows))[: max(stride, 0)]:
            start = self.channels_at(pixel, (*row, 0)) + (channel - lanes.index) * size * stride
            for offset in range(0, lanes.count * size * stride, CACHE_LINE // start.dtype.bytes):
                (start + offset).prefetch()
