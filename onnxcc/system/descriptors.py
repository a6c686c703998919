"""Files that are reached through a descriptor, which Linux names as /proc/self/fd/N."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path

_FOLDER = Path("/proc/self/fd")
_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279}
"""The system call's number. A Python that was built for an old glibc has no `os.memfd_create`."""
_MFD_CLOEXEC = 1


def path_of(descriptor: int) -> Path:
    return _FOLDER / str(descriptor)


def descriptor_of(path: Path) -> int | None:
    """The descriptor that the path names or links to, if any."""
    linked = path.readlink() if path.parent != _FOLDER and path.is_symlink() else path
    return int(linked.name) if linked.parent == _FOLDER else None


def is_in_memory(path: Path) -> bool:
    descriptor = descriptor_of(path)
    return descriptor is not None and os.readlink(path_of(descriptor)).startswith("/memfd:")


@contextlib.contextmanager
def anonymous_file(name: str) -> Iterator[Path]:
    """An empty file in memory, on Linux. `name` shows only in the process's list of mappings."""
    call, number = ctypes.CDLL(None, use_errno=True).syscall, _MEMFD_CREATE[platform.machine()]
    if (descriptor := call(number, os.fsencode(name)[-200:], _MFD_CLOEXEC)) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    try:
        yield path_of(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def memory_file(path: Path) -> Iterator[None]:
    """On Linux, make `path` a link to an empty file in memory. Elsewhere, do nothing."""
    with contextlib.ExitStack() as held:
        if sys.platform == "linux":
            path.symlink_to(held.enter_context(anonymous_file(path.name)))
            held.callback(path.unlink, missing_ok=True)
        yield


class Pin:
    """On Linux, `path` leads to the same file after that is renamed, replaced or deleted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if sys.platform == "linux":
            descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor).atexit = False
            self.path = path_of(descriptor)
