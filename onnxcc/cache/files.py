"""Writes files so that each appears whole or not at all, and tells if one was damaged later."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from onnxcc.cache.workspaces import workspace
from onnxcc.system.files import flush, is_private
from onnxcc.system.lazy import shutil


def install(folder: Path, files: Mapping[str, Path | bytes]) -> None:
    """Put `files` in `folder`, by name. None is replaced until all have reached the disk."""
    with workspace(folder) as near:
        for name, source in files.items():
            if isinstance(source, bytes):
                (near / name).write_bytes(source)
            else:
                try:
                    os.link(source, near / name)
                except OSError:
                    shutil.copy(source, near / name)
            flush(near / name)
        for name in files:
            (near / name).replace(folder / name)


def remember(note: Path, text: str) -> None:
    with contextlib.suppress(OSError):
        install(note.parent, {note.name: text.encode()})


def mark_used(file: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(file)


def read_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def size_and_time(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size}@{status.st_mtime_ns}"


def install_sealed(source: Path, destination: Path) -> None:
    digest = read_digest(source)
    source.chmod(source.stat().st_mode & 0o755)
    install(destination.parent, {destination.name: source})
    remember(destination.with_suffix(".seal"), f"{size_and_time(destination)} {digest}")


def is_intact(file: Path) -> bool:
    """Whether the file matches its seal. Counts as a use. Reads it only if its stamp is new."""
    seal = file.with_suffix(".seal")
    with contextlib.suppress(OSError, ValueError):
        stamp, digest = seal.read_text(encoding="utf-8").split()
        if not is_private(file):
            return False
        if (current := size_and_time(file)) == stamp:
            mark_used(seal)
            return True
        if read_digest(file) == digest:
            remember(seal, f"{current} {digest}")
            return True
    return False
