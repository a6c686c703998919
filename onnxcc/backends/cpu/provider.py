"""The provider that takes every op."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

from onnxcc.backends.common.attention.split_keys import common_split, split_keys
from onnxcc.backends.common.int8x4 import widen_in_window
from onnxcc.backends.common.narrowing import narrowing_patterns
from onnxcc.backends.common.reductions import REDUCTION_PATTERNS
from onnxcc.backends.common.schedules import Schedule, SchedulingProvider
from onnxcc.backends.cpu.attention.decoding import DecodingAttention
from onnxcc.backends.cpu.attention.flash import FlashAttention
from onnxcc.backends.cpu.block_gemm import BlockGemm
from onnxcc.backends.cpu.borders import Borders
from onnxcc.backends.cpu.dequantizing import DequantizingGemm
from onnxcc.backends.cpu.direct.choice import direct_convolutions
from onnxcc.backends.cpu.direct.schedule import DirectConv
from onnxcc.backends.cpu.dots import DotGemm
from onnxcc.backends.cpu.gemm import Gemm
from onnxcc.backends.cpu.gemv import Gemv
from onnxcc.backends.cpu.integers import IntegerRewrites
from onnxcc.backends.cpu.loops import Generic
from onnxcc.backends.cpu.packing import pack_operands
from onnxcc.backends.cpu.pooling.separable import SeparablePool
from onnxcc.backends.cpu.row_blocks import RowBlocks
from onnxcc.backends.cpu.sampling import share_indices
from onnxcc.backends.cpu.scatters import Scatter
from onnxcc.backends.cpu.small_k import SmallKGemm
from onnxcc.backends.cpu.sorting.insertion import InsertionSort
from onnxcc.backends.cpu.sorting.top_k import TopK
from onnxcc.backends.cpu.split_k import split_k
from onnxcc.backends.cpu.streams import Stream
from onnxcc.backends.cpu.transposes import Transpose
from onnxcc.backends.cpu.unpacked import AxpyGemm, PackingGemm
from onnxcc.backends.cpu.windows import Window
from onnxcc.backends.cpu.winograd import approximate_winograd, use_winograd
from onnxcc.backends.targets.processors import Target
from onnxcc.cache.digests import digest
from onnxcc.dialects import graph, loop
from onnxcc.dialects.functions import DOTS
from onnxcc.dialects.passes import Level, Pass
from onnxcc.dialects.schedules import Variant
from onnxcc.dialects.structured import AttentionOp, ContractOp
from onnxcc.lowering.provider import Provider
from onnxcc.options import Options
from onnxcc.rewrites.driver import Pattern, Patterns
from onnxcc.rewrites.tied_weights import tie_embeddings


class CpuProvider(SchedulingProvider):
    name = "cpu"
    schedules: ClassVar[Sequence[type[Schedule]]] = (
        InsertionSort,
        TopK,
        DecodingAttention,
        FlashAttention,
        DotGemm,
        AxpyGemm,
        BlockGemm,
        Gemv,
        DequantizingGemm,
        SmallKGemm,
        Gemm,
        PackingGemm,
        SeparablePool,
        DirectConv,
        Window,
        Scatter,
        Borders,
        Transpose,
        Stream,
        RowBlocks,
    )
    fallback = Generic
    splits_axes = True
    NO_NEAR_MISS = "it is no contraction, window or scatter"

    def __init__(self, target: Target, options: Options) -> None:
        self.target, self.suffix, self.identity = target, target.suffix, digest(target)
        self.isa_variants = [CpuProvider(each, options) for each in target.isa_variants]
        self.integers = IntegerRewrites(target)
        self.has_int16x2 = self.integers.has_pairs

    def versions(self, op: loop.KernelOp) -> dict[int, Provider]:
        used: set[str] = set()
        if isinstance(op, ContractOp):
            used = {op.term.data} if op.int8_blocks is None else set(DOTS)
        return {
            number: each
            for number, each in enumerate([self, *self.isa_variants])
            if not (number and (ops := each.target.accelerated_ops) and used.isdisjoint(ops))
        }

    def refusal(self, op: graph.TensorOp) -> str | None:
        return None

    def prefers_floats(self, op: graph.ContractionOp) -> bool:
        return not self.integers.fills_words(op)

    def passes(self, tidy: Sequence[Pass]) -> Sequence[Pass]:
        def applying(name: str, level: Level, *patterns: Pattern) -> Pass:
            return self.own_pass(name, level, Patterns(patterns).apply)

        best, integers = (self.target, *self.target.isa_variants)[-1], self.integers
        return [
            applying("split-reductions", Level.EXTENDED, *REDUCTION_PATTERNS),
            applying("share-indices", Level.EXTENDED, share_indices),
            self.own_pass("split-k", Level.EXTENDED, split_k),
            applying("approximate-winograd", Level.ON_REQUEST, approximate_winograd),
            applying("direct-convolutions", Level.EXTENDED, direct_convolutions(best)),
            applying("winograd", Level.ALL, use_winograd, integers.use_winograd),
            applying("add-channel", Level.EXTENDED, integers.add_channel),
            *tidy,
            applying("pair-integers", Level.EXTENDED, widen_in_window, integers.use_dot_products),
            *tidy,
            self.own_pass("pack", Level.BASIC, partial(pack_operands, self.target)),
            self.own_pass("tie-embeddings", Level.EXTENDED, tie_embeddings),
            *tidy,
            applying("narrow-weights", Level.EXTENDED, *narrowing_patterns(best)),
        ]

    def check_together(self, op: loop.KernelOp, variants: Sequence[Variant]) -> None:
        if isinstance(op, AttentionOp):
            common_split(op, variants)

    def prepare(self, op: loop.KernelOp) -> None:
        if isinstance(op, AttentionOp) and (keys_per_part := common_split(op, op.variants)):
            split_keys(op, keys_per_part)
