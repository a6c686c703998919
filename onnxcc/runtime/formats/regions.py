"""Maps the virtual addresses in a library to offsets in its file."""

from __future__ import annotations

import struct
from mmap import mmap
from typing import NamedTuple

POINTER_BYTES = 8


class Region(NamedTuple):
    address: int
    offset: int
    size: int


class Mapped:
    def __init__(self, image: mmap) -> None:
        self.image = image
        self.regions: list[Region] = []

    def read(self, layout: str, offset: int) -> tuple[int, ...]:
        return struct.unpack_from(f"<{layout}", self.image, offset)

    def text(self, offset: int) -> bytes:
        return self.image[offset : self.image.find(b"\0", offset)]

    def offset_of(self, address: int) -> int:
        home = next(each for each in self.regions if 0 <= address - each.address < each.size)
        return home.offset + address - home.address

    def text_at(self, address: int) -> bytes:
        return self.text(self.offset_of(address))
