"""A library's symbols under a prefix, which lets several models link into one program.

The API's `onnxcc_run` becomes `PREFIX_run`. Any other symbol gains `PREFIX_` in front, and so stays
clear of the program's own names. Types and constants are the same for all models.
"""

from __future__ import annotations

import functools
import re

from onnxcc import runtime
from onnxcc.errors import CompileError

_NAME = re.compile(r"\bonnxcc_\w+")
_HEADERS = "onnxcc.h", "llm/generate.h"


def checked_prefix(prefix: str | None) -> str | None:
    """Validate a prefix and strip its trailing underscore. None means that nothing is renamed."""
    if prefix is None:
        return None
    if not isinstance(prefix, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", prefix):
        rule = "use up to 100 ASCII letters, digits and underscores, starting with a letter"
        raise CompileError(f"{prefix!r} cannot be the prefix of C names: {rule}")
    stem = prefix.removesuffix("_")
    return None if stem == "onnxcc" else stem


def _header(generates: bool) -> str:
    names = _HEADERS if generates else _HEADERS[:1]
    return "\n".join((runtime.C_SOURCES / name).read_text(encoding="ascii") for name in names)


@functools.cache
def _api() -> frozenset[str]:
    declared = re.findall(r"^ONNXCC_API .*?\b(onnxcc_\w+)\(", _header(generates=True), re.MULTILINE)
    return frozenset(declared)


def renamed(symbol: str, prefix: str | None) -> str:
    if prefix is None:
        return symbol
    return f"{prefix}_{symbol.removeprefix('onnxcc_') if symbol in _api() else symbol}"


def renamed_source(text: str, prefix: str | None) -> str:
    """Apply the prefix to one of the runtime's C files. Types are renamed too, harmlessly."""
    return _NAME.sub(lambda name: renamed(name[0], prefix), text)


def renamed_header(prefix: str | None, generates: bool, for_swift: bool = False) -> str:
    text = _header(generates)
    if for_swift:
        text += "\n" + (runtime.C_SOURCES / "swift.h").read_text(encoding="ascii")
    if prefix is None:
        return text
    functions = _api().union(re.findall(r"^static inline .*?\b(onnxcc_\w+)\(", text, re.MULTILINE))
    text = text.replace("ONNXCC_FUNCTIONS", f"ONNXCC_FUNCTIONS_{prefix}")
    return _NAME.sub(
        lambda name: name[0].replace("onnxcc", prefix, 1) if name[0] in functions else name[0], text
    )
