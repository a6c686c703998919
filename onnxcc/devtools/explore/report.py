"""Compiles and runs a model, and gathers all that the page shows. Only the page reads this form."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from onnxcc.backends.registry import create_providers
from onnxcc.cache.workspaces import in_workspace
from onnxcc.compiler import Compilation
from onnxcc.devtools.explore.listings import function_listings, step_listing
from onnxcc.devtools.explore.nodes import Nodes
from onnxcc.devtools.explore.sizes import Sizes
from onnxcc.devtools.explore.steps import KINDS, Outline, Step
from onnxcc.devtools.inputs.files import read_inputs
from onnxcc.devtools.inputs.guessing import guesses
from onnxcc.devtools.inputs.subjects import declared_ports, first_that_runs
from onnxcc.devtools.profile.kernels import Profile, record_runs
from onnxcc.devtools.profile.limits import measure_limits
from onnxcc.dialects import grid, program
from onnxcc.errors import InputError, LoadError, RunError
from onnxcc.frontend.reader import read_model
from onnxcc.lowering.partition.estimates import TYPICAL_SIZE
from onnxcc.options import PYTHON, Options
from onnxcc.runtime.description import Description
from onnxcc.runtime.gpu.driver import gpu_problem
from onnxcc.runtime.library import Port
from onnxcc.runtime.model import load
from onnxcc.system import progress

Costs: TypeAlias = dict[int, dict[str, float]]
"""The costs of each step that a run took, by the step's number."""


def gather(
    path: Path,
    sources: Sequence[str],
    options: Options,
    threads: int = 0,
) -> dict[str, Any]:
    """The page's data. `sources` name inputs. If the model cannot be timed, `problem` says why."""
    providers = tuple(dict.fromkeys([PYTHON, *options.providers]))
    options = replace(options, providers=providers, profiles=True)
    progress.report("read")
    model = read_model(path)
    nodes = Nodes(model.proto.graph)
    compilation = Compilation(model, options)
    ports, given = _read_given(compilation.description, sources, options)
    module = compilation.lower("loop")
    outline = Outline(module, create_providers(options, compilation.target))
    steps = [_describe(step, nodes) for step in outline.steps]
    sizes = Sizes(module)
    compilation.lower("kernel")
    launches = outline.launches(module)
    for number, kernel in launches:
        steps[number]["kernels"].append(kernel)
    progress.report("list the kernels")
    functions = function_listings(module, compilation.target)
    has_grid, shapes = bool(grid.kernels_of(module)), dict(options.shapes)

    def measure(folder: Path) -> dict[str, Any]:
        library = folder / "model.so"
        compilation.build(library, folder)
        progress.report("run")
        loaded = load(library, threads=threads, device_id=options.device_id)
        known = {port.name: given[port.name] for port in loaded.inputs if port.name in given}
        inputs = first_that_runs(loaded.inputs, known, shapes, lambda x: loaded.run(x).values())
        sizes.learn(inputs, loaded.run(inputs))
        runs = [_costs(run, launches) for run in record_runs(loaded, lambda: loaded.run(inputs))]
        progress.report("measure the machine")
        return {
            "inputs": [[name, _shape(value)] for name, value in inputs.items()],
            "costs": [_median(runs, number) for number in range(len(steps))],
            # They are the CPU's, and no roof for a GPU's kernels.
            "limits": None if has_grid else asdict(measure_limits(threads)),
        }

    profile, problem = None, _gpu_problem(options) if has_grid else None
    if problem is None:
        try:
            profile = in_workspace(measure)
        except (InputError, LoadError, RunError) as error:
            problem = str(error)
    if not sizes.known:
        with suppress(InputError):
            sizes.learn(next(guesses(ports, given, shapes)), {})
    for step, described in zip(outline.steps, steps, strict=True):
        described["type"] = "" if step.result is None else sizes.type_of(step.result)
    return {
        "model": path.name,
        "target": compilation.target.name,
        "nodes": nodes.records,
        "steps": steps,
        "partitions": [op.provider.data for op in outline.partitions],
        "functions": functions,
        "buffers": _buffers(outline, sizes),
        "typical_size": TYPICAL_SIZE,
        "profile": profile,
        "problem": problem,
    }


def _read_given(
    model: Description, sources: Sequence[str], options: Options
) -> tuple[list[Port], dict[str, Any]]:
    """The inputs that are not bound, and the values that `sources` hold."""
    ports = declared_ports(model.inputs) + declared_ports(model.overridable, has_default=True)
    given = read_inputs(sources, ports, declared_ports(model.outputs))
    bound = {binding.name for binding in options.bindings}
    return [port for port in ports if port.name not in bound], given.inputs


def _gpu_problem(options: Options) -> str | None:
    if options.simulates:
        return "the GPU is simulated, and the simulator's times say nothing of a GPU's"
    return gpu_problem(options.device_id)


def _shape(value: Any) -> list[int]:
    """A value's shape. For a sequence it is only the length, since the items may differ."""
    return [len(value)] if isinstance(value, list | dict) else list(np.shape(value))


def _describe(step: Step, nodes: Nodes) -> dict[str, Any]:
    match op := step.op:
        case program.PortOp():
            name = op.port.data
        case program.CopyOp():
            name = f"to {op.to.data}"
        case program.BindOp():
            name = op.bound.key
        case _:
            name = ""
    return {
        "kind": KINDS[type(op)],
        "name": name,
        "nodes": nodes.of(op),
        "sources": step.sources,
        "partition": step.partition,
        "loop": step_listing(op),
        "kernels": [],
    }


def _costs(profile: Profile, launches: list[tuple[int, str]]) -> Costs:
    costs: Costs = defaultdict(lambda: defaultdict(int))
    for launch in profile.launches:
        cost = costs[launches[launch.site][0]]
        cost["runs"] += 1
        cost["seconds"] += (launch.end_ns - launch.start_ns) / 1e9
        cost["operations"] += launch.operations
        cost["bytes"] += launch.bytes
    return costs


def _median(runs: Sequence[Costs], step: int) -> dict[str, float] | None:
    """One step's median over the runs. No whole run serves: in each, some step is interrupted."""
    costs = sorted((run[step] for run in runs if step in run), key=lambda cost: cost["seconds"])
    return costs[len(costs) // 2] if costs else None


def _buffers(outline: Outline, sizes: Sizes) -> list[dict[str, Any]]:
    return [
        {
            "name": (value.name_hint or "").partition("$")[0],
            "type": sizes.type_of(value),
            "bytes": sizes.bytes_of(value),
            "exact": sizes.is_exact(value),
            **asdict(life),
        }
        for value, life in outline.lives.items()
    ]
