"""onnxcc compiles ONNX models into standalone libraries, and runs them.

The names in `__all__` are the public API. Each is imported on first use, so that running a
compiled model never pays for importing the compiler.
"""

import importlib
from typing import TYPE_CHECKING, Any

from onnxcc.errors import CompileError, Error, InputError, LoadError, RunError

if TYPE_CHECKING:
    from onnxcc.compiler import compile, emit
    from onnxcc.llm.model import LanguageModel
    from onnxcc.ops import operator
    from onnxcc.ort.session.binding import IOBinding
    from onnxcc.ort.session.devices import OrtDevice
    from onnxcc.ort.session.inference import InferenceSession
    from onnxcc.ort.session.options import (
        ExecutionMode,
        GraphOptimizationLevel,
        RunOptions,
        SessionOptions,
    )
    from onnxcc.ort.session.values import OrtValue
    from onnxcc.ort.standin.modules import replace_onnxruntime
    from onnxcc.patterns import rewrite
    from onnxcc.runtime.model import Model, load
    from onnxcc.runtime.randomness import set_seed

__version__ = "0.1.0"
__all__ = [
    "CompileError",
    "Error",
    "ExecutionMode",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InputError",
    "LanguageModel",
    "LoadError",
    "Model",
    "OrtDevice",
    "OrtValue",
    "RunError",
    "RunOptions",
    "SessionOptions",
    "compile",
    "emit",
    "load",
    "operator",
    "replace_onnxruntime",
    "rewrite",
    "set_seed",
]

_HOMES = {
    "compile": "compiler",
    "emit": "compiler",
    "load": "runtime.model",
    "operator": "ops",
    "rewrite": "patterns",
    "replace_onnxruntime": "ort.standin.modules",
    "set_seed": "runtime.randomness",
    "LanguageModel": "llm.model",
    "Model": "runtime.model",
    "GraphOptimizationLevel": "ort.session.options",
    "InferenceSession": "ort.session.inference",
    "ExecutionMode": "ort.session.options",
    "IOBinding": "ort.session.binding",
    "OrtDevice": "ort.session.devices",
    "OrtValue": "ort.session.values",
    "RunOptions": "ort.session.options",
    "SessionOptions": "ort.session.options",
}


def __getattr__(name: str) -> Any:
    if name == "training":
        return importlib.import_module("onnxcc.training")
    if name not in _HOMES:
        raise AttributeError(f"module 'onnxcc' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(f"onnxcc.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
