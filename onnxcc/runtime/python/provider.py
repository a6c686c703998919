"""Runs a library that calls back into Python."""

from __future__ import annotations

import ctypes
import functools
import json
import threading
import weakref
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from ctypes import c_char_p, c_int64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxcc.errors import RunError
from onnxcc.runtime import values
from onnxcc.runtime.context import Context, Setup
from onnxcc.runtime.library import Library, numpy_type, type_code
from onnxcc.runtime.output_buffers import OutputBuffers
from onnxcc.runtime.python import engines
from onnxcc.runtime.python.functions import FUNCTIONS
from onnxcc.runtime.python.hashed_strings import HashedStrings

_CALL = ctypes.CFUNCTYPE(None, c_void_p)
"""`python_call` of `c/python/provider.h`."""


class _Request(ctypes.Structure):
    _fields_ = (
        ("node", c_char_p),
        ("function", c_char_p),
        ("attributes", c_char_p),
        ("arguments", c_void_p),
        ("count", c_int64),
        ("results", c_void_p),
    )


class Provider:
    """What the contexts of one library share."""

    def __init__(self, library: Library, threads: int) -> None:
        partitions = engines.start(engines.partitions_of(library), threads)
        self.function = functools.cache(functools.partial(_function, partitions))

    def context(self, library: Library, setup: Setup) -> Context:
        assert library.python is not None
        return (_HashingContext if library.python.texts else _PythonContext)(library, setup, self)


def _function(
    partitions: Sequence[engines.Started], name: bytes, settings: bytes
) -> Callable[..., Any]:
    if name.decode() == engines.FUNCTION:
        return partitions[int(json.loads(settings)["number"])]
    return functools.partial(FUNCTIONS[name.decode()], **json.loads(settings))


class _PythonContext(Context):
    def __init__(self, library: Library, setup: Setup, provider: Provider) -> None:
        super().__init__(library, setup)
        self.provider = provider
        self.results: dict[int, object] = {}
        """The results of each thread's last call, kept alive until the library has copied them."""
        self.failures: dict[str | None, BaseException] = {}
        """Exceptions by node, as calls may fail concurrently. The key is None outside any call."""
        # Through a proxy, so that no cycle keeps the context and its workspace alive.
        proxy = weakref.proxy(self)
        answers = _answers(proxy)
        next(answers)
        self.callbacks = _CALL(answers.send), _CALL(lambda address: proxy.answer(address))
        assert library.python is not None
        library.python.connect(self.handle, *(ctypes.cast(f, c_void_p) for f in self.callbacks))

    def run(
        self, feeds: Mapping[str, Any], on_gpu: Collection[str], buffers: OutputBuffers | None
    ) -> list[Any]:
        try:
            return super().run(feeds, on_gpu, buffers)
        except RunError as error:
            reported = str(error).rstrip("\ufffd")  # a long name is cut short
            for failure in self.failures.values():
                if not isinstance(failure, Exception):  # such as KeyboardInterrupt
                    raise failure from None
            for node, failure in self.failures.items():
                if node is None or node.startswith(reported):
                    raise RunError(f"{error}: {failure}") from failure
            raise
        finally:
            self.results, self.failures = {}, {}

    def _encoded(self, result: NDArray[Any]) -> NDArray[Any]:
        array = np.asarray(result, order="C")
        return self.strings.intern(array) if array.dtype.hasobject else array

    def _argument(self, value: bytes) -> NDArray[Any]:
        _, code, shape, address = values.fields_of(value)
        dtype = numpy_type(code)
        if 0 in shape:  # it may have no address
            return np.zeros(shape, dtype)
        if dtype.hasobject:
            return self.strings.look_up(address, shape)
        return values.array_at(address, shape, dtype, None).copy()

    def answer(self, address: int) -> None:
        request = _Request.from_address(address)
        try:
            self._call(request)
        except BaseException as error:
            self.failures[request.node.decode(errors="replace")] = error

    def _call(self, request: _Request) -> None:
        function = self.provider.function(request.function, request.attributes)
        given = function(*map(self._argument, values.values_at(request.arguments, request.count)))
        returned = given if isinstance(given, tuple) else (given,)
        encoded = list(map(self._encoded, returned))
        results = values.blank(len(returned))
        for index, array in enumerate(returned):
            values.put_tensor(results, index, type_code(array.dtype), encoded[index])
        self.results[threading.get_ident()] = results, encoded
        request.results = ctypes.addressof(results)


class _HashingContext(_PythonContext):
    """For a library of onnxcc 0.1.0, which leaves the interning of strings to Python."""

    strings: HashedStrings

    def __init__(self, library: Library, setup: Setup, provider: Provider) -> None:
        super().__init__(library, setup, provider)
        assert library.python is not None
        self.strings = HashedStrings(json.loads(library.python.texts))

    def run(
        self, feeds: Mapping[str, Any], on_gpu: Collection[str], buffers: OutputBuffers | None
    ) -> list[Any]:
        try:
            return super().run(feeds, on_gpu, buffers)
        finally:
            self.strings.forget()


def _answers(context: _PythonContext) -> Generator[None, int, None]:
    """Serve the library's calls. An exception cannot pass through it, so `run` raises it later.

    Python handles a signal as soon as it is entered. A function would not have reached its `try`
    by then, but a generator resumes inside it.
    """
    while True:
        try:
            while True:
                address = yield
                context.answer(address)
        except GeneratorExit:
            return
        except BaseException as error:
            context.failures[None] = error
