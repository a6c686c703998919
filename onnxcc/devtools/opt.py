"""Runs passes by name on IR of any stage, where `compiler.py` runs them all in order."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from onnxcc.backends.link.templates import Template
from onnxcc.backends.registry import PROVIDERS, create_providers
from onnxcc.backends.targets.processors import find_target
from onnxcc.compiler import Compilation, Observer, Progress, pipeline, within_memory
from onnxcc.devtools.resuming import Resumed, transfer_schedules
from onnxcc.dialects import graph, loop, program
from onnxcc.dialects.module import tensor_blocks, to_text
from onnxcc.dialects.passes import Pass
from onnxcc.dialects.reading import Source, find_fault, read_module
from onnxcc.errors import CompileError
from onnxcc.lowering.scheduling import check_schedules
from onnxcc.options import Options

log = logging.getLogger(__name__)

SUMMARIES = {
    "dce": "Erases what no output and no check needs",
    "unify-axes": "Gives one symbol to the axes of one name that must be equal",
    "integer-products": "Multiplies dequantised tensors as integers",
    "quantized-weights": "Leaves the dequantising of constant weights to their GEMM",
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
    "find-appends": "Turns a concat onto a loop's value into an update",
    "merge-matmuls": "Merges the matmuls of one input",
    "hoist-broadcasts": "Moves broadcasts between axes of one name out of fusion's way",
    "hoist-slices": "Computes only the rows that a slice keeps",
    "quantize": "Rounds constant weights to the precision of --quantize",
    "partition": "Gives each op to a provider",
    "split-reductions": "Reduces a large tensor to one value row by row",
    "split-scans": "Scans a long row chunk by chunk (cuda)",
    "split-k": "Cuts the long K of a small matmul into parts that threads can share",
    "share-indices": "Puts channels last around a resampling, so that they share its indices",
    "approximate-winograd": "Convolves in 4x4 tiles, whose error follows their largest input",
    "direct-convolutions": "Vectorises a convolution along its pixels, where that costs less",
    "winograd": "Convolves 3x3 windows with fewer multiplications",
    "add-channel": "Pads a colour image of bytes to four channels",
    "pair-integers": "Multiplies small integers a word at a time",
    "pack": "Lays out weights as the matrix kernel reads them",
    "tie-embeddings": "Looks a table up in the panels of a matmul with the same weights",
    "narrow-weights": "Stores weights in 16 bits where that is exact",
    "attention-operands": "Lets attention read its operands where they lie (cuda)",
    "lower-precision": "Rounds the operands of contractions to the type of --precision (cuda)",
    "keep-halves": "Stores 16-bit factors in 16 bits (cuda)",
    "hoist-invariants": "Moves out of a loop what no step changes",
    "share-weights": "Stores equal weights once, across branches too",
    "place-copies": "Copies each value to the devices that read it",
    "fuse": "Turns ops into as few loop nests as pays",
    "make-loops": "Turns each op into a loop nest of its own",
    "tie-buffers": "Updates a tensor in place if its old value is dead",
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
    find_target(options.target)  # a wrong name is refused even if no pass would read it
    known = pass_table(replace(options, providers=tuple(PROVIDERS), target=None))
    for name in names:
        if name not in known:
            close = "".join(f"try '{each}', or " for each in get_close_matches(name, known, 1))
            raise CompileError(f"there is no pass '{name}': {close}see `onnxcc opt --list`")


def _with_providers_of(module: ModuleOp, options: Options) -> Options:
    """Add the providers that the IR's partitions name. The CPU stays the last."""
    *asked, cpu = options.providers
    named = [op.provider.data for op in _partitions(module) if op.provider.data != cpu]
    return replace(options, providers=tuple(dict.fromkeys([*asked, *named, cpu])))


@dataclass(frozen=True)
class Job:
    """What `onnxcc opt` is to do with one text."""

    text: str
    file_name: str
    passes: Sequence[str]
    model: Path | None
    """The model that the text was emitted from, which has the elided weights."""
    progress: Progress
    observe: Observer

    @within_memory()
    def print(self, options: Options) -> str:
        source, _ = self._read(options)
        with source.placing_faults():
            self._run(source.module, self.passes, options)
            if not self.passes and any(_is_scheduled(op) for op in source.module.walk()):
                options = _with_providers_of(source.module, options)
                providers = create_providers(options, find_target(options.target))
                check_schedules(source.module, providers)
        self.progress("print")
        return to_text(source.module)

    def build(self, options: Options, library: Path, folder: Path) -> Template:
        return self.compile(options).build(library, folder)

    @within_memory()
    def compile(self, options: Options) -> Compilation:
        """The compilation of the IR that the passes leave, as far as the `scheduled` stage."""
        source, compilation = self._read(options)
        with source.placing_faults():
            module = source.module
            self._run(module, [name for name in self.passes if name != "schedule"], options)
            _require_loops(module, self.file_name)
            options = _with_providers_of(module, options)
            compilation = compilation or Resumed(module, options, self.progress, self.observe)
            compilation.observe = self.observe
            compilation.lower("scheduled")
        return compilation

    def _read(self, options: Options) -> tuple[Source, Compilation | None]:
        self.progress("parse")
        self.observe((source := read_module(self.text, self.file_name)).module)
        if self.model is None:
            return source, None
        if _is_kernel_ir(source.module) or _obstacle(source.module, "schedule", "kernel"):
            raise CompileError("--model goes with the IR of `--emit scheduled` or `--emit loop`")
        options = _with_providers_of(source.module, options)
        compilation = Compilation(self.model, options, self.progress)
        with source.placing_faults():
            return transfer_schedules(source, compilation.lower("loop"), self.model), compilation

    def _run(self, module: ModuleOp, names: Sequence[str], options: Options) -> None:
        for name in names:
            self.progress(name)
            run_pass(module, name, options)
            self.observe(module)
            verify_after(name, module)


def _is_scheduled(op: Operation) -> bool:
    return isinstance(op, loop.KernelOp) and op.schedule is not None


def _is_kernel_ir(module: ModuleOp) -> bool:
    return any(isinstance(op, FuncOp) for op in module.ops)


def _require_loops(module: ModuleOp, file_name: str) -> None:
    if _is_kernel_ir(module):
        raise CompileError(f"{file_name} is kernel IR, which has no ports: use `--emit scheduled`")
    if (obstacle := _obstacle(module, "schedule", "kernel")) is not None:
        raise CompileError(f"'schedule' cannot run on this IR, to compile it: {obstacle}")


def run_pass(module: ModuleOp, name: str, options: Options) -> None:
    """Run a pass whatever its level."""
    options = _with_providers_of(module, options)
    if (entry := pass_table(options).get(name)) is None:
        owner = next(each for each in PROVIDERS if name in pass_table(Options(providers=(each,))))
        raise CompileError(f"'{name}' is a pass of another provider: add --provider {owner}")
    if _is_kernel_ir(module):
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
    return isinstance(op, loop.KernelOp | loop.AllocOp | loop.ReuseOp) and not is_inside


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
