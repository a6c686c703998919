"""Attention's queries, keys and values, and how tiles of them get into shared memory.

A tile has a row for each query or key. Whatever lies beyond an operand's ends is zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from xdsl.ir import Block, Region, SSAValue

from onnxcc.backends.common import storage
from onnxcc.backends.common.accesses import Analysis, is_direct, operands_of, unguarded
from onnxcc.backends.cuda.operands import COPIED_BYTES, step_in_run
from onnxcc.backends.cuda.teams import Team, TeamBuilder
from onnxcc.backends.targets.processors import Target
from onnxcc.dialects import dims, scalar
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.base import yielded
from onnxcc.dialects.builders import grids, kernels
from onnxcc.dialects.builders.arithmetic import select
from onnxcc.dialects.builders.kernels import Cell, Pointer, for_range, when
from onnxcc.dialects.builders.scalars import Scalar, within
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.dtypes import F16_AND_BF16, DType
from onnxcc.dialects.grid import ALIGNMENT
from onnxcc.dialects.structured import AttentionOp

MOST_UNROLLED_PIECES = 4


@dataclass(frozen=True)
class Operand:
    region: Region
    kind: str
    """The iterator along a row: depth or n."""
    size: int
    dtype: DType
    """The narrowest type that is known to hold it."""
    width: int
    """How many neighbours in a row a thread takes at once."""
    is_transposed: bool
    """Whether its neighbours in memory belong to different rows."""
    load: scalar.LoadOp | None = None
    """Set if its elements lie in global memory as they are, so that they can be copied."""
    guards: tuple[SSAValue, ...] = ()
    """A row that is copied is zero unless all of these hold, as in a cache's unused part."""

    @staticmethod
    def of(op: AttentionOp, region: Region, kind: str, analysis: Analysis) -> Operand:
        [size], along = op.sizes(kind), analysis.iterators[op][op.axes(kind)[0]]
        assert isinstance(size, int)
        source, types, guards = _traced(yielded(region)[0])
        narrow = [each for each in types if each is not DType.F32]
        dtype = narrow[0] if narrow and narrow[0] in F16_AND_BF16 else DType.F32
        loads = [each for each in region.walk() if isinstance(each, scalar.LoadOp)]
        is_transposed = all(analysis.contiguous_accesses(each, along) <= 0 for each in loads)
        if (
            isinstance(load := source.owner, scalar.LoadOp)
            and is_direct(load)
            and {dtype_of(source), *narrow} == {dtype}
            and all(_is_plain(x) and along not in analysis.dependencies(x) for x in guards)
            and not any(isinstance(each, scalar.CheckOp) for each in region.walk())
        ):
            for width in (each // dtype.bytes for each in COPIED_BYTES):
                if width == 1 or step_in_run(analysis.address(load), along, width) == 1:
                    return Operand(region, kind, size, dtype, width, is_transposed, load, guards)
        width = 1 if is_transposed else math.gcd(size, ALIGNMENT // dtype.bytes)
        return Operand(region, kind, size, dtype, width, is_transposed)


def _traced(value: SSAValue) -> tuple[SSAValue, list[DType], tuple[SSAValue, ...]]:
    """What `value` is converted and masked from, with the types and the conditions on the way."""
    types: list[DType] = []
    guards: list[SSAValue] = []
    while True:
        value, guard = unguarded(value)
        if guard is not None:
            guards.append(guard)
        elif (choice := operands_of(value, "select")) and Scalar(choice[2]).constant == 0:
            guards.append(choice[0])
            value = choice[1]
        elif isinstance(cast := value.owner, scalar.CastOp):
            types.append(dtype_of(value := cast.input))
        else:
            return value, types, tuple(guards)


def _is_plain(value: SSAValue) -> bool:
    """Whether no branch or loop computes `value`."""
    op = value.owner
    return isinstance(op, Block) or (not op.regions and all(map(_is_plain, op.operands)))


@dataclass(frozen=True)
class Layout:
    """A tile's place in shared memory. Padding puts what a warp reads into different banks."""

    dtype: DType
    rows: int
    columns: int

    @property
    def stride(self) -> int:
        return self.columns + ALIGNMENT // self.dtype.bytes

    @property
    def bytes(self) -> int:
        return self.rows * self.stride * self.dtype.bytes

    def position(self, row: Dim, column: Dim) -> Dim:
        return row * self.stride + column


@dataclass(frozen=True)
class Tile:
    layout: Layout
    start: Pointer

    def at(self, row: Dim, column: Dim) -> Pointer:
        """The constant is added last, so that it joins the instruction and takes no register."""
        elements = self.start.holding(storage.stored_as(self.layout.dtype))
        position = self.layout.position(row, column)
        constant = dims.terms(position).get((), 0)
        return elements + (position - constant) + constant

    def read(self, row: Dim, column: Dim, lanes: int, target: Target) -> Scalar:
        return storage.decode(self.at(row, column).load(0, lanes), self.layout.dtype, target)


Locate = Callable[[Dim, Dim], Shape]
"""The op's index for a row and a column of a tile."""


def fill(body: TeamBuilder, tile: Tile, operand: Operand, rows: Dim, locate: Locate) -> None:
    """Start to fill `tile`, of which `rows` exist. All threads of the block take part."""
    layout, per_row = tile.layout, tile.layout.columns // operand.width
    for piece in _pieces(layout.rows * per_row, body.block):
        if operand.is_transposed:
            row, column = piece % layout.rows, piece // layout.rows * operand.width
        else:
            row, column = piece // per_row, piece % per_row * operand.width
        is_inside = within([row, column], [rows, operand.size])
        with body.working_in(Team.of(1), 1 if operand.load else operand.width) as lane:
            fetch = _copy if operand.load else _compute
            fetch(body, operand, locate(row, column + lane), tile.at(row, column), is_inside)


def _pieces(count: int, threads: int) -> Iterator[Dim]:
    """This thread's share of `count` pieces. Unrolling lets LLVM hoist their addresses."""
    thread = grids.thread_id(threads)
    if count % threads:
        with for_range(thread, count, threads) as piece:
            yield piece
        return
    unrolled = math.gcd(count // threads, MOST_UNROLLED_PIECES)
    with for_range(0, count // threads // unrolled) as step:
        yield from (thread + (step * unrolled + i) * threads for i in range(unrolled))


def _copy(
    body: TeamBuilder, operand: Operand, index: Shape, target: Pointer, is_inside: Scalar
) -> None:
    op, load = body.nest, operand.load
    assert isinstance(op, AttentionOp) and load is not None
    body.bind_axes(op, index)
    for guard in operand.guards:
        holds = Cell.holding(is_inside)
        with when(is_inside):
            holds.set(body.compute(guard))
        is_inside = holds.get()
    buffer = body.source(load).pointer
    source = buffer + dims.linearize(body.resolve(load), load.indexed.shape)
    address = select(is_inside, source.address, buffer.address)
    grids.copy_async(target, address, operand.width * target.dtype.bytes, is_inside)


def _compute(
    body: TeamBuilder, operand: Operand, index: Shape, target: Pointer, is_inside: Scalar
) -> None:
    assert isinstance(body.nest, AttentionOp)
    with when(is_inside):
        [value] = body.run_region(body.nest, operand.region, index)
        target.store(
            kernels.splat(storage.encode(value, operand.dtype, body.target), operand.width)
        )
    with kernels.otherwise():
        target.store(kernels.splat(Scalar.literal(0, target.dtype), operand.width))
