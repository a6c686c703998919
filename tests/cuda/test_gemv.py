"""The GPU's schedule for matmuls of a few rows."""

import re

import numpy as np
import pytest

from onnxcc.backends.cuda.gemv import Gemv
from onnxcc.dialects import program
from onnxcc.dialects.structured import ContractOp
from tests.backends.test_block_gemm import packed
from tests.cuda.devices import agree, gpu_module, ptx_of
from tests.models import model, random
from tests.rewrites import test_tied_weights as tied

NAMES = {np.float32: "float", np.float16: "float16"}
EXACT = {"rtol": 0, "atol": 0}


def whole(*shape, dtype=np.float32, low=-3, high=4):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def floats(m, k, n, dtype=np.float16):
    text = (
        f"({NAMES[dtype]}[{m}, {k}] x) => ({NAMES[dtype]} y) {{ p = MatMul(x, w) y = Max(p, b) }}"
    )
    return model(text, w=whole(k, n, dtype=dtype), b=whole(n, dtype=dtype))


def n_bits(m, k, n, dtype=np.float32, bits=4, block=32, has_zeros=False):
    """Scales of powers of two keep every sum exact."""
    blocks = -(-k // block)
    tables = {
        "w": packed(whole(n, blocks, block, dtype=int, low=0, high=2**bits), bits),
        "s": 2 ** whole(n, blocks, dtype=dtype, low=-4, high=-1),
    }
    if has_zeros:
        tables["z"] = packed(whole(n, blocks, dtype=int, low=0, high=2**bits), bits)
    sizes = f"K = {k}, N = {n}, bits = {bits}, block_size = {block}"
    node = f"y = com.microsoft.MatMulNBits <{sizes}> (x, {', '.join(tables)})"
    text = f"({NAMES[dtype]}[{m}, {k}] x) => ({NAMES[dtype]} y) {{ {node} }}"
    return model(text, domains={"com.microsoft": 1}, **tables)


def dequantized(m, k, n):
    nodes = "w = DequantizeLinear <axis = 1> (q, s) y = MatMul(x, w)"
    codes = whole(k, n, dtype=np.int8, low=-128, high=128)
    return model(f"(float[{m}, {k}] x) => (float y) {{ {nodes} }}", q=codes, s=2 ** whole(n))


def integers(m, k, n):
    text = f"(uint8[{m}, {k}] x) => (int32 y) {{ y = MatMulInteger(x, w, z) }}"
    return model(text, w=whole(k, n, dtype=np.int8, low=-128, high=128), z=np.uint8(7))


def feed(proto, m):
    port = proto.graph.input[0].type.tensor_type
    dtype = {1: np.float32, 2: np.uint8, 10: np.float16}[port.elem_type]
    return {"x": whole(m, port.shape.dim[1].dim_value, dtype=dtype)}


def schedules(proto, **options):
    ops = gpu_module(proto, "scheduled", **options).walk()
    return [each for op in ops if isinstance(op, ContractOp) for each in op.variants]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("proto", "m"),
    [
        (floats(1, 2056, 9), 1),
        (n_bits(3, 288, 37, np.float16, has_zeros=True), 3),
        slow(floats(4, 203, 70, np.float32), 4),
        slow(floats(2, 520, 8), 2),
        slow(n_bits(1, 2080, 19), 1),
        slow(n_bits(1, 96, 33, block=16, has_zeros=True), 1),
        slow(n_bits(1, 72, 33, block=16), 1),
        slow(n_bits(2, 256, 20, bits=2, block=128), 2),
        slow(n_bits(1, 256, 20, bits=8, has_zeros=True), 1),
        slow(dequantized(2, 272, 33), 2),
        slow(integers(1, 272, 33), 1),
        slow(integers(4, 50, 9), 4),
    ],
    ids=lambda value: str(value) if isinstance(value, int) else value.graph.node[0].op_type,
)
def test_weights_of_each_type_give_exact_sums(proto, m):
    assert [each.name for each in schedules(proto)] == [Gemv.name]
    agree(proto, feed(proto, m), **EXACT)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_quantized_weights_at_any_number_of_rows(precision):
    proto = model("(float[m, 128] x) => (float y) { y = MatMul(x, w) }", w=random(128, 40) / 11)
    options = {"quantize": precision}
    assert [each.name for each in schedules(proto, **options)][:2] == [Gemv.name] * 2
    feeds = ({"x": random(m, 128)} for m in (0, 1, 2, 4, 5))
    agree(proto, *feeds, options=options, atol=0.03 if precision == "int8" else 0.4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "weight_bits"),
    [(floats, 16), (n_bits, 4), (dequantized, 8), (integers, 8)],
    ids=["float16", "int4", "int8", "MatMulInteger"],
)
def test_a_thread_has_four_loads_of_16_bytes_in_flight_and_the_grid_fills_a_gpu(build, weight_bits):
    k, n = 4096, 2048
    proto = build(1, k, n)
    [schedule] = (Gemv(**dict(each.parameters)) for each in schedules(proto))
    assert schedule.nc * schedule.unroll == 4
    assert n // schedule.nc * schedule.lanes * schedule.split_k >= 108 * 512
    ops = gpu_module(proto, "partitioned").walk()
    stored = max(op.value.data.nbytes for op in ops if isinstance(op, program.ConstantOp))
    assert stored == k * n * weight_bits // 8
    loads = re.findall(r"ld\.global(?:\.nc)?\.(\S+)", ptx_of(proto))
    narrow = [each for each in loads if each not in ("v4.b32", "v2.b64")]
    assert len(loads) - len(narrow) >= 4 >= len(narrow) - 1, loads  # scales, and the epilogue's


def test_nan_stays_in_its_own_row_of_a_few():
    x = whole(3, 64)
    x[1, 63], x[2, 0] = np.nan, np.inf
    agree(floats(3, 64, 9, np.float32), {"x": x})


@pytest.mark.parametrize(
    ("proto", "tables"),
    [slow(tied.floats(tied.half, tied.half.T), 1), slow(tied.four_bits(), 2)],
    ids=["float16", "int4"],
)
def test_tied_embeddings_are_stored_once(proto, tables):
    ops = gpu_module(proto, "partitioned").walk()
    ranks = [len(op.sizes) for op in ops if isinstance(op, program.ConstantOp) and op.sizes]
    assert ranks == [3] * tables
    agree(proto, tied.IDS, atol=2e-2, rtol=2e-3)
