"""The fast path into a library for a dict of plain arrays: the structs of `c/python/arrays.c`."""

from __future__ import annotations

import ctypes
import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from ctypes import POINTER, c_char_p, c_void_p, py_object
from typing import Any, TypeAlias

import numpy as np

from onnxcc.runtime import interrupts, values
from onnxcc.runtime.library import Kind, Library, RunOptions

Entry: TypeAlias = Callable[..., list[Any] | int]
"""Returns the outputs, a failed run's status, or 0 for feeds that need converting."""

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
    "PyObject_GetItem",
    "PyLong_AsLongLong",
    "PyErr_Clear",
    "PyObject_GetAttrString",
    "PyUnicode_FromKindAndData",
)
_INT64 = np.dtype(np.int64)
_NUMPY_FUNCTIONS = {"PyArray_NewFromDescr": 94, "PyArray_SetBaseObject": 282}
"""Each function's index in NumPy's C API table, which its ABI fixes."""
_NUMPY_ABIS = ("1", "2")
_RUN = ctypes.PYFUNCTYPE(py_object, c_void_p, py_object)
_RUN_INTO = ctypes.PYFUNCTYPE(py_object, c_void_p, py_object, py_object)


def _words(*fields: int) -> ctypes.Array[c_void_p]:
    return (c_void_p * len(fields))(*fields)


def _objects(objects: Sequence[Any]) -> ctypes.Array[py_object[Any]]:
    return (py_object * len(objects))(*objects)


@functools.cache
def _interpreter() -> ctypes.Array[c_void_p] | None:
    """The `struct interpreter`, or None if this NumPy's ABI is unknown."""
    major = np.__version__.partition(".")[0]
    if major not in _NUMPY_ABIS:
        return None
    core = importlib.import_module(f"numpy.{'core' if major == '1' else '_core'}._multiarray_umath")
    unwrap = ctypes.PYFUNCTYPE(POINTER(c_void_p), py_object, c_char_p)
    numpy = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(core._ARRAY_API, None)
    return _words(
        *interrupts.python_functions(_PYTHON_FUNCTIONS),
        *(numpy[place] for place in _NUMPY_FUNCTIONS.values()),
        *map(id, (dict, np.ndarray, None)),
        object.__basicsize__,
        *interrupts.python_functions(_STRING_FUNCTIONS),
        *map(id, (str, _INT64)),
    )


def entries(
    library: Library,
    context: c_void_p,
    options: RunOptions,
    owner: Callable[[int], object],
    handles: Mapping[str, int] | None,
) -> tuple[Entry, Entry]:
    """Bind the fast path to a context: for feeds, and for feeds and output buffers.

    `owner` takes ownership of the output at an address.
    `handles` must have a handle for any string that is fed. Strings come out as their handles.
    """
    inputs, outputs = library.c_inputs, library.c_outputs
    is_plain = all(port.kind is Kind.TENSOR for port in inputs)
    is_plain &= all(port.kind is not Kind.SEQUENCE for port in outputs)
    takes_strings = any(port.dtype.hasobject for port in inputs)
    run = library.binding(b"numpy-3")
    run = run or library.binding(b"numpy-strings-1" if takes_strings else b"numpy-2")
    if not (is_plain and run and interrupts.TABLE and (python := _interpreter())):
        return _decline, _decline
    tables: tuple[ctypes.Array[Any], ...] = (
        values.blank(len(inputs)),
        values.blank(len(outputs)),
        _objects([port.name for port in inputs]),
        _objects([port.dtype for port in inputs]),
        _objects([values.stored_type(port.dtype) for port in outputs]),
        _words(*[0] * len(inputs)),
    )
    for_buffers: tuple[ctypes.Array[Any], ...] = (
        values.blank(len(outputs)),
        _objects([port.name for port in outputs]),
        _words(*[0] * len(outputs)),
    )
    plan: Any = _words(
        ctypes.addressof(python),
        context.value or 0,
        *map(ctypes.addressof, tables),
        id(owner),
        *map(ctypes.addressof, (interrupts.TABLE, options)),
        id(handles),
        *map(ctypes.addressof, for_buffers),
    )
    plan.referents = tables, for_buffers, owner, options, handles
    run_into = library.binding(b"numpy-buffers-1")
    with_buffers = functools.partial(_RUN_INTO(run_into), plan) if run_into else _decline
    return functools.partial(_RUN(run), plan), with_buffers


def _decline(*_: object) -> int:
    return 0
