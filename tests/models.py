"""Writes small ONNX models, and runs them compiled, in the evaluator and in the oracles."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.reference

from onnxcc.compiler import Compilation
from onnxcc.dialects import module as modules
from onnxcc.dialects.evaluator.modules import evaluate
from onnxcc.options import Options
from onnxcc.runtime.model import Model

IR_VERSION = 10


def model(text, opset=21, domains=None, **initializers):
    """A model from a graph in ONNX's text syntax, less its name.

    model("(float[n, 4] x) => (float y) { y = Add(x, w) }", w=random(4))
    """
    opsets = ", ".join(f'"{name}": {n}' for name, n in {"": opset, **(domains or {})}.items())
    proto = onnx.parser.parse_model(
        f"<ir_version: {IR_VERSION}, opset_import: [{opsets}]> g {text}"
    )
    for name, values in initializers.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
    for output in proto.graph.output:
        if output.type.HasField("tensor_type") and not output.type.tensor_type.shape.dim:
            output.type.tensor_type.ClearField("shape")
    return proto


def random(*shape, dtype=np.float32, seed=0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    return np.asarray(values if np.dtype(dtype).kind not in "iu" else values * 10).astype(dtype)


def lowered(proto, stage):
    module = Compilation(proto, Options()).lower(stage)
    modules.verify(module)
    return module


def ops_of(proto, stage, name):
    return [op for op in lowered(proto, stage).walk() if op.name == name]


def compiled(proto, threads=0, **options):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "model.so")
        Compilation(proto, Options(**options)).build(library, Path(folder))
        return Model(library, threads=threads)


def onnxruntime_outputs(proto, feeds):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feeds)


def reference_outputs(proto, feeds):
    return onnx.reference.ReferenceEvaluator(proto).run(None, feeds)


def assert_same(got, expected, rtol=1e-4, atol=1e-5):
    """Floats must be close, with NaN equal to NaN. Everything else must be exact."""
    expected = np.asarray(expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    if "float" in expected.dtype.name:
        np.testing.assert_allclose(got.astype(float), expected.astype(float), rtol, atol)
    else:
        np.testing.assert_array_equal(got, expected)


def check(proto, *feeds, oracle=onnxruntime_outputs, **tolerances):
    """One compilation, and the evaluator before and after rewrites, match `oracle` on each feed."""
    library = compiled(proto)
    stages = [lowered(proto, "graph"), lowered(proto, "partitioned")]
    for feed in feeds:
        results = [*(evaluate(module, feed) for module in stages), library.run(feed)]
        for output, expected in zip(proto.graph.output, oracle(proto, feed), strict=True):
            for result in results:
                assert_same(result[output.name], expected, **tolerances)
