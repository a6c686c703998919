"""The patterns as exporters spell them, and near misses whose axes have equal sizes."""

import numpy as np
import pytest

from onnxcc.dialects import program
from tests.models import assert_same, check, compiled, model, onnxruntime_outputs, random
from tests.rewrites.graphs import assert_rewrites_keep_values, count, feeds_for, graph, kernels, ops

CUBE = "float[n, 8, 8] x"
VARIANCE = "s = Pow(x, $2) v = ReduceMean(s, $[-1]) e = Add(v, $0.01)"
FLAT_VARIANCE = "s = Mul(x, x) v = ReduceMean<keepdims=0>(s, $[2]) e = Add(v, $0.01)"
CENTERED = "m = ReduceMean(x, $[2]) d = Sub(x, m) s = Mul(d, d) v = ReduceMean(s, $[2])"
NORMS = {
    "divided": f"{VARIANCE} r = Sqrt(e) y = Div(x, r)",
    "reciprocal": f"{VARIANCE} r = Sqrt(e) i = Reciprocal(r) y = Mul(x, i)",
    "one over": f"{VARIANCE} r = Sqrt(e) i = Div($1, r) y = Mul(i, x)",
    "inverse power": f"{VARIANCE} i = Pow(e, $-0.5) y = Mul(x, i)",
    "power": f"{VARIANCE} r = Pow(e, $0.5) y = Div(x, r)",
    "dropped axis": f"{FLAT_VARIANCE} r = Sqrt(e) u = Unsqueeze(r, $[2]) y = Div(x, u)",
    "layer": f"{CENTERED} e = Add(v, $0.01) r = Sqrt(e) y = Div(d, r)",
    "tensorflow": f"""{CENTERED} e = Add(v, $0.01) r = Sqrt(e) i = Reciprocal(r) g = Mul(i, #8)
        a = Mul(x, g) o = Mul(m, g) b = Sub(#8, o) y = Add(a, b)""",
}


@pytest.mark.parametrize("name", NORMS)
def test_a_spelled_out_norm_is_one_kernel(name):
    proto = graph(CUBE, NORMS[name])
    assert (count(proto, "graph.norm"), count(proto, "graph.reduce"), kernels(proto)) == (1, 0, 1)
    assert_rewrites_keep_values(proto)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("reciprocal", "Mul(x, i)", "Div(x, i)"),
        ("reciprocal", "Mul(x, i)", "Mul(x, r)"),
        ("one over", "$1", "$2"),
        ("inverse power", "$-0.5", "$-1"),
        ("inverse power", "$-0.5", "$0.5"),
        ("divided", "$2", "$4"),
        ("dropped axis", "Unsqueeze(r, $[2])", "Unsqueeze(r, $[1])"),
        ("tensorflow", "Mul(m, g)", "Mul(v, g)"),
        ("tensorflow", "Mul(m, g)", "Mul(m, i)"),
        ("tensorflow", "Mul(x, g)", "Mul(d, g)"),
        ("tensorflow", "Sub(#8, o)", "Sub(o, #8)"),
        ("tensorflow", "ReduceMean(x, $[2])", "ReduceMean(x, $[1])"),
    ],
)
def test_what_is_nearly_a_norm_stays(name, old, new):
    proto = graph(CUBE, NORMS[name].replace(old, new))
    assert count(proto, "graph.norm") == 0
    assert_rewrites_keep_values(proto)


STEP = "s = Div(x, $1.4142135) e = Erf(s) p = Add(e, $1)"
GELUS = [
    "y = Gelu(x)",
    f"{STEP} m = Mul(x, p) y = Mul(m, $0.5)",
    f"{STEP} h = Mul($0.5, p) y = Mul(x, h)",
    "s = Mul(x, $0.70710678) e = Erf(s) p = Add($1, e) h = Mul(x, $0.5) y = Mul(h, p)",
]


def has_error_function(proto, **options):
    elementwise = [op for op in ops(proto, **options) if op.name == "graph.elementwise"]
    return any(op.function.data in ("erf", "erfc") for op in elementwise)


@pytest.mark.parametrize("body", GELUS)
def test_gelu_is_approximated_only_on_request(body):
    proto = graph("float[n] x", body)
    assert has_error_function(proto)
    assert not has_error_function(proto, enabled=("approximate-gelu",))
    feeds = {"x": np.float32([*np.linspace(-12, 12, 99), 1e30, -1e30, np.inf, np.nan])}
    [expected] = onnxruntime_outputs(graph("float[n] x", 'y = Gelu<approximate="tanh">(x)'), feeds)
    assert_same(compiled(proto, enabled=("approximate-gelu",)).run(feeds)["y"], expected)


ROTARY = """a = Slice(x, $[0], $[4], $[2]) b = Slice(x, $[4], $[8], $[2]) m = Neg(b)
    r = Concat<axis=2>(m, a) p = Mul(x, cos) q = Mul(r, sin) y = Add(p, q)"""
TABLES = f"{CUBE}, float[8, 8] cos, float[8, 8] sin"


