"""Reads a model and its tensors."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

import onnx
from google.protobuf.message import DecodeError

from onnxcc.dialects.dtypes import Array, DType
from onnxcc.errors import CompileError

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto
_DTYPES = {dtype.onnx: dtype for dtype in DType}


def element_type(code: int) -> DType:
    if code not in _DTYPES or code < 0:
        known = code in onnx.TensorProto.DataType.values()
        name = onnx.TensorProto.DataType.Name(code).lower() if known else code
        raise CompileError(f"the element type {name} is not supported")
    return _DTYPES[code]


@dataclass
class ModelFile:
    proto: onnx.ModelProto
    folder: Path | None
    """Where its external data lies, if it came from a file."""
    external_data: list[str] = field(default_factory=list)
    """The locations that `array` has read from."""

    def array(self, tensor: onnx.TensorProto) -> Array:
        element_type(tensor.data_type)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            location = {entry.key: entry.value for entry in tensor.external_data}.get(
                "location", ""
            )
            if self.folder is None:
                raise CompileError(f"the weights are in the file {location}: give the model's path")
            if location not in self.external_data:
                self.external_data.append(location)
        try:
            return onnx.numpy_helper.to_array(tensor, str(self.folder))
        except (OSError, ValueError, onnx.checker.ValidationError) as error:
            raise CompileError(f"cannot read the tensor '{tensor.name}': {error}") from None


def read_model(source: ModelSource) -> ModelFile:
    if isinstance(source, onnx.ModelProto):
        return ModelFile(source, None)
    if isinstance(source, bytes):
        return ModelFile(_parse(source, "the model"), None)
    try:
        return ModelFile(_parse(Path(source).read_bytes(), str(source)), Path(source).parent)
    except OSError as error:
        raise CompileError(f"cannot read {source}: {error.strerror}") from None


def _parse(data: bytes, name: str) -> onnx.ModelProto:
    try:
        proto = onnx.ModelProto.FromString(data)
    except DecodeError:
        proto = onnx.ModelProto()
    if not proto.HasField("graph"):
        raise CompileError(f"{name} is truncated, corrupt or not an ONNX model")
    return proto
