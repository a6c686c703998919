"""Sequences and optionals as inputs and outputs."""

import gc
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import onnxcc
from onnxcc.cli.run import run_model
from onnxcc.dialects import module as modules
from onnxcc.dialects.evaluator.modules import evaluate
from tests.models import assert_same, lowered, model, random
from tests.runtime.programs import build_c, output_of

APPEND = model(
    """(seq(int16[]) items, optional(int16[2]) extra)
        => (seq(int16[]) longer, optional(int16[2]) echo) {
        given = OptionalHasElement(extra)
        longer = If(given) <
            then_branch = t () => (seq(int16[]) a) {
                item = OptionalGetElement(extra)
                a = SequenceInsert(items, item)
            },
            else_branch = e () => (seq(int16[]) b) { b = Identity(items) }>
        echo = Identity(extra)
    }"""
)
SHAPES = array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3)


def assert_same_value(got, expected):
    if isinstance(expected, list):
        assert isinstance(got, list)
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif expected is None:
        assert got is None
    else:
        assert_same(got, expected)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("sequences") / "model.so"


@pytest.fixture(scope="module")
def append(path):
    return onnxcc.compile(APPEND, path)


@pytest.fixture(scope="module")
def evaluated():
    """A function, since Hypothesis would take minutes to print the module after a failure."""
    module = lowered(APPEND, "graph")
    text = modules.to_text(module)
    assert modules.to_text(modules.parse(text)) == text
    return lambda feeds: evaluate(module, feeds)


@settings(max_examples=40)
@given(st.lists(arrays(np.int16, SHAPES), max_size=5), st.none() | arrays(np.int16, 2))
def test_items_of_any_shapes_pass_through(append, evaluated, items, extra):
    feeds = {"items": items, "extra": extra}
    for outputs in (append.run(feeds), evaluated(feeds)):
        assert_same_value(outputs["longer"], items if extra is None else [*items, extra])
        assert_same_value(outputs["echo"], extra)


def test_from_c(append, path):
    assert output_of(build_c(Path(__file__).with_name("sequences.c"), path)) == "passed\n"
    header = path.with_suffix(".h").read_text()
    assert '0  "items"  sequence of int16\n *   1  "extra"  optional int16[2]' in header


def test_an_item_outlives_its_sequence_and_later_runs(append):
    item = append.run({"items": [[1], [2, 3]]})["longer"][1]
    gc.collect()
    append.run({"items": [[7], [8, 9]]})
    assert_same(item, np.int16([2, 3]))


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, "input 'items' is missing"),
        ({"items": np.int16([1])}, "input 'items' must be a list of arrays, not ndarray"),
        ({"items": [[1], random(2)]}, "item 1 of input 'items' must be int16, but is float32"),
        ({"items": [None]}, "item 0 of input 'items' must be int16"),
        ({"items": [np.zeros([1] * 17, np.int16)]}, "must have rank 16 at most, not 17"),
        ({"items": [], "extra": [1]}, "axis 0 of input 'extra' must have size 2, but has 1"),
    ],
)
def test_a_wrong_input_is_named(append, feeds, message):
    with pytest.raises(onnxcc.InputError, match=re.escape(message)):
        append.run(feeds)


def test_outputs_follow_their_declared_types():
    session = onnxcc.InferenceSession(
        model(
            """(float[n] x, optional(float[n]) maybe, optional(seq(float[k])) list)
                => (optional(float[n]) always, optional(seq(int64[k])) never,
                    optional(float[n]) echo, seq(float[k]) unwrapped, seq(float[]) mixed) {
                always = Neg(x)
                never = Optional<type = seq(int64[k])>()
                echo = Identity(maybe)
                unwrapped = Identity(list)
                sum = ReduceSum<keepdims = 0>(x)
                mixed = SequenceConstruct(x, sum)
            }"""
        ).SerializeToString()
    )
    assert [(port.type, port.shape) for port in session.get_inputs()[1:]] == [
        ("optional(tensor(float))", ["n"]),
        ("optional(seq(tensor(float)))", []),
    ]
    assert session.get_outputs()[1].type == "optional(seq(tensor(int64)))"
    x = random(3)
    outputs = session.run(None, {"x": x, "list": [x]})
    for pair in zip(outputs, [-x, None, None, [x], [x, x.sum()]], strict=True):
        assert_same_value(*pair)
    assert not session._uses_python
    with pytest.raises(onnxcc.RunError, match="output 'unwrapped': the optional holds no value"):
        session.run(None, {"x": x})
    with pytest.raises(onnxcc.InputError, match="item 0 of input 'list' must have rank 1"):
        session.run(None, {"x": x, "list": [random(1, 1)]})


def test_only_a_rank_that_is_needed_is_specialised_on():
    proto = model(
        """(seq(float[]) a, seq(float[]) b) => (float y, int64 count) {
            y = ConcatFromSequence<axis = -1>(a)
            count = SequenceLength(b)
        }"""
    )
    with pytest.raises(onnxcc.CompileError, match=r"what rank the sequence's.*--shape a="):
        onnxcc.compile(proto)
    session = onnxcc.InferenceSession(proto.SerializeToString())
    for a in ([random(2), random(3)], [random(2, 1), random(2, 4)]):
        y, count = session.run(None, {"a": a, "b": [random(), random(1, 2)]})
        assert_same(y, np.concatenate(a, -1))
        assert count == 2


def test_the_command_saves_each_item(tmp_path):
    proto = model(
        """() => (seq(float[]) y, optional(float[1]) z) {
            y = SequenceConstruct(w, w)
            z = Optional<type = float[1]>()
        }""",
        w=random(2),
    )
    onnxcc.compile(proto, tmp_path / "model.so")
    run_model(tmp_path / "model.so", output=tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as saved:
        assert list(saved) == ["y[0]", "y[1]"]
        assert_same(saved["y[1]"], random(2))


def test_a_nested_sequence_is_refused():
    proto = model("(seq(seq(float[n])) x) => (int64 y) { y = SequenceLength(x) }")
    with pytest.raises(onnxcc.CompileError, match=re.escape("seq(seq(tensor(float)))")):
        onnxcc.compile(proto)
