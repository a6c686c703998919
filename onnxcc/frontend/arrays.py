"""Turns a model's tensors into arrays, having checked that their data fits their shapes."""

from __future__ import annotations

import math
import mmap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx

from onnxcc.dialects.builders.tensors import MAX_RANK
from onnxcc.dialects.dims import MAX_SIZE
from onnxcc.dialects.dtypes import Array, DType
from onnxcc.errors import CompileError
from onnxcc.system.model_files import refuse_other_file
from onnxcc.system.stamps import Stamp, stamp_of

MAX_SPARSE_ELEMENTS = 1 << 30
SMALLEST_MAPPED_FILE = 1 << 24
"""Smaller files are read: a mapping holds a descriptor, and some models have a file per tensor."""
_DTYPES = {dtype.onnx: dtype for dtype in DType}


def element_type(code: int) -> DType:
    if code not in _DTYPES or code < 0:
        known = code in onnx.TensorProto.DataType.values()
        name = onnx.TensorProto.DataType.Name(code).lower() if known else code
        raise CompileError(f"the element type {name} is not supported")
    return _DTYPES[code]


@contextmanager
def reading(tensor: onnx.TensorProto) -> Iterator[None]:
    try:
        yield
    except (CompileError, OSError, OverflowError, TypeError, ValueError) as error:
        raise CompileError(f"cannot read the tensor '{tensor.name}': {error}") from None


def _element_count(shape: Sequence[int]) -> int:
    if len(shape) > MAX_RANK:
        raise CompileError(f"it has rank {len(shape)}, and the limit is {MAX_RANK}")
    if not all(0 <= size <= MAX_SIZE for size in shape):
        raise CompileError(f"its shape {list(shape)} has a size that is not from 0 to {MAX_SIZE}")
    return math.prod(shape)


def _byte_count(tensor: onnx.TensorProto) -> int:
    dtype = element_type(tensor.data_type)
    if tensor.data_type == onnx.TensorProto.STRING:
        raise CompileError("strings cannot be stored as raw bytes")
    return -(-_element_count(tensor.dims) * (8 if dtype is DType.BOOL else dtype.bits) // 8)


def _from_bytes(tensor: onnx.TensorProto, data: Array) -> Array:
    dtype, shape = element_type(tensor.data_type), list(tensor.dims)
    if data.size != (needed := _byte_count(tensor)):
        raise CompileError(f"{dtype}{shape} takes {needed} bytes, and it has {data.size}")
    if dtype is DType.BOOL:
        return data.astype(bool).reshape(shape)
    if dtype.bits >= 8:
        return data.view(dtype.numpy).reshape(shape)
    packed = onnx.TensorProto(data_type=tensor.data_type, dims=shape, raw_data=data.tobytes())
    return onnx.numpy_helper.to_array(packed)


def decode(tensor: onnx.TensorProto) -> Array:
    """The elements of a tensor without external data. Strings come as an array of `str`."""
    dtype, count = element_type(tensor.data_type), _element_count(tensor.dims)
    if raw := tensor.raw_data:
        return _from_bytes(tensor, np.frombuffer(raw, np.uint8))
    listed = getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type))
    per_entry = 1 if dtype is DType.BOOL else max(8 // dtype.bits, 1)
    if len(listed) != (needed := -(-count // per_entry)):
        shape = list(tensor.dims)
        raise CompileError(f"{dtype}{shape} takes {needed} values, and it has {len(listed)}")
    if tensor.data_type == onnx.TensorProto.STRING:
        texts = [text.decode(errors="surrogateescape") for text in listed]
        return np.array(texts, object).reshape(tensor.dims)
    if dtype is DType.BOOL:
        return np.array(listed, bool).reshape(tensor.dims)
    if tensor.HasField("raw_data"):  # empty, yet ONNX's helper would take it before the list
        tensor = onnx.TensorProto.FromString(tensor.SerializeToString())
        tensor.ClearField("raw_data")
    return onnx.numpy_helper.to_array(tensor)


def densify(values: Array, indices: Array, shape: Sequence[int]) -> Array:
    """Expand a sparse tensor. `indices` holds flat positions, or rows of coordinates."""
    if (count := _element_count(shape)) > MAX_SPARSE_ELEMENTS:
        raise CompileError(f"it has {count} elements, and the limit is {MAX_SPARSE_ELEMENTS}")
    if indices.dtype.kind != "i" or indices.shape not in (values.shape, (values.size, len(shape))):
        raise CompileError("it needs an integer index for each of its values")
    if np.any((indices < 0) | (indices >= (count if indices.ndim == 1 else list(shape)))):
        raise CompileError(f"an index lies outside its shape {list(shape)}")
    dense = np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
    if indices.ndim == 1:
        dense.reshape(-1)[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return dense


class ExternalData:
    """The files beside a model. Each is opened once, and mapped if it is large."""

    def __init__(self, find: Callable[[str], Path | bytes]) -> None:
        """`find` maps a location named in the model to a file, or to its contents."""
        self.find = find
        self.files: dict[str, Array] = {}
        self.mapped: dict[Path, Stamp] = {}

    def decode(self, tensor: onnx.TensorProto) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, needed = entries.get("location", ""), _byte_count(tensor)
        start, length = int(entries.get("offset") or 0), int(entries.get("length") or 0) or needed
        if start < 0 or length < 0:
            raise CompileError("the offset or the length of its external data is negative")
        if (data := self._contents(location)).size < start + length:
            raise CompileError(
                f"the external data {location!r} is too short: "
                f"it has {data.size} bytes, and the tensor ends at {start + length}"
            )
        return _from_bytes(tensor, data[start : start + length])

    def _contents(self, location: str) -> Array:
        if location not in self.files:
            source = self.find(location)
            if isinstance(source, Path) and source.stat().st_size >= SMALLEST_MAPPED_FILE:
                self.mapped[source] = stamp_of(source)
                with source.open("rb") as file:
                    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                self.files[location] = np.frombuffer(mapping, np.uint8)
            else:
                data = source.read_bytes() if isinstance(source, Path) else source
                if data.startswith(b"version http"):
                    refuse_other_file(data, f"the external data {location!r}")
                self.files[location] = np.frombuffer(data, np.uint8)
        return self.files[location]
