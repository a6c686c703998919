"""What the commands that run a model share: their arguments, and how they show inputs and times."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from onnxcc.cli.folders import model_file
from onnxcc.cli.terminal import some
from onnxcc.devtools.inputs.subjects import Subject
from onnxcc.system.progress import printable

INPUTS_SHOWN = 6

ModelOrLibrary = Annotated[
    Path,
    typer.Argument(
        help="An ONNX model, or a library (.so) from `onnxcc compile`.", callback=model_file
    ),
]
Inputs = Annotated[
    list[str] | None,
    typer.Argument(
        help="An .npz or .json file of inputs by name, NAME=FILE.npy, or a folder of .pb files.",
        show_default=False,
    ),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="NAME=SIZES",
        help="Make up inputs with this shape (x=1x128) or this size of a dimension (batch=8).",
    ),
]
Fetches = Annotated[
    list[str] | None,
    typer.Option("--fetch", metavar="NAME", help="Make this inner tensor an output too."),
]
Threads = Annotated[int, typer.Option(min=0, help="0 for one per core.")]


def show_inputs(subject: Subject) -> None:
    for line in describe_inputs(subject.inputs, subject.made_up):
        typer.echo(printable(line))


def describe_inputs(inputs: Mapping[str, object], made_up: Sequence[str]) -> Iterator[str]:
    def shape(value: object) -> str:
        return str(list(np.shape(value))) if isinstance(value, np.ndarray) else "(no tensor)"

    given = [name for name in inputs if name not in made_up]
    for title, names in (("Inputs", given), ("Made-up inputs", made_up)):
        if listed := [f"{name} {shape(inputs[name])}" for name in names]:
            yield f"{title}: {some(listed, INPUTS_SHOWN)}"


def show_schedules(kernels: Iterable[tuple[str, str | None, str | None]]) -> None:
    """Takes each kernel's name, its schedule if recorded, and the reason for a generic one."""
    groups: dict[str, dict[str, None]] = defaultdict(dict)
    for name, schedule, why in kernels:
        if schedule:
            groups[f"{schedule}, because {why}" if why else schedule][name] = None
    if groups:
        typer.echo("Schedules:")
    for title, names in sorted(groups.items()):
        typer.echo(printable(f"  {title}"))
        for line in textwrap.wrap(printable(", ".join(names)), 96):
            typer.echo(f"    {line}")


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.4g} {unit}"
