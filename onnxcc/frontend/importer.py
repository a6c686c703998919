"""Imports a model by running the function of each node's operator."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import onnx
from xdsl.dialects.builtin import ModuleOp

from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.insertion import building, located, name_value
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.errors import CompileError
from onnxcc.frontend import ops, ports
from onnxcc.frontend.binding import call_operator
from onnxcc.frontend.reader import ModelFile
from onnxcc.frontend.registry import Node, find_operator

ops.load_families()


def import_model(model: ModelFile) -> ModuleOp:
    module, graph = ModuleOp([]), model.proto.graph
    importer = _Importer(model)
    importer.require_supported(graph.node)
    with building(module.body.block):
        defaults = {tensor.name: tensor for tensor in graph.initializer}
        axes = ports.AxisNames()
        for declared in graph.input:
            # Before version 4, the format listed every weight among the inputs.
            if declared.name not in defaults or model.proto.ir_version >= 4:
                tensor = defaults.pop(declared.name, None)
                default = None if tensor is None else model.array(tensor)
                importer.define(declared.name, ports.declare_input(declared, default, axes))
        for name, tensor in defaults.items():
            importer.define(name, tensors.constant(model.array(tensor)))
        for node in graph.node:
            importer.run(node)
        for declared in graph.output:
            ports.declare_output(declared, importer.lookup(declared.name))
    return module


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _describe(node: onnx.NodeProto) -> str:
    return f"{node.op_type} '{node.name or next(iter(node.output), '')}'"


class _Importer:
    def __init__(self, model: ModelFile) -> None:
        self.model = model
        self.opsets = {_domain(entry.domain): entry.version for entry in model.proto.opset_import}
        self.values: dict[str, Tensor] = {}

    def opset(self, node: onnx.NodeProto) -> int:
        return self.opsets.get(_domain(node.domain), 1)

    def require_supported(self, nodes: Iterable[onnx.NodeProto]) -> None:
        missing = {
            f"{node.op_type} (domain {node.domain or 'ai.onnx'}, opset {self.opset(node)})"
            for node in nodes
            if not find_operator(_domain(node.domain), node.op_type, self.opset(node))
        }
        if missing:
            raise CompileError(f"unsupported operators: {', '.join(sorted(missing))}")

    def define(self, name: str, value: Tensor) -> None:
        if name in self.values:
            raise CompileError(f"the value '{name}' is defined twice")
        if value.value.name_hint is None:
            name_value(value.value, str(name))  # protobuf gives bytes for text that is not UTF-8
        self.values[name] = value

    def lookup(self, name: str) -> Tensor:
        if name not in self.values:
            raise CompileError(f"nothing defines the value '{name}'")
        return self.values[name]

    def run(self, node: onnx.NodeProto) -> None:
        function = find_operator(_domain(node.domain), node.op_type, self.opset(node))
        assert function is not None
        about = Node(node.op_type, self.opset(node), tuple(map(bool, node.output)))
        try:
            inputs = [self.lookup(name) if name else None for name in node.input]
            attributes = {entry.name: self.attribute(entry) for entry in node.attribute}
            with located(_describe(node)):
                result = call_operator(function, about, inputs, attributes)
            results = result if isinstance(result, Sequence) else [result]
            if any(node.output[len(results) :]):
                raise CompileError(f"it gives {len(results)} outputs, not {len(node.output)}")
        except CompileError as error:
            raise CompileError(f"{_describe(node)}: {error}") from None
        for name, value in zip(node.output, results, strict=False):
            if name:
                self.define(name, value)

    def attribute(self, attribute: onnx.AttributeProto) -> Any:
        def plain(value: Any) -> Any:
            if isinstance(value, onnx.TensorProto):
                return self.model.array(value)
            return value.decode(errors="replace") if isinstance(value, bytes) else value

        if attribute.ref_attr_name or not attribute.type:
            raise CompileError(f"the attribute '{attribute.name}' has no value")
        value = onnx.helper.get_attribute_value(attribute)
        return [plain(item) for item in value] if isinstance(value, list) else plain(value)
