"""Generated code holds a string as a handle: a hash of its text, and 0 for the empty one.

So the compiler and a run agree on handles without a shared table. Each keeps the texts that it has
seen, to turn handles back and to refuse two texts with one hash.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray


def _hash(text: str) -> int:
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest) >> 1 if text else 0


class Texts:
    def __init__(self, shared: Mapping[int, str] | None = None) -> None:
        """`shared` holds texts that are known already. It is never written."""
        self.shared = shared or {0: ""}
        self.own: dict[int, str] = {}

    def handle(self, text: str) -> int:
        handle = _hash(text)
        holder = self.shared[handle] if handle in self.shared else self.own.setdefault(handle, text)
        if holder != text:
            raise ValueError(f"the strings {holder!r} and {text!r} have the same hash")
        return handle

    def handles(self, texts: NDArray[Any]) -> NDArray[np.int64]:
        flat = texts.ravel().tolist()
        found = {text: self.handle(text) for text in set(flat)}
        return np.fromiter(map(found.get, flat), np.int64, len(flat)).reshape(texts.shape)

    def texts(self, handles: NDArray[np.int64]) -> NDArray[Any]:
        flat = handles.ravel().tolist()
        found = {each: self.own.get(each) or self.shared[each] for each in set(flat)}
        return np.fromiter(map(found.get, flat), object, len(flat)).reshape(handles.shape)


def table_of(texts: Iterable[str]) -> dict[int, str]:
    return {_hash(text): text for text in ("", *texts)}
