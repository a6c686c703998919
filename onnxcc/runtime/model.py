"""A compiled model, as Python programs use it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from onnxcc.errors import InputError
from onnxcc.runtime.context import Context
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
        if self._uses_python:
            from onnxcc.runtime.python.provider import Provider  # few models need it

            self._new_context = Provider(self._library).context
        self._idle = [self._new_context(self._library, threads)]
        self._output_names = [port.name for port in self.outputs]

    @property
    def inputs(self) -> tuple[Port, ...]:
        return self._library.inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        return self._library.outputs

    @property
    def _uses_python(self) -> bool:
        """Whether it has strings, maps or images. Only `InferenceSession` compiles such a model."""
        return self._library.python is not None

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name.

        A tensor is an array of its port's type, or nested lists. A sequence is a list of tensors,
        and an optional without a value is None.
        """
        return dict(zip(self._output_names, self._run_in_order(inputs), strict=True))

    def _run_in_order(self, inputs: Mapping[str, Any]) -> list[Any]:
        """As `run`, but gives a list in the order of `outputs`."""
        try:
            context = self._idle.pop()
        except IndexError:
            context = self._new_context(self._library, self._threads)
        try:
            return context.run(inputs)
        finally:
            self._idle.append(context)


def load(path: str | os.PathLike[str], *, threads: int = 0) -> Model:
    """Open a library that onnxcc compiled. By default it runs on one thread per CPU."""
    return Model(path, threads=threads)
