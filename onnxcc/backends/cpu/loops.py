"""The generic schedule: threads share its outer axes, and one axis fills the vectors."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Self

from xdsl.traits import Pure

from onnxcc.backends.common.accesses import (
    Access,
    Analysis,
    IndependentLoop,
    cost,
    has_uniform_loops,
    is_direct,
    loops_in,
    may_vary,
)
from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.backends.common.runs import LONGEST_STRIDE
from onnxcc.backends.common.schedules import Fallback, Subject
from onnxcc.dialects import dims, loop, scalar
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.builders.kernels import for_range, opaque
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.dtypes import DType
from onnxcc.lowering.provider import Frame, Unsuitable, Work

LEAST_SHARED_COST = 1 << 15
"""Work of a lower `cost` ends before another thread could start on it."""
CARRYING_VECTORS = 4
"""Several accumulators hide the latency of a short sum, and share its loop's overhead."""
SHORT_BODY = 8
CHEAP_BODY = 16
"""The `cost` up to which a body is bound by its accesses, and not by its arithmetic."""


def grain(cost_per_item: Dim) -> Dim:
    return dims.ceildiv(LEAST_SHARED_COST, dims.maximum(cost_per_item, 1))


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
        if not _vectorises_last_axis(subject):
            return cls(cls.ASKED_FOR, vectors=0)
        shares_work = _is_one_short_sum(subject.nest) or _shares_indices(subject)
        return cls(cls.ASKED_FOR, CARRYING_VECTORS if shares_work else 1)

    def check(self, subject: Subject) -> None:
        self.require("vectors", (0, 1, 2, 4, 8))
        if self.vectors and not subject.nest.body.block.args:
            raise Unsuitable("it has no axis to vectorise, so vectors must be 0")
        if self.vectors and not has_uniform_loops(subject.nest, subject.nest.body.block.args[-1]):
            raise Unsuitable("its inner loops vary in length, so vectors must be 0")

    def build(self, subject: Subject, frame: Frame) -> Work:
        return _build_loops(subject.nest, subject.nest_builder(frame), self.vectors)


