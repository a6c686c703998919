"""Masks, caches and position embeddings, across the attention operators."""

import numpy as np
import onnx
import pytest

from onnxcc.dialects import dims
from onnxcc.dialects.attributes import shape_of
from onnxcc.dialects.evaluator.modules import evaluate
from onnxcc.errors import RunError
from tests.cuda.devices import agree, on_gpu
from tests.frontend.ops.test_microsoft import CACHE, contrib, grouped, ints, step
from tests.frontend.ops.test_quantization import codes
from tests.models import (
    assert_same,
    check,
    compiled,
    lowered,
    model,
    onnxruntime_outputs,
    ops_of,
    random,
    reference_outputs,
)

LOWEST = np.finfo(np.float32).min


def with_nan(x, index):
    x = x.copy()
    x[index] = np.nan
    return x


def test_infinite_filter_value_hides_padding():
    proto = contrib(
        """(float[b, s, 8] q, float[b, t, 8] k, float[b, t, 8] v, int32[b, t] mask,
                int32[b] lengths) => (float y, float z, float keys, float values, float qk) {
            y = ms.MultiHeadAttention <num_heads = 2, mask_filter_value = -inf> (q, k, v, "", mask)
            z, keys, values, qk = ms.MultiHeadAttention <num_heads = 2, mask_filter_value = -inf>
                (q, k, v, "", lengths)
        }"""
    )
    feed = {"q": random(2, 3, 8), "k": random(2, 5, 8), "v": random(2, 5, 8, seed=1)}
    feed |= {"mask": ints([1, 1, 0, 0, 0], [1] * 5), "lengths": ints(2, 5)}
    check(proto, feed)
    got = compiled(proto).run(feed | {x: with_nan(feed[x], np.s_[0, 2:]) for x in "kv"})
    for name, expected in zip("yz", onnxruntime_outputs(proto, feed), strict=False):
        assert_same(got[name], expected)


@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_no_bias_reveals_the_future(kind, dtype):
    """The first query may see only the first value, or nothing if its bias is -inf."""
    proto = contrib(
        f"""({kind}[1, 3, 8] q, {kind}[1, 3, 8] v, {kind}[1, 1, 3, 3] bias) =>
                ({kind} a, {kind} b, {kind} c, {kind} d) {{
            a = ms.MultiHeadAttention <num_heads = 1, unidirectional = 1> (q, q, v, "", "", bias)
            b, keys, values = ms.GroupQueryAttention <num_heads = 1, kv_num_heads = 1>
                (q, q, v, "", "", last, total, "", "", "", bias)
            c = Attention <is_causal = 1, q_num_heads = 1, kv_num_heads = 1> (q, q, v, bias)
            d = ms.Attention <num_heads = 1, unidirectional = 1> (v, w, "", "", "", bias)
        }}""",
        last=ints(2),
        total=np.int32(3),
        w=np.tile(np.eye(8, dtype=dtype), 3),
    )
    proto.opset_import[0].version = 24
    library, v = compiled(proto), random(1, 3, 8, dtype=dtype, seed=1)
    for own in (0, np.finfo(dtype).min, -np.inf):
        for future in (0, np.inf, np.nan):
            bias = np.zeros((1, 1, 3, 3), dtype)
            bias[0, 0, 0] = own, future, future
            for y in library.run(
                {"q": random(1, 3, 8, dtype=dtype), "v": v, "bias": bias}
            ).values():
                assert_same(y[0, 0], v[0, 0] * (own != -np.inf))
                assert np.isfinite(y).all()


STANDARD = """(float[b, 4, s, 8] q, float[b, 2, t, 8] k, float[b, 2, t, 6] v, int64[b] ends,
        bool[b, 1, 1, m] keep) => (float a, float c, float d) {
    a = Attention <is_causal = 1> (q, k, v, "", "", "", ends)
    c = Attention(q, k, v, keep)
    d = Attention <left_window_size = 1, right_window_size = 0> (q, k, v, "", "", "", ends)
}"""


def test_standard_attention_ignores_the_unused_part_of_a_buffer():
    proto, ends = model(STANDARD, opset=25), np.array([3, 5])
    feed = {"q": random(2, 4, 2, 8), "k": random(2, 2, 7, 8), "v": random(2, 2, 7, 6)}
    feed |= {"ends": ends, "keep": np.arange(6) < ends.reshape(2, 1, 1, 1)}
    expected, is_unused = (
        reference_outputs(proto, feed),
        np.arange(7)[:, None] >= ends[:, None, None, None],
    )
    stale = [
        feed | {x: np.where(is_unused, np.float32(bad), feed[x]) for x in "kv"}
        for bad in (9, np.nan, np.inf)
    ]
    check(proto, *stale, oracle=lambda *_: expected)
    agree(proto, *stale)


