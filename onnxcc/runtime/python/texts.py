"""Generated code holds a string as a handle, which is never negative, and 0 for the empty one.

The handle of a model's constant is a hash of its text, so the compiler and a run agree on it. A run
numbers the other texts as it meets them, which is many times cheaper than hashing them.
"""

from __future__ import annotations

import hashlib
import itertools
import threading
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray


def _hash(text: str) -> int:
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest) >> 1 if text else 0


class Texts:
    """The constant strings of a model, by handle."""

    def __init__(self) -> None:
        self.own: dict[int, str] = {}

    def handle(self, text: str) -> int:
        handle = _hash(text)
        if text and (holder := self.own.setdefault(handle, text)) != text:
            raise ValueError(f"the strings {holder!r} and {text!r} have the same hash")
        return handle

    def handles(self, texts: NDArray[Any]) -> NDArray[np.int64]:
        return np.array(list(map(self.handle, texts.flat)), np.int64).reshape(texts.shape)


class Constants:
    """The constant strings of a library, which all its contexts share."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.handles = {text: _hash(text) for text in ("", *texts)}
        self.texts = {handle: text for text, handle in self.handles.items()}
        gaps = itertools.pairwise([*sorted(self.texts), 2**63])
        self.first_free = max(gaps, key=lambda gap: gap[1] - gap[0])[0] + 1
        """The start of the longest range of handles that no constant has."""


class RunTexts:
    """The strings of one run at a time. Calls from parallel branches may use it at once."""

    def __init__(self, constants: Constants) -> None:
        self.constants, self._lock = constants, threading.Lock()
        self.table = defaultdict(itertools.count(constants.first_free).__next__, constants.handles)
        """Gives any text its handle. The library's fast path looks texts up here too."""
        self._texts = constants.texts.copy()

    def forget(self) -> None:
        """Drop all but the constants, at the end of a run."""
        if len(self.table) > len(self.constants.handles):
            _truncate(self.table, self.constants.handles)
            _truncate(self._texts, self.constants.texts)
            self.table.default_factory = itertools.count(self.constants.first_free).__next__

    def handles(self, texts: NDArray[Any]) -> NDArray[np.int64]:
        found = map(self.table.__getitem__, texts.ravel().tolist())
        with self._lock:
            return np.fromiter(found, np.int64, texts.size).reshape(texts.shape)

    def texts(self, handles: NDArray[np.int64]) -> NDArray[Any]:
        if len(self._texts) < len(self.table):
            with self._lock:
                added = len(self.table) - len(self._texts)
                newest = itertools.islice(reversed(self.table.values()), added)
                self._texts.update(zip(newest, reversed(self.table), strict=False))
        found = map(self._texts.__getitem__, handles.ravel().tolist())
        return np.fromiter(found, object, handles.size).reshape(handles.shape)


def _truncate(table: dict[Any, Any], start: dict[Any, Any]) -> None:
    """Cut `table` back to the entries that it started with, in time linear in those added."""
    if (added := len(table) - len(start)) > len(start) // 2:
        table.clear()
        table.update(start)
    else:
        for _ in range(added):
            table.popitem()
