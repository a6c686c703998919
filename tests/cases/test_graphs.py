"""Names, ports, scopes, and what one run must not leave behind for the next."""

import numpy as np
from onnx import TensorProto
from onnx.helper import make_node, make_tensor_value_info

from tests.cases.sessions import assert_runs, relu
from tests.models import model, random


def test_equal_values_under_several_names_and_one_name_twice():
    proto = model("""(float[3, 4] x) => (float a, float b, float c, float a, float x) {
        a = Relu(x)  b = Relu(x)  c = Identity(a) }""")
    x = random(3, 4)
    assert_runs(proto, ({"x": x}, dict.fromkeys("abc", relu(x)) | {"x": x}))


def test_an_initializer_and_a_folded_constant_are_outputs():
    b = random(4)
    proto = model(
        """(float[3, 4] x) => (float y, float b, float folded) {
        folded = Neg(b)  y = Add(x, folded) }""",
        b=b,
    )
    feeds = random(3, 4), random(3, 4, seed=1)
    assert_runs(proto, *(({"x": x}, {"y": x - b, "b": b, "folded": -b}) for x in feeds))


def test_an_initializer_that_is_an_input_is_only_a_default():
    x, w, other = random(3, 4), random(4, 4), random(4, 4, seed=1)
    proto = model(
        "(float[3, 4] x, float[4, 4] w) => (float y) { t = Transpose(w)  y = MatMul(x, t) }", w=w
    )
    default = {"x": x}, {"y": x @ w.T}
    assert_runs(proto, default, ({"x": x, "w": other}, {"y": x @ other.T}), default)


def test_names_are_opaque():
    inputs = ["in:0", "in_0", "in.0", "0", "/block 1/Add_output_0", "a\\b\nc"]
    outputs = ["int", 'größe "%1"', "Y*/", "y*/", "{}"]
    proto = model("() => () {}")
    for ports, names in ((proto.graph.input, inputs), (proto.graph.output, outputs)):
        ports.extend(make_tensor_value_info(name, TensorProto.FLOAT, [3]) for name in names)
    values, expected = random(6, 3), {}
    for i, name in enumerate(outputs):
        proto.graph.node.append(make_node("Sub", inputs[i : i + 2], [name], name=name))
        expected[name] = values[i] - values[i + 1]
    assert_runs(proto, (dict(zip(inputs, values, strict=True)), expected))


def test_nested_branches_read_values_that_nothing_else_does():
    proto = model(
        """(float[3] x, bool p, bool q) => (float y, float top) {
        alias = Identity(x)  negated = Neg(x)  top = Relu(negated)
        y = If(p) <
            then_branch = outer () => (float inner) { inner = If(q) <
                then_branch = a () => (float r) { t = Mul(alias, k)  r = Neg(t) },
                else_branch = b () => (float r) { t = Add(negated, k)  r = Neg(t) }> },
            else_branch = c () => (float r) { r = Identity(alias) }> }""",
        k=np.float32(3),
    )
    x = random(3)
    answers = {(True, True): -3 * x, (True, False): x - 3, (False, True): x}
    runs = [
        ({"x": x, "p": np.array(p), "q": np.array(q)}, {"y": y, "top": relu(-x)})
        for (p, q), y in answers.items()
    ]
    assert_runs(proto, *runs)


def test_carried_values_all_change_at_the_end_of_a_step():
    proto = model(
        """(int64 n, float[1] a, float[1] b) => (float p, float q, float seen, int64 steps) {
        p, q, seen, steps = Loop(n, go, a, b) <body = fibonacci
            (int64 i, bool c, float[1] u, float[1] v)
            => (bool on, float[1] next_u, float[1] next_v, float[1] old, int64 step) {
            on = Identity(c)  next_u = Identity(v)  next_v = Add(u, v)
            old = Identity(u)  step = Identity(i) }> }""",
        go=True,
    )
    series = np.float32([1, 2, 3, 5, 8, 13, 21])[:, None]
    runs = [
        (
            {"n": np.array(n), "a": series[0], "b": series[1]},
            {"p": series[n], "q": series[n + 1], "seen": series[:n], "steps": np.arange(n)},
        )
        for n in (4, 1, 0, 5)
    ]
    assert_runs(proto, *runs)


def test_every_repeated_update_is_added_to_a_fresh_copy():
    base = random(4, 2)
    proto = model(
        """(int64[n, 1] i, float[n, 2] u) => (float y) {
        y = ScatterND<reduction="add">(base, i, u) }""",
        base=base,
    )

    def run(count):
        i, u = np.arange(count)[:, None] % 3, np.ones((count, 2), np.float32)
        return {"i": i, "u": u}, {"y": base + np.bincount(i[:, 0], minlength=4)[:, None]}

    assert_runs(proto, run(300), run(3000), run(0))
