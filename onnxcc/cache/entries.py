"""A model's place in the cache.

The model, its replaced initializers, the options and the environment name an index, which lists
the model's external data. With the digests of that data they name a report, a library and its seal.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxcc.cache import digests, files, locks, places, upkeep
from onnxcc.cache.snapshots import Snapshot
from onnxcc.errors import CompileError

if TYPE_CHECKING:
    from onnxcc.options import Options  # imports NumPy, which `onnxcc exec` has no use for

BYTES_VARIABLE = "ONNXCC_CACHE_BYTES"
"""If it is 1, models that are given as bytes are cached too."""
_DAMAGE = (OSError, ValueError, TypeError, KeyError, CompileError)


def may_keep(is_private: bool) -> bool:
    """Whether anything of a model may be written to the cache."""
    return not is_private or os.environ.get(BYTES_VARIABLE) == "1"


class Entry:
    """One model under one set of options."""

    def __init__(self, model: Snapshot, options: Options, purpose: object = None) -> None:
        """A `purpose` sets the entry apart from a session's."""
        self._model, self._folder = model, places.readable_folder("models", create=True)
        self._content = model.model.digest
        replaced = sorted((name, each.digest) for name, each in model.replacements.items())
        self._key = digests.digest(self._content, replaced, options, purpose, digests.environment())
        self.may_keep = may_keep(model.is_private)

    def _file(self, digest: str, suffix: str) -> Path:
        if self._folder is None:
            raise FileNotFoundError("there is no cache")
        return self._folder / f"{self._content[:16]}-{digest}{suffix}"

    def _library(self, external_data: Sequence[str]) -> Path:
        data = [self._model.data(location).digest for location in external_data]
        return self._file(digests.digest(self._key, data), ".so")

    def _current_library(self) -> Path:
        return self._library(json.loads(self._file(self._key, ".json").read_bytes()))

    def recall(self) -> Any:
        """The report that was kept, or None."""
        with contextlib.suppress(*_DAMAGE):
            record = self._current_library().with_suffix(".report")
            files.mark_used(record)
            files.mark_used(self._file(self._key, ".json"))
            return json.loads(record.read_bytes())["report"]
        return None

    def find(self) -> Path | None:
        """The library, unless it is absent or damaged. The cache need not be writable."""
        with contextlib.suppress(*_DAMAGE):
            if files.is_intact(library := self._current_library()):
                return library
        return None

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Lock the entry, waiting for any other process or thread that is building it."""
        is_kept = self.may_keep and self._folder is not None and upkeep.size_limit() > 0
        with locks.turn(self._file(self._key, ".lock")) if is_kept else contextlib.nullcontext():
            yield

    def keep(
        self, library: Path, external_data: Sequence[str], report: object, name: str | None = None
    ) -> None:
        """Store the report, and `library` if it exists, as far as the cache can take them."""
        if not self.may_keep:
            return
        with contextlib.suppress(OSError, CompileError):
            kept, size = self._library(external_data), 0
            if library.exists():
                size = library.stat().st_size
            if not places.folder("models"):
                return
            record = json.dumps({"name": name, "report": report}).encode()
            index = json.dumps(list(external_data)).encode()
            notes = {f"{kept.stem}.report": record, self._file(self._key, ".json").name: index}
            if upkeep.make_room(size + len(record) + len(index)):
                if size:
                    files.install_sealed(library, kept)
                files.install(kept.parent, notes)
