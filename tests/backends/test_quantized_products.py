"""Products of quantised values reach their own kernels, and only where that keeps the result."""

import numpy as np
import pytest

from onnxcc.backends.common.accesses import Analysis
from onnxcc.backends.cpu.operands import GemmOperands
from onnxcc.compiler import Compilation
from onnxcc.dialects import graph
from onnxcc.dialects.attributes import dtype_of, shape_of
from onnxcc.dialects.dtypes import DType
from onnxcc.options import Options
from tests.models import check, compiled, model, ops_of, random, reference_outputs

pytestmark = pytest.mark.usefixtures("without_direct_convolutions")


def codes(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def blocked(bits, k, n, zero_points=False):
    blocks = -(-k // 32)
    tables = {"w": codes(n, blocks, 4 * bits), "scales": random(n, blocks) / 2**bits}
    if zero_points:
        tables["zeros"] = codes(n, -(-blocks * bits // 8))
    node = f"com.microsoft.MatMulNBits <K = {k}, N = {n}, bits = {bits}, block_size = 32>"
    text = f"(float[b, m, {k}] x) => (float y) {{ y = {node} (x, {', '.join(tables)}) }}"
    return model(text, domains={"com.microsoft": 1}, **tables)


@pytest.mark.parametrize(
    ("bits", "k", "n", "zero_points"), [(4, 608, 171, False), (4, 300, 40, True), (8, 96, 33, True)]
)
def test_blocks_are_decoded_inside_the_product(bits, k, n, zero_points):
    proto = blocked(bits, k, n, zero_points)
    [op] = ops_of(proto, "loop", "loop.contract")
    assert GemmOperands.of(op, Analysis(op)).is_dequantized
    check(proto, *({"x": random(*rows, k)} for rows in [(1, 1), (2, 75), (1, 0)]), atol=1e-4)


def test_one_row_decodes_to_the_same_bits_as_several():
    library, x = compiled(blocked(4, 608, 50)), random(1, 5, 608)
    alone, together = library.run({"x": x[:, :1]}), library.run({"x": x})
    np.testing.assert_array_equal(alone["y"], together["y"][:, :1])


def qdq(shape, node, w, *, x_scale=0.02, w_scale=0.01, x_axis=1, w_axis="axis = 1"):
    x_scale, w_scale = np.float32(x_scale), np.float32(w_scale)
    return model(
        f"""(uint8{shape} x) => (float y) {{
            a = DequantizeLinear <axis = {x_axis}> (x, x_scale, x_zero)
            b = DequantizeLinear <{w_axis}> (w, w_scale, w_zero)
            y = {node} (a, b)
        }}""",
        w=w,
        x_scale=x_scale,
        x_zero=np.full(x_scale.shape, 3, np.uint8),
        w_scale=w_scale,
        w_zero=codes(*w_scale.shape, dtype=w.dtype) if w_scale.shape else w.dtype.type(-128),
    )


def scales(*shape):
    return (np.abs(random(*shape)) + 0.1) / 1000


def product_types(proto, target=None):
    module = Compilation(proto, Options(target=target)).lower("optimized")
    return [op.dtype for op in module.walk() if isinstance(op, graph.ContractionOp)]


MATRIX = codes(320, 256, dtype=np.int8)
FILTERS = codes(160, 64, 3, 3, dtype=np.int8)
BY_FILTER = {"w_scale": scales(160), "w_axis": "axis = 0"}


@pytest.mark.parametrize(
    ("shape", "node", "w", "options"),
    [
        ([3, 320], "MatMul", MATRIX, {}),
        ([2, 3, 320], "MatMul", MATRIX, {"w_scale": scales(256)}),
        ([3, 256], "Gemm <transB = 1>", MATRIX, {"w_scale": scales(320), "w_axis": "axis = 0"}),
        ([1, 64, 7, 6], "Conv <pads = [1, 1, 1, 1], strides = [2, 2]>", FILTERS, BY_FILTER),
        ([1, 128, 4, 4], "Conv <group = 2>", FILTERS, BY_FILTER),
    ],
)
def test_dequantized_operands_are_multiplied_as_integers(shape, node, w, options):
    proto = qdq(shape, node, w, **options)
    assert product_types(proto) == [DType.I32]
    check(proto, {"x": codes(*shape)}, atol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"w_scale": scales(320), "w_axis": "axis = 0"},
        {"w_scale": scales(10, 256), "w_axis": "axis = 0, block_size = 32"},
        {"x_scale": scales(320)},
        {"x_scale": np.inf},
        {"w_scale": np.nan},
        {"x_scale": 1e-30, "w_scale": 1e-20},
    ],
)
def test_scales_that_cannot_wait_keep_the_floats(options):
    assert product_types(qdq([3, 320], "MatMul", MATRIX, **options)) == [DType.F32]


@pytest.mark.parametrize(("depth", "dtype"), [(33_418, DType.I32), (33_420, DType.F32)])
def test_a_sum_that_could_overflow_keeps_the_floats(depth, dtype):
    proto = qdq([1, depth], "MatMul", np.full((depth, 4), 127, np.int8), x_scale=1, w_scale=1)
    assert product_types(proto) == [dtype]
    y = compiled(proto).run({"x": np.full((1, depth), 255, np.uint8)})["y"]
    np.testing.assert_allclose(y, depth * 252 * 255, rtol=1e-3)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [([1, 64, 14, 14], DType.I32), ([1, 3, 8, 8], DType.I32), ([1, 5, 8, 8], DType.F32)],
)
def test_convolutions_keep_the_floats_where_those_are_faster(shape, dtype):
    proto = qdq(shape, "Conv", FILTERS[:, : shape[1]], **BY_FILTER)
    assert product_types(proto, "avx2") == [dtype]
    check(proto, {"x": codes(*shape)}, atol=1e-3)


def test_a_zero_point_of_zero_lets_a_padded_convolution_take_bytes_in_fours():
    proto = model(
        """(uint8[1, 64, 5, 5] x) => (float y) {
            a = DequantizeLinear(x, s, zero)
            b = DequantizeLinear(w, s)
            y = Conv <pads = [1, 1, 1, 1]> (a, b)
        }""",
        w=FILTERS // 2,
        s=np.float32(2**-6),
        zero=np.uint8(0),
    )
    module = Compilation(proto, Options(target="avx2")).lower("partitioned")
    [conv] = [op for op in module.walk() if isinstance(op, graph.ContractionOp)]
    assert conv.term == "udot4_7bit"
    check(proto, {"x": codes(1, 64, 5, 5)})


def test_float16_weights_stay_narrow_and_cost_only_the_cast_of_the_input():
    def layers(name, dtype):
        text = (
            f"({name}[n, 128] x) => ({name} y) {{ a = MatMul(x, v) b = Relu(a) y = MatMul(b, w) }}"
        )
        return model(text, v=random(128, 256, dtype=dtype), w=random(256, 128, dtype=dtype))

    narrow, wide = (
        list(Compilation(proto, Options(target="avx2")).lower("loop").walk())
        for proto in (layers("float16", np.float16), layers("float", np.float32))
    )
    constants = [op.result for op in narrow if op.name == "graph.constant"]
    assert [dtype_of(value) for value in constants if shape_of(value)] == [DType.F16] * 2
    assert [
        sum(op.name in ("loop.nest", "loop.contract") for op in ops) for ops in (narrow, wide)
    ] == [3, 2]


def test_nothing_runs_between_two_integer_products():
    proto = model(
        """(uint8[n, 320] x) => (float y) {
            a = DequantizeLinear(x, s, zero)
            b = DequantizeLinear(w, s)
            c = MatMul(a, b)
            q = QuantizeLinear(c, t, zero)
            d = DequantizeLinear(q, t, zero)
            y = Gemm <transB = 1> (d, b)
        }""",
        w=MATRIX,
        s=np.float32(2**-6),
        t=np.float32(1),
        zero=np.uint8(128),
    )
    # Each product reads its pairs or its bytes in place.
    for target, types in [("avx2", [DType.I16] * 2), ("avxvnni", [DType.U8])]:
        module = Compilation(proto, Options(target=target)).lower("loop")
        stored = [dtype_of(op.result) for op in module.walk() if op.name == "loop.alloc"]
        assert stored == [*types, DType.F32]
    check(proto, {"x": codes(5, 320)})


def test_the_first_of_two_added_products_is_stored_as_bytes():
    proto = model(
        """(uint8[n, 320] x, uint8[n, 320] z) => (float y) {
            w = DequantizeLinear(codes, s)
            x_real = DequantizeLinear(x, s, zero)
            z_real = DequantizeLinear(z, s, zero)
            a = MatMul(x_real, w)
            b = MatMul(z_real, w)
            a_codes = QuantizeLinear(a, t, zero)
            b_codes = QuantizeLinear(b, t, zero)
            a_real = DequantizeLinear(a_codes, t, zero)
            b_real = DequantizeLinear(b_codes, t, zero)
            y = Add(a_real, b_real)
        }""",
        codes=MATRIX[:, :250] // 2,
        s=np.float32(2**-6),
        t=np.float32(1),
        zero=np.uint8(128),
    )
    module = Compilation(proto, Options(target="avx2")).lower("loop")
    stored = [dtype_of(op.result) for op in module.walk() if op.name == "loop.alloc"]
    assert stored == [DType.U8, DType.F32]
    check(proto, *({"x": codes(n, 320), "z": 255 - codes(n, 320)} for n in (1, 150)))


@pytest.mark.parametrize(
    ("dtype", "zero", "channels", "largest", "term"),
    [
        (np.uint8, 114, 3, 64, "udot4_7bit"),
        (np.int8, -5, 7, 127, "dot2"),
        (np.int8, -128, 16, 64, "udot4_7bit"),
    ],
)
def test_the_padding_of_bytes_stands_for_zero(dtype, zero, channels, largest, term):
    proto = model(
        f"""({np.dtype(dtype).name}[n, {channels}, h, w] x) => (int32 y) {{
            y = ConvInteger <pads = [2, 0, 1, 3], strides = [2, 1]> (x, filters, zero)
        }}""",
        filters=FILTERS[:20, :channels].clip(-largest, largest),
        zero=dtype(zero),
    )
    module = Compilation(proto, Options(target="avx2")).lower("partitioned")
    assert [op.term for op in module.walk() if isinstance(op, graph.ContractionOp)] == [term]
    images = (codes(n, channels, h, w, dtype=dtype) for n, h, w in [(2, 9, 6), (1, 1, 1)])
    check(proto, *({"x": x} for x in images), oracle=reference_outputs, rtol=0, atol=0)
