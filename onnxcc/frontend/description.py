"""Reads a model's metadata and declared ports, for the record that its library carries."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import onnx
from xdsl.dialects.builtin import ModuleOp

import onnxcc
from onnxcc.dialects import dims
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.program import InputOp, OutputOp, Part, PortOp
from onnxcc.frontend import interface
from onnxcc.frontend.ordering import all_nodes
from onnxcc.frontend.reader import copy_of
from onnxcc.options import Options
from onnxcc.runtime.description import Declared, Description

NO_VERSION = 2**63 - 1
"""The version that ONNX Runtime reports for a model without one."""


def describe_model(model: onnx.ModelProto, options: Options, target: str) -> Description:
    graph, defaults = model.graph, interface.overridable(model)
    ports = onnx.GraphProto(input=graph.input)
    interface.override_sizes(ports, options)
    metadata = {
        "custom_metadata_map": {_text(p.key): _text(p.value) for p in model.metadata_props},
        "description": _text(model.doc_string),
        "domain": _text(model.domain),
        "graph_description": _text(graph.doc_string),
        "graph_name": _text(graph.name),
        "producer_name": _text(model.producer_name),
        "version": model.model_version if model.HasField("model_version") else NO_VERSION,
    }
    required = {value.name for value in interface.required_inputs(graph)}
    return Description(
        metadata,
        _declared(value for value in ports.input if value.name in required),
        _declared(value for value in ports.input if value.name in defaults),
        _declared(graph.output),
        onnxcc.__version__,
        target,
    )


def with_inferred_axes(description: Description, module: ModuleOp) -> Description:
    """Name each unnamed output axis after an input axis of the same size."""
    whole = [op for op in module.ops if isinstance(op, PortOp) and op.holds is Part.WHOLE]
    names: dict[Dim, str] = {
        dims.hinted(size): name
        for op in whole
        if isinstance(op, InputOp)
        for size, name in zip(op.type.shape, op.axes.data, strict=True)
        if name and not isinstance(size, int)
    }
    found = {op.port.data: op.type.shape for op in whole if isinstance(op, OutputOp)}

    def inferred(port: Declared) -> Declared:
        name, type_, shape = port
        if (sizes := found.get(name)) is None:
            return port
        pairs = zip(sizes, shape if len(shape) == len(sizes) else [None] * len(sizes), strict=True)
        return (
            name,
            type_,
            [names.get(dims.hinted(size)) if own is None else own for size, own in pairs],
        )

    return replace(description, outputs=list(map(inferred, description.outputs)))


def with_standard_sizes(
    description: Description, model: onnx.ModelProto, options: Options
) -> Description:
    """Give each named output axis the size that ONNX's own shape inference finds, if it does."""
    interface.override_sizes((model := copy_of(model)).graph, options)
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        model = onnx.shape_inference.infer_shapes(model)
    found = {name: shape for name, _, shape in _declared(model.graph.output)}

    def sized(name: str, shape: list[int | str | None]) -> list[int | str | None]:
        if len(sizes := found.get(name, [])) != len(shape):
            return shape
        return [new if isinstance(new, int) else old for old, new in zip(shape, sizes, strict=True)]

    outputs = [(name, type_, sized(name, shape)) for name, type_, shape in description.outputs]
    return replace(description, outputs=outputs)


def count_operators(model: onnx.ModelProto) -> dict[str, int]:
    """The number of nodes of each operator, the commonest first."""
    return dict(Counter(_text(node.op_type) for node in all_nodes(model.graph)).most_common())


def _text(text: str | bytes) -> str:
    """Protobuf gives bytes for text that is not UTF-8."""
    return text.decode(errors="replace") if isinstance(text, bytes) else text


def _declared(values: Iterable[onnx.ValueInfoProto]) -> list[Declared]:
    """The ports as declared. Even a name like "?" is kept, since programs test for a string."""

    def size(axis: onnx.TensorShapeProto.Dimension) -> int | str | None:
        if axis.HasField("dim_value"):
            return axis.dim_value if axis.dim_value >= 0 else None
        return _text(axis.dim_param) or None

    def shape(type_: onnx.TypeProto) -> list[int | str | None]:
        inner = type_.optional_type.elem_type if type_.HasField("optional_type") else type_
        return [size(axis) for axis in inner.tensor_type.shape.dim]

    return [(_text(each.name), interface.type_name(each.type), shape(each.type)) for each in values]
