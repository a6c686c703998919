"""A user's own rewrite patterns. Most here change the answer, to show whether they ran."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import onnxcc
from onnxcc import cache, ops
from onnxcc.devtools import opt
from onnxcc.patterns import Op, producer
from onnxcc.rewrites.custom import USER_PASSES
from tests.models import assert_same, model, random

ROOT = Path(__file__).parents[1]
GUIDE = (ROOT / "docs/debugging.md").read_text()
NEGATION = model("(float[n] x) => (float y) { y = Neg(x) }").SerializeToString()


@pytest.fixture(autouse=True)
def forget_patterns():
    yield
    for name in USER_PASSES:
        del opt.SUMMARIES[name]
    USER_PASSES.clear()
    cache.USER_PATTERNS.clear()


def answer():
    return onnxcc.InferenceSession(NEGATION).run(None, {"x": [1]})[0].item()


def add_to_negations(addend):
    onnxcc.rewrite("mine")(lambda op: op.inputs[0] + addend if op.kind == "neg" else None)


def test_the_example():
    path = ROOT / "examples/custom_pattern.py"
    assert re.search(r"@onnxcc.*?\n\n", path.read_text(), re.DOTALL)[0][:-1] in GUIDE
    text = runpy.run_path(str(path))["MODEL"].encode()
    assert "elementwise div" not in onnxcc.emit(text, "optimized")
    assert_same(onnxcc.compile(text).run({"pixels": random(9)})["scaled"], random(9) / 255)
    for divisor in (np.float32([2, 4]), np.float32(1e-40), np.float32(0)):
        near_miss = model("(float[2] x) => (float y) { y = Div(x, c) }", c=divisor)
        assert "elementwise div" in onnxcc.emit(near_miss, "optimized")


def test_the_cache_is_neither_read_nor_spoiled(monkeypatch):
    assert answer() == -1
    for addend in (2, 3):
        add_to_negations(addend)
        assert answer() == 1 + addend
    monkeypatch.setattr(cache, "USER_PATTERNS", set())
    assert answer() == -1


def test_it_is_a_pass_of_level_1():
    add_to_negations(2)
    for options, runs in [
        ({"level": 1}, True),
        ({"level": 0}, False),
        ({"disable": "mine"}, False),
    ]:
        assert ("elementwise add" in onnxcc.emit(NEGATION, "optimized", **options)) == runs


def test_it_sees_attributes_and_earlier_ops():
    @onnxcc.rewrite("largest-power")
    def largest_power(op):
        match op:
            case Op("reduce", [powers], {"combiner": "max", "axes": axes}):
                match producer(powers):
                    case Op("exp", [x]) if producer(x) is None:
                        return ops.exp(ops.reduce("max", x, axes))

    proto = model("(float[n, 4] x) => (float y) { e = Exp(x) y = ReduceMax(e, a) }", a=[1])
    text, x = onnxcc.emit(proto, "optimized"), random(3, 4)
    assert text.index("reduce max") < text.index("elementwise exp")
    assert_same(onnxcc.compile(proto).run({"x": x})["y"], np.exp(x).max(1, keepdims=True))


def test_it_is_not_applied_to_what_it_builds():
    onnxcc.rewrite("again")(lambda op: -op.inputs[0] * 2)
    assert onnxcc.emit(NEGATION, "optimized").count("elementwise") == 2


def test_to_decline_leaves_nothing_behind():
    before = onnxcc.emit(NEGATION, "optimized")

    @onnxcc.rewrite("hesitant")
    def hesitant(op):
        ops.broadcast_to(op.inputs[0], [5])

    assert onnxcc.emit(NEGATION, "optimized") == before


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        (lambda op: op.inputs[0].cast(ops.DType.F16), r"it replaces f32\[n\] with f16\[n\]"),
        (lambda op: 3, "it must return a Tensor or None, not int"),
        (lambda op: op.inputs[1], "IndexError"),
    ],
)
def test_a_faulty_pattern_is_named_with_the_node(pattern, cause):
    onnxcc.rewrite("faulty")(pattern)
    with pytest.raises(onnxcc.CompileError, match=f"pattern 'faulty' failed at Neg 'y': {cause}"):
        onnxcc.emit(NEGATION, "optimized")


@pytest.mark.parametrize(
    ("name", "problem"),
    [(print, "give the pattern's name"), ("../up", "no name for"), ("fuse", "compiler's passes")],
)
def test_a_bad_name_is_refused(name, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        onnxcc.rewrite(name)
