"""Refuses a file that cannot be a model, by its start or its size. It imports no parser."""

from __future__ import annotations

import re
from pathlib import Path

from onnxcc.errors import CompileError, NotAModelError

MAX_MODEL_BYTES = 2**31 - 1
"""Protobuf neither writes nor reads a longer message."""
_START_BYTES = 4096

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
    rb"\0asm": (
        "is a WebAssembly module, not an ONNX model: run it from JavaScript, or give the .onnx file"
    ),
    rb"!<arch>\n": (
        "is a static library, not an ONNX model: link it into a program, or give the .onnx file"
    ),
    rb"(?i)\s*<(!doctype|html)": "is a web page, not an ONNX model: its download went wrong",
}


def refuse_other_file(data: bytes, name: str) -> None:
    for pattern, problem in _OTHER_FILES.items():
        if re.match(pattern, data, re.DOTALL):
            raise NotAModelError(f"{name} {problem}")


def refuse_oversize(source: Path | bytes, name: str) -> None:
    """Refuse a model that is too large, without reading it all."""
    size = len(source) if isinstance(source, bytes) else source.stat().st_size
    if size <= MAX_MODEL_BYTES:
        return
    if isinstance(source, Path):
        with source.open("rb") as file:
            source = file.read(_START_BYTES)
    refuse_other_file(source[:_START_BYTES], name)
    raise too_large(name)


def too_large(name: str) -> CompileError:
    return NotAModelError(
        f"{name} takes 2 GiB or more, which one ONNX file cannot hold: save its weights as "
        "external data, with onnx.save(model, path, save_as_external_data=True)"
    )
