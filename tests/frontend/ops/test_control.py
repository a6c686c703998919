import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxcc
from tests.models import (
    assert_same,
    check,
    compiled,
    model,
    ops_of,
    random,
    reference_outputs,
)

TRUE, FALSE = np.array(True), np.array(False)
ONE, ZERO = np.array([1]), np.array([0])


def test_branches_capture_outer_values_and_differ_in_size():
    proto = model("""(bool c, bool d, float[n, 3] x) => (float y) {
        only_inside = Neg(x)
        y = If(c) <
            then_branch = t () => (float r) { r = Concat <axis = 0> (x, only_inside) },
            else_branch = e () => (float r) {
                r = If(d) <
                    then_branch = a () => (float s) { s = Relu(only_inside) },
                    else_branch = b () => (float s) { s = Identity(x) }>
            }>
    }""")
    flags = [(c, d) for c in (TRUE, FALSE) for d in (TRUE, FALSE)]
    feeds = ({"c": c, "d": d, "x": random(n, 3)} for c, d in flags for n in (0, 2))
    check(proto, *feeds, oracle=reference_outputs)


SQUEEZE_IF_ONE = """(float[{size}, 3] x) => (float y) {{
    rows = Shape <end = 1> (x)
    is_one = Equal(rows, one)
    y = If(is_one) <
        then_branch = t () => (float r) {{ r = Squeeze(x, zero) }},
        else_branch = e () => (float r) {{ r = Identity(x) }}>
}}"""


@pytest.mark.parametrize("size", [1, 2])
def test_a_known_condition_leaves_one_branch(size):
    proto = model(SQUEEZE_IF_ONE.format(size=size), one=ONE, zero=ZERO)
    assert not ops_of(proto, "graph", "graph.if")
    x = random(size, 3)
    check(proto, {"x": x}, oracle=lambda *_: [x.squeeze()])


def test_a_branch_that_cannot_run_fails_only_when_taken():
    library = compiled(
        model(
            """(bool c, float[2, 3] x) => (float y) {
                y = If(c) <
                    then_branch = t () => (float r) { r = Squeeze(x, zero) },
                    else_branch = e () => (float r) { r = Neg(x) }>
            }""",
            zero=ZERO,
        )
    )
    assert_same(library.run({"c": FALSE, "x": random(2, 3)})["y"], -random(2, 3))
    with pytest.raises(onnxcc.RunError, match=r"Squeeze.*size 2"):
        library.run({"c": TRUE, "x": random(2, 3)})


def test_carried_values_change_at_once_and_may_grow():
    proto = model("""(int64 steps, float[n] a, float[n] b) =>
        (float p, float q, float grown, float history) {
        p, q, grown, history = Loop(steps, , a, b, a) <body = g (
            int64 i, bool go, float[?] x, float[?] y, float[?] all) =>
            (bool again, float[?] y2, float[?] sum, float[?] more, float[?] seen) {
            again = Identity(go)
            y2 = Identity(y)
            sum = Add(x, y)
            more = Concat <axis = 0> (all, sum)
            seen = Identity(x)
        }>
    }""")
    sizes = [(1, 3), (5, 3), (2, 1), (3, 0)]
    check(
        proto, *({"steps": np.array(k), "a": random(n), "b": random(n, seed=1)} for k, n in sizes)
    )


def test_nested_loops_end_on_their_conditions():
    proto = model(
        """(float x) => (float y, int64 counts) {
        start = Less(x, limit)
        y, counts = Loop(, start, x) <body = outer (int64 i, bool go, float v) =>
            (bool again, float w, int64 count) {
            w = Loop(i, , v) <body = inner (int64 j, bool on, float u) => (bool still, float z) {
                still = Identity(on)
                z = Add(u, x)
            }>
            again = Less(w, limit)
            count = Identity(i)
        }>
    }""",
        limit=np.float32(50),
    )
    check(proto, *({"x": np.array(x, np.float32)} for x in (1, 7.5, 60)))


def test_stacked_values_must_keep_their_shape():
    library = compiled(
        model(
            """(int64 steps, int64 growth, float[9] x) => (float rows) {
            rows = Loop(steps, ) <body = g (int64 i, bool go) => (bool again, float[?] row) {
                again = Identity(go)
                extra = Mul(i, growth)
                end = Add(extra, one)
                row = Slice(x, zero, end)
            }>
        }""",
            zero=ZERO,
            one=ONE,
        )
    )
    x = random(9)
    rows = library.run({"steps": np.array(3), "growth": np.array(0), "x": x})["rows"]
    assert_same(rows, np.tile(x[:1], (3, 1)))
    with pytest.raises(onnxcc.RunError, match="changes shape"):
        library.run({"steps": np.array(3), "growth": np.array(1), "x": x})


@settings(max_examples=8)
@given(
    axis=st.integers(-2, 1), out_axis=st.integers(-2, 1), flips=st.tuples(*[st.integers(0, 1)] * 2)
)
def test_scan_along_any_axis_in_either_direction(axis, out_axis, flips):
    proto = model(f"""(float[n] first, float[a, b] x) => (float last, float sums) {{
        last, sums = Scan(first, x) <
            num_scan_inputs = 1, scan_input_axes = [{axis}], scan_output_axes = [{out_axis}],
            scan_input_directions = [{flips[0]}], scan_output_directions = [{flips[1]}],
            body = g (float[?] total, float[?] row) => (float[?] next, float[?] out) {{
                next = Add(total, row)
                out = Identity(next)
            }}>
    }}""")

    def oracle(_, feed):
        rows = np.moveaxis(feed["x"], axis, 0)[:: -1 if flips[0] else 1]
        sums = feed["first"] + np.cumsum(rows, 0)
        return [sums[-1], np.moveaxis(sums[:: -1 if flips[1] else 1], 0, out_axis)]

    shapes = [(3, 4), (1, 1), (0, 2) if axis % 2 else (2, 0)]
    feeds = [{"first": random(shape[1 - axis % 2]), "x": random(*shape)} for shape in shapes]
    check(proto, *feeds, oracle=oracle)


def test_scan_of_no_steps_keeps_the_other_sizes():
    proto = model("""(float[3] first, float[n, 3] x) => (float last, float sums) {
        last, sums = Scan(first, x) <num_scan_inputs = 1,
            body = g (float[3] total, float[3] row) => (float[3] next, float[3] out) {
                next = Add(total, row)
                out = Neg(next)
            }>
    }""")
    feed = {"first": random(3), "x": random(0, 3)}
    check(proto, feed, oracle=lambda *_: [feed["first"], feed["x"]])


def test_scan_of_opset_8_pads_short_sequences():
    proto = model(
        """(int64[b] lengths, float[b, 2] first, float[b, n, 2] x) => (float last, float sums) {
        last, sums = Scan(lengths, first, x) <num_scan_inputs = 1, directions = [1],
            body = g (float[2] total, float[2] row) => (float[2] next, float[2] out) {
                next = Add(total, row)
                out = Identity(next)
            }>
    }""",
        opset=8,
    )
    check(proto, {"lengths": np.array([3, 1]), "first": random(2, 2), "x": random(2, 3, 2)})
