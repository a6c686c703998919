"""Locks between processes and threads. The kernel releases those of a process that is killed."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

if sys.platform == "win32":
    import ctypes
    import hashlib
    from ctypes import c_int, c_void_p, c_wchar_p

    _KERNEL = ctypes.WinDLL("kernel32", use_last_error=True)
    _KERNEL.CreateMutexW.restype = c_void_p
    _KERNEL.CreateMutexW.argtypes = c_void_p, c_int, c_wchar_p
    _KERNEL.CloseHandle.argtypes = (c_void_p,)
    _ALREADY_EXISTS = 183

    @contextlib.contextmanager
    def attempt(path: Path, is_folder: bool = True) -> Iterator[bool]:
        """Lock by creating an object of the path's name. A locked file could not be removed."""
        name = hashlib.sha256(os.fsencode(os.path.normcase(os.path.realpath(path)))).hexdigest()
        ctypes.set_last_error(0)
        if not (handle := _KERNEL.CreateMutexW(None, False, f"Global\\onnxcc-{name}")):
            raise ctypes.WinError(ctypes.get_last_error())
        try:
            yield ctypes.get_last_error() != _ALREADY_EXISTS and (not is_folder or path.is_dir())
        finally:
            _KERNEL.CloseHandle(handle)

else:
    import fcntl

    _descriptors: set[int] = set()

    def _close_inherited() -> None:
        """Close the locks in a forked child, which would otherwise hold them until it ends."""
        while _descriptors:
            os.close(_descriptors.pop())

    os.register_at_fork(after_in_child=_close_inherited)

    @contextlib.contextmanager
    def attempt(path: Path, is_folder: bool = True) -> Iterator[bool]:
        """Lock a folder, or a file that need not exist.

        Gives False if another has it locked, or has just removed it.
        """
        flags = os.O_DIRECTORY if is_folder else os.O_RDWR | os.O_CREAT
        descriptor = os.open(path, flags | os.O_NOFOLLOW, 0o600)
        _descriptors.add(descriptor)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_held = os.path.samestat(os.fstat(descriptor), path.stat())
            except (BlockingIOError, FileNotFoundError):
                is_held = False
            yield is_held
        finally:
            if descriptor in _descriptors:
                _descriptors.remove(descriptor)
                os.close(descriptor)
