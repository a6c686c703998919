"""Hopper's GEMM: `wgmma` on tiles that TMA brings through a pipeline.

Blocks are persistent, so the producer loads a block's next tile while the consumers run the
epilogue of the last. Each consumer warpgroup has 64 of the tile's rows. TMA fills in zeros beyond
the operands' ends.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

from xdsl.ir import SSAValue

from onnxcc.backends.common.accesses import Analysis
from onnxcc.backends.common.schedules import OtherKind, Schedule, Subject
from onnxcc.backends.cuda.block_tiles import BAND, BlockTiles, tile_count
from onnxcc.backends.cuda.epilogues import Accumulators, run_epilogue
from onnxcc.backends.cuda.fragments import Fragment
from onnxcc.backends.cuda.gemm import SMALL_TILE, find_gemm
from onnxcc.backends.cuda.layouts import SwizzledTile
from onnxcc.backends.cuda.operands import Operand
from onnxcc.backends.cuda.pipeline import Cursor, Pipeline, Roles, copy_tile
from onnxcc.backends.cuda.teams import TeamBuilder
from onnxcc.dialects import dims, scalar
from onnxcc.dialects.builders import grids, hopper
from onnxcc.dialects.builders.kernels import for_range, when
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import Dim, ceildiv
from onnxcc.dialects.dtypes import F16_AND_BF16, DType
from onnxcc.dialects.grid import WARP
from onnxcc.dialects.hopper import WARPGROUP
from onnxcc.dialects.structured import ContractOp
from onnxcc.lowering.provider import Frame, GridWork, Unsuitable
from onnxcc.lowering.tensor_maps import MOST_AXES, TensorMap

ROWS = 64
"""The m of every `wgmma`."""
SLICE_BYTES, STEP_BYTES = 128, 32
"""The k of a stage, which is one line of the widest swizzle, and the k of an instruction."""
MOST_STAGES = 8
VARIANT_TILES = ((128, 256), (128, 128), (64, 64))
"""What a run chooses from. A result too small for these takes the plain GEMM's small tile."""
TILES = (*VARIANT_TILES, (64, 128), (64, 32), (64, 16))
"""What fixed sizes choose from."""


@dataclass(frozen=True)
class Matrices:
    """An operand as TMA sees it: matrices with one contiguous axis, and strides for the others."""

    buffer: SSAValue
    dtype: DType
    kinds: tuple[str, str]
    """The matrix's iterator types, the contiguous one first."""
    batch_axes: tuple[int, ...]
    """Which of the batch axes it varies along, the last first."""
    sizes: tuple[Dim, ...]
    strides: tuple[Dim, ...]
    offset: Dim

    @staticmethod
    def of(op: ContractOp, operand: Operand, analysis: Analysis) -> Matrices:
        if operand.load is None or operand.guard is not None:
            raise Unsuitable("TMA can only copy an operand that lies in memory, with no padding")
        address, variables = analysis.address(operand.load), analysis.iterators[op]
        kinds = ("k", operand.kind) if operand.runs_along_k else (operand.kind, "k")
        groups = [op.axes(kind) for kind in kinds]
        batch = [x for x in op.axes("batch")[::-1] if variables[x] in dims.leaves(address)]
        groups += [[axis] for axis in batch]
        offset = strided = dims.substitute(address, dict.fromkeys(variables, 0))
        sizes, strides = list[Dim](), list[Dim]()
        for group in groups:
            shape = [op.extents.data[axis] for axis in group]
            step = dims.stride(address, variables[group[-1]]) if group else None
            sizes.append(dims.product(shape))
            strides.append(0 if step is None else step)
            strided += strides[-1] * dims.linearize([variables[x].dim for x in group], shape)
        is_regular = strided == address and dims.leaves(*strides).isdisjoint(variables)
        if not is_regular or strides[0] != 1 or len(sizes) > MOST_AXES:
            raise Unsuitable("TMA needs a contiguous axis, and one stride for each of m, n and k")
        return Matrices(
            operand.load.source,
            operand.exact_type,
            kinds,
            tuple(map(op.axes("batch").index, batch)),
            tuple(sizes),
            tuple(strides[1:]),
            offset,
        )

    def tile(self, extent: int) -> SwizzledTile:
        kc = SLICE_BYTES // self.dtype.bytes
        return SwizzledTile(self.dtype, extent, kc, is_k_major=self.kinds[0] == "k")

    def view(self, extent: int) -> TensorMap:
        tile = self.tile(extent)
        box = *tile.box, *(1 for _ in self.batch_axes)
        return TensorMap(self.dtype, self.sizes, self.strides, box, tile.swizzle, self.offset)


