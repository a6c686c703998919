"""Parses the `NAME=...` of `--shape` and `--bind`."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import typer

from onnxcc.options import Options, Sizes


def parse_options(shapes: Sequence[str], bind: Sequence[str]) -> Options:
    return Options.of(_parse("--shape", shapes, _shape), _parse("--bind", bind, _value))


def _parse(flag: str, texts: Sequence[str], parse: Callable[[str], Any]) -> dict[str, Any]:
    values = {}
    for text in texts:
        # A name may hold "=", and so may a string in JSON.
        match = re.fullmatch(r'([^"]+)=(.*)', text, re.DOTALL)
        try:
            if match is None:
                raise ValueError("it must start with NAME=")
            if match[1] in values:
                raise ValueError("that name is given twice")
            values[match[1]] = parse(match[2].strip())
        except ValueError as error:
            raise typer.BadParameter(f"{text!r}: {error}", param_hint=flag) from None
    return values


def _shape(text: str) -> Sizes:
    sizes = [size.strip() for size in re.split("[xX,]", text)] if text else []
    if not all(size == "?" or size.isdecimal() for size in sizes):
        raise ValueError("a shape is like 1x3x224x224, with ? for a size that stays open")
    return tuple(None if size == "?" else int(size) for size in sizes)


def _value(text: str) -> Any:
    if not text.endswith(".npy"):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise ValueError("a value is JSON, such as [0,2] or true, or an .npy file") from None
    try:
        with open(text, "rb") as file:
            return np.lib.format.read_array(file)
    except (OSError, EOFError, MemoryError) as error:
        raise ValueError(f"cannot read it: {getattr(error, 'strerror', error)}") from None
