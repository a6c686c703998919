"""The file in which `--tune` keeps its choices: JSON, for people to read and edit."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path

from onnxcc.errors import InputError
from onnxcc.options import Choice

FORMAT, VERSION = "onnxcc tuning", 1
MOST_BYTES = 16 << 20
_FIELDS = ("kernel", "default", "schedule")


def read_choices(path: str | os.PathLike[str]) -> tuple[Choice, ...]:
    try:
        with Path(path).open("rb") as file:
            data = file.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise ValueError(f"it has more than {MOST_BYTES >> 20} MiB")
        return _choices(json.loads(data))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is no tuning file: {error}") from None


def _choices(content: object) -> tuple[Choice, ...]:
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f'it lacks "format": "{FORMAT}"')
    if (version := content.get("version")) != VERSION:
        raise ValueError(f"it has version {version!r}, and this onnxcc reads version {VERSION}")
    if not isinstance(entries := content.get("choices"), list):
        raise ValueError('it lacks the list "choices"')
    for number, entry in enumerate(entries, 1):
        for field in _FIELDS:
            if not isinstance(entry, dict) or not isinstance(entry.get(field), str):
                raise ValueError(f'choice {number} lacks the text "{field}"')
    return tuple(
        Choice(x["kernel"], x["default"], x["schedule"], str(x.get("note", ""))) for x in entries
    )


def choices_as_text(choices: Iterable[Choice]) -> str:
    content = {"format": FORMAT, "version": VERSION, "choices": list(map(vars, choices))}
    return json.dumps(content, indent=2) + "\n"
