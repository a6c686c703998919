"""Moves a direct convolution's operands into scratch memory, and its sums out to the epilogue.

The op's regions run along whichever axis is contiguous in memory. If that is the channels, they
meet an interleaved buffer, which is transposed in registers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from xdsl.ir import Region

from onnxcc.backends.common.accesses import Access, Analysis, buffer_of, cost, is_direct, steps
from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.backends.common.memory import CACHE_LINE, Buffer
from onnxcc.backends.cpu.column_major import transpose_squares
from onnxcc.backends.cpu.direct.blocks import Block, Span, rounded_up
from onnxcc.backends.cpu.direct.tiles import PixelTile
from onnxcc.backends.cpu.small_k import MOST_EPILOGUE_COST
from onnxcc.dialects import dims, loop
from onnxcc.dialects.attributes import TensorType
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.kernels import Cell, Pointer, for_range, opaque, otherwise, when
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import Dim, Shape, ceildiv
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.structured import ConvOp

MOST_PREFETCHED_PLANES = 4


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


class Stream:
    """Memory that is prefetched while the tiles run, since nothing else overlaps it with them."""

    def __init__(self, start: Pointer, elements_per_pixel: int) -> None:
        self.place, self.pixel_bytes = (
            Cell.holding(start.address),
            elements_per_pixel * start.dtype.bytes,
        )

    def fetch(self, pixels: int) -> None:
        start, size = Pointer(self.place.get(), DType.U8), pixels * self.pixel_bytes
        for offset in range(0, size, CACHE_LINE):
            (start + offset).prefetch()
        self.place.set((start + size).address)


class _Mover:
    def __init__(self, op: ConvOp, body: BodyBuilder, block: Block) -> None:
        self.op, self.body, self.block, self.lanes = op, body, block, block.lanes
        self.rank = len(op.window)

    def buffer(self, start: Pointer) -> Buffer:
        return Buffer(start.address, TensorType.of(start.dtype, [dims.MAX_SIZE]))

    def addresses(self, region: Region, index: Shape) -> list[Pointer]:
        """Where the region's accesses to whole tensors go at `index`."""
        body = self.body
        body.bind_axes(self.op, index)
        return [
            buffer.pointer + dims.linearize(body.resolve(each), buffer.shape)
            for each in region.block.ops
            if isinstance(each, Access) and is_direct(each) and len(each.variables) > 1
            if (buffer := body.buffers.get(buffer_of(each))) is not None
        ]

    def along(self, count: Dim, element: Callable[[Dim], object]) -> None:
        self.body.overlapping_loop(count, self.lanes, element)


class ImageStager(_Mover):
    """Copies `channels` of a block's inputs into `planes`, in the layout that `Block` describes."""

    def __init__(
        self, op: ConvOp, body: BodyBuilder, block: Block, channels: int, overrun: Dim
    ) -> None:
        """`overrun` is how far the last tile may read past the planes."""
        super().__init__(op, body, block)
        self.channels = channels
        self.is_interleaved = has_channels_last(op, op.image, body.analysis)
        self.held = rounded_up(channels, self.lanes) if self.is_interleaved else channels
        self.planes = body.scratch.take(op.dtype, self.held * block.channel + overrun)
        # The image is first written here, among zeros.
        self.landing = self.planes
        if self.is_interleaved:
            self.landing = body.scratch.take(op.dtype, self.held * block.channel)

    def clear(self) -> None:
        """Write the padding. It stays valid for all channels of one block."""
        zeros = kernels.splat(Scalar.literal(0, self.op.dtype), self.lanes)
        with for_range(0, self.held * self.block.channel, self.lanes) as position:
            self.landing.store(zeros, position)

    def streams(self, image: Dim, corner: Shape, first: Dim, count: int) -> list[Stream]:
        """The planes of `count` channels that a later item will stage."""
        spans = self.block.spans
        inputs = math.prod(span.stride for span in spans[-2:])
        if self.is_interleaved or count * inputs > MOST_PREFETCHED_PLANES:
            return []
        place = [at * span.stride for at, span in zip(corner, spans, strict=True)][-self.rank :]
        indices = (
            self.op.index(batch=[image], place=place, channel=[first + n]) for n in range(count)
        )
        return [Stream(at, inputs) for i in indices for at in self.addresses(self.op.image, i)]

    def stage(self, image: Dim, corner: Shape, first: Dim) -> None:
        op, body, block = self.op, self.body, self.block

        def copy(outer: Shape, column: Dim, channel: Dim, position: Dim) -> None:
            place = (*outer, column)[-self.rank :]
            index = op.index(batch=[image], place=place, channel=[first + channel])
            [value] = body.run_region(op, op.image, index)
            self.buffer(self.landing).store(value, [position], body.lanes)

        with ExitStack() as loops:
            channel = 0 if self.is_interleaved else loops.enter_context(for_range(0, self.channels))
            phase = [loops.enter_context(for_range(0, count)) for count in block.phases]
            *outer, (skipped, left, length) = map(_inside, block.spans, corner, phase)
            origin = dims.linearize(phase, block.phases) * block.plane + skipped
            stride = block.columns.stride
            if self.is_interleaved:
                with self._rows(outer) as (place, row), for_range(0, length) as j:
                    pixel = opaque(origin + row + j) * self.held
                    column = left + j * stride
                    self.along(self.channels, lambda c: copy(place, column, c, pixel + c))
            else:

                def strip(j: Dim) -> None:
                    """Rows are the inner loop, because one that is short has much overhead."""
                    with self._rows(outer) as (place, row):
                        position = channel * block.channel + origin + row + j
                        copy(place, left + j * stride, channel, position)

                self.along(length, strip)
        if self.is_interleaved:
            shape = block.channel, self.held
            transpose_squares(self.landing, self.planes, shape, shape[::-1], self.lanes)

    @contextmanager
    def _rows(self, ranges: Sequence[tuple[Dim, Dim, Dim]]) -> Iterator[tuple[Shape, Dim]]:
        """Loops over the rows of a phase, giving each one's place and position in the plane."""
        with ExitStack() as loops:
            place: list[Dim] = []
            position: Dim = 0
            for span, (first, start, count) in zip(self.block.spans, ranges, strict=False):
                step = loops.enter_context(for_range(0, count))
                place.append(start + step * span.stride)
                position += (first + step) * self.block.pitch
            yield tuple(place), position


