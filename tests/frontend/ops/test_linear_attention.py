"""The layers of language models that carry a state of fixed size, against ONNX Runtime."""

import numpy as np
import pytest

from onnxcc.errors import CompileError, RunError
from tests.cuda.devices import agree
from tests.frontend.ops.test_microsoft import contrib, ints
from tests.frontend.ops.test_quantization import codes
from tests.models import check, compiled, lowered, random

FLOATS = pytest.mark.parametrize(
    ("kind", "dtype", "tolerance"), [("float", np.float32, 1e-5), ("float16", np.float16, 4e-3)]
)


def declared(kind, names):
    return ", ".join(f"{kind} {name}" for name in names.split())


def randoms(dtype=np.float32, **shapes):
    return {
        name: random(*shape, dtype=dtype, seed=i) / 2
        for i, (name, shape) in enumerate(shapes.items())
    }


LINEAR = contrib(
    f"""(float[b, s, 8] q, float[b, s, 16] wide, float[b, s, 8] k, float[b, s, 4] shared,
            float[b, s, 6] v, float[b, 2, 4, 3] past, float[b, s, 2] g, float[b, s, 8] each,
            float[b, s, 2] beta, float[b, s, 1] one) =>
            ({declared("float", "a sa c sc d sd e se")}) {{
        a, sa = ms.LinearAttention <q_num_heads = 2, kv_num_heads = 2> (q, k, v, past, g, beta)
        c, sc = ms.LinearAttention <q_num_heads = 4, kv_num_heads = 2, update_rule = "gated",
            scale = 0.3> (wide, k, v, past, each)
        d, sd = ms.LinearAttention <q_num_heads = 1, kv_num_heads = 2, update_rule = "delta">
            (shared, shared, v, "", "", one)
        e, se = ms.LinearAttention <q_num_heads = 2, kv_num_heads = 2, update_rule = "linear">
            (q, shared, v, past)
    }}"""
)


def sequences(b, s):
    widths = {
        "q": 8,
        "wide": 16,
        "k": 8,
        "shared": 4,
        "v": 6,
        "g": 2,
        "each": 8,
        "beta": 2,
        "one": 1,
    }
    return randoms(past=(b, 2, 4, 3), **{name: (b, s, width) for name, width in widths.items()})


def test_linear_attention_by_each_rule():
    check(LINEAR, sequences(2, 5), sequences(1, 1), sequences(2, 0))


def test_linear_attention_on_a_gpu():
    agree(LINEAR, sequences(2, 3))


@FLOATS
def test_gated_delta_net(kind, dtype, tolerance):
    proto = contrib(
        f"""({kind}[b, s, 2, 4] q, {kind}[b, s, 2, 4] k, {kind}[b, s, 4, 3] v, float[b, s, 4] g,
                float[b, s, 4] beta, float[b, 4, 3, 4] state, {kind}[t, 28] packed,
                float[t, 4, 4] each, float[t, 4] rates, int32[n] offsets, int32[b] counts,
                int32[1] active) =>
                ({declared(kind, "a c d")}, {declared("float", "sa sc sd update none")}) {{
            a, sa, none = ms.GatedDeltaNet <gate_activation = "softplus", qk_l2_norm = 1,
                beta_activation = "sigmoid"> (q, k, v, "", g, beta, "", a_log, bias)
            c, sc, update = ms.GatedDeltaNet <gate_activation = "kda", gate_lower_bound = -2.0,
                state_update_capacity = 3, qk_l2_norm = 1, scale = 0.7>
                (packed, "", "", offsets, each, rates, state, a_log, biases, counts, active)
            d, sd = ms.GatedDeltaNet <update_rule = "linear"> (packed, "", "", "", "", "", state)
        }}""",
        a_log=random(4) / 2,
        bias=random(4, seed=1),
        biases=random(4, 4),
    )

    def feed(s, offsets, active):
        b, t = len(offsets) - 1, offsets[-1]
        return (
            randoms(dtype, q=(b, s, 2, 4), k=(b, s, 2, 4), v=(b, s, 4, 3), packed=(t, 28))
            | randoms(g=(b, s, 4), beta=(b, s, 4), state=(b, 4, 3, 4), each=(t, 4, 4), rates=(t, 4))
            | {"offsets": ints(*offsets), "counts": ints(2, 9, 9)[:b], "active": ints(active)}
        )

    check(proto, feed(3, [0, 4, 4, 6], 1), feed(1, [0, 1], 0), atol=tolerance)
    with pytest.raises(RunError, match="must rise from 0 to 6"):
        compiled(proto).run(feed(3, [0, 5, 4, 6], 1))


def test_causal_convolutions():
    proto = contrib(
        f"""(float[b, 6, s] x, float[b, 6, 3] past, float[b, s, 2, 3] last, float[t, 6] packed,
                float[b, 6, 2, 3] before, int32[n] offsets, int32[b] counts) =>
                ({declared("float", "a sa c sc d sd e se update")}) {{
            a, sa = ms.CausalConvWithState <activation = "silu"> (x, w, bias, past)
            c, sc = ms.CausalConvWithState <dilation = 3> (x, w)
            d, sd = ms.CausalConvWithState <channels_last = 1, dilation = 2> (last, w, bias, before)
            e, se, update = ms.VarlenCausalConvWithState <activation = "swish",
                state_update_capacity = 2> (packed, w, offsets, bias, past, counts)
        }}""",
        w=random(6, 1, 4),
        bias=random(6),
    )

    def feed(s, *offsets):
        b, t = len(offsets) - 1, offsets[-1]
        arrays = randoms(
            x=(b, 6, s), past=(b, 6, 3), last=(b, s, 2, 3), before=(b, 6, 2, 3), packed=(t, 6)
        )
        return arrays | {"offsets": ints(*offsets), "counts": ints(5, 1, -1)[:b]}

    check(proto, feed(11, 0, 1, 6, 8), feed(1, 0, 1))
    agree(proto, feed(2, 0, 3, 4))


