"""Sizes that are zero, one or other than declared, and the axes and indices that go with them."""

import numpy as np

from tests.cases.sessions import assert_runs, relu, softmax, standardized
from tests.models import model, random

LOWEST, HIGHEST = -(2**63), 2**63 - 1


def test_a_cache_grows_from_nothing():
    proto = model("""(float[1, 2, n, 3] past, float[1, 2, 1, 3] new) => (float all, int64 length) {
        all = Concat<axis=2>(past, new)  length = Shape<start=2, end=3>(all) }""")
    cache = random(1, 2, 3, 3)
    feeds = [{"past": cache[:, :, :n], "new": cache[:, :, n : n + 1]} for n in range(3)]
    outputs = [{"all": cache[:, :, :n], "length": [n]} for n in (1, 2, 3)]
    assert_runs(proto, *zip(feeds, outputs, strict=True))


def test_either_dynamic_size_may_turn_out_to_be_one():
    proto = model("""(float[m, i] a, float[n, j] b) => (float y, float pick, int64 shape) {
        s = Add(a, b)  y = Relu(s)  g = Greater(a, b)  pick = Where(g, a, b)  shape = Shape(s) }""")

    def run(left, right):
        a, b = random(*left), random(*right, seed=1)
        return {"a": a, "b": b}, {
            "y": relu(a + b),
            "pick": np.maximum(a, b),
            "shape": (a + b).shape,
        }

    pairs = [((3, 19), (3, 19)), ((1, 19), (3, 19)), ((3, 1), (1, 19)), ((0, 4), (1, 4))]
    assert_runs(proto, *(run(*pair) for pair in pairs), *(run(*pair[::-1]) for pair in pairs))


def test_no_rows_in_give_no_rows_out():
    w, v = random(4, 3), random(4)
    proto = model(
        """(float[n, 4] x) => (float p, float d, float normal) {
        m = MatMul(x, w)  p = Softmax(m)  d = MatMul(x, v)  normal = LayerNormalization(x, v) }""",
        w=w,
        v=v,
    )
    runs = [
        ({"x": x}, {"p": softmax(x @ w), "d": x @ v, "normal": standardized(x) * v})
        for x in (random(0, 4), random(2, 4), random(0, 4))
    ]
    assert_runs(proto, *runs)


def test_a_product_over_nothing_is_zero_even_after_another_run():
    c = random(4)
    proto = model(
        """(float[3, k] a, float[k, 4] b) => (float y, float z) {
        y = MatMul(a, b)  z = Gemm(a, b, c) }""",
        c=c,
    )
    operands = [(random(3, k), random(k, 4)) for k in (2, 0)]
    assert_runs(proto, *(({"a": a, "b": b}, {"y": a @ b, "z": a @ b + c}) for a, b in operands))


def test_one_name_may_stand_for_two_sizes():
    proto = model("""(float[n, 3] a, float[n, 3] b) => (float y, int64 shape) {
        top = ReduceMax(a)  r = Neg(b)  y = Add(r, top)  shape = Shape(r) }""")
    operands = [(random(m, 3), random(n, 3, seed=1)) for m, n in ((2, 2), (2, 5), (5, 2))]
    runs = [({"a": a, "b": b}, {"y": a.max() - b, "shape": b.shape}) for a, b in operands]
    assert_runs(proto, *runs)


def test_stale_annotations_are_not_believed():
    proto = model("""(float[n, 3] x) => (float[1, 3] y, int64[2] shape) <float[1, 3] r> {
        r = Relu(x)  shape = Shape(r)  y = Neg(r) }""")
    runs = [({"x": x}, {"y": -relu(x), "shape": x.shape}) for x in (random(1, 3), random(4, 3))]
    assert_runs(proto, *runs)


def test_a_fed_shape_means_what_a_constant_one_does():
    proto = model(
        """(float[2, 3, 4] x, int64[2] shape) => (float y) {
        r = Reshape(x, shape)  y = ReduceSum<keepdims=0>(r, last) }""",
        last=[1],
    )
    x, rows = random(2, 3, 4), {(-1, 4): 6, (0, -1): 2, (8, 0): 8, (24, 1): 24}
    runs = [
        ({"x": x, "shape": np.int64(shape)}, {"y": x.reshape(count, -1).sum(1)})
        for shape, count in rows.items()
    ]
    assert_runs(proto, *runs)


