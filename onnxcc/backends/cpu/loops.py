"""The generic schedule: threads share its outer axes, and one axis fills the vectors."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Self

from xdsl.ir import Operation

from onnxcc.backends.common.accesses import (
    cost,
    has_uniform_loops,
    loops_in,
)
from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.backends.common.schedules import Fallback, Subject
from onnxcc.backends.cpu import vectorizing
from onnxcc.backends.cpu.gathering import GatheringBuilder
from onnxcc.backends.cpu.narrow_rows import NarrowRowsBuilder, reduces_narrow_rows
from onnxcc.backends.cpu.prefetching import PrefetchingBuilder
from onnxcc.dialects import dims
from onnxcc.dialects.builders.kernels import for_range, opaque
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.lowering.provider import Frame, Unsuitable, Work

LEAST_SHARED_COST = 1 << 15
"""Work of a lower `cost` ends before another thread could start on it."""


def grain(cost_per_item: Dim) -> Dim:
    return dims.ceildiv(LEAST_SHARED_COST, dims.maximum(cost_per_item, 1))


def shared_piece(length: Dim, rows: Dim, limit: int, unit: int) -> Dim:
    """How much of a row a work item takes: `limit`, or fewer `unit`s if threads would be idle."""
    parts = dims.ceildiv(dims.THREADS.dim, dims.maximum(rows, 1))
    return dims.clamp(dims.ceildiv(length, unit * parts) * unit, min(unit, limit), limit)


@contextmanager
def items(frame: Frame, counts: Sequence[Dim]) -> Iterator[Shape]:
    """The index among `counts` of each item that the kernel is called for."""
    with for_range(frame.first_item, frame.end_item) as item:
        yield tuple(map(opaque, dims.delinearize(item, counts)))


@contextmanager
def items_by_rows(frame: Frame, counts: Sequence[Dim]) -> Iterator[Shape]:
    """Like `items`, but with a loop for each axis, which pays if an item is little work."""
    first, end = frame.first_item, frame.end_item
    ranges: list[tuple[Dim, Dim]] = []
    for count in reversed(counts):
        ranges.insert(0, (first, end))
        size = dims.maximum(count, 1)
        first, end = opaque(first // size), opaque(dims.ceildiv(end, size))
    index: list[Dim] = []
    row: Dim = 0
    with ExitStack() as loops:
        for count, (first, end) in zip(counts, ranges, strict=True):
            step: Dim = 0
            if count != 1:
                row = opaque(row * count)
                start, stop = dims.maximum(first - row, 0), dims.minimum(end - row, count)
                step = loops.enter_context(for_range(start, stop))
            index.append(step)
            row += step
        yield tuple(index)


@dataclass(frozen=True)
class Generic(Fallback):
    name = "cpu.generic"

    vectors: int
    """How many vectors of the last axis run at once. With 0, the inner loops are vectorised."""

    @classmethod
    def default(cls, subject: Subject) -> Self:
        return cls(cls.ASKED_FOR, vectorizing.choose_vectors(subject))

    @classmethod
    def proposals(cls, subject: Subject) -> Iterator[tuple[Dim, Self]]:
        if not (usual := cls.default(subject)).vectors:
            yield vectorizing.when_loops_are_short(subject), cls(cls.ASKED_FOR, vectors=1)
        yield 1, usual

    def check(self, subject: Subject) -> None:
        self.require("vectors", (0, 1, 2, 4, 8))
        if self.vectors and not subject.nest.body.block.args:
            raise Unsuitable("it has no axis to vectorise, so vectors must be 0")
        if self.vectors and not has_uniform_loops(subject.nest, subject.nest.body.block.args[-1]):
            raise Unsuitable("its inner loops vary in length, so vectors must be 0")

    def build(self, subject: Subject, frame: Frame) -> Work:
        nest, block = subject.nest, subject.nest.body.block
        body = self._builder(subject)(
            subject.nest_frame(frame), subject.target, subject.nest_analysis
        )
        step_cost = dims.maximum(cost(list(block.ops)), 1)
        if self.vectors or (block.args and not any(loops_in(nest))):
            return _build_rows(subject, body, self.vectors, step_cost)
        extents = body.analysis.merged_extents(nest)
        with items_by_rows(body.frame, extents) as place:
            body.run(block, *place)
        return Work(dims.product(extents), grain(step_cost), body.scratch.bytes)

    def _builder(self, subject: Subject) -> type[BodyBuilder]:
        if self.vectors:
            return NarrowRowsBuilder if reduces_narrow_rows(subject) else BodyBuilder
        return PrefetchingBuilder if any(loops_in(subject.nest)) else GatheringBuilder


def _build_rows(subject: Subject, body: BodyBuilder, vectors: int, step_cost: Dim) -> Work:
    """An item is a piece of the last axis, so that one long row can be shared too."""
    nest, block = subject.nest, subject.nest.body.block
    width = body.target.lanes(vectorizing.lane_type(subject)) * vectors or 1
    *outer, length = body.analysis.merged_extents(nest)
    if row := vectors and vectorizing.short_row(subject):
        *outer, rows, _ = body.analysis.merged_extents(nest, -2)
        is_cheap = dims.surely_le(step_cost, vectorizing.CHEAP_BODY)
        length, width = rows * row, body.target.lanes() * vectors
        width = width * row if is_cheap else math.lcm(width, row)
    piece = width
    if isinstance(step_cost, int):
        piece *= max(LEAST_SHARED_COST // (step_cost * width), 1)
    is_whole = dims.surely_le(1, length) and dims.surely_le(length, piece)
    pieces = 1 if is_whole else dims.ceildiv(length, piece)
    invariant = vectorizing.invariant_ops(nest, block.args[len(outer) :])
    varying = [op for op in block.ops if op not in invariant]
    is_copy = not row and vectorizing.is_copy(subject)

    def run(ops: Sequence[Operation], step: Dim) -> None:
        body.bind(block, [*index, *([step // row, step % row] if row else [step])])
        for op in ops:
            body.step(op)

    # A copy's pieces are long, and with them outermost a short row pays nothing for them.
    with items_by_rows(body.frame, [pieces, *outer] if is_copy else [*outer, pieces]) as place:
        number, index = (place[0], place[1:]) if is_copy else (place[-1], place[:-1])
        count = length if is_whole else _piece_length(length, piece, number, width)
        sweep = body.overlapping_loop if is_copy else body.vector_loop
        if vectors > 1 and not isinstance(length, int) and vectorizing.shares_indices(subject):
            sweep = body.interleaved_loop
        run(invariant, 0)
        if isinstance(body, GatheringBuilder) and vectorizing.only_gathers(nest):
            body.unrolled_loop(count, lambda i: run(varying, number * piece + i))
        else:
            sweep(count, width, lambda i: run(varying, number * piece + i))
    item_cost = step_cost * dims.minimum(length, piece)
    return Work(dims.product(outer) * pieces, grain(item_cost), body.scratch.bytes)


def _piece_length(length: Dim, piece: int, number: Dim, width: int) -> Dim:
    """Written as a multiple of `width` if it is one, so that the loop needs no tail."""
    unit = width if length % width == 0 else 1
    return unit * opaque(dims.clamp((length - number * piece) // unit, 0, piece // unit))
