"""The provider that takes every op."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

from onnxcc.backends.common.narrowing import narrowing_patterns
from onnxcc.backends.common.reductions import split_reduction
from onnxcc.backends.common.schedules import Schedule, SchedulingProvider
from onnxcc.backends.cpu.attention.flash import FlashAttention, common_split
from onnxcc.backends.cpu.attention.split_keys import split_keys
from onnxcc.backends.cpu.dequantizing import DequantizingGemm
from onnxcc.backends.cpu.gemm import Gemm
from onnxcc.backends.cpu.gemv import Gemv
from onnxcc.backends.cpu.int8x4 import (
    add_channel,
    join_bytes,
    join_unsigned_bytes,
    lacks_one_channel,
)
from onnxcc.backends.cpu.int16x2 import depth_of, pair_small_integers
from onnxcc.backends.cpu.loops import Generic
from onnxcc.backends.cpu.packing import pack_operands
from onnxcc.backends.cpu.scatters import Scatter
from onnxcc.backends.cpu.small_k import SmallKGemm
from onnxcc.backends.cpu.windows import Window
from onnxcc.backends.cpu.winograd import approximate_winograd, use_integer_winograd, use_winograd
from onnxcc.backends.targets.processors import Target
from onnxcc.dialects import graph, loop
from onnxcc.dialects.passes import Level, Pass
from onnxcc.dialects.schedules import Variant
from onnxcc.dialects.structured import AttentionOp, ContractOp
from onnxcc.lowering.provider import Provider
from onnxcc.options import Options
from onnxcc.rewrites.driver import Pattern, Patterns


class CpuProvider(SchedulingProvider):
    name = "cpu"
    schedules: ClassVar[Sequence[type[Schedule]]] = (
        FlashAttention,
        Gemv,
        DequantizingGemm,
        SmallKGemm,
        Gemm,
        Window,
        Scatter,
    )
    fallback = Generic
    NO_NEAR_MISS = "it is no contraction, window or scatter"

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

    def check_together(self, op: loop.KernelOp, variants: Sequence[Variant]) -> None:
        if isinstance(op, AttentionOp):
            common_split(op, variants)

    def prepare(self, op: loop.KernelOp) -> None:
        if isinstance(op, AttentionOp) and (keys_per_part := common_split(op, op.variants)):
            split_keys(op, keys_per_part)
