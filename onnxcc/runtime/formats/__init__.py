"""Reads a library's file, of any platform, without running any of its code."""

from __future__ import annotations

import contextlib
import mmap
import re
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from onnxcc.errors import LoadError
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


def format_of(path: Path) -> Callable[[mmap.mmap], LibraryFile]:
    """The reader for a file's format. Refuses a file that does not start as a shared library."""
    try:
        with path.open("rb") as file:
            start = file.read(_SHORTEST)
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None
    kind = next((kind for mark, kind in _FORMATS.items() if start.startswith(mark)), None)
    if start.startswith(b"!<arch>"):
        advice = "link it into a program, or compile its model to a shared library"
        raise LoadError(f"{path} is a static library: {advice}")
    if kind is None:
        raise LoadError(f"{path} is not a compiled library; `onnxcc compile` makes one of a model")
    if len(start) < _SHORTEST:
        raise LoadError(f"{path} is truncated")
    return kind


@contextlib.contextmanager
def reading(path: Path, copy: Path | None = None) -> Iterator[LibraryFile]:
    """Open a library's file. Refuses a truncated one, which a loader would map and then crash on.

    If there is a `copy` of the file, that is what is read.
    """
    kind = format_of(path)
    with contextlib.ExitStack() as held:
        try:
            file = held.enter_context((copy or path).open("rb"))
            image = held.enter_context(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            library = kind(image)
            if len(image) < library.size:
                raise LoadError(f"{path} is truncated")
            yield library
        except OSError as error:
            raise LoadError(f"cannot read {path}: {error.strerror}") from None
        except (struct.error, ValueError, LookupError, StopIteration, OverflowError):
            raise LoadError(f"{path} is truncated or damaged: compile its model again") from None
