"""`onnxcc explore`"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from onnxcc.cli.assignments import (
    Bindings,
    Precision,
    Providers,
    Quantize,
    Shapes,
    parse_options,
    parse_providers,
)
from onnxcc.cli.folders import model_file
from onnxcc.cli.measuring import INPUTS_SHOWN, Inputs, Threads
from onnxcc.cli.outputs import files_read, replacing, require_spare
from onnxcc.cli.terminal import some
from onnxcc.devtools.explore.document import TITLE_END, write_document
from onnxcc.errors import InputError
from onnxcc.ort.session.variants import is_library
from onnxcc.system.outputs import require_own
from onnxcc.system.progress import printable, waiting


def explore_model(
    model: Annotated[Path, typer.Argument(help="The ONNX model.", callback=model_file)],
    inputs: Inputs = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The page to write.", show_default="MODEL.html"),
    ] = None,
    provider: Providers = None,
    quantize: Quantize = None,
    precision: Precision = None,
    shape: Shapes = None,
    bind: Bindings = None,
    threads: Threads = 0,
) -> None:
    """Write a web page of a model's kernels, their code at each level, their speed and memory.

    The model is timed on the inputs, which are made up if they are not given.
    """
    options = parse_providers(
        parse_options(shape or (), bind or ()), provider or (), quantize, precision
    )
    page = output or Path(f"{model.stem}.html")
    require_spare(page, files_read(model, inputs, bind))
    if output is None:
        require_own(page, TITLE_END.encode(), InputError)
    if is_library(model):
        raise InputError(f"{model} is a library, which holds no IR: give the .onnx file")
    with waiting(f"Exploring {model.name}", is_expected=True):
        from onnxcc.devtools.explore.report import gather  # takes seconds to import

        report = gather(model, inputs or (), options, threads)
        content = write_document(report).encode()
    with replacing(page) as path:
        path.write_bytes(content)
    if made_up := [f"{x['name']} {x['shape']}" for x in report["inputs"] if x["made_up"]]:
        typer.echo(printable(f"Made-up inputs: {some(made_up, INPUTS_SHOWN)}"))
    if report["problem"]:
        typer.echo(printable(f"The page has no profile: {report['problem']}"), err=True)
    typer.echo(printable(f"Wrote {page} ({decimal(len(content))}): open it in a browser"))
