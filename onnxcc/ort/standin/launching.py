"""Starts a program in which onnxcc stands in for ONNX Runtime."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from onnxcc.errors import InputError
from onnxcc.system.processes import become

FOLDER = os.path.join(os.path.dirname(__file__), "path")
"""On `sys.path`, it supplies the module `onnxruntime` and that distribution's metadata."""


def names_a_program(arguments: Sequence[str]) -> bool:
    """Whether the arguments start with a program. Python's own options could disable PYTHONPATH."""
    if not arguments:
        return False
    return arguments[0] == "-" or arguments[0][:2] in ("-m", "-c") or arguments[0][:1] != "-"


def become_python(arguments: Sequence[str]) -> NoReturn:
    """Replace this process with Python, so that arguments, signals and tracebacks are Python's."""
    become([sys.executable, *arguments], _with_module())


def become_program(command: Sequence[str]) -> NoReturn:
    """Replace this process with any program. It gets the C library, and Python the module too."""
    from onnxcc.ort.native.launching import preloading  # a Python program need not wait for this

    environment = preloading(_with_module())
    try:
        become(command, environment)
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {error.strerror}") from None


def _with_module() -> dict[str, str]:
    path = os.pathsep.join(filter(None, [FOLDER, os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path}
