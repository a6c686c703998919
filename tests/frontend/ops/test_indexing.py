"""Operators that rearrange, pad, gather and scatter, with sizes and positions from the run."""

import hypothesis
import numpy as np
import onnx
import pytest
from hypothesis import strategies as st

from onnxcc.dialects.attributes import shape_of
from onnxcc.errors import CompileError, RunError
from tests.frontend.test_operators import feeds, graph
from tests.models import assert_same, check, compiled, lowered, model, random, reference_outputs

SIZES = st.integers(0, 4)


def indices(size, *shape):
    return np.random.default_rng(shape).integers(-size, size, shape)


def test_pads_that_are_fed():
    modes = ("constant", "edge", "reflect", "wrap")
    nodes = (f'Pad<mode = "{mode}">(x, pads)' for mode in modes)
    library = compiled(graph("float[n, m] x, int64[4] pads", *nodes))

    @hypothesis.given(
        st.tuples(st.integers(1, 4), st.integers(1, 11)),
        st.lists(st.integers(-2, 12), min_size=4, max_size=4),
    )
    def agrees(shape, pads):
        x, margins = random(*shape), np.reshape(pads, (2, 2)).T
        (top, bottom), (left, right) = np.maximum(-margins, 0)
        kept = x[top:, left:][: -bottom or None, : -right or None]
        hypothesis.assume(kept.size)
        results = library.run({"x": x, "pads": np.int64(pads)}).values()
        for got, mode in zip(results, modes, strict=True):
            assert_same(got, np.pad(kept, np.maximum(margins, 0), mode))

    agrees()
    with pytest.raises(RunError, match="empty axis"):
        library.run({"x": random(0, 2), "pads": np.int64([1, 0, 0, 0])})
    with pytest.raises(RunError, match="Pad"):
        library.run({"x": random(2, 2), "pads": np.int64([-3, 0, 0, 0])})


def test_attributes_of_early_opsets():
    proto = graph(
        "float[n, 6] x",
        "Pad<pads = [1, -1, 0, 2], value = 1.5>(x)",
        "a, b = Split<axis = 1, split = [2, 4]>(x); Identity(b)",
        "c, d = Split<axis = 1>(x); Identity(d)",
        "e, f = TopK<k = 2>(x); Identity(e)",
        opset=9,
    )
    check(proto, *feeds([3, 6], [1, 6]))


def test_views():
    proto = graph(
        "float[n, 8, h, w] x",
        "Tile(x, repeats)",
        "DepthToSpace<blocksize = 2>(x)",
        'DepthToSpace<blocksize = 2, mode = "CRD">(x)',
        "SpaceToDepth<blocksize = 2>(x)",
        "a, b = Split<axis = 3, num_outputs = 2>(x); Sub(b, a)",
        "Trilu<upper = 0>(x, k)",
        repeats=[2, 1, 1, 3],
        k=-1,
    )
    check(proto, *feeds([2, 8, 4, 6], [1, 8, 2, 2], [0, 8, 2, 4]))


def test_fed_splits_and_repeats():
    inputs = "float[n, m] x, int64[2] parts, int64[2] repeats"
    library = compiled(graph(inputs, "a, b = Split(x, parts); Tile(b, repeats)"))

    @hypothesis.given(SIZES, SIZES, SIZES, st.tuples(SIZES, SIZES))
    def agrees(first, second, columns, repeats):
        x = random(first + second, columns)
        feed = {"x": x, "parts": np.int64([first, second]), "repeats": np.int64(repeats)}
        assert_same(library.run(feed)["y0"], np.tile(x[first:], repeats))

    agrees()
    for parts in ([2, 2], [4, -1]):
        with pytest.raises(RunError, match="Split"):
            library.run({"x": random(3, 1), "parts": np.int64(parts), "repeats": np.int64([1, 1])})


