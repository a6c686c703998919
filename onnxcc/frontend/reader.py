"""Reads a model, and takes its weights out, so that what remains is cheap to copy and to change."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx

from onnxcc.cache.snapshots import Snapshot
from onnxcc.dialects.dtypes import Array
from onnxcc.dialects.weights import Trace, Weights
from onnxcc.errors import CompileError
from onnxcc.frontend import arrays, nesting
from onnxcc.frontend.arrays import element_type as element_type
from onnxcc.frontend.formats import parse_model, require_readable
from onnxcc.frontend.replacements import vacate
from onnxcc.frontend.wire import OWN_BYTES, without_weights
from onnxcc.system.locations import is_nameless, locate, may_have_external_data
from onnxcc.system.model_files import refuse_oversize
from onnxcc.system.stamps import Stamp, stamp_of

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto

LARGEST_INLINE_TENSOR = 1024
_EXTERNAL = onnx.TensorProto.EXTERNAL
_DATA_FIELDS = ("raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data")
_ATTRIBUTE_TYPES = {
    "f": onnx.AttributeProto.FLOAT,
    "i": onnx.AttributeProto.INT,
    "s": onnx.AttributeProto.STRING,
    "t": onnx.AttributeProto.TENSOR,
    "g": onnx.AttributeProto.GRAPH,
    "floats": onnx.AttributeProto.FLOATS,
    "ints": onnx.AttributeProto.INTS,
    "strings": onnx.AttributeProto.STRINGS,
}


@dataclass(frozen=True)
class ModelFile:
    proto: onnx.ModelProto
    """A private copy. A large tensor is marked as external, with its index in `weights`."""
    weights: Sequence[Array]
    external_data: Sequence[str]
    """The files that weights were read from, as the model names them."""
    paths: Sequence[Path]
    """Every file that was read, the model's own included."""
    is_private: bool
    """Whether the model came from no file on a disk, so that its weights must not reach one."""
    mapped: Mapping[Path, Stamp]
    """The files that `weights` are views of, as they were when they were mapped."""
    trace: Trace | None = None
    """If set, `weights` are its parameters."""

    def detached(self) -> ModelFile:
        """A copy that later writes to the files do not reach."""
        weights = [each.copy() for each in self.weights] if self.mapped else self.weights
        return replace(self, weights=weights, mapped={})

    def array(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
        if isinstance(tensor, onnx.SparseTensorProto):
            values, indices = self.array(tensor.values), self.array(tensor.indices)
            with arrays.reading(tensor.values):
                return arrays.densify(values, indices, tensor.dims)
        if tensor.data_location == _EXTERNAL:
            traced = self.parameter(tensor)
            return traced.array if traced else self.weights[int(tensor.external_data[0].value)]
        with arrays.reading(tensor):
            return arrays.decode(tensor)

    def parameter(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Weights | None:
        """The tensor's values, if they are traced."""
        if self.trace and isinstance(tensor, onnx.TensorProto) and tensor.data_location:
            return self.trace.parameter(int(tensor.external_data[0].value))
        return None


def read_model(source: ModelSource | Snapshot) -> ModelFile:
    path = Path(source) if isinstance(source, str | os.PathLike) else None

    def find(location: str) -> Path | bytes:
        if isinstance(source, Snapshot):
            return source.data(location).source
        return locate(path, location)

    def parsed(data: bytes, name: str) -> onnx.ModelProto:
        refuse_oversize(data, name)
        external.files[OWN_BYTES] = np.frombuffer(data, np.uint8)
        return parse_model(without_weights(data), name)

    weights = _Weights(external := arrays.ExternalData(find))
    if isinstance(source, Snapshot):
        held, name = source.model.source, str(source.path or "the model")
        proto = parsed(_read_file(held) if isinstance(held, Path) else held, name)
        initializers = None
    elif isinstance(source, onnx.ModelProto):
        require_readable(source, "the model")
        proto, initializers = _without_initializers(source), source.graph.initializer
    elif isinstance(source, bytes):
        proto, initializers = parsed(source, "the model"), None
    elif path is not None:
        proto, initializers = parsed(_read_file(path), str(path)), None
    else:
        raise TypeError(f"a model is a path, bytes or a ModelProto, not {type(source).__name__}")
    nesting.admit(proto)
    _keep_last_initializers(proto.graph)
    replaced = vacate(proto.graph, source.replacements) if isinstance(source, Snapshot) else []
    for tensor, is_weight in tensors_in(proto):
        weights.take(tensor, is_weight)
    for tensor, array in replaced:
        tensor.dims.extend(array.shape)
        weights.put(tensor, array, is_large=array.size > LARGEST_INLINE_TENSOR)
    for original in initializers or ():
        tensor = onnx.TensorProto()
        tensor.CopyFrom(original)
        weights.take(tensor, is_weight=True)
        proto.graph.initializer.append(tensor)
    _keep_last_initializers(proto.graph)
    # Protobuf frees nothing of a message until all of it goes.
    locations = [location for location in external.files if location != OWN_BYTES]
    if isinstance(source, Snapshot):
        paths, private = source.paths, source.is_private
    else:
        paths = [path.absolute(), *(locate(path, each) for each in locations)] if path else []
        private = is_private(source)
    return ModelFile(copy_of(proto), weights.arrays, locations, paths, private, external.mapped)


def input_paths(source: ModelSource | ModelFile) -> list[Path]:
    """The files that reading the model would read. A fault in it is left for that to report."""
    if isinstance(source, ModelFile):
        return list(source.paths)
    if not isinstance(source, str | os.PathLike):
        return []
    if may_have_external_data(path := Path(source)):
        with contextlib.suppress(CompileError):
            return list(read_model(path).paths)
    return [path]


def is_private(source: ModelSource | ModelFile) -> bool:
    """As `ModelFile.is_private`, for a model that may not have been read yet."""
    if isinstance(source, str | os.PathLike):
        return os.path.exists(source) and is_nameless(Path(source))
    return not isinstance(source, ModelFile) or source.is_private


def require_unchanged(mapped: Mapping[Path, Stamp]) -> None:
    """Refuses weights that were rewritten in place. A replaced file's mapping keeps the old one."""
    for path, (device, inode, *before, _) in mapped.items():
        with contextlib.suppress(OSError):
            if (now := stamp_of(path))[:2] == (device, inode) and list(now[2:-1]) != before:
                raise CompileError(f"{path.resolve()} changed while the model was being compiled")


def copy_of(proto: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    return copy


def _read_file(path: Path) -> bytes:
    try:
        if path.is_char_device() or path.is_block_device():
            raise CompileError(f"{path} is a device, not an ONNX model")
        if path.is_dir():
            advice = "a language model's goes to onnxcc.LanguageModel or `onnxcc compile`"
            raise CompileError(f"{path} is a folder, not an ONNX file: {advice}")
        refuse_oversize(path, str(path))
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise CompileError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


def _without_initializers(model: onnx.ModelProto) -> onnx.ModelProto:
    if not model.HasField("graph"):
        raise CompileError("the model has no graph")
    copy = onnx.ModelProto()
    copy.graph.SetInParent()
    for source, destination in ((model, copy), (model.graph, copy.graph)):
        for field, value in source.ListFields():
            if field.message_type is None:
                # Protobuf gives bytes for text that is not UTF-8, and does not take them back.
                text = value.decode(errors="replace") if isinstance(value, bytes) else value
                setattr(destination, field.name, text)
            elif field.name not in ("graph", "initializer", "training_info"):
                getattr(destination, field.name).extend(value)
    return copy


def _keep_last_initializers(graph: onnx.GraphProto) -> None:
    """Keep the last of the initializers that share a name, as ONNX Runtime does."""
    last = {tensor.name: position for position, tensor in enumerate(graph.initializer)}
    for position in reversed(range(len(graph.initializer))):
        if last[graph.initializer[position].name] != position:
            del graph.initializer[position]


Found: TypeAlias = Iterator[tuple[onnx.TensorProto, bool]]


def tensors_in(proto: onnx.ModelProto) -> Found:
    """Each tensor, and whether it is a weight. Repairs the defects that ONNX Runtime tolerates."""
    yield from _in_graph(proto.graph)
    for function in proto.functions:
        yield from _in_nodes(function.node)
        yield from _in_attributes(function.attribute_proto, is_weight=False)


def _in_graph(graph: onnx.GraphProto) -> Found:
    _keep_last_initializers(graph)
    for tensor in (*graph.initializer, *_parts(graph.sparse_initializer)):
        yield tensor, True
    yield from _in_nodes(graph.node)


def _in_nodes(nodes: Iterable[onnx.NodeProto]) -> Found:
    for node in nodes:
        yield from _in_attributes(node.attribute, is_weight=node.op_type == "Constant")


def _in_attributes(attributes: Iterable[onnx.AttributeProto], is_weight: bool) -> Found:
    for attribute in attributes:
        for field, value in attribute.ListFields():
            if not attribute.type and field.name in _ATTRIBUTE_TYPES:
                attribute.type = _ATTRIBUTE_TYPES[field.name]
            if field.message_type is None:
                continue
            for item in value if field.name.endswith("s") else [value]:
                if isinstance(item, onnx.GraphProto):
                    yield from _in_graph(item)
                elif isinstance(item, onnx.TensorProto):
                    yield item, is_weight
                elif isinstance(item, onnx.SparseTensorProto):
                    yield from ((part, is_weight) for part in _parts([item]))


def refer_to(tensor: onnx.TensorProto, number: int) -> None:
    """Replace the tensor's data by an index into `ModelFile.weights`."""
    _clear(tensor)
    tensor.data_location = _EXTERNAL
    tensor.external_data.add(key="location", value=str(number))


def _clear(tensor: onnx.TensorProto) -> None:
    for field in (*_DATA_FIELDS, "external_data", "data_location"):
        tensor.ClearField(field)


class _Weights:
    def __init__(self, external: arrays.ExternalData) -> None:
        self.external = external
        self.arrays: list[Array] = []

    def take(self, tensor: onnx.TensorProto, is_weight: bool) -> None:
        """Move a large weight into `arrays`, and inline any other tensor's external data."""
        is_large = is_weight and math.prod(tensor.dims[:64]) > LARGEST_INLINE_TENSOR
        is_external = tensor.data_location == _EXTERNAL
        if not is_external and (not is_large or tensor.data_type == onnx.TensorProto.STRING):
            return
        with arrays.reading(tensor):
            array = self.external.decode(tensor) if is_external else arrays.decode(tensor)
        self.put(tensor, array, is_large)

    def put(self, tensor: onnx.TensorProto, array: Array, is_large: bool) -> None:
        if is_large:
            refer_to(tensor, len(self.arrays))
            self.arrays.append(array)
        else:
            _clear(tensor)
            tensor.raw_data = onnx.numpy_helper.from_array(array).raw_data


def _parts(tensors: Iterable[onnx.SparseTensorProto]) -> Iterator[onnx.TensorProto]:
    for tensor in tensors:
        yield from (tensor.values, tensor.indices)
