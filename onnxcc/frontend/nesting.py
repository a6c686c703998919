"""The limits on calls of functions, which are checked before the importer recurses into them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import onnx

from onnxcc.errors import CompileError
from onnxcc.frontend.functions import FunctionKey, call_key, local_functions
from onnxcc.frontend.ordering import describe, subgraphs
from onnxcc.system.recursion import make_room

MAX_CALLS = 100
"""The longest chain of calls of a model's own functions, as in ONNX Runtime."""
MAX_INLINED_SUBGRAPHS = 256
"""The deepest nesting of subgraphs, with each call counted as its function's body."""


def admit(model: onnx.ModelProto) -> None:
    """Refuse calls that nest too deeply or without end, and let Python recurse through the rest."""
    depth = _Depths(local_functions(model)).of_nodes(model.graph.node, 0)
    make_room(depth.calls + depth.subgraphs)


class _Depth(NamedTuple):
    calls: int = 0
    subgraphs: int = 0

    def around(self, inner: _Depth) -> _Depth:
        total = _Depth(self.calls + inner.calls, self.subgraphs + inner.subgraphs)
        if total.calls > MAX_CALLS:
            raise CompileError(f"calls of functions nest deeper than the limit of {MAX_CALLS}")
        if total.subgraphs > MAX_INLINED_SUBGRAPHS:
            raise CompileError(
                "subgraphs nest, through calls of functions, deeper than the limit of "
                f"{MAX_INLINED_SUBGRAPHS}"
            )
        return total


class _Depths:
    """Measures each function once. `above` is the number of subgraphs around the nodes."""

    def __init__(self, functions: Mapping[FunctionKey, onnx.FunctionProto]) -> None:
        self.functions = functions
        self.known: dict[FunctionKey, _Depth] = {}
        self.callers: list[FunctionKey] = []

    def of_nodes(self, nodes: Iterable[onnx.NodeProto], above: int) -> _Depth:
        here = _Depth(len(self.callers)).around(_Depth(subgraphs=above))
        make_room(sum(here))
        return _deepest([self.of_node(node, above) for node in nodes])

    def of_node(self, node: onnx.NodeProto, above: int) -> _Depth:
        inner = self.of_graphs(subgraphs(node), above)
        if (key := call_key(node)) not in self.functions:
            return inner
        if key in self.callers:
            raise CompileError(f"{describe(node)}: the function {node.op_type} calls itself")
        if key not in self.known:
            self.callers.append(key)
            body = self.functions[key]
            defaults = self.of_graphs((each.g for each in body.attribute_proto), above)
            self.known[key] = self.of_nodes(body.node, above).around(defaults).around(_Depth(1))
            self.callers.pop()
        return self.known[key].around(inner)  # the body may run a graph that it is given anywhere

    def of_graphs(self, graphs: Iterable[onnx.GraphProto], above: int) -> _Depth:
        depths = [self.of_nodes(graph.node, above + 1) for graph in graphs if graph.output]
        return _Depth(subgraphs=len(depths[:1])).around(_deepest(depths))


def _deepest(depths: list[_Depth]) -> _Depth:
    return _Depth(*map(max, zip(*depths, strict=True)))
