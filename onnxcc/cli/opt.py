"""`onnxcc opt`"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from onnxcc.cli.assignments import Providers, parse_providers
from onnxcc.cli.listings import show
from onnxcc.cli.outputs import files_read, require_spare
from onnxcc.cli.plugins import Plugins
from onnxcc.cli.watching import DumpFolder, TimesPasses, earlier_dump, watching
from onnxcc.errors import CompileError
from onnxcc.options import Options
from onnxcc.system.outputs import is_among

SEPARATOR = "// -----\n"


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
        Path | None, typer.Option("--output", "-o", help="Write the result to this file.")
    ] = None,
    lists: Annotated[bool, typer.Option("--list", help="List the passes, and stop.")] = False,
    provider: Providers = None,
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
    plugin: Plugins = None,
    dump_ir: DumpFolder = None,
    time_passes: TimesPasses = False,
) -> None:
    """Parse and verify IR, run the named passes on it, and print the result."""
    options = parse_providers(Options(target=target), provider or ())
    if lists:
        _list_passes()
        return
    names = [name for listed in passes or () for name in listed.replace(",", " ").split()]
    require_spare(output, files_read(None, others=[*filter(None, [file]), *(plugin or ())]))
    if file and dump_ir and is_among(file, earlier_dump(dump_ir)):
        raise CompileError(f"a new dump in {dump_ir} would destroy {file}: name another folder")
    file_name, text = _read(file)
    results = []
    with watching(f"Optimising {file_name}", dump_ir, time_passes) as watch:
        from onnxcc import compiler
        from onnxcc.devtools import opt
        from onnxcc.dialects.module import to_text
        from onnxcc.dialects.reading import read_module

        opt.require_passes(names, options)
        with compiler.within_memory():
            for part in _parts(text) if split_input_file else [text]:
                watch.start("parse")
                watch.observe(module := read_module(part, file_name).module)
                for name in names:
                    watch.start(name)
                    opt.run_pass(module, name, options)
                    watch.observe(module)
                    opt.verify_after(name, module)
                watch.start("print")
                results.append(to_text(module))
    show(SEPARATOR.join(results), output)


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
    from onnxcc.dialects.passes import Level

    table = pass_table()
    width = max(map(len, table))
    typer.echo(f"{'pass':{width}}  {'leads to':11}  level  what it does")
    for name, entry in table.items():
        first = entry.passes[0]
        level = "-" if first.level is Level.ON_REQUEST else first.level.value
        typer.echo(f"{name:{width}}  {entry.stage:11}  {level:<5}  {SUMMARIES[name]}".rstrip())
