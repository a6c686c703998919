"""Attention becomes one `loop.attention` however it is spelt, and behaves as it does unfused."""

import numpy as np
import pytest

from onnxcc.backends.cpu.attention import hidden
from onnxcc.compiler import Compilation
from onnxcc.dialects import dims
from onnxcc.dialects.attributes import tensor_type
from onnxcc.dialects.evaluator.modules import evaluate
from onnxcc.options import Options
from tests.cuda.devices import on_gpu
from tests.models import assert_same, check, compiled, lowered, model, ops_of, random

INPUTS = "float[b, 4, m, 8] q, float[b, 4, n, 8] k, float[b, 4, n, 20] v, bool[m, n] keep"
GROUPED = INPUTS.replace("4, n", "2, n")
CONSTANTS = {
    "scale": np.float32(0.3),
    "zero": np.float32(0),
    "never": np.float32("-inf"),
    "lowest": np.finfo(np.float32).min,
    "sinks": random(4, 1, 1),
    "copies": np.array([1, 1, 2, 1, 1]),
    **{name: np.array([value]) for name, value in {"i0": 0, "i1": 1, "i2": 2, "i4": 4}.items()},
    "last": np.array([-1]),
}
SCORES = "t = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, t)"
SHAPES = """batch = Shape<end = 1>(q) rows = Shape<start = 2, end = 3>(q) heads = Mul(batch, i4)
    keys = Shape<start = 2, end = 3>(k) depth = Shape<start = 3>(k) width = Shape<start = 3>(v)"""


def spelt(middle, outputs="float y"):
    return model(f"({INPUTS}) => ({outputs}) {{ {SCORES} {middle} y = MatMul(p, v) }}", **CONSTANTS)


def flat_heads():
    """As BART, OPT and Whisper are exported: [batch * heads, ...], reshaped around the mask."""
    text = f"""({INPUTS}) => (float y) {{ {SHAPES}
        qs = Concat<axis = 0>(heads, rows, depth)    q3 = Reshape<allowzero = 1>(q, qs)
        ks = Concat<axis = 0>(heads, keys, depth)    k3 = Reshape<allowzero = 1>(k, ks)
        vs = Concat<axis = 0>(heads, keys, width)    v3 = Reshape<allowzero = 1>(v, vs)
        t = Transpose<perm = [0, 2, 1]>(k3)          s3 = MatMul(q3, t)
        four = Concat<axis = 0>(batch, i4, rows, keys)  s4 = Reshape<allowzero = 1>(s3, four)
        bias = Where(keep, zero, lowest)  sum = Add(s4, bias)  u4 = Max(sum, lowest)
        three = Shape(s3)  u3 = Reshape<allowzero = 1>(u4, three)  w3 = Softmax(u3)
        w4 = Reshape<allowzero = 1>(w3, four)  p = Reshape<allowzero = 1>(w4, three)
        y = MatMul(p, v3)
    }}"""
    return model(text, **CONSTANTS)


def repeated_heads():
    """As `repeat_kv` is exported, with the scale on the keys."""
    text = f"""({GROUPED}) => (float y) {{
        kb = Shape<end = 1>(k)  kn = Shape<start = 2>(k)  ks = Concat<axis = 0>(kb, i4, kn)
        vb = Shape<end = 1>(v)  vn = Shape<start = 2>(v)  vs = Concat<axis = 0>(vb, i4, vn)
        k5 = Unsqueeze(k, i2)  kx = Expand(k5, copies)  k4 = Reshape<allowzero = 1>(kx, ks)
        v5 = Unsqueeze(v, i2)  vx = Expand(v5, copies)  v4 = Reshape<allowzero = 1>(vx, vs)
        t = Transpose<perm = [0, 1, 3, 2]>(k4)  scaled = Mul(t, scale)  s = MatMul(q, scaled)
        u = Where(keep, s, never)  p = Softmax(u)  y = MatMul(p, v4)
    }}"""
    return model(text, **CONSTANTS)


def standard(attributes, mask="keep"):
    text = f"({GROUPED}) => (float y) {{ y = Attention<{attributes}>(q, k, v, {mask}) }}"
    return model(text, opset=23)


SPELLINGS = {
    "plain": spelt("p = Softmax(s)"),
    "added -inf": spelt(
        "x = Mul(s, scale) c = Where(keep, zero, never) u = Add(x, c) p = Softmax(u)"
    ),
    "added lowest": spelt("c = Where(keep, zero, lowest) u = Add(s, c) p = Softmax(u)"),
    "capped, with NaN zeroed": spelt(
        "x = Tanh(s) u = Where(keep, x, never) w = Softmax(u) c = IsNaN(w) p = Where(c, zero, w)"
    ),
    "with heads weighted afterwards": spelt("w = Softmax(s) x = Sqrt(w) p = Mul(x, sinks)"),
    "sinks": spelt(
        """u = Where(keep, s, never)  rows = Shape<end = 3>(q)  size = Concat<axis = 0>(rows, i1)
        column = Expand(sinks, size)  all = Concat<axis = 3>(u, column)
        top = ReduceMax(all, last)  shifted = Sub(all, top)  w = Softmax(shifted)
        p = Slice(w, i0, last, last)"""
    ),
    "flat heads": flat_heads(),
    "repeated heads": repeated_heads(),
    "the standard operator": standard("softcap = 2.0"),
    "the standard operator, causal": standard("is_causal = 1", mask='""'),
}


