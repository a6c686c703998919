"""A model with its inputs, and the smaller ones that can be cut out of it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import onnx

from onnxcc.frontend.ordering import names_read, needed_nodes
from onnxcc.frontend.reader import ModelFile, copy_of

Values: TypeAlias = Mapping[str, Any]
Shapes: TypeAlias = Mapping[str, Sequence[int | str | None]]


@dataclass(frozen=True)
class Case:
    model: ModelFile
    inputs: Values

    @property
    def graph(self) -> onnx.GraphProto:
        return self.model.proto.graph

    @property
    def outputs(self) -> list[str]:
        return [value.name for value in self.graph.output]

    @cached_property
    def nodes(self) -> list[onnx.NodeProto]:
        """The nodes that the outputs need, in the order in which they run."""
        return needed_nodes(self.graph.node, self.outputs)

    @cached_property
    def steps(self) -> list[onnx.NodeProto]:
        """The `nodes` that depend on an input, if any does. The others only make weights."""
        return downstream(self.nodes, self.inputs) or self.nodes

    def with_proto(self, proto: onnx.ModelProto, inputs: Values | None = None) -> Case:
        return Case(replace(self.model, proto=proto), self.inputs if inputs is None else inputs)

    def cut(
        self, outputs: Iterable[str], given: Values | None = None, shapes: Shapes | None = None
    ) -> Case:
        """The part of the case that computes `outputs` from the inputs and the tensors in `given`.

        The given tensors become inputs, with the sizes in `shapes` where that has them.
        """
        outputs, given = list(dict.fromkeys(outputs)), given or {}
        nodes = needed_nodes(self.graph.node, outputs, given)
        used = set(outputs).union(*map(names_read, nodes))
        used -= {name for node in nodes for name in node.output}
        declared = {value.name: value for value in self.graph.output}
        graph = onnx.GraphProto(
            name=self.graph.name or "graph",
            node=nodes,
            input=[value for value in self.graph.input if value.name in used],
            output=[declared.get(name, onnx.ValueInfoProto(name=name)) for name in outputs],
            initializer=[tensor for tensor in self.graph.initializer if tensor.name in used],
            sparse_initializer=[t for t in self.graph.sparse_initializer if t.values.name in used],
        )
        inputs = {name: value for name, value in self.inputs.items() if name in used}
        for name in filter(used.__contains__, given):
            graph.input.append(declare(name, given[name], (shapes or {}).get(name)))
            inputs[name] = given[name]
        proto = copy_of(self.model.proto)
        proto.graph.CopyFrom(graph)
        return self.with_proto(proto, inputs)

    def declaring(self, outputs: Values) -> Case:
        """The case with a type for each output that has none, as ONNX's checker demands."""
        proto = copy_of(self.model.proto)
        for value in proto.graph.output:
            if not value.HasField("type") and isinstance(array := outputs[value.name], np.ndarray):
                value.CopyFrom(declare(value.name, array, [None] * array.ndim))
        return self.with_proto(proto)

    def freezing(self, names: Iterable[str]) -> Case:
        """The case with initializers in place of the named inputs."""
        proto, frozen = copy_of(self.model.proto), set(names) & self.inputs.keys()
        proto.graph.ClearField("input")
        proto.graph.input.extend(value for value in self.graph.input if value.name not in frozen)
        for name in sorted(frozen):
            proto.graph.initializer.append(onnx.numpy_helper.from_array(self.inputs[name], name))
        return self.with_proto(proto, {k: v for k, v in self.inputs.items() if k not in frozen})


def declare(
    name: str, array: np.ndarray[Any, Any], shape: Sequence[int | str | None] | None = None
) -> onnx.ValueInfoProto:
    element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnx.helper.make_tensor_value_info(name, element, shape or array.shape)


def results(nodes: Iterable[onnx.NodeProto]) -> list[str]:
    return [name for node in nodes for name in node.output if name]


def downstream(nodes: Sequence[onnx.NodeProto], names: Iterable[str]) -> list[onnx.NodeProto]:
    """The `nodes`, which are in order, that depend on a tensor in `names`."""
    reached, found = set(names), []
    for node in nodes:
        if not reached.isdisjoint(names_read(node)):
            reached.update(node.output)
            found.append(node)
    return found
