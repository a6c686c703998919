"""Windows' DLLs."""

from __future__ import annotations

from mmap import mmap

from onnxcc.runtime.formats.regions import Mapped, Region

_HEADER_BYTES, _SECTION_BYTES = 24, 40


class Pe(Mapped):
    system = "windows"

    def __init__(self, image: mmap) -> None:
        super().__init__(image)
        (header,) = self.read("I", 60)
        processor, count, optional_bytes = self.read("4xHH12xH", header)
        self.architecture = {0x8664: "x86_64"}.get(processor)
        self._base, self._exports = self.read("24xQ80xI", header + _HEADER_BYTES)
        sections = header + _HEADER_BYTES + optional_bytes
        for number in range(count):
            address, size, offset = self.read("12xIII", sections + number * _SECTION_BYTES)
            self.regions.append(Region(address, offset, size))
        self.size = max(region.offset + region.size for region in self.regions)

    def exports(self) -> dict[bytes, int]:
        """The exported names, with their addresses relative to the image's base."""
        if not self._exports:
            return {}
        total, named, *tables = self.read("20x5I", self.offset_of(self._exports))
        addresses, names, numbers = (
            self.read(layout, self.offset_of(table))
            for layout, table in zip((f"{total}I", f"{named}I", f"{named}H"), tables, strict=True)
        )
        return {self.text_at(name): addresses[at] for name, at in zip(names, numbers, strict=True)}

    def texts_of(self, symbol: str, most: int) -> list[bytes]:
        if (address := self.exports().get(symbol.encode())) is None:
            return []
        pointers = self.read(f"{most}Q", self.offset_of(address))
        return [self.text_at(pointer - self._base) for pointer in pointers]