def _build_loops(nest: loop.NestOp, body: BodyBuilder, vectors: int) -> Work:
    frame, block = body.frame, nest.body.block
    extents = body.analysis.merged_extents(nest)
    step_cost = dims.maximum(cost(list(block.ops)), 1)
    if not vectors:
        with items_by_rows(frame, extents) as place:
            body.run(block, *place)
        return Work(dims.product(extents), grain(step_cost), body.scratch.bytes)

    width = body.target.lanes(_lane_type(nest)) * vectors
    *outer, length = extents
    if (row := _short_row(nest, body.analysis)) is not None:
        *outer, rows, _ = body.analysis.merged_extents(nest, -2)
        length = rows * row
        width = width * row if dims.surely_le(step_cost, CHEAP_BODY) else math.lcm(width, row)

    def run(index: Sequence[Dim], step: Dim) -> None:
        body.run(block, *index, *([step] if row is None else [step // row, step % row]))

    # An item is a piece of the last axis, so that one long row can be shared too.
    piece = width
    if isinstance(step_cost, int):
        piece *= max(LEAST_SHARED_COST // (step_cost * width), 1)
    is_whole = dims.surely_le(length, piece)
    pieces = 1 if is_whole else dims.ceildiv(length, piece)
    with items_by_rows(frame, [*outer, pieces]) as (*index, number):
        count = length if is_whole else _piece_length(length, piece, number, width)
        body.vector_loop(count, width, lambda i: run(index, number * piece + i))
    item_cost = step_cost * dims.minimum(length, piece)
    return Work(dims.product(outer) * pieces, grain(item_cost), body.scratch.bytes)


def _short_row(nest: loop.NestOp, analysis: Analysis) -> int | None:
    """The length of the last axis, if a vector should hold several whole rows of it.

    The rows of the result must follow each other. Shuffles then interleave the operands.
    """
    *outer, length = analysis.merged_extents(nest)
    ops = list(nest.body.block.ops)
    if not outer or outer[-1] == 1 or not isinstance(length, int) or any(op.regions for op in ops):
        return None
    accesses = [op for op in ops if isinstance(op, Access)]
    strides = {
        tuple(dims.stride(analysis.address(op), axis) for axis in analysis.axes(nest)[-2:])
        for op in accesses
        if isinstance(op, loop.StoreOp)
    }
    is_dense = strides == {(length, 1)} and all(map(is_direct, accesses))
    return length if is_dense and 1 < length <= LONGEST_STRIDE else None


def _lane_type(nest: loop.NestOp) -> DType:
    """Most nests compute in 32 bits. One that keeps to int16 has room for twice the lanes."""
    sources = (op for op in nest.walk() if isinstance(op, scalar.LoadOp | scalar.CastOp))
    return DType.I16 if {dtype_of(op.result) for op in sources} == {DType.I16} else DType.F32


def _is_one_short_sum(nest: loop.NestOp) -> bool:
    """Whether the only loop is a reduction with few live values, as in pooling."""
    loops = list(loops_in(nest))
    if len(loops) != 1 or not isinstance(loops[0], scalar.ReduceOp):
        return False
    return sum(not op.has_trait(Pure) for op in loops[0].walk()) <= SHORT_BODY


def _indirect_loads(nest: loop.NestOp) -> Iterator[tuple[scalar.LoadOp, bool]]:
    """Each load at an index from data, and whether that index differs along the last axis."""
    last = nest.body.block.args[-1]
    for op in nest.walk():
        if isinstance(op, scalar.LoadOp) and not is_direct(op):
            yield op, any(may_vary(value, last) for value in op.variables if value is not last)


def _shares_indices(subject: Subject) -> bool:
    """Whether a loop reads rows along the last axis at indices from data, as resampling does."""
    nest, analysis = subject.nest, subject.nest_analysis
    inner, last = {op for each in loops_in(nest) for op in each.walk()}, analysis.axes(nest)[-1]
    return any(
        load in inner and not differs and dims.stride(analysis.address(load), last) == 1
        for load, differs in _indirect_loads(nest)
    )


def _only_gathers(nest: loop.NestOp) -> bool:
    """Whether it does little but fetch single elements, which scalar loads do fastest."""
    ops = list(nest.body.block.ops)
    is_cheap = not any(op.regions for op in ops) and dims.surely_le(cost(ops), CHEAP_BODY)
    return is_cheap and any(differs for _, differs in _indirect_loads(nest))


def _piece_length(length: Dim, piece: int, number: Dim, width: int) -> Dim:
    """Written as a multiple of `width` if it is one, so that the loop needs no tail."""
    unit = width if length % width == 0 else 1
    return unit * opaque(dims.clamp((length - number * piece) // unit, 0, piece // unit))


def _vectorises_last_axis(subject: Subject) -> bool:
    """Whether the nest's last axis suits vectors better than the loops inside do."""
    nest, analysis, lanes = subject.nest, subject.nest_analysis, subject.target.lanes()
    axes = analysis.axes(nest)
    if not axes or not has_uniform_loops(nest, axes[-1].value) or _only_gathers(nest):
        return False
    if _shares_indices(subject):
        return True
    innermost = [
        inner
        for inner in loops_in(nest)
        if isinstance(inner, IndependentLoop) and analysis.axes(inner) and not any(loops_in(inner))
    ]
    lengths = [dims.product(analysis.resolve(inner)) for inner in innermost]
    if lengths and all(isinstance(n, int) and n < 2 * lanes and n % lanes for n in lengths):
        return True  # such short rows would be mostly tail
    outside = sum(analysis.contiguous_accesses(inner, axes[-1]) for inner in innermost)
    inside = sum(analysis.contiguous_accesses(op, analysis.axes(op)[-1]) for op in innermost)
    return outside >= inside
