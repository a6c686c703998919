"""How the generic schedule fills its vectors: along which axis, and with how many lanes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from xdsl.ir import Operation, SSAValue
from xdsl.traits import Pure

from onnxcc.backends.common.accesses import (
    Access,
    IndependentLoop,
    cost,
    has_uniform_loops,
    is_direct,
    loops_in,
    may_vary,
    stored_buffers,
)
from onnxcc.backends.common.runs import LONGEST_STRIDE
from onnxcc.backends.common.schedules import Subject
from onnxcc.backends.common.storage import stored_as
from onnxcc.dialects import dims, loop, scalar
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType

CARRYING_VECTORS = 4
"""Several accumulators hide the latency of a short sum, and share its loop's overhead."""
SHORT_BODY = 8
FEW_LANES = 4
CHEAP_BODY = 16
"""The `cost` up to which a body is bound by its accesses, and not by its arithmetic."""
SHORT_LOOP = 15
"""An inner loop of up to this many steps is mostly tail, and the combining of its lanes."""


def choose_vectors(subject: Subject) -> int:
    """How many vectors of the last axis should run at once. With 0, inner loops fill them."""
    nest, analysis, lanes = subject.nest, subject.nest_analysis, subject.target.lanes()
    if not _can_vectorise(nest) or only_gathers(nest):
        return 0
    if shares_indices(subject):
        return CARRYING_VECTORS
    innermost, last = _innermost(nest), analysis.axes(nest)[-1]
    lengths = [dims.product(analysis.resolve(inner)) for inner in innermost]
    is_mostly_tail = all(isinstance(n, int) and n < 2 * lanes and n % lanes for n in lengths)
    outside = sum(analysis.contiguous_accesses(inner, last) for inner in innermost)
    inside = sum(analysis.contiguous_accesses(op, analysis.axes(op)[-1]) for op in innermost)
    is_narrow = dims.surely_le(analysis.merged_extents(nest)[-1], FEW_LANES)
    if not is_mostly_tail and (outside < inside or (is_narrow and outside == inside > 0)):
        return 0
    if _is_integer_scan(nest) and analysis.contiguous_accesses(nest, last) < 0:
        return 0
    return CARRYING_VECTORS if _is_one_short_sum(nest) else 1


def when_loops_are_short(subject: Subject) -> Dim:
    """The condition on open sizes under which vectors should run across the inner loops."""
    nest = subject.op
    if not isinstance(nest, loop.NestOp) or not _can_vectorise(nest):
        return 0
    loops = list(loops_in(nest))
    lengths = {dims.product(inner.extents.data) for inner in _innermost(nest)}
    if len(lengths) != 1 or loops != _innermost(nest) or not has_uniform_loops(nest):
        return 0
    [length], rows = lengths, subject.analysis.merged_extents(nest)[-1]
    return 0 if isinstance(length, int) else dims.le(length, SHORT_LOOP) * dims.lt(SHORT_LOOP, rows)


def _can_vectorise(nest: loop.NestOp) -> bool:
    axes = nest.body.block.args
    return bool(axes) and has_uniform_loops(nest, axes[-1])


def _innermost(nest: loop.NestOp) -> list[IndependentLoop]:
    return [
        inner
        for inner in loops_in(nest)
        if isinstance(inner, IndependentLoop) and inner.body.block.args and not any(loops_in(inner))
    ]


def _is_one_short_sum(nest: loop.NestOp) -> bool:
    """Whether the only loop is a reduction with few live values, as in pooling."""
    loops = list(loops_in(nest))
    if len(loops) != 1 or not isinstance(loops[0], scalar.ReduceOp):
        return False
    return sum(not op.has_trait(Pure) for op in loops[0].walk()) <= SHORT_BODY


def _is_integer_scan(nest: loop.NestOp) -> bool:
    """Whether the only loop carries integers, whose sums have no latency for vectors to hide."""
    match list(loops_in(nest)):
        case [scalar.ForOp() as scan]:
            is_cheap = dims.surely_le(cost(list(scan.body.block.ops)), CHEAP_BODY)
            return is_cheap and all(dtype_of(value).is_integer for value in scan.results)
    return False


def _indirect_loads(nest: loop.NestOp) -> Iterator[tuple[scalar.LoadOp, bool]]:
    """Each load at an index from data, and whether that index differs along the last axis."""
    last = nest.body.block.args[-1]
    for op in nest.walk():
        if isinstance(op, scalar.LoadOp) and not is_direct(op):
            yield op, any(may_vary(value, last) for value in op.variables if value is not last)


def shares_indices(subject: Subject) -> bool:
    """Whether a loop reads at indices from data that the last axis shares, as resampling does."""
    nest, analysis = subject.nest, subject.nest_analysis
    inner, last = {op for each in loops_in(nest) for op in each.walk()}, analysis.axes(nest)[-1]
    return any(
        load in inner and not differs and dims.stride(analysis.address(load), last) != 0
        for load, differs in _indirect_loads(nest)
    )


def only_gathers(nest: loop.NestOp) -> bool:
    """Whether it does little but fetch single elements, which scalar loads do fastest."""
    ops = list(nest.body.block.ops)
    is_cheap = not any(op.regions for op in ops) and dims.surely_le(cost(ops), CHEAP_BODY)
    return is_cheap and any(differs for _, differs in _indirect_loads(nest))


def invariant_ops(nest: loop.NestOp, axes: Sequence[SSAValue]) -> list[Operation]:
    """The ops of the body that do the same for each step of `axes`, such as a row's look-up."""
    varying, written = set(axes), stored_buffers(nest)
    found = []
    for op in nest.body.block.ops:
        is_pinned = op.regions or isinstance(op, loop.StoreOp | loop.AllocOp)
        if is_pinned or any(value in varying or value in written for value in op.operands):
            varying.update(op.results)
            if any(isinstance(inner, scalar.CheckOp) for inner in op.walk()):
                break  # it may guard what follows
        else:
            found.append(op)
    return found


def is_copy(subject: Subject) -> bool:
    """Whether each row is a plain copy, so that copying an element twice does no harm."""
    nest, analysis = subject.nest, subject.nest_analysis
    invariant, last = invariant_ops(nest, nest.body.block.args[-1:]), analysis.axes(nest)[-1]
    written = stored_buffers(nest)
    return all(
        isinstance(op, Access)
        and dims.stride(analysis.address(op), last) == 1
        and not any(may_vary(x, last.value) for x in op.variables if x is not last.value)
        and not (isinstance(op, scalar.LoadOp) and op.source in written)
        for op in nest.body.block.ops
        if op not in invariant
    )


def lane_type(subject: Subject) -> DType:
    """Most nests compute in 32 bits. A copy, or one that keeps to int16, may have more lanes."""
    nest = subject.nest
    if is_copy(subject):
        types = (stored_as(dtype_of(buffer)) for buffer in stored_buffers(nest))
        return min([DType.F32, *types], key=lambda dtype: dtype.bytes)
    sources = (op for op in nest.walk() if isinstance(op, scalar.LoadOp | scalar.CastOp))
    return DType.I16 if {dtype_of(op.result) for op in sources} == {DType.I16} else DType.F32


def short_row(subject: Subject) -> int | None:
    """The length of the last axis, if a vector should hold several whole rows of it.

    The rows of the result must follow each other. Shuffles then interleave the operands.
    """
    nest, analysis = subject.nest, subject.nest_analysis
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
