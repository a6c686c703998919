"""ONNX Runtime's own operators, one at a time, against ONNX Runtime."""

import hypothesis.strategies as st
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings

from onnxcc.errors import CompileError, RunError
from tests.frontend.ops.test_quantization import codes
from tests.models import assert_same, check, compiled, lowered, model, onnxruntime_outputs, random

ANGLES = random(16, 4)
TABLES = {"cos": np.cos(ANGLES), "sin": np.sin(ANGLES)}


def contrib(text, **initializers):
    """`ms.` stands for the domain."""
    text = text.replace("ms.", "com.microsoft.")
    return model(text, domains={"com.microsoft": 1}, **initializers)


def ints(*values):
    return np.array(values, np.int32)


def test_activations_and_normalizations():
    proto = contrib(
        """(float[b, s, 6] x, float[s, 6] skip) => (float a, float c, float d, float e, float f,
                float f_sum, float g, float g_sum, float h, float inverse) {
            a = ms.Gelu(x)
            c = ms.BiasGelu(x, bias)
            d = ms.FastGelu(x, bias)
            e = ms.QuickGelu <alpha = 1.5> (x)
            f, "", "", f_sum = ms.SkipLayerNormalization <epsilon = 0.1>
                (x, skip, gamma, beta, bias)
            g, "", "", g_sum = ms.SkipSimplifiedLayerNormalization(x, x, gamma, bias)
            h, inverse = SimplifiedLayerNormalization(x, gamma)
        }""",
        **{name: random(6, seed=i) for i, name in enumerate(["bias", "gamma", "beta"])},
    )
    check(proto, *({"x": random(b, s, 6), "skip": random(s, 6)} for b, s in [(2, 3), (1, 1)]))


def test_fused_contractions():
    proto = contrib(
        """(float[n, 3, 3, 3] x, float[3, 3] m) => (float a, float b, float c, float d, float e) {
            a = ms.FusedMatMul <transA = 1, alpha = 0.5> (x, m)
            b = ms.FusedMatMul <transBatchA = 1, transBatchB = 1, transB = 1> (x, x)
            c = ms.FusedGemm <transB = 1, activation = "LeakyRelu", activation_alpha = 0.3> (m, m)
            d = ms.FusedConv <activation = "Clip", activation_params = [-0.5, 2.0]> (x, w, bias, x)
            e = ms.FusedConv <activation = "HardSigmoid", activation_params = [0.1, 0.4],
                pads = [1, 0, 0, 1]> (x, w)
        }""",
        w=random(3, 3, 1, 1),
        bias=random(3),
    )
    check(proto, {"x": random(3, 3, 3, 3), "m": random(3, 3)})


