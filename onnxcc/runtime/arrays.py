"""The fast path into a library for a dict of plain arrays: the structs of `c/python/arrays.c`."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import c_void_p, py_object
from typing import Any, TypeAlias

from onnxcc.runtime import interpreter, interrupts, values
from onnxcc.runtime.interpreter import words
from onnxcc.runtime.library import Kind, Library, RunOptions

Entry: TypeAlias = Callable[..., list[Any] | int]
"""Returns the outputs, a failed run's status, or 0 for feeds that need converting."""

_RUN = ctypes.PYFUNCTYPE(py_object, c_void_p, py_object)
_RUN_INTO = ctypes.PYFUNCTYPE(py_object, c_void_p, py_object, py_object)


def _objects(objects: Sequence[Any]) -> ctypes.Array[py_object[Any]]:
    return (py_object * len(objects))(*objects)


def entries(
    library: Library, context: c_void_p, options: RunOptions, owner: Callable[[int], object]
) -> tuple[Entry, Entry]:
    """Bind the fast path to a context: for feeds, and for feeds and output buffers.

    `owner` takes ownership of the output at an address.
    """
    inputs, outputs = library.c_inputs, library.c_outputs
    is_plain = all(port.kind is Kind.TENSOR for port in inputs)
    is_plain &= all(port.kind is not Kind.SEQUENCE for port in outputs)
    run = library.binding(b"numpy-4")
    if not any(port.dtype.hasobject for port in (*inputs, *outputs)):
        run = run or library.binding(b"numpy-2")
    if not (is_plain and run and interrupts.TABLE and interpreter.knows_numpy()):
        return _decline, _decline
    tables: tuple[ctypes.Array[Any], ...] = (
        values.blank(len(inputs)),
        values.blank(len(outputs)),
        _objects([port.name for port in inputs]),
        _objects([port.dtype for port in inputs]),
        _objects([port.dtype for port in outputs]),
        words(*[0] * len(inputs)),
    )
    for_buffers: tuple[ctypes.Array[Any], ...] = (
        values.blank(len(outputs)),
        _objects([port.name for port in outputs]),
        words(*[0] * len(outputs)),
    )
    plan: Any = words(
        ctypes.addressof(interpreter.table()),
        context.value or 0,
        *map(ctypes.addressof, tables),
        id(owner),
        *map(ctypes.addressof, (interrupts.TABLE, options)),
        *map(ctypes.addressof, for_buffers),
    )
    plan.referents = tables, for_buffers, owner, options
    run_into = library.binding(b"numpy-buffers-2")
    with_buffers = functools.partial(_RUN_INTO(run_into), plan) if run_into else _decline
    return functools.partial(_RUN(run), plan), with_buffers


def _decline(*_: object) -> int:
    return 0
