"""`onnxcc bench`"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from onnxcc.cli import measuring
from onnxcc.cli.assignments import Precision, Providers, Quantize, parse_options, parse_providers
from onnxcc.cli.measuring import Inputs, ModelOrLibrary, Shapes, Threads, duration
from onnxcc.devtools.inputs.subjects import open_subject
from onnxcc.devtools.profile import peer
from onnxcc.devtools.profile.timing import in_turns
from onnxcc.errors import RunError
from onnxcc.ort.session.variants import is_library
from onnxcc.system.progress import printable, waiting

TOLERANCE = 1e-3


def bench_model(
    model: ModelOrLibrary,
    inputs: Inputs = None,
    shape: Shapes = None,
    provider: Providers = None,
    quantize: Quantize = None,
    precision: Precision = None,
    threads: Threads = 0,
    rounds: Annotated[int, typer.Option(min=1, help="How many turns each runtime has.")] = 7,
    source: Annotated[
        Path | None, typer.Option(help="The model for ONNX Runtime, beside a library.")
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            min=0,
            help="The relative difference that answers may have.",
            show_default=f"{TOLERANCE}, or any with --quantize or --precision",
        ),
    ] = None,
) -> None:
    """Time a model, beside ONNX Runtime if that is installed."""
    options = parse_providers(parse_options(shape or (), ()), provider or (), quantize, precision)
    source = source if is_library(model) else source or model
    with waiting(f"Opening {model.name}", is_expected=True):
        subject = open_subject(model, inputs or (), options, threads)
        loaded, feeds = subject.model, subject.feeds
        answers, difference = loaded.run(feeds), 0.0
    measuring.show_inputs(subject)
    ours = "onnxcc, simulated GPU" if loaded.simulated else "onnxcc"
    runtimes: dict[str, Callable[[], object]] = {
        ours: subject.run if subject.in_place else lambda: loaded.run(feeds)
    }
    if source is not None and not peer.is_installed():
        typer.echo("ONNX Runtime is not installed")
    elif source is not None:
        try:
            name = "ONNX Runtime, CPU" if loaded.device == "cuda" else "ONNX Runtime"
            with waiting("Opening ONNX Runtime", is_expected=True):
                runtimes[name], expected = peer.open_peer(source, subject.inputs, threads)
            difference = peer.difference(answers, expected)
        except RunError as error:
            typer.echo(f"ONNX Runtime cannot run it: {printable(str(error))}")
    with waiting(f"Timing {model.name}", is_expected=True):
        times = in_turns(list(runtimes.values()), rounds)
    width = max(map(len, runtimes)) + 1
    for name, own in zip(runtimes, times, strict=True):
        spread = f"from {duration(min(own))} to {duration(max(own))}"
        typer.echo(f"{name:<{width}} {duration(statistics.median(own)):>9}  ({spread})")
    if tolerance is None:
        tolerance = math.inf if quantize or options.precision else TOLERANCE
    if difference > tolerance:
        raise RunError(f"the answers differ by {difference:.1e}, above --tolerance {tolerance:g}")
    if len(times) > 1:
        ratio = statistics.median(theirs / own for own, theirs in zip(*times, strict=True))
        speed = f"onnxcc is {ratio:.2f} times as fast"
        if loaded.simulated:
            speed = "A simulated GPU says nothing of a real one's speed"
        typer.echo(f"{speed}; the answers agree to {difference:.0e}")
