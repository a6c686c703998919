"""The order in which a graph's nodes run. Files need not list them in it."""

from __future__ import annotations

import graphlib
import heapq
import itertools
from collections.abc import Container, Iterable, Iterator, Sequence

import onnx

from onnxcc.errors import CompileError


def name_of(node: onnx.NodeProto) -> str:
    return str(node.name or next(filter(None, node.output), ""))


def describe(node: onnx.NodeProto) -> str:
    return f"{node.op_type} '{name_of(node)}'"


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nested_nodes(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """The nodes of the node's subgraphs, at any depth."""
    for graph in subgraphs(node):
        yield from all_nodes(graph)


def names_read(node: onnx.NodeProto) -> set[str]:
    """The node's inputs, and the outer values that its subgraphs capture."""
    names = set(node.input)
    for graph in subgraphs(node):
        inner = {value.name for value in graph.output}.union(*map(names_read, graph.node))
        inner -= {value.name for values in (graph.input, graph.initializer) for value in values}
        names |= inner.difference(*(each.output for each in graph.node))
    return names - {""}


def needed_nodes(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[str], given: Container[str] = ()
) -> list[onnx.NodeProto]:
    """The nodes that `outputs` depend on, in topological order and otherwise as listed.

    The values named in `given` need no node.
    """
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if (first := producers.setdefault(name, position)) != position:
                both = f"{describe(nodes[first])} and {describe(node)}"
                raise CompileError(f"{both} both define the value '{name}'")

    def sources(names: Iterable[str]) -> list[int]:
        return [producers[name] for name in names if name in producers and name not in given]

    needs: dict[int, list[int]] = {}
    pending = sources(outputs)
    while pending:
        if (position := pending.pop()) not in needs:
            needs[position] = sources(names_read(nodes[position]))
            pending += needs[position]
    sorter = graphlib.TopologicalSorter(needs)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = " -> ".join(describe(nodes[position]) for position in error.args[1][:8])
        raise CompileError(f"the graph has a cycle: {cycle}") from None
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for position in sorter.get_ready():
            heapq.heappush(ready, position)
        sorter.done(position := heapq.heappop(ready))
        ordered.append(nodes[position])
    return ordered


def operators_of(model: onnx.ModelProto) -> list[str]:
    """The names of the operators in a model's graphs and functions."""
    nodes = itertools.chain(all_nodes(model.graph), *map(all_nodes, model.functions))
    return sorted({str(node.op_type) for node in nodes})


def all_nodes(body: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    """The nodes of a graph and of all its subgraphs."""
    for node in body.node:
        yield node
        yield from nested_nodes(node)
