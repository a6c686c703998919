"""The table of Python's and NumPy's C functions that `c/python/interpreter.h` declares."""

from __future__ import annotations

import ctypes
import functools
import importlib
from ctypes import POINTER, c_char_p, c_void_p, py_object

import numpy as np

from onnxcc.runtime.interrupts import python_functions

_PYTHON_FUNCTIONS = (
    "Py_IncRef",
    "Py_DecRef",
    "PyObject_Type",
    "PyObject_RichCompareBool",
    "PyObject_CallFunction",
    "PyDict_Size",
    "PyDict_GetItem",
    "PyList_New",
    "PyList_SetItem",
    "PyLong_FromLong",
)
_STRING_FUNCTIONS = (
    "PyLong_AsLongLong",
    "PyErr_Clear",
    "PyObject_GetAttrString",
    "PyUnicode_AsUTF8AndSize",
    "PyUnicode_DecodeUTF8",
    "PyBytes_FromStringAndSize",
    "PyBytes_AsString",
    "PyBytes_Size",
)
_NUMPY_FUNCTIONS = {"PyArray_NewFromDescr": 94, "PyArray_SetBaseObject": 282}
"""Each function's index in NumPy's C API table, which its ABI fixes."""
_NUMPY_CORES = {"1": "numpy.core._multiarray_umath", "2": "numpy._core._multiarray_umath"}


def words(*fields: int) -> ctypes.Array[c_void_p]:
    return (c_void_p * len(fields))(*fields)


def _numpy_core() -> str | None:
    return _NUMPY_CORES.get(np.__version__.partition(".")[0])


def knows_numpy() -> bool:
    """Whether this NumPy's ABI is known. If not, the table has none of its functions."""
    return _numpy_core() is not None


def _numpy_functions() -> list[int]:
    if (core := _numpy_core()) is None:
        return [0] * len(_NUMPY_FUNCTIONS)
    unwrap = ctypes.PYFUNCTYPE(POINTER(c_void_p), py_object, c_char_p)
    capsule = importlib.import_module(core)._ARRAY_API
    numpy = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    return [numpy[place] for place in _NUMPY_FUNCTIONS.values()]


@functools.cache
def table() -> ctypes.Array[c_void_p]:
    return words(
        *python_functions(_PYTHON_FUNCTIONS),
        *_numpy_functions(),
        *map(id, (dict, np.ndarray, None)),
        object.__basicsize__,
        *python_functions(_STRING_FUNCTIONS),
        *map(id, (str, bytes)),
    )
