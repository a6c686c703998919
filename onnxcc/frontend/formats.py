"""Parses a model in any of ONNX's formats, which is detected by content."""

from __future__ import annotations

import codecs
import functools
import itertools
import re
from collections.abc import Iterator

import onnx
from google.protobuf import json_format, text_format
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError, Message

from onnxcc.errors import NotAModelError
from onnxcc.frontend.wire import nests_deeper
from onnxcc.system.model_files import refuse_other_file

MAX_MESSAGE_DEPTH = 100
"""Protobuf reads no deeper, and it also reads a message to copy it into another."""
MAX_SUBGRAPHS = 32
"""What fits into that depth: a level takes a node, an attribute and a graph."""
MAX_TEXT_NESTING = 200
"""More nested brackets than any model has that protobuf can read. The parsers would recurse into
them, and ONNX's would overflow the stack."""

_STRINGS_AND_COMMENTS = re.compile(r'"(?:[^"\\]|\\.)*+"|#.*')


def parse_model(data: bytes, name: str) -> onnx.ModelProto:
    try:
        if (proto := onnx.ModelProto.FromString(data)).HasField("graph"):
            return proto
    except DecodeError:
        if nests_deeper(data, MAX_MESSAGE_DEPTH):
            raise _too_deep(name) from None
    refuse_other_file(data, name)
    if (text := _as_text(data)) and (proto := _parse_text(text, name)).HasField("graph"):
        require_readable(proto, name)
        return proto
    raise NotAModelError(f"{name} is truncated, corrupt or not an ONNX model")


def _too_deep(name: str) -> NotAModelError:
    return NotAModelError(
        f"{name} nests subgraphs or types deeper than an ONNX file can hold. The limit is "
        f"{MAX_SUBGRAPHS} levels of If, Loop and Scan, or fewer where the innermost declares "
        "shapes: merge conditions, or move the inner levels into a function"
    )


def require_readable(message: Message, name: str, depth: int = 0) -> None:
    """Refuse what protobuf could not read back. The message lies at `depth` in its model."""
    level = [message]
    for _ in range(depth, MAX_MESSAGE_DEPTH + 1):
        level = [child for each in level for child in _children(each)]
    if level:
        raise _too_deep(name)


def _children(message: Message) -> Iterator[Message]:
    """Unlike `ListFields`, this does not copy a tensor's data."""
    for field in _message_fields(message.DESCRIPTOR):
        if not isinstance(value := getattr(message, field), Message):
            yield from value
        elif message.HasField(field):
            yield value


@functools.cache
def _message_fields(kind: Descriptor) -> list[str]:
    return [field.name for field in kind.fields if field.message_type]


def _as_text(data: bytes) -> str | None:
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        return None
    return None if re.search(r"[\0-\x08]", text) else re.sub(r"\r\n?", "\n", text)


def _parse_text(text: str, name: str) -> onnx.ModelProto:
    code = _STRINGS_AND_COMMENTS.sub("", text).lstrip()
    steps = (1 if bracket in "({[" else -1 for bracket in re.findall(r"[][(){}]", code))
    if max(itertools.accumulate(steps), default=0) > MAX_TEXT_NESTING:
        raise _too_deep(name)
    try:
        if code.startswith("{"):
            return json_format.Parse(text, onnx.ModelProto(), max_recursion_depth=MAX_TEXT_NESTING)
        if re.match(r"\w+\s*[:{]", code):
            return text_format.Parse(text, onnx.ModelProto())
        return onnx.parser.parse_model(text)
    except DecodeError:  # ONNX's parser hands its result over as bytes
        raise _too_deep(name) from None
    except (
        json_format.ParseError,
        text_format.ParseError,
        onnx.parser.ParseError,
        IndexError,  # a number that is out of range
        RuntimeError,
        ValueError,
    ) as error:
        cause = next(iter(error.args), "")
        cause = cause.decode(errors="replace") if isinstance(cause, bytes) else str(error)
        detail = " ".join(cause.split())[:300]
        raise NotAModelError(f"{name} is text, but not an ONNX model: {detail}") from None
