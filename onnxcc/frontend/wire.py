"""Reads a model's bytes without protobuf, which would copy the weights twice."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import onnx

OWN_BYTES = "\0"
"""The location of external data that is the model's own bytes. No file has this name."""
SMALLEST_LEFT_OUT = 1 << 16
_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_GRAPH, _INITIALIZER = onnx.ModelProto.GRAPH_FIELD_NUMBER, onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_EXTERNAL_DATA = onnx.TensorProto.EXTERNAL_DATA_FIELD_NUMBER


class _Field(NamedTuple):
    number: int
    start: int
    content: int
    """Where the content of a field with a length starts. For any other, its end."""
    end: int

    @property
    def is_large(self) -> bool:
        return self.end - self.content >= SMALLEST_LEFT_OUT


def without_weights(data: bytes) -> bytes:
    """The model with its large initializers as external data in `OWN_BYTES`.

    What is not well-formed protobuf comes back as it is, for the parser to say why.
    """

    def rewritten(start: int, end: int, number: int, change: Callable[[int, int], bytes]) -> bytes:
        return b"".join(
            _sized(number, change(field.content, field.end))
            if field.number == number and field.is_large
            else data[field.start : field.end]
            for field in _fields(data, start, end)
        )

    def tensor(start: int, end: int) -> bytes:
        fields = list(_fields(data, start, end))
        match [field for field in fields if field.number in (_RAW_DATA, _EXTERNAL_DATA)]:
            case [raw] if raw.number == _RAW_DATA and raw.is_large:
                place = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
                span = {"offset": raw.content, "length": raw.end - raw.content}
                for key, value in {"location": OWN_BYTES, **span}.items():
                    place.external_data.add(key=key, value=str(value))
                return data[start : raw.start] + data[raw.end : end] + place.SerializeToString()
        return data[start:end]

    try:
        return rewritten(0, len(data), _GRAPH, lambda a, b: rewritten(a, b, _INITIALIZER, tensor))
    except LookupError:
        return data


def nests_deeper(data: bytes, limit: int) -> bool:
    """Whether the model's messages nest deeper than `limit`, as far as they are well-formed."""
    pending = [(onnx.ModelProto.DESCRIPTOR, 0, len(data), 0)]
    with contextlib.suppress(LookupError):
        while pending:
            kind, start, end, depth = pending.pop()
            if depth > limit:
                return True
            for field in _fields(data, start, end):
                if (known := kind.fields_by_number.get(field.number)) and known.message_type:
                    pending.append((known.message_type, field.content, field.end, depth + 1))
    return False


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The number, and where it ends."""
    value = 0
    for count in range(10):
        value |= (data[at + count] & 0x7F) << 7 * count
        if data[at + count] < 0x80:
            return value, at + count + 1
    raise IndexError


def _fields(data: bytes, start: int, end: int) -> Iterator[_Field]:
    while start < end:
        tag, content = _varint(data, start)
        length = 0
        if tag & 7 == _SIZED:
            length, content = _varint(data, content)
        elif tag & 7 == _VARINT:
            _, content = _varint(data, content)
        else:
            content += _FIXED_BYTES[tag & 7]
        if content + length > end or tag < 8:
            raise IndexError
        yield _Field(tag >> 3, start, content, content + length)
        start = content + length


def _sized(number: int, content: bytes) -> bytes:
    length = bytes(len(content) >> shift & 0x7F | 0x80 * (shift < 28) for shift in range(0, 35, 7))
    return bytes([number << 3 | _SIZED]) + length + content
