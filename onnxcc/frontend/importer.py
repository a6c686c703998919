"""Imports a model by running the function of each node's operator."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
from xdsl.dialects.builtin import ModuleOp

from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.insertion import building, located
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import MAX_SIZE
from onnxcc.dialects.names import name_value
from onnxcc.dialects.weights import Weights
from onnxcc.errors import CompileError
from onnxcc.frontend import ops, ports, strings
from onnxcc.frontend.binding import call_operator, takes_unranked
from onnxcc.frontend.forking import Forks
from onnxcc.frontend.functions import (
    FunctionKey,
    Opsets,
    call_key,
    domain_of,
    function_schema,
    local_functions,
    opsets_of,
    standard_body,
)
from onnxcc.frontend.guesses import with_guesses
from onnxcc.frontend.ops.optimizers import give_gradients_bodies
from onnxcc.frontend.ordering import describe, needed_nodes
from onnxcc.frontend.reader import ModelFile
from onnxcc.frontend.registry import Node, Subgraph, find_operator
from onnxcc.frontend.structure import Unsettled
from onnxcc.frontend.support import opset_for, require_supported
from onnxcc.frontend.values import Value

ops.load_families()

OLDEST_OPSET = 7
_GRADIENTS = ("Gradient", "Gradients")
_MALFORMED = (ArithmeticError, LookupError, TypeError, ValueError)
"""The errors that an operator's function raises when a node's inputs and attributes conflict."""


Delegate = Callable[["Scope", Sequence[onnx.NodeProto]], None]
"""Imports the nodes of the main graph, in place of `Scope.run_all`."""


def import_model(model: ModelFile, delegate: Delegate | None = None) -> ModuleOp:
    proto = _upgraded(model.proto)
    give_gradients_bodies(proto.graph)
    return with_guesses(lambda: _import(replace(model, proto=proto), delegate))


def _import(model: ModelFile, delegate: Delegate | None) -> ModuleOp:
    module, proto, graph = ModuleOp([]), model.proto, model.proto.graph
    wanted = [value.name for value in graph.output]
    nodes = needed_nodes(graph.node, wanted)
    if delegate is None:
        require_supported(proto, nodes)
    scope = Scope(model, local_functions(proto), opsets_of(proto))
    with building(module.body.block):
        defaults = {tensor.name: tensor for tensor in graph.initializer}
        # In training, labels that do not match their batch are a mistake, and must not broadcast.
        axes = ports.AxisNames(tied=any(node.op_type in _GRADIENTS for node in nodes))
        for declared in graph.input:
            # Before version 4, the format listed every weight among the inputs.
            if declared.name not in defaults or proto.ir_version >= 4:
                tensor = defaults.get(declared.name)
                default = None if tensor is None else strings.interned(model.array(tensor))
                scope.define(declared.name, ports.declare_input(declared, default, axes))
        scope.define_initializers(graph)
        with scope.naming_tensors():
            if delegate is None:
                scope.run_all(nodes, wanted)
            else:
                delegate(scope, nodes)
        for declared in graph.output:
            ports.declare_output(declared, scope.lookup(declared.name))
        strings.declare_constants(module)
    return module


def _upgraded(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Convert an old opset. If that fails, operators that have changed refuse old attributes."""
    if opsets_of(proto).get("", OLDEST_OPSET) < OLDEST_OPSET:
        with contextlib.suppress(RuntimeError, ValueError, onnx.version_converter.ConvertError):
            return onnx.version_converter.convert_version(proto, OLDEST_OPSET)
    return proto


