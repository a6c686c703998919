"""Borrows an input that is on a GPU already."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxcc.runtime.gpu import dlpack
from onnxcc.runtime.gpu.arrays import DeviceArray
from onnxcc.runtime.library import Library
from onnxcc.system.records import record

LEGACY_STREAM = 1
"""The default stream's number in DLPack and `__cuda_array_interface__`. Runs wait for it."""


@record
class Borrowed:
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    owner: object
    stream: int | None = None
    """Another stream, whose work must end first."""

    @property
    def ndim(self) -> int:
        return len(self.shape)


def borrow(value: Any, library: Library, device_id: int) -> Any:
    """Wrap a GPU tensor as `Borrowed`, and return a host value unchanged.

    Raises `BufferError` for a GPU tensor that the library cannot use.
    """
    if isinstance(value, DeviceArray):
        if value.device_id == device_id and value._library.shares_memory_with(library):
            return Borrowed(value._address, value.shape, value.dtype, value)
        return np.asarray(value)
    has_dlpack = hasattr(value, "__dlpack_device__")
    if has_dlpack and value.__dlpack_device__()[0] not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        return value
    if not has_dlpack and not hasattr(value, "__cuda_array_interface__"):
        return value
    if library.is_simulated or not library.uses_gpu:
        runs_on = "a simulated one" if library.is_simulated else "the CPU alone"
        raise BufferError(f"it is on a GPU, but the library runs on {runs_on}")
    return _through_dlpack(value, device_id) if has_dlpack else _through_interface(value)


def _through_dlpack(value: Any, device_id: int) -> Borrowed:
    tensor = dlpack.tensor_in(capsule := capsule_from(value))
    if tensor.device_type == dlpack.CUDA and tensor.device_id != device_id:
        raise BufferError(f"it is on GPU {tensor.device_id}, but the model is on GPU {device_id}")
    return in_capsule(capsule)


def capsule_from(value: Any) -> object:
    """Export through DLPack. On a GPU, the producer makes the default stream wait for its work."""
    if value.__dlpack_device__()[0] not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        return value.__dlpack__()
    with contextlib.suppress(TypeError):  # from a producer that knows no versions
        return value.__dlpack__(stream=LEGACY_STREAM, max_version=(dlpack.MAJOR_VERSION, 0))
    return value.__dlpack__(stream=LEGACY_STREAM)


def in_capsule(capsule: object) -> Borrowed:
    tensor = dlpack.tensor_in(capsule)
    shape = tuple(tensor.shape[: tensor.rank])
    if tensor.strides:
        _require_contiguous(shape, tensor.strides[: tensor.rank], 1)
    return Borrowed(tensor.data + tensor.byte_offset, shape, tensor.dtype, capsule)


def _through_interface(value: Any) -> Borrowed:
    interface = value.__cuda_array_interface__
    shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
    if interface.get("mask") is not None:
        raise BufferError("it has a mask")
    if interface.get("strides") is not None:
        _require_contiguous(shape, interface["strides"], dtype.itemsize)
    return Borrowed(interface["data"][0] or 0, shape, dtype, value, interface.get("stream"))


def _require_contiguous(shape: Sequence[int], strides: Sequence[int], step: int) -> None:
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != step and 0 not in shape:
            raise BufferError("it is not contiguous in row-major order")
        step *= size