@dataclass(frozen=True)
class TmaOperands:
    op: ContractOp
    lhs: Matrices
    rhs: Matrices
    kind: str
    """The operands' types, as `wgmma` is told them."""

    @staticmethod
    def of(subject: Subject) -> TmaOperands:
        if not subject.target.has_wgmma:
            raise OtherKind("it needs the image sm_90a")
        operands = find_gemm(subject)
        op, half = operands.op, operands.lhs.exact_type
        lhs, rhs = (Matrices.of(op, x, subject.analysis) for x in (operands.lhs, operands.rhs))
        if any(isinstance(each, scalar.CheckOp) for each in op.walk()):
            raise Unsuitable("a failed check would leave a warpgroup without some of its threads")
        if half in F16_AND_BF16 and rhs.dtype is half:
            return TmaOperands(op, lhs, rhs, half.spelling)
        # `wgmma` of an unsigned by a signed byte needs PTX 8.4, which older drivers would refuse.
        if op.term.data != "dot4" or not lhs.kinds[0] == rhs.kinds[0] == "k":
            raise Unsuitable("it takes 16-bit floats, or signed bytes that are contiguous along k")
        return TmaOperands(op, lhs, rhs, "s8")


def _cost(subject: Subject, op: ContractOp, tile: tuple[int, int]) -> Dim:
    """How many lines of the operands the busiest processor loads, which is what it waits for."""
    return ceildiv(tile_count(op, *tile), subject.target.processors) * sum(tile)


