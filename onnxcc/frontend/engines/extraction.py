"""Makes a valid ONNX model of some nodes of a larger one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx

from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.frontend.functions import FunctionKey, call_key, local_functions
from onnxcc.frontend.ordering import names_read, nested_nodes
from onnxcc.frontend.reader import ModelFile
from onnxcc.frontend.writer import serialized


def axis_sizes(x: Tensor) -> tuple[int | str, ...]:
    return tuple(size if isinstance(size, int) else str(size) for size in x.shape)


@dataclass(frozen=True)
class Extractor:
    model: ModelFile
    tensor: Callable[[str], Tensor]
    recipes: Mapping[str, onnx.NodeProto]
    """The nodes that compute weights from weights. Each partition gets its own copies."""

    def extract(
        self, nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]
    ) -> tuple[bytes, list[str]]:
        """The model, and the names of its inputs."""
        whole = self.model.proto
        proto = onnx.ModelProto(ir_version=whole.ir_version, producer_name="onnxcc")
        proto.opset_import.extend(whole.opset_import)
        graph, defined = proto.graph, set[str]()
        graph.name = "partition"

        def add(node: onnx.NodeProto) -> None:
            defined.update(node.output)
            for name in dict.fromkeys([*filter(None, node.input), *sorted(names_read(node))]):
                if name not in defined:
                    define(name)
            graph.node.append(node)

        def define(name: str) -> None:
            defined.add(name)
            if (known := self.tensor(name).known) is not None and known.dtype != object:
                graph.initializer.append(onnx.numpy_helper.from_array(known, name))
            elif name in self.recipes:
                add(self.recipes[name])
            else:
                graph.input.append(self._port(name))

        for node in nodes:
            add(node)
        graph.output.extend(map(self._port, outputs))
        proto.functions.extend(_called(graph.node, local_functions(whole)))
        return serialized(replace(self.model, proto=proto)), [port.name for port in graph.input]

    def _port(self, name: str) -> onnx.ValueInfoProto:
        x = self.tensor(name)
        return onnx.helper.make_tensor_value_info(name, x.dtype.onnx, axis_sizes(x))


def _called(
    nodes: Iterable[onnx.NodeProto], functions: Mapping[FunctionKey, onnx.FunctionProto]
) -> list[onnx.FunctionProto]:
    pending, keys = list(nodes) if functions else [], set()
    while pending:
        node = pending.pop()
        for key in map(call_key, [node, *nested_nodes(node)]):
            if key in functions and key not in keys:
                keys.add(key)
                pending += functions[key].node
    return [function for key, function in functions.items() if key in keys]