@FLOATS
def test_gates_and_mixes(kind, dtype, tolerance):
    proto = contrib(
        f"""({kind}[b, s, 12] x, {kind}[b, s, 12] z, {kind}[b, s, 3, 4] streams, {kind}[b, s, 4] v,
                {kind}[b, s, 3, 4] other, {kind}[b, s, 1] one, {kind}[b, s, 3] three,
                {kind}[b, s, 3, 3] mix) => ({declared(kind, "a c d e f g h i j k l m n o p q")}) {{
            a = ms.GatedRMSNorm(x, four, z)
            c = ms.GatedRMSNorm <activation = "sigmoid", epsilon = 0.1> (x, twelve, z)
            d = ms.GatedAdd(x, z, one)
            e = ms.ScaledSiLU <alpha = 0.7> (x)
            f = ms.ScaledSiLU(x, factor)
            g, h = ms.LinearAttentionGate(x, floats, floats, z)
            i = ms.BranchwiseRMSNorm <num_branches = 3> (x, twelve)
            j = ms.BranchwiseRMSNorm(streams, four)
            k = ms.BranchwiseRMSNorm(streams)
            l = ms.HyperConnectionPreMix <reduction_scale = 0.5> (streams, three)
            m = ms.HyperConnectionPreMix <num_branches = 3> (x, z)
            n = ms.HyperConnectionPostMix(streams, v, three, mix)
            o = ms.HyperConnectionPostMix <num_branches = 3> (x, v, other)
            p, q = ms.EngramGate(streams, other, v, table, table, table)
        }}""",
        factor=np.float32(1.5),
        floats=random(12) / 2,
        **randoms(dtype, four=(4,), twelve=(12,), table=(3, 4)),
    )
    shapes = {"x": [12], "z": [12], "streams": [3, 4], "other": [3, 4], "mix": [3, 3]}
    shapes |= {"v": [4], "one": [1], "three": [3]}
    feeds = [
        randoms(dtype, **{x: (b, s, *rest) for x, rest in shapes.items()})
        for b, s in [(2, 3), (1, 1)]
    ]
    check(proto, *feeds, atol=tolerance)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_hashes_of_ngrams(dtype):
    kind, sizes = np.dtype(dtype).name, "max_ngram_size = 4, n_head_per_ngram = 2, pad_id = 7"
    proto = contrib(
        f"""({kind}[2, s] ids, {kind}[2, 3] past, int32[2, s] parts, {kind}[t] packed,
                int32[t] runs, int32[2, 3] earlier, int32[3] offsets) =>
                ({declared(kind, "a pa c pc d e pe update f pf")}, int32 se, int32 sf) {{
            a, pa = ms.NGramHashMapping <{sizes}> (ids, factors, primes)
            c, pc = ms.NGramHashMapping <{sizes}, reset_on_eos = 1>
                (ids, factors, primes, past, primes, eos, parts)
            d = ms.NGramHashMapping <{sizes}> (ids, factors, primes, past, "", "", parts)
            e, pe, se, update = ms.VarlenNGramHashMapping <{sizes}, reset_on_eos = 1,
                state_update_capacity = 3>
                (packed, factors, primes, offsets, past, primes, eos, runs, earlier, counts)
            f, pf, sf = ms.VarlenNGramHashMapping <{sizes}>
                (packed, factors, primes, offsets, "", "", eos, runs)
        }}""",
        factors=codes(4, dtype=dtype) | 1,
        primes=np.array([11, 13, 17, 19, 23, 29], dtype),
        eos=dtype(2),
        counts=ints(2, 5),
    )

    def feed(s, cut):
        ids, parts = codes(2, s).astype(dtype) % 6, codes(2, s, seed=1).astype(np.int32) // 180 + 1
        past = codes(2, 3).astype(dtype) % 6
        dense = {"ids": ids, "past": past, "parts": parts, "earlier": ints([0, 1, 1], [2, 1, 2])}
        return dense | {
            "packed": ids.ravel(),
            "runs": parts.ravel(),
            "offsets": ints(0, cut, 2 * s),
        }

    check(proto, feed(12, 22), feed(1, 1))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (
            "LinearAttention <q_num_heads = 1, kv_num_heads = 1> (x, x, x)",
            "needs the input 'decay'",
        ),
        ('GatedDeltaNet <update_rule = "linear"> (x, x, x)', "tell the sequences apart"),
        ("CausalConvWithState <state_window = 2> (x, x)", "CUDA kernel"),
        ('GatedRMSNorm <activation = "relu"> (x, x, x)', "no activation 'relu'"),
    ],
)
def test_refuses(node, message):
    with pytest.raises(CompileError, match=message):
        lowered(contrib(f"(float[1, 8, 8] x) => (float y) {{ y = ms.{node} }}"), "graph")
