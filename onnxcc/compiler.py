"""The pipeline: one table of passes, and the functions that take a model through it."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from onnxcc.backends.link import header, linker
from onnxcc.backends.link.building import Builder, Summary, runtime_parts
from onnxcc.backends.link.symbols import checked_prefix
from onnxcc.backends.llvm.dump import dump_kernels
from onnxcc.backends.registry import create_providers
from onnxcc.backends.targets.processors import GPU, Target, find_target
from onnxcc.cache.files import install
from onnxcc.cache.workspaces import in_workspace, with_temporary_file, workspace
from onnxcc.dialects import dims, graph
from onnxcc.dialects.expansion import expand_structured
from onnxcc.dialects.module import to_text
from onnxcc.dialects.passes import Level, Pass
from onnxcc.errors import CompileError, LoadError
from onnxcc.frontend import python
from onnxcc.frontend.description import count_operators, describe_model, with_inferred_axes
from onnxcc.frontend.engines.delegation import Delegation
from onnxcc.frontend.fetching import with_fetched
from onnxcc.frontend.reader import (
    ModelFile,
    ModelSource,
    input_paths,
    is_private,
    read_model,
    require_unchanged,
)
from onnxcc.frontend.specialization import import_specialized
from onnxcc.lowering import statistics
from onnxcc.lowering.fusion.nests import fuse
from onnxcc.lowering.host.builder import lower_to_kernels
from onnxcc.lowering.host.description import add_description, add_partitions
from onnxcc.lowering.host.tying import tie_buffers
from onnxcc.lowering.partition.copies import place_copies
from onnxcc.lowering.partition.partitioner import partition
from onnxcc.lowering.provider import Provider
from onnxcc.lowering.scheduling import choose_schedules
from onnxcc.options import (
    PYTHON,
    Options,
    ProviderChoice,
    device_number,
    pass_names,
    tensor_names,
    with_providers,
)
from onnxcc.plugins.catalog import ProviderFailure, warn
from onnxcc.rewrites import passes as rewrites
from onnxcc.rewrites.custom import USER_PASSES
from onnxcc.rewrites.quantized import use_integer_contractions
from onnxcc.runtime.contents import Contents
from onnxcc.runtime.library import DESCRIPTION_SYMBOL
from onnxcc.runtime.model import Model, load_with
from onnxcc.system.outputs import require_no_input, require_own
from onnxcc.system.processes import collecting_rarely
from onnxcc.system.progress import COUNT, STAGE, report, waiting
from onnxcc.system.stamps import Stamp

_log = logging.getLogger("onnxcc")

Progress = Callable[[str], None]
"""A callback that gets the name of each step as it starts."""
Observer = Callable[[ModuleOp], None]
"""A callback that gets the IR after the import, and after each pass."""

_report_stage: Progress = partial(report, depth=STAGE)


def pipeline(
    providers: Sequence[Provider], target: Target, options: Options
) -> dict[str, list[Pass]]:
    """The passes that lead to each stage."""
    dce = Pass("dce", Level.REQUIRED, rewrites.eliminate_dead_code)
    cse = Pass("cse", Level.BASIC, rewrites.eliminate_common_subexpressions)
    canonicalize = Pass("canonicalize", Level.BASIC, rewrites.canonicalize)

    features = [each.features for each in (target, *target.isa_variants)]

    def prefers_floats(op: graph.ContractionOp) -> bool:
        return next((each.prefers_floats(op) for each in providers if each.takes(op)), True)

    return {
        "graph": [dce],
        "optimized": [
            Pass("unify-axes", Level.BASIC, rewrites.unify_axes),
            Pass(
                "integer-products",
                Level.EXTENDED,
                lambda m: use_integer_contractions(m, prefers_floats),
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
            Pass("choose-schedules", Level.REQUIRED, lambda m: choose_schedules(m, providers)),
        ],
        "kernel": [
            Pass(
                "schedule",
                Level.REQUIRED,
                lambda m: lower_to_kernels(
                    m, providers, features, options.profiles, options.simulates, options.parallel
                ),
            ),
        ],
    }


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


@contextmanager
def within_memory() -> Iterator[None]:
    try:
        with collecting_rarely():
            yield
    except MemoryError as error:
        detail = f": {error}" if str(error) else ""
        raise CompileError(f"there is not enough memory to compile the model{detail}") from None
    finally:
        dims.forget()


class Compilation:
    """One model on its way through the pipeline."""

    _model: ModelFile | None = None
    _mapped: Mapping[Path, Stamp] = MappingProxyType({})

    @within_memory()
    def __init__(
        self,
        source: ModelSource | ModelFile,
        options: Options,
        progress: Progress = _report_stage,
        observe: Observer = lambda module: None,
    ) -> None:
        self._configure(options, progress, observe)
        progress("read")
        model = source if isinstance(source, ModelFile) else read_model(source)
        model, self._mapped = with_fetched(model, options.fetched), model.mapped
        self._model = model if options.plugins else None  # it holds on to every weight
        with self._falling_back():
            self._import(model)

    def _configure(self, options: Options, progress: Progress, observe: Observer) -> None:
        self.progress, self.observe, self.target = progress, observe, find_target(options.target)
        self.options, self.simulates = options, options.simulates
        self.prefix = checked_prefix(options.prefix)
        self.warnings: list[str] = []
        if PYTHON not in options.providers:
            options.require_no_engine()

    @contextmanager
    def _falling_back(self) -> Iterator[None]:
        """If a plug-in fails, start again without it."""
        try:
            yield
        except ProviderFailure as failure:
            if self._model is None:
                raise
            self.warnings.append(str(failure))
            warn(str(failure))
            self.options = self.options.without(failure.provider)
            with self._falling_back():
                self._import(self._model)

    def _import(self, model: ModelFile) -> None:
        options = self.options
        self.providers = create_providers(options, self.target)
        _log.info("providers %s, target %s", ", ".join(options.providers), self.target.name)
        self.remaining = chosen_passes(options, self.target)
        self.progress("import")
        self.engines = Delegation(options, {each.name: each.takes for each in self.providers})
        self.module = import_specialized(model, options, self.engines if options.engines else None)
        declared = describe_model(model.proto, options, self.target.name)
        self.description = with_inferred_axes(declared, self.module)
        self.contents = replace(Contents.declared(declared), operators=count_operators(model.proto))
        statistics.note_shapes(self.contents, self.module)
        if PYTHON not in options.providers:
            python.make_standalone(self.module)
        self.observe(self.module)

    @within_memory()
    def lower(self, stage: str) -> ModuleOp:
        """Run the passes that lead to one of `IR_STAGES`."""
        while self.remaining and IR_STAGES.index(self.remaining[0][0]) <= IR_STAGES.index(stage):
            with self._falling_back():
                self._run(self.remaining.pop(0)[1])
        return self.module

    def _run(self, step: Pass) -> None:
        if not self.remaining:
            statistics.note_loops(self.contents, self.module, self.providers)
        _log.info("pass %s", step.name)
        self.progress(step.name)
        report(f"{len(self.remaining)} passes to go", COUNT)
        step.run(self.module)
        self.observe(self.module)
        if not self.remaining:
            statistics.note_kernels(self.contents, self.module, GPU.name, self.simulates)
            with _writing():
                dump_kernels(self.module)

    @within_memory()
    def emit(self, stage: str) -> str:
        """The text of one of `STAGES`."""
        if stage in IR_STAGES:
            module = self.lower(stage)
            self.progress("print")
            return to_text(module)
        module = self.lower("kernel")
        self.progress("llvm")
        return Builder(module, self.target, self.simulates, self.prefix).emit(stage)

    @within_memory()
    def build(self, library: Path, folder: Path) -> Summary:
        """Write the library, working in `folder`. Afterwards the module holds no weights."""
        parts = runtime_parts("cuda" in self.options.providers, self.simulates)
        with linker.compiling_runtime(folder, self.target.platform, parts, self.prefix):
            module = self.lower("kernel")
        add_description(module, self.description, self.contents)
        if self.engines.partitions:
            add_partitions(module, self.engines.partitions)
        _log.info("generating and linking code")
        builder = Builder(module, self.target, self.simulates, self.prefix)
        require_unchanged(self._mapped)
        summary = builder.build(library, folder, self.progress)
        require_unchanged(self._mapped)
        return summary


def _compiling(source: ModelSource | ModelFile) -> AbstractContextManager[None]:
    name = Path(source).name if isinstance(source, str | os.PathLike) else "a model"
    return waiting(f"onnxcc is compiling {name}")


@contextmanager
def _writing(path: Path | None = None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        place = path or error.filename or "the library"
        raise CompileError(f"cannot write {place}: {error.strerror}") from None


def _require_free(output: Path, inputs: Sequence[Path], has_imports: bool) -> None:
    if output.suffix in (".h", ".onnx") or output.is_dir() or not output.name:
        raise CompileError(f"{output} is no name for a library: use one that ends in .so or .a")
    if not output.parent.is_dir():
        raise CompileError(f"cannot write {output}: the folder {output.parent} does not exist")
    marks = {output.with_suffix(".h"): header.MARK}
    if has_imports:
        marks[output.with_suffix(".lib")] = DESCRIPTION_SYMBOL
    for path in (output, *marks):
        if path.exists() and not path.is_file():
            raise CompileError(f"cannot write {path}: it is not a regular file")
        require_no_input(path, inputs)
    for path, mark in marks.items():
        require_own(path, mark.encode())


def write_library(
    source: ModelSource | ModelFile,
    output: Path,
    options: Options,
    progress: Progress = _report_stage,
    observe: Observer = lambda module: None,
) -> Summary:
    start = partial(Compilation, source, progress=progress, observe=observe)
    with _writing():
        inputs = input_paths(source)
    with _compiling(source):
        return write_compiled(start, output, options, inputs, is_private(source))


def write_compiled(
    start: Callable[[Options], Compilation],
    output: Path,
    options: Options,
    inputs: Sequence[Path],
    has_private_weights: bool = False,
) -> Summary:
    """Write `output` and its header. If compiling fails, both stay as they were."""
    platform, is_static = find_target(options.target).platform, linker.is_static(output)
    has_imports = platform.system == "windows" and not is_static
    options = replace(options, profiles=True)  # its model may not be at hand for `onnxcc profile`
    with _writing():
        _require_free(output, inputs, has_imports)

    def build(folder: Path) -> Summary:
        compilation = start(options)
        library = folder / f"model{output.suffix if is_static else platform.suffix}"
        if platform.system == "macos" and not is_static:  # the library will hold its own name
            library = folder / "named" / output.name
            library.parent.mkdir()
        needs = platform.system_libraries if is_static else ()
        text = header.write_header(compilation.module, compilation.prefix, needs).encode("ascii")
        summary = compilation.build(library, folder)
        files: dict[str, Path | bytes] = {output.name: library, output.with_suffix(".h").name: text}
        if has_imports:
            imports = linker.import_library(library, output.name, platform)
            files[output.with_suffix(".lib").name] = imports
        with _writing(output):
            _require_free(output, (), has_imports)  # a file may have appeared meanwhile
            install(output.parent, files)
        return summary

    if not has_private_weights:
        return in_workspace(build)
    with _writing(output), workspace(output.parent) as folder:  # the one place for its weights
        return build(folder)


def _options(
    providers: Iterable[ProviderChoice],
    shapes: Mapping[str, int | Sequence[int | None]] | None,
    bind: Mapping[str, Any] | None,
    level: int,
    disable: Iterable[str],
    enable: Iterable[str],
    target: str | None,
    parallel: bool,
) -> Options:
    options = with_providers(Options.of(shapes or {}, bind or {}), providers)
    options = replace(options, disabled=pass_names(disable), enabled=pass_names(enable))
    return replace(options, level=level, target=target, parallel=bool(parallel))


def emit(
    model: ModelSource,
    stage: str,
    *,
    providers: Iterable[ProviderChoice] = (),
    shapes: Mapping[str, int | Sequence[int | None]] | None = None,
    bind: Mapping[str, Any] | None = None,
    level: int = Options.level,
    disable: Iterable[str] = (),
    enable: Iterable[str] = (),
    target: str | None = None,
    parallel: bool = False,
) -> str:
    """The text of one stage of compiling a model. The other arguments are those of `compile`.

    `stage` is "graph", "optimized", "partitioned", "loop", "scheduled", "kernel", "llvm", "asm" or
    "ptx".
    """
    if stage not in STAGES:
        raise CompileError(f"there is no stage {stage!r}: choose from {', '.join(STAGES)}")
    options = _options(providers, shapes, bind, level, disable, enable, target, parallel)
    with _compiling(model):
        return Compilation(model, options).emit(stage)


def compile(
    model: ModelSource | ModelFile,
    output: str | os.PathLike[str] | None = None,
    *,
    providers: Iterable[ProviderChoice] = (),
    threads: int = 0,
    device_id: int | None = None,
    shapes: Mapping[str, int | Sequence[int | None]] | None = None,
    bind: Mapping[str, Any] | None = None,
    level: int = Options.level,
    disable: Iterable[str] = (),
    enable: Iterable[str] = (),
    target: str | None = None,
    prefix: str | None = None,
    fetch: Iterable[str] = (),
    parallel: bool = False,
) -> Model | Any:  # not `| None`, which every caller would have to check for
    """Compile a model, given as a path, bytes or a `ModelProto`, and load the result.

    The library is written to `output`, and its C header beside it. Without one, nothing is kept.
    `shapes` fixes an input's sizes, other than those given as None, or the size of a dimension's
    name. `bind` makes inputs constants. `level` chooses the optimiser's passes, from 0 to 3, and
    `disable` and `enable` name exceptions. `providers` are as for `InferenceSession`, and
    `device_id` overrides the GPU that they name. `fetch` names inner tensors to make outputs too.
    With `parallel`, independent branches of the graph run at the same time.

    `target` names a platform, such as "aarch64-linux", or an instruction set. `prefix` replaces
    `onnxcc` in the names of the C functions. A library that this machine cannot load, such as a
    static one whose name ends in .a, is only written: that needs an `output`, and gives None.
    """
    options = _options(providers, shapes, bind, level, disable, enable, target, parallel)
    options = replace(options, fetched=tensor_names(fetch), prefix=prefix)
    if device_id is not None:
        options = replace(options, device_id=device_number(device_id))

    if not find_target(target).runs_here or (output and linker.is_static(Path(output))):
        if output is None:
            raise CompileError(f"code for {target} cannot run here: name an output to write it to")
        write_library(model, Path(output), options)
        return None

    def build(library: Path) -> Model:
        with _compiling(model):
            Compilation(model, replace(options, profiles=True)).build(library, library.parent)
        return load_with(library, options, threads)

    if output is None:
        if isinstance(model, str | os.PathLike) and Path(model).is_fifo():
            model = Path(model).read_bytes()  # a second attempt would find it empty
        name = f"model{find_target(target).platform.suffix}"
        return with_temporary_file(name, build, in_memory=is_private(model))
    write_library(model, library := Path(output), options)
    try:
        # Loading the file would copy it into the cache.
        return load_with(library.read_bytes() if is_private(model) else library, options, threads)
    except LoadError as error:
        raise LoadError(f"{library} was written, but cannot run here: {error}") from None