@pytest.mark.parametrize("source", ["x = Identity(z)", "x = Transpose<perm=[1, 0, 2]>(z)"])
def test_a_rotary_embedding_is_one_kernel(source):
    proto = graph(TABLES.replace("[n, 8, 8] x", "[8, 8, 8] z"), f"{source} {ROTARY}")
    assert kernels(proto) == 1
    check(proto, feeds_for(proto))


@pytest.mark.parametrize(
    "changes",
    [
        {"$[2]": "$[1]", "axis=2": "axis=1"},
        {"$[4]": "$[3]"},
        {"Mul(x, cos)": "Mul(r, cos)"},
        {"$[4]": "$[3]", "p = Mul(x, cos)": "t = Concat<axis=2>(a, m) p = Mul(t, cos)"},
    ],
)
def test_other_concats_of_slices_keep_their_values(changes):
    body = ROTARY
    for old, new in changes.items():
        body = body.replace(old, new)
    assert_rewrites_keep_values(graph(TABLES, body))


PROJECTIONS = """a = MatMul(x, #8x8) q = Add(a, #8) b = MatMul(x, #8x8) k = Add(#8, b)
    c = MatMul(x, #8x24) v = Add(c, #24) y = Concat<axis=2>(q, k, v)"""


@pytest.mark.parametrize(
    ("old", "new", "matmuls"),
    [
        ("", "", 1),
        ("k = Add(#8, b)", "k = Add(#8x1, b)", 2),
        ("k = Add(#8, b)", "k = Identity(b)", 2),
        ("k = Add(#8, b)", "t = Add(#8, b) k = Relu(t)", 2),
        ("k = Add(#8, b)", "t = Add(#8, b) u = Transpose<perm=[0, 2, 1]>(t) k = Relu(u)", 2),
        ("b = MatMul(x, #8x8)", "b = MatMul(x, x)", 2),
        ("b = MatMul(x, #8x8)", "b = MatMul(#8x8, x)", 2),
        ("b = MatMul(x, #8x8)", "b = MatMul(q, #8x8)", 2),
    ],
)
def test_matmuls_of_one_input_merge_unless_one_would_lose_its_epilogue(old, new, matmuls):
    proto = graph(CUBE, PROJECTIONS.replace(old, new))
    assert count(proto, "graph.matmul") == matmuls
    assert_rewrites_keep_values(proto)


def large_constants(proto):
    constants = [op for op in ops(proto, "partitioned") if isinstance(op, program.ConstantOp)]
    return sum(op.array.size > 1000 for op in constants)


@pytest.mark.parametrize(("last", "copies"), [(0.0, 1), (-0.0, 2)])
def test_equal_weights_are_stored_once_even_in_two_branches(last, copies):
    a, b = random(200, 200), random(200, 200)
    a[-1, -2], b[-1, -2] = 0.0, last
    text = """(bool c, float[n, 200] x) => (float y) { y = If(c) <
        then_branch = t () => (float p) { p = MatMul(x, a) },
        else_branch = e () => (float q) { m = MatMul(x, b) q = Relu(m) }> }"""
    proto = model(text, a=a, b=b)
    assert large_constants(proto) == copies
    check(proto, *({"c": np.array(c), "x": random(3, 200) / 16} for c in (True, False)))


def loop(body):
    return model(
        f"""(int64 steps, float[n, 8] x, float[8, 8] w, int64[n] i, float[m, 8] z) => (float y) {{
            y = Loop(steps, , x) <body = b (int64 step, bool go, float[n, 8] h)
                => (bool on, float[n, 8] next) {{ on = Identity(go) {body} }}> }}"""
    )


def loop_feeds(steps, index=1, rows=3):
    arrays = {"x": random(3, 8), "w": random(8, 8), "z": random(rows, 8, seed=1)}
    return {"steps": np.array(steps), "i": np.full(3, index), **arrays}


def in_loop(proto, name):
    [repeated] = [op for op in ops(proto, "partitioned") if isinstance(op, program.WhileOp)]
    return sum(op.name == name for op in repeated.walk())


def test_fed_weights_are_packed_before_the_loop():
    proto = loop("t = Transpose(w) e = Tanh(t) p = MatMul(h, e) next = Tanh(p)")
    assert [in_loop(proto, f"graph.{name}") for name in ("pack", "elementwise")] == [0, 1]
    check(proto, loop_feeds(3), loop_feeds(0))


@pytest.mark.parametrize(
    ("body", "idle"),
    [
        ("g = Gather(w, i) next = Add(h, g)", loop_feeds(0, index=10**9)),
        ("s = Add(x, z) t = ReduceMax(s) next = Add(h, t)", loop_feeds(0, rows=2)),
        ("q = Div(i, i) c = Cast<to=1>(q) t = ReduceMax(c) next = Add(h, t)", loop_feeds(0, 0)),
        ("c = Cast<to=1>(step) e = Mul(w, c) next = MatMul(h, e)", loop_feeds(0)),
    ],
)
def test_what_may_fail_or_change_stays_in_the_loop(body, idle):
    library, feeds = compiled(loop(body)), loop_feeds(3)
    assert_same(library.run(idle)["y"], idle["x"])
    assert_same(library.run(feeds)["y"], onnxruntime_outputs(loop(body), feeds)[0])
