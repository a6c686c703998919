"""What a child process does with a library. It imports no compiler, and so starts quickly."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxcc.devtools.inputs.subjects import load_library
from onnxcc.options import Options
from onnxcc.runtime.library import Port


def ports_of(path: Path, options: Options) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    with load_library(path, options) as model:
        return model.inputs, model.outputs


def run_library(
    path: Path, options: Options, inputs: Mapping[str, Any], runs: int = 1
) -> dict[str, Any]:
    with load_library(path, options) as model:
        for _ in range(runs - 1):
            model.run(inputs)
        return model.run(inputs)
