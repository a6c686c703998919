"""What a model declares about its inputs and outputs, read without importing it."""

from __future__ import annotations

import onnx

from onnxcc.options import Options

_NO_NAMES = ("", "?", "-1", "None")


def overridable(model: onnx.ModelProto) -> set[str]:
    """The inputs that have a default. Before version 4, the format listed every weight as one."""
    defaults = {tensor.name for tensor in model.graph.initializer if model.ir_version >= 4}
    return {value.name for value in model.graph.input if value.name in defaults}


def required_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    defaults = {tensor.name for tensor in graph.initializer}
    defaults |= {tensor.values.name for tensor in graph.sparse_initializer}
    return [value for value in graph.input if value.name not in defaults]


def tensor_type(type_: onnx.TypeProto) -> onnx.TypeProto.Tensor:
    """The tensor type of a value, or of the tensors inside a sequence or an optional."""
    kind = type_.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return tensor_type(getattr(type_, kind).elem_type)
    return type_.tensor_type


def axis_name(axis: onnx.TensorShapeProto.Dimension) -> str | None:
    return None if axis.dim_param in _NO_NAMES else axis.dim_param


def declared_shape(value: onnx.ValueInfoProto) -> list[int | str | None]:
    return [
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else axis_name(axis)
        for axis in tensor_type(value.type).shape.dim
    ]


def override_sizes(graph: onnx.GraphProto, options: Options) -> None:
    named, denoted = dict(options.named_sizes), dict(options.denoted_sizes)
    for value in graph.input:
        for axis in value.type.tensor_type.shape.dim:
            size = named.get(axis.dim_param, denoted.get(axis.denotation.lower()))
            if size is not None and not (axis.HasField("dim_value") and axis.dim_value >= 0):
                axis.dim_value = size


def type_name(type_: onnx.TypeProto) -> str:
    """The type's name as ONNX Runtime spells it, such as `seq(tensor(float))`."""
    match type_.WhichOneof("value"):
        case "sequence_type":
            return f"seq({type_name(type_.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({type_name(type_.optional_type.elem_type)})"
        case "map_type":
            key, value = type_.map_type.key_type, type_.map_type.value_type
            return f"map({_element_name(key)},{type_name(value)})"
    return f"tensor({_element_name(type_.tensor_type.elem_type)})"


def _element_name(code: int) -> str:
    names = onnx.TensorProto.DataType
    return str(names.Name(code if code in names.values() else 0)).lower()
