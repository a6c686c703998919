"""The schedule of a direct convolution.

A work item stages a block of the image for some groups. A register tile of filters by vectors of
pixels then takes one broadcast weight after another. Its vectors either run on from one row into
the next, which fills them even if rows are short, or lie below each other and share their loads.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Self

from onnxcc.backends.common.accesses import cost, loaded_buffers, steps, stored_buffers
from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.backends.common.schedules import OtherKind, Schedule, Subject
from onnxcc.backends.cpu.direct.blocks import Block, Span, rounded_up, spans_of, spread
from onnxcc.backends.cpu.direct.choice import typical
from onnxcc.backends.cpu.direct.staging import Finisher, ImageStager, has_channels_last
from onnxcc.backends.cpu.gemm import Share
from onnxcc.backends.cpu.loops import grain
from onnxcc.dialects import dims
from onnxcc.dialects.builders.arithmetic import fma, not_equal
from onnxcc.dialects.builders.kernels import Cell, Pointer, for_range, opaque, when
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import THREADS, Dim, Shape, ceildiv
from onnxcc.dialects.structured import ConvOp
from onnxcc.lowering.provider import Frame, Unsuitable, Work

MOST_FILTERS, MOST_VECTORS = 12, 12
"""The limits of a register tile."""
FEWEST_PIXELS, MOST_PIXELS = 256, 4096
LATENCY = 8
"""How many independent multiply-adds keep a core busy."""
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
        tiles = itertools.product(
            range(min(filters, MOST_FILTERS), 0, -1), range(MOST_VECTORS, 0, -1), (0, 1)
        )
        choices = (cls(pixels, columns, groups, *tile) for tile in tiles)
        fit = (each for each in choices if each.registers(spans[-2]) <= target.vector_registers)
        spans = [replace(span, count=typical(span.count)) for span in spans]
        return min(fit, key=lambda each: each.estimate(each.block(spans, lanes), filters))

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

    def block(self, spans: list[Span], lanes: int) -> Block:
        tile = (self.vectors, lanes) if self.stacked else (1, lanes)
        return Block.of(spans, self.pixels, self.columns, lanes, tile)

    def registers(self, rows: Span) -> int:
        weights = self.filters * rows.window if self.stacked else min(self.filters, self.vectors)
        return self.filters * self.vectors + weights + 1

    def estimate(self, block: Block, filters: int) -> int:
        """The time for one column of taps, where a multiply-add takes 1 and a vector's load 2."""
        rows, columns, lanes = block.rows, block.columns, block.lanes
        if self.stacked:
            tiles = ceildiv(rows.block, self.vectors) * ceildiv(columns.block, lanes)
            vectors = rows.phases * (self.vectors + rows.halo)
        else:
            tiles = ceildiv((rows.block - 1) * block.pitch + columns.block, self.vectors * lanes)
            vectors = rows.window * self.vectors
        products = rows.window * max(self.filters * self.vectors, LATENCY)
        loads = 2 * vectors + rows.window * self.filters
        step = 8 * max(products, loads) + min(products, loads)
        return typical(rows.blocks * columns.blocks * ceildiv(filters, self.filters) * tiles * step)


def _convolution(subject: Subject) -> ConvOp:
    if not isinstance(op := subject.op, ConvOp):
        raise OtherKind("it is no loop.conv")
    if not all(isinstance(size, int) and size for size in op.sizes("n", "channel")):
        raise Unsuitable("it needs fixed numbers of channels and filters")
    if stored_buffers(op) & loaded_buffers(op):
        raise Unsuitable("its vectors overlap, so the op must not read a buffer that it writes")
    return op


def _per_group(op: ConvOp) -> tuple[int, int]:
    """The channels and the filters of one group."""
    filters, channels = map(typical, op.sizes("n", "channel"))
    return channels // op.groups.data, filters // op.groups.data


def _divisors(count: int) -> list[int]:
    return [each for each in range(1, count + 1) if count % each == 0]


def _groups_per_item(op: ConvOp, subject: Subject, lanes: int) -> int:
    """Where channels come last, enough groups to fill their vectors."""
    sides = zip((op.image, op.epilogue), _per_group(op), strict=True)
    widths = [width for region, width in sides if has_channels_last(op, region, subject.analysis)]
    if not widths:
        return 1
    width = min(widths)
    enough = [each for each in _divisors(op.groups.data) if each * width >= lanes]
    whole = [each for each in enough if each * width % lanes == 0 and each * width <= 4 * lanes]
    return (whole or enough or [op.groups.data])[0]


