"""Moves a direct convolution's operands into scratch memory, and its sums out to the epilogue.

The op's regions run along whichever axis is contiguous in memory. If that is the channels, they
meet an interleaved buffer, which is transposed in registers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from xdsl.ir import Region

from onnxcc.backends.common.accesses import Access, Analysis
from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.backends.common.memory import Buffer
from onnxcc.backends.cpu.direct.blocks import Block, Span, rounded_up
from onnxcc.dialects import dims, loop
from onnxcc.dialects.attributes import TensorType
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.kernels import Pointer, for_range, opaque, otherwise, when
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import Dim, Shape, ceildiv
from onnxcc.dialects.structured import ConvOp

MOST_SHUFFLED_STRIDE = 8
"""Up to this stride, rows are read whole and then split into phases by shuffles."""


def has_channels_last(op: ConvOp, region: Region, analysis: Analysis) -> bool:
    """Whether the image or the epilogue should run along its channels, and not along its rows."""
    kinds = ("place", "channel") if region is op.image else ("m", "n")
    width, channel = (analysis.iterators[op][op.axes(kind)[-1]] for kind in kinds)
    accesses = [each for each in region.walk() if isinstance(each, Access)]
    stores = [each for each in accesses if isinstance(each, loop.StoreOp)]
    return any(
        dims.stride(address, channel) != 0 and dims.stride(address, width) != 1
        for address in map(analysis.address, stores or accesses)
    )


class _Mover:
    def __init__(self, op: ConvOp, body: BodyBuilder, block: Block) -> None:
        self.op, self.body, self.block, self.lanes = op, body, block, block.lanes
        self.rank = len(op.window)

    def buffer(self, start: Pointer) -> Buffer:
        return Buffer(start.address, TensorType.of(start.dtype, [dims.MAX_SIZE]))

    def along(self, count: Dim, element: Callable[[Dim], object]) -> None:
        """A vector loop whose last vector overlaps the one before, since masks are slow."""
        body, lanes = self.body, self.lanes

        def overlapping() -> None:
            with for_range(0, count, lanes) as step:
                start = step if count % lanes == 0 else opaque(dims.minimum(step, count - lanes))
                body.vector_loop(lanes, lanes, lambda lane: element(start + lane))

        if isinstance(count, int):
            overlapping() if count >= lanes else body.vector_loop(count, lanes, element)
            return
        with when(integer(count) >= lanes):
            overlapping()
        with otherwise():
            body.vector_loop(count % lanes, lanes, element)

    def transpose(self, source: Pointer, target: Pointer, shape: Shape, strides: Shape) -> None:
        """Whole squares of a matrix. `strides` are those of the source's and the target's rows."""
        lanes = self.lanes
        with for_range(0, shape[0], lanes) as row, for_range(0, shape[1], lanes) as column:
            start, end = source + row * strides[0] + column, target + column * strides[1] + row
            square = [start.load(i * strides[0], lanes) for i in range(lanes)]
            for i, vector in enumerate(kernels.transpose(square)):
                end.store(vector, i * strides[1])


class ImageStager(_Mover):
    """Copies `channels` of a block's inputs into `planes`, in the layout that `Block` describes."""

    def __init__(
        self, op: ConvOp, body: BodyBuilder, block: Block, channels: int, overrun: Dim
    ) -> None:
        """`overrun` is how far the last tile may read past the planes."""
        super().__init__(op, body, block)
        self.channels, last = channels, block.columns
        self.is_interleaved = has_channels_last(op, op.image, body.analysis)
        self.is_shuffled = 1 < last.stride <= MOST_SHUFFLED_STRIDE and last.dilation == 1
        self.held = rounded_up(channels, self.lanes) if self.is_interleaved else channels
        self.planes = body.scratch.take(op.dtype, self.held * block.channel + overrun)
        # The image is first written here, among zeros.
        self.landing, self.landing_size = self.planes, self.held * block.channel
        if self.is_interleaved or self.is_shuffled:
            if not self.is_interleaved:
                self.landing_size = math.prod(block.phases[:-1]) * block.plane * last.stride
            self.landing = body.scratch.take(op.dtype, self.landing_size)

    def clear(self) -> None:
        """Write the padding. It stays valid for all channels of one block."""
        zeros = kernels.splat(Scalar.literal(0, self.op.dtype), self.lanes)
        with for_range(0, self.landing_size, self.lanes) as position:
            self.landing.store(zeros, position)

    def stage(self, image: Dim, corner: Shape, first_channel: Dim) -> None:
        block = self.block
        origins = [
            at * span.stride - span.pad for at, span in zip(corner, block.spans, strict=True)
        ]

        def copy(place: Shape, channel: Dim, position: Dim) -> None:
            index = self.op.index(
                batch=[image], place=place[-self.rank :], channel=[first_channel + channel]
            )
            [value] = self.body.run_region(self.op, self.op.image, index)
            self.buffer(self.landing).store(value, [position], self.body.lanes)

        if self.is_interleaved:

            def pixels(count: Dim, element: Callable[[Dim], object]) -> None:
                with for_range(0, count) as column:
                    element(column)

            def pixel(place: Shape, position: Dim) -> None:
                self.along(self.channels, lambda c: copy(place, c, position * self.held + c))

            self._visit(block.spans, origins, 1, pixels, pixel)
            shape = block.channel, self.held
            self.transpose(self.landing, self.planes, shape, shape[::-1])
            return
        *outer, last = block.spans
        with for_range(0, self.channels) as channel:
            scale, start = 1, channel * block.channel
            if self.is_shuffled:
                scale, start = last.stride, 0
                last = replace(last, stride=1, block=(last.block - 1) * scale + 1)
            self._visit(
                [*outer, last], origins, scale, self.along, lambda p, i: copy(p, channel, start + i)
            )
            if self.is_shuffled:
                self._split_phases(self.planes + channel * block.channel)

    def _visit(
        self,
        spans: Sequence[Span],
        origins: Sequence[Dim],
        scale: int,
        along: Callable[[Dim, Callable[[Dim], object]], None],
        element: Callable[[Shape, Dim], None],
    ) -> None:
        """Each place inside the image, with its position in planes that are `scale` times wider."""
        with ExitStack() as loops:
            phase = [loops.enter_context(for_range(0, span.phases)) for span in spans]
            place: list[Dim] = []
            position = dims.linearize(phase, [span.phases for span in spans]) * self.block.plane
            for span, origin, i in zip(spans[:-1], origins, phase, strict=False):
                first, start, count = _inside(span, origin + i * span.dilation)
                step = loops.enter_context(for_range(0, count))
                place.append(start + step * span.stride)
                position += (first + step) * self.block.pitch
            span = spans[-1]
            first, start, count = _inside(span, origins[-1] + phase[-1] * span.dilation)
            row = opaque(position * scale + first)
            along(count, lambda j: element((*place, start + j * span.stride), row + j))

    def _split_phases(self, planes: Pointer) -> None:
        block, lanes, stride = self.block, self.lanes, self.block.columns.stride
        *outer, phases = block.phases
        with for_range(0, math.prod(outer)) as row, for_range(0, block.plane, lanes) as position:
            wide = self.landing.load((row * block.plane + position) * stride, lanes * stride)
            for phase in range(phases):
                vector = kernels.shuffle([wide], range(phase, wide.lanes, stride))
                planes.store(vector, (row * phases + phase) * block.plane + position)


