"""`onnxcc inspect`"""

from __future__ import annotations

import json
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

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
from onnxcc.cli.measuring import ModelOrLibrary, show_schedules
from onnxcc.cli.terminal import one_line, some
from onnxcc.errors import InputError
from onnxcc.ort.session.variants import is_library
from onnxcc.runtime.contents import read_contents
from onnxcc.runtime.formats import is_compiled
from onnxcc.system.progress import printable, waiting

if TYPE_CHECKING:
    from onnxcc.devtools.inspect import Survey

PORTS_SHOWN = 12


def inspect_model(
    model: ModelOrLibrary,
    provider: Providers = None,
    quantize: Quantize = None,
    precision: Precision = None,
    shape: Shapes = None,
    bind: Bindings = None,
    as_json: Annotated[bool, typer.Option("--json", help="List everything, as JSON.")] = False,
) -> None:
    """Describe a model or a library: its ports, operators, partitions, kernels and memory."""
    options = parse_providers(
        parse_options(shape or (), bind or ()), provider or (), quantize, precision
    )
    placement = problem = None
    if is_library(model) or is_compiled(model):
        if provider or shape or bind or quantize or precision:
            raise InputError(f"{model} is compiled already: give the .onnx file with such options")
        facts = read_contents(model)
    else:
        with waiting(f"Inspecting {model.name}", is_expected=True):
            from onnxcc.devtools.inspect import inspect  # takes seconds to import

            found = inspect(model, options)
        facts, placement, problem = vars(found.contents), found.placement, found.problem
    if as_json:
        nodes = placement and {"providers": options.providers, **asdict(placement)}
        typer.echo(json.dumps({**facts, "placement": nodes, "problem": problem}, indent=2))
        return
    _show_ports("Inputs", facts["inputs"])
    _show_ports("Outputs", facts["outputs"])
    _show_operators(facts["operators"], facts["unsupported"])
    if facts["kernels"] is not None:
        _show_code(facts)
    gpu = f"{'simulated ' * facts['simulated']}GPU {facts['gpu_target']}"
    typer.echo(printable(f"Target: {facts['target']}" + f" and {gpu}" * bool(facts["gpu_target"])))
    typer.echo(printable(f"Version: onnxcc {facts['onnxcc_version']}"))
    if placement is not None and len(options.providers) > 1:
        typer.echo(f"Providers: {', '.join(options.providers)}")
        _show_placement(placement)
    if problem is not None:
        cause = "it has unsupported nodes" if facts["unsupported"] else one_line(problem)
        typer.echo(f"It does not compile: {cause}")


def _counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count} {noun}{plural * (count != 1)}"


def _show_counts(counts: Iterable[tuple[str, int]]) -> None:
    # No line breaks between a count and its name.
    text = ", ".join(f"{count}\0{printable(name)}" for name, count in counts)
    for line in textwrap.wrap(text, 98, break_on_hyphens=False):
        typer.echo("  " + line.replace("\0", " "))


def _show_ports(title: str, ports: list[dict[str, Any]]) -> None:
    typer.echo(f"{title}:{' none' * (not ports)}")
    width = max((len(port["name"]) for port in ports[:PORTS_SHOWN]), default=0)
    for port in ports[:PORTS_SHOWN]:
        type_ = port["type"]
        if type_.startswith("tensor("):
            sizes = ", ".join("?" if size is None else str(size) for size in port["shape"])
            type_ = f"{type_.removeprefix('tensor(').removesuffix(')')}[{sizes}]"
        typer.echo(printable(f"  {port['name']:<{width}}  {type_}"))
    if len(ports) > PORTS_SHOWN:
        typer.echo(f"  and {len(ports) - PORTS_SHOWN} more, which --json lists")


def _show_operators(operators: dict[str, int] | None, unsupported: list[dict[str, Any]]) -> None:
    if operators is None:
        return
    typer.echo(f"Operators: {_counted(sum(operators.values()), 'node')}")
    _show_counts(operators.items())
    typer.echo(f"Unsupported: {_counted(len(unsupported), 'node') if unsupported else 'none'}")
    kinds = defaultdict(list)
    for node in unsupported:
        kinds["{operator} of domain {domain}, opset {opset}".format(**node)].append(node["name"])
    for kind, names in kinds.items():
        typer.echo(printable(f"  {kind}: {some(names)}"))


def _show_code(facts: Mapping[str, Any]) -> None:
    partitions = Counter(each["provider"] for each in facts["partitions"])
    listed = ", ".join(f"{count} on {provider}" for provider, count in partitions.items())
    typer.echo(printable(f"Partitions: {listed or 'none'}"))
    kernels, workspace = facts["kernels"], facts["workspace"]
    launches = _counted(sum(each["launches"] for each in kernels), "launch", "es")
    typer.echo(f"Kernels: {len(kernels)}, for {launches}")
    _show_counts(Counter(each["name"].partition("_")[2] for each in kernels).most_common())
    show_schedules((each["name"], each.get("schedule"), each.get("why")) for each in kernels)
    typer.echo(f"Weights: {decimal(facts['weight_bytes'])}")
    memory = f"{decimal(workspace['bytes'])} in {_counted(workspace['buffers'], 'buffer')}"
    size = workspace["assumed_size"]
    typer.echo(f"Workspace: {memory}" + f", if each open size is {size}" * bool(size))


def _show_placement(found: Survey) -> None:
    if (share := found.device_share) is not None:
        # Rounding must not hide work on either side.
        rounded = min(max(share, 0.001), 0.999) if 0 < share < 1 else share
        typer.echo(f"On the GPU: {rounded:.1%} of the estimated tensor work")
    groups: dict[tuple[tuple[str, ...], tuple[str, ...]], dict[str, list[str]]] = defaultdict(dict)
    for node in found.nodes:
        groups[node.providers, node.reasons].setdefault(node.operator, []).append(node.name)
    for providers, reasons in sorted(groups, key=lambda key: (not key[0], bool(key[1]), key)):
        operators = sorted(groups[providers, reasons].items(), key=lambda each: -len(each[1]))
        count = sum(len(names) for _, names in operators)
        place = f"on {' and '.join(providers)}" if providers else "folded, merged or unused"
        why = f" ({'; '.join(reasons)})" if reasons else ""
        typer.echo("\n" + printable(f"{_counted(count, 'node')} {place}{why}"))
        if not reasons:
            _show_counts((operator, len(names)) for operator, names in operators)
            continue
        for operator, names in operators:
            typer.echo(printable(f"  {operator}: {some(names)}"))
