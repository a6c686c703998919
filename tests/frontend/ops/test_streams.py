"""Hyper-connections and Engram's operators, against ONNX Runtime."""

import numpy as np

from tests.frontend.ops.test_microsoft import contrib, ints
from tests.models import check, random


def test_hyper_connections_and_gates():
    proto = contrib(
        """(float[b, s, 3, 4] x, float[b, s, 3] mix, float[b, s, 3, 3] square, float[b, s, 4] h)
                => (float pre, float flat_pre, float post, float flat_post, float normal,
                    float shared, float gated, float gated_normal, float added, float silu,
                    float given) {
            flat = Reshape(x, merged)
            pre = ms.HyperConnectionPreMix <reduction_scale = 0.5> (x, mix)
            flat_pre = ms.HyperConnectionPreMix <num_branches = 3> (flat, flat)
            post = ms.HyperConnectionPostMix(x, h, mix, square)
            flat_post = ms.HyperConnectionPostMix <num_branches = 3> (flat, h, x)
            normal = ms.BranchwiseRMSNorm <num_branches = 3> (flat, long)
            shared = ms.BranchwiseRMSNorm <epsilon = 0.1> (x, short)
            query = Cos(x)  gated, gated_normal = ms.EngramGate(x, query, h, g1, g2, g1)
            gate = ReduceMax(h, last)  added = ms.GatedAdd(h, pre, gate)
            silu = ms.ScaledSiLU <alpha = 0.3> (h)
            given = ms.ScaledSiLU <alpha = 0.3> (h, factor)
        }""",
        merged=[0, 0, 12],
        last=[-1],
        long=random(12),
        short=random(4),
        g1=random(3, 4),
        g2=random(3, 4, seed=1),
        factor=np.float32(2),
    )
    shapes = {"x": (3, 4), "mix": (3,), "square": (3, 3), "h": (4,)}
    feeds = ({k: random(*outer, *v) for k, v in shapes.items()} for outer in [(2, 3), (1, 1)])
    check(proto, *feeds)


def test_ngram_hashes():
    sizes = "max_ngram_size = 4, n_head_per_ngram = 2, pad_id = 9"
    proto = contrib(
        f"""(int64[b, s] ids, int64[b, 3] past, int32[b, s] parts) => (int64 plain, int64 present,
                int64 reset, int64 later, int64 packed, int64 unreset) {{
            plain, present = ms.NGramHashMapping <{sizes}> (ids, factors, moduli)
            reset, later = ms.NGramHashMapping <{sizes}, reset_on_eos = 1>
                (ids, factors, moduli, past, offsets, eos)
            packed = ms.NGramHashMapping <{sizes}> (ids, factors, moduli, past, "", "", parts)
            unreset = ms.NGramHashMapping <{sizes}> (ids, factors, moduli, "", "", eos, parts)
        }}""",
        factors=[3**39, -(5**27), 7, 11**18],
        moduli=[101, 103, 107, 109, 113, 127],
        offsets=np.arange(6) * 1000,
        eos=np.int64(2),
    )
    ids = np.array([[5, 7, 2, 8, 1, 6, 4], [3, 3, 4, 5, 6, 2, 2]])
    parts = ints([0, 0, 0, 1, 0, 0, 0], [0, 1, 1, 1, 1, 2, 2])
    past = np.array([[4, 2, 6], [1, 7, 8]])
    check(proto, *({"ids": ids[:, :n], "past": past, "parts": parts[:, :n]} for n in (7, 1)))
