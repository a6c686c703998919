"""The table of commands."""

from __future__ import annotations

import itertools
import sys
from typing import Annotated

import typer

import onnxcc
from onnxcc.cli import endings
from onnxcc.cli.bench import bench_model
from onnxcc.cli.cache import manage_cache
from onnxcc.cli.chat import chat_with_model
from onnxcc.cli.check import check_model
from onnxcc.cli.compile import compile_model
from onnxcc.cli.doctor import diagnose
from onnxcc.cli.exec import SETTINGS, exec_program
from onnxcc.cli.explore import explore_model
from onnxcc.cli.generate import generate_text
from onnxcc.cli.inspect import inspect_model
from onnxcc.cli.native import write_native
from onnxcc.cli.opt import run_passes
from onnxcc.cli.profile import profile_model
from onnxcc.cli.run import run_model
from onnxcc.cli.terminal import showing_log
from onnxcc.system.processes import write_utf8

COMMON_FLAGS = {"--debug", "--verbose", "-v"}
"""Flags that `main` accepts anywhere on the line. `_options` lists them for the help."""

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command("compile")(compile_model)
app.command("run")(run_model)
app.command("generate")(generate_text)
app.command("chat")(chat_with_model)
app.command("exec", context_settings=SETTINGS)(exec_program)
app.command("native")(write_native)
app.command("inspect")(inspect_model)
app.command("check")(check_model)
app.command("explore")(explore_model)
app.command("profile")(profile_model)
app.command("bench")(bench_model)
app.command("opt")(run_passes)
app.command("cache")(manage_cache)
app.command("doctor")(diagnose)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"onnxcc {onnxcc.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Log the cache, the providers and each pass.")
    ] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Show an error's traceback.")] = False,
) -> None:
    """Compile ONNX models into standalone libraries, and run them."""


def _split_common_flags(words: list[str]) -> tuple[set[str], list[str]]:
    """Separate the common flags from the rest. Those after `--` or `exec` are left in place."""
    command = next((word for word in words if word not in COMMON_FLAGS), None)
    end = "exec" if command == "exec" else "--"
    ours = list(itertools.takewhile(lambda word: word != end, words))
    rest = [word for word in ours if word not in COMMON_FLAGS] + words[len(ours) :]
    return COMMON_FLAGS.intersection(ours), rest


def main() -> None:
    write_utf8()
    flags, words = _split_common_flags(sys.argv[1:])
    try:
        with showing_log(bool(flags - {"--debug"})):
            status = app(words or ["--help"], prog_name="onnxcc", standalone_mode=False)
    except (Exception, KeyboardInterrupt) as error:
        status = endings.report(error, "--debug" in flags)
    sys.exit(status or 0)
