"""Writes the weights as an ELF object. An assembler would take seconds over them."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from pathlib import Path

from onnxcc.backends.link.weights import write_pieces
from onnxcc.backends.targets.architectures import AARCH64, X86_64, Architecture
from onnxcc.dialects.dtypes import Array

PAGE = 4096
_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATABLE = 1
_PROGBITS, _SYMTAB, _STRTAB = 1, 2, 3
_ALLOCATED = 0x2
_GLOBAL_OBJECT, _HIDDEN = 0x11, 2
_MACHINES = {X86_64: 62, AARCH64: 183}
_LARGE = {X86_64: 0x10000000}
"""SHF_X86_64_LARGE puts the weights apart, so that 32-bit offsets still reach the code's data."""


def write_weights(
    path: Path, pieces: Iterable[tuple[int, Array]], architecture: Architecture, symbol: str
) -> None:
    names = [b"", b".lrodata", b".symtab", b".strtab", b".note.GNU-stack", symbol.encode()]
    strings = b"\0".join(names) + b"\0"
    at = [sum(len(name) + 1 for name in names[:count]) for count in range(len(names))]
    with path.open("wb") as file:
        size = write_pieces(file, PAGE, pieces)
        symbols = bytes(_SYMBOL.size) + _SYMBOL.pack(at[5], _GLOBAL_OBJECT, _HIDDEN, 1, 0, size)
        symbols_at = PAGE + size
        sections_at = symbols_at + len(symbols)
        strings_at = sections_at + 5 * _SECTION.size
        flags = _ALLOCATED | _LARGE.get(architecture, 0)
        sections = [
            bytes(_SECTION.size),
            _SECTION.pack(at[1], _PROGBITS, flags, 0, PAGE, size, 0, 0, PAGE, 0),
            _SECTION.pack(at[2], _SYMTAB, 0, 0, symbols_at, len(symbols), 3, 1, 8, _SYMBOL.size),
            _SECTION.pack(at[3], _STRTAB, 0, 0, strings_at, len(strings), 0, 0, 1, 0),
            _SECTION.pack(at[4], _PROGBITS, 0, 0, strings_at, 0, 0, 0, 1, 0),
        ]
        file.write(symbols + b"".join(sections) + strings)
        file.seek(0)
        identity = (b"\x7fELF\x02\x01\x01", _RELOCATABLE, _MACHINES[architecture], 1)
        layout = (0, 0, sections_at, 0, _HEADER.size, 0, 0, _SECTION.size, len(sections), 3)
        file.write(_HEADER.pack(*identity, *layout))
