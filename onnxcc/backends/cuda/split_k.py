"""Split-K across blocks, for a long k and too few tiles to keep a device busy.

Each block leaves the sums of one part of k in a workspace. A second kernel adds the parts in their
order and runs the epilogue, so there are no atomics, and the sizes alone decide the result's bits.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from onnxcc.backends.common.schedules import Subject
from onnxcc.backends.cuda.block_tiles import bounded, sizes_of, tile_count
from onnxcc.backends.cuda.gemm import Gemm, GemmBuilder, find_gemm
from onnxcc.backends.cuda.gemv import MOST_ROWS
from onnxcc.dialects import dims
from onnxcc.dialects.builders import grids, scalars
from onnxcc.dialects.builders.insertion import building, located
from onnxcc.dialects.builders.kernels import for_range, opaque
from onnxcc.dialects.dims import Dim, ceildiv
from onnxcc.dialects.expansion import Inliner
from onnxcc.dialects.schedules import Variant, reached
from onnxcc.dialects.structured import RESULT, ContractOp
from onnxcc.lowering.provider import Frame, GridWork, Unsuitable
from onnxcc.lowering.versions import tie_condition

BLOCKS = 256
"""About two for each processor. All images share the second kernel, so they share this too."""
FEWEST_PARTS = 4
"""Fewer would not repay the second launch."""
SHORTEST_PART = 4
"""In slices. A shorter part would not fill the stages."""


@dataclass(frozen=True)
class SplitKGemm(Gemm):
    name = "cuda.split_k_gemm"
    leads = True

    blocks: int = BLOCKS
    """The most blocks that the tiles are split into."""

    @classmethod
    def proposals(cls, subject: Subject) -> Iterator[tuple[Dim, Self]]:
        op, schedule = find_gemm(subject).op, cls.default(subject)
        fewest = BLOCKS // FEWEST_PARTS
        if not dims.surely_le(fewest + 1, ceildiv(op.sizes("n")[0], schedule.nc)):
            has_rows = dims.lt(MOST_ROWS, dims.product(op.sizes("m")))
            is_long = dims.le(FEWEST_PARTS * SHORTEST_PART, schedule.slices(op))
            is_small = dims.le(tile_count(op, schedule.mc, schedule.nc), fewest)
            yield has_rows * is_long * is_small, schedule

    def check(self, subject: Subject) -> None:
        super().check(subject)
        self.require("blocks", range(1, 4097))

    def slices(self, op: ContractOp) -> Dim:
        return ceildiv(dims.product(op.sizes("k")), self.kc)

    def parts(self, op: ContractOp) -> Dim:
        affordable = self.blocks // dims.maximum(tile_count(op, self.mc, self.nc), 1)
        return dims.maximum(dims.minimum(affordable, self.slices(op) // SHORTEST_PART), 1)

    def build(self, subject: Subject, frame: Frame) -> GridWork:
        builder = GemmBuilder(self, subject, frame)
        op, body = builder.tiles.op, builder.body
        workspace = body.buffers[op.workspace[0]]
        tiles, parts, slices = builder.tiles, opaque(self.parts(op)), self.slices(op)
        blocks = for_range(grids.block_id(), parts * tiles.count, grids.block_count())
        with body.unless_failed(), blocks as number:
            part, tile = dims.delinearize(number, [parts, tiles.count])
            corner, part = tiles.corner(bounded(tile, tiles.count)), bounded(part, parts)
            first, end = (opaque(slices * each // parts) for each in (part, part + 1))
            sums = builder.multiply(corner, first, end - first)
            for i, vector in enumerate(sums.vectors):
                row, column = sums.place(i)
                index = part, corner["batch"], corner["m"] + row, corner["n"] + column
                workspace.pointer.store(vector, dims.linearize(index, workspace.shape))
        return body.work(self.parts(op) * tiles.count)


def _split(variants: Iterable[Variant], isa: str | None, tied: bool) -> Variant | None:
    """The variant that splits k in one version of a kernel, if there is one."""
    listed = list(reached(variants, isa, tied))
    if any(each.name == SplitKGemm.name for each in listed[1:]):
        raise Unsuitable(f"#{SplitKGemm.name} must come first, and only once")
    is_split = listed and listed[0].name == SplitKGemm.name
    return replace(listed[0], isa=None, tied=False) if is_split else None


def check_split(variants: Sequence[Variant], isas: Sequence[str | None]) -> None:
    """All images share the workspace and the second kernel, so they must split alike."""
    is_shared = all(len({_split(variants, x, tied) for x in isas}) == 1 for tied in (False, True))
    if not is_shared or len({x.parameters for x in variants if x.name == SplitKGemm.name}) > 1:
        raise Unsuitable(f"#{SplitKGemm.name} must be alike for all images")


def add_merging(op: ContractOp) -> None:
    """Give `op` its workspace [part, batch, m, n] of whole tiles, and add the second kernel."""
    splits = [_split(op.variants, None, tied) for tied in (False, True)]
    if (split := splits[0] or splits[1]) is None:
        return
    assert op.parent is not None
    untied, tied = (0 if x is None else 1 - dims.eq(x.condition, 0) for x in splits)
    is_split = untied if (tie := tie_condition(op)) is None else dims.select(tie, tied, untied)
    parameters: dict[str, Any] = dict(split.parameters)
    schedule = SplitKGemm(**parameters)
    parts, (batch, m, n) = schedule.parts(op), sizes_of(op, op.extents.data)
    padded = (ceildiv(size, tile) * tile for size, tile in ((m, schedule.mc), (n, schedule.nc)))
    with building(op.parent, before=op):
        workspace = scalars.allocate(op.dtype, [parts, is_split * batch, *padded])
    op.operands = [workspace]
    outer, *inner = op.sizes(*RESULT)
    with (
        building(op.parent, before=op.next_op),
        located(op.location),
        scalars.nest([is_split * outer, *inner]) as index,
    ):
        place = [
            dims.linearize([index[x] for x in op.axes(kind)], op.sizes(kind)) for kind in RESULT
        ]
        total = scalars.reduce_over("add", [parts], lambda i: scalars.load(workspace, (i, *place)))
        Inliner(op).inline(op.epilogue, index, total)
