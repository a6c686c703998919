"""The modules of `onnxruntime`: names from onnxcc's own, and the real package's Python tools."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from onnxcc.ort.standin.launching import FOLDER

_PACKAGE = "onnxruntime"
_FILE = str(Path(FOLDER, f"{_PACKAGE}.py"))
_API, _ERRORS, _BACKEND = "onnxcc.ort.session.api", "onnxcc.ort.session.errors", "onnxcc.backend"
_NATIVE = [_API, _ERRORS, "onnxcc.ort.standin.quantizers"]
_CORE = {
    "onnxruntime": [_API],
    "onnxruntime.capi": [],
    "onnxruntime.capi.onnxruntime_pybind11_state": _NATIVE,
    "onnxruntime.capi._pybind_state": _NATIVE,
    "onnxruntime.capi.onnxruntime_inference_collection": [_API],
}
"""The modules that `import onnxruntime` loads, and where their names come from."""
_SOURCES = _CORE | {
    "onnxruntime.backend": [_BACKEND],
    "onnxruntime.backend.backend": [_BACKEND],
    "onnxruntime.transformers": [],
    "onnxruntime.transformers.io_binding_helper": ["onnxcc.ort.standin.type_helper"],
    "onnxruntime_genai._dll_directory": ["onnxcc.ort.standin.genai"],
}
_TOOLS = {"datasets", "quantization", "tools", "transformers"}
"""The pure-Python subpackages. The real package's are used where it is installed."""


def replace_onnxruntime() -> None:
    """Makes `import onnxruntime` give onnxcc, here and in the children of `multiprocessing`.

    A module that has imported the real one already keeps it.
    """
    if _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)
    sys.meta_path.insert(0, _FINDER)
    _put_on_path()
    if getattr(sys.modules.get(_PACKAGE), "__loader__", None) is _FINDER:
        return
    for name in [name for name in sys.modules if name.partition(".")[0] == _PACKAGE]:
        del sys.modules[name]
    for name in _CORE:
        _load(name)


def is_standing_in() -> bool:
    """Whether `import onnxruntime` gives onnxcc, or would."""
    spec = importlib.util.find_spec(_PACKAGE)
    return spec is not None and spec.origin == _FILE


def _put_on_path() -> None:
    """Put the stand-in on `sys.path` ahead of the real one, for `multiprocessing`'s children."""
    for position, entry in enumerate(sys.path):
        if spec := PathFinder.find_spec(_PACKAGE, [entry]):
            if spec.origin != _FILE:
                sys.path.insert(position, FOLDER)
            return
    sys.path.append(FOLDER)


def _real_folders() -> list[str]:
    """Where the real package is installed, if anywhere."""
    specs = (PathFinder.find_spec(_PACKAGE, [entry]) for entry in sys.path)
    packages = (spec.submodule_search_locations for spec in specs if spec and spec.has_location)
    return list(next(filter(None, packages), []))


def _load(name: str) -> None:
    """Load a module by hand, since this may run inside `import onnxruntime`, which holds a lock."""
    module = importlib.util.module_from_spec(_spec(name))
    _FINDER.exec_module(module)
    sys.modules[name] = module
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)


def _spec(name: str) -> ModuleSpec:
    is_package = any(other.startswith(f"{name}.") for other in _SOURCES)
    spec = ModuleSpec(name, _FINDER, origin=_FILE, is_package=is_package)
    spec.has_location = True
    return spec


def _lacks(name: str) -> str:
    return f"onnxcc stands in for ONNX Runtime in this program, and has no {name}"


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        if package == _PACKAGE and rest.partition(".")[0] in _TOOLS:
            if real := _real_folders():
                return PathFinder.find_spec(name, path or real)
            return _spec(name)
        return _spec(name) if name in _SOURCES else None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name not in _SOURCES:
            advice = "install the package onnxruntime, whose Python tools then work on onnxcc"
            raise ModuleNotFoundError(f"{_lacks(name)}: {advice}", name=name)

        def missing(attribute: str) -> Any:
            raise AttributeError(_lacks(f"{name}.{attribute}"))

        names = vars(module)
        names["__getattr__"] = missing
        for source in map(importlib.import_module, _SOURCES[name]):
            names.update({public: getattr(source, public) for public in source.__all__})


_FINDER = _Finder()
