"""Reads a library's file, of any platform, without running any of its code."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from onnxcc.errors import LoadError
from onnxcc.runtime.formats import unloadable
from onnxcc.runtime.formats.elf import Elf
from onnxcc.runtime.formats.macho import MachO
from onnxcc.runtime.formats.pe import Pe

_SHORTEST = 64
_LONGEST_PREFIX = 100


class LibraryFile(Protocol):
    image: mmap.mmap
    system: str
    architecture: str | None
    """The file's architecture, or None if onnxcc compiles for no such processor."""
    size: int
    """The size of the whole file, according to its headers."""

    def texts_of(self, symbol: str, most: int) -> list[bytes]:
        """The first strings that an exported array points to, or none if there is no such array."""


_FORMATS: dict[bytes, Callable[[mmap.mmap], LibraryFile]] = {
    b"\x7fELF": Elf,
    b"\xcf\xfa\xed\xfe": MachO,
    b"MZ": Pe,
}
_UNLOADABLE = unloadable.WASM, unloadable.ARCHIVE, unloadable.UNIVERSAL
_OTHER_FILES = {
    b"version https://git-lfs": "a Git LFS pointer: `git lfs pull` fetches the file itself",
    unloadable.ARCHIVE: (
        "a static library: link it into a program, or compile its model to a shared library"
    ),
    unloadable.WASM: (
        "a WebAssembly module: load it from JavaScript, or compile its model for this machine"
    ),
    b"": "not a compiled library; `onnxcc compile` makes one of a model",
}
"""What a file is, by how it starts. Each binding says the same."""


def prefix_of(file: LibraryFile, symbol: str) -> str:
    """What `--prefix` put before the name of an exported array of strings, or ""."""
    ending, at = f"_{symbol}\0".encode(), -1
    if file.texts_of(symbol, most=1):
        return ""
    while (at := file.image.find(ending, at + 1)) >= 0:
        found = re.search(rb"[A-Za-z]\w*\Z", file.image[max(at - _LONGEST_PREFIX, 0) : at])
        if found and file.texts_of(f"{found[0].decode()}_{symbol}", most=1):
            return f"{found[0].decode()}_"
    return ""


def _start_of(path: Path) -> bytes:
    if path.is_dir():
        raise LoadError(f"{path} is a folder, not a compiled library")
    try:
        with path.open("rb") as file:
            return file.read(_SHORTEST)
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None


def is_compiled(path: Path) -> bool:
    """Whether a file starts as a library of any kind. A pipe is left unread."""
    start = _start_of(path) if os.path.isfile(path) else b""
    return start.startswith((*_FORMATS, *_UNLOADABLE)) and (start[:2] != b"MZ" or b"\0" in start)


def format_of(path: Path) -> Callable[[mmap.mmap], LibraryFile]:
    """The reader for a file's format. Refuses a file that does not start as a shared library."""
    if not (start := _start_of(path)):
        raise LoadError(f"{path} is empty")
    kind = next((kind for mark, kind in _FORMATS.items() if start.startswith(mark)), None)
    if kind is None:
        what = next(what for mark, what in _OTHER_FILES.items() if start.startswith(mark))
        raise LoadError(f"{path} is {what}")
    if len(start) < _SHORTEST:
        raise LoadError(f"{path} is truncated")
    return kind


@contextlib.contextmanager
def _mapping(path: Path, copy: Path | None = None) -> Iterator[mmap.mmap]:
    try:
        with (
            (copy or path).open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image,
        ):
            yield image
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None
    except (struct.error, ValueError, LookupError, StopIteration, OverflowError):
        raise LoadError(f"{path} is truncated or damaged: compile its model again") from None


@contextlib.contextmanager
def reading(path: Path, copy: Path | None = None) -> Iterator[LibraryFile]:
    """Open a library's file. Refuses a truncated one, which a loader would map and then crash on.

    If there is a `copy` of the file, that is what is read.
    """
    kind = format_of(path)
    with _mapping(path, copy) as image:
        if len(image) < (library := kind(image)).size:
            raise LoadError(f"{path} is truncated")
        yield library


@contextlib.contextmanager
def describing(path: Path, symbol: str) -> Iterator[list[bytes]]:
    """The texts that describe a library of any kind. Failing to parse them counts as damage."""
    if not _start_of(path).startswith(_UNLOADABLE):
        with reading(path) as file:
            yield file.texts_of(prefix_of(file, symbol) + symbol, most=2)
        return
    with _mapping(path) as image:
        if len(image) < unloadable.stated_size(image):
            raise LoadError(f"{path} is truncated")
        texts = unloadable.description_texts(image)
        if not texts and image.find(b"__IMPORT_DESCRIPTOR_") >= 0:
            raise LoadError(f"{path} is an import library, which holds no model: give its DLL")
        yield texts
