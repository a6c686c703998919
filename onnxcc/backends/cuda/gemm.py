"""The GEMM schedule, for matmuls and, as implicit GEMMs, convolutions.

A block computes a tile of mc by nc accumulators. Slices of both operands, kc long, pass through
shared memory in stages: the next ones are copied while one is multiplied. With split-K, groups of
threads each take a part of every slice. The accumulators then pass through shared memory too, so
that the epilogue adds the parts and takes whole rows, whichever thread made them.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from onnxcc.backends.common import storage
from onnxcc.backends.common.accesses import steps
from onnxcc.backends.common.schedules import OtherKind, Schedule, Subject
from onnxcc.backends.cuda import shapes
from onnxcc.backends.cuda.arena import SHARED_BYTES, DeviceBuffer
from onnxcc.backends.cuda.operands import GemmOperands, Operand
from onnxcc.backends.cuda.shapes import BLOCK
from onnxcc.backends.cuda.teams import Team, TeamBuilder
from onnxcc.backends.cuda.warp_tiles import FmaTile, Layout, MmaTile, RegisterTile, Tile, Tiling
from onnxcc.backends.targets.matrix_instructions import GPU_INSTRUCTIONS
from onnxcc.dialects import dims
from onnxcc.dialects.attributes import TensorType, shape_of
from onnxcc.dialects.builders import grids, kernels
from onnxcc.dialects.builders.arithmetic import select
from onnxcc.dialects.builders.kernels import Pointer, for_range, opaque, when
from onnxcc.dialects.builders.scalars import Scalar, integer, within
from onnxcc.dialects.dims import Dim, Shape, ceildiv
from onnxcc.dialects.dtypes import F16_AND_BF16, DType
from onnxcc.dialects.structured import RESULT, ContractOp
from onnxcc.lowering.provider import Frame, GridWork, Unsuitable

WIDEST_EPILOGUE = 8
MOST_UNROLLED_COPIES = 4
SMALL_TILE, LARGE_TILE = 32, 128
FEWEST_LARGE_TILES = 96
"""With fewer, most devices would have idle multiprocessors."""
STAGE_BYTES, MOST_STAGES = 80 << 10, 4
MOST_ACCUMULATOR_BYTES = 512
"""Half of a thread's registers."""
FMA = "fma"


def find_gemm(subject: Subject) -> GemmOperands:
    if not isinstance(subject.op, ContractOp):
        raise OtherKind("it is no loop.contract")
    return GemmOperands.of(subject.op, subject.analysis)