def test_embedding():
    proto = contrib(
        """(int32[b, s] ids, int32[b, s] mask, int32[1, s] places) =>
                (float y, int32 lengths, float total, float z, int32 none) {
            y, lengths, total = ms.EmbedLayerNormalization(ids, mask, w, p, segments, g, beta, mask)
            z, none = ms.EmbedLayerNormalization(ids, "", w, p, "", g, beta, "", places)
        }""",
        w=random(9, 4),
        p=random(5, 4),
        segments=random(2, 4),
        g=random(4),
        beta=random(4, seed=1),
    )
    ids, mask = ints([1, 8, 0], [3, 3, 2]), ints([1, 1, 0], [1, 0, 0])
    check(proto, {"ids": ids, "mask": mask, "places": ints([4, 0, 2])})


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_qlinear_family(dtype):
    kind = np.dtype(dtype).name
    outputs = ", ".join(f"{kind} {name}" for name in "abcdefghijklm")
    proto = contrib(
        f"""({kind}[n, 3, 4, 4] x, {kind}[4] v, bool[4, 1] which) => ({outputs}) {{
            a = ms.QLinearAdd(x, s, z, v, t, low, t, z)
            b = ms.QLinearMul(x, s, z, v, s, z, t)
            c = ms.QLinearSigmoid(x, s, z, unit, low)
            d = ms.QLinearLeakyRelu <alpha = 0.2> (x, s, z, t, z)
            e = ms.QLinearSoftmax <opset = 13, axis = 1> (x, s, z, unit, low)
            f = ms.QLinearSoftmax <opset = 11, axis = 2> (x, s, z, unit, low)
            g = ms.QLinearConcat <axis = -3> (t, z, x, s, z, x, t, z)
            h = ms.QLinearWhere(which, x, s, z, v, t, low, t, z)
            i = ms.QLinearAveragePool <kernel_shape = [3, 2], pads = [1, 0, 1, 1]> (x, s, z, t, z)
            j = ms.QLinearGlobalAveragePool <channels_last = 1> (x, s, z, t, z)
            real = ms.DequantizeLinear(x, s, z)
            k = ms.QuantizeLinear(real, t, z)
            l = ms.QLinearConv <channels_last = 1> (x, s, z, w, s, z, t, z)
            m = ms.QLinearAveragePool <kernel_shape = [2, 3], strides = [2, 2], ceil_mode = 1,
                channels_last = 1> (x, s, z, t, z)
        }}""",
        s=np.float32(0.02137),
        t=np.float32(0.03719),
        w=codes(2, 4, 1, 2, dtype=dtype) // 4,
        unit=np.float32(1 / 256),
        z=dtype(np.iinfo(dtype).min + 131),
        low=dtype(np.iinfo(dtype).min),
    )
    x, v = codes(2, 3, 4, 4, dtype=dtype), codes(4, dtype=dtype)
    check(proto, {"x": x, "v": v, "which": random(4, 1) > 0})


def test_integer_matmuls_with_float_results():
    proto = contrib(
        """(float[m, 5] x, uint8[m, 5] q) => (float a, float b, float c, uint8 d) {
            a = ms.DynamicQuantizeMatMul(x, w, scales, zeros, bias)
            b = ms.MatMulIntegerToFloat(q, w, s, scales, z, zeros, bias)
            c = ms.QGemm <alpha = 0.5> (q, s, z, w, scales, zeros, sums)
            d = ms.QGemm <transB = 1, alpha = 0.25> (q, s, z, w, s, z, sums, s, z)
        }""",
        w=codes(5, 5),
        scales=abs(random(5)) / 50,
        zeros=codes(5),
        bias=random(5),
        sums=random(5, dtype=np.int32) * 200,
        s=np.float32(0.0213),
        z=np.uint8(117),
    )
    check(proto, *({"x": random(m, 5), "q": codes(m, 5)} for m in (4, 1)))


