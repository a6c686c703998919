"""Prints IR, in colour on a terminal, or writes it to a file."""

from __future__ import annotations

import re
from pathlib import Path

import typer
from rich.console import Console

from onnxcc.cli.outputs import replacing

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_TOKENS = {
    "2": rf"\bloc\((?:{_STRING}|, )*\)|(?://|; |# ).*",  # dim: origins and comments
    "32": _STRING,
    "36": r"%[\w$.]+",  # values and registers
    "33": r"@[\w$.]+",
    "1;35": r"\b(?:builtin|func|graph|kernel|loop|scalar|scf)\.[\w.]+|^\t[a-z][\w.]*",
    "34": r"\b(?:b?f|u?i)\d+\w*|\bvector<\w+>|![\w.]+|\b(?:float|double|ptr)\b",
}
"""The ANSI style of each kind of token, for our dialects, LLVM and assembly alike.

One pass of one expression: rich's highlighters take many seconds on a large model.
"""
_TOKEN = re.compile("|".join(f"({pattern})" for pattern in _TOKENS.values()), re.MULTILINE)
_STYLES = ["", *_TOKENS]


def coloured(text: str) -> str:
    return _TOKEN.sub(lambda token: f"\x1b[{_STYLES[token.lastindex or 0]}m{token[0]}\x1b[0m", text)


def show(text: str, output: Path | None) -> None:
    if output is None:
        console = Console()
        has_colour = console.color_system is not None and not console.no_color
        typer.echo(coloured(text) if has_colour else text, nl=False, color=has_colour)
        return
    with replacing(output) as path:
        path.write_bytes(text.encode())
