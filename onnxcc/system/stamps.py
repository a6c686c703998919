"""Tells that a file has not changed, without reading it."""

from __future__ import annotations

import ctypes
import errno
import os
import sys
import time
from pathlib import Path
from typing import TypeAlias

Stamp: TypeAlias = tuple[int, ...]

TICK_SECONDS = 0.02
COARSE_TICK_SECONDS = 2
"""Two writes within one tick of a file system's clock may get the same time."""
_IN_MEMORY = (0x01021994, 0x858458F6, 0x958458F6)
"""`statfs` types of tmpfs, ramfs and hugetlbfs, which do not time writes through a mapping."""


def stamp_of(path: Path) -> Stamp:
    """A file's stamp. It vouches for the contents only if `reliable_stamp` once gave the same."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def reliable_stamp(path: Path) -> Stamp | None:
    """A stamp that every later write changes, or None if the system cannot promise that.

    A write through a mapping is timed only if its page is clean, so this flushes the file.
    macOS and Windows time such writes late or never.
    """
    if sys.platform != "linux" or _file_system(path) in _IN_MEMORY:
        return None
    stamp = stamp_of(path)
    changed = stamp[-1]
    tick = TICK_SECONDS if changed % 10**9 else COARSE_TICK_SECONDS
    if (wait := tick - (time.time_ns() - changed) / 1e9) > TICK_SECONDS:
        return None
    time.sleep(max(wait, 0))
    with path.open("rb") as file:
        try:
            os.fsync(file.fileno())
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EROFS):  # nothing writes to such a one
                return None
    return stamp if stamp_of(path) == stamp else None


def _file_system(path: Path) -> int:
    fields = (ctypes.c_ulong * 32)()  # room for `struct statfs`, whose first field is the type
    if ctypes.CDLL(None, use_errno=True).statfs(os.fsencode(path), fields):
        raise OSError(code := ctypes.get_errno(), os.strerror(code), str(path))
    return int(fields[0])
