"""Tensors in GPU memory, outside any run. See `runtime/c/gpu/device_buffers.c`."""

from __future__ import annotations

import ctypes
from ctypes import c_bool, c_int64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxcc.errors import RunError
from onnxcc.ort.session.errors import refusal
from onnxcc.runtime import values
from onnxcc.runtime.gpu.arrays import DeviceArray
from onnxcc.runtime.gpu.inputs import Borrowed
from onnxcc.runtime.library import MAX_RANK, type_code
from onnxcc.runtime.model import Model

_ALLOCATE = ctypes.CFUNCTYPE(c_bool, c_void_p, c_void_p, c_int64)
_TRANSFER = ctypes.CFUNCTYPE(c_bool, c_void_p, c_void_p, c_void_p, c_int64, c_bool)


def upload(model: Model, array: NDArray[Any]) -> DeviceArray:
    """Copy an array to the model's GPU."""
    if array.ndim > MAX_RANK:
        raise refusal(f"a tensor on a GPU has rank {MAX_RANK} at most, not {array.ndim}")
    library, value, context = model._library, values.blank(1), model._new_context()
    if not (allocate := library.binding(b"lend-value-1")):
        raise refusal("the library is too old to allocate on its GPU: compile its model again")
    values.put_on_gpu(value, 0, type_code(array.dtype), array.shape, 0)
    if not _ALLOCATE(allocate)(context.handle, value, array.nbytes):
        raise RunError(f"cannot allocate {array.nbytes} bytes on GPU {context.device_id}")
    tensor = DeviceArray(library, value.raw, array.dtype, context.device_id)
    upload_into(tensor, array)
    return tensor


def upload_into(tensor: DeviceArray | Borrowed, array: NDArray[Any]) -> None:
    _transfer(tensor, np.ascontiguousarray(array), is_upload=True)


def download(tensor: Borrowed) -> NDArray[Any]:
    array = np.empty(tensor.shape, tensor.dtype)
    _transfer(tensor, array, is_upload=False)
    return array


def _transfer(tensor: DeviceArray | Borrowed, array: NDArray[Any], is_upload: bool) -> None:
    """Copy to or from a tensor. A caller's memory is reached through the last model to use it."""
    if not array.size:
        return
    if isinstance(tensor, DeviceArray):
        owned, address = tensor, tensor._address
    elif isinstance(tensor.owner, Model):
        owned, address = upload(tensor.owner, np.empty(0, np.uint8)), tensor.address
    else:
        raise refusal("memory that is bound by its address can be reached only after a run")
    if not (transfer := owned._library.binding(b"transfer-beside-1")):
        raise refusal("the library is too old to write to its GPU: compile its model again")
    if not _TRANSFER(transfer)(owned._value, address, array.ctypes.data, array.nbytes, is_upload):
        raise RunError(f"the GPU failed to copy {array.nbytes} bytes")
