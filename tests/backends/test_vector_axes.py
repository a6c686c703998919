"""The generic schedule's choice of the axis that fills its vectors."""

import re

import numpy as np
import pytest

import onnxcc
from tests.models import assert_same, compiled, model, random


@pytest.mark.parametrize(("kind", "vectors"), [("int64", "0"), ("float", "1")])
def test_only_floats_gain_from_scanning_rows_side_by_side(kind, vectors):
    text = f"({kind}[n, t] x) => ({kind} y) <int64 a = {{1}}> {{ y = CumSum(x, a) }}"
    assert re.findall(r"vectors = (\d)", onnxcc.emit(model(text), "scheduled")) == [vectors]


def test_both_ends_of_a_range_are_found_along_the_rows():
    text = "(float[n, 768] x) => (uint8 y) { y, s, z = DynamicQuantizeLinear(x) }"
    scheduled = onnxcc.emit(model(text), "scheduled")
    assert re.search(r"vectors = 0.* over \(%\d+ < n, %\d+ < 2\)", scheduled)
    assert scheduled.count("scalar.load(%x)") == 2


def test_interleaved_rotation_stores_each_row_once_and_in_order():
    text = """(float[1, t, 128] x, int64[1, t] i) => (float y) {
        y = com.microsoft.RotaryEmbedding <interleaved = 1> (x, i, c, s) }"""
    proto = model(text, domains={"com.microsoft": 1}, c=random(9, 32), s=random(9, 32, seed=1))
    loops = onnxcc.emit(proto, "loop")
    assert len(re.findall(r"loop.store\(%\w+, %y", loops)) == 1
    assert loops.count("loop.alloc : f32") == 3  # the result, and the rows of the two tables


def test_single_elements_are_gathered_behind_one_comparison():
    proto = model(
        "(float[n, m] x, int64[n, k] i) => (float y) { y = GatherElements<axis=1>(x, i) }"
    )
    assert "branch_weights" in onnxcc.emit(proto, "llvm")
    library, x, places = compiled(proto), random(2, 5), np.arange(-5, 5).reshape(2, 5)
    assert_same(library.run({"x": x, "i": places})["y"], np.take_along_axis(x, places, 1))
    for outside in (5, -6, -(2**63)):
        with pytest.raises(onnxcc.RunError, match=f"index {outside} is out of range"):
            library.run({"x": x, "i": np.full((2, 1), outside)})
