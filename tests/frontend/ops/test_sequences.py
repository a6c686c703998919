import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxcc
from tests.models import check, compiled, model, ops_of, random


def test_a_sequence_of_known_length_leaves_no_trace():
    proto = model(
        """(float[n, 3] x) => (float y) {
        columns = SplitToSequence <axis = 1, keepdims = 0> (x)
        y = SequenceAt(columns, last)
    }""",
        last=np.array(-1),
    )
    assert not ops_of(proto, "graph", "graph.concat")
    check(proto, {"x": random(4, 3)})


EDITED = """(float[a, 2] x, float[b, 2] y, int64 put, int64 drop, int64 take) =>
    (float item, float joined, int64 count) {
    two = SequenceConstruct(x, y)
    negated = Neg(x)
    three = SequenceInsert(two, negated, put)
    four = SequenceInsert(three, y)
    rest = SequenceErase(four, drop)
    item = SequenceAt(rest, take)
    joined = ConcatFromSequence <axis = 0> (rest)
    count = SequenceLength(rest)
}"""


def edits(a, b, put, drop, take):
    places = {"put": put, "drop": drop, "take": take}
    return {"x": random(a, 2), "y": random(b, 2, seed=1)} | {
        k: np.array(v) for k, v in places.items()
    }


@settings(max_examples=2)
@given(
    st.lists(
        st.tuples(
            *[st.integers(0, 3)] * 2, st.integers(-2, 2), st.integers(-4, 3), st.integers(-3, 2)
        ),
        min_size=20,
        max_size=20,
    )
)
def test_edits_at_positions_fed_at_run_time(choices):
    check(model(EDITED), *(edits(*choice) for choice in choices))


def test_a_position_out_of_range_is_an_error():
    with pytest.raises(onnxcc.RunError, match=r"SequenceAt.*position 3.*length 3"):
        compiled(model(EDITED)).run(edits(1, 2, 0, 0, 3))


def test_a_loop_builds_a_sequence_that_is_mapped_and_stacked():
    proto = model("""(int64 steps, float[n] x) => (float y) {
        none = SequenceEmpty()
        all = Loop(steps, , none) <body = g (int64 i, bool go, seq(float[?]) s) =>
            (bool again, seq(float[?]) longer) {
            again = Identity(go)
            factor = Cast <to = 1> (i)
            item = Mul(x, factor)
            longer = SequenceInsert(s, item)
        }>
        mapped = SequenceMap(all, x) <body = f (float[?] a, float[?] b) => (float[?] c) {
            c = Sub(a, b)
        }>
        y = ConcatFromSequence <axis = -1, new_axis = 1> (mapped)
    }""")
    check(proto, *({"steps": np.array(k), "x": random(n)} for k, n in [(1, 1), (4, 3)]))


@pytest.mark.parametrize(
    ("declared", "splits"), [("int64", [1, 2, 9]), ("int64[k]", [[5], [2, 0, 3]])], ids=str
)
def test_splits_fed_at_run_time(declared, splits):
    proto = model(
        f"""(float[2, n] x, {declared} split) => (float last, int64 count) {{
        parts = SplitToSequence <axis = 1> (x, split)
        last = SequenceAt(parts, end)
        count = SequenceLength(parts)
    }}""",
        end=np.array(-1),
    )
    check(proto, *({"x": random(2, 5), "split": np.array(split)} for split in splits))


def test_an_optional_passes_through_a_branch():
    proto = model("""(bool c, float[n] x) => (bool has, float y) {
        maybe = If(c) <
            then_branch = t () => (optional(float[?]) r) { r = Optional(x) },
            else_branch = e () => (optional(float[?]) r) {
                r = Optional <type: type_proto = float[?]> ()
            }>
        has = OptionalHasElement(maybe)
        y = If(has) <
            then_branch = a () => (float[?] s) { s = OptionalGetElement(maybe) },
            else_branch = b () => (float[?] s) { s = Neg(x) }>
    }""")
    check(proto, *({"c": np.array(c), "x": random(3)} for c in (True, False)))


def test_a_sequence_of_unknown_length_is_joined_along_any_axis_and_read_from_its_end():
    proto = model("""(float[n, m] x, int64[k] parts) => (float rows, float columns, float last) {
        s = SplitToSequence(x, parts)
        rows = ConcatFromSequence <axis = 0> (s)
        t = SequenceMap(s) <body = b (float[p, m] a) => (float b) { b = Transpose(a) }>
        columns = ConcatFromSequence <axis = 1> (t)
        end = Constant <value_int = -1> ()
        last = SequenceAt(s, end)
    }""")
    check(proto, *({"x": random(6, 3), "parts": np.array(p)} for p in ([1, 0, 3, 2], [6], [6, 0])))


@pytest.mark.parametrize("attributes", ["axis = 0", "axis = 1, new_axis = 1"])
def test_items_whose_other_sizes_differ_are_not_joined(attributes):
    library = compiled(
        model(f"""(float[2, m] x, int64[k] parts) => (float y) {{
            s = SplitToSequence <axis = 1> (x, parts)
            y = ConcatFromSequence <{attributes}> (s)
        }}""")
    )
    with pytest.raises(onnxcc.RunError, match=r"ConcatFromSequence.*a size of [13] must be 2"):
        library.run({"x": random(2, 6), "parts": np.array([2, 1, 3])})
