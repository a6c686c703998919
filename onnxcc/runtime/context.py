"""One context of a library, and the passing of NumPy arrays to and from it."""

from __future__ import annotations

import ctypes
import struct
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxcc.errors import Error, InputError, LoadError, RunError
from onnxcc.runtime.library import MAX_RANK, Library, Options, Port, type_code

_NONE, _TENSOR = 0, 1
_ERRORS: dict[int, type[Error]] = {1: InputError, 2: InputError, 5: LoadError}
_VALUE_SIZE = struct.calcsize(f"Iiiiq{MAX_RANK}qPPP")


def _value_layout(rank: int) -> struct.Struct:
    """An `onnxcc_value` up to its data: size, kind, device, type, rank, shape and data."""
    return struct.Struct(f"Iiiiq{rank}q{8 * (MAX_RANK - rank)}xP")


_LAYOUTS = [_value_layout(rank) for rank in range(MAX_RANK + 1)]


def _values(count: int) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(
        struct.pack("I", _VALUE_SIZE).ljust(_VALUE_SIZE, b"\0") * count
    )


class _Output:
    """Owns an output's memory, for the array that is made from it."""

    __slots__ = ("__array_interface__", "library", "value")

    def __init__(self, library: Library, value: bytes, interface: dict[str, Any]) -> None:
        self.library, self.value, self.__array_interface__ = library, bytearray(value), interface

    def __del__(self) -> None:
        self.library.value_free((ctypes.c_char * _VALUE_SIZE).from_buffer(self.value))


class Context:
    def __init__(self, library: Library, threads: int) -> None:
        self.library, self.handle = library, ctypes.c_void_p()
        status = library.context_create(Options(ctypes.sizeof(Options), threads), self.handle)
        weakref.finalize(self, _free, library, self.handle).atexit = False
        self._raise_for(status)
        self.inputs, self.outputs = _values(len(library.inputs)), _values(len(library.outputs))
        self.input_types = [type_code(port.dtype) for port in library.inputs]

    def _raise_for(self, status: int) -> None:
        if status:
            message = self.library.last_error(self.handle).decode(errors="replace")
            raise _ERRORS.get(status, RunError)(message)

    def run(self, arrays: Sequence[NDArray[Any] | None]) -> list[NDArray[Any]]:
        """Each array is contiguous, and has its port's element type."""
        library = self.library
        for index, array in enumerate(arrays):
            offset = index * _VALUE_SIZE
            if array is None:
                _LAYOUTS[0].pack_into(self.inputs, offset, _VALUE_SIZE, _NONE, 0, 0, 0, 0)
            else:
                head = _VALUE_SIZE, _TENSOR, 0, self.input_types[index], array.ndim
                _LAYOUTS[array.ndim].pack_into(
                    self.inputs, offset, *head, *array.shape, array.ctypes.data
                )
        ports = library.outputs
        self._raise_for(
            library.run(self.handle, self.inputs, len(arrays), self.outputs, len(ports))
        )
        return [self._take(port, index * _VALUE_SIZE) for index, port in enumerate(ports)]

    def _take(self, port: Port, offset: int) -> NDArray[Any]:
        value: Any = self.outputs[offset : offset + _VALUE_SIZE]
        *shape, address = _LAYOUTS[len(port.shape)].unpack_from(value)[5:]
        interface = {
            "version": 3,
            "shape": tuple(shape),
            "typestr": f"<u{port.dtype.itemsize}",
            "data": (address, False),
        }
        return np.asarray(_Output(self.library, value, interface)).view(port.dtype)


def _free(library: Library, handle: ctypes.c_void_p) -> None:
    library.context_free(handle)