@dataclass(frozen=True)
class Scope:
    """The names of one graph or one call of a function."""

    model: ModelFile
    functions: Mapping[FunctionKey, onnx.FunctionProto]
    opsets: Opsets
    values: ChainMap[str, Value | None] = field(default_factory=ChainMap)
    """The value of each name. A function's input that its caller omitted is None."""
    arguments: Mapping[str, tuple[onnx.AttributeProto, Scope]] | None = None
    """The attributes of the function's caller, each with the scope that its subgraphs see."""
    caller: str | None = None
    """The node whose standard body this scope expands. Errors name it instead of an inner node."""

    def define(self, name: str, value: Value) -> None:
        if name in self.values.maps[0]:
            raise CompileError(f"the value '{name}' is defined twice")
        for size in value.shape if isinstance(value, Tensor) else ():
            if isinstance(size, int) and size > MAX_SIZE:
                raise CompileError(f"'{name}' has an axis of {size}, and the limit is {MAX_SIZE}")
        if isinstance(value, Tensor) and value.value.name_hint is None:
            name_value(value.value, str(name))  # protobuf gives bytes for text that is not UTF-8
        self.values[name] = value

    def define_initializers(self, graph: onnx.GraphProto) -> None:
        named: list[tuple[str, onnx.TensorProto | onnx.SparseTensorProto]] = []
        named += ((tensor.name, tensor) for tensor in graph.initializer)
        named += ((tensor.values.name, tensor) for tensor in graph.sparse_initializer)
        for name, tensor in named:
            if name not in self.values.maps[0]:
                self.define(name, self.constant(tensor))

    def constant(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Tensor:
        traced = self.model.parameter(tensor)
        return tensors.holding(traced or Weights(strings.interned(self.model.array(tensor))))

    def lookup(self, name: str) -> Value:
        if (value := self.values.get(name)) is None:
            raise CompileError(f"nothing defines the value '{name}'")
        return value

    @contextlib.contextmanager
    def naming_tensors(self) -> Iterator[None]:
        """Tell an `Unsettled` the name of the tensor that it needs."""
        try:
            yield
        except Unsettled as error:
            names = ((v.value, k) for k, v in self.values.items() if isinstance(v, Tensor))
            error.tensor = next((name for v, name in names if v is error.value), error.tensor)
            raise

    def run_all(
        self, nodes: Sequence[onnx.NodeProto], wanted: Collection[str] | None = None
    ) -> None:
        """Import the nodes.

        Only the `wanted` results, by default all, need be defined afterwards.
        """
        Forks(self, nodes, wanted).run()

    def needs_rank(self, node: onnx.NodeProto, position: int) -> bool:
        """Whether the node must be imported once for each rank that this input may have."""
        if call_key(node) in self.functions:
            return False
        function = find_operator(domain_of(node.domain), node.op_type, opset_for(node, self.opsets))
        return function is None or not takes_unranked(function, position)

    def run(self, node: onnx.NodeProto) -> None:
        try:
            with located(self.caller or describe(node)):
                self._run(node)
        except CompileError as error:
            if self.caller is None:
                error.args = (f"{describe(node)}: {error}",)
            raise
        except _MALFORMED as error:
            problem = f"its inputs and attributes do not fit together ({error})"
            raise CompileError(f"{describe(node)}: {problem}") from error

    def _run(self, node: onnx.NodeProto) -> None:
        absent = {name for name in node.input if not name or self.values.get(name, True) is None}
        inputs = [None if name in absent else self.lookup(name) for name in node.input]
        attributes = self.resolve(node)
        opset = opset_for(node, self.opsets)
        results: Sequence[Value | None]
        if (body := self.functions.get(call_key(node))) is not None:
            results = self.call(body, node, inputs, attributes, self.caller)
        elif function := find_operator(domain_of(node.domain), node.op_type, opset):
            about = Node(node.op_type, opset, tuple(map(bool, node.output)))
            plain = {name: scope.plain(given) for name, (given, scope) in attributes.items()}
            result = call_operator(function, about, inputs, plain)
            results = result if isinstance(result, Sequence) else [result]
        elif schema := function_schema(node, opset):
            body = standard_body(schema, _resolved(node, inputs, attributes), opset, inputs)
            results = self.call(body, node, inputs, attributes, self.caller or describe(node))
        else:
            raise CompileError(f"it needs {node.op_type} of opset {opset}, which is not supported")
        for position, name in enumerate(node.output):
            value = results[position] if position < len(results) else None
            if name and value is None:
                raise CompileError(f"it has no output number {position + 1}")
            if name and value is not None:
                self.define(name, value)

    def resolve(self, node: onnx.NodeProto) -> dict[str, tuple[onnx.AttributeProto, Scope]]:
        """The node's attributes. One may refer to an attribute of the function's caller."""
        for given in node.attribute if self.arguments is None else ():
            if given.ref_attr_name:
                raise CompileError(f"the attribute '{given.name}' has no value outside a function")
        arguments = self.arguments or {}
        return {
            given.name: arguments[given.ref_attr_name] if given.ref_attr_name else (given, self)
            for given in node.attribute
            if not given.ref_attr_name or given.ref_attr_name in arguments
        }

    def call(
        self,
        body: onnx.FunctionProto,
        node: onnx.NodeProto,
        inputs: Sequence[Value | None],
        attributes: Mapping[str, tuple[onnx.AttributeProto, Scope]],
        caller: str | None,
    ) -> list[Value | None]:
        if len(inputs) > len(body.input):
            raise CompileError(f"it takes {len(body.input)} inputs, not {len(inputs)}")
        values = dict.fromkeys(body.input) | dict(zip(body.input, inputs, strict=False))
        arguments = {given.name: (given, self) for given in body.attribute_proto} | dict(attributes)
        opsets = {**self.opsets, **opsets_of(body)}
        scope = Scope(self.model, self.functions, opsets, ChainMap(values), arguments, caller)
        wanted = [
            inner if outer else "" for inner, outer in zip(body.output, node.output, strict=False)
        ]
        scope.run_all(needed_nodes(body.node, wanted), wanted)
        return [scope.lookup(name) if name else None for name in wanted]

    def subgraph(self, graph: onnx.GraphProto) -> Subgraph:
        wanted = [value.name for value in graph.output]
        nodes = needed_nodes(graph.node, wanted)

        def build(*arguments: Value) -> list[Value]:
            if not len(graph.input) - len(graph.initializer) <= len(arguments) <= len(graph.input):
                raise CompileError(
                    f"its graph takes {len(graph.input)} inputs, not {len(arguments)}"
                )
            scope = replace(self, values=self.values.new_child())
            for declared, value in zip(graph.input, arguments, strict=False):
                scope.define(declared.name, value)
            scope.define_initializers(graph)
            scope.run_all(nodes, wanted)
            return [scope.lookup(name) for name in wanted]

        return Subgraph(graph, build)

    def plain(self, attribute: onnx.AttributeProto) -> Any:
        def convert(value: Any) -> Any:
            if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
                if self.model.parameter(value):
                    return self.constant(value)
                return strings.interned(self.model.array(value))
            if isinstance(value, onnx.GraphProto):
                return self.subgraph(value)
            return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value

        if not attribute.type:
            raise CompileError(f"the attribute '{attribute.name}' has no value")
        value = onnx.helper.get_attribute_value(attribute)
        return [convert(item) for item in value] if isinstance(value, list) else convert(value)


def _resolved(
    node: onnx.NodeProto,
    inputs: Sequence[Value | None],
    attributes: Mapping[str, tuple[onnx.AttributeProto, Scope]],
) -> onnx.NodeProto:
    """`node` as it would stand outside any function."""
    names = [
        name if value is not None else "" for name, value in zip(node.input, inputs, strict=True)
    ]
    copy = onnx.helper.make_node(node.op_type, names, node.output, domain=node.domain)
    for name, (attribute, _) in attributes.items():
        copy.attribute.append(attribute)
        copy.attribute[-1].name = name
    return copy
