"""Reductions of a mask of ones and of a range, and branches that only pick a table."""

import numpy as np

from onnxcc.dialects.evaluator.modules import evaluate
from tests.models import assert_same, lowered, model, ops_of, random, reference_outputs


def agrees_with_the_reference(proto, feed):
    outputs = evaluate(lowered(proto, "graph"), feed).values()
    for got, expected in zip(outputs, reference_outputs(proto, feed), strict=True):
        assert_same(got, expected)


def test_sums_of_ones_and_maxima_of_ranges_are_sizes():
    proto = model(
        """(float[n] x) => (int32 count, int64 top, int64 rising, int64 falling) {
            shape = Shape(x)
            ones = Expand(one, shape)
            narrow = Cast<to = 6>(ones)
            count = ReduceSum(narrow)
            n = Size(x)
            more = Add(n, one)
            ids = Range(zero, more, one)
            top = ReduceMax(ids)
            rising = ReduceSum(ids)
            reversed = Sub(n, ids)
            falling = ReduceMax(reversed)
        }""",
        zero=np.array(0),
        one=np.array(1),
    )
    assert len(ops_of(proto, "graph", "graph.reduce")) == 2
    for n in 0, 1, 5:
        agrees_with_the_reference(proto, {"x": random(n)})


def test_a_branch_that_picks_a_table_is_a_view():
    proto = model(
        """(bool flag) => (float y) {
            y = If(flag) <
                then_branch = t () => (float a) { a = Identity(long) },
                else_branch = e () => (float b) { b = Identity(short) }>
        }""",
        long=random(90, 4),
        short=random(7, 3),
    )
    assert not ops_of(proto, "graph", "graph.if")
    for flag in True, False:
        agrees_with_the_reference(proto, {"flag": np.array(flag)})
