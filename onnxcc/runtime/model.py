"""A compiled model, as Python programs use it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from onnxcc.errors import InputError
from onnxcc.runtime.context import Context
from onnxcc.runtime.feeds import accept
from onnxcc.runtime.library import Library, Port


class Model:
    """A loaded library. Get one from `onnxcc.compile` or `onnxcc.load`.

    Any number of threads may call `run` at once.
    """

    def __init__(self, path: str | os.PathLike[str], *, threads: int = 0) -> None:
        if not 0 <= threads < 2**31:
            raise InputError(f"{threads} is not a thread count; 0 gives one thread per CPU")
        self._library, self._threads = Library(Path(path)), threads
        self._new_context: Callable[[Library, int], Context] = Context
        if self.uses_python:
            from onnxcc.runtime.python.provider import Provider  # few models need it

            self._new_context = Provider(self._library).context
        self._idle = [self._new_context(self._library, threads)]
        self._input_names = {port.name for port in self.inputs}

    @property
    def inputs(self) -> tuple[Port, ...]:
        return self._library.inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        return self._library.outputs

    @property
    def uses_python(self) -> bool:
        """Whether it has strings, maps or images. Only `InferenceSession` compiles such a model."""
        return self._library.python is not None

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name.

        A tensor is an array of its port's type, or nested lists. A sequence is a list of tensors,
        and an optional without a value is None.
        """
        if not hasattr(inputs, "get"):
            raise InputError(f"give the inputs by name, in a dict, not as {type(inputs).__name__}")
        if not self._input_names.issuperset(inputs):
            unknown = next(name for name in inputs if name not in self._input_names)
            known = ", ".join(repr(port.name) for port in self.inputs) or "none"
            raise InputError(f"the model has no input {unknown!r}; its inputs are {known}")
        given = [accept(port, inputs.get(port.name)) for port in self._library.inputs]
        try:
            context = self._idle.pop()
        except IndexError:
            context = self._new_context(self._library, self._threads)
        try:
            outputs = context.run(given)
        finally:
            self._idle.append(context)
        return {port.name: value for port, value in zip(self.outputs, outputs, strict=True)}


def load(path: str | os.PathLike[str], *, threads: int = 0) -> Model:
    """Open a library that onnxcc compiled. By default it runs on one thread per CPU."""
    return Model(path, threads=threads)
