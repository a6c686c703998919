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
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from onnxcc.errors import CompileError
from onnxcc.locations import locate
from onnxcc.options import Options

SETTLED_SECONDS = 2
"""A file changed longer ago than this cannot change again and keep its time stamps."""
MAX_ENTRIES_PER_MODEL = 128
USER_OPERATORS: set[tuple[str, str]] = set()
"""The domain and the name of each operator that this process has added."""
_DAMAGE = (OSError, ValueError, TypeError, CompileError)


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
    if path.is_char_device() or path.is_block_device():
        raise CompileError(f"{path} is a device, not an ONNX model")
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


def _seal(file: Path, digest: str) -> None:
    _remember(file.with_suffix(".seal"), f"{_stamp(file)} {digest}")


def install_sealed(source: Path, destination: Path) -> None:
    digest = _read_digest(source)
    install(source, destination)
    _seal(destination, digest)


def is_intact(file: Path) -> bool:
    """The file is read only if it has been written or copied since it was sealed."""
    with contextlib.suppress(OSError, ValueError):
        stamp, digest = file.with_suffix(".seal").read_text(encoding="utf-8").split()
        if _stamp(file) == stamp:
            return True
        if _read_digest(file) == digest:
            _seal(file, digest)
            return True
    return False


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
        flags = next((line for line in cpu if line.startswith(("flags", "Features"))), "")
    return _digest(code.digest(), flags)


def content_digest(model: Path | bytes) -> str:
    return _file_digest(model) if isinstance(model, Path) else hashlib.sha256(model).hexdigest()


def depends_on_user_code(operators: Collection[str]) -> bool:
    """Whether a model may use a user's operator. No digest covers all that a function reads.

    The standard's operators use each other, so to add one to their domain touches every model.
    """
    return any(not domain or name in operators for domain, name in USER_OPERATORS)


class Entry:
    """The place in the cache for one model under one set of options: a report, and a library."""

    def __init__(self, model: Path | bytes, options: Options, content: str | None = None) -> None:
        self._model, self._folder = model, _root() / "models"
        self._content = content or content_digest(model)
        self._key = _digest(self._content, options, _environment())

    def _file(self, digest: str, suffix: str) -> Path:
        return self._folder / f"{self._content[:16]}-{digest}{suffix}"

    def _library(self, external_data: Sequence[str]) -> Path:
        path = self._model if isinstance(self._model, Path) else None
        digests = [_file_digest(locate(path, location)) for location in external_data]
        return self._file(_digest(self._key, digests), ".so")

    def _current_library(self) -> Path:
        return self._library(json.loads(self._file(self._key, ".json").read_bytes()))

    def recall(self) -> Any:
        """The report that was kept, or None."""
        with contextlib.suppress(*_DAMAGE):
            return json.loads(self._current_library().with_suffix(".report").read_bytes())
        return None

    def find(self) -> Path | None:
        """The library, unless it is absent or damaged. The cache need not be writable."""
        with contextlib.suppress(*_DAMAGE):
            if is_intact(library := self._current_library()):
                return library
        return None

    def keep(self, library: Path, external_data: Sequence[str], report: object) -> Path:
        """Move `library`, if it exists, into the cache if it can be. Gives its place either way."""
        with contextlib.suppress(OSError, CompileError):
            if folder("models") and content_digest(self._model) == self._content:
                self._make_room()
                kept = self._library(external_data)
                _remember(kept.with_suffix(".report"), json.dumps(report))
                _remember(self._file(self._key, ".json"), json.dumps(list(external_data)))
                install_sealed(library, kept)
                return kept
        return library

    def _make_room(self) -> None:
        for suffix in (".so", ".seal", ".report", ".json"):
            with contextlib.suppress(OSError):  # another process may be at it too
                files = list(self._folder.glob(self._file("*", suffix).name))
                files.sort(key=lambda file: file.stat().st_mtime_ns, reverse=True)
                for file in files[MAX_ENTRIES_PER_MODEL - 1 :]:
                    file.unlink()
