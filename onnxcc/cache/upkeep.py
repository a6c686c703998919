"""Lists, bounds and clears the cache. Its folder may be shared, so it knows its files by name."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path

from onnxcc.cache import places, workspaces
from onnxcc.errors import InputError
from onnxcc.system import locks
from onnxcc.system.lazy import shutil

DEFAULT_SIZE = "10G"
MAX_ENTRIES_PER_MODEL = 128
"""A model that is specialised again for every run must not push out all the others."""
MAX_PACKS = 256
"""Each compilation reads the keys of every pack."""
BLOCK = 4096
"""The least space that a file takes on a disk."""
_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_OWN_NAMES = {
    "models": r"[0-9a-f]{16}-[0-9a-f]{64}\.(so|data|seal|report|json|lock)",
    "digests": r"[0-9a-f]{64}\.digest",
    "kernels": r"[0-9a-f]{64}\.pack",
    "toolchain": r"\w+-[0-9a-f]{24}\.(o|so|seal|zig|lock)",
}


def size_limit() -> int:
    text = os.environ.get("ONNXCC_CACHE_SIZE") or DEFAULT_SIZE
    if not (match := re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?([KMGT]?)B?", text.strip().upper())):
        raise InputError(f"ONNXCC_CACHE_SIZE must be a size such as 500M or 20G, not {text!r}")
    return int(float(match[1]) * _UNITS[match[2]])


class Item:
    """The files that differ only in suffix. They are used and removed together."""

    def __init__(self) -> None:
        self.entries: dict[str, os.DirEntry[str]] = {}
        self.size, self.last_use = 0, 0.0

    @property
    def files(self) -> dict[str, Path]:
        return {suffix: Path(entry) for suffix, entry in self.entries.items()}

    def add(self, suffix: str, entry: os.DirEntry[str]) -> None:
        status = entry.stat(follow_symlinks=False)
        self.size += max(status.st_size, BLOCK)
        if suffix == ".zig":
            self.size += sum(max(part.lstat().st_size, BLOCK) for part in Path(entry).rglob("*"))
        self.last_use = max(self.last_use, status.st_mtime)
        self.entries[suffix] = entry

    def remove(self) -> None:
        for suffix, path in self.files.items():
            with contextlib.suppress(OSError):  # another process may be at it too
                shutil.rmtree(path) if suffix == ".zig" else path.unlink()

    @property
    def model_name(self) -> str | None:
        """The model's file name, or None if it had no file or its report is damaged."""
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            name = json.loads(self.files[".report"].read_bytes())["name"]
            return name if isinstance(name, str) else None
        return None


def _own_files() -> list[os.DirEntry[str]]:
    """Each compilation lists them, and a `Path` for each would take five times as long."""
    found: list[os.DirEntry[str]] = []
    for name, pattern in _OWN_NAMES.items():
        if folder := places.readable_folder(name):
            is_own = re.compile(pattern).fullmatch
            with contextlib.suppress(OSError), os.scandir(folder) as entries:
                found += [entry for entry in entries if is_own(entry.name)]
    return found


def items() -> list[Item]:
    """The cache's items, the most recently used first."""
    return _items_of(_own_files())


def _items_of(entries: Iterable[os.DirEntry[str]]) -> list[Item]:
    found: dict[str, Item] = defaultdict(Item)
    for entry in entries:
        stem, _, suffix = entry.name.rpartition(".")
        if suffix != "lock":
            with contextlib.suppress(OSError):
                found[stem].add(f".{suffix}", entry)
    return sorted(found.values(), key=lambda item: -item.last_use)


def _tidied_items() -> list[Item]:
    """The cache's items, once what ended processes left behind has been removed."""
    for folder in filter(None, map(places.readable_folder, _OWN_NAMES)):
        workspaces.remove_abandoned(folder)
    entries = _own_files()
    for path in [Path(entry) for entry in entries if entry.name.endswith(".lock")]:
        with contextlib.suppress(OSError), locks.attempt(path, is_folder=False) as is_held:
            if is_held:
                path.unlink()
    return _items_of(entries)


class _Listing:
    """The cache's items when room is first needed, and the room that has been given out since."""

    reserved = 0

    @functools.cached_property
    def items(self) -> list[Item]:
        return _tidied_items()


_LISTING: ContextVar[_Listing] = ContextVar("listing")


@contextlib.contextmanager
def one_listing() -> Iterator[None]:
    """Make room for all that the block stores from one listing of the cache's folders."""
    token = _LISTING.set(_Listing())
    try:
        yield
    finally:
        _LISTING.reset(token)


def make_room(size: int) -> bool:
    """Remove the least recently used until an entry of `size` fits, unless it never can."""
    listing = _LISTING.get(_Listing())
    if fits := listing.reserved + size + 4 * BLOCK <= size_limit():
        listing.reserved += size + 4 * BLOCK
    room = size_limit() - listing.reserved
    variants: Counter[tuple[str, str]] = Counter()
    packs = 0
    for item in listing.items:
        kinds = [(s, p.name[:16]) for s, p in item.entries.items() if s in (".report", ".json")]
        variants.update(kinds)
        packs += (is_pack := ".pack" in item.entries)
        is_surplus = any(variants[kind] >= MAX_ENTRIES_PER_MODEL for kind in kinds)
        is_surplus |= is_pack and packs >= MAX_PACKS
        if is_surplus or (room := room - item.size) < 0:
            item.remove()
    return fits


def clear() -> None:
    for item in _tidied_items():
        item.remove()
