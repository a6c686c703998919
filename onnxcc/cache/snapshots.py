"""A model and its external data as they were when first read, for compiling them again later."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxcc.cache import copies, digests
from onnxcc.errors import CompileError
from onnxcc.system.descriptors import Pin
from onnxcc.system.locations import is_nameless, locate
from onnxcc.system.model_files import refuse_oversize

if TYPE_CHECKING:
    from numpy.typing import NDArray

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


class Replacement:
    """A copy of the value that a caller gives for one of the model's initializers."""

    def __init__(self, array: NDArray[Any], is_external: bool) -> None:
        self.array = array.copy()
        self.is_external = is_external
        """Whether the model must declare the initializer as external data of this shape."""
        content = hashlib.sha256(self.array.reshape(-1).view("u1").data).hexdigest()
        self.digest = digests.digest(str(array.dtype), array.shape, is_external, content)


class Snapshot:
    """A model's files, each captured on first use. Opening a session uses them all."""

    def __init__(
        self,
        source: Path | bytes,
        replacements: Mapping[str, Replacement] | None = None,
        files: Mapping[str, bytes] | None = None,
        folder: Path | None = None,
    ) -> None:
        """External data is in `files` if there are any, else in `folder` or beside the model."""
        self.path = source.absolute() if isinstance(source, Path) else None
        self.replacements = dict(replacements or {})
        self._files = {os.path.normpath(name): data for name, data in (files or {}).items()}
        self._folder = folder and folder.absolute()
        self._data: dict[str, Held] = {}
        self._room, self._descriptors = MEMORY_BYTES, MAX_OPEN_FILES
        try:
            refuse_oversize(source, str(self.path or "the model"))
            if isinstance(source, bytes):
                self.model = Held(None, source)
            elif is_nameless(source):
                self.model = Held(None, source.read_bytes())
            else:
                self.model = self._hold(source.absolute())
        except OSError as error:
            raise CompileError(f"cannot read {error.filename}: {error.strerror}") from None
        self.is_private = bool(self.model.path is None or self.replacements or self._files)
        """Whether any weights came from no file on a disk, so that they must not reach one."""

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
            if self._files:
                self._data[location] = Held(None, self._file_in_memory(location))
            else:
                self._data[location] = self._hold(locate(self.path, location, self._folder))
        return self._data[location]

    def _file_in_memory(self, location: str) -> bytes:
        if (content := self._files.get(os.path.normpath(location))) is None:
            given = ", ".join(map(repr, self._files))
            raise CompileError(
                f"the external data {location!r} is not among the files given in memory: {given}"
            )
        return content

    @property
    def held(self) -> list[Held]:
        return [self.model, *self._data.values()]

    @property
    def fingerprint(self) -> str:
        """A digest of the model and of the external data that has been used."""
        data = sorted((name, each.digest) for name, each in self._data.items())
        return digests.digest(self.model.digest, data)

    @property
    def paths(self) -> list[Path]:
        return [each.path for each in self.held if each.path]

    def require_unchanged(self) -> None:
        for each in self.held:
            each.require_unchanged()

    def detach(self) -> None:
        """Switch from the open files to the cache's copies, which survive a rewrite in place."""
        for each in () if self.is_private else self.held:
            if each.pin and (copy := copies.shared_copy(each.pin.path, ".data")):
                with contextlib.suppress(CompileError):
                    each.require_unchanged()
                    each.pin = copy
