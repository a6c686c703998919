"""`IOBinding`: inputs and outputs that a run uses in place."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from onnxcc.options import device_number
from onnxcc.ort.session.devices import device_named
from onnxcc.ort.session.errors import refusal
from onnxcc.ort.session.values import OrtValue, array_over, element_dtype
from onnxcc.runtime.gpu.inputs import Borrowed


class IOBinding:
    """The values of a session's next runs. `InferenceSession.io_binding` makes one too."""

    def __init__(self, session: Any) -> None:
        ports = (*session.get_inputs(), *session.get_overridable_initializers())
        self._names: Collection[str] = [port.name for port in ports]
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue] = {}
        self._buffers: dict[str, OrtValue] = {}
        """The outputs that are bound to the caller's memory. Each run allocates the others."""

    def bind_cpu_input(self, name: str, arr_on_cpu: NDArray[Any]) -> None:
        self._bind_input(name, arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._bind_input(name, _required(ortvalue))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: int | DTypeLike,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Bind an input to memory at an address, which the caller keeps alive."""
        self._bind_input(name, _value_at(device_type, device_id, element_type, shape, buffer_ptr))

    def _bind_input(self, name: str, value: Any) -> None:
        if name not in self._names:
            known = ", ".join(map(repr, self._names)) or "none"
            raise refusal(f"the model has no input {name!r}; its inputs are {known}")
        self._inputs[name] = value

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: int | DTypeLike | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Bind an output to memory. Without a pointer, each run allocates it on the device."""
        if buffer_ptr is None:
            self._buffers.pop(name, None)
            device = device_named(device_type)
            device_id = device_number(device_id) if device == "cuda" else 0
            self._outputs[name] = OrtValue(None, device, device_id)
        elif element_type is None or shape is None:
            raise refusal(f"the buffer of output {name!r} needs an element_type and a shape")
        else:
            value = _value_at(device_type, device_id, element_type, shape, buffer_ptr)
            self.bind_ortvalue_output(name, value)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        _required(ortvalue)._tensor()
        self._outputs[name] = self._buffers[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """The outputs, in the order in which they were first bound."""
        return list(self._outputs.values())

    def copy_outputs_to_cpu(self) -> list[Any]:
        values = self._outputs.values()
        return [np.array(value.numpy()) if value.is_tensor() else value._data for value in values]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._buffers.clear()

    def synchronize_inputs(self) -> None:
        """Wait for all work on the session's GPU, on any stream."""
        self._session._synchronize()

    def synchronize_outputs(self) -> None:
        """Wait for all work on the session's GPU. A run itself returns when it is complete."""
        self._session._synchronize()


def _required(value: OrtValue) -> OrtValue:
    if not isinstance(value, OrtValue):
        raise TypeError(f"an OrtValue is needed, not {type(value).__name__}")
    return value


def _value_at(
    device: str, device_id: int, element_type: int | DTypeLike, sizes: Sequence[int], pointer: int
) -> OrtValue:
    dtype, shape = element_dtype(element_type), tuple(map(operator.index, sizes))
    address = operator.index(pointer)
    if any(size < 0 for size in shape):
        raise refusal(f"the shape {list(shape)} has a negative size")
    if not 0 <= address < 2**64 or not (address or 0 in shape):
        raise refusal(f"{pointer} is no address of a tensor")
    memory = Borrowed(address, shape, dtype, None)
    if device_named(device) == "cuda":
        return OrtValue(memory, "cuda", device_number(device_id))
    return OrtValue(array_over(memory))
