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
    """Python's own options are left out: with some, it would ignore PYTHONPATH."""
    if not arguments:
        return False
    return arguments[0] == "-" or arguments[0][:2] in ("-m", "-c") or arguments[0][:1] != "-"


def become_python(arguments: Sequence[str]) -> NoReturn:
    """Python itself runs the program, so its arguments, signals and tracebacks are Python's."""
    path = os.pathsep.join(filter(None, [FOLDER, os.environ.get("PYTHONPATH")]))
    become([sys.executable, *arguments], os.environ | {"PYTHONPATH": path})
