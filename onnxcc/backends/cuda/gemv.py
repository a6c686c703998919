"""The GEMV schedule: a contraction of so few rows that it only waits for its weights.

Each column of the weights is one run in memory. A few lanes of a warp read a cache line of it, 16
bytes each, and the block's warps take turns along k. A thread has several such loads in flight, and
uses each piece of the lhs for all its columns. The parts of a sum meet by shuffles, and then in
shared memory, from where neighbouring threads run the epilogue of neighbouring columns.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from xdsl.ir import Region

from onnxcc.backends.common.codes import PackedCodes, Scaled
from onnxcc.backends.common.schedules import OtherKind, Schedule, Subject
from onnxcc.backends.cuda.arena import DeviceBuffer
from onnxcc.backends.cuda.shapes import BLOCK
from onnxcc.backends.cuda.teams import Team, TeamBuilder
from onnxcc.dialects import dims, scalar
from onnxcc.dialects.attributes import TensorType, dtype_of
from onnxcc.dialects.builders import grids, kernels
from onnxcc.dialects.builders.arithmetic import apply, equal, fma
from onnxcc.dialects.builders.kernels import Cell, for_range, opaque, when
from onnxcc.dialects.builders.scalars import Scalar, integer, within
from onnxcc.dialects.dims import Dim, Shape, ceildiv
from onnxcc.dialects.grid import ALIGNMENT, WARP
from onnxcc.dialects.structured import RESULT, ContractOp
from onnxcc.lowering.provider import Frame, GridWork, Unsuitable

MOST_ROWS = 4
"""With more, the arithmetic outlasts the loads, and a GEMM's tiles are faster."""
LOADS_IN_FLIGHT = 4
THREADS_PER_PROCESSOR = 512
"""With `LOADS_IN_FLIGHT`, 32 KB are under way to a multiprocessor: twice what an H100 needs."""
LINE_LANES = 8
"""So many loads of 16 bytes make a cache line."""
LONGEST_PIECE = 32
MOST_OPERANDS = 192
"""How many elements of both operands a thread's registers can hold in one step."""
SPAN = 16
"""The bits of a word that one shift serves. A GPU's instructions hold their masks themselves."""
WARPS = BLOCK // WARP


