"""Writes a model, with the weights that the reader took out of it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx
from google.protobuf.message import Message

from onnxcc.cache.files import install
from onnxcc.cache.workspaces import workspace
from onnxcc.errors import CompileError
from onnxcc.frontend.reader import ModelFile, copy_of, input_paths
from onnxcc.system.outputs import is_among, not_own, require_no_input

LARGEST_SINGLE_FILE = 2**31 - 2**26
"""The most bytes of weights in one file. Protobuf writes no more than 2 GiB."""
_ALIGNMENT = 4096
_EXTERNAL = onnx.TensorProto.EXTERNAL


def write_model(model: ModelFile, path: Path, data_name: str | None) -> None:
    """Write a model. Large weights go into `data_name` beside it, if given or if they must."""
    if data_name and (Path(data_name).name != data_name or data_name in (path.name, "..")):
        raise CompileError(f"{data_name!r} is no name for a file of weights beside {path.name}")
    proto = copy_of(model.proto)
    weights = [(t, model.array(t)) for t in _tensors(proto) if t.data_location == _EXTERNAL]
    if sum(array.nbytes for _, array in weights) > LARGEST_SINGLE_FILE:
        data_name = data_name or f"{path.name}.data"
    for tensor, array in weights:
        whole = onnx.numpy_helper.from_array(array, tensor.name)
        if data_name:
            _append(whole.raw_data, path.with_name(data_name), tensor)
        else:
            tensor.CopyFrom(whole)
    path.write_bytes(proto.SerializeToString())


def publish_model(model: ModelFile, path: Path, data_name: str | None) -> None:
    """As `write_model`, in a user's folder: the files appear whole, and destroy no others."""
    require_no_input(path, model.paths)
    with workspace(path.parent) as staged:
        write_model(model, staged / path.name, data_name)
        data = {each.name: each for each in staged.iterdir() if each.name != path.name}
        for name in data:
            require_replaceable(path.with_name(name), path, model.paths)
        install(path.parent, data | {path.name: staged / path.name})


def require_replaceable(data: Path, model: Path, inputs: Sequence[Path]) -> None:
    """A file of weights may be replaced only together with the earlier model that reads it."""
    require_no_input(data, inputs)
    if os.path.lexists(data) and not is_among(data, input_paths(model)):
        raise not_own(data)


def serialized(model: ModelFile) -> bytes:
    """The model's bytes, with its weights inline. This modifies `model.proto`."""
    weights = [(t, model.array(t)) for t in _tensors(model.proto) if t.data_location == _EXTERNAL]
    if model.proto.ByteSize() + sum(array.nbytes for _, array in weights) > LARGEST_SINGLE_FILE:
        raise CompileError("one ONNX file holds no more than 2 GB")
    for tensor, array in weights:
        tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    return bytes(model.proto.SerializeToString())


def _append(data: bytes, path: Path, tensor: onnx.TensorProto) -> None:
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        place = {"location": path.name, "offset": file.tell(), "length": len(data)}
        file.write(data)
    tensor.ClearField("external_data")
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))


def _tensors(message: Message) -> Iterator[onnx.TensorProto]:
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for item in [value] if isinstance(value, Message) else value:
                yield from _tensors(item)
