"""The table of passes."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp

from onnxcc.backends.registry import create_providers
from onnxcc.backends.targets.processors import Target
from onnxcc.dialects import graph
from onnxcc.dialects.expansion import expand_structured
from onnxcc.dialects.passes import Level, Pass
from onnxcc.errors import CompileError
from onnxcc.lowering.fusion.nests import fuse
from onnxcc.lowering.host.builder import lower_to_kernels
from onnxcc.lowering.host.outlining import Definer, Kernel
from onnxcc.lowering.host.tying import tie_buffers
from onnxcc.lowering.partition.copies import place_copies
from onnxcc.lowering.partition.partitioner import partition
from onnxcc.lowering.provider import Provider
from onnxcc.lowering.scheduling import choose_schedules
from onnxcc.lowering.tuning import apply_choices
from onnxcc.options import (
    Options,
)
from onnxcc.rewrites import passes as rewrites
from onnxcc.rewrites.custom import USER_PASSES
from onnxcc.rewrites.quantized import use_integer_contractions
from onnxcc.rewrites.quantizing import quantize
from onnxcc.rewrites.weight_only import keep_weights_quantized


def pipeline(
    providers: Sequence[Provider], target: Target, options: Options
) -> dict[str, list[Pass]]:
    """The passes that lead to each stage."""
    dce = Pass("dce", Level.REQUIRED, rewrites.eliminate_dead_code)
    cse = Pass("cse", Level.BASIC, rewrites.eliminate_common_subexpressions)
    canonicalize = Pass("canonicalize", Level.BASIC, rewrites.canonicalize)

    def prefers_floats(op: graph.ContractionOp) -> bool:
        return next((each.prefers_floats(op) for each in providers if each.takes(op)), True)

    def has_int16x2(op: graph.TensorOp) -> bool:
        return next((each.has_int16x2 for each in providers if each.takes(op)), False)

    def choose(module: ModuleOp) -> list[str]:
        choose_schedules(module, providers)
        return apply_choices(module, providers, options.tuning) if options.tuning else []

    return {
        "graph": [dce],
        "optimized": [
            Pass("unify-axes", Level.BASIC, rewrites.unify_axes),
            Pass(
                "integer-products",
                Level.EXTENDED,
                lambda m: use_integer_contractions(m, prefers_floats),
            ),
            Pass(
                "quantized-weights",
                Level.EXTENDED,
                lambda m: keep_weights_quantized(m, "widen-floats" not in options.disabled),
            ),
            cse,
            canonicalize,
            *USER_PASSES.values(),
            Pass("find-halves", Level.BASIC, rewrites.find_halves),
            Pass("widen-floats", Level.EXTENDED, rewrites.widen_floats),
            Pass("find-norms", Level.EXTENDED, rewrites.find_norms),
            Pass("approximate-gelu", Level.ON_REQUEST, rewrites.approximate_gelu),
            Pass("sink-concats", Level.EXTENDED, rewrites.sink_concats),
            Pass("sink-transposes", Level.EXTENDED, rewrites.sink_transposes),
            canonicalize,
            cse,
            dce,
            Pass("differentiate", Level.REQUIRED, rewrites.differentiate),
            Pass("align-attention", Level.EXTENDED, rewrites.align_attention),
            Pass("find-appends", Level.BASIC, rewrites.find_appends),
            Pass("merge-matmuls", Level.EXTENDED, rewrites.merge_matmuls),
            Pass("hoist-broadcasts", Level.EXTENDED, rewrites.hoist_broadcasts),
            Pass("hoist-slices", Level.EXTENDED, rewrites.hoist_slices),
            Pass(
                "quantize",
                Level.REQUIRED,
                lambda m: quantize(m, options.quantize, has_int16x2, prefers_floats),
            ),
        ],
        "partitioned": [
            Pass("partition", Level.REQUIRED, lambda module: partition(module, providers)),
            *(each for provider in providers for each in provider.passes([cse, canonicalize])),
            dce,
            Pass("hoist-invariants", Level.EXTENDED, rewrites.hoist_invariants),
            Pass("share-weights", Level.BASIC, rewrites.share_weights),
            dce,
            Pass("place-copies", Level.REQUIRED, lambda module: place_copies(module, providers)),
        ],
        "loop": [
            Pass("fuse", Level.BASIC, lambda module: fuse(module, providers)),
            Pass(
                "make-loops", Level.REQUIRED, lambda module: fuse(module, providers, merges=False)
            ),
            Pass("tie-buffers", Level.BASIC, tie_buffers),
            Pass("expand-structured", Level.ON_REQUEST, expand_structured),
        ],
        "scheduled": [
            Pass("choose-schedules", Level.REQUIRED, choose),
        ],
        "kernel": [schedule_pass(providers, target, options)],
    }


def schedule_pass(
    providers: Sequence[Provider], target: Target, options: Options, define: Definer = Kernel.define
) -> Pass:
    features = [each.features for each in (target, *target.isa_variants)]
    settings = options.profiles, options.simulates, options.parallel

    def run(module: ModuleOp) -> None:
        lower_to_kernels(module, providers, features, *settings, define)

    return Pass("schedule", Level.REQUIRED, run)


def chosen_passes(options: Options, target: Target) -> list[tuple[str, Pass]]:
    """The passes that the options select, each with its stage."""
    stages = pipeline(create_providers(options, target), target, options)
    passes = [(stage, each) for stage, listed in stages.items() for each in listed]
    optional = sorted({each.name for _, each in passes if each.level > Level.REQUIRED})
    if options.level not in range(Level.ALL + 1):
        raise CompileError(f"there is no level {options.level!r}: choose from 0 to {Level.ALL}")
    for name in (*options.enabled, *options.disabled):
        if name not in optional:
            raise CompileError(f"'{name}' is no optional pass: choose from {', '.join(optional)}")
    return [
        (stage, each)
        for stage, each in passes
        if (each.level <= options.level or each.name in options.enabled)
        and each.name not in options.disabled
    ]


IR_STAGES = ("graph", "optimized", "partitioned", "loop", "scheduled", "kernel")
STAGES = (*IR_STAGES, "llvm", "asm", "ptx")
