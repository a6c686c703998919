"""The schedule for any nest: threads share its outer axes, and one axis fills the vectors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from xdsl.traits import Pure

from onnxcc.backends.common.accesses import IndependentLoop, cost, has_uniform_loops, loops_in
from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.dialects import dims, loop, scalar
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.builders.kernels import for_range, opaque
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.dtypes import DType
from onnxcc.lowering.provider import Frame, Work

LEAST_SHARED_COST = 1 << 15
"""Work of a lower `cost` than this is done sooner than another thread could start on it."""
CARRYING_VECTORS = 4
"""How many vectors share one inner loop, its tests and its wait for the step before."""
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
    """The same, for items so brief that it pays to work out the outer axes once for each row."""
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


def schedule_loops(nest: loop.NestOp, body: BodyBuilder) -> Work:
    frame, block = body.frame, nest.body.block
    extents = body.analysis.merged_extents(nest)
    step_cost = dims.maximum(cost(list(block.ops)), 1)
    if not _vectorises_last_axis(nest, body):
        with items(frame, extents) as place:
            body.run(block, *place)
        return Work(dims.product(extents), grain(step_cost), body.scratch.bytes)

    # An item is a piece of the last axis, so that one long row can be shared too.
    *outer, length = extents
    vectors = CARRYING_VECTORS if _is_one_short_sum(nest) else 1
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
    """As in pooling and depthwise convolution: few enough values to keep them all in registers."""
    loops = list(loops_in(nest))
    if len(loops) != 1 or not isinstance(loops[0], scalar.ReduceOp):
        return False
    return sum(not op.has_trait(Pure) for op in loops[0].walk()) <= SHORT_BODY


def _piece_length(length: Dim, piece: int, number: Dim, width: int) -> Dim:
    """Written as a multiple of `width` if it is one, so that the loop needs no tail."""
    unit = width if length % width == 0 else 1
    return unit * opaque(dims.clamp((length - number * piece) // unit, 0, piece // unit))


def _vectorises_last_axis(nest: loop.NestOp, body: BodyBuilder) -> bool:
    """Whether the nest's last axis suits vectors better than the loops inside do."""
    analysis, lanes = body.analysis, body.target.lanes()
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
