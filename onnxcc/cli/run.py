"""`onnxcc run`"""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from onnxcc.cli import measuring
from onnxcc.cli.assignments import (
    Bindings,
    Precision,
    Providers,
    Quantize,
    parse_options,
    parse_providers,
)
from onnxcc.cli.measuring import Fetches, Inputs, ModelOrLibrary, Shapes, Threads, duration
from onnxcc.cli.outputs import files_read, replacing, require_spare
from onnxcc.devtools.inputs.files import write_arrays
from onnxcc.devtools.inputs.subjects import open_subject
from onnxcc.options import tensor_names
from onnxcc.system.progress import printable, waiting


def run_model(
    model: ModelOrLibrary,
    inputs: Inputs = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the outputs to this .npz file.")
    ] = None,
    fetch: Fetches = None,
    shape: Shapes = None,
    bind: Bindings = None,
    provider: Providers = None,
    quantize: Quantize = None,
    precision: Precision = None,
    threads: Threads = 0,
    device_id: Annotated[int, typer.Option(min=0, help="The GPU, if the model uses one.")] = 0,
) -> None:
    """Run a model once, and show or save its outputs."""
    options = parse_providers(
        parse_options(shape or (), bind or ()), provider or (), quantize, precision
    )
    options = replace(options, device_id=device_id, fetched=tensor_names(fetch or ()))
    require_spare(output, files_read(model, inputs, bind))
    with waiting(f"Running {model.name}", is_expected=True):
        subject = open_subject(model, inputs or (), options, threads, makes_up=False)
    if subject.made_up:
        measuring.show_inputs(subject)
    start = time.perf_counter()
    outputs = dict(_arrays_in(subject.run()))
    elapsed = time.perf_counter() - start
    for name, array in outputs.items():
        typer.echo(f"{printable(name)}: {array.dtype}{list(array.shape)}")
        if output is None:
            typer.echo(np.array2string(array, threshold=64, precision=5))
    if output is not None:
        with replacing(output) as path:
            write_arrays(path, outputs)
    place = " on a simulated GPU" * subject.model.simulated
    typer.echo(f"Ran in {duration(elapsed)}{place}" + f"; wrote {output}" * bool(output))


def _arrays_in(outputs: Mapping[str, Any]) -> Iterator[tuple[str, NDArray[Any]]]:
    """Flatten outputs into arrays. An item is named `NAME[key]`; an empty optional is left out."""
    for name, value in outputs.items():
        if isinstance(value, list | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from _arrays_in({f"{name}[{key}]": item for key, item in items})
        elif value is not None:
            array = np.asarray(value)
            yield name, array.astype(str) if array.dtype.hasobject else array  # needs no pickle
