"""DLPack's capsules, for tensors on a GPU."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64
from typing import Any

import numpy as np

from onnxcc.runtime import values
from onnxcc.runtime.library import ELEMENT_TYPES, numpy_type

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
MAJOR_VERSION = 1
_TYPE_CODES = {
    "int": 0,
    "uint": 1,
    "float": 2,
    "bfloat": 4,
    "bool": 6,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}
_TYPES = {
    (code, bits): number
    for number, (name, _) in ELEMENT_TYPES.items()
    for stem, code in _TYPE_CODES.items()
    for bits in (8, 16, 32, 64)
    if name == f"{stem}{bits}" or (name, bits) == (stem, 8)
}
"""ONNX's number for DLPack's code and width. DLPack packs narrower types, which onnxcc does not."""


class Tensor(ctypes.Structure):
    """`DLTensor`, with which a `DLManagedTensor` starts."""

    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("rank", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.lanes != 1 or (self.code, self.bits) not in _TYPES:
            raise BufferError(f"no port has DLPack's type {self.code} of {self.bits} bits")
        return numpy_type(_TYPES[self.code, self.bits])


class _Versioned(ctypes.Structure):
    """`DLManagedTensorVersioned`."""

    _fields_ = (("version", c_uint32 * 2), ("owner_and_flags", c_uint64 * 3), ("tensor", Tensor))


_name_of = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def tensor_in(capsule: object) -> Tensor:
    """Borrow a capsule's tensor. The capsule stays unconsumed, so it still frees the tensor."""
    name = _name_of(capsule)
    if name == b"dltensor":
        return Tensor.from_address(_address_in(capsule, name))
    if name == b"dltensor_versioned":
        versioned = _Versioned.from_address(_address_in(capsule, name))
        if versioned.version[0] == MAJOR_VERSION:
            tensor: Tensor = versioned.tensor
            return tensor
    raise BufferError(f"its capsule holds no tensor of DLPack {MAJOR_VERSION}")


def capsule_of(
    address: int, shape: tuple[int, ...], dtype: np.dtype[Any], device_id: int, owner: object
) -> object:
    """A DLPack capsule for device memory.

    NumPy builds it from a view that is never read, because a consumer may call the deleter from any
    thread and at any time, which a callback into Python would not survive.
    """
    types = (key for key, number in _TYPES.items() if ELEMENT_TYPES[number][0] == dtype.name)
    if (type_ := next(types, None)) is None:
        raise BufferError(f"DLPack has no unpacked {dtype}")
    capsule = values.array_at(address, shape, np.dtype(f"u{dtype.itemsize}"), owner).__dlpack__()
    tensor = tensor_in(capsule)
    tensor.device_type, tensor.device_id, tensor.code = CUDA, device_id, type_[0]
    return capsule
