"""Compiles and runs a model, and gathers all that the page shows. Only the page reads this form."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, Region

from onnxcc.backends.link.workbench import workbench
from onnxcc.cache.entries import may_keep
from onnxcc.cache.workspaces import in_workspace
from onnxcc.compiler.compilation import Compilation, link, prepared, read, within_memory
from onnxcc.devtools.explore.contents import Contents
from onnxcc.devtools.explore.labels import labels
from onnxcc.devtools.explore.listings import ListedCode, step_listing
from onnxcc.devtools.explore.memory import memory_use
from onnxcc.devtools.explore.nodes import Nodes
from onnxcc.devtools.explore.sizes import Sizes
from onnxcc.devtools.explore.steps import Outline, mark_kernels
from onnxcc.devtools.inputs.files import read_inputs
from onnxcc.devtools.inputs.guessing import guesses
from onnxcc.devtools.inputs.subjects import declared_ports, first_that_runs
from onnxcc.devtools.profile.kernels import Profile, record_runs
from onnxcc.devtools.profile.limits import measure_limits
from onnxcc.dialects import program
from onnxcc.errors import InputError, LoadError, RunError
from onnxcc.lowering.partition.estimates import TYPICAL_SIZE
from onnxcc.lowering.provider import HOST
from onnxcc.lowering.scheduling import kernel_ops
from onnxcc.options import PYTHON, Options
from onnxcc.runtime.gpu.driver import gpu_problem
from onnxcc.runtime.model import load
from onnxcc.system import progress

Cost: TypeAlias = dict[str, float]
Launches: TypeAlias = Sequence[tuple[int, str]]
"""The step and the kernel of each site."""


@within_memory()
def gather(
    path: Path, sources: Sequence[str], options: Options, threads: int = 0
) -> dict[str, Any]:
    """The page's data. `sources` name inputs. If the model cannot be timed, `problem` says why."""
    providers = tuple(dict.fromkeys([PYTHON, *options.providers]))
    options = replace(options, providers=providers, profiles=True)
    return in_workspace(lambda folder: _Explorer(path, sources, options, threads).report(folder))


