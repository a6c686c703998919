"""A trainer's state as a safetensors file. Its metadata holds the version of this format."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.numpy

from onnxcc.cache.files import install
from onnxcc.dialects.dtypes import Array
from onnxcc.errors import LoadError

VERSION_KEY, VERSION = "onnxcc.checkpoint", 1


def save(path: Path, state: dict[str, Array]) -> None:
    content = safetensors.numpy.save(state, {VERSION_KEY: str(VERSION)})
    install(path.parent, {path.name: content})


def load(path: Path, like: Mapping[str, Array]) -> dict[str, Array]:
    """The state in a file, which must have the names, types and shapes of `like`."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            version = (file.metadata() or {}).get(VERSION_KEY, "")
            if not version.isdecimal():
                raise LoadError(f"{path} is no checkpoint of onnxcc's")
            if int(version) > VERSION:
                raise LoadError(f"{path} has version {version}, and needs a newer onnxcc")
            state = {name: file.get_tensor(name).copy() for name in file.keys()}  # noqa: SIM118
    except (OSError, safetensors.SafetensorError) as error:
        raise LoadError(f"cannot read the checkpoint {path}: {error}") from None
    for name in sorted(state.keys() ^ like.keys()):
        problem = "has" if name in state else "lacks"
        raise LoadError(f"{path} {problem} {name!r}: it is of other weights or another optimiser")
    for name, array in like.items():
        found, wanted = (f"{x.dtype}{list(x.shape)}" for x in (state[name], array))
        if found != wanted:
            raise LoadError(f"{name!r} is {found} in {path}, but {wanted} in the model")
    return {name: state[name] for name in like}
