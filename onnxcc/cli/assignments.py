"""The flags that steer compiling, and the parsing of their `NAME=...` values."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from onnxcc.devtools.inputs.arrays import SUFFIXES, read_array
from onnxcc.options import PROVIDERS, Options, Sizes, pass_names, with_providers, with_rounding

PROVIDER_OPTIONS = {"cuda": ("use_tf32", "precision", "simulate", "images"), "cpu": ()}
"""The built-in providers' options that affect a library. A plug-in checks its own."""

Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="NAME=SIZES",
        help="Fix an input's shape (x=1x128, x=?x3x224x224) or a dimension (batch=1).",
    ),
]
Bindings = Annotated[
    list[str] | None,
    typer.Option(
        "--bind",
        metavar="NAME=VALUE",
        help="Make an input a constant: JSON, or an .npy or .npz file.",
    ),
]
Providers = Annotated[
    list[str] | None,
    typer.Option(
        "--provider",
        metavar="NAME[:OPTION=VALUE,...]",
        help="Run what it takes on this provider (cuda, cuda:use_tf32=1). The CPU takes the rest.",
    ),
]
Target = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="x86_64-linux, aarch64-linux, x86_64-macos, aarch64-macos, x86_64-windows, "
        "aarch64-android, x86_64-android, aarch64-ios, aarch64-ios-simulator, "
        "x86_64-ios-simulator, wasm32, or an instruction set such as avx2.",
        show_default="this machine",
    ),
]
Level = Annotated[
    int, typer.Option("-O", min=0, max=3, metavar="LEVEL", help="How much to optimise.")
]
DisabledPasses = Annotated[
    list[str] | None,
    typer.Option("--disable", metavar="PASS", help="Leave out a pass of the level."),
]
EnabledPasses = Annotated[
    list[str] | None,
    typer.Option("--enable", metavar="PASS", help="Run a further pass, such as approximate-gelu."),
]
Parallel = Annotated[
    bool, typer.Option("--parallel", help="Run independent branches at the same time.")
]


class WeightType(StrEnum):
    INT8 = "int8"
    INT4 = "int4"


Quantize = Annotated[
    WeightType | None,
    typer.Option("--quantize", help="Round the weights, which trades accuracy for speed and size."),
]


class HalfType(StrEnum):
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"


Precision = Annotated[
    HalfType | None,
    typer.Option("--precision", help="Multiply float32 in this type, on a GPU's tensor cores."),
]


def with_passes(
    options: Options, level: int, disable: Sequence[str] | None, enable: Sequence[str] | None
) -> Options:
    disabled, enabled = pass_names(disable or ()), pass_names(enable or ())
    return replace(options, level=level, disabled=disabled, enabled=enabled)


def parse_options(shapes: Sequence[str], bind: Sequence[str]) -> Options:
    options = Options.of(_parse("--shape", shapes, _shape), _parse("--bind", bind, _value))
    bindings = (replace(each, converts=each.is_typed) for each in options.bindings)
    return replace(options, bindings=tuple(bindings))


def parse_providers(
    options: Options,
    texts: Sequence[str],
    quantize: WeightType | None = None,
    precision: HalfType | None = None,
) -> Options:
    """Parse `--provider` values, each `NAME` or `NAME:OPTION=VALUE,...`, and the roundings."""
    choices = []
    for text in texts:
        name, _, listed = text.partition(":")
        settings = _parse("--provider", listed.split(",") if listed else (), lambda _, text: text)
        known = PROVIDER_OPTIONS.get(PROVIDERS.get(name, name), tuple(settings))
        if unknown := [key for key in settings if key not in known]:
            choice = f"choose from {', '.join(known)}" if known else "it has none"
            problem = f"{name!r} has no option {unknown[0]!r}: {choice}"
            raise typer.BadParameter(problem, param_hint="--provider")
        choices.append((name, settings))
    return with_providers(with_rounding(options, quantize, precision), choices)


def _parse(flag: str, texts: Sequence[str], parse: Callable[[str, str], Any]) -> dict[str, Any]:
    values = {}
    for text in texts:
        # A name may hold "=", and so may a string in JSON.
        match = re.fullmatch(r'([^"]+)=(.*)', text, re.DOTALL)
        try:
            if match is None:
                raise ValueError("it must start with NAME=")
            if match[1] in values:
                raise ValueError("that name is given twice")
            values[match[1]] = parse(match[1], match[2].strip())
        except ValueError as error:
            raise typer.BadParameter(f"{text!r}: {error}", param_hint=flag) from None
    return values


def _shape(name: str, text: str) -> Sizes:
    sizes = [size.strip() for size in re.split("[xX,]", text)] if text else []
    if not all(size == "?" or size.isdecimal() for size in sizes):
        raise ValueError("a shape is like 1x3x224x224, with ? for a size that stays open")
    return tuple(None if size == "?" else int(size) for size in sizes)


def _value(name: str, text: str) -> Any:
    if not text.lower().endswith(SUFFIXES):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise ValueError("a value is JSON, such as [0,2] or true, or an .npy file") from None
    try:
        return read_array(Path(text).expanduser(), name)  # a shell leaves a "~" after "="
    except (OSError, EOFError, MemoryError) as error:
        raise ValueError(f"cannot read it: {getattr(error, 'strerror', error)}") from None