@dataclass(frozen=True)
class HopperGemm(Schedule):
    name = "cuda.hopper_gemm"
    unproven = True

    mc: int
    nc: int
    stages: int
    band: int
    """How many rows of tiles the blocks go down before they go across."""

    @classmethod
    def of(cls, subject: Subject, mc: int, nc: int) -> Self:
        """A tile of one consumer leaves half the shared memory, so the next kernel can start."""
        budget = subject.target.shared_bytes // (2 if mc == ROWS else 1)
        counts = range(2, MOST_STAGES + 1)
        stages = max(n for n in counts if Pipeline.size(n, (mc + nc) * SLICE_BYTES) <= budget)
        return cls(mc, nc, stages, BAND)

    @classmethod
    def default(cls, subject: Subject) -> Self:
        TmaOperands.of(subject)
        return cls.of(subject, ROWS, ROWS)

    @classmethod
    def proposals(cls, subject: Subject) -> Iterator[tuple[Dim, Self]]:
        """The conditions exclude each other, so that what a variant gives way to is a plain one."""
        operands = TmaOperands.of(subject)
        op, views = operands.op, (operands.lhs.view(ROWS), operands.rhs.view(ROWS))
        if any(view.fits == 0 for view in views):
            raise Unsuitable("TMA needs strides that are multiples of 16 bytes")
        widths = [nc for _, nc in TILES if dims.surely_le(op.sizes("n")[0], nc)]

        def fitted(tiles: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
            return list(dict.fromkeys((mc, min([nc, *widths])) for mc, nc in tiles))

        if isinstance(tile_count(op, ROWS, ROWS), int):
            best = min(fitted(TILES), key=lambda tile: dims.bounds(_cost(subject, op, tile)))
            yield 1, cls.of(subject, *best)
            return
        remains: Dim = 1
        for tile, smaller in itertools.pairwise([*fitted(VARIANT_TILES), (SMALL_TILE, SMALL_TILE)]):
            own, other = _cost(subject, op, tile), _cost(subject, op, smaller)
            yield remains * dims.le(own, other), cls.of(subject, *tile)
            remains *= dims.lt(other, own)

    def check(self, subject: Subject) -> None:
        TmaOperands.of(subject)
        self.require("mc", (ROWS, 2 * ROWS))
        self.require("nc", (16, 32, 64, 128, 256))
        self.require("stages", range(2, MOST_STAGES + 1))
        self.require("band", range(1, 65))
        if self.shared_bytes > subject.target.shared_bytes:
            raise Unsuitable(
                f"it needs {self.shared_bytes} bytes of shared memory, and a block has "
                f"{subject.target.shared_bytes}: take fewer stages or smaller tiles"
            )

    @property
    def stage_bytes(self) -> int:
        return (self.mc + self.nc) * SLICE_BYTES

    @property
    def shared_bytes(self) -> int:
        return Pipeline.size(self.stages, self.stage_bytes)

    def build(self, subject: Subject, frame: Frame) -> GridWork:
        roles = Roles(self.mc // ROWS)
        body = TeamBuilder(subject.op, frame, subject.target, self.shared_bytes, roles.threads)
        builder = _HopperGemmBuilder(self, TmaOperands.of(subject), body, roles)
        grids.barrier()
        with body.unless_failed():
            roles.run(builder.produce, builder.consume)
        return replace(body.work(builder.tiles.count), is_persistent=True)


class _HopperGemmBuilder:
    def __init__(
        self, schedule: HopperGemm, operands: TmaOperands, body: TeamBuilder, roles: Roles
    ) -> None:
        self.schedule, self.operands, self.frame, self.roles = schedule, operands, body.frame, roles
        self.tiles = BlockTiles(operands.op, body, schedule.mc, schedule.nc, schedule.band)
        self.left, self.right = operands.lhs.tile(schedule.mc), operands.rhs.tile(schedule.nc)
        self.slices = ceildiv(self.tiles.size("k"), self.left.kc)
        self.pipeline = Pipeline(
            grids.shared_memory(), schedule.stages, schedule.stage_bytes, roles, body.frame.context
        )

    def produce(self) -> None:
        cursor, (lhs, rhs) = self.pipeline.cursor(), (self.operands.lhs, self.operands.rhs)
        with self.tiles.each() as corner, for_range(0, self.slices) as number:
            stage, full = self.pipeline.acquire(cursor)
            position = {**corner, "k": number * self.left.kc}
            batch = dims.delinearize(corner["batch"], self.tiles.shape("batch"))
            for matrices, tile, start in ((lhs, self.left, 0), (rhs, self.right, self.left.bytes)):
                place = [position[kind] for kind in matrices.kinds]
                place += [batch[axis] for axis in matrices.batch_axes]
                tensor_map = self.frame.tensor_map(matrices.buffer, matrices.view(tile.extent))
                copy_tile(tile, stage + start, tensor_map, place, full)

    def consume(self, group: Dim) -> None:
        cursor, pieces = self.pipeline.cursor(), range(self.schedule.nc // 8)
        sums = hopper.Registers(self.operands.op.dtype, len(pieces))
        thread = grids.thread_id(self.roles.threads)
        with self.tiles.each() as corner:
            for piece in pieces:
                sums.set(Scalar.literal(0, sums.dtype), piece)
            self._multiply(sums, group * ROWS, cursor)
            fragment = Fragment.of_tiles([[sums.get(piece) for piece in pieces]])
            top = group * ROWS + thread % WARPGROUP // WARP * 16
            run_epilogue(self.tiles, corner, Accumulators.of(fragment, top, 0, thread % WARP))

    def _multiply(self, sums: hopper.Registers, top: Dim, cursor: Cursor) -> None:
        """One slice's products stay in flight while those of the next are issued."""
        pipeline, left, right = self.pipeline, self.left, self.right
        with for_range(0, self.slices) as number:
            previous, stage = cursor.previous, pipeline.receive(cursor)
            hopper.wgmma_fence()
            for k in range(0, left.kc, STEP_BYTES // left.dtype.bytes):
                operands = (
                    left.descriptor(stage, top, k),
                    right.descriptor(stage + left.bytes, 0, k),
                )
                hopper.wgmma(self.operands.kind, sums, *operands)
            hopper.wgmma_commit()
            hopper.wgmma_wait(1)
            with when(integer(number) > 0):
                pipeline.release(previous)
        hopper.wgmma_wait(0)
        pipeline.release(cursor.previous)
