"""The provider that takes every op."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from onnxcc.backends.common.accesses import Analysis
from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.backends.common.narrowing import narrowing_patterns
from onnxcc.backends.common.reductions import split_reduction
from onnxcc.backends.cpu.attention.flash import FlashAttention
from onnxcc.backends.cpu.attention.split_keys import split_keys
from onnxcc.backends.cpu.dequantizing import DequantizingGemm
from onnxcc.backends.cpu.gemm import Gemm
from onnxcc.backends.cpu.int8x4 import (
    add_channel,
    join_bytes,
    join_unsigned_bytes,
    lacks_one_channel,
)
from onnxcc.backends.cpu.int16x2 import depth_of, pair_small_integers
from onnxcc.backends.cpu.loops import schedule_loops
from onnxcc.backends.cpu.microkernel import Tile
from onnxcc.backends.cpu.operands import GemmOperands
from onnxcc.backends.cpu.packing import pack_operands
from onnxcc.backends.cpu.scatters import match_series, schedule_series
from onnxcc.backends.cpu.small_k import SmallKGemm, has_small_k
from onnxcc.backends.cpu.windows import Slider, match_window
from onnxcc.backends.cpu.winograd import approximate_winograd, use_integer_winograd, use_winograd
from onnxcc.backends.targets.processors import Target
from onnxcc.dialects import graph, loop
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.expansion import expanded
from onnxcc.dialects.passes import Level, Pass
from onnxcc.dialects.structured import AttentionOp, ContractOp
from onnxcc.lowering.provider import Frame, Provider, Schedule, Unsuitable, Work
from onnxcc.options import Options
from onnxcc.rewrites.driver import Pattern, Patterns


def find_gemm(op: ContractOp, body: BodyBuilder) -> Gemm:
    operands = GemmOperands.of(op, body.analysis)
    stored = op.dtype if operands.is_dequantized else dtype_of(operands.weights.result)
    tile = Tile(body.target, op.dtype, stored, op.term.data)
    if operands.panel_width != tile.panel:
        raise Unsuitable(f"the rhs is not packed in panels of {tile.panel} columns")
    plain = SmallKGemm if has_small_k(operands, tile) else Gemm
    return (DequantizingGemm if operands.is_dequantized else plain)(operands, body, tile)


class CpuProvider(Provider):
    name = "cpu"

    def __init__(self, target: Target, options: Options) -> None:
        self.target, self.suffix = target, target.suffix
        self.upgrades = [CpuProvider(each, options) for each in target.upgrades]

    def versions(self, op: loop.KernelOp) -> dict[int, Provider]:
        used = {op.term.data} if isinstance(op, ContractOp) else set()
        return {
            level: each
            for level, each in enumerate([self, *self.upgrades])
            if not (level and each.target.only_speeds and used.isdisjoint(each.target.only_speeds))
        }

    def refusal(self, op: graph.TensorOp) -> str | None:
        return None

    def prefers_floats(self, op: graph.ContractionOp) -> bool:
        """Integers gain only in pairs."""
        return depth_of(op) % 2 != 0 and not lacks_one_channel(op)

    def passes(self, tidy: Sequence[Pass]) -> Sequence[Pass]:
        def applying(name: str, level: Level, *patterns: Pattern) -> Pass:
            return self.own_pass(name, level, Patterns(patterns).apply)

        best = (self.target, *self.target.upgrades)[-1]
        dots = [join_bytes] if best.dot4_intrinsic else []
        dots += [join_unsigned_bytes] if best.udot4_intrinsic else []
        # Where one instruction takes four products, Winograd's pairs gain nothing.
        tiles = [] if best.dot4_intrinsic else [use_integer_winograd]
        return [
            applying("split-reductions", Level.EXTENDED, split_reduction),
            applying("approximate-winograd", Level.ON_REQUEST, approximate_winograd),
            applying("winograd", Level.ALL, use_winograd, *tiles),
            applying("add-channel", Level.EXTENDED, add_channel),
            *tidy,
            applying("pair-integers", Level.EXTENDED, *dots, pair_small_integers),
            *tidy,
            self.own_pass("pack", Level.BASIC, partial(pack_operands, best)),
            *tidy,
            applying("narrow-weights", Level.EXTENDED, *narrowing_patterns(best)),
        ]

    def prepare(self, op: loop.KernelOp) -> None:
        if isinstance(op, AttentionOp):
            split_keys(op)

    def schedules(self, op: loop.KernelOp) -> Sequence[Schedule]:
        return [lambda frame: self._schedule(op, frame)]

    def _schedule(self, op: loop.KernelOp, frame: Frame) -> Work:
        body = BodyBuilder(frame, self.target, Analysis(op))
        if isinstance(op, AttentionOp):
            return FlashAttention(op, body).share()
        if isinstance(op, ContractOp):
            with suppress(Unsuitable):
                return find_gemm(op, body).share()
            expansion = expanded(op)
            op, frame = expansion.nest, frame.of(expansion)
            body = BodyBuilder(frame, self.target, Analysis(op))
        assert isinstance(op, loop.NestOp)
        if (window := match_window(op, body.analysis)) is not None:
            return Slider(window, body).share()
        if (series := match_series(op)) is not None:
            return schedule_series(op, series, body)
        return schedule_loops(op, body)
