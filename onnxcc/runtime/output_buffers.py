"""Checks the buffers that a Python caller gives for outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from onnxcc.errors import InputError
from onnxcc.runtime.feeds import Borrow
from onnxcc.runtime.gpu.arrays import DeviceArray
from onnxcc.runtime.gpu.inputs import Borrowed
from onnxcc.runtime.library import Kind, Port

OutputBuffers: TypeAlias = Mapping[str, Any]
"""The arrays, on the host or the GPU, that a run writes in place, by output name."""


def accept_buffers(
    ports: Sequence[Port], buffers: OutputBuffers, borrow: Borrow
) -> dict[str, NDArray[Any] | Borrowed]:
    by_name = {port.name: port for port in ports}
    if unknown := buffers.keys() - by_name.keys():
        known = ", ".join(map(repr, by_name))
        raise InputError(f"the model has no output {unknown.pop()!r}; its outputs are {known}")
    accepted = {}
    for name, buffer in buffers.items():
        try:
            accepted[name] = _accept(by_name[name], buffer, borrow)
        except (BufferError, RuntimeError, TypeError) as error:  # its producer's too
            raise InputError(f"the buffer for output {name!r} cannot be used: {error}") from None
    return accepted


def _accept(port: Port, buffer: Any, borrow: Borrow) -> NDArray[Any] | Borrowed:
    if port.kind is not Kind.TENSOR or port.optional or port.dtype.hasobject:
        raise BufferError(f"the output is {port.type}, not a tensor of numbers")
    if isinstance(buffer, np.ndarray):
        if not buffer.flags.writeable:
            raise BufferError("it is read-only")
        if not buffer.flags.c_contiguous:
            raise BufferError("it is not contiguous in row-major order")
        checked: NDArray[Any] | Borrowed = buffer
    elif isinstance(borrowed := borrow(buffer), Borrowed):
        checked = borrowed
    elif isinstance(buffer, DeviceArray):
        raise BufferError("it is not in the memory of this model's GPU")
    else:
        raise BufferError(f"it is a {type(buffer).__name__}, not an array")
    if checked.dtype != port.dtype:
        raise BufferError(f"it must be {port.dtype}, but is {checked.dtype}")
    if port.has_rank and checked.ndim != len(port.shape):
        raise BufferError(f"it must have rank {len(port.shape)}, but has rank {checked.ndim}")
    return checked
