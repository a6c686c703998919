"""Operators that are defined by a body of other nodes: the standard's, and a model's own."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any

import onnx

from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.errors import CompileError
from onnxcc.frontend.structure import unsettled
from onnxcc.frontend.values import Map, Maybe, Value

Opsets = Mapping[str, int]
FunctionKey = tuple[str, str, str]


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in owner.opset_import}


def function_schema(node: onnx.NodeProto, opset: int) -> Any:
    """The standard's schema for the node, if that gives it a body."""
    try:
        schema: Any = onnx.defs.get_schema(node.op_type, opset, domain_of(node.domain))
    except (onnx.defs.SchemaError, TypeError):  # a name that is not UTF-8 comes as bytes
        return None
    return schema if schema.has_function or schema.has_context_dependent_function else None


def standard_body(
    schema: Any, node: onnx.NodeProto, opset: int, inputs: Sequence[Value | None]
) -> onnx.FunctionProto:
    """The body for this node and these inputs, with the attributes' defaults filled in."""

    def nearest(versions: Sequence[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    def body_for(made_up: Container[Dim]) -> onnx.FunctionProto:
        if not schema.has_context_dependent_function:
            version = nearest(schema.function_opset_versions)
            return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
        serialized = schema.get_context_dependent_function_with_opset_version(
            nearest(schema.context_dependent_function_opset_versions),
            node.SerializeToString(),
            [_type_of(value, made_up).SerializeToString() for value in inputs],
        )
        return onnx.FunctionProto.FromString(serialized)

    if not (body := body_for(())).node:
        # Some bodies need a size as a number. Find out which by trying placeholder numbers.
        shapes = (x.shape for x in inputs if isinstance(x, Tensor))
        needed = list(dict.fromkeys(n for shape in shapes for n in shape if not isinstance(n, int)))
        if body_for(needed).node:
            for size in list(needed):
                fewer = [other for other in needed if other != size]
                needed = fewer if body_for(fewer).node else needed
            raise unsettled(f"the sizes {needed} must be known at compile time", sum(needed))
        raise CompileError("the standard does not define it for these inputs and attributes")
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    body.attribute_proto.extend(default for default in defaults if default.name)
    if unknown := {attribute.name for attribute in node.attribute} - set(schema.attributes):
        raise CompileError(f"it takes no attribute '{min(unknown)}'")
    return body


def _type_of(value: Value | None, made_up: Container[Dim]) -> onnx.TypeProto:
    if value is None or isinstance(value, Map):
        return onnx.TypeProto()
    if isinstance(value, Maybe):
        return onnx.helper.make_optional_type_proto(_type_of(value.value, made_up))
    if isinstance(value, Tensor):
        shape = [n if isinstance(n, int) else 2 if n in made_up else None for n in value.shape]
        return onnx.helper.make_tensor_type_proto(value.dtype.onnx, shape)
    item = onnx.helper.make_tensor_type_proto(value.dtype.onnx, None)
    return onnx.helper.make_sequence_type_proto(item)


def call_key(node: onnx.NodeProto) -> FunctionKey:
    return domain_of(node.domain), node.op_type, node.overload


def local_functions(model: onnx.ModelProto) -> dict[FunctionKey, onnx.FunctionProto]:
    return {(domain_of(f.domain), f.name, f.overload): f for f in model.functions}
