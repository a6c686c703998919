"""Keeps many small values, such as kernels, by their digests.

A compilation writes what it has added as one file, a pack: the keys, and then the pickled values.
A pack is named by its SHA-256, which tells if it is damaged.
"""

from __future__ import annotations

import contextlib
import hashlib
import pickle
from functools import cached_property
from pathlib import Path
from typing import Any

from onnxcc.cache import files, places, upkeep
from onnxcc.errors import CompileError
from onnxcc.system.files import is_private

FOLDER = "kernels"
_KEY_BYTES = 16


def _short(key: str) -> bytes:
    return bytes.fromhex(key)[:_KEY_BYTES]


class Packs:
    """The cache's packs as one table, whose keys are hexadecimal digests."""

    def __init__(self) -> None:
        self._values: dict[bytes, Any] = {}
        self._added: dict[bytes, Any] = {}

    @cached_property
    def _unread(self) -> dict[Path, bytes]:
        """The keys of each pack, the newest pack first."""
        folder, found = places.readable_folder(FOLDER), []
        for path in folder.glob("*.pack") if folder else ():
            with contextlib.suppress(OSError), path.open("rb") as file:
                keys = file.read(int.from_bytes(file.read(3)) * _KEY_BYTES)
                found.append((path.stat().st_mtime_ns, path, keys))
        return {path: keys for _, path, keys in sorted(found, reverse=True)}

    def get(self, key: str) -> Any:
        """The value, or None."""
        if (short := _short(key)) not in self._values:
            for path in [path for path, keys in self._unread.items() if short in keys]:
                self._values = self._read(path) | self._values
                if short in self._values:
                    break
        return self._values.get(short)

    def _read(self, path: Path) -> dict[bytes, Any]:
        keys = self._unread.pop(path)
        with contextlib.suppress(OSError):
            data = path.read_bytes()
            if is_private(path) and hashlib.sha256(data).hexdigest() == path.stem:
                files.mark_used(path)
                values: dict[bytes, Any] = pickle.loads(data[3 + len(keys) :])
                return values
        return {}

    def add(self, key: str, value: object) -> None:
        """A value is made of Python's own types, so that any version of onnxcc can read a pack."""
        self._values[_short(key)] = self._added[_short(key)] = value

    def write(self) -> None:
        """Store what was added, as far as the cache can take it."""
        if not self._added or not (folder := places.folder(FOLDER)):
            return
        data = len(self._added).to_bytes(3) + b"".join(self._added) + pickle.dumps(self._added)
        with contextlib.suppress(OSError, CompileError):
            if upkeep.make_room(len(data)):
                files.install(folder, {f"{hashlib.sha256(data).hexdigest()}.pack": data})
