"""A language model's folder, given to a command that takes an ONNX file."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from onnxcc.system.progress import printable

Variant = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="Which of a language model's ONNX files to use, such as fp16.",
        show_default="4 bits, for a CPU",
    ),
]


def model_file(path: Path) -> Path:
    """The path itself, or for a folder its decoder as exported, or an xcframework's library."""
    if not path.is_dir():
        return path
    from onnxcc.llm.exports import Export

    libraries = sorted(path.glob("*/*.a")) if path.suffix == ".xcframework" else []
    model = libraries[0] if libraries else Export.find(path).model
    typer.echo(printable(f"Using {model}"), err=True)
    return model
