"""An output that stays on the GPU."""

from __future__ import annotations

import ctypes
import weakref
from ctypes import c_bool, c_int64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from onnxcc.errors import RunError
from onnxcc.runtime import values
from onnxcc.runtime.gpu import dlpack
from onnxcc.runtime.library import Library

_READ = ctypes.CFUNCTYPE(c_bool, c_void_p, c_void_p, c_int64)


class DeviceArray:
    """A tensor in a GPU's memory. `numpy.asarray` copies it to the host.

    Other libraries use it through DLPack or `__cuda_array_interface__`, on any stream, since the
    run that wrote it has ended.
    """

    def __init__(
        self, library: Library, value: bytes, dtype: np.dtype[Any], device_id: int
    ) -> None:
        self._library, self._value = library, ctypes.create_string_buffer(value)
        weakref.finalize(self, _free, library, self._value).atexit = False
        _, _, self.shape, self._address = values.fields_of(value)
        self.dtype, self.device_id = dtype, device_id

    @property
    def simulated(self) -> bool:
        """Whether it lies in the simulator's memory, which no other library can use."""
        return self._library.is_simulated

    def __repr__(self) -> str:
        place = f"{'simulated ' * self.simulated}GPU {self.device_id}"
        return f"<{self.dtype}{list(self.shape)} on {place}>"

    def __reduce__(self) -> str:
        raise TypeError("an array on a GPU cannot be pickled or copied: use numpy.asarray first")

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("an array on a GPU cannot reach the host without a copy")
        array = np.empty(self.shape, self.dtype)
        read = _READ(self._library.binding(b"read-device-output-1"))
        if array.size and not read(self._value, array.ctypes.data, array.nbytes):
            raise RunError(f"the GPU failed to copy {self!r} to the host")
        return array if dtype is None else array.astype(dtype, copy=False)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.simulated or self.dtype.isbuiltin != 1:
            raise AttributeError(f"{self!r} has no __cuda_array_interface__")
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (0 if 0 in self.shape else self._address, False),
            "strides": None,
            "stream": None,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.device_id

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if self.simulated:
            raise BufferError(f"{self!r} is not in a real GPU's memory")
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError(f"{self!r} is shared only in place; numpy.asarray copies it")
        return dlpack.capsule_of(self._address, self.shape, self.dtype, self.device_id, self)


def _free(library: Library, value: values.Values) -> None:
    library.value_free(value)