def test_gathers_and_scatters():
    proto = graph(
        "float[n, m, k] x, int64[n, p, q] i, int64[n, p, 2] j",
        "e = GatherElements<axis = 1>(x, i); Identity(e)",
        'ScatterElements<axis = 1, reduction = "add">(x, i, e)',
        "GatherND<batch_dims = 1>(x, j)",
        "g = GatherND(x, j); Identity(g)",
        'ScatterND<reduction = "mul">(x, j, g)',
    )

    def feed(n, m, k, p, q):
        j = indices(min(n, m, k), n, p, 2)
        return {"x": random(n, m, k), "i": indices(m, n, p, q), "j": j}

    check(proto, feed(3, 4, 11, 5, 9), feed(1, 1, 1, 1, 1), feed(2, 2, 2, 0, 2))
    library, good = compiled(proto), feed(2, 2, 2, 2, 2)
    for name in "ij":
        with pytest.raises(RunError, match="index 2 is out of range"):
            library.run(good | {name: np.full((2, 2, 2), 2)})
    with pytest.raises(RunError, match="3 indices exceed an axis of size 2"):
        library.run(feed(2, 2, 2, 2, 3))


@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_writes_to_a_cache(mode):
    inputs = "float[n, 2, m, 3] x, float[n, 2, k, 3] new, int64[n] at"
    proto = graph(inputs, f'TensorScatter<mode = "{mode}">(x, new, at)', opset=24)

    def feed(room, count, *at):
        x, new = random(len(at), 2, room, 3), random(len(at), 2, count, 3, seed=1)
        return {"x": x, "new": new, "at": np.int64(at)}

    fitting = feed(5, 2, 0, 3, 1), feed(1, 1, 0), feed(3, 0, 2), feed(3, 1)
    check(proto, *fitting, oracle=reference_outputs)
    if mode == "circular":
        check(proto, feed(5, 3, 4, 13, -1), oracle=reference_outputs)
    else:
        with pytest.raises(RunError, match="cannot write 3 entries at 4 in a cache of 5"):
            compiled(proto).run(feed(5, 3, 4))


def test_reversed_sequences():
    proto = graph("float[t, n, 2] x, int64[n] lengths", "ReverseSequence(x, lengths)")
    x = random(4, 3, 2)
    check(proto, {"x": x, "lengths": np.int64([4, 1, 3])})
    with pytest.raises(RunError, match="a length of 5 is out of range for 4 steps"):
        compiled(proto).run({"x": x, "lengths": np.int64([1, 5, 0])})


def test_ranges_that_are_fed():
    library = compiled(graph("int64 a, int64 b, int64 c", "Range(a, b, c)", gives="int64"))

    def run(*bounds):
        return library.run(dict(zip("abc", map(np.array, bounds), strict=True)))["y0"].tolist()

    @hypothesis.given(st.integers(-9, 9), st.integers(-9, 9), st.integers(-4, 4).filter(bool))
    @hypothesis.example(-(2**63), 2**63 - 1, 2**62)
    def agrees(start, limit, delta):
        assert run(start, limit, delta) == list(range(start, limit, delta))

    agrees()
    with pytest.raises(RunError, match="delta must not be zero"):
        run(0, 1, 0)
    with pytest.raises(RunError, match="too long"):
        run(0, 2**40, 1)


def test_float_ranges():
    proto = graph("float a, float b, float c", "Range(a, b, c)")
    bounds = [(0, 0.3, 0.1), (0, 1, 0.1), (2, -1, -0.75), (1, 0, 1)]
    check(proto, *({k: np.array(v, "f") for k, v in zip("abc", b, strict=True)} for b in bounds))


@pytest.mark.parametrize(("opset", "last"), [(9, [0, 0, 0]), (11, [0, 0, 1])])
def test_one_hot_counts_from_the_end_since_opset_11(opset, last):
    proto = graph("int64[n] x", "OneHot(x, d, v)", opset=opset, d=3, v=np.float32([0, 1]))
    got = compiled(proto).run({"x": np.int64([1, 3, -1])})["y0"]
    assert got.tolist() == [[0, 1, 0], [0, 0, 0], last]


