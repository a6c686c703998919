"""Copies of a user's files that stay as they are when the originals are written over.

A mapped file changes under the process that maps it, so onnxcc maps only files of its own.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from onnxcc.cache import digests, files, locks, places, upkeep, workspaces
from onnxcc.system.descriptors import Pin, anonymous_file
from onnxcc.system.files import forbids_code, is_private
from onnxcc.system.lazy import shutil
from onnxcc.system.stamps import reliable_stamp, stamp_of

SMALLEST_SHARED = 1 << 22
"""A smaller file costs less to copy into each process than to keep in the cache."""
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


@contextlib.contextmanager
def stable_copy(path: Path) -> Iterator[Path]:
    """A copy of a library that nobody writes: in the cache, or else in memory."""
    if _is_stable(path):
        yield path
        return
    original = Pin(path)  # another file may be renamed over it meanwhile
    if _is_worth_sharing(original.path) and (shared := shared_copy(original.path, ".so")):
        yield shared.path
    else:
        with anonymous_file(str(path.absolute())) as copy:
            _copy_whole(original.path, copy)
            yield copy


def _is_worth_sharing(library: Path) -> bool:
    is_large = library.stat().st_size >= SMALLEST_SHARED
    return is_large and not forbids_code(places.readable_folder("models", create=True) or library)


def _is_stable(path: Path) -> bool:
    if sys.platform != "linux":
        return True  # there `system.libraries` loads a copy of every library
    is_read_only = not path.stat().st_mode & 0o222 and not os.access(path, os.W_OK)
    return is_read_only or workspaces.is_temporary(path) or path.parent == places.root() / "models"


def _copy_whole(path: Path, copy: Path) -> None:
    before = stamp_of(path)[:-1]  # a rename changes the last field
    shutil.copyfile(path, copy)
    if stamp_of(path)[:-1] != before:
        raise OSError(0, "it changed while it was being read", str(path))


def shared_copy(path: Path, suffix: str) -> Pin | None:
    """The cache's copy, which all processes map. None if the cache cannot or must not have one."""
    with contextlib.suppress(OSError):
        folder = places.readable_folder("models", create=True)
        if folder is None or not (stamp := reliable_stamp(path)) or not path.stat().st_nlink:
            return None
        original = os.path.realpath(path)
        # A copy is not flushed, so none from before a restart is trusted.
        version = digests.digest(stamp, _BOOT_ID.read_bytes())
        copy = folder / f"{digests.digest(original)[:16]}-{version}{suffix}"
        if not _is_copy_of(path, copy) and upkeep.size_limit():
            with locks.turn(copy.with_suffix(".lock")):
                if not _is_copy_of(path, copy):
                    _add(path, copy, original)
        if _is_copy_of(path, copy) and stamp_of(path) == stamp:
            files.mark_used(copy.with_suffix(".report"))
            return Pin(copy)  # it may be evicted at any moment
    return None


def _is_copy_of(path: Path, copy: Path) -> bool:
    return (
        copy.exists()
        and is_private(copy)
        and files.size_and_time(copy) == files.size_and_time(path)
    )


def _add(path: Path, copy: Path, original: str) -> None:
    """Add a file's copy to the cache, and remove the copies of its earlier contents."""
    for earlier in copy.parent.glob(f"{copy.name[:16]}-*"):
        if earlier.suffix != ".lock":
            earlier.unlink(missing_ok=True)
    if upkeep.make_room((status := path.stat()).st_size):
        with workspaces.workspace(copy.parent) as near:
            _copy_whole(path, fresh := near / copy.name)
            fresh.chmod(0o600)
            os.utime(fresh, ns=(status.st_atime_ns, status.st_mtime_ns))
            copy.with_suffix(".report").write_text(json.dumps({"name": original}), "ascii")
            fresh.replace(copy)
