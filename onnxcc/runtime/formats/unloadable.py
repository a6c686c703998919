"""WebAssembly modules and static libraries, which can be described but not loaded."""

from __future__ import annotations

import re
import struct
from mmap import mmap

WASM, ARCHIVE = b"\0asm", b"!<arch>\n"
UNIVERSAL = b"\xca\xfe\xba\xbe"
"""How Apple's file with a library for each of several architectures starts."""
_WASM_HEADER_BYTES, _MEMBER_HEADER_BYTES = 8, 60
_DESCRIPTION = re.compile(rb'\{"format": \d+, "metadata": \{[ -~]*\}(?=\0)')
_CONTENTS = re.compile(rb'\{"inputs": \[[ -~]*\}(?=\0)')


def stated_size(image: mmap) -> int:
    """The size of the whole file, according to the headers of its sections or members."""
    if image[: len(WASM)] == WASM:
        at = _WASM_HEADER_BYTES
        while at < len(image):
            length, at = _leb128(image, at + 1)
            at += length
        return at
    if image[: len(UNIVERSAL)] == UNIVERSAL:
        (count,) = struct.unpack_from(">I", image, len(UNIVERSAL))
        return max(sum(struct.unpack_from(">8x2I", image, 8 + 20 * n)) for n in range(count))
    at = len(ARCHIVE)
    while at < len(image):
        length = abs(int(image[at + 48 : at + 58]))
        at += _MEMBER_HEADER_BYTES + length + length % 2
    return at


def description_texts(image: mmap) -> list[bytes]:
    """The two JSON strings of `onnxcc_description`, or none.

    They are found by how they start, which serves every format of object and any prefix. The
    weights lie before them, so the last match counts.
    """
    found = _DESCRIPTION.findall(image)[-1:]
    return found and [*found, *_CONTENTS.findall(image)[-1:]]


def _leb128(image: mmap, at: int) -> tuple[int, int]:
    """The number, and where it ends."""
    value = 0
    for count in range(5):
        value |= (image[at + count] & 0x7F) << 7 * count
        if image[at + count] < 0x80:
            return value, at + count + 1
    raise ValueError
