"""Finds a model's library without importing the compiler.

An entry's name is a digest of all that decides its contents: the model and its external data, the
options, the CPU and onnxcc's own code. Files appear by renaming, so none is ever seen half written.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from onnxcc.options import Options

SETTLED_SECONDS = 2
"""A file changed longer ago than this cannot change again and keep its time stamps."""


def folder(name: str) -> Path | None:
    """A folder of the cache, or None if it cannot be made or written."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = Path(os.environ.get("ONNXCC_CACHE") or Path(home, "onnxcc")).absolute()
    try:
        for path in (root, root / name):
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return None
    return root / name if os.access(root / name, os.W_OK) else None


def install(source: Path, destination: Path) -> None:
    """Move a file into place in one step. A process that has the old one open keeps it."""
    try:
        source.replace(destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with tempfile.TemporaryDirectory(prefix=".onnxcc", dir=destination.parent) as near:
            Path(shutil.copy(source, near)).replace(destination)


def _remember(note: Path, text: str) -> None:
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=note.parent) as near:
        Path(near, "note").write_text(text, encoding="utf-8")
        Path(near, "note").replace(note)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _file_digest(path: Path) -> str:
    """Of the file's contents, which are read only if its time stamps are new."""
    stat, notes = path.stat(), folder("digests")
    identity = _digest(stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    with contextlib.suppress(OSError):
        if notes and len(known := (notes / identity).read_text(encoding="utf-8")) == len(identity):
            return known
    is_settled = time.time() - stat.st_ctime > SETTLED_SECONDS
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if notes and is_settled:
        _remember(notes / identity, digest)
    return digest


@functools.cache
def _environment() -> str:
    """A digest of onnxcc's code and of the CPU's instruction sets."""
    code = hashlib.sha256()
    for parent, children, names in os.walk(Path(__file__).parent):
        children[:] = sorted(name for name in children if name != "__pycache__")
        for name in sorted(names):
            with contextlib.suppress(OSError), open(os.path.join(parent, name), "rb") as file:
                code.update(file.read())
    flags = ""
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as cpu:
        flags = next((line for line in cpu if line.startswith("flags")), "")
    return _digest(code.digest(), flags)


class Entry:
    """The place in the cache for one model under one set of options."""

    def __init__(self, model: Path | bytes, options: Options) -> None:
        self._model, self._folder = model, folder("models")
        self._content = self._content_digest()
        self._key = _digest(self._content, options, _environment())

    def _content_digest(self) -> str:
        model = self._model
        return _file_digest(model) if isinstance(model, Path) else hashlib.sha256(model).hexdigest()

    def _library(self, home: Path, external_data: Sequence[str]) -> Path:
        beside = self._model.parent if isinstance(self._model, Path) else Path()
        digests = [_file_digest(beside / location) for location in external_data]
        return home / f"{_digest(self._key, digests)}.so"

    def find(self) -> Path | None:
        if self._folder is None:
            return None
        try:
            listed = json.loads((self._folder / f"{self._key}.json").read_bytes())
            library = self._library(self._folder, listed)
        except (OSError, ValueError):
            return None
        return library if library.exists() else None

    def keep(self, library: Path, external_data: Sequence[str]) -> Path:
        """Move `library` into the cache if it can be, and give its place either way."""
        with contextlib.suppress(OSError):
            if self._folder is not None and self._content_digest() == self._content:
                kept = self._library(self._folder, external_data)
                install(library, kept)
                _remember(self._folder / f"{self._key}.json", json.dumps(list(external_data)))
                return kept
        return library
