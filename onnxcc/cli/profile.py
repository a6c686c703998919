"""`onnxcc profile`"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from onnxcc.cli import measuring
from onnxcc.cli.assignments import (
    Bindings,
    Precision,
    Providers,
    Quantize,
    parse_options,
    parse_providers,
)
from onnxcc.cli.measuring import Inputs, ModelOrLibrary, Shapes, Threads, duration
from onnxcc.cli.outputs import files_read, replacing, require_spare
from onnxcc.cli.terminal import some
from onnxcc.devtools.inputs.subjects import open_subject
from onnxcc.devtools.profile.kernels import Entry, record
from onnxcc.devtools.profile.limits import Limits, measure_limits
from onnxcc.system.progress import printable, report, waiting

_ROW = "{:<{width}} {:>8} {:>9} {:>6} {:>8} {:>7} {:>8} {:<7} {:>8}  {}"


def profile_model(
    model: ModelOrLibrary,
    inputs: Inputs = None,
    shape: Shapes = None,
    bind: Bindings = None,
    provider: Providers = None,
    quantize: Quantize = None,
    precision: Precision = None,
    threads: Threads = 0,
    by_kernel: Annotated[
        bool, typer.Option("--by-kernel", help="Give equal layers, which share a kernel, one row.")
    ] = False,
    rows: Annotated[int, typer.Option(min=0, help="How many to show; 0 for all.")] = 25,
    trace: Annotated[
        Path | None, typer.Option(help="Write a Chrome trace of one run to this file.")
    ] = None,
) -> None:
    """Show where a model's time goes, and how near each kernel is to the machine's limits."""
    options = parse_providers(
        parse_options(shape or (), bind or ()), provider or (), quantize, precision
    )
    require_spare(trace, files_read(model, inputs, bind))
    with waiting(f"Profiling {model.name}", is_expected=True):
        options = replace(options, profiles=True)
        subject = open_subject(model, inputs or (), options, threads)
        profile = record(subject.model, subject.run)
        report("measure the machine")
        limits = measure_limits(threads) if subject.model.device == "cpu" else None
    measuring.show_inputs(subject)
    if subject.model.simulated:
        typer.echo("The GPU is simulated: these times say nothing of a real one's")
    _show(profile.entries(by_kernel), profile.parallelism(profile.launches), limits, rows)
    if trace is not None:
        with replacing(trace) as path:
            path.write_text(json.dumps(profile.trace()), encoding="ascii")
        typer.echo(f"Wrote {trace}")


def _show(
    entries: Sequence[Entry], parallelism: float | None, limits: Limits | None, rows: int
) -> None:
    """Print the profile's table. `limits` are the CPU's, and so None for a model on a GPU."""
    if limits is not None:
        typer.echo(
            f"Limits: {limits.operations_per_second / 1e9:.1f} GFLOP/s, "
            f"{limits.bytes_per_second / 1e9:.1f} GB/s from memory"
        )
    shown, rest = (entries[:rows], entries[rows:]) if rows else (entries, ())
    titles = "Kernel", "Launches", "Time", "Share", "GFLOP/s", "GB/s", "Of limit", "Limit"
    width = max((len(entry.kernel) for entry in shown), default=0)
    typer.echo(_ROW.format(*titles, "Parallel", "Nodes", width=width))
    total = sum(entry.seconds for entry in entries)
    for entry in shown:
        least, bound = limits.least_seconds(entry.operations, entry.bytes) if limits else (0, "-")
        seconds = max(entry.seconds, 1e-9)  # the clock may not have moved
        typer.echo(
            _ROW.format(
                entry.kernel,
                entry.launches,
                duration(entry.seconds),
                f"{seconds / max(total, seconds):.1%}",
                f"{entry.operations / seconds / 1e9:.1f}",
                f"{entry.bytes / seconds / 1e9:.1f}",
                f"{least / seconds:.0%}" if limits else "-",
                bound,
                "-" if entry.parallelism is None else f"{entry.parallelism:.0f}",
                printable(some(entry.nodes)),
                width=width,
            )
        )
    if rest:
        seconds = sum(entry.seconds for entry in rest)
        typer.echo(f"The other {len(rest)}, which --rows 0 shows, take {duration(seconds)}")
    launches = sum(entry.launches for entry in entries)
    typer.echo(f"{launches} launch{'es' * (launches != 1)} in {duration(total)}")
    if parallelism and limits:
        typer.echo(_scaling(round(parallelism)))
    measuring.show_schedules((entry.kernel, entry.schedule, entry.why) for entry in shown)


def _scaling(speedup: int) -> str:
    if speedup < 2:
        return "More threads would gain little at these sizes"
    return f"Unlimited threads could run them up to {speedup} times as fast as one"
