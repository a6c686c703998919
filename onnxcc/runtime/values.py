"""Arrays and lists of them as the `onnxcc_value`s of `c/onnxcc.h`."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from onnxcc.runtime.library import CPU, CUDA, MAX_RANK, Kind

Values: TypeAlias = "ctypes.Array[ctypes.c_char]"

VALUE_SIZE = struct.calcsize(f"Iiiiq{MAX_RANK}qPPPPN")
_HEAD = struct.Struct("Iiiiq")
"""The struct's size, the kind, the device, the type and the rank."""
_TENSORS = [struct.Struct(f"Iiiiq{n}q{8 * (MAX_RANK - n)}xP") for n in range(MAX_RANK + 1)]
"""For each rank: the head, the shape and the data."""
_SEQUENCE = struct.Struct(f"Ii{VALUE_SIZE - 24}xPN")
"""The struct's size, the kind, the items and their count."""


def blank(count: int) -> Values:
    return ctypes.create_string_buffer(
        struct.pack("I", VALUE_SIZE).ljust(VALUE_SIZE, b"\0") * count
    )


def put_none(values: Values, index: int, device: int = CPU) -> None:
    _HEAD.pack_into(values, index * VALUE_SIZE, VALUE_SIZE, Kind.NONE, device, 0, 0)


def put_tensor(values: Values, index: int, code: int, array: NDArray[Any]) -> None:
    """Describe a contiguous array, which must outlive the value."""
    head = VALUE_SIZE, Kind.TENSOR, CPU, code, array.ndim
    _TENSORS[array.ndim].pack_into(
        values, index * VALUE_SIZE, *head, *array.shape, array.ctypes.data
    )


def put_on_gpu(values: Values, index: int, code: int, shape: Sequence[int], address: int) -> None:
    head = VALUE_SIZE, Kind.TENSOR, CUDA, code, len(shape)
    _TENSORS[len(shape)].pack_into(values, index * VALUE_SIZE, *head, *shape, address)


def put_sequence(values: Values, index: int, code: int, arrays: Sequence[NDArray[Any]]) -> Values:
    """Describe a list of arrays. Returns the items, which must outlive the value."""
    items = blank(len(arrays))
    for position, array in enumerate(arrays):
        put_tensor(items, position, code, array)
    fields = VALUE_SIZE, Kind.SEQUENCE, ctypes.addressof(items), len(arrays)
    _SEQUENCE.pack_into(values, index * VALUE_SIZE, *fields)
    return items


def fields_of(value: bytes) -> tuple[int, int, tuple[int, ...], int]:
    """The kind, the type, the shape and the data's address."""
    _, kind, _, code, rank = _HEAD.unpack_from(value)
    fields = _TENSORS[rank].unpack_from(value)
    return kind, code, fields[5:-1], fields[-1]


def values_at(address: int, count: int) -> list[bytes]:
    return [ctypes.string_at(address + index * VALUE_SIZE, VALUE_SIZE) for index in range(count)]


def items_of(sequence: bytes) -> list[bytes]:
    return values_at(*_SEQUENCE.unpack_from(sequence)[2:])


class _Memory:
    __slots__ = ("__array_interface__", "owner")

    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__, self.owner = interface, owner


def array_at(
    address: int, shape: tuple[int, ...], dtype: np.dtype[Any], owner: object
) -> NDArray[Any]:
    """A view that keeps `owner` alive."""
    interface = {
        "version": 3,
        "shape": shape,
        "typestr": f"<u{dtype.itemsize}",
        "data": (address, False),
    }
    return np.asarray(_Memory(interface, owner)).view(dtype)
