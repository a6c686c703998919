"""The GEMM schedule, for matmuls and, as implicit GEMMs, convolutions.

A block computes a tile of mc by nc accumulators. Slices of both operands, kc long, pass through
shared memory in stages: the next ones are copied while one is multiplied. The epilogue then runs
from registers. In the smallest tile, groups of threads each take a part of every slice, and add up
their sums through shared memory first.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

from onnxcc.backends.common import storage
from onnxcc.backends.common.accesses import TRANSCENDENTAL_COST, cost, steps
from onnxcc.backends.common.schedules import OtherKind, Schedule, Subject
from onnxcc.backends.cuda.arena import SHARED_BYTES, DeviceBuffer
from onnxcc.backends.cuda.block_tiles import BAND, BlockTiles, tile_count
from onnxcc.backends.cuda.epilogues import Accumulators, run_epilogue
from onnxcc.backends.cuda.instructions import FMA, TF32, require_allowed
from onnxcc.backends.cuda.operands import GemmOperands
from onnxcc.backends.cuda.staging import Fill
from onnxcc.backends.cuda.teams import TeamBuilder
from onnxcc.backends.cuda.warp_tiles import FmaTile, Layout, MmaTile, RegisterTile, Tile, Tiling
from onnxcc.backends.targets.matrix_instructions import GPU_INSTRUCTIONS
from onnxcc.dialects import dims
from onnxcc.dialects.attributes import TensorType
from onnxcc.dialects.builders import grids
from onnxcc.dialects.builders.kernels import for_range, opaque, when
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import Dim, ceildiv
from onnxcc.dialects.dtypes import F16_AND_BF16, DType
from onnxcc.dialects.grid import WARP
from onnxcc.dialects.structured import ContractOp
from onnxcc.lowering.provider import Frame, GridWork, Unsuitable

SMALL_TILE, MEDIUM_TILE, LARGE_TILE = 32, 64, 128
BUSY_SHARE = 0.75
"""A tile is small enough if at least this share of the processors gets one."""
STAGE_BYTES, MOST_STAGES = 80 << 10, 4
"""Two such blocks fit a processor of an A100."""
MOST_ACCUMULATOR_BYTES = 512
"""Half of a thread's registers."""


def find_gemm(subject: Subject) -> GemmOperands:
    if not isinstance(subject.op, ContractOp):
        raise OtherKind("it is no loop.contract")
    return GemmOperands.of(subject.op, subject.analysis)


def tile_width(op: ContractOp) -> int:
    """Accumulators of 8 bytes would not fit a thread's registers in the large tile."""
    widest, [columns] = MEDIUM_TILE if op.dtype.bytes > 4 else LARGE_TILE, op.sizes("n")
    return next((x for x in (SMALL_TILE, MEDIUM_TILE) if dims.surely_le(columns, x)), widest)


