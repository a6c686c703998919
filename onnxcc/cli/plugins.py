"""`--plugin`: runs a user's file, which adds operators or rewrite patterns."""

from __future__ import annotations

import runpy
import traceback
from pathlib import Path
from typing import Annotated

import typer

from onnxcc.errors import CompileError


def load_plugins(paths: list[Path] | None) -> list[Path] | None:
    for path in paths or ():
        try:
            runpy.run_path(str(path), run_name=f"onnxcc_plugin_{path.stem}")
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f":{frame.lineno}" for frame in frames if frame.filename == str(path)]
            place = f"{path}{lines[-1] if lines else ''}"
            raise CompileError(f"{place}: {type(error).__name__}: {error}") from error
    return paths


Plugins = Annotated[
    list[Path] | None,
    typer.Option(
        "--plugin",
        metavar="FILE.py",
        exists=True,
        dir_okay=False,
        callback=load_plugins,
        help="First run this file, which adds your own rewrite patterns or operators.",
    ),
]
"""The `--plugin` option. Its callback loads the files, so a command need only declare it."""
