"""Loads a library so that its file can be replaced or removed, and the new one loaded beside it."""

from __future__ import annotations

import _ctypes
import contextlib
import ctypes
import itertools
import mmap
import os
import sys
import weakref
from collections.abc import Iterator
from ctypes import c_int, c_long, c_size_t, c_void_p
from pathlib import Path

CUDA_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"

if sys.platform == "win32":
    import shutil
    import tempfile

    class Loaded:
        """A loaded copy of a library: Windows knows a library by its path, and locks its file."""

        def __init__(self, path: Path) -> None:
            folder = Path(tempfile.gettempdir(), "onnxcc-loaded")
            folder.mkdir(exist_ok=True)
            for earlier in folder.glob("*.dll"):
                _remove_unless_used(earlier)
            descriptor, name = tempfile.mkstemp(".dll", dir=folder)
            self._copy = Path(name)
            with self._copy.open("rb"):  # so that it counts as used
                with open(descriptor, "wb") as copy, path.open("rb") as original:
                    shutil.copyfileobj(original, copy)
                self.native = ctypes.CDLL(name)
            weakref.finalize(self, _unload, self.native._handle, self._copy).atexit = False

        def __bytes__(self) -> bytes:
            return self._copy.read_bytes()

    def _unload(handle: int, copy: Path) -> None:
        _ctypes.FreeLibrary(handle)
        _remove_unless_used(copy)

    def _remove_unless_used(copy: Path) -> None:
        with contextlib.suppress(OSError):
            copy.unlink()

else:
    # Python's own `mmap` would hold a file descriptor for each model.
    _LIBC = ctypes.CDLL(None, use_errno=True)
    _map, _unmap = _LIBC["mmap"], _LIBC["munmap"]
    _map.restype, _map.argtypes = c_void_p, (c_void_p, c_size_t, c_int, c_int, c_int, c_long)
    _unmap.argtypes = c_void_p, c_size_t
    _MAP_FAILED = c_void_p(-1).value
    _openings = itertools.count(1)

    class Loaded:
        """A library that is unloaded once nothing refers to it. Its bytes are mapped, not read."""

        def __init__(self, path: Path) -> None:
            with _new_name(path.absolute()) as name, open(name, "rb") as file:
                self._size = size = os.fstat(file.fileno()).st_size
                self._address = _map(None, size, mmap.PROT_READ, mmap.MAP_PRIVATE, file.fileno(), 0)
                if self._address == _MAP_FAILED:
                    raise OSError(code := ctypes.get_errno(), os.strerror(code))
                weakref.finalize(self, _unmap, self._address, size).atexit = False
                self.native = ctypes.CDLL(name)
            weakref.finalize(self, _ctypes.dlclose, self.native._handle).atexit = False

        def __bytes__(self) -> bytes:
            return (ctypes.c_char * self._size).from_address(self._address).raw

    @contextlib.contextmanager
    def _new_name(path: Path) -> Iterator[str]:
        """A spelling of the library's path that the loader has not seen.

        For a known name the loader returns the library that it has, even if the file was
        recompiled. Linux's loader takes a path with redundant `/.` parts for a new name, and
        compares the files.
        """
        if sys.platform == "linux":
            padding = "".join("/." if bit == "1" else "//." for bit in f"{next(_openings):b}")
            yield f"{path.parent}{padding}/{path.name}"
        else:
            import shutil
            import tempfile

            with tempfile.TemporaryDirectory(prefix="onnxcc-") as folder:
                yield shutil.copyfile(path, os.path.join(folder, path.name))
