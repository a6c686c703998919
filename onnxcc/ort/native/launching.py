"""Makes a program, or this process, use onnxcc's `libonnxruntime` in place of any other."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from onnxcc import system
from onnxcc.cache import digests, files, locks, places, workspaces
from onnxcc.errors import CompileError
from onnxcc.system.progress import waiting

PYTHON_VARIABLE = "ONNXCC_PYTHON"
"""Names the Python in which the library finds onnxcc."""


def preloaded_library() -> Path:
    """The cache's build of the library for preloading, which is made on first use."""
    if sys.platform != "linux":
        raise CompileError(f"onnxcc's libonnxruntime is for Linux, not for {system.name()}")
    folder = places.readable_folder("toolchain", create=True)
    name = f"onnxruntime-{digests.digest(digests.code_digest(), system.name())[:24]}.so"
    if folder and files.is_intact(folder / name):
        return folder / name
    if not (folder := places.folder("toolchain")):
        raise CompileError(
            f"libonnxruntime is kept in the cache, and {places.root()} cannot be used: set "
            "ONNXCC_CACHE to a folder of your own, or write the library with `onnxcc native`"
        )
    from onnxcc.backends.targets.platforms import PLATFORMS  # a warm start needs no compiler
    from onnxcc.ort.native.building import build

    library = folder / name
    with waiting("onnxcc is building libonnxruntime"), locks.turn(library.with_suffix(".lock")):
        if not files.is_intact(library):
            with workspaces.workspace(folder) as near:
                build(near / name, PLATFORMS[system.name()], is_preloaded=True)
                files.install_sealed(near / name, library)
    return library


def preloading(environment: Mapping[str, str]) -> dict[str, str]:
    """`environment`, changed so that every program started in it has the library preloaded."""
    library, changed = preloaded_library(), {**environment, PYTHON_VARIABLE: sys.executable}

    def extend(variable: str, entry: object) -> None:
        changed[variable] = ":".join(filter(None, [environment.get(variable), str(entry)]))

    if set(str(library)) & set(":;$"):
        raise CompileError(
            f"the loader cannot preload from {library.parent}, whose name has one of : ; and $. "
            "Set ONNXCC_CACHE to another folder"
        )
    if " " in str(library):  # which separates the entries of LD_PRELOAD
        extend("LD_LIBRARY_PATH", library.parent)
        library = Path(library.name)
    extend("LD_PRELOAD", library)
    return changed


def load_into_process() -> Path:
    """Load the library for the extension modules that are imported later, and give its path."""
    library = preloaded_library()
    ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    os.environ.setdefault(PYTHON_VARIABLE, sys.executable)
    os.environ["ORT_LIB_PATH"] = str(library)  # where onnxruntime-genai looks first
    return library
