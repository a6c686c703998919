"""`onnxcc native`"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from onnxcc.cli.assignments import (
    Level,
    Parallel,
    Precision,
    Providers,
    Quantize,
    Target,
    parse_providers,
)
from onnxcc.options import Options
from onnxcc.system.progress import printable, waiting


def write_native(
    folder: Annotated[Path, typer.Argument(help="Where to write the library.")],
    models: Annotated[
        list[Path] | None, typer.Argument(help="ONNX models that it is to run without Python.")
    ] = None,
    target: Target = None,
    provider: Providers = None,
    quantize: Quantize = None,
    precision: Precision = None,
    level: Level = Options.level,
    parallel: Parallel = False,
) -> None:
    """Write a libonnxruntime that runs on onnxcc, for programs in any language."""
    if folder.exists() and not folder.is_dir():
        raise typer.BadParameter(f"{folder} is no folder: name the folder first, then the models")
    options = Options(level=level, parallel=parallel)
    options = replace(parse_providers(options, provider or (), quantize, precision), target=target)
    with waiting("Building libonnxruntime", is_expected=True):
        from onnxcc.ort.native.deploying import precompile, write_library

        library = write_library(folder, target)
    _announce(library)
    for model in models or ():
        with waiting(f"Compiling {model.name}", is_expected=True):
            library = precompile(model, folder, options)
        _announce(library, f" for {model}")


def _announce(library: Path, purpose: str = "") -> None:
    typer.echo(printable(f"Wrote {library} ({decimal(library.stat().st_size)}){purpose}"))
