"""`onnxcc bench`"""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from onnxcc.cli import measuring
from onnxcc.cli.assignments import parse_options
from onnxcc.cli.measuring import InputsFile, Shapes, Threads, duration
from onnxcc.cli.terminal import printable, progress
from onnxcc.errors import CompileError, RunError
from onnxcc.options import PYTHON, Options
from onnxcc.profiling import peer
from onnxcc.profiling.inputs import require_known
from onnxcc.profiling.timing import in_turns
from onnxcc.runtime.model import Model, load
from onnxcc.session.libraries import Libraries


def bench_model(
    model: Annotated[Path, typer.Argument(help="An ONNX model, or a library (.so).")],
    inputs: InputsFile = None,
    shape: Shapes = None,
    threads: Threads = 0,
    rounds: Annotated[int, typer.Option(min=1, help="How many turns each engine has.")] = 7,
    source: Annotated[
        Path | None, typer.Option(help="The model for ONNX Runtime, beside a library.")
    ] = None,
    tolerance: Annotated[
        float, typer.Option(min=0, help="The relative difference that answers may have.")
    ] = 1e-3,
) -> None:
    """Time a model, beside ONNX Runtime if that is installed."""
    options = parse_options(shape or (), ())
    if model.suffix == ".so":
        loaded = load(model, threads=threads)
        require_known(loaded.inputs, dict(options.shapes))
    else:
        loaded, source = _compiled(model, options, threads), source or model
    feeds = measuring.inputs_for(loaded, inputs, options)
    answers, difference = loaded.run(feeds), 0.0
    measuring.show_inputs(feeds)
    engines: dict[str, Callable[[], object]] = {"onnxcc": lambda: loaded.run(feeds)}
    if source is not None and not peer.is_installed():
        typer.echo("ONNX Runtime is not installed")
    elif source is not None:
        try:
            engines["ONNX Runtime"], expected = peer.open_peer(source, feeds, threads)
            difference = peer.difference(answers, expected)
        except RunError as error:
            typer.echo(f"ONNX Runtime cannot run it: {printable(str(error))}")
    times = in_turns(list(engines.values()), rounds)
    for name, own in zip(engines, times, strict=True):
        spread = f"from {duration(min(own))} to {duration(max(own))}"
        typer.echo(f"{name:<13} {duration(statistics.median(own)):>9}  ({spread})")
    if difference > tolerance:
        raise RunError(f"the answers differ by {difference:.1e}, above --tolerance {tolerance:g}")
    if len(times) > 1:
        ratio = statistics.median(theirs / ours for ours, theirs in zip(*times, strict=True))
        typer.echo(f"onnxcc is {ratio:.2f} times as fast; the answers agree to {difference:.0e}")


def _compiled(model: Path, options: Options, threads: int) -> Model:
    options = replace(options, providers=(PYTHON, *options.providers), fed_defaults=())
    with progress(f"Compiling {model.name}"):
        variant = Libraries(model, threads).open(options)
    if variant.report.needs:
        raise CompileError(variant.report.needs.problem)
    assert variant.model is not None
    return variant.model
