"""Finds a model's external data. A model must not be able to read files that are not its own."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from onnxcc.errors import CompileError
from onnxcc.system.outputs import holds


def locate(model: Path | None, location: str, folder: Path | None = None) -> Path:
    """The file lies under the model's folder, or under that of the file that the model links to.

    The second is for the Hugging Face cache, where both are links into a folder of blobs.
    A `folder` takes the place of both.
    """
    subject = f"the external data {location!r}"
    if not isinstance(location, str) or not location or "\0" in location:
        raise CompileError(f"{subject} is no file's name")
    if os.path.isabs(location):
        raise CompileError(f"{subject} has an absolute path, which is not allowed")
    if Path(os.path.normpath(location)).parts[:1] == ("..",):
        raise CompileError(f"{subject} climbs out of the model's folder with '..'")
    if folder is not None:
        homes = [Path(os.path.realpath(folder))]
    elif model is not None:
        folder = model.parent
        homes = [Path(os.path.realpath(folder)), Path(os.path.realpath(model)).parent]
    else:
        raise CompileError(f"{subject} can be found only if the model is given by its path")
    for home in homes:
        path = Path(os.path.realpath(home / location))
        if not any(map(path.is_relative_to, homes)):
            raise CompileError(f"{subject} is a link that leads outside the model's folder")
        if os.path.isfile(path):
            return path
    raise CompileError(f"{subject} is missing: {folder / location} is not a file")


def is_nameless(model: Path) -> bool:
    """Whether the path leads to a pipe, or to a file that is in no folder, such as a memfd."""
    return model.is_fifo() or model.stat().st_nlink == 0


def may_have_external_data(model: Path) -> bool:
    """False for a binary model that never says "location". This needs no parser imported."""
    if not os.path.isfile(model):
        return False
    with contextlib.suppress(OSError), model.open("rb") as file:
        return file.read(1) != b"\x08" or holds(model, b"location")  # the tag of `ir_version`
    return False
