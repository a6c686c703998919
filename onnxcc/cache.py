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


def _root() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("ONNXCC_CACHE") or Path(home, "onnxcc")).absolute()


def folder(name: str) -> Path | None:
    """A folder of the cache, or None if it cannot be made or written."""
    root = _root()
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


def _read_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _file_digest(path: Path) -> str:
    """Of the file's contents, which are read only if its time stamps are new."""
    stat, notes = path.stat(), folder("digests")
    identity = _digest(stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    with contextlib.suppress(OSError, ValueError):
        if notes and len(known := (notes / identity).read_text(encoding="utf-8")) == len(identity):
            return known
    is_settled = time.time() - stat.st_ctime > SETTLED_SECONDS
    digest = _read_digest(path)
    if notes and is_settled:
        _remember(notes / identity, digest)
    return digest


def _stamp(path: Path) -> str:
    stat = path.stat()
    return f"{stat.st_size}@{stat.st_mtime_ns}"


def _seal(library: Path, digest: str) -> None:
    _remember(library.with_suffix(".seal"), f"{_stamp(library)} {digest}")


def _is_intact(library: Path) -> bool:
    """The library is read only if it has been written or copied since it was sealed."""
    stamp, digest = library.with_suffix(".seal").read_text(encoding="utf-8").split()
    if _stamp(library) == stamp:
        return True
    if _read_digest(library) != digest:
        return False
    _seal(library, digest)
    return True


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
        self._model, self._folder = model, _root() / "models"
        self._content = self._content_digest()
        self._key = _digest(self._content, options, _environment())

    def _content_digest(self) -> str:
        model = self._model
        return _file_digest(model) if isinstance(model, Path) else hashlib.sha256(model).hexdigest()

    def _library(self, external_data: Sequence[str]) -> Path:
        beside = self._model.parent if isinstance(self._model, Path) else Path()
        digests = [_file_digest(beside / location) for location in external_data]
        return self._folder / f"{_digest(self._key, digests)}.so"

    def find(self) -> Path | None:
        """The library, unless it is absent or damaged. The cache need not be writable."""
        try:
            library = self._library(json.loads((self._folder / f"{self._key}.json").read_bytes()))
            return library if _is_intact(library) else None
        except (OSError, ValueError, TypeError):
            return None

    def keep(self, library: Path, external_data: Sequence[str]) -> Path:
        """Move `library` into the cache if it can be, and give its place either way."""
        with contextlib.suppress(OSError):
            if folder("models") and self._content_digest() == self._content:
                kept, digest = self._library(external_data), _read_digest(library)
                install(library, kept)
                _seal(kept, digest)
                _remember(self._folder / f"{self._key}.json", json.dumps(list(external_data)))
                return kept
        return library