def fills_device(subject: Subject, op: ContractOp, mc: int, nc: int) -> Dim:
    """Whether tiles of this size are enough for the processors, and are not mostly padding."""
    fewest = round(BUSY_SHARE * subject.target.processors)
    return dims.le(fewest, tile_count(op, mc, nc)) * dims.lt(mc // 2, dims.product(op.sizes("m")))


def _half_type(operands: GemmOperands) -> DType | None:
    """The 16-bit float that holds both operands, if there is one. The model may round its rhs."""
    dtype, halves = operands.lhs.exact_type, operands.op.halves
    is_rounded = halves is not None and halves.data == dtype.spelling
    fits = is_rounded or dtype is operands.rhs.exact_type
    return dtype if fits and dtype in F16_AND_BF16 else None


def _spares_registers(operands: GemmOperands) -> bool:
    """Whether its loads and its epilogue leave a thread room for 128 accumulators."""
    is_fixed = isinstance(dims.product(operands.op.sizes("k")), int)
    is_light = dims.surely_le(cost(steps(operands.op.epilogue)), TRANSCENDENTAL_COST)
    return is_fixed and is_light and operands.lhs.is_copied and operands.rhs.is_copied


def _instructions(operands: GemmOperands, uses_tf32: bool) -> list[str]:
    """The instructions that may multiply the operands, the fastest first."""
    if (term := operands.op.term.data) != "mul":
        rows = GPU_INSTRUCTIONS.values()
        return [row.name for row in rows if term in row.terms and row.name.startswith("mma.")]
    if (half := _half_type(operands)) is not None:
        return [f"mma.{half.spelling}", FMA]
    return [TF32, FMA] if uses_tf32 and operands.op.dtype is DType.F32 else [FMA]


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
    warps: int
    band: int
    """How many rows of tiles the blocks go down before they go across."""

    @classmethod
    def of(cls, operands: GemmOperands, mc: int, nc: int, uses_tf32: bool, budget: int) -> Self:
        """The defaults for a tile. `budget` is the shared memory for the stages, in bytes."""
        split_k = 4 if mc == nc == SMALL_TILE else 1  # or a thread would have too few accumulators
        instruction = _instructions(operands, uses_tf32)[0]
        # A slice is 64 bytes for each group, or 128 if it would be too short to hide a barrier.
        is_brief = instruction != FMA and split_k == 1 and mc + nc <= LARGE_TILE
        kc = (
            (128 if is_brief else 64) * split_k // (_half_type(operands) or operands.op.dtype).bytes
        )
        if (split_k > 1 or is_brief) and dims.surely_le(
            dims.product(operands.op.sizes("k")), kc // 2
        ):
            kc //= 2
        # With four warps, two blocks share a processor however many registers a thread takes.
        most = LARGE_TILE * (LARGE_TILE if _spares_registers(operands) else MEDIUM_TILE)
        warps = 4 if instruction != FMA and split_k == 1 and mc * nc <= most else 8
        schedule = cls(mc, nc, kc, split_k, 2, instruction, warps, BAND)
        stages = budget // Plan(operands, schedule).stage_bytes
        return replace(schedule, stages=min(max(stages, 2), MOST_STAGES))

    @classmethod
    def default(cls, subject: Subject) -> Self:
        return cls.of(find_gemm(subject), SMALL_TILE, SMALL_TILE, subject.uses_tf32, STAGE_BYTES)

    @classmethod
    def proposals(cls, subject: Subject) -> Iterator[tuple[Dim, Self]]:
        operands = find_gemm(subject)
        op, uses_tf32, width = operands.op, subject.uses_tf32, tile_width(operands.op)
        # It gains too little to be worth a variant, so only fixed sizes get the largest tile.
        largest, is_mma = (LARGE_TILE, 2 * LARGE_TILE), _instructions(operands, uses_tf32)[0] != FMA
        is_wide = is_mma and _spares_registers(operands) and op.sizes("n")[0] % largest[1] == 0
        if is_wide and fills_device(subject, op, 2 * largest[0], 2 * largest[1]) == 1:
            yield 1, cls.of(operands, *largest, uses_tf32, SHARED_BYTES)
        tiles = [(MEDIUM_TILE if op.dtype.bytes > 4 else LARGE_TILE, width)]
        for tile in tiles + [(MEDIUM_TILE, MEDIUM_TILE)] * (width == LARGE_TILE):
            yield fills_device(subject, op, *tile), cls.of(operands, *tile, uses_tf32, STAGE_BYTES)
        yield 1, cls.default(subject)

    def check(self, subject: Subject) -> None:
        operands, uses_tf32 = find_gemm(subject), subject.uses_tf32
        require_allowed(self.instruction, uses_tf32)
        self.require("instruction", _instructions(operands, uses_tf32))
        self.require("stages", range(2, 9))
        self.require("band", range(1, 65))
        is_fma = self.instruction == FMA
        self.require("warps", (8,) if is_fma else (4, 8))
        self.require("split_k", (1, 4) if is_fma else (1, 2, 4))  # FMAs take a square of threads
        step = FmaTile.STEP if is_fma else MmaTile.step_of(self.instruction)
        self.require("mc", _powers_of_two(SMALL_TILE, 256))
        least_area = 0 if is_fma else MmaTile.SIDE**2 * self.warps // self.split_k
        self.require("nc", _powers_of_two(max(SMALL_TILE, least_area // self.mc), 256))
        self.require("kc", _powers_of_two(max(step * self.split_k, 8), 256))
        per_thread = (
            self.mc * self.nc * self.split_k // (self.warps * WARP) * operands.op.dtype.bytes
        )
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
        builder = GemmBuilder(self, subject, frame)
        tiles, body = builder.tiles, builder.body
        with body.unless_failed(), tiles.each() as corner:
            slices = ceildiv(tiles.size("k"), self.kc)
            run_epilogue(tiles, corner, builder.multiply(corner, 0, slices))
        return body.work(tiles.count)


def _powers_of_two(least: int, most: int) -> list[int]:
    return [1 << n for n in range(most.bit_length()) if 1 << n >= least]


class Plan:
    """How a schedule lays out a contraction in shared memory."""

    def __init__(self, operands: GemmOperands, schedule: Gemm) -> None:
        self.operands, self.stages = operands, schedule.stages
        self.tiling = Tiling(
            schedule.mc, schedule.nc, schedule.kc, schedule.split_k, schedule.warps * WARP
        )
        half = None if schedule.instruction == FMA else _half_type(operands)
        self.left, self.right = (
            Layout(half or operand.exact_type, extent, schedule.kc, operand.along == "k")
            for operand, extent in ((operands.lhs, schedule.mc), (operands.rhs, schedule.nc))
        )
        self.stage_bytes = self.left.bytes + self.right.bytes

    @property
    def partial_sums(self) -> TensorType:
        """Where groups of threads add up their parts. The padding spreads rows over the banks."""
        tiling, dtype = self.tiling, self.operands.op.dtype
        return TensorType.of(dtype, [tiling.split_k, tiling.mc, tiling.nc + 8])

    @property
    def shared_bytes(self) -> int:
        sums = self.partial_sums.size * self.partial_sums.dtype.bytes
        assert isinstance(sums, int)
        return max(self.stages * self.stage_bytes, sums if self.tiling.split_k > 1 else 0)


class GemmBuilder:
    def __init__(self, schedule: Gemm, subject: Subject, frame: Frame) -> None:
        self.schedule, self.plan = schedule, Plan(find_gemm(subject), schedule)
        op, threads = self.plan.operands.op, self.plan.tiling.threads
        self.body = TeamBuilder(op, frame, subject.target, self.plan.shared_bytes, threads)
        self.tiles = BlockTiles(op, self.body, schedule.mc, schedule.nc, schedule.band)

    def multiply(self, corner: Mapping[str, Dim], first: Dim, slices: Dim) -> Accumulators:
        """A tile's sums over so many slices of k, from the `first` on."""
        plan, registers, ahead = self.plan, self._register_tile(), self.schedule.stages - 1
        operands = plan.operands.lhs, plan.operands.rhs
        with for_range(0, (slices + ahead) * dims.le(1, self.tiles.size("k"))) as number:
            grids.wait(ahead - 1)
            grids.barrier()  # the oldest slice has arrived, and the stage before it is free
            start = {**corner, "k": (first + number) * plan.tiling.kc}
            pairs = zip(operands, self._stage(number), strict=True)
            remains = integer(number) < slices
            fills = [
                (remains & (integer(applies) > 0), Fill(self.tiles, form, tile, start))
                for operand, tile in pairs
                for applies, form in operand.forms()
            ]
            for is_due, fill in fills:
                with when(is_due):
                    fill.start()
            grids.commit()
            with when(integer(number) >= ahead):
                registers.multiply(*self._stage(number + 1))
            for is_due, fill in fills:
                with when(is_due):
                    fill.finish()
        sums = registers.accumulators(plan.left, plan.right)
        return sums if plan.tiling.split_k == 1 else self._add_parts(sums, registers.split)

    def _register_tile(self) -> RegisterTile:
        plan, target = self.plan, self.body.target
        if self.schedule.instruction == FMA:
            return FmaTile(plan.tiling, target, plan.operands.op.dtype)
        return MmaTile(plan.tiling, target, self.schedule.instruction)

    def _stage(self, number: Dim) -> tuple[Tile, Tile]:
        plan = self.plan
        stage = opaque(number % self.schedule.stages) * plan.stage_bytes
        left, right = (
            Tile(layout, (grids.shared_memory() + start).holding(storage.stored_as(layout.dtype)))
            for layout, start in ((plan.left, stage), (plan.right, stage + plan.left.bytes))
        )
        return left, right

    def _add_parts(self, own: Accumulators, split: Dim) -> Accumulators:
        """Add up the groups' sums, each thread a share of the tile."""
        tiling, width = self.plan.tiling, 4
        shared = DeviceBuffer(grids.shared_memory(), self.plan.partial_sums)
        grids.barrier()
        for number, vector in enumerate(own.vectors):
            shared.pointer.store(vector, dims.linearize([split, *own.place(number)], shared.shape))
        grids.barrier()

        def place(number: Dim) -> tuple[Dim, Dim]:
            first = (number * tiling.threads + grids.thread_id(tiling.threads)) * width
            return first // tiling.nc, first % tiling.nc

        def total(number: int) -> Scalar:
            places = ([part, *place(number)] for part in range(tiling.split_k))
            parts = (shared.pointer.load(dims.linearize(x, shared.shape), width) for x in places)
            return functools.reduce(operator.add, parts)

        count = tiling.mc * tiling.nc // (tiling.threads * width)
        return Accumulators(list(map(total, range(count))), place)
