"""Chooses between the driver and CuPy, and answers the requests of `c/gpu/python_launcher.c`."""

from __future__ import annotations

import ctypes
import functools
import importlib
import os
import threading
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int64, c_void_p
from typing import Any

from onnxcc.errors import Error, LoadError
from onnxcc.runtime.gpu.cupy_launcher import CupyLauncher
from onnxcc.system.processes import after_fork

VARIABLE = "ONNXCC_LAUNCHER"


class _Request(ctypes.Structure):
    _fields_ = (
        ("function", c_char_p),
        ("arguments", c_int64 * 4),
        ("problem", c_char_p),
        ("result", c_void_p),
    )


class _ThreadState(threading.local):
    problem = b""
    """The last error's text, kept alive for the library to read."""
    interruption: BaseException | None = None


class PythonLauncher:
    """Serves a library's launcher calls with CuPy.

    No exception can pass through a library, so each becomes the text of an error.
    """

    def __init__(self, launcher: CupyLauncher) -> None:
        self._cupy, self._state = launcher, _ThreadState()
        self._method = functools.cache(self._find_method)
        self.callback = ctypes.CFUNCTYPE(None, POINTER(_Request))(self._answer)

    def _find_method(self, name: bytes) -> tuple[Callable[..., int | None], int]:
        method = getattr(self._cupy, name.decode())
        return method, method.__code__.co_argcount - 1

    def _answer(self, pointer: Any) -> None:
        request = pointer.contents
        try:
            method, count = self._method(request.function)
            request.result = method(*request.arguments[:count])
            request.problem = None
        except Exception as error:
            cause = "" if isinstance(error, Error) else f"CuPy raised {type(error).__name__}: "
            request.problem = self._state.problem = f"{cause}{error}".encode(errors="replace")
        except BaseException as error:
            self._state.interruption = error

    def raise_interruption(self) -> None:
        """Raise the KeyboardInterrupt, or the like, that ended one of this thread's requests."""
        if interruption := self._state.interruption:
            self._state.interruption = None
            raise interruption from None


def chosen_launcher() -> PythonLauncher | None:
    """The launcher on CuPy if that works here. With None, a library calls the driver itself."""
    choice = os.environ.get(VARIABLE, "")
    if choice not in ("", "cupy", "driver"):
        raise LoadError(f"{VARIABLE} must be cupy or driver, not {choice!r}")
    if choice == "driver":
        return None
    with _lock:
        launcher = _cupy_launcher()
    if choice and not launcher:
        raise LoadError(f"{VARIABLE} asks for CuPy, which is not installed or finds no GPU")
    return launcher


_lock = threading.Lock()


def _renew_lock() -> None:
    """Replace the lock after a fork, since the thread that held it is not in the child."""
    global _lock
    _lock = threading.Lock()


after_fork(_renew_lock)


@functools.cache
def _cupy_launcher() -> PythonLauncher | None:
    try:
        cupy = importlib.import_module("cupy")
        return PythonLauncher(CupyLauncher(cupy)) if cupy.cuda.is_available() else None
    except (ImportError, OSError, RuntimeError):
        return None
