import hypothesis.strategies as st
import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given, settings

from onnxcc.errors import CompileError
from onnxcc.frontend.ops.gguf import FORMATS
from tests.models import check, lowered, model, random, reference_outputs

EXACT = {"rtol": 0, "atol": 0}


def codes(*shape, dtype=np.uint8, seed=0):
    info = ml_dtypes.iinfo(dtype)
    values = np.random.default_rng([seed, *shape]).integers(info.min, info.max + 1, shape)
    return values.astype(dtype)


def test_rounds_to_even_then_adds_the_zero_point_then_saturates():
    proto = model(
        "(float[n] x) => (int8 y) { y = QuantizeLinear(x, s, z) }", s=np.float32(2), z=np.int8(1)
    )
    x = np.array([1, 3, 5, -1, -3, 252, 254, -260, 1e20, -np.inf], np.float32)
    expected = np.array([1, 3, 3, 1, -1, 127, 127, -128, 127, -128], np.int8)
    check(proto, {"x": x}, oracle=lambda *_: [expected])


@settings(max_examples=5)
@given(
    st.sampled_from([np.uint8, np.int16, ml_dtypes.int4, ml_dtypes.uint2]),
    st.integers(-2, 1),
    st.integers(1, 4),
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=3),
)
def test_round_trips_by_axis_and_by_block(dtype, axis, block, shapes):
    kind = np.dtype(dtype).name
    proto = model(
        f"""(float[m, n] x, float[k] s, {kind}[k] z, float[p, q] t) => (float y, float w) {{
            a = QuantizeLinear <axis = {axis}> (x, s, z)
            y = DequantizeLinear <axis = {axis}> (a, s, z)
            b = QuantizeLinear <axis = {axis}, block_size = {block}, output_dtype = 3> (x, t)
            w = DequantizeLinear <axis = {axis}, block_size = {block}> (b, t)
        }}""",
        opset=25,
    )

    def feed(shape):
        blocks = list(shape)
        blocks[axis] = -(-shape[axis] // block)
        s, t = abs(random(shape[axis])) + 0.1, abs(random(*blocks)) + 0.1
        return {"x": random(*shape) * 9, "s": s, "z": codes(shape[axis], dtype=dtype), "t": t}

    check(proto, *map(feed, [*shapes, (1, 1), (0, 0)]), oracle=reference_outputs, **EXACT)


def test_dynamic_quantization_of_any_range():
    proto = model(
        "(float[n] x) => (uint8 y, float s, uint8 z) { y, s, z = DynamicQuantizeLinear(x) }"
    )
    inputs = [random(99), abs(random(9)), -abs(random(9)), np.zeros(3, np.float32), random(0)]
    check(proto, *({"x": x} for x in inputs), **EXACT)


def test_integer_sums_are_exact_beyond_float32():
    proto = model(
        "(uint8[m, 1001] a, uint8[m] z) => (int32 y) { y = MatMulInteger(a, b, z, w) }",
        b=np.full((1001, 3), -128, np.int8),
        w=np.array([127, 0, -1], np.int8),
    )
    feed = {"a": np.full((3, 1001), 255, np.uint8), "z": np.array([0, 2, 255], np.uint8)}
    expected = np.outer([255, 253, 0], [-255, -128, -127]).astype(np.int32) * 1001
    check(proto, feed, oracle=lambda *_: [expected])


def test_contractions_with_a_scale_for_each_column_or_filter():
    proto = model(
        """(uint8[n, 4, h, 7] x) => (uint8 product, uint8 image, int32 sums) {
            product = QLinearMatMul(x, s, z, b, scales, zeros, t, z)
            image = QLinearConv <group = 2, pads = [1, 0, 2, 1], strides = [2, 1]> (
                x, s, z, w, scales, zeros, t, z, bias)
            sums = ConvInteger <group = 2, auto_pad = "SAME_LOWER"> (x, w, z, z)
        }""",
        s=np.float32(0.02),
        t=np.float32(0.4),
        z=np.uint8(121),
        b=codes(7, 6),
        w=codes(6, 2, 3, 2),
        scales=abs(random(6)) / 20,
        zeros=np.full(6, 130, np.uint8),
        bias=random(6, dtype=np.int32) * 100,
    )
    check(proto, {"x": codes(2, 4, 5, 7)}, {"x": codes(1, 4, 1, 7)})


def test_every_packed_format():
    nodes = [
        f'{name} = DequantizePacked <format = "gguf:{name}", shape = [8, {f.elements}]> (x{name})'
        for name, f in FORMATS.items()
    ]
    inputs = ", ".join(f"uint8[{8 * form.bytes}] x{name}" for name, form in FORMATS.items())
    outputs = ", ".join(f"float {name}" for name in FORMATS)
    proto = model(f"({inputs}) => ({outputs}) {{ {' '.join(nodes)} }}", opset=29)
    feed = {f"x{name}": codes(8 * form.bytes) for name, form in FORMATS.items()}
    feed["xmxfp4"][[0, 17, 34]] = feed["xnvfp4"][:3] = 0, 1, 127  # the scales with special cases
    documented = onnx.defs.get_schema("DequantizePacked").doc.count("| gguf:")
    assert len(FORMATS) == documented
    with np.errstate(all="ignore"):
        check(proto, feed, oracle=reference_outputs, **EXACT)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("DequantizeLinear(x, three)", "cannot broadcast sizes 3 and 4"),
        ("DequantizeLinear(x, one, signed)", "cannot have a zero point of int8"),
        ("DequantizeLinear <block_size = 3> (x, table)", "a size of 4 must be 2"),
        ("DequantizeLinear(x, table)", "without a block size"),
        ("QuantizeLinear <output_dtype = 2> (table, one, signed)", "output_dtype"),
        ("MatMulInteger(table, table)", "8-bit values, not float32"),
        ("ConvInteger <size = 1> (x, x)", "no attribute 'size'"),
        ('DequantizePacked <format = "gguf:q9", shape = [32]> (x)', "no format 'gguf:q9'"),
        ('DequantizePacked <format = "gguf:q4_0", shape = [8]> (x)', "blocks of 32"),
    ],
)
def test_refuses(node, message):
    constants = {
        "one": np.float32(1),
        "three": random(3),
        "table": random(4, 4),
        "signed": np.int8(0),
    }
    proto = model(f"(uint8[4, 4] x) => (float y) {{ y = {node} }}", opset=29, **constants)
    with pytest.raises(CompileError, match=message):
        lowered(proto, "graph")
