"""The schedule for matrix products and convolutions.

A block computes a tile of the sums. Slices of both factors pass through shared memory in stages,
the next ones being copied while one is multiplied. Then the sums pass through it too, so that the
epilogue takes them in rows, whichever thread made them.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from onnxcc.backends.common import storage
from onnxcc.backends.common.accesses import steps
from onnxcc.backends.cuda import shapes
from onnxcc.backends.cuda.arena import DeviceBuffer
from onnxcc.backends.cuda.operands import GemmOperands, Operand
from onnxcc.backends.cuda.shapes import BLOCK
from onnxcc.backends.cuda.teams import Team, TeamBuilder
from onnxcc.backends.cuda.warp_tiles import Engine, FmaEngine, Layout, MmaEngine, Tile, Tiling
from onnxcc.dialects import dims
from onnxcc.dialects.attributes import TensorType, shape_of
from onnxcc.dialects.builders import grids, kernels
from onnxcc.dialects.builders.arithmetic import select
from onnxcc.dialects.builders.kernels import Pointer, for_range, opaque, when
from onnxcc.dialects.builders.scalars import Scalar, integer, within
from onnxcc.dialects.dims import Dim, Shape, ceildiv
from onnxcc.dialects.dtypes import F16_AND_BF16, DType
from onnxcc.dialects.structured import RESULT, ContractOp
from onnxcc.lowering.provider import GridWork

WIDEST_EPILOGUE = 8
MOST_STAGES = 4
MOST_UNROLLED_COPIES = 4


@dataclass(frozen=True)
class Plan:
    """A contraction with its tiling. All of it is known before any code is built."""

    operands: GemmOperands
    tiling: Tiling
    mma: str | None
    """The kind of the tensor cores' instruction, if they are used."""
    stages: int
    left: Layout
    right: Layout

    @staticmethod
    def of(operands: GemmOperands, rows: int, columns: int, uses_tf32: bool, budget: int) -> Plan:
        """`budget` is the shared memory for the stages, in bytes."""
        left, right = operands.lhs, operands.rhs
        dtype = operands.op.dtype
        is_half = left.exact_type is right.exact_type and left.exact_type in F16_AND_BF16
        mma = left.exact_type.spelling if is_half else None
        mma = mma or ("tf32" if uses_tf32 and dtype is DType.F32 else None)
        splits = 4 if rows == columns == 32 else 1  # or a thread would have too few sums
        depth = splits * (32 if is_half else 64 // dtype.bytes)
        if splits > 1 and dims.surely_le(dims.product(operands.op.sizes("k")), depth // 2):
            depth //= 2
        layouts = [
            Layout(operand.exact_type, extent, depth, operand.runs_along_depth)
            for operand, extent in ((left, rows), (right, columns))
        ]
        stages = min(max(budget // sum(each.bytes for each in layouts), 2), MOST_STAGES)
        return Plan(operands, Tiling(rows, columns, depth, splits), mma, stages, *layouts)

    @property
    def sums_type(self) -> TensorType:
        tiling, dtype = self.tiling, self.operands.op.dtype
        return TensorType.of(dtype, [tiling.splits, tiling.rows, tiling.columns + 8])

    @property
    def shared_bytes(self) -> int:
        sums = self.sums_type.size * self.sums_type.dtype.bytes
        assert isinstance(sums, int)
        return max(self.stages * (self.left.bytes + self.right.bytes), sums)


def sizes_of(op: ContractOp, extents: Sequence[Dim]) -> tuple[Dim, Dim, Dim]:
    """The batch, m and n, each as one size."""
    batch, m, n = (dims.product(extents[axis] for axis in op.axes(kind)) for kind in RESULT)
    return batch, m, n


class Gemm:
    def __init__(self, plan: Plan, body: TeamBuilder) -> None:
        self.plan, self.body, self.operands, self.op = plan, body, plan.operands, plan.operands.op
        self.extents = [dims.maximum(x, 0) for x in body.resolve(self.op)]
        self.depth = dims.product(self.extents[axis] for axis in self.op.axes("k"))
        self.position: dict[str, Shape] = {}
        self.thread = grids.thread_id(BLOCK)
        batch, rows, columns = sizes_of(self.op, self.extents)
        self.counts = batch, ceildiv(rows, plan.tiling.rows), ceildiv(columns, plan.tiling.columns)

    @staticmethod
    def later(plan: Plan, body: TeamBuilder) -> Callable[[], None]:
        """Builds an inner loop for one block, once the loops around it are open."""
        return lambda: Gemm(plan, body).build()

    def share(self) -> GridWork:
        """Build a whole kernel, whose tiles the blocks share."""
        with self.body.unless_failed():
            self.build(grids.block_id(), grids.block_count())
        return self.body.work(dims.product(self.counts))

    def build(self, first: Dim = 0, step: Dim = 1) -> None:
        tiling = self.plan.tiling
        with for_range(first, dims.product(self.counts), step) as number:
            matrix, down, across = map(opaque, dims.delinearize(number, self.counts))
            self._enter("batch", matrix)
            corner = down * tiling.rows, across * tiling.columns
            self._finish(self._multiply(*corner), *corner)

    def _enter(self, kind: str, position: Dim) -> Scalar:
        """Set the axes of one iterator type from a position among all their steps, if it is one."""
        shape = [self.extents[axis] for axis in self.op.axes(kind)]
        self.position[kind] = dims.delinearize(position, shape)
        self.body.bind_axes(self.op, self.op.index(**self.position))
        return within([position], [dims.product(shape)])

    def _engine(self) -> Engine:
        plan, target = self.plan, self.body.target
        if plan.mma is None:
            return FmaEngine(plan.tiling, target, plan.sums_type.dtype)
        return MmaEngine(plan.tiling, target, plan.mma)

    def _tiles(self, number: Dim) -> tuple[Tile, Tile]:
        plan = self.plan
        stage = opaque(number % plan.stages) * (plan.left.bytes + plan.right.bytes)
        left, right = (
            Tile(layout, (grids.shared_memory() + start).holding(storage.stored_as(layout.dtype)))
            for layout, start in ((plan.left, stage), (plan.right, stage + plan.left.bytes))
        )
        return left, right

    def _multiply(self, top: Dim, start: Dim) -> DeviceBuffer:
        plan, engine, ahead = self.plan, self._engine(), self.plan.stages - 1
        slices = ceildiv(self.depth, plan.tiling.depth)
        with for_range(0, slices + ahead) as number:
            grids.wait(ahead - 1)
            grids.barrier()  # the oldest slice has arrived, and the stage before it is free
            with when(integer(number) < slices):
                left, right = self._tiles(number)
                self._fill(left, self.operands.lhs, top, number * plan.tiling.depth)
                self._fill(right, self.operands.rhs, start, number * plan.tiling.depth)
            grids.commit()
            with when(integer(number) >= ahead):
                engine.multiply(*self._tiles(number + 1))
        grids.barrier()
        sums = DeviceBuffer(grids.shared_memory(), plan.sums_type)
        for row, column, vector in engine.sums(plan.left, plan.right):
            sums.pointer.store(vector, dims.linearize([engine.split, row, column], sums.shape))
        grids.barrier()
        return sums

    def _pieces(self, count: int) -> Iterator[Dim]:
        """This thread's among `count`. Unrolled, their addresses are mostly computed once."""
        if count % BLOCK == 0 and count <= BLOCK * MOST_UNROLLED_COPIES:
            yield from (self.thread + start for start in range(0, count, BLOCK))
        else:
            with for_range(self.thread, count, BLOCK) as piece:
                yield piece

    def _fill(self, tile: Tile, operand: Operand, first: Dim, first_term: Dim) -> None:
        """What lies beyond an operand's ends becomes zero, and so adds nothing."""
        layout, width = tile.layout, operand.copy.width if operand.copy else 1
        lines, length = layout.lines
        for piece in self._pieces(lines * length // width):
            line, along = piece // (length // width), piece % (length // width) * width
            own, k = (line, along) if layout.runs_along_depth else (along, line)
            is_inside = self._enter(operand.kind, first + own) & self._enter("k", first_term + k)
            with self.body.working_in(Team.of(1)):
                self._fetch(operand, tile.start + layout.position(own, k), is_inside)

    def _fetch(self, operand: Operand, target: Pointer, is_inside: Scalar) -> None:
        body, copy = self.body, operand.copy
        if copy is None:
            with when(is_inside):
                [value] = body.run_region(self.op, operand.region, self.op.index(**self.position))
                target.store(storage.encode(value, operand.exact_type, body.target))
            with kernels.otherwise():
                target.store(Scalar.literal(0, target.dtype))
            return
        is_inside = is_inside if copy.guard is None else is_inside & body.compute(copy.guard)
        buffer = body.buffers[copy.load.source].pointer
        source = buffer + dims.linearize(body.resolve(copy.load), shape_of(copy.load.source))
        address = select(is_inside, source.address, buffer.address)
        grids.copy_async(target, address, copy.width * target.dtype.bytes, is_inside)

    def _finish(self, sums: DeviceBuffer, top: Dim, start: Dim) -> None:
        body, tiling, epilogue = self.body, self.plan.tiling, steps(self.op.epilogue)
        width = shapes.vector_width(self.op, body.analysis, self.op.sizes("n")[0], epilogue)
        width = min(width, WIDEST_EPILOGUE)
        per_row = tiling.columns // width
        with for_range(self.thread, tiling.rows * per_row, BLOCK) as piece:
            row, column = piece // per_row, piece % per_row * width
            is_inside = self._enter("m", top + row)
            is_inside &= self._enter("n", start + column)
            with when(is_inside), body.working_in(Team.of(1), width) as lane:
                self._enter("n", start + column + lane)
                parts = (
                    sums.load([split, row, column + lane], body.lanes)
                    for split in range(tiling.splits)
                )
                body.values[self.op.accumulator] = functools.reduce(operator.add, parts)
                for op in epilogue:
                    body.step(op)