def test_a_visible_nan_still_propagates():
    feed = {"q": random(1, 4, 1, 8), "k": with_nan(random(1, 2, 2, 8), np.s_[0, 0, 0])}
    feed |= {"v": random(1, 2, 2, 6), "ends": np.array([2]), "keep": np.ones((1, 1, 1, 2), bool)}
    for y in compiled(model(STANDARD, opset=25)).run(feed).values():
        assert np.isnan(y[0, :2]).all()
        assert np.isfinite(y[0, 2:]).all()


CAUSAL = """(float[b, 4, s, 8] q, float[b, 2, t, 8] k, float[b, 2, t, 6] v, float[s, t] bias) =>
    (float y) { y = Attention <is_causal = 1> (q, k, v, bias) }"""


@pytest.mark.parametrize("proto", [model(CAUSAL, opset=25), grouped("", f"q, k, v, {CACHE}")])
def test_grouped_heads_store_no_scores(proto):
    shapes = [shape_of(op.result) for op in ops_of(proto, "loop", "loop.alloc")]
    by_query = [shape for shape in shapes if len(shape) > 3 and shape[-2] == dims.symbol("s")]
    assert [shape for shape in by_query if shape[1] != 1 and not isinstance(shape[-1], int)] == []


def test_group_query_attention_ignores_what_no_query_sees():
    proto = grouped(", local_window_size = 2", f"q, k, v, {CACHE}")
    token, prompt = step(1, 9, 6, 3), step(4, 0, 4, 2)
    library = compiled(proto)
    for feed, names, unseen in [
        (token, ["past_k", "past_v"], [np.s_[0, :, :4], np.s_[0, :, 5:], np.s_[1, :, 2:]]),
        (prompt, ["k", "v"], [np.s_[1, 2:]]),
    ]:
        [expected, *_] = onnxruntime_outputs(proto, feed)
        for index in unseen:
            feed |= {name: with_nan(feed[name], index) for name in names}
        assert_same(library.run(feed)["y"], expected)


def test_group_query_attention_in_float16_and_on_a_gpu():
    proto = grouped(", local_window_size = 3", f'q, k, v, {CACHE}, "", "", "", bias')
    in_float32 = lowered(proto, "graph")
    for value in (*proto.graph.input, *proto.graph.output):
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    feeds = [
        {name: x.astype(np.float16) if x.dtype == np.float32 else x for name, x in feed.items()}
        for feed in (step(5, 0, 5, 5), step(1, 9, 4, 2))
    ]
    feeds[0]["bias"][..., 1] = -np.inf
    check(proto, *feeds, atol=4e-3)
    # An online softmax rounds in other places than the evaluator, but must be no less accurate.
    library, in_float16 = on_gpu(proto), lowered(proto, "graph")
    for feed in feeds:
        wide = {k: x.astype(np.float32) if x.dtype == np.float16 else x for k, x in feed.items()}
        ours, rounded = library.run(feed), evaluate(in_float16, feed)
        for name, exact in evaluate(in_float32, wide).items():
            assert ours[name].dtype == np.float16 and ours[name].shape == exact.shape
            assert abs(ours[name] - exact).max() <= abs(rounded[name] - exact).max()


