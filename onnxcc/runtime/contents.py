"""What a library holds, as read from its file. None of its code runs, so any target will do."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxcc.errors import LoadError
from onnxcc.runtime import formats
from onnxcc.runtime.description import Description
from onnxcc.runtime.library import DESCRIPTION_SYMBOL


@dataclass
class Contents:
    """The keys of `onnxcc inspect --json`. Each is None until the compiler gets that far."""

    inputs: list[dict[str, Any]]
    outputs: list[dict[str, Any]]
    target: str
    onnxcc_version: str
    operators: dict[str, int] | None = None
    unsupported: list[dict[str, Any]] = field(default_factory=list)
    partitions: list[dict[str, Any]] | None = None
    kernels: list[dict[str, Any]] | None = None
    weight_bytes: int | None = None
    workspace: dict[str, int | None] | None = None
    gpu_target: str | None = None
    simulated: bool = False

    @staticmethod
    def declared(model: Description) -> Contents:
        inputs, outputs = (
            [{"name": name, "type": type_, "shape": shape} for name, type_, shape in ports]
            for ports in (model.inputs, model.outputs)
        )
        return Contents(inputs, outputs, model.target, model.onnxcc_version)


def read_contents(path: Path) -> dict[str, Any]:
    """The fields of `Contents`. A newer compiler may have added some."""
    with formats.describing(path, DESCRIPTION_SYMBOL) as texts:
        description = Description.from_json(texts[0]) if texts else None
        recorded = json.loads(texts[1]) if len(texts) > 1 else {}
    if description is None:
        raise LoadError(f"{path} is a library, but not one that this onnxcc can describe")
    return {**vars(Contents.declared(description)), **recorded}
