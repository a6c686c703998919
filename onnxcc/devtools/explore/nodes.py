"""The model's own nodes, as the page shows them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import onnx
from xdsl.ir import Operation

from onnxcc.dialects.origins import nodes_of
from onnxcc.frontend.ordering import describe, name_of, subgraphs

_LONGEST_VALUE = 80


class Nodes:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self.records: list[dict[str, Any]] = []
        self._numbers: dict[str, list[int]] = defaultdict(list)
        for node in _walk(graph):
            self._numbers[describe(node)].append(len(self.records))
            self.records.append(
                {
                    "name": name_of(node),
                    "operator": str(node.op_type),
                    "inputs": [str(name) for name in node.input if name],
                    "outputs": [str(name) for name in node.output if name],
                    "arguments": [str(x.name) for inner in subgraphs(node) for x in inner.input],
                    "attributes": [[str(each.name), _value(each)] for each in node.attribute],
                }
            )

    def of(self, op: Operation) -> list[int]:
        """The places in `records` of the nodes whose work `op` does."""
        return [number for node in nodes_of(op) for number in self._numbers.get(node, ())]

    def outputs(self, node: str) -> list[str]:
        """The tensors that a node defines. `node` is as a location names it."""
        records = (self.records[number] for number in self._numbers.get(node, ()))
        return [name for each in records for name in (*each["outputs"], *each["arguments"])]


def _walk(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for inner in subgraphs(node):
            yield from _walk(inner)


def _value(attribute: onnx.AttributeProto) -> str:
    """An attribute as short text. For a tensor or a graph, only its kind: weights stay out."""

    def show(item: bytes | float) -> str:
        if isinstance(item, bytes):
            return item[:_LONGEST_VALUE].decode(errors="replace")
        return f"{item:g}" if isinstance(item, float) else str(item)

    match onnx.AttributeProto.AttributeType.Name(attribute.type).lower():
        case "int" | "float" | "string" as kind:
            text = show(getattr(attribute, kind[0]))
        case "ints" | "floats" | "strings" as kind:
            text = f"[{', '.join(map(show, getattr(attribute, kind)[:_LONGEST_VALUE]))}]"
        case kind:
            text = f"({kind})"
    return text if len(text) < _LONGEST_VALUE else text[: _LONGEST_VALUE - 1] + "…"