def _inside(span: Span, corner: Dim, phase: Dim) -> tuple[Dim, Dim, Dim]:
    """A phase's first element inside the image, that element's place, and how many are inside."""
    origin = opaque(corner * span.stride + phase * span.dilation - span.pad)
    first = opaque(dims.maximum(ceildiv(-origin, span.stride), 0))
    end = dims.minimum(ceildiv(span.size - origin, span.stride), span.length)
    return first, opaque(origin + first * span.stride), opaque(dims.maximum(end - first, 0))


class Finisher(_Mover):
    """Holds a plane of `sums` for each of some filters, and passes them to the epilogue."""

    def __init__(
        self, op: ConvOp, body: BodyBuilder, block: Block, filters: int, pitch: Dim, plane: Dim
    ) -> None:
        super().__init__(op, body, block)
        self.filters, self.pitch, self.plane = filters, pitch, plane
        self.is_interleaved = has_channels_last(op, op.epilogue, body.analysis)
        self.held = rounded_up(filters, self.lanes) if self.is_interleaved else filters
        self.sums = body.scratch.take(op.dtype, self.held * plane)
        self.interleaved = body.scratch.take(op.dtype, self.held * plane * self.is_interleaved)

    def streams(self, image: Dim, corner: Shape, first: Dim, filters: int) -> list[Stream]:
        """The planes that the epilogue will read and write for a tile's filters."""
        if self.is_interleaved:
            return []
        pixel = corner[-self.rank :]
        indices = (self.op.index(batch=[image], m=pixel, n=[first + n]) for n in range(filters))
        return [Stream(at, 1) for i in indices for at in self.addresses(self.op.epilogue, i)]

    def keep(self, tile: PixelTile, sums: Sequence[Sequence[Scalar]], position: Dim) -> None:
        for number, vectors in enumerate(sums):
            plane = self.sums + position + number * self.plane
            for i, vector in enumerate(vectors):
                plane.store(vector, i * tile.step(self.pitch))

    def finish_tile(
        self,
        tile: PixelTile,
        sums: Sequence[Sequence[Scalar]],
        image: Dim,
        corner: Shape,
        counts: Shape,
        first: Dim,
    ) -> None:
        """A whole tile goes from its registers through the epilogue, if that is short."""

        def from_registers() -> None:
            for number, vectors in enumerate(sums):
                for i, vector in enumerate(vectors):
                    row, column = (i, 0) if tile.is_stacked else (0, i * self.lanes)
                    finish_vector(first + number, row, column, vector)

        def finish_vector(n: Dim, row: Dim, column: Dim, total: Scalar) -> None:
            self.along(self.lanes, lambda j: self._run(image, corner, n, row, column + j, total))

        def from_memory() -> None:
            self.keep(tile, sums, 0)
            self.finish(image, corner, counts, first)

        is_whole = dims.product(map(dims.le, tile.shape, counts))
        if is_whole == 0 or not dims.surely_le(cost(steps(self.op.epilogue)), MOST_EPILOGUE_COST):
            from_memory()
        elif is_whole == 1:
            from_registers()
        else:
            with when(integer(is_whole) > 0):
                from_registers()
            with otherwise():
                from_memory()

    def finish(self, image: Dim, corner: Shape, counts: Shape, first: Dim) -> None:
        """The sums that are kept. `first` is the filter of the first plane."""

        def element(number: Dim, row: Dim, column: Dim) -> None:
            position = row * self.pitch + column
            if self.is_interleaved:
                sums, position = self.interleaved, position * self.held + number
            else:
                sums, position = self.sums, position + number * self.plane
            total = self.buffer(sums).load([position], self.body.lanes)
            self._run(image, corner, first + number, row, column, total)

        def strip(number: Dim, column: Dim) -> None:
            with for_range(0, counts[0]) as row:
                element(number, row, column)

        if self.is_interleaved:
            shape = self.held, self.plane
            transpose_squares(self.sums, self.interleaved, shape, shape[::-1], self.lanes)
            with for_range(0, counts[0]) as row, for_range(0, counts[1]) as column:
                self.along(self.filters, lambda number: element(number, row, column))
            return
        with for_range(0, self.filters) as number:
            if dims.surely_le(counts[1], self.lanes):
                self.along(counts[1], partial(strip, number))
            else:
                with for_range(0, counts[0]) as row:
                    self.along(counts[1], partial(element, number, row))

    def _run(self, image: Dim, corner: Shape, n: Dim, row: Dim, column: Dim, total: Scalar) -> None:
        pixel = [*corner[:-2], corner[-2] + row, corner[-1] + column][-self.rank :]
        index = self.op.index(batch=[image], m=pixel, n=[n])
        self.body.run_region(self.op, self.op.epilogue, index, total)