def tile_width(op: ContractOp) -> int:
    """Accumulators of 8 bytes would not fit a thread's registers in any but the small tile."""
    if op.dtype.bytes > 4:
        return SMALL_TILE
    widths, [columns] = (SMALL_TILE, LARGE_TILE // 2), op.sizes("n")
    return next((width for width in widths if dims.surely_le(columns, width)), LARGE_TILE)


def _half_type(operands: GemmOperands) -> DType | None:
    """The 16-bit float that holds both operands exactly, if there is one."""
    dtype = operands.lhs.exact_type
    return dtype if dtype is operands.rhs.exact_type and dtype in F16_AND_BF16 else None


def _instructions(operands: GemmOperands, uses_tf32: bool) -> list[str]:
    """The instructions that may multiply the operands, the fastest first."""
    if (half := _half_type(operands)) is not None:
        return [f"mma.{half.spelling}", FMA]
    return ["mma.tf32", FMA] if uses_tf32 and operands.op.dtype is DType.F32 else [FMA]


@dataclass(frozen=True)
class Gemm(Schedule):
    name = "cuda.gemm"

    mc: int
    nc: int
    kc: int
    split_k: int
    """How many groups of threads share each slice of k."""
    stages: int
    """How many slices shared memory holds at once."""
    instruction: str

    @classmethod
    def of(cls, operands: GemmOperands, mc: int, nc: int, uses_tf32: bool, budget: int) -> Self:
        """The defaults for a tile. `budget` is the shared memory for the stages, in bytes."""
        split_k = 4 if mc == nc == SMALL_TILE else 1  # or a thread would have too few accumulators
        kc = split_k * (32 if _half_type(operands) else 64 // operands.op.dtype.bytes)
        if split_k > 1 and dims.surely_le(dims.product(operands.op.sizes("k")), kc // 2):
            kc //= 2
        schedule = cls(mc, nc, kc, split_k, 2, _instructions(operands, uses_tf32)[0])
        stages = budget // Plan(operands, schedule).stage_bytes
        return replace(schedule, stages=min(max(stages, 2), MOST_STAGES))

    @classmethod
    def default(cls, subject: Subject) -> Self:
        return cls.of(find_gemm(subject), SMALL_TILE, SMALL_TILE, subject.uses_tf32, STAGE_BYTES)

    @classmethod
    def proposals(cls, subject: Subject) -> Iterator[tuple[Dim, Self]]:
        operands = find_gemm(subject)
        batch, rows, columns = sizes_of(operands.op, operands.op.extents.data)
        if (width := tile_width(operands.op)) > SMALL_TILE:
            count = batch * ceildiv(rows, LARGE_TILE) * ceildiv(columns, width)
            is_large = dims.le(FEWEST_LARGE_TILES, count) * dims.le(LARGE_TILE // 2 + 1, rows)
            yield is_large, cls.of(operands, LARGE_TILE, width, subject.uses_tf32, STAGE_BYTES)
        yield 1, cls.default(subject)

    def check(self, subject: Subject) -> None:
        self.check_tiling(find_gemm(subject), subject.uses_tf32)

    def check_tiling(self, operands: GemmOperands, uses_tf32: bool) -> None:
        if self.instruction == "mma.tf32" and not uses_tf32:
            raise Unsuitable("mma.tf32 rounds the operands, so it needs cuda's option use_tf32")
        self.require("instruction", _instructions(operands, uses_tf32))
        self.require("stages", range(2, 9))
        # With FMAs, a group's threads form a square. With `mma`, its warps form two rows.
        is_fma = self.instruction == FMA
        self.require("split_k", (1, 4) if is_fma else (1, 2, 4))
        step = FmaTile.STEP if is_fma else GPU_INSTRUCTIONS[self.instruction].k
        least_nc = SMALL_TILE if is_fma else max(SMALL_TILE, 64 // self.split_k)
        self.require("mc", _powers_of_two(SMALL_TILE, 256))
        self.require("nc", _powers_of_two(least_nc, 256))
        self.require("kc", _powers_of_two(max(step * self.split_k, 8), 256))
        per_thread = self.mc * self.nc * self.split_k // BLOCK * operands.op.dtype.bytes
        if per_thread > MOST_ACCUMULATOR_BYTES:
            raise Unsuitable(
                f"a thread would hold {per_thread} bytes of accumulators, "
                f"and has room for {MOST_ACCUMULATOR_BYTES}: lower mc, nc or split_k"
            )
        if (needed := Plan(operands, self).shared_bytes) > SHARED_BYTES:
            raise Unsuitable(
                f"it needs {needed} bytes of shared memory, and a block has {SHARED_BYTES}: "
                "take fewer stages or smaller tiles"
            )

    def build(self, subject: Subject, frame: Frame) -> GridWork:
        plan = Plan(find_gemm(subject), self)
        body = TeamBuilder(subject.op, frame, subject.target, plan.shared_bytes)
        return GemmBuilder(plan, body).share()


def _powers_of_two(least: int, most: int) -> list[int]:
    return [1 << n for n in range(most.bit_length()) if 1 << n >= least]


class Plan:
    """How a schedule lays out a contraction in shared memory."""

    def __init__(self, operands: GemmOperands, schedule: Gemm) -> None:
        self.operands, self.stages, self.instruction = (
            operands,
            schedule.stages,
            schedule.instruction,
        )
        self.tiling = Tiling(schedule.mc, schedule.nc, schedule.kc, schedule.split_k)
        self.left, self.right = (
            Layout(operand.exact_type, extent, schedule.kc, operand.runs_along_k)
            for operand, extent in ((operands.lhs, schedule.mc), (operands.rhs, schedule.nc))
        )
        self.stage_bytes = self.left.bytes + self.right.bytes

    @property
    def accumulator_type(self) -> TensorType:
        tiling, dtype = self.tiling, self.operands.op.dtype
        return TensorType.of(dtype, [tiling.split_k, tiling.mc, tiling.nc + 8])

    @property
    def shared_bytes(self) -> int:
        sums = self.accumulator_type.size * self.accumulator_type.dtype.bytes
        assert isinstance(sums, int)
        return max(self.stages * self.stage_bytes, sums)


def sizes_of(op: ContractOp, extents: Sequence[Dim]) -> tuple[Dim, Dim, Dim]:
    """The batch, m and n, each as one size."""
    batch, m, n = (dims.product(extents[axis] for axis in op.axes(kind)) for kind in RESULT)
    return batch, m, n


class GemmBuilder:
    def __init__(self, plan: Plan, body: TeamBuilder) -> None:
        self.plan, self.body, self.operands, self.op = plan, body, plan.operands, plan.operands.op
        self.extents = [dims.maximum(x, 0) for x in body.resolve(self.op)]
        self.k = dims.product(self.extents[axis] for axis in self.op.axes("k"))
        self.position: dict[str, Shape] = {}
        self.thread = grids.thread_id(BLOCK)
        batch, rows, columns = sizes_of(self.op, self.extents)
        self.counts = batch, ceildiv(rows, plan.tiling.mc), ceildiv(columns, plan.tiling.nc)

    @staticmethod
    def later(plan: Plan, body: TeamBuilder) -> Callable[[], None]:
        """Builds an inner loop for one block, once the loops around it are open."""
        return lambda: GemmBuilder(plan, body).build()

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
            corner = down * tiling.mc, across * tiling.nc
            self._finish(self._multiply(*corner), *corner)

    def _enter(self, kind: str, position: Dim) -> Scalar:
        """Set the axes of one iterator type from a position among all their steps, if it is one."""
        shape = [self.extents[axis] for axis in self.op.axes(kind)]
        self.position[kind] = dims.delinearize(position, shape)
        self.body.bind_axes(self.op, self.op.index(**self.position))
        return within([position], [dims.product(shape)])

    def _register_tile(self) -> RegisterTile:
        plan, target = self.plan, self.body.target
        if plan.instruction == FMA:
            return FmaTile(plan.tiling, target, plan.accumulator_type.dtype)
        return MmaTile(plan.tiling, target, plan.instruction)

    def _tiles(self, number: Dim) -> tuple[Tile, Tile]:
        plan = self.plan
        stage = opaque(number % plan.stages) * plan.stage_bytes
        left, right = (
            Tile(layout, (grids.shared_memory() + start).holding(storage.stored_as(layout.dtype)))
            for layout, start in ((plan.left, stage), (plan.right, stage + plan.left.bytes))
        )
        return left, right

    def _multiply(self, top: Dim, start: Dim) -> DeviceBuffer:
        plan, registers, ahead = self.plan, self._register_tile(), self.plan.stages - 1
        slices = ceildiv(self.k, plan.tiling.kc)
        with for_range(0, slices + ahead) as number:
            grids.wait(ahead - 1)
            grids.barrier()  # the oldest slice has arrived, and the stage before it is free
            with when(integer(number) < slices):
                left, right = self._tiles(number)
                self._fill(left, self.operands.lhs, top, number * plan.tiling.kc)
                self._fill(right, self.operands.rhs, start, number * plan.tiling.kc)
            grids.commit()
            with when(integer(number) >= ahead):
                registers.multiply(*self._tiles(number + 1))
        grids.barrier()
        sums = DeviceBuffer(grids.shared_memory(), plan.accumulator_type)
        for row, column, vector in registers.accumulators(plan.left, plan.right):
            sums.pointer.store(vector, dims.linearize([registers.split, row, column], sums.shape))
        grids.barrier()
        return sums

    def _pieces(self, count: int) -> Iterator[Dim]:
        """This thread's share of `count` pieces. Unrolling lets LLVM hoist their addresses."""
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
            own, k = (line, along) if layout.runs_along_k else (along, line)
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
        per_row = tiling.nc // width
        with for_range(self.thread, tiling.mc * per_row, BLOCK) as piece:
            row, column = piece // per_row, piece % per_row * width
            is_inside = self._enter("m", top + row)
            is_inside &= self._enter("n", start + column)
            with when(is_inside), body.working_in(Team.of(1), width) as lane:
                self._enter("n", start + column + lane)
                parts = (
                    sums.load([split, row, column + lane], body.lanes)
                    for split in range(tiling.split_k)
                )
                body.values[self.op.accumulator] = functools.reduce(operator.add, parts)
                for op in epilogue:
                    body.step(op)
