"""Writes the weights as a COFF object, for Windows."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from pathlib import Path

from onnxcc.backends.link.weights import write_pieces
from onnxcc.backends.targets.architectures import X86_64, Architecture
from onnxcc.dialects.dtypes import Array

_HEADER = struct.Struct("<HHIIIHH")
_SECTION = struct.Struct("<8s6IHHI")
_SYMBOL = struct.Struct("<IIIhHBB")
_LENGTH = struct.Struct("<I")
_START = _HEADER.size + _SECTION.size
_INITIALISED, _PAGE_ALIGNED, _READABLE = 0x40, 0xD00000, 0x40000000
_EXTERNAL = 2
_MACHINES = {X86_64: 0x8664}


def write_weights(
    path: Path, pieces: Iterable[tuple[int, Array]], architecture: Architecture, symbol: str
) -> None:
    with path.open("wb") as file:
        size = write_pieces(file, _START, pieces, near_on="Windows")
        name = f"{symbol}\0".encode()  # the table of strings starts with its own length
        file.write(_SYMBOL.pack(0, _LENGTH.size, 0, 1, 0, _EXTERNAL, 0))
        file.write(_LENGTH.pack(_LENGTH.size + len(name)) + name)
        file.seek(0)
        file.write(_HEADER.pack(_MACHINES[architecture], 1, 0, _START + size, 1, 0, 0))
        flags = _INITIALISED | _PAGE_ALIGNED | _READABLE
        file.write(_SECTION.pack(b".weights", 0, 0, size, _START, 0, 0, 0, 0, flags))
