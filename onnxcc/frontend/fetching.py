"""Makes outputs of a model's inner tensors."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from dataclasses import replace

import onnx

from onnxcc.errors import InputError
from onnxcc.frontend.ordering import describe, nested_nodes
from onnxcc.frontend.reader import ModelFile, copy_of


def with_fetched(model: ModelFile, names: Sequence[str]) -> ModelFile:
    """Append the named tensors to the model's outputs, in the order given."""
    if not names:
        return model
    proto = copy_of(model.proto)
    graph = proto.graph
    known = {name for node in graph.node for name in node.output if name}
    known |= {value.name for values in (graph.input, graph.initializer) for value in values}
    known |= {tensor.values.name for tensor in graph.sparse_initializer}
    outputs = {value.name for value in graph.output}
    for name in dict.fromkeys(names):
        if name not in known:
            raise InputError(f"cannot fetch {name!r}: {_advice(name, graph, known)}")
        if name not in outputs:
            graph.output.add(name=name)
    return replace(model, proto=proto)


def _advice(name: str, graph: onnx.GraphProto, known: set[str]) -> str:
    for node in graph.node if name else ():
        if node.name == name:
            return f"that is a node, which gives {', '.join(map(repr, node.output))}"
        if any(name in inner.output for inner in nested_nodes(node)):
            return f"it exists only inside {describe(node)}; fetch an output of that node"
    names = sorted(map(str, known), key=lambda each: (len(each), each))
    close = [each for each in names if name.lower() in each.lower()][:3]
    if close := close or difflib.get_close_matches(name, names):
        return f"the model has no such tensor; did you mean {' or '.join(map(repr, close))}?"
    return "the model has no such tensor; `onnxcc compile MODEL --emit graph` shows its names"
