"""What other optimisers have a named fusion for, and one layout through a whole network."""

import pytest

from tests.rewrites.graphs import assert_rewrites_keep_values, count, graph, kernels, ops

ROWS, CUBE, IMAGE = "float[n, 8] x", "float[n, 8, 8] x", "float[n, 16, 8, 8] x"
CONV = "c = Conv(x, #16x16x1x1, #16)"
CHANNELS_LAST = ("float[n, 8, 8, 16] z", "x = Transpose<perm=[0, 3, 1, 2]>(z)")
GELU = "s = Div(b, $1.4142135) e = Erf(s) p = Add(e, $1) m = Mul(b, p) y = Mul(m, $0.5)"
LAYER_NORM = "y = LayerNormalization(s, #8, #8)"
ONE_KERNEL = {
    "gemm + activation": (ROWS, "g = Gemm<transB=1, alpha=0.5>(x, #8x8, #8) y = LeakyRelu(g)"),
    "matmul + add": (CUBE, "m = MatMul(x, #8x8) y = Add(m, #8)"),
    "gelu": ("float[n, 8] b", GELU),
    "bias + gelu": (ROWS, f"b = Add(x, #8) {GELU}"),
    "matmul + bias + gelu": (ROWS, f"g = MatMul(x, #8x8) b = Add(g, #8) {GELU}"),
    "layer norm": ("float[n, 8] s", LAYER_NORM),
    "skip + layer norm": (f"{ROWS}, float[n, 8] z", f"b = Add(x, #8) s = Add(b, z) {LAYER_NORM}"),
    "embedding layer": (
        "int64[n, 8] words, int64[n, 8] kinds",
        f"""w = Gather(#30x8, words) k = Gather(#2x8, kinds) a = Add(w, k) s = Add(a, #8x8)
        {LAYER_NORM}""",
    ),
    "transposes": (
        CUBE,
        "t = Transpose<perm=[1, 2, 0]>(x) s = Softmax<axis=1>(t) y = Transpose<perm=[2, 0, 1]>(s)",
    ),
}
AFTER_CONV = {
    "activation": "y = HardSwish(c)",
    "batch norm": "b = BatchNormalization(c, #16, #16, #16, #+16) y = Relu(b)",
    "add": "y = Add(c, #16x1x1)",
    "mul": "y = Mul(c, #16x1x1)",
    "residual": "a = Add(c, x) y = Clip(a, $0, $6)",
}
for name, body in AFTER_CONV.items():
    ONE_KERNEL[f"conv + {name}"] = (CHANNELS_LAST[0], f"{CHANNELS_LAST[1]} {CONV} {body}")


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_is_one_kernel(name):
    proto = graph(*ONE_KERNEL[name])
    assert kernels(proto) == 1
    assert_rewrites_keep_values(proto)


@pytest.mark.parametrize(
    ("body", "outputs", "expected"),
    [
        ("g = MatMul(x, #8x8) y = Relu(g)", "float y, float g", 2),
        ("g = MatMul(x, #8x8) t = Transpose<perm=[0, 2, 1]>(g) y = Add(g, t)", "float y", 2),
        ("g = MatMul(x, #8x8) y = Softmax<axis=0>(g)", "float y", 2),
    ],
)
def test_a_result_that_is_read_elsewhere_is_stored(body, outputs, expected):
    proto = graph(CUBE, body, outputs)
    assert kernels(proto) == expected
    assert_rewrites_keep_values(proto)


@pytest.mark.parametrize(("axis", "is_fused"), [(-1, True), (-2, False)])
def test_attention_is_one_kernel_after_packing_keys_and_values(axis, is_fused):
    proto = graph(
        ", ".join(f"float[2, n, 8] {name}" for name in "qkv") + ", float[n, n] mask",
        f"""t = Transpose<perm=[0, 2, 1]>(k) s = MatMul(q, t) d = Div(s, $2.8) m = Add(d, mask)
        p = Softmax<axis={axis}>(m) y = MatMul(p, v)""",
    )
    assert kernels(proto) - count(proto, "graph.pack", "partitioned") == (1 if is_fused else 3)
    assert_rewrites_keep_values(proto)


def test_a_cache_is_copied_once():
    proto = graph(
        "float[2, past, 8] cache, float[n, 2, 8] x",
        "t = Transpose<perm=[1, 0, 2]>(x) y = Concat<axis=1>(cache, t)",
    )
    assert count(proto, "loop.alloc", "loop") == 1
    assert_rewrites_keep_values(proto)


SCALES = "s = Constant<value=float[4] {1, 1, 2, 2}>()"
GATE = "h = Gemm(f, #16x4) r = Relu(h) e = Gemm(r, #4x16) g = Sigmoid(e)"
BETWEEN_CONVS = {
    "max pool": "b = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(c)",
    "average pool": "b = AveragePool<kernel_shape=[2, 2], strides=[2, 2]>(c)",
    "global pool": "b = GlobalAveragePool(c)",
    "nearest": f'{SCALES} b = Resize<mode="nearest">(c, , s)',
    "linear": f'{SCALES} b = Resize<mode="linear">(c, , s)',
    "cubic": f'{SCALES} b = Resize<mode="cubic">(c, , s)',
    "concat": "d = Conv(c, #8x16x1x1) e = Conv(c, #8x16x1x1) b = Concat<axis=1>(d, e)",
    "split": "d, e = Split<axis=1, num_outputs=2>(c) b = Concat<axis=1>(e, d)",
    "zero padding": "b = Pad(c, $[0, 0, 1, 2, 0, 0, 2, 1])",
    "reflection": 'b = Pad<mode="reflect">(c, $[0, 0, 1, 2, 0, 0, 2, 1])',
    "gather": "b = Gather<axis=2>(c, $[0, 0, 3, 7])",
    "instance norm": "b = InstanceNormalization(c, #16, #16)",
    "transposed conv": "b = ConvTranspose<strides=[2, 2]>(c, #16x16x2x2)",
    "squeeze-excite": """p = GlobalAveragePool(c) h = Conv(p, #4x16x1x1) r = Relu(h)
        e = Conv(r, #16x4x1x1) g = HardSigmoid(e) b = Mul(g, c)""",
    "dense squeeze-excite": f"""f = ReduceMean<keepdims=0>(c, $[2, 3]) {GATE}
        u = Unsqueeze(g, $[2, 3]) b = Mul(c, u)""",
    "pyramid": f"""p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(c) {SCALES}
        u = Resize(p, , s) b = Add(u, c)""",
}


@pytest.mark.parametrize("name", BETWEEN_CONVS)
def test_channels_stay_last(name):
    proto = graph(IMAGE, f"{CONV} {BETWEEN_CONVS[name]} y = Conv(b, #16x16x1x1)")
    found = ops(proto)
    convs = [place for place, op in enumerate(found) if op.name == "graph.conv"]
    moves = [op for op in found[convs[0] : convs[-1]] if op.name == "graph.transpose"]
    for op in moves:
        for shape in (op.shape, op.input.type.shape):
            assert [size for size in shape if size != 1][-1] == 16
    assert_rewrites_keep_values(proto)