def _inside(span: Span, origin: Dim) -> tuple[Dim, Dim, Dim]:
    """A phase's first element inside the image, that element's place, and how many are inside."""
    origin = opaque(origin)
    first = opaque(dims.maximum(ceildiv(-origin, span.stride), 0))
    end = dims.minimum(ceildiv(span.size - origin, span.stride), span.length)
    return first, opaque(origin + first * span.stride), opaque(dims.maximum(end - first, 0))


class Finisher(_Mover):
    """Holds a plane of `sums` for each of some filters, and passes them to the epilogue."""

    def __init__(
        self, op: ConvOp, body: BodyBuilder, block: Block, filters: int, pitch: Dim, plane: Dim
    ) -> None:
        super().__init__(op, body, block)
        self.pitch, self.plane = pitch, plane
        self.is_interleaved = has_channels_last(op, op.epilogue, body.analysis)
        self.held = rounded_up(filters, self.lanes) if self.is_interleaved else filters
        self.sums = body.scratch.take(op.dtype, self.held * plane)
        self.interleaved = body.scratch.take(op.dtype, self.held * plane * self.is_interleaved)

    def finish(
        self, image: Dim, corner: Shape, counts: Shape, first: Dim, skipped: Dim, filters: Dim
    ) -> None:
        """`first` is the filter of the first plane. After `skipped` planes, `filters` are due."""
        *outer, top, left = corner

        def element(number: Dim, row: Dim, column: Dim, sums: Pointer, position: Dim) -> None:
            pixel = [*outer, top + row, left + column][-self.rank :]
            index = self.op.index(batch=[image], m=pixel, n=[first + skipped + number])
            total = self.buffer(sums).load([position], self.body.lanes)
            self.body.run_region(self.op, self.op.epilogue, index, total)

        if self.is_interleaved:
            shape = self.held, self.plane
            self.transpose(self.sums, self.interleaved, shape, shape[::-1])
            with for_range(0, counts[0]) as row, for_range(0, counts[1]) as column:
                sums = self.interleaved + (row * self.pitch + column) * self.held + skipped
                self.along(filters, lambda n: element(n, row, column, sums, n))
            return
        with for_range(0, filters) as number, for_range(0, counts[0]) as row:
            sums = self.sums + (skipped + number) * self.plane + row * self.pitch
            self.along(counts[1], lambda column: element(number, row, column, sums, column))
