"""Writes what the options say about a model's inputs into the model, before it is imported."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import replace

import numpy as np
import onnx
from xdsl.dialects.builtin import ModuleOp

from onnxcc.dialects.dims import MAX_SIZE
from onnxcc.dialects.dtypes import Array
from onnxcc.errors import InputError
from onnxcc.frontend.importer import Delegate, import_model
from onnxcc.frontend.interface import (
    axis_name,
    declared_shape,
    overridable,
    override_sizes,
    tensor_type,
)
from onnxcc.frontend.reader import ModelFile, copy_of, element_type
from onnxcc.frontend.structure import Causes, Unsettled
from onnxcc.options import Binding, Options, Sizes
from onnxcc.runtime.conversion import converted


def import_specialized(
    model: ModelFile, options: Options, delegate: Delegate | None = None
) -> ModuleOp:
    """Import a model. If its structure depends on an input with a default, the default is bound."""
    chooses = options.fed_defaults is None
    fed = overridable(model.proto) if options.fed_defaults is None else set(options.fed_defaults)
    while True:
        try:
            proto = specialized(model.proto, options, fed)
            return import_model(replace(model, proto=proto), delegate)
        except Unsettled as error:
            causes = error.causes.values | {name for name, _ in error.causes.axes}
            if not (chooses and causes & fed):
                error.args = (f"{error}; {_advice(error.causes, model.proto.graph)}",)
                raise
            fed -= causes


def specialized(model: onnx.ModelProto, options: Options, fed: set[str]) -> onnx.ModelProto:
    proto = copy_of(model)
    graph = proto.graph
    proto.ir_version = max(proto.ir_version, 4)  # from then on, an initializer need be no input
    override_sizes(graph, options)
    inputs, sizes = {value.name: value for value in graph.input}, _NamedSizes()
    named: dict[str | None, int] = {}
    for name, shape in options.shapes:
        if name in inputs:
            sizes.fit(inputs[name], shape)
        elif name not in map(axis_name, _axes(graph)):
            raise InputError(f"the model has no input or dimension {name!r}; {_listing(graph)}")
        elif len(shape) != 1 or shape[0] is None:
            raise InputError(f"{name!r} is a dimension, and takes one size")
        else:
            sizes.learn(name, shape[0], "the option")
            named[name] = shape[0]
    for binding in options.bindings:
        array = binding.array
        if binding.name in inputs:
            array = _typed(binding, inputs[binding.name])
            declared = inputs[binding.name].type.tensor_type
            if array.size == 1 and declared.HasField("shape") and not declared.shape.dim:
                array = array.reshape(())  # as a run takes it
            sizes.fit(inputs[binding.name], array.shape)
        else:
            _disconnect(graph, binding)
        _remove(graph, "initializer", [binding.name])
        graph.initializer.append(onnx.numpy_helper.from_array(array, binding.name))
    defaults = {tensor.name for tensor in graph.initializer}
    defaults |= {tensor.values.name for tensor in graph.sparse_initializer}
    _remove(graph, "input", defaults - (fed - {binding.name for binding in options.bindings}))
    for axis in _axes(graph):
        if axis_name(axis) in named:
            axis.dim_value = named[axis_name(axis)]
        elif options.spreads_sizes and len(given := sizes.given[axis_name(axis)]) == 1:
            [axis.dim_value] = given
    if options.probe is not None:
        graph.ClearField("output")
        graph.output.add(name=options.probe)
    _require_ranks(graph, defaults)
    return proto


def _axes(graph: onnx.GraphProto) -> Iterator[onnx.TensorShapeProto.Dimension]:
    for value in graph.input:
        yield from tensor_type(value.type).shape.dim


def _remove(graph: onnx.GraphProto, part: str, names: Container[str]) -> None:
    entries = getattr(graph, part)
    for position in reversed(range(len(entries))):
        if entries[position].name in names:
            del entries[position]


def _listing(graph: onnx.GraphProto) -> str:
    return f"its inputs are {', '.join(repr(value.name) for value in graph.input) or 'none'}"


class _NamedSizes:
    """The sizes that the options give to axes of each name."""

    def __init__(self) -> None:
        self.given: dict[str | None, set[int]] = defaultdict(set)

    def learn(self, name: str | None, size: int, source: str) -> None:
        if not 0 <= size <= MAX_SIZE:
            raise InputError(f"{source} has a size of {size}, which is not from 0 to {MAX_SIZE}")
        if name is not None:
            self.given[name].add(size)

    def fit(self, declared: onnx.ValueInfoProto, shape: Sizes) -> None:
        tensor, subject = tensor_type(declared.type), f"input {declared.name!r}"
        if not tensor.elem_type:
            raise InputError(f"{subject} holds no tensors, so it takes no shape")
        if not tensor.HasField("shape"):
            tensor.shape.SetInParent()
            tensor.shape.dim.extend(onnx.TensorShapeProto.Dimension() for _ in shape)
        if len(tensor.shape.dim) != len(shape):
            raise InputError(f"{subject} must have rank {len(tensor.shape.dim)}, not {len(shape)}")
        sizes = zip(tensor.shape.dim, declared_shape(declared), shape, strict=True)
        for position, (axis, fixed, size) in enumerate(sizes):
            if size is None:
                continue
            if isinstance(fixed, int) and fixed != size:
                raise InputError(f"axis {position} of {subject} must have size {fixed}, not {size}")
            self.learn(axis_name(axis), size, subject)
            axis.dim_value = size


def _typed(binding: Binding, declared: onnx.ValueInfoProto) -> Array:
    array, subject = binding.array, f"input {declared.name!r}"
    if not declared.type.HasField("tensor_type"):
        raise InputError(f"{subject} is not a tensor, so it cannot be made a constant")
    dtype = element_type(declared.type.tensor_type.elem_type)
    if binding.converts:
        return converted(array, dtype.numpy, subject)
    if dtype.onnx == onnx.TensorProto.STRING:
        if all(isinstance(item, str) for item in array.flat):
            return array.astype(object)
    elif array.dtype == dtype.numpy:
        return array
    elif not binding.is_typed and array.dtype.kind in "biuf":
        result = dtype.convert(array)
        if dtype.is_float or np.array_equal(result.astype(dtype.widened.numpy), array):
            return result
        raise InputError(f"{subject} cannot become {dtype}: its values would change")
    raise InputError(f"{subject} must be {dtype}, but is {array.dtype}")


def _disconnect(graph: onnx.GraphProto, binding: Binding) -> None:
    """Free the name of a node's output. The node may have others, which are still needed."""
    name, taken = binding.name, {output for node in graph.node for output in node.output}
    if not (name and name in taken and binding.is_typed):
        raise InputError(f"the model has no input {name!r}; {_listing(graph)}")
    taken |= {value.name for values in (graph.input, graph.initializer) for value in values}
    unused = name
    while unused in taken:
        unused += "'"
    for node in graph.node:
        if name in node.output:
            node.output[list(node.output).index(name)] = unused


