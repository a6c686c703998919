"""Where the cache is, and whether it can be trusted with native code."""

from __future__ import annotations

import contextlib
import os
import warnings
from pathlib import Path

from onnxcc.system.files import cache_home, is_private


def root() -> Path:
    return Path(os.path.realpath(os.environ.get("ONNXCC_CACHE") or cache_home() / "onnxcc"))


def readable_folder(name: str, create: bool = False) -> Path | None:
    """A folder of the cache, or None if it is absent or not to be trusted."""
    with contextlib.suppress(OSError):
        for path in (top := root(), top / name):
            if create:
                path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not is_private(path):
                problem = "another user owns it or can write to it"
                warnings.warn(f"onnxcc does not use the cache {path}: {problem}", stacklevel=1)
                return None
        return path
    return None


def folder(name: str) -> Path | None:
    """A folder of the cache, or None if it cannot be made, written or trusted."""
    path = readable_folder(name, create=True)
    return path if path and os.access(path, os.W_OK) else None
