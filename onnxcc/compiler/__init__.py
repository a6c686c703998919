"""The functions that take a model through the pipeline."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from onnxcc.backends.link import linker
from onnxcc.backends.targets.processors import find_target
from onnxcc.cache.workspaces import with_temporary_file
from onnxcc.compiler.compilation import Compilation, Observer, Progress, read, within_memory
from onnxcc.compiler.libraries import build_library, compiling, write_compiled, write_library
from onnxcc.compiler.passes import IR_STAGES, STAGES, chosen_passes, pipeline
from onnxcc.compiler.tuning_files import read_choices
from onnxcc.errors import CompileError, LoadError
from onnxcc.frontend.reader import (
    ModelFile,
    ModelSource,
    is_private,
)
from onnxcc.options import (
    Options,
    ProviderChoice,
    device_number,
    pass_names,
    tensor_names,
    with_providers,
    with_rounding,
)
from onnxcc.runtime.model import Model, load_with

__all__ = [
    "IR_STAGES",
    "STAGES",
    "Compilation",
    "Observer",
    "Progress",
    "build_library",
    "chosen_passes",
    "compile",
    "emit",
    "pipeline",
    "within_memory",
    "write_compiled",
    "write_library",
]


def _options(
    providers: Iterable[ProviderChoice],
    shapes: Mapping[str, int | Sequence[int | None]] | None,
    bind: Mapping[str, Any] | None,
    level: int,
    disable: Iterable[str],
    enable: Iterable[str],
    target: str | None,
    parallel: bool,
    quantize: str | None,
    precision: str | None,
) -> Options:
    options = with_providers(
        with_rounding(Options.of(shapes or {}, bind or {}), quantize, precision), providers
    )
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
    quantize: str | None = None,
    precision: str | None = None,
) -> str:
    """The text of one stage of compiling a model. The other arguments are those of `compile`.

    `stage` is "graph", "optimized", "partitioned", "loop", "scheduled", "kernel", "llvm", "asm" or
    "ptx".
    """
    if stage not in STAGES:
        raise CompileError(f"there is no stage {stage!r}: choose from {', '.join(STAGES)}")
    options = _options(
        providers, shapes, bind, level, disable, enable, target, parallel, quantize, precision
    )
    with compiling(model):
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
    quantize: str | None = None,
    precision: str | None = None,
    tuning: str | os.PathLike[str] | None = None,
) -> Model | Any:  # not `| None`, which every caller would have to check for
    """Compile a model, given as a path, bytes or a `ModelProto`, and load the result.

    The library is written to `output`, and its C header beside it. Without one, no library stays.
    `shapes` fixes an input's sizes, other than those given as None, or the size of a dimension's
    name. `bind` makes inputs constants. `level` chooses the optimiser's passes, from 0 to 3, and
    `disable` and `enable` name exceptions. `providers` are as for `InferenceSession`, and
    `device_id` overrides the GPU that they name. `fetch` names inner tensors to make outputs too.
    With `parallel`, independent branches of the graph run at the same time. `quantize`, which
    is "int8" or "int4", rounds the weights: that trades accuracy for speed and size. `precision`,
    which is "float16" or "bfloat16", runs a float32 model on a GPU's tensor cores.

    `tuning` is a file of schedules from `onnxcc compile --tune`.
    `target` names a platform, such as "aarch64-linux", or an instruction set. `prefix` replaces
    `onnxcc` in the names of the C functions. A library that this machine cannot load, such as a
    static one whose name ends in .a, is only written: that needs an `output`, and gives None.
    """
    options = _options(
        providers, shapes, bind, level, disable, enable, target, parallel, quantize, precision
    )
    options = replace(options, fetched=tensor_names(fetch), prefix=prefix)
    if tuning is not None:
        options = replace(options, tuning=read_choices(tuning))
    if device_id is not None:
        options = replace(options, device_id=device_number(device_id))

    if not find_target(target).runs_here or (output and linker.is_static(Path(output))):
        if output is None:
            raise CompileError(f"code for {target} cannot run here: name an output to write it to")
        write_library(model, Path(output), options)
        return None

    def build(source: ModelFile, library: Path) -> Model:
        build_library(source, replace(options, profiles=True), library, library.parent)
        return load_with(library, options, threads)

    if output is None:
        name = f"model{find_target(target).platform.suffix}"
        with compiling(model):
            source = read(model)
            return with_temporary_file(name, partial(build, source), in_memory=source.is_private)
    write_library(model, library := Path(output), options)
    try:
        # Loading the file would copy it into the cache.
        return load_with(library.read_bytes() if is_private(model) else library, options, threads)
    except LoadError as error:
        raise LoadError(f"{library} was written, but cannot run here: {error}") from None
