"""The GPU's schedule for matrix products and convolutions."""

import ml_dtypes
import numpy as np
import pytest

from onnxcc.backends.cuda import gemm
from onnxcc.dialects import graph, loop
from onnxcc.dialects.builders import contractions, tensors
from onnxcc.dialects.builders.arithmetic import maximum
from onnxcc.dialects.dtypes import DType
from tests.cuda.devices import agree, gpu_module, on_gpu, ptx_of
from tests.lowering.programs import program
from tests.models import model, random

F32 = DType.F32
ENGINES = {
    "fma": (F32, {}, "fma.rn.f32"),
    "tf32": (F32, {"uses_tf32": True}, "mma.sync.aligned.m16n8k8.row.col.f32.tf32"),
    "f16": (DType.F16, {}, "mma.sync.aligned.m16n8k16.row.col.f32.f16"),
    "bf16": (DType.BF16, {}, "mma.sync.aligned.m16n8k16.row.col.f32.bf16"),
}
EXACT = {"rtol": 0, "atol": 0}


def whole(*shape, dtype=F32, seed=0):
    """Small integers, whose sums of products every engine gets exactly."""
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(dtype.numpy)


@pytest.fixture
def large_tiles(monkeypatch):
    monkeypatch.setattr(gemm, "BUSY_SHARE", 0)


def count(proto, stage, kind, **options):
    return sum(isinstance(op, kind) for op in gpu_module(proto, stage, **options).walk())


@pytest.mark.usefixtures("large_tiles")
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("columns", [40, 136, 67])
def test_weights_meet_one_row_a_few_and_many(engine, columns):
    dtype, options, instruction = ENGINES[engine]

    def build(x):
        y = contractions.matmul(x, tensors.constant(whole(200, columns, dtype=dtype)))
        return maximum(y, tensors.constant(whole(columns, dtype=dtype)))

    proto = program(build, x=(dtype, "m", 200))
    feeds = ({"x": whole(m, 200, dtype=dtype)} for m in (0, 1, 2, 33, 131))
    agree(proto, *feeds, options=options, **EXACT)
    ptx = ptx_of(proto, **options)
    assert instruction in ptx
    assert "cp.async.cg" in ptx


@pytest.mark.usefixtures("large_tiles")
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("transposed", [False, True])
def test_two_inputs_in_either_layout(engine, transposed):
    dtype, options, _ = ENGINES[engine]
    shape = (2, 72, 48) if transposed else (2, 48, 72)

    def build(a, b):
        return contractions.matmul(a, tensors.transpose(b, [0, 2, 1]) if transposed else b)

    proto = program(build, a=(dtype, 2, "m", 48), b=(dtype, *shape))
    feeds = ({"a": whole(2, m, 48, dtype=dtype), "b": whole(*shape, dtype=dtype)} for m in (5, 70))
    agree(proto, *feeds, options=options, **EXACT)


@pytest.mark.usefixtures("large_tiles")
@pytest.mark.parametrize("dtype", [F32, DType.F16, DType.F64, DType.I32, DType.I64])
def test_sizes_of_which_nothing_is_known(dtype):
    proto = program(
        lambda a, b: contractions.matmul(a, b), a=(dtype, "m", "k"), b=(dtype, "k", "n")
    )
    sizes = [(1, 1, 1), (3, 0, 5), (35, 67, 33), (66, 19, 131), (9, 40, 33), (70, 24, 72)]
    feeds = ({"a": whole(m, k, dtype=dtype), "b": whole(k, n, dtype=dtype)} for m, k, n in sizes)
    agree(proto, *feeds, **EXACT)


def test_float32_keeps_all_its_bits_unless_tf32_is_asked_for():
    proto = program(lambda a, b: contractions.matmul(a, b), a=(F32, 8, 16), b=(F32, 16, 16))
    feed = {"a": random(8, 16), "b": np.eye(16, dtype=np.float32)}
    np.testing.assert_array_equal(on_gpu(proto).run(feed)["y"], feed["a"])
    rounded = on_gpu(proto, uses_tf32=True).run(feed)["y"]
    assert not (rounded.view(np.uint32) & 0x1FFF).any()
    np.testing.assert_allclose(rounded, feed["a"], rtol=2**-11)


