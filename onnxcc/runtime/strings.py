"""Passes arrays of `str` to and from a library, through `c/python/strings.c`.

A byte that is not UTF-8 becomes a lone surrogate, as in Python's file names, and back.
"""

from __future__ import annotations

import ctypes
import threading
from ctypes import c_bool, c_char_p, c_int64, c_void_p, py_object
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from onnxcc.errors import InputError
from onnxcc.runtime import interpreter
from onnxcc.runtime.library import Library

_STRING = np.dtype([("data", np.uintp), ("length", np.uintp)])
_PACK = ctypes.PYFUNCTYPE(py_object, c_void_p, c_void_p, c_int64, c_int64)
_UNPACK = ctypes.PYFUNCTYPE(c_bool, c_void_p, c_void_p, c_int64, c_void_p)
_INTERN = ctypes.PYFUNCTYPE(c_bool, c_void_p, c_char_p, c_void_p, c_int64, c_void_p)
_LOOK_UP = ctypes.PYFUNCTYPE(None, c_void_p, c_void_p, c_int64, c_void_p)


class Strings(Protocol):
    """The forms of strings at a library's ports, and in its calls into Python."""

    def pack(self, texts: NDArray[Any]) -> NDArray[Any]:
        """The elements of an input, for a contiguous array of objects."""

    def unpack(self, address: int, shape: tuple[int, ...]) -> NDArray[Any]:
        """An array of objects, for the elements of an output."""

    def intern(self, texts: NDArray[Any]) -> NDArray[np.int64]:
        """The handles for a call's result. They last until the run ends."""

    def look_up(self, address: int, shape: tuple[int, ...]) -> NDArray[Any]:
        """An array of objects, for the handles of a call's argument."""


class LibraryStrings:
    """`Strings` in the table of one context. Calls from parallel branches may use it at once."""

    def __init__(self, library: Library, context: c_void_p) -> None:
        self._python, self._context, self._lock = interpreter.table(), context, threading.Lock()
        self._pack = _PACK(library.binding(b"pack-strings-1"))
        self._unpack = _UNPACK(library.binding(b"unpack-strings-1"))
        self._intern = _INTERN(library.binding(b"intern-strings-1"))
        self._look_up = _LOOK_UP(library.binding(b"look-up-strings-1"))

    def pack(self, texts: NDArray[Any]) -> NDArray[Any]:
        if (packed := self._pack(self._python, texts.ctypes.data, 0, texts.size)) is None:
            encoded = np.fromiter(map(_encode, texts.flat), object, texts.size)
            packed = self._pack(self._python, encoded.ctypes.data, 0, texts.size)
        return np.ndarray(texts.shape, _STRING, packed)

    def unpack(self, address: int, shape: tuple[int, ...]) -> NDArray[Any]:
        texts = np.empty(shape, object)
        self._unpack(self._python, address, texts.size, texts.ctypes.data)
        return texts

    def intern(self, texts: NDArray[Any]) -> NDArray[np.int64]:
        strings, handles = self.pack(texts), np.empty(texts.shape, np.int64)
        arguments = strings.ctypes.data, texts.size, handles.ctypes.data
        with self._lock:
            if not self._intern(self._context, b"", *arguments):
                raise MemoryError("there is no room for its strings")
        return handles

    def look_up(self, address: int, shape: tuple[int, ...]) -> NDArray[Any]:
        strings = np.empty(shape, _STRING)
        with self._lock:
            self._look_up(self._context, address, strings.size, strings.ctypes.data)
            return self.unpack(strings.ctypes.data, shape)


def _encode(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        raise InputError(f"a string cannot become UTF-8: {error}") from None
