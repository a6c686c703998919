"""Reductions and running totals against NumPy."""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from onnxcc.errors import RunError
from tests.frontend.test_operators import graph
from tests.models import assert_same, check, compiled, random, reference_outputs

SHAPES = array_shapes(min_dims=3, max_dims=3, min_side=0, max_side=9)
FEW_VALUES = st.sampled_from([-np.inf, -200, -1, 0, 0.5, 200, np.inf, np.nan])


def test_composite_reductions():
    exact = {
        "L1": lambda x: abs(x).sum(1),
        "L2": lambda x: np.sqrt((x * x).sum(1)),
        "SumSquare": lambda x: (x * x).sum(1),
        "LogSum": lambda x: np.log(x.sum(1)),
        "LogSumExp": lambda x: np.logaddexp.reduce(x, 1),
    }
    nodes = (f"Reduce{name}<keepdims = 0>(x, axes)" for name in exact)
    library = compiled(graph("float[n, m, k] x", *nodes, axes=[-2]))

    @hypothesis.given(arrays(np.float32, SHAPES, elements=FEW_VALUES))
    def agrees(x):
        for got, function in zip(library.run({"x": x}).values(), exact.values(), strict=True):
            with np.errstate(all="ignore"):
                assert_same(got, function(x))

    agrees()


def test_without_axes_a_reduction_may_leave_only_its_elementwise_part():
    names = ("L1", "L2", "SumSquare", "LogSumExp", "Mean")
    nodes = (f"Reduce{name}<noop_with_empty_axes = 1>(x)" for name in names)
    x = np.float32([-3, 200])
    check(graph("float[n] x", *nodes), {"x": x}, oracle=lambda *_: [abs(x), abs(x), x * x, x, x])


def test_narrow_sums_have_room():
    halves = compiled(graph("float16[n] x", "ReduceL2(x)", gives="float16"))
    assert halves.run({"x": np.float16([3000, 4000])})["y0"].item() == 5000
    integers = compiled(graph("int32[n] x", "ReduceMean(x)", "ReduceL2(x)", gives="int32"))
    results = integers.run({"x": np.int32([1_200_000_000, 1_600_000_000])}).values()
    assert [y.item() for y in results] == [1_400_000_000, 2_000_000_000]


def test_positions_of_extremes_with_ties_and_nans():
    nodes = (
        f"Arg{name}<axis = {axis}, keepdims = 0, select_last_index = {last}>(x)"
        for name, axis, last in (("Max", 2, 0), ("Min", 1, 0), ("Max", 1, 1), ("Min", -1, 1))
    )
    library = compiled(graph("float[n, m, k] x", *nodes, gives="int64"))
    shapes = st.tuples(st.integers(0, 2), st.integers(1, 4), st.integers(1, 19))

    @hypothesis.given(arrays(np.float32, shapes, elements=FEW_VALUES))
    def agrees(x):
        last = x.shape[1] - 1 - x[:, ::-1].argmax(1), x.shape[2] - 1 - x[..., ::-1].argmin(2)
        expected = x.argmax(2), x.argmin(1), *last
        for got, wanted in zip(library.run({"x": x}).values(), expected, strict=True):
            assert_same(got, wanted)

    agrees()
    with pytest.raises(RunError, match="empty axis"):
        library.run({"x": random(2, 0, 3)})


def test_running_totals_along_an_axis_that_is_fed():
    nodes = "CumSum(x, axis)", "CumProd<reverse = 1>(x, axis)"
    exclusive = "CumSum<exclusive = 1, reverse = 1>(x, axis)"
    proto = graph("int64[n, m, k] x, int32 axis", *nodes, exclusive, gives="int64", opset=26)
    library = compiled(proto)

    @hypothesis.given(arrays(np.int64, SHAPES), st.integers(-3, 2))
    def agrees(x, axis):
        back = np.flip(x, axis)
        later = np.flip(back.cumprod(axis), axis), np.flip(back.cumsum(axis), axis) - x
        results = library.run({"x": x, "axis": np.array(axis, np.int32)}).values()
        for got, wanted in zip(results, (x.cumsum(axis), *later), strict=True):
            assert_same(got, wanted)

    agrees()
    with pytest.raises(RunError, match="axis 3 is out of range for rank 3"):
        library.run({"x": np.zeros((1, 1, 1), np.int64), "axis": np.array(3, np.int32)})


def test_running_log_sum_exp():
    proto = graph("float[n, m] x", "LogCumSumExp<axis = 1>(x)", opset=29)
    special = np.float32([[-np.inf, -np.inf, -500, 500, np.inf, np.inf, np.nan, 0]])
    inputs = random(3, 21) * 50, special, random(2, 1), random(2, 0), random(0, 2)
    check(proto, *({"x": x} for x in inputs), oracle=reference_outputs)
