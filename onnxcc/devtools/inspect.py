"""What the compiler makes of a model, told in terms of the model's own nodes."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from onnxcc.backends.targets.processors import find_target
from onnxcc.compiler import Compilation
from onnxcc.dialects import graph, program
from onnxcc.dialects.module import tensor_blocks
from onnxcc.dialects.origins import computes, nodes_of
from onnxcc.errors import CompileError
from onnxcc.frontend.description import count_operators, describe_model
from onnxcc.frontend.ordering import all_nodes, describe, name_of, needed_nodes
from onnxcc.frontend.reader import ModelFile, ModelSource, read_model
from onnxcc.frontend.support import find_unsupported
from onnxcc.lowering.partition.placement import device_share, place
from onnxcc.lowering.provider import HOST
from onnxcc.options import PYTHON, Options
from onnxcc.runtime.contents import Contents
from onnxcc.runtime.python import engines

HOST_PROGRAM = "host"
"""Shown as the provider of a node that only steers control, or binds or checks sizes."""


@dataclass(frozen=True)
class NodePlacement:
    name: str
    """The node's name, or else that of its first output."""
    operator: str
    providers: tuple[str, ...]
    """Its providers: several if its ops are split, and none if it was folded, merged or unused."""
    reasons: tuple[str, ...]
    """Why it is not all on the first provider."""


@dataclass(frozen=True)
class Survey:
    device_share: float | None
    """The device's share of the estimated tensor work, or None if there is no such work."""
    nodes: list[NodePlacement]


@dataclass(frozen=True)
class Inspection:
    contents: Contents
    placement: Survey | None
    problem: str | None
    """Why the model does not compile."""


def survey(source: ModelSource, options: Options) -> Survey:
    """Where each node runs, those of subgraphs included. It generates no code."""
    options = replace(options, providers=(PYTHON, *options.providers))
    model = read_model(source)
    return _survey(model, Compilation(model, _tried(model, options)))


def inspect(source: ModelSource, options: Options) -> Inspection:
    """Compile the model as far as it goes, short of generating code."""
    options = replace(options, providers=(PYTHON, *options.providers))
    model, placement = read_model(source), None
    declared = describe_model(model.proto, options, find_target(options.target).name)
    contents = replace(Contents.declared(declared), operators=count_operators(model.proto))
    try:
        compilation = Compilation(model, _tried(model, options))
        contents = compilation.contents
        placement = _survey(model, compilation)
        compilation.lower("kernel")
    except CompileError as error:
        return Inspection(replace(contents, unsupported=_unsupported(model)), placement, str(error))
    return Inspection(contents, placement, None)


def _tried(model: ModelFile, options: Options) -> Options:
    """`options` without the plug-ins and partitions that fail, as a session would end up."""

    def attempt(options: Options) -> Options:
        compilation = Compilation(model, options)
        compilation.lower("kernel")
        engines.start(compilation.engines.partitions, threads=0)
        return compilation.options

    return engines.with_fallback(attempt, options) if options.plugins else options


def _unsupported(model: ModelFile) -> list[dict[str, Any]]:
    body = model.proto.graph
    try:
        nodes = needed_nodes(body.node, (value.name for value in body.output))
        found = find_unsupported(model.proto, nodes)
    except CompileError:  # the graph is malformed, as the inspection's problem says
        return []
    return [
        {
            "name": name_of(node),
            "operator": str(node.op_type),
            "domain": str(node.domain or "ai.onnx"),
            "opset": opset,
        }
        for node, opset in found
    ]


def _survey(model: ModelFile, compilation: Compilation) -> Survey:
    module = compilation.lower("optimized")
    placements = place(module, compilation.providers)
    # A node is where its arithmetic is. Failing that, its views or the host program tell.
    found: dict[str, dict[int, dict[tuple[str, str | None], None]]] = defaultdict(dict)
    for op in (op for block in tensor_blocks(module) for op in block.ops):
        if isinstance(op, graph.TensorOp):
            rank, site = (
                int(not computes(op)),
                (placements[op].provider.name, placements[op].reason),
            )
        elif isinstance(op, program.CallOp):
            rank, site = 0, (op.engine, None) if op.engine else (PYTHON, "it needs Python")
        elif isinstance(op, program.IfOp | program.WhileOp | program.BindOp | program.CheckOp):
            rank, site = 2, (HOST_PROGRAM, None)
        else:
            continue
        for node in nodes_of(op):
            found[node].setdefault(rank, {})[site] = None
    nodes = []
    for proto in all_nodes(model.proto.graph):
        ranks = found[describe(proto)]
        sites = ranks[min(ranks)] if ranks else {}
        providers = tuple(sorted({provider for provider, _ in sites}))
        refusals = compilation.engines.refusals.get(describe(proto), ()) if sites else ()
        reasons = (*refusals, *sorted({reason for _, reason in sites if reason}))
        nodes.append(NodePlacement(name_of(proto), proto.op_type, providers, reasons))
    has_device = any(each.device != HOST for each in compilation.providers)
    is_relevant = has_device or not compilation.options.plugins
    return Survey(device_share(placements) if is_relevant else None, nodes)
