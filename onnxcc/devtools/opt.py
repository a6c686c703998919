"""Runs passes by name on IR of any stage, where `compiler.py` runs them all in order."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from onnxcc.backends.registry import PROVIDERS, create_providers
from onnxcc.backends.targets.processors import find_target
from onnxcc.compiler import pipeline
from onnxcc.dialects import graph, loop, program
from onnxcc.dialects.module import tensor_blocks
from onnxcc.dialects.passes import Pass
from onnxcc.dialects.reading import find_fault
from onnxcc.errors import CompileError
from onnxcc.options import Options

log = logging.getLogger(__name__)

SUMMARIES = {
    "dce": "Erases what no output and no check needs",
    "unify-axes": "Gives one symbol to the axes of one name that must be equal",
    "integer-products": "Multiplies dequantised tensors as integers",
    "cse": "Merges equal ops and equal constants",
    "canonicalize": "Folds constants and chains of views",
    "find-halves": "Marks the contractions of 16-bit floats",
    "widen-floats": "Keeps 16-bit floats in float32 between ops",
    "find-norms": "Finds layer and RMS normalisations",
    "approximate-gelu": "Replaces GELU by its tanh form",
    "sink-concats": "Moves arithmetic into a concat of two slices",
    "sink-transposes": "Pushes transposes into their inverses",
    "differentiate": "Expands each request for gradients",
    "align-attention": "Branches attention on its sizes agreeing, so that it can be fused",
    "merge-matmuls": "Merges the matmuls of one input",
    "hoist-broadcasts": "Moves broadcasts between axes of one name out of fusion's way",
    "partition": "Gives each op to a provider",
    "split-reductions": "Reduces a large tensor to one value row by row",
    "approximate-winograd": "Convolves in 4x4 tiles, whose error follows their largest input",
    "winograd": "Convolves 3x3 windows with fewer multiplications",
    "add-channel": "Pads a colour image of bytes to four channels",
    "pair-integers": "Multiplies small integers a word at a time",
    "pack": "Lays out weights as the matrix kernel reads them",
    "narrow-weights": "Stores weights in 16 bits where that is exact",
    "keep-halves": "Stores 16-bit factors in 16 bits (cuda)",
    "hoist-invariants": "Moves out of a loop what no step changes",
    "share-weights": "Stores equal weights once, across branches too",
    "place-copies": "Copies each value to the devices that read it",
    "fuse": "Turns ops into as few loop nests as pays",
    "make-loops": "Turns each op into a loop nest of its own",
    "expand-structured": "Replaces contractions and attention by plain loop nests",
    "choose-schedules": "Gives each kernel a schedule, or checks the one that it has",
    "schedule": "Carries out the schedules and writes the host program",
}
"""What each pass does, for `onnxcc opt --list`."""


@dataclass(frozen=True)
class Entry:
    stage: str
    """The first stage whose pipeline has the pass."""
    passes: list[Pass] = field(default_factory=list)
    """The passes of this name. There are several if several providers have one."""


def pass_table(options: Options | None = None) -> dict[str, Entry]:
    """The passes by name, in the order in which they first run. By default, every provider's."""
    options = options or Options(providers=tuple(PROVIDERS))
    target, table = find_target(options.target), dict[str, Entry]()
    for stage, passes in pipeline(create_providers(options, target), target, options).items():
        for each in passes:
            if each not in (entry := table.setdefault(each.name, Entry(stage))).passes:
                entry.passes.append(each)
    return table


def require_passes(names: Sequence[str], options: Options) -> None:
    known = pass_table(replace(options, providers=tuple(PROVIDERS)))
    for name in names:
        if name not in known:
            close = "".join(f"try '{each}', or " for each in get_close_matches(name, known, 1))
            raise CompileError(f"there is no pass '{name}': {close}see `onnxcc opt --list`")


def run_pass(module: ModuleOp, name: str, options: Options) -> None:
    """Run a pass whatever its level."""
    named = [op.provider.data for op in _partitions(module)]
    options = replace(options, providers=tuple(dict.fromkeys([*options.providers, *named])))
    if (entry := pass_table(options).get(name)) is None:
        owner = next(each for each in PROVIDERS if name in pass_table(Options(providers=(each,))))
        raise CompileError(f"'{name}' is a pass of another provider: add --provider {owner}")
    if any(isinstance(op, FuncOp) for op in module.ops):
        log.warning("'%s' has nothing to do in kernel IR", name)
        return
    if (obstacle := _obstacle(module, name, entry.stage)) is not None:
        raise CompileError(f"'{name}' cannot run on this IR: {obstacle}")
    if entry.stage == "kernel":
        run_pass(module, "choose-schedules", options)
    for each in entry.passes:
        each.run(module)


def verify_after(name: str, module: ModuleOp) -> None:
    if (fault := find_fault(module)) is not None:
        raise CompileError(f"'{name}' left an invalid {fault[0].name}: {fault[1]}")


def _partitions(module: ModuleOp) -> list[program.PartitionOp]:
    holders = (block.parent_op() for block in tensor_blocks(module))
    return [op for op in holders if isinstance(op, program.PartitionOp)]


def _is_loose_nest(op: Operation) -> bool:
    is_inside = isinstance(op.parent_op(), program.PartitionOp)
    return isinstance(op, loop.KernelOp | loop.AllocOp) and not is_inside


def _obstacle(module: ModuleOp, name: str, stage: str) -> str | None:
    if name == "partition":
        return "it has partitions already" if _partitions(module) else None
    holders = [
        block.parent_op()
        for block in tensor_blocks(module)
        if any(isinstance(op, graph.TensorOp) for op in block.ops)
    ]
    is_partitioned = all(isinstance(op, program.PartitionOp) for op in holders)
    if stage in ("scheduled", "kernel") and holders:
        return f"put {'' if is_partitioned else 'partition,'}fuse before it"
    loose = (op for block in tensor_blocks(module) for op in block.ops if _is_loose_nest(op))
    if stage not in ("graph", "optimized") and (nest := next(loose, None)):
        return f"{nest.name} must stand inside `graph.partition cpu {{ ... }}`"
    if stage in ("partitioned", "loop") and not is_partitioned:
        return "put partition before it"
    return None