def feed(proto, b, m, n, window=None):
    heads = proto.graph.input[1].type.tensor_type.shape.dim[1].dim_value
    distance = np.arange(m)[:, None] + (n - m) - np.arange(n)
    keep = random(m, n) > -0.5 if window is None else (distance >= 0) & (distance < window)
    return {
        "q": random(b, 4, m, 8),
        "k": random(b, heads, n, 8),
        "v": random(b, heads, n, 20),
        "keep": keep,
    }


def feeds(proto):
    """Few and many rows, with one block of keys and several, then with NaN and empty rows."""
    for sizes in (1, 1, 1), (2, 5, 37), (1, 1, 700), (1, 150, 16), (0, 3, 3), (1, 0, 3):
        yield feed(proto, *sizes)
    for rows in (2, 200):
        for window in (40, 1000):
            yield feed(proto, 1, rows, 600, window)
        spoilt = feed(proto, 1, rows, 600, 40)
        spoilt["keep"][1] = False
        yield spoilt
        spoilt = {name: array.copy() for name, array in spoilt.items()}
        spoilt["q"][0, 0, 0, 3] = spoilt["v"][0, 0, 5, 7] = spoilt["k"][0, 1, 9, 2] = np.nan
        spoilt["v"][0, 0, 599, 2] = np.inf
        yield spoilt


def largest_buffer(proto, **options):
    """The elements that it has for 1,000 queries and keys."""
    module = Compilation(proto, Options(**options)).lower("loop")
    buffers = (op for op in module.walk() if op.name == "loop.alloc")
    sizes = {dims.Symbol("b"): 1, dims.Symbol("m"): 1000, dims.Symbol("n"): 1000}
    floats = (op.result for op in buffers if tensor_type(op.result).dtype.is_float)
    return max(dims.substitute(dims.hinted(tensor_type(each).size), sizes) for each in floats)


@pytest.mark.parametrize("proto", SPELLINGS.values(), ids=SPELLINGS)
def test_the_scores_are_never_stored(proto):
    assert len(ops_of(proto, "loop", "loop.attention")) == 1
    assert largest_buffer(proto) <= 1000 * 1000  # a mask, which all heads share
    assert largest_buffer(proto, disabled=("fuse",)) >= 4 * 1000 * 1000


@pytest.mark.parametrize("proto", SPELLINGS.values(), ids=SPELLINGS)
def test_it_behaves_as_it_does_unfused(proto):
    library, unfused = compiled(proto), lowered(proto, "graph")
    for each in feeds(proto):
        assert_same(library.run(each)["y"], evaluate(unfused, each)["y"])


@pytest.mark.parametrize("name", ["sinks", "repeated heads", "the standard operator"])
@pytest.mark.parametrize(
    "build",
    [on_gpu, lambda proto: compiled(proto, enabled=("expand-structured",))],
    ids=["gpu", "expansion"],
)
def test_the_other_lowerings_agree(name, build):
    proto = SPELLINGS[name]
    library, unfused = build(proto), lowered(proto, "graph")
    for each in feed(proto, 2, 5, 37), feed(proto, 1, 40, 70, window=9), feed(proto, 1, 1, 1):
        each["keep"][1:2] = False
        assert_same(library.run(each)["y"], evaluate(unfused, each)["y"])


@pytest.mark.parametrize("name", ["added -inf", "added lowest", "repeated heads", "sinks"])
@pytest.mark.usefixtures("without_kernel_cache")
def test_hidden_blocks_are_skipped(name, monkeypatch):
    """With the search for NaN among the values switched off, one shows which blocks are summed."""
    monkeypatch.setattr(hidden, "_magnitude", lambda blocks, *_: blocks.number(10))
    proto = SPELLINGS[name]
    inputs = feed(proto, 1, 1000, 1000, window=20)
    inputs["v"][:, :, 500] = np.nan
    is_spoilt = np.isnan(compiled(proto).run(inputs)["y"]).any(axis=(0, 1, 3))
    assert is_spoilt[500] and not is_spoilt[:200].any() and not is_spoilt[800:].any()


def test_scores_that_are_reshaped_by_the_masks_sizes_are_fused_where_those_agree():
    proto = model(
        f"""(float[1, 4, m, 8] q, float[1, 4, n, 8] k, float[4, t, 20] v, float[4, r, t] bias)
            => (float y) {{ {SCORES}
            size = Shape(bias)  folded = Reshape(s, size)  u = Add(folded, bias)
            p = Softmax(u)  y = MatMul(p, v)
        }}"""
    )

    def inputs(m, n, r, t):
        sizes = {"q": (1, 4, m, 8), "k": (1, 4, n, 8), "v": (4, t, 20), "bias": (4, r, t)}
        return {name: random(*shape) for name, shape in sizes.items()}

    check(proto, inputs(5, 6, 5, 6), inputs(5, 6, 3, 10), inputs(1, 6, 6, 1))
    library, scores_bytes = compiled(proto, threads=1), 4 * 600 * 800 * 4
    library.run(inputs(600, 800, 600, 800))
    assert library.workspace_bytes < scores_bytes / 4
    library.run(inputs(600, 800, 800, 600))
    assert library.workspace_bytes > scores_bytes


