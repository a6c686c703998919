"""Finds every node that cannot be imported, before any is, so that one error lists them all."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Mapping

import onnx

from onnxcc.errors import CompileError
from onnxcc.frontend.functions import (
    FunctionKey,
    Opsets,
    call_key,
    domain_of,
    function_schema,
    local_functions,
    opsets_of,
)
from onnxcc.frontend.ordering import describe, needed_nodes, subgraphs
from onnxcc.frontend.registry import find_operator

MAX_NODES = 1_000_000
"""The most nodes in a model, with each call of its own functions counted as their body."""
NAMED_NODES = 3


def opset_for(node: onnx.NodeProto, opsets: Opsets) -> int:
    domain = domain_of(node.domain)
    return opsets.get(domain, 1 if domain else onnx.defs.onnx_opset_version())


def find_unsupported(
    model: onnx.ModelProto, nodes: Iterable[onnx.NodeProto]
) -> list[tuple[onnx.NodeProto, int]]:
    """The nodes that cannot be imported, each with its opset."""
    survey = _Survey(local_functions(model))
    if survey.count(nodes, opsets_of(model)) > MAX_NODES:
        raise CompileError(f"the model has more than the limit of {MAX_NODES} nodes")
    return survey.unsupported


def require_supported(model: onnx.ModelProto, nodes: Iterable[onnx.NodeProto]) -> None:
    if not (unsupported := find_unsupported(model, nodes)):
        return
    types = _inferred_types(model)
    groups: dict[str, list[str]] = defaultdict(list)
    for node, opset in unsupported:
        inputs = ", ".join(types.get(name, "unknown") for name in node.input if name)
        kind = f"{node.op_type}({inputs}) of domain {node.domain or 'ai.onnx'}, opset {opset}"
        groups[kind].append(describe(node).removeprefix(f"{node.op_type} "))
    lines = [
        f"  {kind}: {', '.join(names[:NAMED_NODES])}"
        + f" and {len(names) - NAMED_NODES} more" * (len(names) > NAMED_NODES)
        for kind, names in groups.items()
    ]
    raise CompileError("\n".join(["these operators are not supported:", *lines]))


class _Survey:
    def __init__(self, functions: Mapping[FunctionKey, onnx.FunctionProto]) -> None:
        self.functions = functions
        self.sizes: dict[FunctionKey, int] = {}
        self.unsupported: list[tuple[onnx.NodeProto, int]] = []

    def count(self, nodes: Iterable[onnx.NodeProto], opsets: Opsets) -> int:
        total = 0
        for node in nodes:
            total += 1
            for graph in subgraphs(node):
                inner = needed_nodes(graph.node, (value.name for value in graph.output))
                total += self.count(inner, opsets)
            key, opset = call_key(node), opset_for(node, opsets)
            if (body := self.functions.get(key)) is not None:
                if key not in self.sizes:
                    inner = needed_nodes(body.node, body.output)
                    self.sizes[key] = self.count(inner, {**opsets, **opsets_of(body)})
                total += self.sizes[key]
            elif not (find_operator(*key[:2], opset) or function_schema(node, opset)):
                self.unsupported.append((node, opset))
        return total


def _inferred_types(model: onnx.ModelProto) -> dict[str, str]:
    """The element type of each tensor, as far as ONNX can tell."""
    with contextlib.suppress(Exception):  # it only adds detail to an error
        model = onnx.shape_inference.infer_shapes(model)
    graph = model.graph
    codes = {tensor.name: tensor.data_type for tensor in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        codes.setdefault(value.name, value.type.tensor_type.elem_type)
    names = {code: name.lower() for name, code in onnx.TensorProto.DataType.items() if code}
    return {name: names[code] for name, code in codes.items() if code in names}