def inputs_without_rank(graph: onnx.GraphProto) -> list[str]:
    tensors = (value for value in graph.input if value.type.HasField("tensor_type"))
    return [value.name for value in tensors if not value.type.tensor_type.HasField("shape")]


def _require_ranks(graph: onnx.GraphProto, defaults: Container[str]) -> None:
    if names := [name for name in inputs_without_rank(graph) if name not in defaults]:
        problem = f"the model does not say what rank the input '{names[0]}' has"
        raise Unsettled(problem, Causes(ranks=frozenset(names)))


def _advice(causes: Causes, graph: onnx.GraphProto) -> str:
    flags = []
    for value in graph.input:
        axes = {axis for name, axis in causes.axes if name == value.name}
        word = shlex.quote(value.name)
        if value.name in causes.values:
            flags.append(f"--bind {word}=VALUE")
        elif value.name in causes.ranks:
            flags.append(f"--shape {word}=?x? (with a ? or a size for each axis)")
        elif axes:
            rank = max(len(declared_shape(value)), max(axes) + 1)
            sizes = "x".join("SIZE" if axis in axes else "?" for axis in range(rank))
            flags.append(f"--shape {word}={sizes}")
    if not flags:
        return "no option settles that"
    return f"settle it with {' '.join(flags)}, or let InferenceSession do so at run time"