def test_nan_stays_in_its_own_row():
    proto = model("(float[m, 20] x) => (float y) { y = MatMul(x, w) }", w=random(20, 9))
    x = random(5, 20)
    x[1, 19], x[3, 0] = np.nan, np.inf
    agree(proto, {"x": x})


def test_weights_that_are_exact_in_16_bits_are_stored_so():
    weights = random(128, 160).astype(ml_dtypes.bfloat16).astype(np.float32)
    proto = model("(float[m, 128] x) => (float y) { y = MatMul(x, w) }", w=weights)
    [panels] = [
        op for op in gpu_module(proto, "partitioned").walk() if isinstance(op, graph.UnpackOp)
    ]
    assert panels.input.type.data == (DType.BF16, (160, 128, 1))
    assert "mma" not in ptx_of(proto)
    agree(proto, {"x": random(1, 128)}, {"x": random(7, 128)}, atol=1e-4)


def test_a_half_model_stores_its_activations_in_16_bits():
    text = """(float16[m, 64] x) => (float16 y) {
        a = MatMul(x, v)
        b = Relu(a)
        c = MatMul(b, w)
        y = Add(b, c)
    }"""
    proto = model(text, v=whole(64, 64, dtype=DType.F16), w=np.eye(64, dtype=np.float16))
    buffers = [
        op.result.type for op in gpu_module(proto, "loop").walk() if isinstance(op, loop.AllocOp)
    ]
    assert [each.dtype for each in buffers] == [DType.F16] * 2
    agree(proto, {"x": whole(9, 64, dtype=DType.F16)}, **EXACT)


def test_float32_weights_are_not_rounded_for_a_half_input():
    text = "(float16[m, 64] x) => (float y) { a = Cast <to = 1> (x) y = MatMul(a, w) }"
    proto = model(text, w=random(64, 64))
    assert "mma" not in ptx_of(proto)
    agree(proto, {"x": random(9, 64, dtype=np.float16)})


CONVOLUTIONS = {
    "padded": (16, (24, 16, 3, 3), "pads = [1, 1, 1, 1]"),
    "stem": (3, (40, 3, 5, 5), "pads = [2, 2, 2, 2], strides = [2, 2]"),
    "pointwise": (24, (72, 24, 1, 1), "strides = [1, 1]"),
    "grouped": (16, (20, 8, 3, 2), "group = 2, dilations = [2, 1], pads = [2, 0, 1, 1]"),
    "depthwise": (12, (12, 1, 3, 3), "group = 12, pads = [1, 1, 1, 1]"),
}


@pytest.mark.usefixtures("large_tiles")
@pytest.mark.parametrize("dtype", [F32, DType.F16])
@pytest.mark.parametrize("kind", CONVOLUTIONS)
def test_convolutions_store_no_patches(kind, dtype):
    channels, filters, attributes = CONVOLUTIONS[kind]
    element = "float" if dtype is F32 else "float16"
    text = f"({element}[n, h, w, {channels}] x) => ({element} y) {{"
    text += (
        f"t = Transpose <perm = [0, 3, 1, 2]> (x) c = Conv <{attributes}> (t, k, b) y = Relu(c) }}"
    )
    proto = model(text, k=whole(*filters, dtype=dtype), b=whole(filters[0], dtype=dtype))
    sizes = [(1, 5, 4), (2, 13, 11)]
    agree(proto, *({"x": whole(*size, channels, dtype=dtype)} for size in sizes), **EXACT)
    assert count(proto, "loop", loop.KernelOp) == (2 if (kind, dtype) == ("stem", DType.F16) else 1)


def test_a_product_too_small_for_the_tensor_cores_keeps_its_factors_in_float32():
    text = "(float16[4, 6] x, float16[6, 8] v) => (float16 y) { p = Softmax(x) y = MatMul(p, v) }"
    ops = gpu_module(model(text), "partitioned").walk()
    [product] = [op for op in ops if isinstance(op, graph.MatmulOp)]
    assert isinstance(product.input.owner, graph.SoftmaxOp)
