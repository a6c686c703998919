"""Runs the programs of `tools/native_clients.py`."""

import os
import sys
import tempfile

import numpy as np
import pytest

from tests.runtime.programs import output_of

NATIVE = sys.executable, "-m", "onnxcc", "exec", "--native", "--"
WITHOUT_PYTHON = *NATIVE, "env", "ONNXCC_PYTHON=/nonexistent"
"""Starts a program whose models must all be in the cache."""


def prepared(prepare, *arguments):
    try:
        return prepare(*arguments)
    except OSError as error:
        pytest.skip(f"cannot install or download a client: {error}")


def results_of(program, *start):
    with tempfile.NamedTemporaryFile() as results:
        command = map(str, [*start, *program.command, results.name, 2])
        output_of(*command, env=os.environ | program.environment)
        return np.fromfile(results.name, np.float32)
