import numpy as np
import pytest

from onnxcc.dialects import dims, loop
from onnxcc.dialects.attributes import shape_of
from tests.models import check, model, ops_of, random, reference_outputs

INPUTS = "float[b, 2, m, 8] q, float[b, 2, 8, n] k, float[b, 2, n, 20] v, bool[m, n] keep"
CONSTANTS = {
    "scale": np.float32(0.3),
    "zero": np.float32(0),
    "never": np.float32("-inf"),
}
SPELLINGS = {
    "plain": "p = Softmax(s)",
    "scaled and masked": """t = Mul(s, scale) bias = Where(keep, zero, never) u = Add(t, bias)
        p = Softmax(u)""",
    "capped, with empty rows zeroed": """t = Tanh(s) u = Where(keep, t, never) w = Softmax(u)
        bad = IsNaN(w) p = Where(bad, zero, w)""",
}


def attention(middle, outputs="float y"):
    text = f"({INPUTS}) => ({outputs}) {{ s = MatMul(q, k) {middle} y = MatMul(p, v) }}"
    return model(text, **CONSTANTS)


def feed(b, m, n):
    keep = random(m, n) > -0.5
    keep[1:2] = False
    return {
        "q": random(b, 2, m, 8),
        "k": random(b, 2, 8, n),
        "v": random(b, 2, n, 20),
        "keep": keep,
    }


def stores_scores(proto):
    scores = (dims.symbol("b"), 2, dims.symbol("m"), dims.symbol("n"))
    return any(shape_of(op.result) == scores for op in ops_of(proto, "loop", "loop.alloc"))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("middle", SPELLINGS.values(), ids=SPELLINGS)
def test_the_scores_are_never_stored(middle):
    proto = attention(middle)
    assert not stores_scores(proto)
    sizes = [(1, 1, 1), (2, 5, 37), (1, 49, 16), (1, 130, 700), (0, 3, 3), (1, 0, 3)]
    check(proto, *(feed(*size) for size in sizes), oracle=reference_outputs)


@pytest.mark.parametrize(
    ("middle", "outputs"),
    [
        ("p = Softmax <axis = 2> (s)", "float y"),
        ("p = Softmax(s)", "float y, float p"),
        ("p = Softmax(s)", "float y, float s"),
        ("w = Softmax(s) p = Add(w, s)", "float y"),
        ("t = Transpose <perm = [0, 1, 3, 2]> (s) p = Softmax(t)", "float y"),
        ("w = Softmax(s) p = Transpose <perm = [0, 1, 3, 2]> (w)", "float y"),
    ],
)
def test_near_misses_stay_apart(middle, outputs):
    proto = attention(middle, outputs)
    inner = [
        op for op in ops_of(proto, "loop", "loop.alloc") if isinstance(op.parent_op(), loop.EachOp)
    ]
    assert inner == []
    check(proto, feed(2, 6, 6))


def test_grouped_heads_share_their_packed_keys():
    proto = model(
        """(float[6, m, 8] q, float[2, 1, 8, 21] k) => (float y) {
            spread = Expand(k, copies)
            keys = Reshape(spread, heads)
            scaled = Mul(keys, scale)
            y = MatMul(q, scaled)
        }""",
        copies=np.array([1, 3, 1, 1]),
        heads=np.array([6, 8, 21]),
        **CONSTANTS,
    )
    assert [op.shape[0] for op in ops_of(proto, "partitioned", "graph.pack")] == [2]
    check(proto, *({"q": random(6, m, 8), "k": random(2, 1, 8, 21)} for m in (1, 9)))
