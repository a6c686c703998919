"""The machine's limits, as the best that two small compiled models reach on it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from onnxcc.cache import Snapshot
from onnxcc.devtools.profile.timing import turn
from onnxcc.options import Options
from onnxcc.ort.session.variants import Variants
from onnxcc.system.processes import cpu_count

WIDTH = 256
ROWS_PER_THREAD = 384
"""Small enough that the GEMM stays in the caches."""
STREAMED_BYTES = 1 << 29
"""More bytes than any cache holds, so that reading them measures memory bandwidth."""
TURNS = 3

_PRODUCT = "(float[{rows}, {width}] x) => (float[?, ?] y) {{ y = MatMul(x, constant) }}"
# A core reads four streams faster than one.
_READING = """(float[{rows}, 4, {width}] x) => (float[?, ?, ?] y) {{
    a, b, c, d = Split<axis = 1, num_outputs = 4>(x)
    sum = Sum(a, b, c, d)
    y = ReduceSum(sum, constant)
}}"""


@dataclass(frozen=True)
class Limits:
    operations_per_second: float
    bytes_per_second: float

    def least_seconds(self, operations: float, bytes_moved: float) -> tuple[float, str]:
        """The roofline: how long some work must take, and which limit makes it so."""
        return max(
            (operations / self.operations_per_second, "compute"),
            (bytes_moved / self.bytes_per_second, "memory"),
        )


def measure_limits(threads: int) -> Limits:
    rows = ROWS_PER_THREAD * (threads or cpu_count())
    random = np.random.default_rng(0)
    cached, weights = (random.random((n, WIDTH), np.float32) for n in (rows, WIDTH))
    product = _best_seconds(_PRODUCT, cached, weights, threads)
    streamed = np.ones(STREAMED_BYTES // 4, np.float32).reshape(-1, 4, WIDTH * WIDTH)
    reading = _best_seconds(_READING, streamed, np.array([2]), threads)
    return Limits(2 * rows * weights.size / product, streamed.nbytes / reading)


def _best_seconds(
    graph: str, x: NDArray[np.float32], constant: NDArray[np.generic], threads: int
) -> float:
    from onnx import numpy_helper, parser  # slow to import

    graph = graph.format(rows=len(x), width=x.shape[-1])
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> limit {graph}')
    model.graph.initializer.append(numpy_helper.from_array(constant, "constant"))
    source = Snapshot(model.SerializeToString())
    source.is_private = False  # so that it is compiled only once
    compiled = Variants(source, Options(), threads)
    return min(min(turn(lambda: compiled.run({"x": x}))) for _ in range(TURNS))
