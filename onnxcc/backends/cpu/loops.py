"""The generic schedule: threads share its outer axes, and one axis fills the vectors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from xdsl.traits import Pure

from onnxcc.backends.common.accesses import IndependentLoop, cost, has_uniform_loops, loops_in
from onnxcc.backends.common.bodies import BodyBuilder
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


def grain(cost_per_item: Dim) -> Dim:
    return dims.ceildiv(LEAST_SHARED_COST, dims.maximum(cost_per_item, 1))


@contextmanager
def items(frame: Frame, counts: Sequence[Dim]) -> Iterator[Shape]:
    """The index among `counts` of each item that the kernel is called for."""
    with for_range(frame.first_item, frame.end_item) as item:
        yield tuple(map(opaque, dims.delinearize(item, counts)))


@contextmanager
def items_by_rows(frame: Frame, counts: Sequence[Dim]) -> Iterator[Shape]:
    """Like `items`, but finds the outer axes once a row, which pays if an item is little work."""
    outer, length = counts[:-1], dims.maximum(counts[-1], 1)
    first, end = frame.first_item, frame.end_item
    with for_range(opaque(first // length), opaque(dims.ceildiv(end, length))) as row:
        index = tuple(map(opaque, dims.delinearize(row, outer)))
        start, stop = (
            dims.maximum(first - row * length, 0),
            dims.minimum(end - row * length, length),
        )
        with for_range(start, stop) as last:
            yield *index, last


@dataclass(frozen=True)
class Generic(Fallback):
    name = "cpu.generic"

    vectors: int
    """How many vectors of the last axis run at once. With 0, the inner loops are vectorised."""

    @classmethod
    def default(cls, subject: Subject) -> Self:
        if not _vectorises_last_axis(subject):
            return cls(cls.ASKED_FOR, vectors=0)
        return cls(cls.ASKED_FOR, CARRYING_VECTORS if _is_one_short_sum(subject.nest) else 1)

    def check(self, subject: Subject) -> None:
        self.require("vectors", (0, 1, 2, 4, 8))
        if self.vectors and not subject.nest.body.block.args:
            raise Unsuitable("it has no axis to vectorise, so vectors must be 0")
        if self.vectors and not has_uniform_loops(subject.nest):
            raise Unsuitable("its inner loops vary in length, so vectors must be 0")

    def build(self, subject: Subject, frame: Frame) -> Work:
        return _build_loops(subject.nest, subject.nest_builder(frame), self.vectors)


def _build_loops(nest: loop.NestOp, body: BodyBuilder, vectors: int) -> Work:
    frame, block = body.frame, nest.body.block
    extents = body.analysis.merged_extents(nest)
    step_cost = dims.maximum(cost(list(block.ops)), 1)
    if not vectors:
        with items(frame, extents) as place:
            body.run(block, *place)
        return Work(dims.product(extents), grain(step_cost), body.scratch.bytes)

    # An item is a piece of the last axis, so that one long row can be shared too.
    *outer, length = extents
    width = body.target.lanes(_lane_type(nest)) * vectors
    piece = width * (
        max(LEAST_SHARED_COST // (step_cost * width), 1) if isinstance(step_cost, int) else 8
    )
    is_whole = dims.surely_le(length, piece)
    pieces = 1 if is_whole else dims.ceildiv(length, piece)
    is_brief = bool(outer) and dims.surely_le(length, body.target.lanes())
    with items_by_rows(frame, outer) if is_brief else items(frame, [*outer, pieces]) as place:
        *index, number = (*place, 0) if is_brief else place
        count = length if is_whole else _piece_length(length, piece, number, width)
        body.vector_loop(count, width, lambda i: body.run(block, *index, number * piece + i))
    item_cost = step_cost * dims.minimum(length, piece)
    return Work(dims.product(outer) * pieces, grain(item_cost), body.scratch.bytes)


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


def _piece_length(length: Dim, piece: int, number: Dim, width: int) -> Dim:
    """Written as a multiple of `width` if it is one, so that the loop needs no tail."""
    unit = width if length % width == 0 else 1
    return unit * opaque(dims.clamp((length - number * piece) // unit, 0, piece // unit))


def _vectorises_last_axis(subject: Subject) -> bool:
    """Whether the nest's last axis suits vectors better than the loops inside do."""
    nest, analysis, lanes = subject.nest, subject.nest_analysis, subject.target.lanes()
    axes = analysis.axes(nest)
    if not axes or not has_uniform_loops(nest):
        return False
    innermost = [
        inner
        for inner in loops_in(nest)
        if isinstance(inner, IndependentLoop) and analysis.axes(inner) and not any(loops_in(inner))
    ]
    lengths = [dims.product(inner.extents.data) for inner in innermost]
    if lengths and all(isinstance(n, int) and n < 2 * lanes and n % lanes for n in lengths):
        return True  # such short rows would be mostly tail
    outside = sum(analysis.contiguous_accesses(inner, axes[-1]) for inner in innermost)
    inside = sum(analysis.contiguous_accesses(op, analysis.axes(op)[-1]) for op in innermost)
    return outside >= inside
