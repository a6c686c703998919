"""Flash attention on Hopper: `wgmma` multiplies, and TMA brings the keys and values.

A warpgroup takes 64 rows. With TMA no barrier holds a block's two warpgroups in step, so one can
compute its softmax while the other has the tensor cores (Shah et al., 2024).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

from onnxcc.backends.common.schedules import OtherKind, Subject
from onnxcc.backends.cuda.attention.flash import (
    FlashAttention,
    find_attention,
    half_type,
    operands_of,
)
from onnxcc.backends.cuda.attention.kernel import FlashKernel, Plan, Span
from onnxcc.backends.cuda.attention.products import HALF_K, Products, as_halves
from onnxcc.backends.cuda.attention.tiles import Layout, Operand, Tile
from onnxcc.backends.cuda.fragments import COLUMNS, ROWS, Fragment
from onnxcc.backends.cuda.layouts import SwizzledTile
from onnxcc.backends.targets.processors import Target
from onnxcc.dialects import dims, scalar
from onnxcc.dialects.builders import grids, hopper
from onnxcc.dialects.builders.arithmetic import equal
from onnxcc.dialects.builders.kernels import for_range, opaque, when
from onnxcc.dialects.builders.scalars import integer
from onnxcc.dialects.dims import Dim, Variable
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.grid import WARP
from onnxcc.dialects.hopper import MBARRIER_BYTES, WARPGROUP
from onnxcc.dialects.structured import AttentionOp
from onnxcc.lowering.provider import Frame, GridWork, Unsuitable
from onnxcc.lowering.tensor_maps import MOST_AXES, TensorMap

WARPGROUP_ROWS = WARPGROUP // WARP * ROWS


@dataclass(frozen=True)
class WgmmaAttention(FlashAttention):
    name = "cuda.wgmma_attention"
    unproven = True
    MC: ClassVar[Sequence[int]] = (128, 64)
    KC: ClassVar[Sequence[int]] = (128, 64, 32)
    """With fewer keys, a tile might not start where its swizzle does."""

    @classmethod
    def instructions(cls, subject: Subject) -> list[str]:
        if not subject.target.has_wgmma:
            raise OtherKind("it needs the image sm_90a")
        if (half := half_type(operands_of(subject))) is None:
            raise OtherKind("it takes heads of at least 16, all in float16 or all in bfloat16")
        if any(isinstance(op, scalar.CheckOp) for op in subject.op.walk()):
            raise Unsuitable("a thread that fails a check would leave its warpgroup")
        return [f"wgmma.{half.spelling}"]

    @classmethod
    def default(cls, subject: Subject) -> Self:
        return cls.largest(subject, cls.block_rows(subject), kc=128, stages=3)

    @classmethod
    def proposals(cls, subject: Subject) -> Iterator[tuple[Dim, Self]]:
        yield dims.lt(ROWS, find_attention(subject).rows), cls.default(subject)

    def layout(self, operand: Operand, rows: int) -> Layout:
        return SwizzledLayout(operand.dtype, rows, super().layout(operand, rows).columns)

    def plan(self, subject: Subject) -> Plan:
        return replace(super().plan(subject), barrier_bytes=2 * self.stages * MBARRIER_BYTES)

    def build(self, subject: Subject, frame: Frame) -> GridWork:
        plan = self.plan(subject)
        pairs = zip(plan.operands[1:], (plan.keys, plan.values), strict=True)
        keys, values = (TensorView.of(subject, *pair) for pair in pairs)
        if keys is None or values is None:
            return WgmmaKernel(subject, frame, plan, WgmmaProducts).build()
        return TmaKernel(subject, frame, plan, (keys, values)).build()


class SwizzledLayout(Layout):
    @cached_property
    def swizzled(self) -> SwizzledTile:
        return SwizzledTile(self.dtype, self.rows, self.columns)

    @property
    def bytes(self) -> int:
        return self.swizzled.bytes

    def position(self, row: Dim, column: Dim) -> Dim:
        return self.swizzled.position(row, column)


class WgmmaProducts(Products):
    """Each product is waited for at once. The other warpgroup fills the gaps."""

    def __init__(self, threads: int, target: Target) -> None:
        super().__init__(threads, target)
        self.group = hopper.warpgroup_id(threads) if threads > WARPGROUP else 0

    def dots(self, queries: Tile, keys: Tile) -> Fragment:
        dtype, depth = keys.layout.dtype, keys.layout.columns
        left, right = (SwizzledTile(dtype, x.layout.rows, depth) for x in (queries, keys))
        sums = hopper.Registers(DType.F32, keys.layout.rows // COLUMNS)
        hopper.wgmma_fence()
        for k in range(0, depth, HALF_K):
            lhs = left.descriptor(queries.start, self.group * WARPGROUP_ROWS, k)
            hopper.wgmma(dtype.spelling, sums, lhs, right.descriptor(keys.start, 0, k), k > 0)
        return _finished(sums)

    def accumulate(self, sums: Fragment, weights: Fragment, values: Tile) -> Fragment:
        dtype, tiles = values.layout.dtype, sums.tiles()
        right = SwizzledTile(dtype, values.layout.columns, values.layout.rows, is_k_major=False)
        accumulators, steps = hopper.Registers(DType.F32, len(tiles)), []
        for piece, tile in enumerate(tiles):
            accumulators.set(tile, piece)
        for words in as_halves(weights, dtype):
            steps.append(lhs := hopper.Registers(DType.I32))
            lhs.set(words)
        hopper.wgmma_fence()
        for step, lhs in enumerate(steps):
            rhs = right.descriptor(values.start, 0, step * HALF_K)
            hopper.wgmma(dtype.spelling, accumulators, lhs, rhs)
        return _finished(accumulators)


def _finished(sums: hopper.Registers) -> Fragment:
    hopper.wgmma_commit()
    hopper.wgmma_wait(0)
    return Fragment.of_tiles([[sums.get(piece) for piece in range(sums.pieces)]])


class WgmmaKernel(FlashKernel):
    """For keys or values that TMA cannot copy, such as a cache's masked ones."""

    def publish_copies(self) -> None:
        hopper.fence_proxy_async()
        grids.barrier()


