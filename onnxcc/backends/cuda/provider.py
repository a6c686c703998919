"""The provider for NVIDIA's GPUs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onnxcc.backends.common.narrowing import narrowing_patterns
from onnxcc.backends.common.reductions import REDUCTION_PATTERNS
from onnxcc.backends.common.schedules import SchedulingProvider, Subject
from onnxcc.backends.cuda.attention import Attention
from onnxcc.backends.cuda.gemm import Gemm
from onnxcc.backends.cuda.gemv import Gemv
from onnxcc.backends.cuda.loops import Generic, Rows
from onnxcc.backends.cuda.packing import keep_halves, transpose_codes, transpose_weights
from onnxcc.backends.cuda.split_k import SplitKGemm, add_merging, check_split
from onnxcc.backends.targets.gpus import find_gpus
from onnxcc.backends.targets.processors import Target
from onnxcc.dialects import dims, graph, loop
from onnxcc.dialects.attributes import dtype_of, shape_of
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.module import used_values
from onnxcc.dialects.passes import Level, Pass
from onnxcc.dialects.schedules import Variant
from onnxcc.dialects.structured import ContractOp
from onnxcc.lowering.provider import Provider
from onnxcc.options import Options
from onnxcc.rewrites.driver import Patterns
from onnxcc.rewrites.tied_weights import tie_embeddings

LONGEST_SORTED_ROW = 1024


class CudaProvider(SchedulingProvider):
    name = device = "cuda"
    computes_attention_operands = False  # only a plain load can be copied asynchronously
    schedules = (Attention, SplitKGemm, Gemv, Gemm, Rows)
    fallback = Generic
    NO_NEAR_MISS = "it has no inner loop for threads to share"

    def __init__(self, target: Target, options: Options, number: int = 0) -> None:
        """It schedules for the image of this `number`. The oldest, 0, stands for the provider."""
        self.uses_tf32, self.takes_any_island = options.uses_tf32, options.simulates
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
        if isinstance(op, graph.SortOp) and not dims.surely_le(
            shape_of(op.input)[-1], LONGEST_SORTED_ROW
        ):
            return f"it sorts only rows of at most {LONGEST_SORTED_ROW} elements"
        if isinstance(op, graph.SuppressOp | graph.SortRowsOp):
            return "each of its steps waits for the one before"
        return None

    def prefers_floats(self, op: graph.ContractionOp) -> bool:
        return True

    def passes(self, tidy: Sequence[Pass]) -> Sequence[Pass]:
        narrowing = Patterns(narrowing_patterns(self.target))
        return [
            self.own_pass("split-reductions", Level.EXTENDED, Patterns(REDUCTION_PATTERNS).apply),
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

    def prepare(self, op: loop.KernelOp) -> None:
        if isinstance(op, ContractOp):
            add_merging(op)

    def subject(self, op: loop.KernelOp) -> Subject:
        return Subject(op, self.target, self.uses_tf32)
