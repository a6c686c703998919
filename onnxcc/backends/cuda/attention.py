"""The schedule for attention: a block takes a few rows through both GEMMs and the softmax.

It keeps whole rows of scores, in shared memory if they fit, so it needs no online softmax.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from onnxcc.backends.common.accesses import Analysis
from onnxcc.backends.common.schedules import OtherKind, Schedule, Subject
from onnxcc.backends.cuda.gemm import SMALL_TILE, Gemm, GemmBuilder, Plan, tile_width
from onnxcc.backends.cuda.operands import GemmOperands, is_worth_tiling
from onnxcc.backends.cuda.shapes import BLOCK
from onnxcc.backends.cuda.teams import TeamBuilder
from onnxcc.dialects.expansion import Expansion, expanded
from onnxcc.dialects.structured import AttentionOp, ContractOp
from onnxcc.lowering.provider import Frame, GridWork

STAGE_BYTES = 40 << 10
"""Half of what a GEMM takes, since the scores need the rest."""


@dataclass(frozen=True)
class Attention(Schedule):
    name = "cuda.attention"

    mc: int
    """The most rows of a block."""
    stage_bytes: int
    """The shared memory for each GEMM's stages, which decides how many it has."""

    @classmethod
    def default(cls, subject: Subject) -> Self:
        if not isinstance(subject.op, AttentionOp):
            raise OtherKind("it is no loop.attention")
        return cls(SMALL_TILE, STAGE_BYTES)

    def check(self, subject: Subject) -> None:
        self.require("mc", (32, 64, 128))
        self.require("stage_bytes", range((96 << 10) + 1))
        for operands, gemm in self._expand(subject)[1]:
            gemm.check_tiling(operands, subject.uses_tf32)

    def build(self, subject: Subject, frame: Frame) -> GridWork:
        expansion, gemms = self._expand(subject)
        plans = [Plan(*each) for each in gemms]
        reserved = max((plan.shared_bytes for plan in plans), default=0)
        body = TeamBuilder(expansion.nest, frame.of(expansion), subject.target, reserved)
        body.scheduled = {plan.operands.op: GemmBuilder.later(plan, body) for plan in plans}
        return body.schedule(BLOCK)

    def _expand(self, subject: Subject) -> tuple[Expansion, list[tuple[GemmOperands, Gemm]]]:
        """The nest over blocks of rows, and the schedule of each contraction in it."""
        assert isinstance(subject.op, AttentionOp)
        expansion = expanded(subject.op, self.mc, is_worth_tiling)
        analysis, gemms = Analysis(expansion.nest), []
        for inner in (op for op in expansion.nest.walk() if isinstance(op, ContractOp)):
            operands = GemmOperands.of(inner, analysis)
            tile = self.mc, tile_width(inner)
            gemms.append((operands, Gemm.of(operands, *tile, subject.uses_tf32, self.stage_bytes)))
        return expansion, gemms
