"""The schedule of a direct convolution.

A work item stages a block of the image for some groups. For a few filters at a time, it then stages
their weights and covers the block with register tiles.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Self

from onnxcc.backends.common.accesses import cost, is_idempotent, steps
from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.backends.common.schedules import OtherKind, Schedule, Subject
from onnxcc.backends.cpu.direct.blocks import Block, Span, rounded_up, spans_of, spread
from onnxcc.backends.cpu.direct.choice import typical
from onnxcc.backends.cpu.direct.staging import Finisher, ImageStager, has_channels_last
from onnxcc.backends.cpu.direct.tiles import MOST_FILTERS, MOST_VECTORS, PixelTile
from onnxcc.backends.cpu.gemm import Share
from onnxcc.backends.cpu.loops import grain
from onnxcc.dialects import dims
from onnxcc.dialects.builders.arithmetic import not_equal
from onnxcc.dialects.builders.kernels import Cell, for_range, opaque, when
from onnxcc.dialects.builders.scalars import integer
from onnxcc.dialects.dims import THREADS, Dim, Shape, ceildiv
from onnxcc.dialects.structured import ConvOp
from onnxcc.lowering.provider import Frame, Unsuitable, Work

FEWEST_PIXELS, MOST_PIXELS = 256, 4096
MOST_SMALL_GROUPS = 8
ITEMS_PER_HELPER = 8


@dataclass(frozen=True)
class DirectConv(Schedule):
    name = "cpu.direct_conv"

    pixels: int
    """About how many pixels a work item has."""
    columns: int
    """About how many of them lie in one row, at most."""
    groups: int
    """How many groups a work item has."""
    filters: int
    """How many filters the register tile has."""
    vectors: int
    """How many vectors of pixels the register tile has."""
    stacked: int
    """With 1, the tile's vectors lie below each other. With 0, they follow each other."""

    @classmethod
    def default(cls, subject: Subject) -> Self:
        op, target = _convolution(subject), subject.target
        lanes, (depth, filters) = target.lanes(op.dtype), _per_group(op)
        groups, spans = _groups_per_item(op, subject, lanes), spans_of(op)
        planes = groups * depth * math.prod(span.phases for span in spans)
        fitting = target.l2_bytes // 4 // (planes * op.dtype.bytes)
        pixels = max(min(fitting, MOST_PIXELS // min(filters, 4)), FEWEST_PIXELS)
        rows = min(typical(spans[-2].count), max(4 * spans[-2].halo, 1))
        columns = max(pixels // rows, FEWEST_PIXELS // 2)
        spans = [replace(span, count=typical(span.count, span.stride)) for span in spans]
        if len(op.window) == 1 and not isinstance(op.sizes("m")[0], int):
            spans[-1] = replace(spans[-1], count=columns)  # a signal is long

        def time(tile: PixelTile) -> int:
            return typical(tile.estimate(_block(spans, pixels, columns, tile), filters))

        tile = min(PixelTile.choices(filters, lanes, target.vector_registers), key=time)
        return cls(pixels, columns, groups, tile.filters, tile.vectors, int(tile.is_stacked))

    def check(self, subject: Subject) -> None:
        op = _convolution(subject)
        self.require("pixels", range(1, 65537))
        self.require("columns", range(1, 65537))
        self.require("groups", _divisors(op.groups.data))
        self.require("filters", range(1, min(_per_group(op)[1], MOST_FILTERS) + 1))
        self.require("vectors", range(1, MOST_VECTORS + 1))
        self.require("stacked", (0, 1))

    def build(self, subject: Subject, frame: Frame) -> Work:
        return _Convolver(self, _convolution(subject), subject.builder(frame)).share()


def _block(spans: list[Span], pixels: int, columns: int, tile: PixelTile) -> Block:
    is_rectangle = tile.is_stacked or spans[-2].count == 1
    return Block.of(
        spans, pixels, columns, tile.lanes, tile.shape if is_rectangle else (1, tile.lanes)
    )


def _convolution(subject: Subject) -> ConvOp:
    if not isinstance(op := subject.op, ConvOp):
        raise OtherKind("it is no loop.conv")
    if not all(isinstance(size, int) and size for size in op.sizes("n", "channel")):
        raise Unsuitable("it needs fixed numbers of channels and filters")
    if not is_idempotent(op):
        raise Unsuitable("its vectors overlap, so the op must not read a buffer that it writes")
    return op


def _per_group(op: ConvOp) -> tuple[int, int]:
    """The channels and the filters of one group."""
    filters, channels = map(typical, op.sizes("n", "channel"))
    return channels // op.groups.data, filters // op.groups.data


def _divisors(count: int) -> list[int]:
    return [each for each in range(1, count + 1) if count % each == 0]


def _groups_per_item(op: ConvOp, subject: Subject, lanes: int) -> int:
    """Where channels come last, enough groups to fill their vectors. Small planes go in batches."""
    sides = zip((op.image, op.epilogue), _per_group(op), strict=True)
    widths = [width for region, width in sides if has_channels_last(op, region, subject.analysis)]
    if not widths:
        pixels = math.prod(map(typical, op.sizes("place")))
        fitting = max(MOST_PIXELS // max(pixels * max(_per_group(op)), 1), 1)
        return max(
            each for each in _divisors(op.groups.data) if each <= min(fitting, MOST_SMALL_GROUPS)
        )
    width = min(widths)
    enough = [each for each in _divisors(op.groups.data) if each * width >= lanes]
    whole = [each for each in enough if each * width % lanes == 0 and each * width <= 4 * lanes]
    return (whole or enough or [op.groups.data])[0]


class _Convolver:
    def __init__(self, schedule: DirectConv, op: ConvOp, body: BodyBuilder) -> None:
        self.groups, self.op, self.body = schedule.groups, op, body
        lanes, registers = body.target.lanes(op.dtype), body.target.vector_registers
        shape = schedule.filters, schedule.vectors, bool(schedule.stacked)
        self.tile = tile = PixelTile(*shape, lanes, registers)
        self.block = block = _block(spans_of(op), schedule.pixels, schedule.columns, tile)
        self.depth, self.filters = _per_group(op)
        self.k = self.depth * math.prod(op.window)

        # A round is the filters of each group that may go to the epilogue together.
        is_interleaved = has_channels_last(op, op.epilogue, body.analysis)
        self.round = tile.filters
        if self.groups > 1:
            self.round = self.filters
        elif is_interleaved:
            self.round = min(self.filters, math.lcm(tile.filters, lanes))

        # A tile that is a rectangle goes straight to the epilogue, whose stores then overlap the
        # next tile's arithmetic.
        self.finishes_tiles = not is_interleaved and (tile.is_stacked or block.rows.block == 1)
        covered = tile.cover(block, block.rows.block, block.columns.block)
        rows, columns = tile.shape if self.finishes_tiles else map(rounded_up, covered, tile.shape)
        pitch = columns if tile.is_stacked or self.finishes_tiles else block.pitch
        filters = tile.filters if self.finishes_tiles else self.groups * self.round
        overrun = tile.vectors * tile.step(block.pitch) + lanes
        self.image = ImageStager(op, body, block, self.groups * self.depth, overrun)
        self.results = Finisher(op, body, block, filters, pitch, spread(rows * columns, lanes))
        self.weights = body.scratch.take(op.dtype, self.k * tile.filters)

    def share(self) -> Work:
        op, frame, spans = self.op, self.body.frame, self.block.spans
        places = [*op.sizes("batch"), *(span.blocks for span in spans)]
        chunks, rounds = op.groups.data // self.groups, self.filters // self.round
        # Threads that share one block's filters each stage it, so they do that only if they must.
        wanted = ITEMS_PER_HELPER * (THREADS.dim - 1)
        others = dims.maximum(dims.product(places) * chunks, 1)
        shares = dims.clamp(ceildiv(wanted, others), 1, ceildiv(rounds, 2))
        counts = [opaque(count) for count in (dims.product(places), chunks, shares)]
        cleared = Cell.holding(integer(-1))
        with for_range(frame.first_item, frame.end_item) as item:
            place, chunk, part = map(opaque, dims.delinearize(item, counts))
            with when(not_equal(cleared.get(), integer(place))):
                self.image.clear()
                cleared.set(integer(place))
            image, *numbers = map(opaque, dims.delinearize(place, list(map(opaque, places))))
            corner = tuple(opaque(n * span.block) for n, span in zip(numbers, spans, strict=True))
            group = chunk * self.groups
            self.image.stage(image, corner, group * self.depth)
            own = Share.of(rounds, counts[-1], part)
            # A short last round overlaps the one before, and so goes to the same thread.
            extra = dims.eq(part + 1, counts[-1]) if self.filters % self.round else 0
            with for_range(0, own.count + extra) as number:
                start = _overlapping((own.start + number) * self.round, self.round, self.filters)
                self.build_round(image, corner, group, group * self.filters + start)
        pixels = self.block.rows.block * self.block.columns.block
        work = pixels * self.groups * self.filters * (self.k + cost(steps(op.epilogue)))
        items = dims.product(places) * chunks * shares
        return Work(items, grain(work // (4 * shares)), self.body.scratch.bytes)

    def build_round(self, image: Dim, corner: Shape, group: Dim, first: Dim) -> None:
        tile, block, results = self.tile, self.block, self.results
        counts = tuple(map(_count_from, block.spans[-2:], corner[-2:]))
        with (
            for_range(0, self.groups) as member,
            for_range(0, ceildiv(self.round, tile.filters)) as step,
        ):
            number = _overlapping(step * tile.filters, tile.filters, self.round)
            number += member * self.filters
            self.stage_weights(first + number)
            streams = results.streams(image, corner, first + number, tile.filters)
            if self.op.groups.data > self.groups:
                later = (group + self.groups + member) * self.depth
                streams += self.image.streams(image, corner, later, self.depth)
            with self.tiles(*counts) as (row, column):
                for stream in streams:
                    stream.fetch(tile.vectors * tile.lanes)
                offset = member * self.depth * block.channel + row * block.pitch + column
                sums = tile.accumulate(block, self.depth, self.image.planes + offset, self.weights)
                if self.finishes_tiles:
                    place = (*corner[:-2], corner[-2] + row, corner[-1] + column)
                    size = tuple(map(_within_block, block.spans[-2:], counts, tile.shape))
                    results.finish_tile(tile, sums, image, place, size, first + number)
                else:
                    results.keep(tile, sums, number * results.plane + row * results.pitch + column)
        if not self.finishes_tiles:
            results.finish(image, corner, counts, first)

    @contextmanager
    def tiles(self, rows: Dim, columns: Dim) -> Iterator[Shape]:
        """Loops over the first rows and columns of the tiles."""
        with ExitStack() as loops:
            corner = []
            covered = self.tile.cover(self.block, rows, columns)
            for count, size in zip(covered, self.tile.shape, strict=True):
                start = loops.enter_context(for_range(0, ceildiv(count, size))) * size
                corner.append(_overlapping(start, size, count) if self.finishes_tiles else start)
            yield tuple(corner)

    def stage_weights(self, first: Dim) -> None:
        """A tile's weights, in the order in which it takes them."""
        op, body, count = self.op, self.body, self.tile.filters
        extents, buffer = (self.depth, *op.window), self.image.buffer(self.weights)
        with ExitStack() as loops:
            channel, *tap = (loops.enter_context(for_range(0, extent)) for extent in extents)
            position = dims.linearize([channel, *tap], extents) * count

            def copy(number: Dim) -> None:
                index = op.index(n=[first + number], k=[*tap, channel])
                [weight] = body.run_region(op, op.filter, index)
                buffer.store(weight, [position + number], body.lanes)

            body.vector_loop(count, count, copy)


def _overlapping(start: Dim, size: int, total: Dim) -> Dim:
    """Where a piece of `size` begins that is due at `start`, and must end within `total`."""
    return (
        start if total % size == 0 else opaque(dims.minimum(start, dims.maximum(total - size, 0)))
    )


def _within_block(span: Span, count: Dim, size: int) -> Dim:
    """How much of a tile's `size` lies inside a block that has `count` results along `span`."""
    shortest = span.count - (span.blocks - 1) * span.block
    return size if dims.surely_le(size, shortest) else opaque(dims.minimum(count, size))


def _count_from(span: Span, start: Dim) -> Dim:
    """How many results the block that begins at `start` has along `span`."""
    if span.blocks == 1 or span.count % span.block == 0:
        return span.block
    return opaque(dims.clamp(span.count - start, 0, span.block))
