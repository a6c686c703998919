"""Writes GNU archives, so that any number of objects reaches the linker as one file."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

_MAGIC = b"!<arch>\n"


def _member(name: str, data: bytes) -> bytes:
    header = f"{name + '/':16}{0:<12}{0:<6}{0:<6}{644:<8}{len(data):<10}`\n"
    return header.encode() + data + b"\n" * (len(data) % 2)


def archive(objects: Mapping[str, bytes]) -> bytes:
    """The archive of `objects`, each given by the one symbol that it defines."""
    members = [_member(f"{number}.o", data) for number, data in enumerate(objects.values())]
    names = b"".join(symbol.encode() + b"\0" for symbol in objects)
    start = len(_MAGIC + _member("", bytes(4 + 4 * len(members)) + names))
    *offsets, _ = itertools.accumulate(map(len, members), initial=start)
    index = b"".join(number.to_bytes(4) for number in (len(members), *offsets)) + names
    return b"".join([_MAGIC, _member("", index), *members])
