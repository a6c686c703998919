"""Modules of the standard library that take milliseconds to import, and a warm start never uses."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["shutil", "tempfile"]


class _Lazy:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._name), attribute)


if TYPE_CHECKING:
    import shutil
    import tempfile
else:
    shutil, tempfile = map(_Lazy, __all__)
