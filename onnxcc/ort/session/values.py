"""`OrtValue`: a value that stays where it is from one run to the next."""

from __future__ import annotations

import copy
import math
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from onnxcc.options import device_number
from onnxcc.ort.session import device_buffers
from onnxcc.ort.session.devices import device_named
from onnxcc.ort.session.errors import refusal
from onnxcc.runtime.gpu import dlpack
from onnxcc.runtime.gpu.arrays import DeviceArray
from onnxcc.runtime.gpu.driver import gpu_problem
from onnxcc.runtime.gpu.inputs import Borrowed, capsule_from, in_capsule
from onnxcc.runtime.library import ELEMENT_TYPES, numpy_type, type_code
from onnxcc.runtime.model import Model
from onnxcc.runtime.values import array_at


class GpuUser(Protocol):
    @property
    def general(self) -> Model | None: ...


GPU_USERS: weakref.WeakKeyDictionary[GpuUser, int] = weakref.WeakKeyDictionary()
"""The open sessions with the CUDA provider, oldest first, and their device ids."""


def element_dtype(element_type: int | DTypeLike) -> np.dtype[Any]:
    """The dtype for ONNX's number of a type, or for anything that NumPy takes as a type."""
    try:
        code = element_type if isinstance(element_type, int) else type_code(np.dtype(element_type))
        dtype = numpy_type(code)
    except (KeyError, StopIteration, TypeError):
        raise refusal(f"{element_type!r} is no element type that onnxcc has") from None
    if dtype.hasobject:
        raise refusal("only tensors of numbers can be bound: feed strings to `run`")
    return dtype


