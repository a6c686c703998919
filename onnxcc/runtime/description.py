"""What a library says about the model that it was compiled from, and about its compiler."""

from __future__ import annotations

import ctypes
import json
from dataclasses import asdict, fields
from typing import Any, TypeAlias

from onnxcc.runtime.library import DESCRIPTION_SYMBOL, Library
from onnxcc.system.records import record

FORMAT = 1
"""The format's version. Adding a field keeps it, and changing a field's meaning raises it."""

Declared: TypeAlias = tuple[str, str, list[int | str | None]]
"""A port's name, type and shape."""


@record
class Description:
    metadata: dict[str, Any]
    """The model's metadata, under the field names of ONNX Runtime's `ModelMetadata`."""
    inputs: list[Declared]
    overridable: list[Declared]
    outputs: list[Declared]
    onnxcc_version: str
    target: str
    rope_switch: int | None = None
    """For a step model with long rope, the most tokens for which it uses its short angles.

    Rows that were cached on one side of this length are wrong on the other. So a sequence that
    crosses it starts again at position 0, with a first step that ends on the new side.
    """

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)})

    @staticmethod
    def from_json(text: str | bytes) -> Description | None:
        """Parse a description, or return None for a format that this version does not know."""
        record = json.loads(text)
        if record["format"] != FORMAT:
            return None
        return Description(
            **{x.name: record[x.name] for x in fields(Description) if x.name in record}
        )


def description_of(library: Library) -> Description | None:
    """Read the first of the symbol's two JSON strings. The second holds the `Contents`."""
    text = library.record(ctypes.c_char_p, DESCRIPTION_SYMBOL)
    return None if text is None else Description.from_json(text.value or b"")