def test_a_zero_in_a_reshape_refers_to_that_nodes_own_input(expect):
    x = random(2, 3, 4)
    expect(
        """a = Reshape(x, first)  copied = Reshape(a, second)
        b = Reshape(empty, third)  literal = Reshape<allowzero=1>(b, fourth)""",
        {"x": x, "empty": random(0, 4, 3)},
        {"copied": x.reshape(6, 2, 2), "literal": np.zeros((5, 0, 0))},
        first=[6, 4],
        second=[0, 2, -1],
        third=[2, 6, -1],
        fourth=[5, 0, 0],
    )


def test_a_scalar_has_rank_zero(expect):
    expect(
        """shape = Shape(s)  size = Size(s)  twice = Add(s, s)  sum = ReduceSum(s)
        up = Unsqueeze(s, first)  back = Reshape(up, none)  dot = MatMul(v, v)""",
        {"s": np.float32(2.5), "v": np.float32([1, 2, 3])},
        {"shape": np.int64([]), "size": 1, "twice": 5.0, "sum": 2.5, "up": [2.5]}
        | {"back": 2.5, "dot": 14.0},
        first=[0],
        none=np.int64([]),
    )


def test_no_axes_mean_all_unless_they_are_said_to_mean_none(expect):
    x = random(2, 3)
    expect(
        """absent = ReduceSum<noop_with_empty_axes=1>(x)
        empty = ReduceSum<noop_with_empty_axes=1>(x, none)
        squares = ReduceSumSquare<noop_with_empty_axes=1>(x)
        total = ReduceSum<keepdims=0>(x, none)  top = ReduceMax(x)""",
        {"x": x},
        {"absent": x, "empty": x, "squares": x * x, "total": x.sum(), "top": [[x.max()]]},
        none=np.int64([]),
    )


def test_softmax_before_opset_13_covers_all_axes_from_its_own(expect):
    x = random(2, 3, 4)
    p = softmax(x, (1, 2))
    expect("p = Softmax(x)  logs = LogSoftmax(x)", {"x": x}, {"p": p, "logs": np.log(p)}, opset=11)


def test_negative_indices_count_from_the_end(expect):
    x, i = random(4, 3), np.int64([[-1, 0], [2, -4]])
    each = np.arange(12).reshape(4, 3) % 5 - 3
    expect(
        """rows = Gather(x, i)  column = Gather<axis=1>(x, scalar)
        picked = GatherElements<axis=1>(x, each)  points = GatherND(x, pairs)""",
        {"x": x, "i": i, "scalar": np.int32(-2), "each": each, "pairs": np.int64([[-1, -3]])},
        {"rows": x[i], "column": x[:, 1], "picked": np.take_along_axis(x, each, 1)}
        | {"points": [x[3, 0]]},
    )


def test_a_negative_step_walks_back_from_the_start(expect):
    x = random(3, 8)
    walks = {
        (6, 1, -1): [6, 5, 4, 3, 2],
        (7, 0, -3): [7, 4, 1],
        (-1, LOWEST, -1): [7, 6, 5, 4, 3, 2, 1, 0],
        (HIGHEST, -100, -2): [7, 5, 3, 1],
        (5, LOWEST, LOWEST): [5],
        (2, 6, -1): [],
        (5, -1, -1): [],
        (3, 3, -1): [],
    }
    nodes, outputs, bounds = "", {}, {}
    for i, ((start, end, step), columns) in enumerate(walks.items()):
        nodes += f" y{i} = Slice(x, start{i}, end{i}, last, step{i})"
        bounds |= {f"start{i}": [start], f"end{i}": [end], f"step{i}": [step]}
        outputs[f"y{i}"] = x[:, columns]
    expect(nodes, {"x": x}, outputs, last=[-1], **bounds)