def test_a_float16_cache_of_grouped_heads_is_read_where_it_lies():
    ports = "float16[1, 4, m, 8] q, float16[1, 2, n, 8] k, float16[1, 2, n, 8] v"
    proto = model(f"({ports}) => (float16 y) {{ y = Attention<is_causal = 1>(q, k, v) }}", 23)
    buffers = [tensor_type(op.result) for op in ops_of(proto, "loop", "loop.alloc")]
    assert [each.shape[1] for each in buffers if each.dtype.is_float] == [4]  # only the output


def test_no_keys_give_zeros():
    proto = SPELLINGS["plain"]
    assert_same(compiled(proto).run(feed(proto, 1, 3, 0))["y"], np.zeros((1, 4, 3, 20), np.float32))


def test_heads_that_share_their_keys_are_rows():
    [op] = ops_of(repeated_heads(), "loop", "loop.attention")
    assert tuple(map(dims.hinted, op.sizes("batch"))) == (dims.symbol("b"), 2)
    assert tuple(map(dims.hinted, op.sizes("m"))) == (dims.symbol("m"), 2)


@pytest.mark.parametrize("parallel", [False, True])
def test_the_threads_change_no_bit(parallel):
    proto = repeated_heads()
    one, many = compiled(proto, threads=1), compiled(proto, threads=5, parallel=parallel)
    for each in feed(proto, 1, 1, 2000), feed(proto, 1, 300, 700, window=100):
        np.testing.assert_array_equal(one.run(each)["y"], many.run(each)["y"])


def test_32_grouped_heads_over_4096_tokens_need_little_workspace():
    ports = "float[1, 32, m, 16] q, float[1, 8, m, 16] k, float[1, 8, m, 16] v"
    library = compiled(
        model(f"({ports}) => (float y) {{ y = Attention<is_causal = 1>(q, k, v) }}", 23)
    )
    keys = random(1, 8, 4096, 16)
    library.run({"q": random(1, 32, 4096, 16), "k": keys, "v": keys})
    assert library.workspace_bytes < 4096 * 4096


@pytest.mark.parametrize(
    ("middle", "outputs"),
    [
        ("p = Softmax <axis = 2> (s)", "float y"),
        ("p = Softmax(s)", "float y, float p"),
        ("p = Softmax(s)", "float y, float s"),
        ("w = Softmax(s) p = Add(w, s)", "float y"),
        ("u = Transpose <perm = [0, 1, 3, 2]> (s) p = Softmax(u)", "float y"),
        ("w = Softmax(s) p = Transpose <perm = [0, 1, 3, 2]> (w)", "float y"),
        ("x = Transpose <perm = [0, 1, 3, 2]> (s) u = Add(s, x) p = Softmax(u)", "float y"),
        ("top = ReduceMax(s, i2) u = Sub(s, top) p = Softmax(u)", "float y"),
    ],
)
def test_near_misses_stay_apart(middle, outputs):
    proto = spelt(middle, outputs)
    assert not ops_of(proto, "loop", "loop.attention")
    check(proto, feed(proto, 2, 6, 6))


def test_grouped_heads_share_their_packed_keys():
    proto = model(
        """(float[6, m, 8] q, float[2, 1, 8, 21] k) => (float y) {
            spread = Expand(k, copies)
            keys = Reshape(spread, heads)
            scaled = Mul(keys, scale)
            y = MatMul(q, scaled)
        }""",
        heads=np.array([6, 8, 21]),
        copies=np.array([1, 3, 1, 1]),
        scale=np.float32(0.3),
    )
    assert [op.shape[0] for op in ops_of(proto, "partitioned", "graph.pack")] == [2]
    check(proto, *({"q": random(6, m, 8), "k": random(2, 1, 8, 21)} for m in (1, 9)))


@pytest.mark.parametrize("target", [None, "sse2"])
def test_attention_in_float64(target):
    inputs = INPUTS.replace("float", "double")
    proto = model(f"({inputs}) => (double y) {{ {SCORES} p = Softmax(s) y = MatMul(p, v) }}")
    assert ops_of(proto, "loop", "loop.attention")
    library, unfused = compiled(proto, target=target), lowered(proto, "graph")
    for keys in (1, 6, 45):
        each = {name: random(2, 4, keys, 8, dtype=np.float64, seed=ord(name)) for name in "qk"}
        each |= {"v": random(2, 4, keys, 20, dtype=np.float64), "keep": np.ones((keys, keys), bool)}
        assert_same(library.run(each)["y"], evaluate(unfused, each)["y"], 1e-12, 1e-12)
