"""The shared libraries of Linux and Android."""

from __future__ import annotations

import struct
from mmap import mmap
from typing import NamedTuple

from onnxcc.runtime.formats.regions import POINTER_BYTES, Mapped, Region

_RELOCATIONS, _DYNAMIC_SYMBOLS = 4, 11
_NOTE = 4


class _Section(NamedTuple):
    kind: int
    address: int
    offset: int
    size: int
    link: int


class Elf(Mapped):
    system = "linux"

    def __init__(self, image: mmap) -> None:
        super().__init__(image)
        (processor,) = self.read("H", 18)
        self.architecture = {62: "x86_64", 183: "aarch64"}.get(processor)
        self._start, self._entry_size, self._count = self.read("Q10xHH", 40)
        self.size = self._start + self._entry_size * self._count
        if self.size <= len(image):  # strip and patchelf may leave a segment last
            start, entry_size, count = self.read("Q14xHH", 32)
            ends = (sum(self.read("8xQ16xQ", start + entry_size * each)) for each in range(count))
            self.size = max([self.size, *ends])
            for at in range(count):
                kind, offset = self.read("I4xQ", start + entry_size * at)
                if kind == _NOTE and image[offset + 12 : offset + 20] == b"Android\0":
                    self.system = "android"

    def texts_of(self, symbol: str, most: int) -> list[bytes]:
        """Read an exported array of strings, whose pointers are the addends of relocations."""
        sections = [
            _Section(*self.read("4xI8xQQQI", self._start + self._entry_size * number))
            for number in range(self._count)
        ]
        self.regions = [Region(s.address, s.offset, s.size) for s in sections if s.address]

        def entries(kind: int, layout: str) -> list[tuple[_Section, tuple[int, ...]]]:
            return [
                (section, entry)
                for section in sections
                if section.kind == kind
                for entry in struct.iter_unpack(
                    layout, self.image[section.offset : section.offset + section.size]
                )
            ]

        pointers = {place: addend for _, (place, addend) in entries(_RELOCATIONS, "<Q8xq")}
        for table, (name, address, size) in entries(_DYNAMIC_SYMBOLS, "<I4xQQ"):
            if self.text(sections[table.link].offset + name) == symbol.encode():
                places = range(address, address + size, POINTER_BYTES)[:most]
                return [self.text_at(pointers[place]) for place in places]
        return []
