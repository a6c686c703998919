"""The two ways to stop a run: a flag, and the handler of a signal. See `c/python/interrupts.c`."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterable
from ctypes import c_void_p

from onnxcc.errors import RunError
from onnxcc.system.processes import after_fork

_PYTHON_FUNCTIONS = (
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "PyErr_CheckSignals",
    "PyErr_Fetch",
    "PyErr_Restore",
    "PyThread_get_thread_ident",
)


class CancelledError(RunError):
    """A run was stopped by its `CancelFlag`."""


class CancelFlag(ctypes.c_int32):
    """While its `value` is true, the runs that were given it stop. Any thread may set it."""


def python_functions(names: Iterable[str]) -> list[int]:
    return [ctypes.cast(ctypes.pythonapi[name], c_void_p).value or 0 for name in names]


def _table() -> ctypes.Array[c_void_p] | None:
    if not hasattr(getattr(ctypes, "pythonapi", None), "PyErr_CheckSignals"):
        return None
    fields = *python_functions(_PYTHON_FUNCTIONS), threading.main_thread().ident
    table = (c_void_p * len(fields))(*fields)
    after_fork(lambda: table.__setitem__(-1, threading.get_ident()))
    return table


TABLE = _table()
"""The `struct interrupts`, or None if the interpreter does not export CPython's C API."""
