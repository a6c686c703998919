"""`onnxcc check`"""

from __future__ import annotations

import logging
import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onnxcc.cli import measuring
from onnxcc.cli.assignments import (
    Bindings,
    DisabledPasses,
    EnabledPasses,
    Level,
    Precision,
    Providers,
    Quantize,
    parse_options,
    parse_providers,
)
from onnxcc.cli.measuring import Fetches, Inputs, ModelOrLibrary, Shapes
from onnxcc.cli.outputs import files_read
from onnxcc.cli.plugins import Plugins, load_plugins
from onnxcc.errors import InputError
from onnxcc.options import PYTHON, Options, pass_names, tensor_names
from onnxcc.ort.session.variants import is_library
from onnxcc.system.outputs import is_among
from onnxcc.system.progress import printable, report, waiting

if TYPE_CHECKING:
    from onnxcc.devtools.check.driver import Driver


def check_model(
    model: ModelOrLibrary,
    inputs: Inputs = None,
    source: Annotated[
        Path | None,
        typer.Option("--model", metavar="FILE.onnx", help="The model that a library comes from."),
    ] = None,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="DIR", help="Where a minimal model is written."),
    ] = Path("mismatch"),
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, help="The relative error allowed in floats.", show_default="by type"),
    ] = None,
    fetch: Fetches = None,
    shape: Shapes = None,
    bind: Bindings = None,
    provider: Providers = None,
    quantize: Quantize = None,
    precision: Precision = None,
    level: Level = Options.level,
    disable: DisabledPasses = None,
    enable: EnabledPasses = None,
    plugin: Plugins = None,
) -> None:
    """Compare a model's answers with ONNX Runtime's, and find the cause of a difference or crash.

    Without ONNX Runtime, ONNX's reference evaluator takes its place. A NaN is traced to its node.

    The exit status is 1 if the answers differ or anything crashes. With --quantize or --precision,
    it also shows how far that moves them, which is then all that --tolerance limits.
    """
    if tolerance is not None and not math.isfinite(tolerance):
        raise typer.BadParameter("it must be a finite number", param_hint="--tolerance")
    if source is not None and (is_library(source) or not is_library(model)):
        raise typer.BadParameter("it names the .onnx file of a library", param_hint="--model")
    options = replace(
        parse_providers(
            parse_options(shape or (), bind or ()), provider or (), quantize, precision
        ),
        level=level,
        disabled=pass_names(disable or ()),
        enabled=pass_names(enable or ()),
        fetched=tensor_names(fetch or ()),
    )
    given = {"quantize": options.quantize, "precision": options.precision}
    roundings = {name: value for name, value in given.items() if value}
    if roundings and is_library(model):
        flag = f"--{next(iter(roundings))}"
        raise typer.BadParameter("it needs the .onnx file, not a library", param_hint=flag)
    options = replace(options, quantize=None, precision=None)
    limit, tolerance = (tolerance, None) if roundings else (None, tolerance)

    def say(line: str) -> None:
        print(printable(line), flush=True)

    with waiting(f"Checking {model.name}", is_expected=True):

        def tell(step: str) -> None:
            logging.getLogger(__name__).info("check: %s", step)
            report(step)

        from onnxcc.devtools.check import files  # takes seconds to import
        from onnxcc.devtools.check.driver import Driver
        from onnxcc.devtools.check.isolation import isolating

        if not is_library(model):
            options = replace(options, providers=(PYTHON, *options.providers))
        driver = Driver(files.for_settled(options), tolerance, say, tell)
        if is_library(model):
            check = partial(_check_library, driver, model, source, inputs or (), options)
        else:
            check = partial(_check_source, driver, model, inputs or (), options, roundings, limit)
        with isolating(partial(load_plugins, plugin)):
            agrees = driver.surviving(check)
    if driver.minimal is not None and not is_among(output / "minimal.onnx", [source or model]):
        read = list(files_read(source or model, inputs, bind, [model, *(plugin or ())]))
        path, feeds = files.write_case(driver.minimal, output, read)
        flags = [f"-O{level}"] * (level != Options.level)
        listed = {"provider": provider, "disable": disable, "enable": enable, "plugin": plugin}
        flags += (f"--{flag}={each}" for flag, given in listed.items() for each in given or ())
        flags += [f"--tolerance={tolerance}"] * (tolerance is not None)
        flags += (f"--{name}={value}" for name, value in roundings.items() if driver.has_crashed)
        fault = "crash" if driver.has_crashed else "difference"
        say(f"Wrote a minimal model and its inputs. To see the {fault} again:")
        say(f"  {shlex.join(['onnxcc', 'check', str(path), str(feeds), *flags])}")
    if not agrees:
        raise typer.Exit(1)


def _check_source(
    driver: Driver,
    path: Path,
    sources: Sequence[str],
    options: Options,
    roundings: Mapping[str, str],
    limit: float | None,
) -> bool:
    """Check a model's file. This bypasses the cache, so that the current compiler is checked."""
    from onnxcc.devtools.check.files import read_case
    from onnxcc.devtools.check.runners import run_compiled

    driver.progress("reading")
    case, reading = read_case(path, sources, options)
    for line in measuring.describe_inputs(reading.inputs, reading.made_up):
        driver.say(line)
    if not reading.expected or options.fetched:
        agrees = driver.check_model(case)
    else:
        driver.progress("compiling")
        run = partial(run_compiled, case, driver.options)
        agrees = driver.check_answers(run, case, reading.expected)
    return agrees and (not roundings or driver.measure_rounding(case, roundings, limit))


def _check_library(
    driver: Driver, path: Path, source: Path | None, sources: Sequence[str], options: Options
) -> bool:
    from onnxcc.devtools.check.files import read_library_case
    from onnxcc.devtools.check.isolation import Crash
    from onnxcc.devtools.check.libraries import Library

    try:
        library = Library(path, options)
    except Crash as crash:
        driver.note_crash(f"The library crashes as it loads: {crash}")
        if source is None:
            driver.say("To find the cause, name the library's model with --model.")
            return False
        driver.say("Compiling the model afresh, to find the cause.")
        return _check_source(driver, source, sources, options, {}, None)
    reading = library.read(sources)
    if source is None and not reading.expected:
        raise InputError(
            f"there is nothing to compare {path} with: "
            "give --model FILE.onnx, or a folder of .pb files that holds outputs"
        )
    for line in measuring.describe_inputs(reading.inputs, reading.made_up):
        driver.say(line)
    outputs = [port.name for port in library.outputs]
    case = None
    if source is not None:
        case = read_library_case(source, reading.inputs, outputs, driver.options)
    run = partial(library.run, reading.inputs)
    return driver.check_answers(run, case, reading.expected or None)