def test_caches_that_share_their_buffer():
    shared = "num_heads = 2, past_present_share_buffer = 1"
    outputs = ", ".join(f"float {x}{i}" for x in "acd" for i in range(4))
    proto = contrib(
        f"""(float[b, 1, 8] q, float[b, 1, 8] k, float[b, 1, 8] v, float[b, 2, m, 4] pk,
                float[b, 2, m, 4] pv, int32[1] past, int32[n, w, m] beams, int32[1] width,
                int32[b, t] mask, float[1, 2, 1, t] extra) => ({outputs}, float cross) {{
            a0, a1, a2, a3 = ms.MultiHeadAttention <num_heads = 2>
                (q, k, v, bias, mask, extra, pk, pv, past)
            c0, c1, c2, c3 = ms.MultiHeadAttention <num_heads = 2>
                (q, k, v, "", "", "", pk, pv, past, beams)
            d0, d1, d2, d3 = ms.DecoderMaskedMultiHeadAttention <{shared}, output_qk = 1>
                (q, k, v, mask, extra, pk, pv, past, width, beams, bias)
            cross = ms.DecoderMaskedMultiHeadAttention <num_heads = 2> (q, known, known)
        }}""",
        bias=random(24),
        known=random(4, 2, 3, 4),
    )

    def feed(past, width):
        stale = {
            x: with_nan(random(4, 2, 6, 4, seed=i), np.s_[:, :, past:])
            for i, x in enumerate(["pk", "pv"])
        }
        return (
            stale
            | {x: random(4, 1, 8, seed=i) for i, x in enumerate("qkv")}
            | {
                "past": ints(past),
                "width": ints(width),
                "beams": codes(4 // width, width, 6).astype(np.int32) % width,
                "mask": ints(*[np.arange(past + 1) != 1] * 4),
                "extra": random(1, 2, 1, past + 1),
            }
        )

    check(proto, feed(3, 2), feed(5, 4), feed(2, 1))
    library = compiled(proto)
    with pytest.raises(RunError, match="a cache of 6 positions has no room for 1 after 6"):
        library.run(feed(6, 1))
    with pytest.raises(RunError, match="index 2 is out of range"):
        library.run(feed(3, 2) | {"beams": np.full((2, 2, 6), 2, np.int32)})


def test_a_shared_buffer_equals_a_growing_past():
    proto = contrib(
        """(float[2, s, 8] x, float[2, 2, 2, 6, 4] buffer, int32[1] length,
                float[2, 2, 2, p, 4] past) => (float y, float kept, float z, float grown) {
            y, kept = ms.Attention <num_heads = 2, unidirectional = 1,
                past_present_share_buffer = 1> (x, w, "", "", buffer, "", length)
            z, grown = ms.Attention <num_heads = 2, unidirectional = 1> (x, w, "", "", past)
        }""",
        w=random(8, 24) / 2,
    )
    library = compiled(proto)
    for length in (0, 3):
        buffer = with_nan(random(2, 2, 2, 6, 4), np.s_[:, :, :, length:])
        past = buffer[:, :, :, :length].copy()
        got = library.run(
            {"x": random(2, 2, 8), "buffer": buffer, "length": ints(length), "past": past}
        )
        assert_same(got["y"], got["z"])
        assert_same(got["kept"][:, :, :, : length + 2], got["grown"])


def test_group_query_attention_gives_its_scores():
    node = "ms.GroupQueryAttention <num_heads = 4, kv_num_heads = 2, local_window_size = 2"
    inputs = f'q, k, v, {CACHE}, "", "", "", bias, sinks'
    proto = contrib(
        f"""(float[b, s, 64] q, float[b, s, 32] k, float[b, s, 32] v, float[b, 2, p, 16] past_k,
                float[b, 2, p, 16] past_v, int32[b] ends, int32 total, float[1, 4, s, t] bias) =>
                (float y, float before, float after) {{
            y, k1, v1, before = {node}, qk_output = 1, softcap = 2.0> ({inputs})
            z, k2, v2, after = {node}, qk_output = 2> ({inputs})
        }}""",
        sinks=random(4),
    )
    check(
        proto, *(used(proto, feed) for feed in [step(4, 0, 4, 4), step(1, 9, 4, 2), step(3, 4, 7)])
    )


def used(proto, feed):
    return {value.name: feed[value.name] for value in proto.graph.input}


@pytest.mark.parametrize("capacity", [3, 5])
def test_a_sliding_window_cache_follows_onnxruntime(capacity):
    attributes = ", do_rotary = 1, local_window_size = 3, sliding_window_cache = 1"
    proto = grouped(attributes, f'q, k, v, {CACHE}, cos, sin, "", bias')
    library, stride = compiled(proto), capacity - 2
    for feed in (
        *(step(count, capacity, end) for count, end in [(2, 2), (7, 7), (1, 6), (4, 9), (6, 13)]),
        step(1, capacity, 2, 11, 6),
    ):
        got, (y, keys, values) = library.run(feed), onnxruntime_outputs(proto, feed)
        assert_same(got["y"], y)
        for entry, end in enumerate(feed["ends"] + 1):
            held = np.s_[entry, :, : end + max(end - capacity, 0) // -stride * stride]
            assert_same(got["keys"][held], keys[held])
            assert_same(got["values"][held], values[held])
    with pytest.raises(RunError, match="a cache of 2 positions cannot hold a window of 3"):
        library.run(step(1, 2, 2))


@pytest.mark.parametrize(
    ("dtype", "bits", "form", "shape"),
    [(np.int8, 8, "PER_CHANNEL", (1, 2, 1, 16)), (np.uint8, 4, "PER_TENSOR", (1,))],
)
def test_quantised_caches(dtype, bits, form, shape):
    kind, width = np.dtype(dtype).name, 2 * bits
    proto = contrib(
        f"""(float[b, s, 64] q, float[b, s, 32] k, float[b, s, 32] v, int32[b] ends,
                {kind}[b, 2, p, {width}] past_k, {kind}[b, 2, p, {width}] past_v, int32 total) =>
                (float y, {kind} keys, {kind} values) {{
            y, keys, values = ms.GroupQueryAttention <num_heads = 4, kv_num_heads = 2,
                k_quant_type = "{form}", v_quant_type = "{form}", kv_cache_bit_width = {bits}>
                (q, k, v, {CACHE}, "", "", "", "", "", k_scale, v_scale)
        }}""",
        k_scale=(abs(random(*shape)) + 2) / 2**bits,
        v_scale=(abs(random(*shape, seed=1)) + 2) / 2**bits,
    )

    def feed(s, p, *lengths):
        past = codes(len(lengths), 2, p, width, dtype=dtype)
        return used(proto, step(s, p, *lengths)) | {"past_k": past, "past_v": ~past}

    check(proto, feed(4, 0, 4, 4), feed(1, 6, 3, 5), feed(2, 3, 5))


def test_sparse_attention_equals_a_bias_of_its_blocks():
    blocks = np.array([[[1, 0, 0], [0, 1, 0], [1, 0, 1]], [[1, 0, 0], [1, 1, 0], [0, 1, 1]]])
    dense = grouped(", do_rotary = 1", f'q, k, v, {CACHE}, cos, sin, "", bias')
    sparse = contrib(
        """(float[b, s, 64] q, float[b, s, 32] k, float[b, s, 32] v, float[b, 2, p, 16] past_k,
                float[b, 2, p, 16] past_v, int32[b] ends, int32 total) =>
                (float y, float keys, float values) {
            lengths = Add(ends, one)
            y, keys, values = ms.SparseAttention <num_heads = 4, kv_num_heads = 2, do_rotary = 1,
                sparse_block_size = 4> (q, k, v, past_k, past_v, rows, columns, total, lengths,
                cos, sin)
        }""",
        one=np.int32(1),
        rows=ints([0, 1, 2, 4], [0, 1, 3, 5]),
        columns=ints([0, 1, 0, 2, -1], [0, 0, 1, 1, 2]),
        cos=np.cos(random(16, 8)),
        sin=np.sin(random(16, 8)),
    )
    bias = np.where(np.kron(np.tile(blocks, (1, 2, 1, 1)), np.ones((4, 4))), 0, LOWEST)

    def through_a_bias(_, feed):
        count, total = feed["q"].shape[1], int(feed["total"])
        part = {"bias": bias[:, :, total - count : total, :total].astype(np.float32)}
        return onnxruntime_outputs(dense, step(count, 12, total, total) | part)

    feeds = (used(sparse, step(count, 12, end, end)) for count, end in [(11, 11), (1, 10)])
    check(sparse, *feeds, oracle=through_a_bias)


@pytest.mark.parametrize(
    ("kind", "dtype", "tolerance"), [("float", np.float32, 1e-5), ("float16", np.float16, 4e-3)]
)
def test_rotary_embeddings_of_part_of_a_head_and_of_images(kind, dtype, tolerance):
    part = "num_heads = 2, rotary_embedding_dim = 8"
    proto = contrib(
        f"""({kind}[b, s, 32] x, {kind}[b, 2, s, 16] heads, int64[b, s] ids, int64[3, b, s] places)
                => ({kind} a, {kind} c, {kind} d, {kind} e) {{
            a = ms.RotaryEmbedding <{part}> (x, ids, cos, sin)
            c = ms.MRotaryEmbedding <mrope_section = [2, 3, 3], num_heads = 2> (x, places, cos, sin)
            d = ms.MRotaryEmbedding <mrope_section = [3, 3, 2], mrope_layout = 1, interleaved = 1,
                scale = 0.5> (heads, places, cos, sin)
            e = ms.MRotaryEmbedding <mrope_section = [1, 0, 3], mrope_layout = 1, {part}>
                (x, places, narrow, narrow)
        }}""",
        cos=np.cos(random(9, 8, dtype=dtype)),
        sin=np.sin(random(9, 8, dtype=dtype)),
        narrow=np.cos(random(9, 4, dtype=dtype)),
    )

    def feed(b, s):
        places = codes(3, b, s).astype(np.int64) % 9
        x, heads = random(b, s, 32, dtype=dtype), random(b, 2, s, 16, dtype=dtype)
        return {"x": x, "heads": heads, "ids": places[1], "places": places}

    check(proto, feed(2, 3), feed(1, 1), atol=tolerance)
    library = compiled(proto)
    for wrong in ({"ids": np.array([[-1]])}, {"places": np.full((3, 1, 1), 9)}):
        with pytest.raises(RunError, match="out of range for an axis of size 9"):
            library.run(feed(1, 1) | wrong)
