"""ONNX Runtime, as something to measure against."""

from __future__ import annotations

import importlib
import importlib.util
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onnxcc.errors import RunError
from onnxcc.ort.standin.modules import is_standing_in
from onnxcc.system.processes import cpu_count

Outputs = dict[str, Any]


def is_installed() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


def open_peer(
    model: Path, inputs: Mapping[str, Any], threads: int
) -> tuple[Callable[[], object], Outputs]:
    """A function that runs the model on `inputs`, and the answers that it gives."""
    if is_standing_in():
        raise RunError("onnxcc stands in for it in this process")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        onnxruntime = importlib.import_module("onnxruntime")
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or cpu_count()
        options.log_severity_level = 4
        session = onnxruntime.InferenceSession(str(model), options, ["CPUExecutionProvider"])
        answers = session.run(None, inputs)
    except Exception as error:  # its errors share no other base
        raise RunError(" ".join(str(error).split())) from None
    names = [output.name for output in session.get_outputs()]
    return lambda: session.run(None, inputs), dict(zip(names, answers, strict=True))


def difference(got: Any, expected: Any) -> float:
    """The largest |got - expected| / |expected| of any tensor. Only floats can be near."""
    if isinstance(expected, dict):
        if not isinstance(got, dict) or got.keys() != expected.keys():
            return math.inf
        if all(isinstance(value, float) for value in expected.values()):
            return difference(*(np.array([m[key] for key in expected]) for m in (got, expected)))
        return max((difference(got[key], expected[key]) for key in expected), default=0)
    if isinstance(expected, list):
        if not isinstance(got, list) or len(got) != len(expected):
            return math.inf
        return max(map(difference, got, expected), default=0)
    got, expected = np.asarray(got), np.asarray(expected)
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return math.inf
    if "float" not in expected.dtype.name:
        return 0 if np.array_equal(got, expected) else math.inf
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected) & np.isfinite(got)
    if not np.array_equal(got[~finite], expected[~finite], equal_nan=True):
        return math.inf
    error, size = (
        math.sqrt(np.sum(x**2)) for x in (got[finite] - expected[finite], expected[finite])
    )
    return error / (size or 1)