@pytest.mark.parametrize(
    ("nodes", "shape"),
    [
        ("a, b = Split<num_outputs = 2>(s) t = Concat<axis = 0>(b, a)", "m, n"),
        ("t = Tile(s, twice)", "n, m, n, m"),
        ("t = Pad(s, pads, two)", "2, n"),
        ('t = Pad<mode = "edge">(s, pads)', "n, n"),
        ("t = GatherElements(s, swap)", "m, n"),
        ("t = GatherND(s, column)", "m, n"),
        ("t = ScatterND(swap, column, s)", "m, n"),
        ("t = ScatterElements(s, swap, s)", "m, n"),
        ("t = Mod(s, twice)", "mod(n, 2), mod(m, 2)"),
        ("n = Gather(s, zero) e = Add(n, two) t = Range(n, e, one)", "n, n + 1"),
        ("n = Gather(s, zero) r = Range(zero, n, one) t = Shape(r)", "n"),
    ],
)
def test_sizes_stay_symbolic(nodes, shape):
    numbers = {"zero": 0, "one": 1, "two": 2, "twice": [2], "pads": [1, -1], "swap": [1, 0]}
    text = f"(float[n, m] x) => (float y) {{ s = Shape(x) {nodes} y = ConstantOfShape(t) }}"
    output = lowered(model(text, column=[[1], [0]], **numbers), "graph").ops.last
    assert str(list(shape_of(output.value))) == f"[{shape}]"


def test_packed_codes_come_back_at_any_size():
    nodes = "p = Pack<bits = 3>(x); Identity(p)", "Unpack<bits = 3>(p, count)"
    proto = graph("uint8[n, m] x, int64 count", *nodes, gives="uint8", opset=29)
    inputs = (
        indices(4, *shape).astype(np.uint8) % 8 for shape in ((2, 11), (1, 1), (2, 0), (0, 3))
    )
    cases = ({"x": x, "count": np.array(x.shape[1])} for x in inputs)
    check(proto, *cases, oracle=reference_outputs)


def test_a_sparse_constant():
    proto = graph("float[3] x", "c = Constant<value_int = 0>(); Add(x, c)")
    values, places = map(onnx.numpy_helper.from_array, (np.float32([5]), np.int64([1])))
    sparse = onnx.helper.make_sparse_tensor(values, places, [3])
    proto.graph.node[0].attribute[0].CopyFrom(onnx.helper.make_attribute("sparse_value", sparse))
    assert compiled(proto).run({"x": np.ones(3, np.float32)})["y0"].tolist() == [1, 6, 1]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("Pad(x, pair)", "2 axes take 4 pads, not 2"),
        ('Pad<mode = "mirror">(x, pair, , first)', "no mode 'mirror'"),
        ("Tile(x, first)", "1 repeats do not fit rank 2"),
        ("a, b = Split<axis = 1>(x); Neg(a)", "parts of 2 in all do not make up 3"),
        ("Split(x, pair)", "1 outputs for 2 parts"),
        ("DepthToSpace<blocksize = 2>(x)", "rank 4, not 2"),
        ("GatherElements(x, pair)", "indices have rank 1"),
        ("GatherND(x, x)", "indices must be integers"),
        ("GatherND<batch_dims = 1>(x, pair)", "2 coordinates are too many for 1 axes"),
        ("ScatterND(x, pair, x)", r"the shape \[2, 3\] must be \[\]"),
        ("Trilu(pair)", "takes a matrix"),
    ],
)
def test_refusals(expression, message):
    with pytest.raises(CompileError, match=message):
        lowered(graph("float[2, 3] x", expression, pair=[1, 1], first=[0]), "graph")
