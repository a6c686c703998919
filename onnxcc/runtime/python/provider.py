"""Runs a library that has strings or maps as ports, or that calls back into Python."""

from __future__ import annotations

import ctypes
import functools
import json
import threading
import weakref
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from ctypes import c_char_p, c_int64, c_void_p
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxcc.errors import RunError
from onnxcc.runtime import values
from onnxcc.runtime.context import Context, Setup
from onnxcc.runtime.library import Library, Port, numpy_type, type_code
from onnxcc.runtime.output_buffers import OutputBuffers
from onnxcc.runtime.python import engines
from onnxcc.runtime.python.functions import FUNCTIONS
from onnxcc.runtime.python.texts import Constants, RunTexts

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
        assert library.python is not None
        self.constants = Constants(json.loads(library.python.texts))
        partitions = engines.start(engines.partitions_of(library), threads)
        self.function = functools.cache(functools.partial(_function, partitions))

    def context(self, library: Library, setup: Setup) -> Context:
        return _PythonContext(library, setup, self)


def _function(
    partitions: Sequence[engines.Started], name: bytes, settings: bytes
) -> Callable[..., Any]:
    if name.decode() == engines.FUNCTION:
        return partitions[int(json.loads(settings)["number"])]
    return functools.partial(FUNCTIONS[name.decode()], **json.loads(settings))


class _PythonContext(Context):
    def __init__(self, library: Library, setup: Setup, provider: Provider) -> None:
        self.provider, self.texts = provider, RunTexts(provider.constants)
        super().__init__(library, setup, self.texts.table)
        self.input_names = [port.name for port in library.c_inputs]
        self.decoders = [_decoder(port, self.texts) for port in library.outputs]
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
            parts = iter(super().run(feeds, on_gpu, buffers))
            return [decode(parts) for decode in self.decoders]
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
            self.texts.forget()
            self.results, self.failures = {}, {}

    def run_accepted(
        self, given: Sequence[Any], on_gpu: Collection[str], buffers: OutputBuffers
    ) -> list[Any]:
        parts = [part for value in given for part in (value if type(value) is tuple else [value])]
        if not (on_gpu or buffers):  # conversion may have made the inputs plain
            outputs = self.run_arrays(dict(zip(self.input_names, parts, strict=True)))
            if isinstance(outputs, list):
                return outputs
            self.raise_for(outputs)
        return super().run_accepted([_each(self._encoded, part) for part in parts], on_gpu, buffers)

    def _encoded(self, array: NDArray[Any]) -> NDArray[Any]:
        return self.texts.handles(array) if array.dtype.hasobject else array

    def _argument(self, value: bytes) -> NDArray[Any]:
        _, code, shape, address = values.fields_of(value)
        dtype = numpy_type(code)
        if 0 in shape:  # it may have no address
            return np.zeros(shape, dtype)
        array = values.array_at(address, shape, dtype, None)
        return self.texts.texts(array) if dtype.hasobject else array.copy()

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
        encoded = [np.asarray(self._encoded(array), order="C") for array in returned]
        results = values.blank(len(returned))
        for index, array in enumerate(returned):
            values.put_tensor(results, index, type_code(array.dtype), encoded[index])
        self.results[threading.get_ident()] = results, encoded
        request.results = ctypes.addressof(results)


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


def _decoder(port: Port, texts: RunTexts) -> Callable[[Iterator[Any]], Any]:
    """A function that makes an output's value from the next of the library's outputs."""

    def take(dtype: np.dtype[Any]) -> Callable[[Iterator[Any]], Any]:
        return (lambda parts: _each(texts.texts, next(parts))) if dtype.hasobject else next

    if port.key_dtype is None:
        return take(port.dtype)
    keys, rows = take(port.key_dtype), take(port.dtype)
    return lambda parts: _maps(keys(parts).tolist(), rows(parts))


def _maps(keys: list[Any], rows: NDArray[Any]) -> Any:
    if rows.ndim == 1:
        return dict(zip(keys, rows.tolist(), strict=False))
    if len(rows) <= 2 * len(keys):
        return list(map(dict, map(zip, repeat(keys), rows.tolist())))
    # For many rows, copying a dict and filling it by columns takes half the time.
    maps = list(map(dict.copy, repeat(dict.fromkeys(keys), len(rows))))
    for key, column in zip(keys, rows.T.tolist(), strict=False):
        for each, value in zip(maps, column, strict=True):
            each[key] = value
    return maps


def _each(convert: Callable[[NDArray[Any]], NDArray[Any]], value: Any) -> Any:
    """Converts a tensor, or the items of a sequence."""
    if value is None:
        return None
    return list(map(convert, value)) if isinstance(value, list) else convert(value)
