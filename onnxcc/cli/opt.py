"""`onnxcc opt`"""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onnxcc.cache.workspaces import in_workspace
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
    parse_options,
    parse_providers,
    with_passes,
)
from onnxcc.cli.compile import show_library
from onnxcc.cli.listings import show
from onnxcc.cli.measuring import Threads
from onnxcc.cli.outputs import files_read, require_spare
from onnxcc.cli.plugins import Plugins
from onnxcc.cli.run import run_model
from onnxcc.cli.watching import DumpFolder, TimesPasses, Watch, earlier_dump, watching
from onnxcc.errors import CompileError
from onnxcc.options import Options
from onnxcc.ort.session.variants import is_library
from onnxcc.system.outputs import is_among

if TYPE_CHECKING:
    from onnxcc.backends.link.building import Summary
    from onnxcc.devtools.opt import Job

SEPARATOR = "// -----\n"
LIBRARY_SUFFIXES = (".so", ".dylib", ".dll", ".wasm", ".a", ".lib")


def run_passes(
    file: Annotated[
        Path | None,
        typer.Argument(
            help="IR of any stage, as `compile --emit` prints it.", show_default="standard input"
        ),
    ] = None,
    passes: Annotated[
        list[str] | None,
        typer.Option("--passes", "-p", metavar="PASS,PASS", help="The passes to run, in order."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="Write the IR to this file, a library to NAME.so, or the outputs of --run.",
        ),
    ] = None,
    run: Annotated[
        list[str] | None,
        typer.Option(metavar="INPUTS", help="Compile the IR, and run it as `onnxcc run` would."),
    ] = None,
    model: Annotated[
        Path | None,
        typer.Option(help="The ONNX model that the IR is of, for the weights that it elides."),
    ] = None,
    lists: Annotated[bool, typer.Option("--list", help="List the passes, and stop.")] = False,
    provider: Providers = None,
    quantize: Quantize = None,
    precision: Precision = None,
    target: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The instruction set to pack and schedule for, such as avx2 or neon.",
            show_default="this machine's",
        ),
    ] = None,
    split_input_file: Annotated[
        bool,
        typer.Option("--split-input-file", help="Take each part between `// -----` on its own."),
    ] = False,
    shape: Shapes = None,
    bind: Bindings = None,
    level: Level = Options.level,
    disable: DisabledPasses = None,
    enable: EnabledPasses = None,
    parallel: Parallel = False,
    threads: Threads = 0,
    plugin: Plugins = None,
    dump_ir: DumpFolder = None,
    time_passes: TimesPasses = False,
) -> None:
    """Parse and verify IR, run the named passes on it, and print, compile or run the result."""
    options = with_passes(parse_options(shape or (), bind or ()), level, disable, enable)
    if model is None and options != Options():
        flags = "--shape, --bind, -O, --disable and --enable"
        raise typer.BadParameter(f"{flags} say how to compile a model", param_hint="--model")
    options = parse_providers(
        replace(options, target=target, parallel=parallel), provider or (), quantize, precision
    )
    if lists:
        _list_passes()
        return
    names = [name for listed in passes or () for name in listed.replace(",", " ").split()]
    library = output if output and output.suffix in LIBRARY_SUFFIXES else None
    if split_input_file and (run or library or model):
        raise typer.BadParameter("its parts can only be printed", param_hint="--split-input-file")
    inputs = partial(files_read, model, run, bind, [*filter(None, [file]), *(plugin or ())])
    require_spare(output, inputs())
    if file and dump_ir and is_among(file, earlier_dump(dump_ir)):
        raise CompileError(f"a new dump in {dump_ir} would destroy {file}: name another folder")
    file_name, text = _read(file)
    watched = partial(watching, f"Optimising {file_name}", dump_ir, time_passes)

    def job(text: str, watch: Watch) -> Job:
        from onnxcc.devtools import opt

        opt.require_passes(names, options)
        return opt.Job(text, file_name, names, model, watch.start, watch.observe)

    def build(path: Path) -> Summary:
        with watched() as watch:
            from onnxcc.compiler import write_compiled

            return write_compiled(job(text, watch).build, path, options, list(inputs()))

    def build_and_run(path: Path, results: Path | None) -> None:
        build(path)
        run_model(path, run, results, threads=threads)

    if run:
        name = _runnable_name(library, target)
        if library:
            build_and_run(library, None)
        else:
            in_workspace(lambda folder: build_and_run(folder / name, output))
    elif library:
        start = time.perf_counter()
        show_library(library, build(library), options, time.perf_counter() - start)
    else:
        with watched() as watch:
            parts = _parts(text) if split_input_file else [text]
            results = [job(part, watch).print(options) for part in parts]
        show(SEPARATOR.join(results), output)


def _runnable_name(library: Path | None, target: str | None) -> str:
    """A name for a library that `--run` can load. Fails if this machine could load none."""
    from onnxcc.backends.targets.processors import find_target

    if not (found := find_target(target)).runs_here:
        raise CompileError(f"code for {target} cannot run here: leave out --run, and give -o")
    if library and not is_library(library):
        raise CompileError(f"--run cannot load {library}: name a {found.platform.suffix} file")
    return f"model{found.platform.suffix}"


def _read(file: Path | None) -> tuple[str, str]:
    """The name for errors, and the text."""
    if file is None and sys.stdin.isatty():
        raise typer.BadParameter("name a file of IR, or pipe one in", param_hint="FILE")
    name = "<stdin>" if file in (None, Path("-")) else str(file)
    advice = "get a model's IR with `onnxcc compile MODEL --emit graph`"
    try:
        content = sys.stdin.buffer.read() if name == "<stdin>" else Path(name).read_bytes()
        text = content.decode("utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        raise CompileError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise CompileError(f"{name} is not text: {advice}") from None
    if name.endswith(".onnx") or not text.strip():
        raise CompileError(f"{name} holds no IR: {advice}")
    return name, text


def _parts(text: str) -> Iterator[str]:
    """Split the input, padding each part with blank lines so that errors give the file's lines."""
    lines = 0
    for part in re.split(f"^{SEPARATOR}", text, flags=re.MULTILINE):
        yield "\n" * lines + part
        lines += part.count("\n") + 1


def _list_passes() -> None:
    from onnxcc.devtools.opt import SUMMARIES, pass_table
    from onnxcc.dialects import passes

    table = pass_table()
    width = max(map(len, table))
    typer.echo(f"{'pass':{width}}  {'leads to':11}  level  what it does")
    for name, entry in table.items():
        first = entry.passes[0]
        level = "-" if first.level is passes.Level.ON_REQUEST else first.level.value
        typer.echo(f"{name:{width}}  {entry.stage:11}  {level:<5}  {SUMMARIES[name]}".rstrip())
