"""Writes the weights as a WebAssembly object: one segment of data, and a symbol for it."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from onnxcc.backends.targets.architectures import Architecture
from onnxcc.dialects.dtypes import Array
from onnxcc.errors import CompileError

MAX_MODULE_BYTES = 1 << 30
"""Every JavaScript runtime refuses a larger module."""
_MAGIC = b"\0asm\1\0\0\0"
_CUSTOM, _DATA = 0, 11
_LINKING_VERSION, _SEGMENT_INFO, _SYMBOL_TABLE = 2, 5, 8
_DATA_SYMBOL, _HIDDEN = 1, 4
_ONE_SEGMENT_AT_ZERO = b"\x01\x00\x41\x00\x0b"
_LOG2_ALIGNMENT = 6


def _number(value: int) -> bytes:
    """LEB128, padded to five bytes so that room can be left for a number not yet known."""
    return bytes(value >> shift & 0x7F | (0x80 if shift < 28 else 0) for shift in range(0, 35, 7))


def _sized(content: bytes) -> bytes:
    return _number(len(content)) + content


def _section(kind: int, *parts: bytes) -> bytes:
    return bytes([kind]) + _sized(b"".join(parts))


def _head(size: int) -> bytes:
    segment = _ONE_SEGMENT_AT_ZERO + _number(size)
    return _MAGIC + bytes([_DATA]) + _number(len(segment) + size) + segment


def _linking(symbol: str, size: int) -> bytes:
    one, zero = _number(1), _number(0)
    kind, name = bytes([_DATA_SYMBOL, _HIDDEN]), _sized(symbol.encode())
    return _section(
        _CUSTOM,
        _sized(b"linking"),
        _number(_LINKING_VERSION),
        _section(_SYMBOL_TABLE, one, kind, name, zero, zero, _number(size)),
        _section(_SEGMENT_INFO, one, _sized(b".weights"), _number(_LOG2_ALIGNMENT), zero),
    )


def write_weights(
    path: Path, pieces: Iterable[tuple[int, Array]], architecture: Architecture, symbol: str
) -> None:
    """`pieces` are contiguous arrays, with ascending offsets."""
    start, size = len(_head(0)), 0
    with path.open("wb") as file:
        for offset, array in pieces:
            size = offset + array.nbytes
            if size >= MAX_MODULE_BYTES:
                raise CompileError(
                    "the weights take 1 GiB or more, and no browser or Node loads a WebAssembly "
                    "module of that size: quantise the model, or split it"
                )
            file.seek(start + offset)
            file.write(array.data)
        size += 8 - size % 8
        file.seek(start + size)
        file.write(_linking(symbol, size))
        file.seek(0)
        file.write(_head(size))
