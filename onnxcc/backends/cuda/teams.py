"""Builds any nest so that teams of threads share its iterations.

A team is one thread, a warp or a block. Its threads all run an iteration's scalar code, and share
the loops inside: neighbours take neighbouring vectors, so that their accesses coalesce.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace

from xdsl.ir import Operation

from onnxcc.backends.common.accesses import (
    Analysis,
    IndependentLoop,
    loaded_buffers,
    stored_buffers,
)
from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.backends.common.memory import Lanes
from onnxcc.backends.cuda import shapes
from onnxcc.backends.cuda.arena import Arena, DeviceBuffer, padded
from onnxcc.backends.cuda.shapes import BLOCK
from onnxcc.backends.targets.processors import Target
from onnxcc.dialects import dims, loop, scalar
from onnxcc.dialects.attributes import TensorType, dtype_of, tensor_type
from onnxcc.dialects.builders import grids, kernels
from onnxcc.dialects.builders.arithmetic import apply, equal, select
from onnxcc.dialects.builders.kernels import Cell, Pointer, for_range, opaque, when
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.functions import identity
from onnxcc.dialects.grid import ALIGNMENT, WARP
from onnxcc.lowering.provider import Frame, GridWork, Unsuitable

MOST_THREADS = 1024
_DISTANCES = (1, 2, 4, 8, 16)


@dataclass(frozen=True)
class Team:
    size: int
    iterations: Dim
    block: int = BLOCK
    """How many threads the block has."""

    @staticmethod
    def of(size: int, iterations: Dim = MOST_THREADS) -> Team:
        return Team(size, iterations)

    @property
    def busy(self) -> Dim:
        """How many of the block's teams may have work."""
        return dims.minimum(self.block // self.size, self.iterations)

    @property
    def number(self) -> Dim:
        return grids.thread_id(self.block) // self.size

    @property
    def rank(self) -> Dim:
        """This thread's id within its team."""
        return grids.thread_id(self.block) % self.size

    def barrier(self) -> None:
        grids.barrier("block" if self.size == self.block else "warp")


class TeamBuilder(BodyBuilder):
    def __init__(
        self,
        nest: loop.KernelOp,
        frame: Frame,
        target: Target,
        reserved: int = 0,
        block: int = BLOCK,
    ) -> None:
        """The kernel is launched with `block` threads in a block."""
        super().__init__(frame, target, Analysis(nest))
        self.nest, self.block, self.arena = nest, block, Arena(frame.scratch, reserved)
        self.team = Team(block, 1, block)
        self.reloaded = stored_buffers(nest) & loaded_buffers(nest)
        for value, address in frame.buffers.items():
            start = Pointer(address, DType.U8, ALIGNMENT)
            self.buffers[value] = DeviceBuffer(start, tensor_type(value))

    def schedule(self, size: int) -> GridWork:
        """Build the whole kernel, with an iteration for each team of `size` threads."""
        nest, per_block = self.nest, self.block // size
        assert isinstance(nest, loop.NestOp)
        team = Team(size, dims.product(nest.extents.data), self.block)
        first, step = grids.block_id() * per_block + team.number, grids.block_count()
        with self.unless_failed():
            count = self._spread(nest, team, first, step * per_block, self._runner(nest))
        return self.work(dims.ceildiv(count, per_block))

    def work(self, items: Dim) -> GridWork:
        return GridWork(items, self.block, self.arena.shared_bytes, self.arena.scratch_bytes)

    @contextmanager
    def unless_failed(self) -> Iterator[None]:
        """Kernels stay queued after one has failed, and may be given anything to read."""
        failure = Pointer(self.frame.context, DType.I64)
        is_steered = shapes.is_steered_by_data(self.nest)
        with when(equal(failure.load(), 0)) if is_steered else nullcontext():
            yield

    @contextmanager
    def working_in(self, team: Team, width: int = 1) -> Iterator[Dim]:
        """Gives each lane's number, where a thread takes `width` steps at once."""
        outer, self.team = self.team, replace(team, block=self.block)
        lanes = Lanes(width) if width > 1 else None
        with self._inside(lanes):
            yield lanes.index if lanes else 0
        self.team = outer

    def _runner(self, op: IndependentLoop) -> Callable[[Shape], object]:
        return lambda index: self.run(op.body.block, *index)

    def _spread(
        self,
        op: IndependentLoop,
        team: Team,
        first: Dim,
        step: Dim,
        body: Callable[[Shape], object],
    ) -> Dim:
        """Build every `step`th piece of the loop from `first` on. Gives the number of pieces."""
        extents = [dims.maximum(extent, 0) for extent in self._merged_extents(op)]
        *outer, length = extents or [1]
        # The rows of a buffer start aligned only if their length is a multiple of the vector.
        multiple = length if dims.product(outer) != 1 else ALIGNMENT
        width = shapes.vector_width(op, self.analysis, multiple, op.body.ops)
        width = 1 if team.size > 1 or dims.surely_le(length, width - 1) else width
        pieces = [*outer, dims.ceildiv(length, width)]
        with for_range(first, dims.product(pieces), step) as number:
            *index, piece = map(opaque, dims.delinearize(number, pieces))

            def build(start: Dim, lanes: int) -> None:
                with self.working_in(team, lanes) as lane:
                    body((*index, start + lane)[: len(extents)])

            if length % width == 0:
                build(piece * width, width)
            else:
                with when(integer(piece) < length // width):
                    build(piece * width, width)
                with kernels.otherwise(), for_range(piece * width, length) as last:
                    build(last, 1)
        return dims.product(pieces)

    def _free_lanes(self, op: IndependentLoop, vectors: int) -> int:
        return 1

    def _build(self, op: Operation) -> Sequence[Scalar | Dim]:
        if isinstance(op, loop.AllocOp):
            self.buffers[op.result] = self._own_buffer(tensor_type(op.result))
            return []
        if self.team.size == 1:
            return super()._build(op)
        match op:
            case loop.StoreOp():
                with self._apart(op), when(equal(integer(self.team.rank), 0)):
                    return super()._build(op)
            case loop.EachOp():
                with self._apart(op):
                    self._share(op)
                return []
            case scalar.ReduceOp():
                with self._apart(op):
                    return [self._shared_reduce(op)]
            case scalar.ForOp() if step := shapes.scan_step(op):
                with self._apart(op):
                    return [self._scan(op, step)]
        return super()._build(op)

    def _own_buffer(self, type_: TensorType) -> DeviceBuffer:
        team, element = self.team, type_.dtype.bytes
        if team.size == 1:
            start = self.arena.take(type_.size * element * team.busy) + team.number * element
            return DeviceBuffer(start, type_, spacing=team.busy)
        size = padded(type_.size * element)
        return DeviceBuffer(self.arena.take(size * team.busy) + team.number * size, type_)

    @contextmanager
    def _apart(self, op: Operation) -> Iterator[None]:
        """Keeps the stores of `op` apart from the loads of the team's other threads."""
        needs_barriers = not self.reloaded.isdisjoint(stored_buffers(op))
        if needs_barriers:
            self.team.barrier()
        yield
        if needs_barriers:
            self.team.barrier()

    def _share(self, op: loop.EachOp) -> None:
        size = 1
        if self.team.size > WARP:
            with suppress(Unsuitable):
                shapes.team_row(op, self.analysis)
                size = WARP
        first, step = self.team.rank // size, self.team.size // size
        self._spread(op, Team.of(size), first, step, self._runner(op))

    def _shared_reduce(self, op: scalar.ReduceOp) -> Scalar:
        dtype, combine = dtype_of(op.result), functools.partial(apply, op.combiner.data)
        partial = Cell.holding(Scalar.literal(identity(op.combiner.data, dtype), dtype))

        def accumulate(index: Shape) -> None:
            [term] = self.run(op.body.block, *index)
            terms = kernels.splat(term, self.lanes.count if self.lanes else 1)
            partial.set(combine(partial.get(), kernels.combine_lanes(terms, combine)))

        self._spread(op, Team.of(1), self.team.rank, self.team.size, accumulate)
        total = partial.get()
        for distance in _DISTANCES:
            total = combine(total, grids.warp_shuffle("xor", total, distance))
        if self.team.size == WARP:
            return total
        return kernels.combine_lanes(self._of_each_warp(total), combine)

    def _of_each_warp(self, value: Scalar) -> Scalar:
        """A vector of the `value` that the last thread of each of the block's warps has."""
        warp, lanes = Team(WARP, MOST_THREADS, self.block), Lanes(self.block // WARP)
        type_ = TensorType.of(value.dtype, [lanes.count])
        values = DeviceBuffer(self.arena.take(lanes.count * value.dtype.bytes), type_)
        with when(equal(integer(warp.rank), WARP - 1)):
            values.store(value, [warp.number], None)
        grids.barrier()
        vector = values.load([lanes.index], lanes)
        grids.barrier()
        return vector

    def _scan(self, op: scalar.ForOp, step: scalar.ApplyOp) -> Scalar:
        """A step for each of the team's threads at a time, each adding up those before its own."""
        combine, [count] = functools.partial(apply, step.function.data), self.resolve(op)
        *ops, _ = op.body.block.ops
        split, rank, size = ops.index(step), self.team.rank, self.team.size
        carried = Cell.holding(self.value(op.initial[0]))
        with for_range(0, count, size) as start, self.working_in(Team.of(1)):
            self.bind(op.body.block, [opaque(dims.minimum(start + rank, count - 1)), 0])
            for each in ops[:split]:
                self.step(each)
            is_inside, own = integer(start + rank) < count, self.value(step.inputs[1])
            own = select(is_inside, own, identity(step.function.data, own.dtype))
            for distance in _DISTANCES:
                earlier = grids.warp_shuffle("up", own, distance)
                own = select(integer(rank % WARP) >= distance, combine(earlier, own), own)
            if size == WARP:
                totals = grids.warp_shuffle("index", own, WARP - 1)
            else:
                totals = self._of_each_warp(own)
            before = total = carried.get()
            for warp in range(size // WARP):
                before = select(integer(rank // WARP) >= warp, total, before)
                total = combine(total, kernels.lane(totals, warp))
            carried.set(total)
            self.values[step.result] = combine(before, own)
            with when(is_inside):
                for each in ops[split + 1 :]:
                    self.step(each)
        return carried.get()
