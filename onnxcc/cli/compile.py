"""`onnxcc compile`"""

from __future__ import annotations

import time
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from onnxcc.cli.assignments import (
    Bindings,
    DisabledPasses,
    EnabledPasses,
    Level,
    Parallel,
    Precision,
    Providers,
    Quantize,
    Shapes,
    Target,
    parse_options,
    parse_providers,
    with_passes,
)
from onnxcc.cli.folders import Variant
from onnxcc.cli.listings import show
from onnxcc.cli.outputs import files_read, require_spare
from onnxcc.cli.plugins import Plugins
from onnxcc.cli.tuning import (
    SECONDS,
    TuningFile,
    TuningInputs,
    TuningSeconds,
    TuningThreads,
    tune_model,
)
from onnxcc.cli.watching import DumpFolder, TimesPasses, watching
from onnxcc.errors import InputError
from onnxcc.llm.exports import CONFIGS, TOKENIZER_FILES
from onnxcc.llm.hub import find_export, is_hub_name
from onnxcc.llm.libraries import standalone_options
from onnxcc.options import Options
from onnxcc.runtime.library import DESCRIPTION_SYMBOL
from onnxcc.system.outputs import require_no_input, require_own

if TYPE_CHECKING:
    from onnxcc.backends.link.building import Summary


class Stage(StrEnum):
    GRAPH = "graph"
    OPTIMIZED = "optimized"
    PARTITIONED = "partitioned"
    LOOP = "loop"
    SCHEDULED = "scheduled"
    KERNEL = "kernel"
    LLVM = "llvm"
    ASM = "asm"
    PTX = "ptx"


def compile_model(
    model: Annotated[
        Path,
        typer.Argument(help="The ONNX model, or a language model's folder or Hugging Face name."),
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="The file to write. NAME.a is static, and NAME.xcframework is for iOS.",
            show_default="MODEL.so",
        ),
    ] = None,
    emit: Annotated[
        Stage | None, typer.Option(help="Print this stage, or write it to -o, and stop.")
    ] = None,
    provider: Providers = None,
    quantize: Quantize = None,
    precision: Precision = None,
    target: Target = None,
    prefix: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Call the C functions NAME_run and so on."),
    ] = None,
    shape: Shapes = None,
    bind: Bindings = None,
    level: Level = Options.level,
    disable: DisabledPasses = None,
    enable: EnabledPasses = None,
    parallel: Parallel = False,
    tune: TuningInputs = None,
    tuning: TuningFile = None,
    tune_seconds: TuningSeconds = SECONDS,
    tune_threads: TuningThreads = 0,
    variant: Variant = None,
    plugin: Plugins = None,
    dump_ir: DumpFolder = None,
    time_passes: TimesPasses = False,
) -> None:
    """Compile a model into a library, with a C header beside it."""
    start, options = time.perf_counter(), parse_options(shape or (), bind or ())
    options = replace(with_passes(options, level, disable, enable), target=target)
    options = parse_providers(
        replace(options, prefix=prefix, parallel=parallel), provider or (), quantize, precision
    )
    watched = watching(f"Compiling {model.name}", dump_ir, time_passes)
    stem, others = model.stem, plugin or []
    if model.is_dir() or is_hub_name(model.as_posix()):
        export = find_export(model.as_posix(), variant)
        stem, others = (
            model.resolve().name,
            [*others, *(export.folder / name for name in (*CONFIGS, *TOKENIZER_FILES))],
        )
        model, options = export.model, standalone_options(export, options)
    elif variant is not None:
        raise typer.BadParameter("it picks a file from a folder", param_hint="--variant")
    if tune:
        tuning = tuning or (output or Path(stem + ".so")).with_suffix(".tuning.json")
        if output is not None and tuning.resolve() == output.resolve():
            raise InputError(f"{output} cannot be both the output and the tuning file")
        require_spare(tuning, files_read(model, tune, bind, others))
        require_spare(output, files_read(model, tune, bind, [*others, tuning]))
        choices = tune_model(model, tune, options, tuning, tune_seconds, tune_threads)
        options, start = replace(options, tuning=choices), time.perf_counter()
    elif tuning is not None:
        from onnxcc.compiler.tuning_files import read_choices

        options = replace(options, tuning=read_choices(tuning))
    others = [*others, *filter(None, [tuning])]
    if emit is not None:
        require_spare(output, files_read(model, bind=bind, others=others))
        with watched as watch:
            from onnxcc.compiler import Compilation

            text = Compilation(model, options, watch.start, watch.observe).emit(emit)
        show(text, output)
        return
    from onnxcc.backends.link.linker import preparing
    from onnxcc.backends.targets.processors import find_target

    with watched as watch, preparing(options):
        from onnxcc.compiler import write_library

        library = output or Path(find_target(target).platform.library_name(stem))
        require_no_input(library, files_read(None, bind=bind, others=others))
        if output is None:
            require_own(library, DESCRIPTION_SYMBOL.encode())
        summary = write_library(model, library, options, watch.start, watch.observer)
    show_library(library, summary, options, time.perf_counter() - start)


def show_library(library: Path, summary: Summary, options: Options, seconds: float) -> None:
    gpu = "a simulated GPU" if options.simulates else "the GPU"
    share = f" ({summary.gpu_kernels} on {gpu})" if summary.gpu_kernels else ""
    if library.is_dir():  # an xcframework, with its headers inside
        written, files = str(library), list(library.glob("*/*.a"))
    else:
        written, files = f"{library} and {library.with_suffix('.h').name}", [library]
    size = sum(file.stat().st_size for file in files)
    typer.echo(
        f"Wrote {written}: "
        f"{summary.kernels} kernel{'s' * (summary.kernels != 1)}{share} "
        f"for {summary.launches} launch{'es' * (summary.launches != 1)}, "
        f"{decimal(size)} ({decimal(summary.weight_bytes)} of weights), "
        f"in {seconds:.1f} s"
    )
    for remark in summary.remarks:
        typer.echo(remark)
