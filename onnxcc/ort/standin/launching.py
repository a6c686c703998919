"""Starts a Python in which `import onnxruntime` gives onnxcc."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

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
    path = os.pathsep.join(filter(None, [FOLDER, os.environ.get("PYTHONPATH")]))
    become([sys.executable, *arguments], os.environ | {"PYTHONPATH": path})
