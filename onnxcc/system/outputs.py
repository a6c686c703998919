"""Checks, before any work, that writing a file destroys nothing of the user's."""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Iterable
from pathlib import Path

from onnxcc.errors import CompileError, Error


def is_among(path: Path, others: Iterable[Path]) -> bool:
    """Whether `path` is one of the regular files in `others`, under any name or link."""
    return os.path.isfile(path) and any(os.path.exists(x) and path.samefile(x) for x in others)


def require_no_input(
    output: Path, inputs: Iterable[Path], error: type[Error] = CompileError
) -> None:
    if is_among(output, inputs):
        raise error(f"writing to {output} would destroy that file, which is an input")


def require_own(path: Path, mark: bytes, error: type[Error] = CompileError) -> None:
    """A file that the user did not name may be replaced only if it holds onnxcc's `mark`."""
    if os.path.lexists(path) and not holds(path, mark):
        raise not_own(path, error)


def not_own(path: Path, error: type[Error] = CompileError) -> Error:
    advice = "move it, or name another output"
    return error(f"writing to {path} would destroy a file that onnxcc did not write: {advice}")


def holds(path: Path, mark: bytes) -> bool:
    if os.path.isfile(path):
        with (
            contextlib.suppress(OSError, ValueError),  # an empty file cannot be mapped
            path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            return content.find(mark) >= 0
    return False