@dataclass(frozen=True)
class TensorView:
    """Keys or values as TMA sees them: a row, the keys, and then the batch axes that move them."""

    load: scalar.LoadOp
    map: TensorMap
    batch_axes: Sequence[int]

    @staticmethod
    def of(subject: Subject, operand: Operand, layout: Layout) -> TensorView | None:
        op = subject.op
        assert isinstance(op, AttentionOp) and isinstance(layout, SwizzledLayout)
        if operand.load is None or operand.guards:
            return None
        address, axes = subject.analysis.address(operand.load), subject.analysis.iterators[op]
        batch = [n for n, axis in enumerate(op.axes("batch")) if axes[axis] in dims.leaves(address)]
        used = [*op.axes(operand.kind), *op.axes("key"), *(op.axes("batch")[n] for n in batch)]
        strides = [x for axis in used if (x := dims.stride(address, axes[axis])) is not None]
        is_affine = not any(isinstance(atom, Variable) for atom in dims.leaves(*strides))
        if not is_affine or len(strides) < len(used) or len(used) > MOST_AXES or strides[0] != 1:
            return None
        view = TensorMap(
            operand.dtype,
            sizes=tuple(op.extents.data[axis] for axis in used),
            strides=tuple(strides[1:]),
            box=(*layout.swizzled.box, *[1] * len(batch)),
            swizzle=layout.swizzled.swizzle,
            offset=dims.substitute(address, dict.fromkeys(axes, 0)),
        )
        return None if view.fits == 0 else TensorView(operand.load, view, batch)


class TmaKernel(WgmmaKernel):
    """The first thread starts the copies. A warp of its own would take the others' registers."""

    def __init__(
        self, subject: Subject, frame: Frame, plan: Plan, views: Sequence[TensorView]
    ) -> None:
        super().__init__(subject, frame, plan, WgmmaProducts)
        barriers = grids.shared_memory() + (plan.shared_bytes - plan.barrier_bytes)
        self.full = hopper.Mbarrier(barriers, frame.context)
        self.empty, self.views = self.full[plan.stages], views
        self.is_first = equal(integer(self.thread), 0)
        with when(self.is_first):
            for stage in range(plan.stages):
                self.full[stage].init(1)
                self.empty[stage].init(self.mc // ROWS)
            hopper.fence_mbarrier_init()
        grids.barrier()

    def stream(self, span: Span, fold: Callable[[Dim, Tile, Tile], None]) -> None:
        """One stage is left spare, so that a warpgroup may be a tile ahead of the other."""
        stages = self.plan.stages
        ahead = max(stages - 2, 1)
        with for_range(0, ahead) as step:
            self.request(span, step)
        grids.commit()
        grids.wait(0)  # for the queries
        self.publish_copies()
        with for_range(0, span.tiles) as step:
            self.request(span, step + ahead)
            self.full[step % stages].wait(step // stages)
            fold(opaque(span.first_tile + step) * self.kc, *self.stage(step))
            with when(equal(integer(self.lane), 0)):
                self.empty[step % stages].arrive()

    def request(self, span: Span, step: Dim) -> None:
        """Start to copy one tile of keys and values, once all warps have done with its stage."""
        plan, key = self.plan, (span.first_tile + step) * self.kc
        with when(self.is_first & (integer(step) < span.tiles)):
            self.empty[step % plan.stages].wait(step // plan.stages + 1)
            (full := self.full[step % plan.stages]).arrive(plan.stage_bytes)
            for tile, view in zip(self.stage(step), self.views, strict=True):
                address = self.body.frame.tensor_map(view.load.source, view.map)
                outer = key, *(self.batch[n] for n in view.batch_axes)
                for column in range(0, tile.layout.columns, view.map.box[0]):
                    hopper.copy_tensor(tile.at(0, column), address, [column, *outer], full)
        grids.barrier("warp")  # `wgmma` needs the first warp whole again
