"""The work that a model asks of any runtime: that of its products and convolutions, as written.

The sizes come from ONNX Runtime's profile of the unoptimised graph, so those that depend on data
count too, and the figure does not flatter a runtime that does more work than it must.
"""

from __future__ import annotations

import json
import math
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np


def count_work(case: Path) -> tuple[int, int]:
    """The operations, two for a multiply-add, and the bytes of the second operands."""
    operations = operand_bytes = 0
    for node in _executed_nodes(case):
        operator = node["op_name"].removesuffix("Integer")
        if operator not in ("MatMul", "Gemm", "Conv", "ConvTranspose"):
            continue
        tensors = [*node["input_type_shape"][:2], node["output_type_shape"][0]]
        (_, x), (element, weights), (_, y) = (tensor.popitem() for tensor in tensors)
        products = {
            "MatMul": [*y, x[-1]],
            "Gemm": [*x, *y[-1:]],
            "Conv": [*y, *weights[1:]],
            "ConvTranspose": [*x, *weights[1:]],
        }
        bits = re.search(r"\d+", element)
        operations += 2 * math.prod(products[operator])
        operand_bytes += math.prod(weights) * (int(bits[0]) if bits else 32) // 8
    return operations, operand_bytes


def _executed_nodes(case: Path) -> Iterator[dict]:
    import onnxruntime  # only once benchmark.py has switched its telemetry off

    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        options.add_session_config_entry("session.disable_prepacking", "1")  # it hides operands
        session = onnxruntime.InferenceSession(case.with_name("model.onnx"), options)
        session.run(None, dict(np.load(case)))
        events = json.loads(Path(session.end_profiling()).read_text())
    return (event["args"] for event in events if "input_type_shape" in event["args"])
