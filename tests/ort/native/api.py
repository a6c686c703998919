"""Calls a libonnxruntime through ctypes."""

import ctypes
import re
from ctypes import POINTER, byref, c_char_p, c_int64, c_void_p

import numpy as np

from onnxcc.ort.native.building import NEWEST_API_VERSION, SONAME, SOURCES

ENTRIES = re.findall(r"^([A-Z]+)\((\w+)\)$", (SOURCES / "entries.h").read_text(), re.MULTILINE)
PLACES = {name: place for place, (_, name) in enumerate(ENTRIES)}
FLOAT, INFO = 1, 1
_LOGGER = ctypes.CFUNCTYPE(None, c_void_p, ctypes.c_int, *[c_char_p] * 4)


class Failure(Exception):
    """Its arguments are a status's message and its code."""


def function(address, count, result=c_void_p):
    return ctypes.CFUNCTYPE(result, *[c_void_p] * count)(address)


def texts(*items):
    return (c_char_p * len(items))(*(item.encode() for item in items))


class Api:
    def __init__(self, folder):
        base = ctypes.CDLL(str(folder / SONAME)).OrtGetApiBase
        base.restype = POINTER(c_void_p)
        self.get_api = function(base()[0], 1, POINTER(c_void_p))
        self.table, self.log = self.get_api(NEWEST_API_VERSION), []
        self._logger = _LOGGER(lambda *given: self.log.append(given[-1].decode()))
        self.env = self.make("CreateEnvWithCustomLogger", self._logger, None, INFO, b"test")

    def raw(self, name, *arguments, result=c_void_p):
        return function(self.table[PLACES[name]], len(arguments), result)(*arguments)

    def check(self, status):
        if status:
            message = self.raw("GetErrorMessage", status, result=c_char_p).decode()
            code = self.raw("GetErrorCode", status, result=ctypes.c_int)
            self.raw("ReleaseStatus", status)
            raise Failure(message, code)

    def call(self, name, *arguments):
        self.check(self.raw(name, *arguments))

    def make(self, name, *arguments):
        """The object that an entry gives in its last parameter."""
        self.call(name, *arguments, byref(out := c_void_p()))
        return out

    def open(self, model, options=None):
        if isinstance(model, bytes):
            return self.make("CreateSessionFromArray", self.env, model, len(model), options)
        return self.make("CreateSession", self.env, bytes(model), options)

    def tensor(self, array):
        """A value in the array's memory."""
        memory, shape = self.make("CreateCpuMemoryInfo", 0, 0), (c_int64 * array.ndim)(*array.shape)
        data = array.ctypes.data, array.nbytes
        return self.make("CreateTensorWithDataAsOrtValue", memory, *data, shape, array.ndim, FLOAT)

    def elements(self, value):
        data = self.make("GetTensorMutableData", value)
        size = self.make("GetTensorSizeInBytes", value).value
        return np.frombuffer(ctypes.string_at(data, size), np.float32).tolist()

    def run(self, session, options=None, **feeds):
        """The elements of the output `y`. The input `x` is [[1, 2]] unless it is given."""
        arrays = {name: np.float32(each) for name, each in {"x": [[1, 2]], **feeds}.items()}
        inputs = (c_void_p * len(arrays))(*map(self.tensor, arrays.values()))
        names = texts(*arrays)
        return self.elements(
            self.make("Run", session, options, names, inputs, len(arrays), texts("y"), 1)
        )

    def answer(self, model, options=None):
        result = self.run(session := self.open(model, options))
        self.raw("ReleaseSession", session)
        return result