class OrtValue:
    """A tensor on the CPU or on a GPU. An output may also be a sequence, or have no value.

    A GPU's memory comes from a library. Until there is one, a tensor for it waits on the host.
    """

    def __init__(self, data: Any, device: str = "cpu", device_id: int = 0) -> None:
        self._data, self._device, self._device_id = data, device, device_id
        self._lender: object = None
        """What keeps a GPU's memory alive, if that came through DLPack."""

    @classmethod
    def ortvalue_from_numpy(
        cls,
        numpy_obj: NDArray[Any],
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """Wrap an array. On the CPU the value shares the array's memory, if that is contiguous."""
        if not isinstance(numpy_obj, np.ndarray):
            raise refusal(f"an OrtValue is made of an array, not of {type(numpy_obj).__name__}")
        array = np.asarray(numpy_obj, element_dtype(numpy_obj.dtype), order="C")
        if device_named(device_type, vendor_id) == "cpu":
            return cls(array)
        device_id = device_number(device_id)
        users = [user for user, number in GPU_USERS.items() if number == device_id]
        if not users and (problem := gpu_problem(device_id)):
            raise refusal(f"cannot allocate memory on GPU {device_id}: {problem}")
        value = cls(array, "cuda", device_id)
        for user in reversed(users):
            if user.general is not None and user.general.device == "cuda":
                value._move_to(user.general)
                return value
        return cls(array.copy(), "cuda", device_id)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(
        cls, data: NDArray[Any], onnx_element_type: int
    ) -> OrtValue:
        """The array's bits, as another type of the same size."""
        if (dtype := element_dtype(onnx_element_type)).itemsize != data.itemsize:
            raise refusal(f"the elements of {data.dtype} and {dtype} differ in size")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: int | DTypeLike,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        zeros = np.zeros(shape, element_dtype(element_type))
        return cls.ortvalue_from_numpy(zeros, device_type, device_id, vendor_id)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """Share the memory of a tensor that speaks DLPack, or of its capsule."""
        if isinstance(data, OrtValue):
            return copy.copy(data)
        if isinstance(data, DeviceArray):  # which may be on a simulated GPU
            return cls(data, "cuda", data.device_id)
        capsule = capsule_from(data) if hasattr(data, "__dlpack__") else data
        if type(capsule).__name__ != "PyCapsule":
            raise TypeError(f"a tensor that speaks DLPack is needed, not {type(data).__name__}")
        try:
            tensor, memory = dlpack.tensor_in(capsule), in_capsule(capsule)
        except BufferError as error:
            raise refusal(f"cannot share the tensor: {error}") from None
        if tensor.device_type in (dlpack.CUDA, dlpack.CUDA_MANAGED):
            value = cls(memory, "cuda", tensor.device_id)
            value._lender = capsule
            return value
        if tensor.device_type not in (dlpack.CPU, dlpack.CUDA_HOST):
            raise refusal(f"cannot share a tensor on DLPack's device {tensor.device_type}")
        return cls(array_over(memory))

    def _move_to(self, model: Model) -> None:
        """Move a GPU tensor to where `model` can use it, if `model` uses a GPU."""
        if self._device == "cpu" or model.device == "cpu" or not self.is_tensor():
            return
        data = self._data
        if isinstance(data, Borrowed):
            self._data = replace(data, owner=model)
        elif isinstance(data, np.ndarray) or (
            isinstance(data, DeviceArray) and not data._library.shares_memory_with(model._library)
        ):
            self._data = device_buffers.upload(model, np.asarray(data))

    def _tensor(self) -> Any:
        if not self.is_tensor():
            raise refusal("the OrtValue holds no tensor")
        return self._data

    def has_value(self) -> bool:
        return self._data is not None

    def is_tensor(self) -> bool:
        return isinstance(self._data, np.ndarray | DeviceArray | Borrowed)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._data, list) and all(isinstance(x, np.ndarray) for x in self._data)

    def is_sparse_tensor(self) -> bool:
        return False

    def device_name(self) -> str:
        return self._device

    def shape(self) -> list[int]:
        return list(self._tensor().shape)

    def element_type(self) -> int:
        tensor = self._data[0] if self.is_tensor_sequence() and self._data else self._tensor()
        return type_code(tensor.dtype)

    def data_type(self) -> str:
        name = f"tensor({ELEMENT_TYPES[self.element_type()][1]})"
        return name if self.is_tensor() else f"seq({name})"

    def tensor_size_in_bytes(self) -> int:
        return math.prod(self.shape()) * int(self._data.dtype.itemsize)

    def data_ptr(self) -> int:
        if isinstance(tensor := self._tensor(), DeviceArray):
            return tensor._address
        if isinstance(tensor, Borrowed):
            return tensor.address
        if self._device != "cpu":
            raise refusal("the tensor has no address until a session with work for its GPU runs")
        return int(tensor.ctypes.data)

    def numpy(self) -> NDArray[Any]:
        """The tensor itself if it is on the CPU, or a copy if it is on a GPU."""
        if isinstance(tensor := self._tensor(), Borrowed):
            return device_buffers.download(tensor)
        return np.asarray(tensor) if self._device == "cpu" else np.array(tensor)

    def update_inplace(self, data: NDArray[Any] | OrtValue) -> None:
        """Copy `data` into the tensor, which keeps its shape and its address."""
        tensor, array = self._tensor(), np.asarray(data)
        if array.dtype != tensor.dtype or array.size != math.prod(tensor.shape):
            given, own = (f"{each.dtype}{list(each.shape)}" for each in (array, tensor))
            raise refusal(f"cannot update a tensor of {own} with {given}")
        if isinstance(tensor, np.ndarray):
            tensor[...] = array.reshape(tensor.shape)
        else:
            device_buffers.upload_into(tensor, array)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        array = self.numpy()
        return np.array(array, dtype) if copy else np.asarray(array, dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (dlpack.CUDA, self._device_id) if self._device == "cuda" else (dlpack.CPU, 0)

    def __dlpack__(self, **options: Any) -> object:
        is_waiting = self._device == "cuda" and isinstance(self._data, np.ndarray)
        if is_waiting or not hasattr(self._data, "__dlpack__"):
            raise BufferError("the OrtValue owns no memory that it can share")
        return self._data.__dlpack__(**options)


def array_over(memory: Borrowed) -> NDArray[Any]:
    """A view of the host's memory. An empty tensor need have no address."""
    if 0 in memory.shape:
        return np.empty(memory.shape, memory.dtype)
    return array_at(memory.address, memory.shape, memory.dtype, memory.owner)


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: None = None) -> None:
    """Copy each source into its destination, on any devices."""
    if len(src) != len(dst):
        raise refusal(f"there are {len(src)} sources, and {len(dst)} destinations")
    for source, destination in zip(src, dst, strict=True):
        destination.update_inplace(source)


def unwrapped(value: Any, model: Model) -> Any:
    """What `model` takes in place of an `OrtValue`."""
    if not isinstance(value, OrtValue):
        return value
    value._move_to(model)
    return value._data