@dataclass(frozen=True)
class Columns:
    """How a contraction's rhs is read along k."""

    op: ContractOp
    piece: int
    """How many steps of k a thread reads with one load."""
    scaled: Scaled | None
    codes: PackedCodes | None

    @staticmethod
    def of(subject: Subject) -> Columns:
        op, analysis = subject.op, subject.analysis
        if not isinstance(op, ContractOp):
            raise OtherKind("it is no loop.contract")
        loads = [each for each in op.rhs.walk() if isinstance(each, scalar.LoadOp)]
        if len(op.axes("k")) > 1 or not loads or op.dtype.bytes < 4:
            raise OtherKind("it is no plain matmul")
        address, k = analysis.address(loads[0]), analysis.iterators[op][-1]
        first, *later = (dims.substitute(address, {k: at}) for at in (0, 1, 2, 4, 8, 16))
        per_element = next((1 << n for n, at in enumerate(later) if at == first + 1), None)
        if per_element is None:
            raise OtherKind("the columns of its rhs are not contiguous")
        widest = min(per_element * ALIGNMENT // dtype_of(loads[0].result).bytes, LONGEST_PIECE)
        piece = math.gcd(widest, *dims.terms(op.sizes("k")[0]).values())
        return Columns(op, piece, Scaled.of(op, analysis), PackedCodes.of(op, analysis))

    @property
    def pieces(self) -> Dim:
        return self.op.sizes("k")[0] // self.piece

    @property
    def sizes(self) -> Shape:
        """The batch, m and n, each as one size."""
        return tuple(dims.product(self.op.sizes(kind)) for kind in RESULT)


@dataclass(frozen=True)
class Gemv(Schedule):
    name = "cuda.gemv"

    mc: int
    """How many rows share each load of the weights."""
    nc: int
    """How many columns a thread reads."""
    lanes: int
    """How many threads of a warp share a column."""
    split_k: int
    """How many warps share a column."""
    unroll: int
    """How many pieces of a column a thread loads before it multiplies any."""

    @classmethod
    def of(cls, columns: Columns, mc: int, processors: int) -> Self:
        """Split the work until it fills the GPU. An unknown n is taken as 1, and k as long."""
        batch, _, n = (max(dims.bounds(size)[0], 1) for size in columns.sizes)
        pieces, wanted = dims.bounds(columns.pieces)[1], processors * THREADS_PER_PROCESSOR
        nc = LOADS_IN_FLIGHT if mc == 1 or columns.piece < LONGEST_PIECE else LOADS_IN_FLIGHT // 2
        lanes, split_k = LINE_LANES, 1

        def is_idle() -> bool:
            return batch * math.ceil(n / nc) * lanes * split_k < wanted

        while is_idle() and split_k < WARPS and 2 * lanes * split_k <= pieces:
            split_k *= 2
        while is_idle() and lanes < WARP and 2 * lanes * split_k <= pieces:
            lanes *= 2
        while is_idle() and nc > 1:
            nc //= 2
        unroll = LOADS_IN_FLIGHT // nc
        while unroll > 1 and (
            unroll * lanes * split_k > pieces or unroll * (mc + nc) * columns.piece > MOST_OPERANDS
        ):
            unroll //= 2
        return cls(mc, nc, lanes, split_k, unroll)

    @classmethod
    def default(cls, subject: Subject) -> Self:
        columns = Columns.of(subject)
        mc = int(min(max(dims.bounds(columns.sizes[1])[1], 1), MOST_ROWS))
        return cls.of(columns, mc, subject.target.processors)

    @classmethod
    def proposals(cls, subject: Subject) -> Iterator[tuple[Dim, Self]]:
        columns = Columns.of(subject)
        rows = columns.sizes[1]
        fewest = math.gcd(*dims.terms(rows).values())
        if fewest <= 1:
            yield dims.le(rows, 1), cls.of(columns, 1, subject.target.processors)
        if fewest <= MOST_ROWS:
            yield dims.le(rows, MOST_ROWS), cls.default(subject)

    def check(self, subject: Subject) -> None:
        self.require("mc", range(1, 9))
        self.require("nc", (1, 2, 4, 8))
        self.require("lanes", (4, 8, 16, WARP))
        self.require("split_k", (1, 2, 4, WARPS))
        self.require("unroll", (1, 2, 4, 8))
        operands = self.unroll * (self.mc + self.nc) * Columns.of(subject).piece
        if operands > MOST_OPERANDS:
            raise Unsuitable(
                f"a thread would hold {operands} operands, and has room for {MOST_OPERANDS}: "
                "lower mc, nc or unroll"
            )

    def build(self, subject: Subject, frame: Frame) -> GridWork:
        body = TeamBuilder(subject.op, frame, subject.target)
        return _GemvBuilder(self, Columns.of(subject), body).build()


@dataclass(frozen=True)
class _Piece:
    """One load of a column: vectors of weights that are summed, and then scaled."""

    weights: Callable[[], Sequence[Scalar]]
    """With c vectors, lane i of vector j is the step `i * c + j` of the piece."""
    scale: Scalar | None = None


class _GemvBuilder:
    def __init__(self, schedule: Gemv, columns: Columns, body: TeamBuilder) -> None:
        self.schedule, self.columns, self.body, self.op = schedule, columns, body, columns.op
        self.batch: Shape = ()
        self.thread = thread = grids.thread_id(BLOCK)
        warp, per_warp = thread // WARP, WARP // schedule.lanes
        self.lane, self.part = thread % schedule.lanes, warp % schedule.split_k
        self.group = warp // schedule.split_k * per_warp + thread % WARP // schedule.lanes
        """The number of the threads that read the same columns as this one."""
        self.width = WARPS // schedule.split_k * per_warp * schedule.nc
        """How many columns a block takes."""
        type_ = TensorType.of(self.op.dtype, [schedule.split_k, schedule.mc, self.width])
        self.sums = DeviceBuffer(body.arena.take(type_.size * type_.dtype.bytes), type_)

    def build(self) -> GridWork:
        batch, rows, columns = self.columns.sizes
        counts = batch, ceildiv(rows, self.schedule.mc), ceildiv(columns, self.width)
        with (
            self.body.unless_failed(),
            for_range(grids.block_id(), dims.product(counts), grids.block_count()) as number,
        ):
            matrix, down, across = map(opaque, dims.delinearize(number, counts))
            self.batch = dims.delinearize(matrix, self.op.sizes("batch"))
            corner = down * self.schedule.mc, across * self.width
            self._share(self._multiply(*corner))
            self._finish(*corner)
        return self.body.work(dims.product(counts))

    def _index(self, row: Dim = 0, column: Dim = 0, k: Dim = 0) -> Shape:
        m = dims.delinearize(row, self.op.sizes("m"))
        return self.op.index(batch=self.batch, m=m, n=[column], k=[k])

    def _multiply(self, top: Dim, start: Dim) -> list[list[Cell]]:
        """This thread's part of each sum. Beyond the result's ends, it repeats the last one."""
        schedule, (_, m, n), pieces = self.schedule, self.columns.sizes, self.columns.pieces
        first = start + self.group * schedule.nc
        rows = [opaque(dims.minimum(top + i, m - 1)) for i in range(schedule.mc)]
        columns = [opaque(dims.minimum(first + i, n - 1)) for i in range(schedule.nc)]
        zero = Scalar.literal(0, self.op.dtype)
        sums = [[Cell.holding(zero) for _ in columns] for _ in rows]
        own, stride = self.part * schedule.lanes + self.lane, schedule.lanes * schedule.split_k
        span = stride * schedule.unroll
        unrolled = pieces // span * span if schedule.unroll > 1 else 0
        for low, high, count in ((0, unrolled, schedule.unroll), (unrolled, pieces, 1)):
            if low != high:
                with for_range(low + own, high, stride * count) as piece:
                    starts = [(piece + i * stride) * self.columns.piece for i in range(count)]
                    self._step(sums, rows, columns, starts)
        return sums

    def _step(
        self, sums: list[list[Cell]], rows: list[Dim], columns: list[Dim], starts: list[Dim]
    ) -> None:
        loaded = [[self._load(column, start) for column in columns] for start in starts]
        for start, pieces in zip(starts, loaded, strict=True):
            vectors = [piece.weights() for piece in pieces]
            for row, cells in zip(rows, sums, strict=True):
                x = self._read(self.op.lhs, row, 0, start)
                for cell, piece, weights in zip(cells, pieces, vectors, strict=True):
                    cell.set(self._accumulate(cell.get(), x, weights, piece.scale))

    def _read(self, region: Region, row: Dim, column: Dim, start: Dim, step: int = 1) -> Scalar:
        """An operand at every `step`th place of a piece."""
        lanes = self.columns.piece // step
        with self.body.working_in(Team.of(1), lanes) as lane:
            index = self._index(row, column, start + lane * step)
            return kernels.splat(self.body.run_region(self.op, region, index)[0], lanes)

    def _load(self, column: Dim, start: Dim) -> _Piece:
        """Codes stay in their words, and each shift of those serves a whole vector."""
        body, codes, scaled = self.body, self.columns.codes, self.columns.scaled
        per_word = 32 // codes.bits if codes else 1
        weights = self._read(self.op.rhs, 0, column, start, per_word)
        if codes is not None:
            words, zero_point = map(body.value, (codes.field.word, codes.field.zero_point))
            shifts, extract = range(0, 32, codes.bits), codes.field.extract
            scale = body.value(codes.scale)
            return _Piece(lambda: [extract(words, at, zero_point, SPAN) for at in shifts], scale)
        if scaled is not None:
            unscaled = kernels.splat(body.value(scaled.unscaled), weights.lanes)
            return _Piece(lambda: [unscaled], body.value(scaled.scale))
        return _Piece(lambda: [weights])

    def _accumulate(
        self, total: Scalar, x: Scalar, weights: Sequence[Scalar], scale: Scalar | None
    ) -> Scalar:
        count, term = len(weights), self.op.term.data
        if count == 1 and term == "mul" and (scale is None or scale.lanes == 1):
            chain = total if scale is None else Scalar.literal(0, total.dtype)
            for i in range(x.lanes):
                chain = fma(kernels.lane(x, i), kernels.lane(weights[0], i), chain)
            return chain if scale is None else fma(chain, scale, total)
        parts = [kernels.shuffle([x], range(i, x.lanes, count)) for i in range(count)]
        products = apply(term, parts[0], weights[0])
        for part, vector in zip(parts[1:], weights[1:], strict=True):
            products = fma(part, vector, products)
        if scale is not None and scale.lanes == 1:
            return fma(kernels.combine_lanes(products, operator.add), scale, total)
        products = products if scale is None else products * scale
        return total + kernels.combine_lanes(products, operator.add)

    def _share(self, sums: list[list[Cell]]) -> None:
        """Add the parts of a warp's lanes, and leave the warp's in shared memory."""
        totals = {}
        for row, cells in enumerate(sums):
            for column, cell in enumerate(cells):
                total = cell.get()
                for level in range(self.schedule.lanes.bit_length() - 1):
                    total += grids.warp_shuffle("xor", total, 1 << level)
                totals[self.part, row, self.group * self.schedule.nc + column] = total
        with when(equal(integer(self.lane), 0)):
            for place, total in totals.items():
                self.sums.store(total, place, None)
        grids.barrier()

    def _finish(self, top: Dim, start: Dim) -> None:
        with for_range(self.thread, self.schedule.mc * self.width, BLOCK) as number:
            row, column = number // self.width, number % self.width
            place = top + row, start + column
            with when(within(place, self.columns.sizes[1:])), self.body.working_in(Team.of(1)):
                parts = range(self.schedule.split_k)
                loads = (self.sums.load([part, row, column], None) for part in parts)
                total = functools.reduce(operator.add, loads)
                self.body.run_region(self.op, self.op.epilogue, self._index(*place), total)
        grids.barrier()
