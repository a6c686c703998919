"""A model and its external data as they were when first read, for compiling them again later."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from onnxcc.cache import copies, digests
from onnxcc.errors import CompileError
from onnxcc.system.descriptors import Pin
from onnxcc.system.locations import is_nameless, locate

MEMORY_BYTES = 1 << 24
"""A snapshot holds this much of its files in memory, and keeps the others open."""
MAX_OPEN_FILES = 128
"""Some models have a file for each tensor, and a process has few descriptors."""


class Held:
    """One file's contents."""

    def __init__(self, path: Path | None, content: bytes | None, pin: Pin | None = None) -> None:
        self.path, self.content, self.pin = path, content, pin
        self.digest = digests.content_digest(self.source)

    @property
    def source(self) -> Path | bytes:
        """The contents, or the file to read them from."""
        if self.content is not None:
            return self.content
        assert self.path is not None
        return self.pin.path if self.pin else self.path

    def require_unchanged(self) -> None:
        with contextlib.suppress(OSError):
            if (
                isinstance(source := self.source, bytes)
                or digests.file_digest(source) == self.digest
            ):
                return
        raise CompileError(
            f"{self.path} has changed since the session opened it, and the session needs its "
            "earlier contents to compile: open a new session"
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"pin": None}


class Snapshot:
    """A model's files, each captured on first use. Opening a session uses them all."""

    def __init__(self, source: Path | bytes) -> None:
        self.path = source.absolute() if isinstance(source, Path) else None
        self.is_private = isinstance(source, bytes) or is_nameless(source)
        """Whether the model came from no file on a disk, so that its weights must not reach one."""
        self._data: dict[str, Held] = {}
        self._room, self._descriptors = MEMORY_BYTES, MAX_OPEN_FILES
        if isinstance(source, bytes) or self.is_private:
            self.model = Held(None, source if isinstance(source, bytes) else source.read_bytes())
        else:
            self.model = self._hold(source.absolute())

    def _hold(self, path: Path) -> Held:
        if path.is_char_device() or path.is_block_device():
            raise CompileError(f"{path} is a device, not an ONNX model")
        if (size := path.stat().st_size) <= self._room:
            self._room -= size
            return Held(path, path.read_bytes())
        self._descriptors -= 1
        return Held(path, None, Pin(path) if self._descriptors >= 0 else None)

    def data(self, location: str) -> Held:
        """A file of external data, by the name that the model has for it."""
        if location not in self._data:
            self._data[location] = self._hold(locate(self.path, location))
        return self._data[location]

    @property
    def held(self) -> list[Held]:
        return [self.model, *self._data.values()]

    @property
    def paths(self) -> list[Path]:
        return [each.path for each in self.held if each.path]

    def require_unchanged(self) -> None:
        for each in self.held:
            each.require_unchanged()

    def detach(self) -> None:
        """Switch from the open files to the cache's copies, which survive a rewrite in place."""
        for each in self.held:
            if each.pin and (copy := copies.shared_copy(each.pin.path, ".data")):
                with contextlib.suppress(CompileError):
                    each.require_unchanged()
                    each.pin = copy
