"""Digests of all that decides what a library holds."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from onnxcc import system
from onnxcc.cache import files, places
from onnxcc.system.processes import cpu_identity
from onnxcc.system.stamps import COARSE_TICK_SECONDS, reliable_stamp, stamp_of

PACKAGE = Path(__file__).parent.parent
_NO_PART_OF_A_LIBRARY = {"__pycache__", "cli", "devtools", "distributed", "training"}


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _note(*stamps: object) -> tuple[Path | None, str | None]:
    """The file that keeps the digest of what has these stamps, and the digest if it is there."""
    notes = places.readable_folder("digests", create=True)
    note = notes and notes / f"{digest(*stamps)}.digest"
    with contextlib.suppress(OSError, ValueError):
        if note and len(known := bytes.fromhex(note.read_bytes().decode()).hex()) == len(note.stem):
            files.mark_used(note)
            return note, known
    return note, None


def file_digest(path: Path) -> str:
    """The SHA-256 of the file's contents, which are read only if its stamp is new."""
    note, known = _note("flushed", stamp := stamp_of(path))
    if known:
        return known
    is_reliable = note and reliable_stamp(path) == stamp
    found = files.read_digest(path)
    if note and is_reliable and stamp_of(path) == stamp:
        files.remember(note, found)
    return found


def content_digest(model: Path | bytes) -> str:
    return file_digest(model) if isinstance(model, Path) else hashlib.sha256(model).hexdigest()


@functools.cache
def environment() -> str:
    """A digest of onnxcc's code and of the CPU's instruction sets."""
    return digest(code_digest(), system.name(), cpu_identity())


@functools.cache
def code_digest() -> str:
    """A digest of the package's files, which are read only if the stamp of one is new."""
    stamps = sorted(_stamps_in(PACKAGE))
    note, known = _note(stamps)
    if known:
        return known
    code, settled = hashlib.sha256(), time.time_ns() - COARSE_TICK_SECONDS * 10**9
    for path, *_ in stamps:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            code.update(file.read())
    if note and all(max(modified, changed) < settled for _, _, modified, changed in stamps):
        files.remember(note, code.hexdigest())
    return code.hexdigest()


def _stamps_in(folder: str | Path) -> Iterator[tuple[str, int, int, int]]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir():
                with contextlib.suppress(OSError):
                    status = entry.stat()
                    yield entry.path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            elif entry.name not in _NO_PART_OF_A_LIBRARY:
                yield from _stamps_in(entry.path)
