"""Strings for a library of onnxcc 0.1.0, which has no table of its own: its ports hold handles.

A constant's handle is a hash of its text. Other strings take the numbers that no constant has.
"""

from __future__ import annotations

import hashlib
import itertools
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxcc.runtime import values


def _hash(text: str) -> int:
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest) >> 1 if text else 0


class HashedStrings:
    """Implements `Strings` for one context."""

    def __init__(self, constants: Iterable[str]) -> None:
        self._handles = {text: _hash(text) for text in ("", *constants)}
        self._texts = {handle: text for text, handle in self._handles.items()}
        self._constant_count, self._lock = len(self._handles), threading.Lock()
        self._unused = itertools.filterfalse(self._texts.__contains__, itertools.count())

    def forget(self) -> None:
        """Drop all but the constants, at the end of a run."""
        while len(self._handles) > self._constant_count:
            del self._texts[self._handles.popitem()[1]]

    def intern(self, texts: NDArray[Any]) -> NDArray[np.int64]:
        with self._lock:
            for text in set(texts.flat).difference(self._handles):
                self._handles[text] = handle = next(self._unused)
                self._texts[handle] = text
        found = map(self._handles.__getitem__, texts.flat)
        return np.fromiter(found, np.int64, texts.size).reshape(texts.shape)

    def look_up(self, address: int, shape: tuple[int, ...]) -> NDArray[Any]:
        handles = values.array_at(address, shape, np.dtype(np.int64), None)
        found = map(self._texts.__getitem__, handles.ravel().tolist())
        return np.fromiter(found, object, handles.size).reshape(shape)

    pack, unpack = intern, look_up
