"""A compiled model, as Python programs use it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxcc.errors import InputError
from onnxcc.runtime.context import Context
from onnxcc.runtime.library import MAX_RANK, Library, Port


class Model:
    """A loaded library. Get one from `onnxcc.compile` or `onnxcc.load`.

    Any number of threads may call `run` at once.
    """

    def __init__(self, path: str | os.PathLike[str], *, threads: int = 0) -> None:
        if not 0 <= threads < 2**31:
            raise InputError(f"{threads} is not a thread count; 0 gives one thread per CPU")
        self._library, self._threads = Library(Path(path)), threads
        self._idle = [Context(self._library, threads)]
        self._input_names = {port.name for port in self.inputs}

    @property
    def inputs(self) -> tuple[Port, ...]:
        return self._library.inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        return self._library.outputs

    def run(self, inputs: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
        """The outputs by name. An input is an array of its port's type, or nested lists."""
        if not hasattr(inputs, "get"):
            raise InputError(f"give the inputs by name, in a dict, not as {type(inputs).__name__}")
        if not self._input_names.issuperset(inputs):
            unknown = next(name for name in inputs if name not in self._input_names)
            known = ", ".join(repr(port.name) for port in self.inputs) or "none"
            raise InputError(f"the model has no input {unknown!r}; its inputs are {known}")
        arrays = [_as_array(port, inputs.get(port.name)) for port in self._library.inputs]
        try:
            context = self._idle.pop()
        except IndexError:
            context = Context(self._library, self._threads)
        try:
            outputs = context.run(arrays)
        finally:
            self._idle.append(context)
        return {port.name: array for port, array in zip(self.outputs, outputs, strict=True)}


def load(path: str | os.PathLike[str], *, threads: int = 0) -> Model:
    """Open a library that onnxcc compiled. By default it runs on one thread per CPU."""
    return Model(path, threads=threads)


def _as_array(port: Port, value: Any) -> NDArray[Any] | None:
    if value is None:
        return None
    if isinstance(value, list | tuple | int | float) and not isinstance(value, np.generic):
        value = _from_numbers(port, value)
    array: NDArray[Any] = np.asarray(value, order="C")
    if array.dtype != port.dtype:
        raise InputError(f"input {port.name!r} must be {port.dtype}, but is {array.dtype}")
    if array.ndim > MAX_RANK:
        raise InputError(f"input {port.name!r} must have rank {len(port.shape)}, not {array.ndim}")
    return array


def _from_numbers(port: Port, numbers: Any) -> NDArray[Any]:
    """Plain numbers take the port's type, unless that would change an integer's value."""
    try:
        array = np.array(numbers, port.dtype)
        if np.array(numbers).dtype.kind in "OSU":  # NumPy reads None as NaN, and parses text
            raise ValueError("it holds something other than numbers")
        if port.dtype.kind in "biu" and not np.array_equal(array, np.array(numbers, object)):
            raise ValueError("its values would change")
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"input {port.name!r} cannot become {port.dtype}: {error}") from None
    return array
