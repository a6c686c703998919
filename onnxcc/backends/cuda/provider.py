"""The provider for NVIDIA's GPUs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from onnxcc.backends.common.attention.split_keys import common_split
from onnxcc.backends.common.narrowing import narrowing_patterns
from onnxcc.backends.common.reductions import REDUCTION_PATTERNS
from onnxcc.backends.common.schedules import SchedulingProvider, Subject
from onnxcc.backends.cuda import integers
from onnxcc.backends.cuda.attention.flash import FlashAttention, prepare_attention
from onnxcc.backends.cuda.attention.hopper import WgmmaAttention
from onnxcc.backends.cuda.attention.rewrites import ATTENTION_OPERANDS
from onnxcc.backends.cuda.gemm import Gemm
from onnxcc.backends.cuda.gemv import Gemv
from onnxcc.backends.cuda.hopper_gemm import HopperGemm
from onnxcc.backends.cuda.loops import Generic, Rows
from onnxcc.backends.cuda.merging import split_sort
from onnxcc.backends.cuda.packing import (
    keep_halves,
    pad_channels,
    transpose_codes,
    transpose_weights,
)
from onnxcc.backends.cuda.precision import lower_precision
from onnxcc.backends.cuda.scans import split_scan
from onnxcc.backends.cuda.sorting import BitonicSort
from onnxcc.backends.cuda.split_k import SplitKGemm, add_merging, check_split
from onnxcc.backends.targets.gpus import find_gpus
from onnxcc.backends.targets.processors import Target
from onnxcc.dialects import graph, loop
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.builders import hopper
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.module import used_values
from onnxcc.dialects.passes import Level, Pass
from onnxcc.dialects.schedules import Variant
from onnxcc.dialects.structured import AttentionOp, ContractOp, SortOp
from onnxcc.lowering.provider import Frame, GridWork, Provider, Work
from onnxcc.options import Options
from onnxcc.rewrites.driver import Patterns
from onnxcc.rewrites.siblings import merge_matmuls
from onnxcc.rewrites.tied_weights import tie_embeddings


class CudaProvider(SchedulingProvider):
    name = device = "cuda"
    computes_attention_operands = False  # only a plain load can be copied asynchronously
    schedules = (
        BitonicSort,
        WgmmaAttention,
        FlashAttention,
        SplitKGemm,
        Gemv,
        HopperGemm,
        Gemm,
        Rows,
    )
    fallback = Generic
    inlines_concats = suppresses_in_tiles = True
    NO_NEAR_MISS = "it has no inner loop for threads to share"

    def __init__(self, target: Target, options: Options, number: int = 0) -> None:
        """It schedules for the image of this `number`. The oldest, 0, stands for the provider."""
        self.uses_tf32, self.takes_any_island = options.uses_tf32, options.simulates
        self.precision = options.precision
        self.images = images = find_gpus(options.gpu_images)
        # The simulator runs the kernels on the host, which may have no float16.
        converts_float16 = target.converts_float16 or not options.simulates
        self.target = replace(images[number], converts_float16=converts_float16)
        self.suffix = f"_{self.target.name}" if number else ""
        later = () if number else range(1, len(images))
        self.newer = [CudaProvider(target, options, each) for each in later]
        for each in self.newer:
            each.shares_with = None if self.target.is_exact else self

    def versions(self, op: loop.KernelOp) -> dict[int, Provider]:
        return dict(enumerate([self, *self.newer]))

    def refusal(self, op: graph.TensorOp) -> str | None:
        if any(dtype_of(value) is DType.STRING for value in (op.result, *used_values(op))):
            return "strings stay on the host"
        if isinstance(op, graph.SortRowsOp):
            return "each of its steps waits for the one before"
        return None

    def prefers_floats(self, op: graph.ContractionOp) -> bool:
        return not integers.fills_words(op)

    def passes(self, tidy: Sequence[Pass]) -> Sequence[Pass]:
        narrowing = Patterns(narrowing_patterns(self.target))
        return [
            self.own_pass("split-reductions", Level.EXTENDED, Patterns(REDUCTION_PATTERNS).apply),
            self.own_pass("split-scans", Level.EXTENDED, Patterns([split_scan]).apply),
            self.own_pass("attention-operands", Level.EXTENDED, ATTENTION_OPERANDS.apply),
            self.own_pass(
                "merge-matmuls", Level.EXTENDED, partial(merge_matmuls, skips_casts=True)
            ),
            self.own_pass(
                "lower-precision", Level.REQUIRED, partial(lower_precision, self.precision)
            ),
            self.own_pass(
                "add-channel", Level.EXTENDED, Patterns([integers.add_channel, pad_channels]).apply
            ),
            *tidy,
            self.own_pass("pair-integers", Level.EXTENDED, Patterns([integers.use_int8x4]).apply),
            *tidy,
            self.own_pass("keep-halves", Level.BASIC, keep_halves),
            self.own_pass(
                "pack", Level.BASIC, Patterns([transpose_weights, transpose_codes]).apply
            ),
            self.own_pass("tie-embeddings", Level.EXTENDED, tie_embeddings),
            *tidy,
            self.own_pass("narrow-weights", Level.EXTENDED, narrowing.apply),
        ]

    def check_together(self, op: loop.KernelOp, variants: Sequence[Variant]) -> None:
        check_split(variants, [each.isa for each in self.versions(op).values()])
        if isinstance(op, AttentionOp):
            common_split(op, variants)

    def prepare(self, op: loop.KernelOp) -> None:
        if isinstance(op, SortOp) and any(x.name == BitonicSort.name for x in op.variants):
            split_sort(op)
        if isinstance(op, ContractOp):
            add_merging(op)
        elif isinstance(op, AttentionOp):
            prepare_attention(op)

    def build_kernel(self, op: loop.KernelOp, variant: Variant, frame: Frame) -> Work | GridWork:
        """With dependent launch, a kernel's blocks are in place by the time the one before ends.

        Each waits before it lets the next one start, so no more than two are ever under way.
        """
        if any(image.has_dependent_launch for image in self.images):
            hopper.wait_for_earlier_kernels()
            hopper.launch_dependents()
        return super().build_kernel(op, variant, frame)

    def subject(self, op: loop.KernelOp) -> Subject:
        return Subject(op, self.target, self.uses_tf32)
