"""Digests of all that decides what a library holds."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from pathlib import Path

from onnxcc import system
from onnxcc.cache import files, places
from onnxcc.system.processes import cpu_identity
from onnxcc.system.stamps import reliable_stamp, stamp_of

PACKAGE = Path(__file__).parent.parent


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def file_digest(path: Path) -> str:
    """The SHA-256 of the file's contents, which are read only if its stamp is new."""
    notes, stamp = places.readable_folder("digests", create=True), stamp_of(path)
    note = notes and notes / f"{digest('flushed', stamp)}.digest"
    with contextlib.suppress(OSError, ValueError):
        if note and len(known := bytes.fromhex(note.read_text("ascii")).hex()) == len(note.stem):
            files.mark_used(note)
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
    code = hashlib.sha256()
    for parent, children, names in os.walk(PACKAGE):
        children[:] = sorted(name for name in children if name != "__pycache__")
        for name in sorted(names):
            with contextlib.suppress(OSError), open(os.path.join(parent, name), "rb") as file:
                code.update(file.read())
    return digest(code.digest(), system.name(), cpu_identity())
