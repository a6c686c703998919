"""The schedule for padded nests: index-set splitting of rows into an interior and two borders.

The bounds tests along a row are solved once. So the interior runs on whole contiguous vectors, and
neither it nor the borders need a mask.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from xdsl.ir import Operation, SSAValue

from onnxcc.backends.common import bounds
from onnxcc.backends.common.accesses import (
    Access,
    Analysis,
    cost,
    is_idempotent,
    loops_in,
    widest_type,
)
from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.backends.common.schedules import OtherKind, Schedule, Subject
from onnxcc.backends.cpu.loops import grain, items_by_rows
from onnxcc.backends.cpu.vectorizing import invariant_ops
from onnxcc.dialects import dims, loop, scalar
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.base import Op
from onnxcc.dialects.builders.arithmetic import equal
from onnxcc.dialects.builders.kernels import for_range, opaque, otherwise, when
from onnxcc.dialects.builders.scalars import integer
from onnxcc.dialects.dims import Atom, Dim, Shape, Variable
from onnxcc.dialects.dtypes import DType
from onnxcc.lowering.provider import Frame, Work

PIECE = 8192
"""The elements of a work item."""
MOST_COST = 64
"""The body is built several times, and a long one gains little."""
MOST_UNROLLED = 4
OPEN_SIZE = 64
"""What the last axis is taken to hold, if only the run knows."""
FEW_CHANNELS = 64


@dataclass(frozen=True)
class Borders(Schedule):
    name = "cpu.borders"

    piece: int
    """The most steps of a row's interior in one work item."""

    @classmethod
    def default(cls, subject: Subject) -> Self:
        split = _match(subject)
        inner = dims.product(split.nest.extents.data[split.axis + 1 :])
        return cls(max(PIECE // (max(inner, 1) if isinstance(inner, int) else OPEN_SIZE), 1))

    def check(self, subject: Subject) -> None:
        self.require("piece", range(1, (1 << 16) + 1))

    def build(self, subject: Subject, frame: Frame) -> Work:
        split, body = _match(subject), subject.nest_builder(frame)
        if not (pixels := _whole_pixels(split, subject.nest_analysis)):
            return _build(split, self.piece, body)
        applies, channels, across = pixels
        with when(integer(applies) > 0), body.assuming(dict.fromkeys(split.tests, True)):
            merged = _build(across, max(self.piece // channels, 1), body)
        with otherwise():
            plain = _build(split, self.piece, body)
        items = applies * merged.items + (1 - applies) * plain.items
        return Work(items, applies * merged.grain + (1 - applies) * plain.grain, body.scratch.bytes)


@dataclass(frozen=True)
class _Split:
    """An axis of a nest, with the tests that pass exactly from `start` to `end` along it."""

    nest: loop.NestOp
    axis: int
    start: Dim
    end: Dim
    tests: Sequence[SSAValue]
    conditions: Sequence[SSAValue]
    """The conjunctions of those tests, which are false in the borders."""

    @property
    def index_selects(self) -> list[scalar.ApplyOp]:
        """The ops that choose another index in the borders, as reflection does."""
        users = (use.operation for condition in self.conditions for use in condition.uses)
        return [op for op in users if isinstance(op, scalar.ApplyOp) and _selects_index(op)]


def _selects_index(op: scalar.ApplyOp) -> bool:
    is_index = all(isinstance(use.operation, scalar.LoadOp) for use in op.result.uses)
    return op.function.data == "select" and dtype_of(op.result) is DType.I64 and is_index


def _match(subject: Subject) -> _Split:
    nest, analysis = subject.nest, subject.nest_analysis
    is_short = dims.surely_le(cost(list(nest.body.block.ops)), MOST_COST)
    if any(loops_in(nest)) or not is_short or not is_idempotent(nest):
        raise OtherKind("it is no short elementwise nest")
    rank = len(nest.extents.data)
    if rank and (split := _split(nest, rank - 1, analysis)):
        return split
    if rank > 1 and (split := _split(nest, rank - 2, analysis)) and _merges(split, analysis):
        return split
    raise OtherKind("its rows have no padding")


def _conditions(nest: loop.NestOp) -> Iterator[SSAValue]:
    for op in nest.walk():
        if isinstance(op, scalar.IfOp) or (isinstance(op, scalar.ApplyOp) and _selects_index(op)):
            yield op.operands[0]


def _split(nest: loop.NestOp, position: int, analysis: Analysis) -> _Split | None:
    """Split at the first condition that bounds the axis, and at all that bound it alike."""
    axis, extent = analysis.axes(nest)[position], analysis.resolve(nest)[position]
    found: dict[tuple[Dim, Dim], dict[SSAValue, Mapping[SSAValue, tuple[int, Dim]]]] = {}
    for condition in _conditions(nest):
        if tests := dict(_inequalities(condition, axis, analysis)):
            found.setdefault(bounds.interior(tests.values(), extent), {})[condition] = tests
    for (start, end), conditions in found.items():
        passing = [test for each in conditions.values() for test in each]
        return _Split(nest, position, start, end, passing, list(conditions))
    return None


def _inequalities(
    condition: SSAValue, axis: Variable, analysis: Analysis
) -> Iterator[tuple[SSAValue, tuple[int, Dim]]]:
    """Each test of the condition that is affine in `axis` alone, with its slope and its offset."""
    for test in bounds.conjuncts(condition):
        slack = bounds.slack(test, analysis)
        if slack is None or bounds.variables_of(slack) != {axis}:
            continue
        if isinstance(slope := dims.stride(slack, axis), int):
            yield test, (slope, slack - slope * axis.dim)


def _whole_pixels(split: _Split, analysis: Analysis) -> tuple[Dim, int, _Split] | None:
    """For a short last axis whose padding only a run knows, as with fed pads and channels last.

    Gives the condition that it has none, its length then, and the split of the axis before it.
    """
    *outer, length = analysis.resolve(split.nest)
    if isinstance(length, int) or not outer or split.axis < len(outer) or split.index_selects:
        return None
    if not (across := _split(split.nest, split.axis - 1, analysis)):
        return None
    padded = analysis.axes(split.nest)[-2]
    loads = (op for op in split.nest.walk() if isinstance(op, scalar.LoadOp))
    steps = (dims.stride(analysis.address(op), padded) for op in loads)
    channels = next((step for step in steps if step != 0), None)
    if not isinstance(channels, int) or not 0 < channels <= FEW_CHANNELS:
        return None
    if not _merges(across, analysis, channels, split.tests):
        return None
    applies = dims.eq(length, channels) * dims.eq(split.end - split.start, channels)
    return None if applies == 0 else (applies, channels, across)


def _merges(
    split: _Split, analysis: Analysis, channels: int | None = None, passed: Sequence[SSAValue] = ()
) -> bool:
    """Whether the interior and the last axis are one contiguous run, as with channels last.

    The last axis may be assumed to have so many `channels`, and some tests to have `passed`.
    """
    analysis = analysis.overrunning(split.nest.body.block.args[-1])
    *_, padded, last = analysis.axes(split.nest)
    length, selects = split.nest.extents.data[-1], split.index_selects
    chosen: dict[Atom, Dim] = {}
    for op in selects:
        index = bounds.as_index(op.inputs[1], analysis)
        if index is None or not set(bounds.conjuncts(op.inputs[0])) <= set(split.tests):
            return False
        chosen[analysis.variable(op.result)] = index
    solved = {*selects, *(test.owner for test in (*split.tests, *passed))}

    def runs_on(op: Operation) -> bool:
        if isinstance(op, Access):
            address = dims.substitute(analysis.address(op), chosen)
            step = dims.stride(address, last)
            strides = () if step is None else (step * length, step * (channels or length))
            continues = dims.stride(address, padded) in strides
            return continues and op.operands[0] not in (padded.value, last.value)
        if op in solved or {padded.value, last.value}.isdisjoint(op.operands):
            is_select = op not in solved and any(x.owner in selects for x in op.operands)
            return not is_select
        return isinstance(op, scalar.IndexOp) and all(x.operation in solved for x in op.result.uses)

    return all(runs_on(op) for op in split.nest.body.walk() if isinstance(op, Op))


def _build(split: _Split, piece: int, body: BodyBuilder) -> Work:
    block, extents = split.nest.body.block, body.resolve(split.nest)
    outer, (length, *trailing) = extents[: split.axis], extents[split.axis :]
    inner, width = dims.product(trailing), body.target.lanes(widest_type(split.nest))
    invariants = invariant_ops(split.nest, block.args[split.axis :])
    inside = split.end - split.start
    pieces = 1 if dims.surely_le(inside, piece) else dims.maximum(dims.ceildiv(inside, piece), 1)

    def run(row: Shape, step: Dim, element: Dim) -> None:
        body.bind(block, [*row, *((step, element) if trailing else (step + element,))])
        for op in block.ops:
            if op not in invariants:
                body.step(op)

    def border(row: Shape, first: Dim, count: Dim) -> None:
        def pixel(step: Dim) -> None:
            body.overlapping_loop(inner, width, lambda i: run(row, first + step, i))

        if not trailing and not split.index_selects:
            body.overlapping_loop(count, width, lambda i: run(row, first, i))
        elif isinstance(count, int) and count <= MOST_UNROLLED:  # so the indices are invariant
            for step in range(count):
                pixel(step)
        else:
            with for_range(0, count) as each:
                pixel(each)

    start, end = opaque(split.start), opaque(split.end)
    with items_by_rows(body.frame, [pieces, *outer]) as place:
        number, row = 0 if pieces == 1 else place[0], place[1:]
        body.values.update(zip(block.args, row, strict=False))
        for op in invariants:
            body.step(op)
        outside = dict.fromkeys(split.conditions, False)
        with body.assuming(outside), when(equal(integer(number), 0)):
            border(row, 0, start)
        with body.assuming(dict.fromkeys(split.tests, True)):
            count = opaque(dims.minimum(inside - number * piece, piece) * inner)
            body.overlapping_loop(count, width, lambda i: run(row, start + number * piece, i))
        with body.assuming(outside), when(equal(integer(number), pieces - 1)):
            border(row, end, opaque(length - split.end))
    # Most of the body's ops are tests and indices, which the interior does without.
    item_cost = 2 * dims.minimum(length, piece) * inner
    rows = dims.product(outer) * dims.minimum(length * inner, 1)
    return Work(pieces * rows, grain(item_cost), body.scratch.bytes)