@settings(max_examples=4)
@given(st.sampled_from([4, 8, 2]), st.integers(1, 70), st.integers(1, 19))
def test_matmul_on_blocks(bits, k, n):
    blocks = -(-k // 16)
    node = f"ms.MatMulNBits <K = {k}, N = {n}, bits = {bits}, block_size = 16>"
    proto = contrib(
        f"""(float[b, m, {k}] x) => (float plain, float packed) {{
            plain = {node} (x, w, scales)
            packed = {node} (x, w, scales, zeros, "", bias)
        }}""",
        w=codes(n, blocks, 2 * bits),
        scales=random(n, blocks) / 2**bits,
        zeros=codes(n, -(-blocks * bits // 8)),
        bias=random(n),
    )
    check(proto, *({"x": random(*shape, k)} for shape in [(2, 3), (1, 1), (1, 0)]))


def test_matmul_with_float_zero_points_and_groups():
    node = "ms.MatMulNBits <K = 48, N = 5, block_size = 16>"

    def with_zero_points(zeros):
        return contrib(
            f"""(float[m, 48] x, int32[48] groups) => (float a, float b) {{
                a = {node} (x, w, scales, fractions)
                b = {node} (x, w, scales, zeros, groups)
            }}""",
            w=codes(5, 3, 8),
            scales=random(5, 3) / 16,
            fractions=random(5, 3) + 8,
            zeros=zeros,
        )

    # Given g_idx, ONNX Runtime ignores packed zero points, so it gets the same ones as floats.
    packed = with_zero_points(np.array([[0x51, 0x0D]] * 5, np.uint8))
    floats = with_zero_points(np.array([[1, 5, 13]] * 5, np.float32))
    feed = {"x": random(2, 48), "groups": codes(48).astype(np.int32) % 3}
    check(packed, feed, oracle=lambda _, feed: onnxruntime_outputs(floats, feed))
    with pytest.raises(RunError, match="out of range"):
        compiled(packed).run(feed | {"groups": feed["groups"] + 1})


def test_gather_from_blocks():
    node = "ms.GatherBlockQuantized <block_size = 16"
    proto = contrib(
        f"""(int64[b, s] ids) => (float a, float c, float d, float e, float f) {{
            a = {node}> (nibbles, ids, scales, nibble_zeros)
            c = {node}, gather_axis = 1> (nibbles, ids, scales)
            d = {node}> (bytes, ids, scales)
            e = {node}> (bytes, ids, scales, zeros)
            f = {node}, bits = 8> (bytes, ids, halves, zeros)
        }}""",
        nibbles=codes(5, 40, dtype=ml_dtypes.int4),
        nibble_zeros=codes(5, 3, dtype=ml_dtypes.int4),
        bytes=codes(5, 24),
        zeros=codes(5, 2),
        scales=random(5, 3),
        halves=random(5, 2),
    )
    check(proto, {"ids": np.array([[0, 4, -1], [-5, 5, -41]])})


def test_attention_with_each_form_of_mask():
    node = "ms.Attention <num_heads = 2"
    proto = contrib(
        f"""(float[b, s, 6] x, int32[n] lengths, int32[b, t] keys, int32[b, s, s] pairs,
                float[2, b, 2, p, 4] past, float[1, 2, s, s] extra, uint8[b, s, 6] q) =>
                (float a, float c, float present, float d, float e) {{
            a = {node}, qkv_hidden_sizes = [6, 6, 12]> (x, w, bias, lengths)
            c, present = {node}, unidirectional = 1> (x, w, bias, keys, past)
            d = {node}, scale = 0.3, mask_filter_value = -2.0> (x, w, bias, pairs, "", extra)
            e = ms.QAttention <num_heads = 2> (q, codes, bias, step, step, lengths, z, z)
        }}""",
        w=random(6, 24) / 2,
        bias=random(24),
        codes=codes(6, 24),
        step=np.float32(0.007),
        z=np.uint8(125),
    )

    def feed(b, s, p, lengths):
        keys = ints(*(random(b, p + s) > -0.5))
        keys[:, 0] = 1
        return {
            "x": random(b, s, 6),
            "q": codes(b, s, 6),
            "lengths": lengths,
            "keys": keys,
            "pairs": ints(*(random(b, s, s) > 0)),
            "past": random(2, b, 2, p, 4),
            "extra": random(1, 2, s, s),
        }

    check(proto, feed(2, 4, 3, ints(2, 4)), feed(2, 4, 0, ints(4, 3, 1, 2)), feed(1, 1, 2, ints(1)))


def test_multi_head_attention():
    node = "ms.MultiHeadAttention <num_heads = 2"
    proto = contrib(
        f"""(float[b, s, 8] q, float[b, l, 8] k, float[b, l, 8] v, int32[b, l] mask,
                float[b, 2, p, 4] past) => (float a, float c, float keys, float values, float d,
                float e) {{
            a = {node}> (q, k, v, bias, mask)
            c, keys, values = {node}, unidirectional = 1> (q, q, q, bias, "", "", past, past)
            d = {node}> (q, past, past, bias)
            e = {node}, unidirectional = 1> (q, k, v)
        }}""",
        bias=random(24),
    )

    def feed(b, s, length):
        k, v = (random(b, length, 8, seed=seed) for seed in (1, 2))
        mask = ints(*[np.arange(length) != 1] * b)
        return {"q": random(b, s, 8), "k": k, "v": v, "mask": mask, "past": random(b, 2, 3, 4)}

    check(proto, feed(2, 3, 3), feed(1, 1, 4), feed(2, 2, 5))


def test_packed_inputs_equal_separate_ones():
    node = "ms.MultiHeadAttention <num_heads = 2>"
    proto = contrib(
        f"""(float[2, 3, 2, 3, 4] qkv, float[2, 3, 8] q, float[2, 3, 2, 2, 4] kv, float[2, 3, 8] k,
                float[2, 3, 8] v) => (float a, float b, float c) {{
            a = {node} (qkv)  b = {node} (q, kv)  c = {node} (q, k, v)
        }}"""
    )
    qkv = random(2, 3, 2, 3, 4)
    parts = {name: qkv[:, :, :, i].reshape(2, 3, 8) for i, name in enumerate("qkv")}
    results = compiled(proto).run({"qkv": qkv, "kv": qkv[:, :, :, 1:].copy(), **parts})
    np.testing.assert_allclose([results["a"], results["b"]], [results["c"]] * 2, 1e-5, 1e-6)


def test_rotary_embedding():
    proto = contrib(
        """(float[b, s, 32] x, float[b, 2, s, 8] by_head, int64[b, s] ids, int64[1] first) =>
                (float a, float c, float d) {
            a = ms.RotaryEmbedding(x, ids, cos, sin)
            c = ms.RotaryEmbedding <interleaved = 1> (by_head, first, cos, sin)
            d = ms.RotaryEmbedding <num_heads = 2, rotary_embedding_dim = 8> (x, ids, cos, sin)
        }""",
        **TABLES,
    )
    ids = np.array([[0, 15, 3], [7, 7, 1]])
    check(
        proto,
        {"x": random(2, 3, 32), "by_head": random(2, 2, 3, 8), "ids": ids, "first": ids[1, :1]},
    )


def grouped(attributes, inputs, **initializers):
    return contrib(
        f"""(float[b, s, 64] q, float[b, s, 32] k, float[b, s, 32] v, float[b, s, 128] qkv,
                float[b, 2, p, 16] past_k, float[b, 2, p, 16] past_v, int32[b] ends, int32 total,
                int64[b, s] ids, float[1, 4, s, t] bias) => (float y, float keys, float values) {{
            y, keys, values = ms.GroupQueryAttention <num_heads = 4, kv_num_heads = 2 {attributes}>
                ({inputs})
        }}""",
        cos=np.cos(random(16, 8)),
        sin=np.sin(random(16, 8)),
        **initializers,
    )


def step(s, p, *lengths):
    b, total = len(lengths), max(lengths)
    shapes = {"q": (s, 64), "k": (s, 32), "v": (s, 32), "qkv": (s, 128)}
    shapes |= {"past_k": (2, p, 16), "past_v": (2, p, 16)}
    return {name: random(b, *shape, seed=i) for i, (name, shape) in enumerate(shapes.items())} | {
        "ends": ints(*lengths) - 1,
        "total": np.array(total, np.int32),
        "ids": codes(b, s).astype(np.int64) % 9,
        "bias": random(1, 4, s, total),
    }


CACHE = "past_k, past_v, ends, total"


@pytest.mark.parametrize(
    ("attributes", "inputs"),
    [
        ("", f"q, k, v, {CACHE}"),
        (", do_rotary = 1, local_window_size = 3", f'qkv, "", "", {CACHE}, cos, sin'),
        (
            ", do_rotary = 1, rotary_interleaved = 1, softcap = 1.5, scale = 0.4",
            f"q, k, v, {CACHE}, cos, sin, ids, bias, sinks",
        ),
        (", smooth_softmax = 1, causal = 0", f"q, k, v, {CACHE}"),
    ],
)
def test_group_query_attention(attributes, inputs):
    prompt, padded, chunk = step(5, 0, 5, 5), step(4, 0, 4, 2), step(3, 4, 7)
    token, ragged, roomy = step(1, 5, 6, 6), step(1, 5, 3, 6), step(1, 9, 4, 2)
    check(grouped(attributes, inputs, sinks=random(4)), prompt, padded, chunk, token, ragged, roomy)


def test_padded_chunks_match_in_their_valid_rows():
    inputs = f"q, k, v, {CACHE}, cos, sin" + ', ""' * 7 + ", counts"
    proto = grouped(", do_rotary = 1", inputs, counts=ints(2, 3))
    feed = step(3, 8, 5, 4) | {"total": np.array(8, np.int32)}
    got, (y, keys, _) = compiled(proto).run(feed), onnxruntime_outputs(proto, feed)
    for entry, (count, end) in enumerate([(2, 5), (3, 4)]):
        assert_same(got["y"][entry, :count], y[entry, :count])
        assert_same(got["keys"][entry, :, :end], keys[entry, :, :end])


def test_head_norms_equal_normalizing_first():
    weights = random(16)
    inputs = f"q, k, v, {CACHE}" + ', ""' * 7 + ", weights, weights"

    def normalized_first(_, feed):
        heads = {name: feed[name].reshape(-1, 16) for name in "qk"}
        for name, x in heads.items():
            y = x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6) * weights
            feed = feed | {name: y.reshape(feed[name].shape)}
        return onnxruntime_outputs(grouped("", f"q, k, v, {CACHE}"), feed)

    check(grouped("", inputs, weights=weights), step(2, 3, 5), oracle=normalized_first)


@pytest.mark.parametrize(
    ("inputs", "names"),
    [
        (f'qkv, k, "", {CACHE}', "a key and a value"),
        ('q, k, v, past_k, "", ends, total', "a past key and a past value"),
        (f"q, k, v, {CACHE}" + ', ""' * 7 + ", weights", "q_norm_weight and k_norm_weight"),
    ],
)
def test_half_of_a_pair_of_inputs_is_refused(inputs, names):
    with pytest.raises(CompileError, match=f"it takes {names} together"):
        lowered(grouped("", inputs, weights=random(16)), "graph")


def test_lengths_that_the_cache_cannot_hold_end_the_run():
    library = compiled(grouped("", f"q, k, v, {CACHE}"))
    with pytest.raises(RunError, match="need a past of 5, and it has 2"):
        library.run(step(1, 2, 6))
    with pytest.raises(RunError, match="a length of 9, and total_sequence_length is 3"):
        library.run(step(1, 2, 3) | {"ends": ints(8)})


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ('ms.FusedConv <activation = "Exp"> (x, x)', "no activation 'Exp'"),
        ("ms.MatMulNBits <K = 8, N = 1, block_size = 16, bits = 3> (x, x, x)", "not 3"),
        ("ms.MultiHeadAttention <num_heads = 3> (x, x, x)", "cannot reshape"),
        ("ms.MultiHeadAttention <num_heads = 0> (x, x, x)", "0 heads"),
        ("ms.Attention <num_heads = 1, do_rotary = 1> (x, x)", "do_rotary"),
        ("ms.GatedDeltaNet(x, x)", "a key and a value together"),
        ("ms.QLinearConcat <axis = 0> (x, x, x)", "a scale and a zero point"),
    ],
)
def test_refuses(node, message):
    with pytest.raises(CompileError, match=message):
        lowered(contrib(f"(float[1, 8, 8] x) => (float y) {{ y = {node} }}"), "graph")
