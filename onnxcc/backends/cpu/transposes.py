"""The schedule for nests that read along one axis and write along another.

A work item is a block that fits the first-level cache. Its transposed operands are staged in
scratch memory, in square tiles that are transposed in registers. The nest's body then runs once
over the block, with contiguous accesses only.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from xdsl.ir import Block

from onnxcc.backends.common.accesses import cost, is_direct, loops_in, stored_buffers
from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.backends.common.memory import Buffer
from onnxcc.backends.common.runs import LONGEST_STRIDE
from onnxcc.backends.common.schedules import OtherKind, Schedule, Subject
from onnxcc.backends.cpu.loops import grain, items_by_rows
from onnxcc.dialects import dims, loop, scalar
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.kernels import Pointer, for_range, opaque, when
from onnxcc.dialects.builders.scalars import integer
from onnxcc.dialects.builders.tensors import replaced
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.lowering.provider import Frame, Work

ROWS, COLUMNS = 32, 128
LARGEST_TILE = 16
MOST_STAGED_LOADS = 4


@dataclass(frozen=True)
class Transpose(Schedule):
    name = "cpu.transpose"

    rows: int
    """The steps of a block along the axis in which the operands are contiguous."""
    columns: int
    """The steps of a block along the last axis, in which the result is contiguous."""

    @classmethod
    def default(cls, subject: Subject) -> Self:
        _transposed_loads(subject)
        return cls(ROWS, COLUMNS)

    def check(self, subject: Subject) -> None:
        self.require("rows", range(LARGEST_TILE, 1025, LARGEST_TILE))
        self.require("columns", range(LARGEST_TILE, 1025, LARGEST_TILE))

    def build(self, subject: Subject, frame: Frame) -> Work:
        axis, extents, loads = _transposed_loads(subject)
        body, block = subject.builder(frame), subject.nest.body.block
        down, across = (
            dims.ceildiv(extents[axis], self.rows),
            dims.ceildiv(extents[-1], self.columns),
        )
        counts = [*replaced(extents[:-1], axis, down), across]
        with items_by_rows(frame, counts) as place:
            rows = _Span.of(extents[axis], self.rows, place[axis])
            columns = _Span.of(extents[-1], self.columns, place[-1])

            def bind(row: Dim, column: Dim) -> None:
                index = replaced(place[:-1], axis, rows.origin + row)
                body.bind(block, [*index, columns.origin + column])

            if (is_narrow := dims.le(extents[-1], LONGEST_STRIDE)) == 0:
                _run_staged(body, block, loads, rows, columns, bind)
            else:
                with when(integer(is_narrow) > 0):
                    _run_scalar(body, block, rows, columns, bind)
                with kernels.otherwise():
                    _run_staged(body, block, loads, rows, columns, bind)
        size = dims.minimum(extents[axis], self.rows) * dims.minimum(extents[-1], self.columns)
        return Work(dims.product(counts), grain(cost(list(block.ops)) * size), body.scratch.bytes)


def _transposed_loads(subject: Subject) -> tuple[int, Shape, Sequence[scalar.LoadOp]]:
    """The axis along which loads are contiguous, the nest's merged extents, and those loads."""
    nest = subject.op
    if not isinstance(nest, loop.NestOp) or len(nest.extents.data) < 2 or any(loops_in(nest)):
        raise OtherKind("it is no elementwise nest of two axes")
    analysis, written = subject.analysis, stored_buffers(nest)
    *outer, last = analysis.axes(nest)
    near = range(-LONGEST_STRIDE, LONGEST_STRIDE + 1)
    strided = {
        op: address
        for op in nest.body.block.ops
        if isinstance(op, scalar.LoadOp) and is_direct(op) and op.source not in written
        if dims.stride(address := analysis.address(op), last) not in near
    }
    for axis in reversed(range(len(outer))):
        loads = [op for op, address in strided.items() if dims.stride(address, outer[axis]) == 1]
        if loads:
            extents = analysis.merged_extents(nest)
            extents = (*analysis.merged_extents(nest, axis)[: axis + 1], *extents[axis + 1 :])
            if not any(dims.surely_le(extents[each], LONGEST_STRIDE) for each in (axis, -1)):
                return axis, extents, loads[:MOST_STAGED_LOADS]
    raise OtherKind("it transposes nothing")


