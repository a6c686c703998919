"""Which 16-bit results are rounded. In float16, 2048 + 1 is 2048."""

import ml_dtypes
import numpy as np
import pytest

from tests.lowering.programs import nests
from tests.models import assert_same, compiled, model, ops_of, random

FEEDS = {"x": np.float16([2048, 2]), "one": np.float16([1, 1])}


def run(nodes, gives="float16", **options):
    text = f"(float16[n] x, float16[n] one) => ({gives} y) {{ s = Add(x, one) {nodes} }}"
    proto = model(text, order=np.int64([0, 1]), shape=np.int64([-1]))
    return compiled(proto, **options).run(FEEDS)["y"].tolist()


@pytest.mark.parametrize(
    "move",
    [
        "m = Identity(s)",
        "u = Unsqueeze(s, shape) m = Reshape(u, shape)",
        "c = Concat<axis=0>(s, x) m = Gather(c, order)",
    ],
)
def test_arithmetic_reads_unrounded_results(move):
    assert run(f"{move} y = Sub(m, x)") == [1, 1]


def test_without_the_pass_every_node_rounds():
    assert run("y = Sub(s, x)", disabled=("widen-floats",)) == [0, 1]


@pytest.mark.parametrize(
    "nodes",
    [
        "w = Cast<to=1>(s) m = Cast<to=10>(w) y = Sub(m, x)",
        "f = Floor(s) y = Sub(f, x)",
        "r = Round(s) y = Sub(r, x)",
        "d = Sub(s, x) c = LessOrEqual(s, x) y = Where(c, d, one)",
        "d = Sub(s, x) g = Gather(s, order) c = Equal(g, x) y = Where(c, d, one)",
    ],
)
def test_casts_and_jumps_round_a_value_for_all_its_readers(nodes):
    assert run(nodes) == [0, 1]


@pytest.mark.parametrize(("code", "dtype"), [(10, np.float16), (16, ml_dtypes.bfloat16)])
def test_a_cast_to_16_bits_rounds_before_arithmetic(code, dtype):
    nodes = (
        f"h = Cast<to={code}>(x) r = Reciprocal(h) n = Mul(r, h) d = Sub(h, n) y = Cast<to=1>(d)"
    )
    x = np.append(random(200) + 1, np.float32(3.4e38))
    with np.errstate(all="ignore"):
        h = x.astype(dtype).astype(np.float32)
        expected = (h - 1 / h * h).astype(dtype).astype(np.float32)
    got = compiled(model(f"(float[n] x) => (float y) {{ {nodes} }}")).run({"x": x})["y"]
    np.testing.assert_array_equal(got, expected)


def test_quantisation_divides_in_the_precision_of_its_input():
    text = "(float16[n] x) => (uint8 y) { y = QuantizeLinear(x, scale) }"
    x, scale = np.linspace(0, 25, 2000).astype(np.float16), np.array(0.1, np.float16)
    assert_same(
        compiled(model(text, scale=scale)).run({"x": x})["y"], np.rint(x / scale).astype("B")
    )


def test_a_float16_layer_has_the_kernels_of_its_float32_twin():
    def layer(code, dtype):
        text = f"""(float[n, 32] x) => (float y) {{
            h = Cast<to={code}>(x) e = Exp(h)
            m = ReduceMean(e, last) d = Sub(e, m) s = Mul(d, d) v = ReduceMean(s, last)
            t = Add(v, tiny) r = Sqrt(t) z = Div(d, r)
            a = MatMul(z, w) b = Relu(a) c = MatMul(b, w) y = Cast<to=1>(c) }}"""
        weights = {"w": random(32, 32, dtype=dtype), "tiny": np.array(0.01, dtype)}
        return model(text, last=np.int64([-1]), **weights)

    for proto in (layer(10, np.float16), layer(1, np.float32)):
        assert len(ops_of(proto, "optimized", "graph.norm")) == 1
        assert nests(proto) == 3
