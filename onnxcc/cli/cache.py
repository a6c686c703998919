"""`onnxcc cache`"""

from __future__ import annotations

import os
import time
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from onnxcc.cache import places, upkeep
from onnxcc.cli.assignments import Level, Parallel, Precision, Providers, Quantize, parse_providers
from onnxcc.errors import Error
from onnxcc.llm.exports import Export
from onnxcc.llm.libraries import cached_options
from onnxcc.options import PYTHON, Options
from onnxcc.ort.session.libraries import Libraries
from onnxcc.ort.session.reports import without_flags
from onnxcc.ort.session.variants import general_options
from onnxcc.system.progress import printable, waiting


class Action(StrEnum):
    LIST = "list"
    CLEAR = "clear"
    FILL = "fill"


def manage_cache(
    action: Annotated[Action, typer.Argument(help="What to do.")] = Action.LIST,
    models: Annotated[
        list[Path] | None,
        typer.Argument(help="For fill: ONNX models, or language models' folders."),
    ] = None,
    provider: Providers = None,
    quantize: Quantize = None,
    precision: Precision = None,
    level: Level = Options.level,
    parallel: Parallel = False,
) -> None:
    """List the libraries that sessions have compiled, remove them, or compile them ahead."""
    if (action is Action.FILL) != bool(models):
        raise typer.BadParameter("give models to fill, and to no other action")
    if models:
        options = Options(level=level, parallel=parallel)
        for model in models:
            _fill(model, parse_providers(options, provider or (), quantize, precision))
        return
    items, place = upkeep.items(), printable(str(places.root()))
    libraries = [item for item in items if {".so", ".report"} <= item.entries.keys()]
    count = f"{len(libraries)} {'library' if len(libraries) == 1 else 'libraries'}"
    size = decimal(sum(item.size for item in items))
    if action is Action.CLEAR:
        upkeep.clear()
        if items and not os.access(places.root() / "models", os.W_OK) and upkeep.items():
            raise Error(f"cannot clear {places.root()}: it is read-only")
        typer.echo(f"Removed {count} ({size}) from {place}")
        return
    typer.echo(f"{place}: {count}, {size} of at most {decimal(upkeep.size_limit())}")
    if libraries:
        typer.echo(f"{'Last use':16}  {'Size':>9}  Model")
    for item in libraries:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(item.last_use))
        name = printable(item.model_name or "(given as bytes)")
        typer.echo(f"{used}  {decimal(item.size):>9}  {name}")


def _fill(model: Path, options: Options) -> None:
    if model.is_dir():
        export = Export.find(model)
        source, options = export.model, cached_options(export, options)
    else:
        source = model
        options = general_options(replace(options, providers=(PYTHON, *options.providers)))
    with waiting(f"Compiling {model.name}", is_expected=True):
        needs = Libraries(source.absolute(), threads=0).fill(options).needs
    if needs:
        advice = "`onnxcc run` with such inputs caches it for them"
        cause = without_flags(needs.problem)
        raise Error(f"the code of {model} depends on its inputs: {cause}; {advice}")
    typer.echo(f"Cached {printable(str(model))}")