@dataclass(frozen=True)
class _Span:
    """The steps of an axis that a block stages. A short last block starts early, to fill a tile."""

    extent: Dim
    limit: int
    origin: Dim
    skipped: Dim
    """The steps from the origin that belong to the block before."""
    count: Dim

    @staticmethod
    def of(extent: Dim, limit: int, number: Dim) -> _Span:
        if dims.surely_le(extent, limit):
            return _Span(extent, limit, 0, 0, extent)
        start = origin = number * limit
        if extent % LARGEST_TILE != 0:
            origin = opaque(dims.clamp(extent - LARGEST_TILE, 0, start))
        count = opaque(dims.clamp(extent - origin, 0, start + limit - origin))
        return _Span(extent, limit, origin, opaque(start - origin), count)


def _run_scalar(
    body: BodyBuilder, block: Block, rows: _Span, columns: _Span, bind: Callable[[Dim, Dim], None]
) -> None:
    """Run down each of a few columns. A vector along a row would be mostly masked off."""
    with for_range(0, columns.count) as column, for_range(rows.skipped, rows.count) as row:
        bind(row, column)
        for op in block.ops:
            body.step(op)


def _run_staged(
    body: BodyBuilder,
    block: Block,
    loads: Sequence[scalar.LoadOp],
    rows: _Span,
    columns: _Span,
    bind: Callable[[Dim, Dim], None],
) -> None:
    staged = {load: _stage(body, load, rows, columns, bind) for load in loads}

    def compute(row: Dim, column: Dim) -> None:
        bind(row, column)
        for op in block.ops:
            if isinstance(op, scalar.LoadOp) and op in staged:
                body.values[op.result] = staged[op].load([row, column], body.lanes)
            else:
                body.step(op)

    with for_range(rows.skipped, rows.count) as row:
        count, lanes = opaque(columns.count - columns.skipped), body.target.lanes()
        count = count if columns.extent % lanes != 0 else lanes * opaque(count // lanes)
        body.vector_loop(count, lanes, lambda i: compute(row, columns.skipped + i))


def _stage(
    body: BodyBuilder,
    load: scalar.LoadOp,
    rows: _Span,
    columns: _Span,
    bind: Callable[[Dim, Dim], None],
) -> Buffer:
    """Copy the block's elements of `load` to scratch memory, with contiguous columns."""
    source, pitch = body.source(load), columns.limit + LARGEST_TILE
    stage = body.scratch.array(source.dtype, [rows.limit, pitch])
    sizes = [dims.bounds(span.extent)[1] for span in (rows, columns)]
    longest = min(body.target.lanes(stage.pointer.dtype), LARGEST_TILE, *sizes)
    side = 1 << (int(longest).bit_length() - 1)

    def at(row: Dim, column: Dim) -> Pointer:
        bind(row, column)
        return source.pointer + dims.linearize(body.resolve(load), source.shape)

    def copy_tiles() -> None:
        with for_range(0, columns.count, side) as j, for_range(0, rows.count, side) as i:
            # A tile at the edge moves back, and copies some elements again.
            column = opaque(dims.minimum(j, columns.count - side))
            row = opaque(dims.minimum(i, rows.count - side))
            tile = [at(row, column + n).load(0, side) for n in range(side)]
            corner = stage.pointer + (row * pitch + column)
            for n, vector in enumerate(kernels.transpose(tile)):
                corner.store(vector, n * pitch)

    if (fills_tiles := dims.le(side, dims.minimum(rows.extent, columns.extent))) == 1:
        copy_tiles()
    else:
        with when(integer(fills_tiles) > 0):
            copy_tiles()
        with kernels.otherwise(), for_range(0, rows.count) as i, for_range(0, columns.count) as j:
            stage.pointer.store(at(i, j).load(), i * pitch + j)
    return stage
