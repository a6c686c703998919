"""Parses a model in any of ONNX's formats, detected by content, and identifies other files."""

from __future__ import annotations

import codecs
import itertools
import re

import onnx
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError

from onnxcc.errors import NotAModelError

MAX_TEXT_NESTING = 200
"""The deepest nesting of brackets. ONNX's parser recurses in C++, and would overflow the stack."""

_OTHER_FILES = {
    rb"\s*\Z": "is empty",
    rb"version https?://git-lfs": "is a Git LFS pointer: `git lfs pull` fetches the file itself",
    rb"PK\x03\x04.{26}[^\0]*\.pkl|\x80[\x02-\x05]": (
        "is a PyTorch checkpoint or another pickle: export the model with torch.onnx.export"
    ),
    rb"PK\x03\x04": "is a zip archive, such as a PyTorch or Keras file, not an ONNX model",
    rb".{4}\0{4}\{\s*\"": "is a safetensors file, which holds weights and no graph",
    rb"GGUF": "is a GGUF file, not an ONNX model",
    rb".{4}ORTM": "is in ONNX Runtime's own format: use the .onnx file that it was made from",
    rb".{4}TFL3": "is a TensorFlow Lite model, not an ONNX model",
    rb"\x89HDF": "is an HDF5 file, such as a Keras model, not an ONNX model",
    rb"\x1f\x8b": "is compressed with gzip: unpack it first",
    rb"\x7fELF|\xcf\xfa\xed\xfe|MZ.\0": "is a compiled library, not an ONNX model",
    rb"(?i)\s*<(!doctype|html)": "is a web page, not an ONNX model: its download went wrong",
}
_STRINGS_AND_COMMENTS = re.compile(r'"(?:[^"\\]|\\.)*+"|#.*')


def refuse_other_file(data: bytes, name: str) -> None:
    for pattern, problem in _OTHER_FILES.items():
        if re.match(pattern, data, re.DOTALL):
            raise NotAModelError(f"{name} {problem}")


def parse_model(data: bytes, name: str) -> onnx.ModelProto:
    problem = "is truncated, corrupt or not an ONNX model"
    try:
        if (proto := onnx.ModelProto.FromString(data)).HasField("graph"):
            return proto
    except DecodeError as error:
        if "depth" in str(error).lower():
            problem = "nests its subgraphs deeper than protobuf's limit"
    refuse_other_file(data, name)
    if (text := _as_text(data)) and (proto := _parse_text(text, name)).HasField("graph"):
        return proto
    raise NotAModelError(f"{name} {problem}")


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
        raise NotAModelError(f"{name} nests brackets deeper than the limit of {MAX_TEXT_NESTING}")
    try:
        if code.startswith("{"):
            return json_format.Parse(text, onnx.ModelProto())
        if re.match(r"\w+\s*[:{]", code):
            return text_format.Parse(text, onnx.ModelProto())
        return onnx.parser.parse_model(text)
    except (
        json_format.ParseError,
        text_format.ParseError,
        onnx.parser.ParseError,
        DecodeError,
        IndexError,  # a number that is out of range
        RuntimeError,
        ValueError,
    ) as error:
        cause = next(iter(error.args), "")
        cause = cause.decode(errors="replace") if isinstance(cause, bytes) else str(error)
        detail = " ".join(cause.split())[:300]
        raise NotAModelError(f"{name} is text, but not an ONNX model: {detail}") from None