class _Convolver:
    def __init__(self, schedule: DirectConv, op: ConvOp, body: BodyBuilder) -> None:
        self.schedule, self.op, self.body = schedule, op, body
        self.lanes = lanes = body.target.lanes(op.dtype)
        self.block = block = schedule.block(spans_of(op), lanes)
        self.depth, self.filters = _per_group(op)
        self.k = self.depth * math.prod(op.window)

        # A round is the filters of each group that go to the epilogue together.
        self.round = schedule.filters
        if schedule.groups > 1:
            self.round = self.filters
        elif has_channels_last(op, op.epilogue, body.analysis):
            self.round = min(self.filters, math.lcm(schedule.filters, lanes))

        rows, columns = block.rows.block, block.columns.block
        if schedule.stacked:
            pitch, self.step = rounded_up(columns, lanes), block.pitch
            size = rounded_up(rows, schedule.vectors) * pitch
        else:
            pitch, self.step = block.pitch, lanes
            size = rounded_up((rows - 1) * pitch + columns, schedule.vectors * lanes)
        channels, filters = (schedule.groups * each for each in (self.depth, self.round))
        self.image = ImageStager(op, body, block, channels, schedule.vectors * self.step + lanes)
        self.results = Finisher(op, body, block, filters, pitch, spread(size, lanes))
        self.weights = body.scratch.take(op.dtype, self.k * schedule.filters)

    def share(self) -> Work:
        op, frame, spans = self.op, self.body.frame, self.block.spans
        places = [*op.sizes("batch"), *(span.blocks for span in spans)]
        chunks, rounds = op.groups.data // self.schedule.groups, ceildiv(self.filters, self.round)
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
            group = chunk * self.schedule.groups
            self.image.stage(image, corner, group * self.depth)
            own = Share.of(rounds, counts[-1], part)
            with for_range(0, own.count) as number:
                self.build_round(image, corner, group, (own.start + number) * self.round)
        pixels = self.block.rows.block * self.block.columns.block
        work = pixels * self.schedule.groups * self.filters * (self.k + cost(steps(op.epilogue)))
        items = dims.product(places) * chunks * shares
        return Work(items, grain(work // (4 * shares)), self.body.scratch.bytes)

    def build_round(self, image: Dim, corner: Shape, group: Dim, due: Dim) -> None:
        """A last round or tile that would be short overlaps the one before."""
        schedule, block = self.schedule, self.block
        counts = tuple(
            span.block
            if span.blocks == 1 or span.count % span.block == 0
            else opaque(dims.clamp(span.count - at, 0, span.block))
            for at, span in zip(corner[-2:], block.spans[-2:], strict=True)
        )
        start = _overlapping(due, self.round, self.filters)
        first = group * self.filters + start
        with (
            for_range(0, schedule.groups) as member,
            for_range(0, ceildiv(self.round, schedule.filters)) as tile,
        ):
            number = _overlapping(tile * schedule.filters, schedule.filters, self.round)
            number += member * self.filters
            self.stage_weights(first + number)
            planes = self.image.planes + member * self.depth * block.channel
            sums = self.results.sums + number * self.results.plane
            for source, target in self.tiles(*counts):
                self.build_tile(planes + source, sums + target)
        filters = opaque(schedule.groups * self.round - (due - start))
        self.results.finish(image, corner, counts, first, due - start, filters)

    def tiles(self, rows: Dim, columns: Dim) -> Iterator[tuple[Dim, Dim]]:
        """Opens the loops over the tiles, and gives a tile's offsets in the planes and the sums."""
        vectors, pitch = self.schedule.vectors, self.block.pitch
        if self.schedule.stacked:
            with for_range(0, rows, vectors) as row, for_range(0, columns, self.lanes) as column:
                yield row * pitch + column, row * self.results.pitch + column
        else:
            with for_range(0, (rows - 1) * pitch + columns, vectors * self.lanes) as position:
                yield position, position

    def stage_weights(self, first: Dim) -> None:
        """A tile's weights, in the order in which it takes them."""
        op, body, count = self.op, self.body, self.schedule.filters
        extents, buffer = (self.depth, *op.window), self.image.buffer(self.weights)
        with ExitStack() as loops:
            channel, *tap = (loops.enter_context(for_range(0, extent)) for extent in extents)
            position = dims.linearize([channel, *tap], extents) * count

            def copy(number: Dim) -> None:
                index = op.index(n=[first + number], k=[*tap, channel])
                [weight] = body.run_region(op, op.filter, index)
                buffer.store(weight, [position + number], body.lanes)

            body.vector_loop(count, count, copy)

    def build_tile(self, planes: Pointer, sums: Pointer) -> None:
        schedule, block, lanes = self.schedule, self.block, self.lanes
        filters, vectors = range(schedule.filters), range(schedule.vectors)
        zero = Scalar.literal(0, self.op.dtype)
        cells = {(f, v): Cell.holding(zero, lanes) for f in filters for v in vectors}
        # The operand that needs fewer registers stays in them, and the other streams past.
        unrolled = block.rows.window if schedule.stacked else 1
        terms = [(t, f, v) for t in range(unrolled) for f in filters for v in vectors]

        def source(term: tuple[int, int, int]) -> tuple[int, int]:
            phase, shift = map(typical, block.rows.locate(term[0]))
            return phase, shift + term[2]

        if schedule.stacked or schedule.filters < schedule.vectors:
            terms.sort(key=source)
        extents = [self.depth, *(span.window for span in block.spans)]
        with ExitStack() as loops:
            rolled = [*extents[:-2], extents[-2] // unrolled, extents[-1]]
            channel, *tap = (loops.enter_context(for_range(0, extent)) for extent in rolled)
            image = planes + channel * block.channel + block.offset(tap)
            kernel = self.weights + dims.linearize([channel, *tap], extents) * schedule.filters
            inputs: dict[tuple[int, int], Scalar] = {}
            weights: dict[tuple[int, int], Scalar] = {}
            for term in terms:
                (t, f, v), (phase, shift) = term, source(term)
                if (phase, shift) not in inputs:
                    offset = phase * block.columns.phases * block.plane + shift * self.step
                    inputs[phase, shift] = image.load(offset, lanes)
                if (t, f) not in weights:
                    weights[t, f] = kernel.load(t * extents[-1] * schedule.filters + f)
                cells[f, v].set(fma(weights[t, f], inputs[phase, shift], cells[f, v].get()))
        step = self.results.pitch if schedule.stacked else lanes
        for (f, v), cell in cells.items():
            (sums + f * self.results.plane).store(cell.get(), v * step)


def _overlapping(start: Dim, size: int, total: int) -> Dim:
    """Where a piece of `size` begins that is due at `start`, and must end within `total`."""
    return start if total % size == 0 else opaque(dims.minimum(start, total - size))