class _Explorer:
    def __init__(self, path: Path, sources: Sequence[str], options: Options, threads: int) -> None:
        self.path, self.options, self.threads = path, options, threads
        self.model = prepared(read(path), options)
        self.nodes = Nodes(self.model.proto.graph)
        self.compilation = compilation = Compilation(self.model, options)
        described, bound = compilation.description, {each.name for each in options.bindings}
        ports = declared_ports(described.inputs) + declared_ports(described.overridable, True)
        self.ports = [port for port in ports if port.name not in bound]
        self.given = read_inputs(sources, ports, declared_ports(described.outputs), bound).inputs
        self.inputs = self.given
        self.contents = Contents(compilation.module, self.nodes)
        with self.contents.following(compilation.lower("partitioned")):
            compilation.lower("loop")
        module = compilation.lower("scheduled")
        mark_kernels(module)
        self.sizes = Sizes(module)
        nests = kernel_ops(module, compilation.providers)
        self.uses_gpu = any(each.device != HOST and not op.is_empty for op, each in nests)

    def report(self, folder: Path) -> dict[str, Any]:
        compilation, library = self.compilation, folder / "model.so"
        problem, profile = _gpu_problem(self.options) if self.uses_gpu else None, None
        nests = compilation.module.body.block  # lowering completes it, and then sets it aside
        functions = self._build(library, links=problem is None)
        outline = Outline(ModuleOp(Region(nests)), compilation.providers)
        launches = outline.launches(compilation.module)
        if problem is None:
            try:
                profile = self._measure(library, launches)
            except (InputError, LoadError, RunError) as error:
                problem = str(error)
        if profile is None:
            with suppress(InputError):
                self.inputs = next(guesses(self.ports, self.given, dict(self.options.shapes)))
            self.sizes.infer(self.inputs)
        return {
            "model": self.path.name,
            "target": compilation.target.name,
            "inputs": [
                {"name": name, "shape": _shape(value), "made_up": name not in self.given}
                for name, value in self.inputs.items()
            ],
            "nodes": self.nodes.records,
            "steps": self._steps(outline, launches),
            "partitions": [op.provider.data for op in outline.partitions],
            "functions": functions,
            "memory": memory_use(outline, self.contents, self.sizes),
            "weight_bytes": compilation.contents.weight_bytes,
            "typical_size": TYPICAL_SIZE,
            "profile": profile,
            "problem": problem,
        }

    def _build(self, library: Path, links: bool) -> dict[str, Any]:
        """Lower the model to functions, and give their listings."""
        compilation, model = self.compilation, self.model
        target = compilation.target
        with workbench(library, library.parent, self.options, target, ListedCode) as bench:
            code = bench.code
            assert isinstance(code, ListedCode)
            if links:
                template = compilation.template(code)
                link(bench, template, model.mapped, model.trace, compilation.progress)
            functions = code.functions(compilation.lower("kernel"))
        if may_keep(model.is_private):
            bench.packs.write()
        return functions

    def _measure(self, library: Path, launches: Launches) -> dict[str, Any]:
        progress.report("run")
        loaded = load(library, threads=self.threads, device_id=self.options.device_id)
        known = {x.name: self.given[x.name] for x in loaded.inputs if x.name in self.given}
        shapes = dict(self.options.shapes)
        inputs = first_that_runs(loaded.inputs, known, shapes, lambda x: loaded.run(x).values())
        runs = record_runs(loaded, lambda: loaded.run(inputs))
        progress.report("measure the machine")
        # They are the CPU's, and no roof for a GPU's kernels.
        limits = None if self.uses_gpu else asdict(measure_limits(self.threads))
        self.inputs = inputs
        self.sizes.observe(runs[-1].launches)
        return {"costs": _median_costs(runs, launches), "limits": limits}

    def _steps(self, outline: Outline, launches: Launches) -> list[dict[str, Any]]:
        kernels: dict[int, dict[str, None]] = defaultdict(dict)
        for number, kernel in launches:
            kernels[number][kernel] = None
        numbers = {step.op: number for number, step in enumerate(outline.steps)}
        titles = labels(outline.steps, self.contents)
        return [
            {
                "kind": step.kind,
                "name": step.op.port.data if isinstance(step.op, program.PortOp) else "",
                "label": titles[number],
                "nodes": self.nodes.of(step.op),
                "sources": sorted(step.sources),
                "partition": step.partition,
                "within": _within(step.op, numbers),
                "reached": self.sizes.is_reached(step.op.parent),
                "type": "" if step.result is None else self.sizes.type_of(step.result),
                "bytes": 0 if step.result is None else self.sizes.bytes_of(step.result),
                "loop": "\n".join(map(step_listing, step.ops)),
                "kernels": list(kernels[number]),
            }
            for number, step in enumerate(outline.steps)
        ]


def _gpu_problem(options: Options) -> str | None:
    if options.simulates:
        return "the GPU is simulated, and the simulator's times say nothing of a GPU's"
    return gpu_problem(options.device_id)


def _shape(value: Any) -> list[int]:
    """A value's shape. For a sequence it is only the length, since the items may differ."""
    return [len(value)] if isinstance(value, list | dict) else list(np.shape(value))


def _within(op: Operation, numbers: dict[Operation, int]) -> dict[str, Any] | None:
    """The innermost branch or loop around `op`: its step, and which part of it holds `op`."""
    holder = op.parent_op()
    if isinstance(holder, program.PartitionOp):
        return _within(holder, numbers)
    if isinstance(holder, program.IfOp):
        part = "then branch" if op.parent_region() is holder.then else "else branch"
        return {"step": numbers[holder], "part": part}
    if isinstance(holder, program.WhileOp):
        return {"step": numbers[holder], "part": "loop body"}
    return None


def _median_costs(runs: Sequence[Profile], launches: Launches) -> list[dict[str, Any]]:
    """The cost of each kernel in each step. No whole run serves: in each, some is interrupted."""
    samples: dict[tuple[int, str], dict[int, Cost]] = defaultdict(dict)
    for number, run in enumerate(runs):
        for launch in (each for each in run.launches if each.site >= 0):
            cost = samples[launches[launch.site]].setdefault(number, defaultdict(int))
            cost["runs"] += 1
            cost["seconds"] += (launch.end_ns - launch.start_ns) / 1e9
            cost["operations"] += launch.operations
            cost["bytes"] += launch.bytes

    def median(costs: dict[int, Cost]) -> Cost:
        return sorted(costs.values(), key=lambda cost: cost["seconds"])[len(costs) // 2]

    return [{"step": step, "kernel": name, **median(x)} for (step, name), x in samples.items()]
