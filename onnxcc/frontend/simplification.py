"""Simplifies an ONNX model into another, with constants folded and dead nodes dropped.

A node is folded by importing it alone and evaluating the result, so it means what it does in a
compiled model.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, MutableSequence
from dataclasses import replace
from typing import Any

import onnx
from xdsl.dialects.builtin import ModuleOp

from onnxcc.dialects import program
from onnxcc.dialects.dtypes import Array, DType
from onnxcc.dialects.evaluator.modules import evaluate
from onnxcc.errors import Error
from onnxcc.frontend import interface
from onnxcc.frontend.importer import import_model
from onnxcc.frontend.ordering import names_read, needed_nodes, subgraphs
from onnxcc.frontend.reader import LARGEST_INLINE_TENSOR, ModelFile, copy_of
from onnxcc.options import Options

LARGEST_GROWTH = 1 << 22
"""A node stays if its results would have this many more elements than its operands."""
_KEPT = ("DequantizeLinear",)
"""Operators that are never folded. Runtimes recognise quantised weights by them."""
_UNFOLDABLE = (program.RandomOp, program.CallOp, program.WhileOp)
"""Ops that are not folded: random numbers vary, calls need Python, and loops may never end."""

Constants = Mapping[str, onnx.TensorProto]


def simplified(model: ModelFile, options: Options) -> ModelFile:
    """The simplified model. At level 0 nothing is folded."""
    proto = copy_of(model.proto)
    graph = proto.graph
    interface.override_sizes(graph, options)
    inputs = interface.overridable(proto) | {v.name for v in interface.required_inputs(graph)}
    _keep(graph.input, [value for value in graph.input if value.name in inputs])
    proto.ir_version = max(proto.ir_version, 4)  # from then on, an initializer need be no input
    graph.name = graph.name or "main"
    folder = _Folder(replace(model, proto=proto), folds=options.level > 0)
    folder.simplify(graph, {}, folder.fixed_shapes())
    return folder.model


class _Folder:
    def __init__(self, model: ModelFile, folds: bool) -> None:
        self.weights, self.folds = list(model.weights), folds
        self.model = replace(model, weights=self.weights)

    def simplify(
        self, graph: onnx.GraphProto, outer: Constants, known: Mapping[str, Array]
    ) -> None:
        """Simplify a graph in place. `known` has further constant results, such as fixed shapes."""
        inputs, outputs = ({value.name for value in part} for part in (graph.input, graph.output))
        own = inputs.union(*(node.output for node in graph.node))
        own |= {tensor.values.name for tensor in graph.sparse_initializer}
        constants = {name: tensor for name, tensor in outer.items() if name not in own}
        constants |= {each.name: each for each in graph.initializer if each.name not in inputs}
        nodes, folded = [], []
        for node in needed_nodes(graph.node, outputs):
            results = {name: known[name] for name in node.output if name in known}
            if results := results or self.evaluate(node, constants):
                for name, array in results.items():
                    constants[name] = self.tensor(name, array)
                    folded.append(constants[name])
            else:
                for inner in subgraphs(node):
                    self.simplify(inner, constants, {})
                nodes.append(node)
        nodes = needed_nodes(nodes, outputs)
        used = (inputs | outputs).union(*map(names_read, nodes))
        defined = {name for node in nodes for name in node.output}
        _keep(graph.node, nodes)
        _keep(graph.initializer, [t for t in (*graph.initializer, *folded) if t.name in used])
        sparse = graph.sparse_initializer
        _keep(sparse, [tensor for tensor in sparse if tensor.values.name in used])
        _keep(graph.value_info, [value for value in graph.value_info if value.name in defined])

    def fixed_shapes(self) -> dict[str, Array]:
        """The results of the main graph's Shape and Size nodes that are the same for all inputs."""
        graph = self.model.proto.graph
        nodes = needed_nodes(graph.node, (value.name for value in graph.output))
        names = [node.output[0] for node in nodes if node.op_type in ("Shape", "Size")]
        module = self.imported(nodes, graph.initializer, names, graph.input) if names else None
        return {
            op.port.data: op.value.owner.array
            for op in (module.ops if module else ())
            if isinstance(op, program.OutputOp) and _is_plain(op)
            if isinstance(op.value.owner, program.ConstantOp)
        }

    def evaluate(self, node: onnx.NodeProto, constants: Constants) -> dict[str, Array]:
        """The node's results, or nothing if it must stay. One that fails is left to the run."""
        if node.op_type in _KEPT or not all(name in constants for name in names_read(node)):
            return {}
        operands = [constants[name] for name in names_read(node)]
        module = self.imported([node], operands, filter(None, node.output))
        if module is None or any(isinstance(op, _UNFOLDABLE) for op in module.walk()):
            return {}
        ports = [op for op in module.ops if isinstance(op, program.OutputOp)]
        sizes = (math.prod(n for n in op.type.shape if isinstance(n, int)) for op in ports)
        growth = sum(sizes) - sum(math.prod(tensor.dims) for tensor in operands)
        if not all(map(_is_plain, ports)) or (growth > LARGEST_GROWTH and node.input):
            return {}
        try:
            return evaluate(module, {})
        except (Error, NotImplementedError):
            return {}

    def imported(
        self,
        nodes: Iterable[onnx.NodeProto],
        constants: Iterable[onnx.TensorProto],
        outputs: Iterable[str],
        inputs: Iterable[onnx.ValueInfoProto] = (),
    ) -> ModuleOp | None:
        if not self.folds:
            return None
        whole, results = self.model.proto, [onnx.ValueInfoProto(name=name) for name in outputs]
        part = onnx.ModelProto(
            ir_version=whole.ir_version,
            opset_import=whole.opset_import,
            functions=whole.functions,
            graph=onnx.GraphProto(node=nodes, initializer=constants, input=inputs, output=results),
        )
        try:
            return import_model(replace(self.model, proto=part))
        except Error:
            return None

    def tensor(self, name: str, array: Array) -> onnx.TensorProto:
        """An initializer for `array`. A large one is kept outside the proto, as the reader does."""
        if array.size <= LARGEST_INLINE_TENSOR:
            return onnx.numpy_helper.from_array(array, name)
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=code)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=str(len(self.weights)))
        self.weights.append(array)
        return tensor


def _is_plain(port: program.OutputOp) -> bool:
    return port.holds is program.Part.WHOLE and port.type.dtype is not DType.STRING


def _keep(field: MutableSequence[Any], entries: list[Any]) -> None:
    del field[:]
    field.extend(entries)
