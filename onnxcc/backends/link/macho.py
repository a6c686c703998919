"""Writes the weights as a Mach-O object, for macOS or iOS."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from onnxcc.backends.link.weights import write_pieces
from onnxcc.backends.targets.architectures import AARCH64, X86_64, Architecture
from onnxcc.dialects.dtypes import Array

_ALIGNMENT_BITS = 12
_START = 1 << _ALIGNMENT_BITS
_HEADER = struct.Struct("<8I")
_SEGMENT = struct.Struct("<16s4Q4I")
_SECTION = struct.Struct("<16s16s2Q8I")
_SYMBOL = struct.Struct("<IBBHQ")
_MAGIC, _OBJECT, _ANY_ACCESS = 0xFEEDFACF, 1, 7
_SYMBOL_TABLE, _SYMBOL_GROUPS, _SEGMENT_64, _BUILD_VERSION = 0x2, 0xB, 0x19, 0x32
_HIDDEN_IN_SECTION = 0x1F
PROCESSORS = {X86_64: (0x1000007, 3), AARCH64: (0x100000C, 0)}


@dataclass(frozen=True)
class System:
    name: str
    number: int
    """What `LC_BUILD_VERSION` calls it. Apple's linker refuses an object for another system."""
    oldest: int
    """The oldest major version that a library runs on."""
    segment: bytes
    """Where the weights go."""

    def write_weights(
        self,
        path: Path,
        pieces: Iterable[tuple[int, Array]],
        architecture: Architecture,
        symbol: str,
    ) -> None:
        with path.open("wb") as file:
            size = write_pieces(file, _START, pieces, near_on=self.name)
            names = f"\0_{symbol}\0".encode()
            file.write(_SYMBOL.pack(1, _HIDDEN_IN_SECTION, 1, 0, 0) + names)
            symbols_at = _START + size
            commands = {
                _SEGMENT_64: _SEGMENT.pack(
                    b"", 0, size, _START, size, _ANY_ACCESS, _ANY_ACCESS, 1, 0
                )
                + _SECTION.pack(
                    b"__weights", self.segment, 0, size, _START, _ALIGNMENT_BITS, *[0] * 6
                ),
                _BUILD_VERSION: struct.pack("<4I", self.number, self.oldest << 16, 0, 0),
                _SYMBOL_TABLE: struct.pack(
                    "<4I", symbols_at, 1, symbols_at + _SYMBOL.size, len(names)
                ),
                # The first and the count of local, defined and undefined symbols.
                _SYMBOL_GROUPS: struct.pack("<6I48x", 0, 0, 0, 1, 1, 0),
            }
            body = b"".join(
                struct.pack("<2I", kind, 8 + len(fields)) + fields
                for kind, fields in commands.items()
            )
            file.seek(0)
            identity = _MAGIC, *PROCESSORS[architecture], _OBJECT
            file.write(_HEADER.pack(*identity, len(commands), len(body), 0, 0) + body)


MACOS = System("macOS", 1, oldest=11, segment=b"__TEXT")
# iOS 15 is the first to report its CPU's features and performance cores. The App Store limits the
# size of __TEXT.
IOS = System("iOS", 2, oldest=15, segment=b"__DATA_CONST")
IOS_SIMULATOR = replace(IOS, number=7)
