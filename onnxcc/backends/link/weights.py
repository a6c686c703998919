"""What the writers of weights share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import BinaryIO

from onnxcc.dialects.dtypes import Array
from onnxcc.errors import CompileError

NEAR_BYTES = 1_800_000_000
"""The most weights for a library that must span under 2 GB, with room for its code."""


def write_pieces(
    file: BinaryIO, start: int, pieces: Iterable[tuple[int, Array]], near_on: str | None = None
) -> int:
    """Write contiguous arrays at their ascending offsets, and return the padded total size.

    `near_on` is the operating system's name, if its libraries hold at most `NEAR_BYTES`.
    """
    size = 0
    for offset, array in pieces:
        size = offset + array.nbytes
        if near_on and size > NEAR_BYTES:
            raise CompileError(
                f"a library for {near_on} holds at most {NEAR_BYTES / 1e9:g} GB of weights, and "
                "this model has more: quantise it, or compile it for Linux"
            )
        file.seek(start + offset)
        file.write(array.data)
    size += 8 - size % 8
    file.seek(start + size)
    return size
