"""The real package's Python tools make on onnxcc what they make on ONNX Runtime."""

import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.capi import _pybind_state as native

from onnxcc.ort.standin import quantizers
from tests.models import model, onnxruntime_outputs, random
from tests.runtime.programs import output_of

FEED_FORWARD = model(
    """(float[batch, length, 32] x) => (float[batch, length, 32] y) {
        turned = Transpose(w)
        product = MatMul(x, turned)
        h = Add(product, b)
        scaled = Div(h, root)
        erf = Erf(scaled)
        shifted = Add(erf, one)
        gated = Mul(h, shifted)
        gelu = Mul(gated, half)
        y = MatMul(gelu, v)
    }""",
    opset=17,
    w=random(48, 32),
    b=random(48),
    v=random(48, 32),
    root=np.float32(2**0.5),
    one=np.float32(1),
    half=np.float32(0.5),
)


@pytest.mark.slow
def test_the_tools_make_the_same_models(tmp_path):
    onnx.save(FEED_FORWARD, source := tmp_path / "model.onnx")
    for runtime, start in {"onnxruntime": [], "onnxcc": ["-m", "onnxcc", "exec"]}.items():
        (tmp_path / runtime).mkdir()
        program = Path(__file__).with_name("tool_programs.py"), source, tmp_path / runtime
        assert output_of(sys.executable, *start, *program).endswith(f"{runtime} [3, 4, 5]\n")
    feeds, made = {"x": random(2, 5, 32)}, list((tmp_path / "onnxruntime").iterdir())
    assert len(made) == 9
    for path in made:
        ours, theirs = onnx.load(tmp_path / "onnxcc" / path.name), onnx.load(path)
        assert operators(ours) == operators(theirs), path.name
        got, expected = (onnxruntime_outputs(each, feeds)[0] for each in (ours, theirs))
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4, err_msg=path.name)


def operators(proto):
    return sorted(node.op_type for node in proto.graph.node)


def weights(k, n, dtype):
    """Has columns of zeros, of one sign, and of values that lie halfway between two codes."""
    matrix = random(k, n)
    matrix[:, 0], matrix[:, 1], matrix[:, 2] = 0, abs(matrix[:, 1]), np.arange(k) % 32 / 2 - 8
    return matrix.astype(dtype)


def assert_same_arrays(name, matrix, outputs, *settings, row_bits=None):
    """Compares the first `row_bits` of each row of codes, since the rest is undefined."""
    results = []
    for module in quantizers, native:
        packed, *others = (np.zeros(shape, dtype) for shape, dtype in outputs)
        returned = getattr(module, name)(packed, matrix, *others, *settings)
        bits = np.unpackbits(packed.reshape(len(packed), -1), 1, row_bits, "little")
        results.append([returned, *others, np.packbits(bits, 1, "little")])
    np.testing.assert_equal(*results)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("k", "n", "size"), [(256, 40, 32), (70, 7, 32), (33, 5, 16)])
class TestTheQuantizersNativeFunctions:
    @pytest.mark.parametrize("is_symmetric", [False, True])
    @pytest.mark.parametrize("bits", [2, 4, 8])
    def test_nbits(self, bits, is_symmetric, k, n, size, dtype):
        blocks = -(-k // size)
        matrix = np.pad(weights(k, n, dtype), ((0, -k % size), (0, 0)))
        packed, zeros = (n, blocks, size * bits // 8), (n, -(-blocks * bits // 8))
        outputs = [(packed, np.uint8), ((n, blocks), dtype), (zeros, np.uint8)]
        name, settings = f"quantize_matmul_{bits}bits", (size, n, k, is_symmetric)
        assert_same_arrays(name, matrix, outputs, *settings, row_bits=k * bits)

    @pytest.mark.parametrize("is_symmetric", [False, True])
    def test_qdq(self, is_symmetric, k, n, size, dtype):
        blocks, matrix = -(-k // size), weights(k, n, dtype)
        packed, zeros = -(-k * n // 2), -(-blocks * n // 2)
        outputs = [(packed, np.uint8), ((blocks, n), dtype), (zeros, np.uint8)]
        assert_same_arrays("quantize_qdq_matmul_4bits", matrix, outputs, size, n, k, is_symmetric)

    @pytest.mark.parametrize("kind", [0, 1])
    def test_bnb4(self, kind, k, n, size, dtype):
        outputs = [(-(-k * n // 2), np.uint8), (-(-k * n // size), dtype)]
        matrix = weights(k, n, dtype).T.copy()
        matrix.flat[::size] = 8  # no ratio is then halfway between two of FP4's twelfths
        assert_same_arrays("quantize_matmul_bnb4", matrix, outputs, size, kind, n, k)
