"""ONNX Runtime's error classes. What a session raises is one of these, and one of onnxcc's too."""

from __future__ import annotations

import functools
from typing import Any

from onnxcc.errors import CompileError, Error, InputError, LoadError, NotAModelError, RunError

__all__ = [
    "DeviceReset",
    "EPFail",
    "EngineError",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoadCanceled",
    "ModelLoaded",
    "ModelRequiresCompilation",
    "NoModel",
    "NoSuchFile",
    "NotFound",
    "NotImplemented",
    "RuntimeException",
]


class Fail(Error):
    """A model cannot be opened, or a run failed or was stopped."""


class InvalidArgument(Error):
    """A name is unknown, or a value has the wrong type, rank or size."""


class InvalidGraph(Error):
    """The model is malformed."""


class InvalidProtobuf(Error):
    """The file or the bytes hold no model."""


class NoSuchFile(Error):
    """The model's path leads nowhere."""


class NotImplemented(Error):
    """The model or an option needs what onnxcc does not have."""


class RuntimeException(Error):
    """A run failed."""


# Programs import these to catch them. Nothing raises them.
DeviceReset = type("DeviceReset", (Error,), {})
EPFail = type("EPFail", (Error,), {})
EngineError = type("EngineError", (Error,), {})
ModelLoadCanceled = type("ModelLoadCanceled", (Error,), {})
ModelLoaded = type("ModelLoaded", (Error,), {})
ModelRequiresCompilation = type("ModelRequiresCompilation", (Error,), {})
NoModel = type("NoModel", (Error,), {})
NotFound = type("NotFound", (Error,), {})

Kinds = tuple[type[Exception], ...]

_COUNTERPARTS: dict[type[Error], Kinds] = {
    NotAModelError: (InvalidProtobuf, InvalidArgument),
    CompileError: (InvalidGraph, NotImplemented, InvalidArgument, Fail),
    LoadError: (Fail, InvalidProtobuf),
    InputError: (InvalidArgument,),
    RunError: (Fail, InvalidArgument, RuntimeException),
}
"""ONNX Runtime's classes for each error. Where it may raise several, ours inherits from all."""


def error_of(kinds: Kinds, *args: Any) -> Exception:
    """An error of all the `kinds`, which goes by the name of the first."""
    return _class_of(kinds)(*args)  # type: ignore[arg-type]  # classes are hashable


@functools.cache
def _class_of(kinds: Kinds) -> type[Exception]:
    def reduce(error: Exception) -> tuple[Any, ...]:
        return error_of, (kinds, *error.args)

    return type(kinds[0].__name__, kinds, {"__module__": __name__, "__reduce__": reduce})


def translated(error: Error, *kinds: type[Exception]) -> Exception:
    """`error`, as ONNX Runtime would raise it. The `kinds` replace its usual counterparts."""
    own = next((kind for kind in _COUNTERPARTS if isinstance(error, kind)), None)
    if own is None or (type(error).__module__ == __name__ and not kinds):
        return error
    result = error_of((*(kinds or _COUNTERPARTS[own]), own), str(error))
    return result.with_traceback(error.__traceback__)


def refusal(message: str) -> Exception:
    """The error for a misuse to which ONNX Runtime answers with a plain `RuntimeError`."""
    return error_of((RuntimeError, InputError), message)
