"""What `profile` and `bench` share: their arguments, and how they show inputs and times."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from onnxcc.cli.run import read_inputs
from onnxcc.cli.terminal import printable
from onnxcc.errors import RunError
from onnxcc.options import Options
from onnxcc.profiling.inputs import complete_inputs
from onnxcc.runtime.model import Model

InputsFile = Annotated[
    Path | None,
    typer.Argument(help="An .npz file of inputs, by name. Those that it lacks are made up."),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=SIZES", help="Set an input's shape (x=1x128) or a dimension (batch=8)."
    ),
]
Bindings = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=VALUE", help="Make an input a constant: JSON, or an .npy file."),
]
Threads = Annotated[int, typer.Option(min=0, help="0 for one per CPU.")]


def inputs_for(model: Model, file: Path | None, options: Options) -> dict[str, Any]:
    given = {} if file is None else read_inputs(file, model)
    for binding in options.bindings:
        given.pop(binding.name, None)
    # One is a sound token, mask, length and divisor, but only zero is an index into any table.
    inputs = complete_inputs(model.inputs, given, dict(options.shapes), integer=1)
    try:
        model.run(inputs)
    except RunError:
        return complete_inputs(model.inputs, given, dict(options.shapes), integer=0)
    return inputs


def show_inputs(inputs: Mapping[str, Any]) -> None:
    listed = (f"{name} {list(np.shape(value))}" for name, value in inputs.items())
    typer.echo(printable(f"Inputs: {', '.join(listed) or 'none'}"))


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.4g} {unit}"
