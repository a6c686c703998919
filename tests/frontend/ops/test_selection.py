"""Operators whose result's size follows from the data."""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from onnxcc.errors import RunError
from tests.models import assert_same, compiled, model, random, reference_outputs

MATRICES = arrays(
    np.float32,
    array_shapes(min_dims=2, max_dims=2, min_side=0, max_side=9),
    elements=st.sampled_from([-1, 0, 2]),
    fill=st.nothing(),
)


def assert_all_same(results, expected):
    for got, wanted in zip(results.values(), expected, strict=True):
        assert_same(got, wanted)


def test_non_zero_and_compress():
    text = """(float[n, m] x, bool[k] keep) => (int64 at, float flat, float columns) {
        at = NonZero(x) flat = Compress(x, keep) columns = Compress<axis = -1>(x, keep) }"""
    library = compiled(model(text))

    @hypothesis.given(MATRICES, st.lists(st.booleans()))
    def agrees(x, flags):
        keep = np.array(flags[: min(x.size, x.shape[1])], bool)
        expected = np.argwhere(x).T, x.compress(keep), x.compress(keep, 1)
        assert_all_same(library.run({"x": x, "keep": keep}), expected)

    agrees()
    with pytest.raises(RunError, match=r"Compress.*out of range"):
        library.run({"x": random(2, 1), "keep": np.array([False, True])})


def test_top_k_breaks_ties_by_position():
    text = """(float[n, m] x, int64[1] k) => (float high, int64 i, float low, int64 j) {
        high, i = TopK<axis = 0>(x, k) low, j = TopK<axis = 0, largest = 0>(x, k) }"""
    library = compiled(model(text))

    @hypothesis.given(MATRICES, st.integers(0, 9))
    def agrees(x, k):
        k = min(k, len(x))
        i, j = (np.argsort(keys, 0, stable=True)[:k] for keys in (-x, x))
        expected = np.take_along_axis(x, i, 0), i, np.take_along_axis(x, j, 0), j
        assert_all_same(library.run({"x": x, "k": np.int64([k])}), expected)

    agrees()
    with pytest.raises(RunError, match="cannot take 3 of 2 elements"):
        library.run({"x": random(2, 2), "k": np.int64([3])})


@pytest.mark.parametrize("attributes", ["sorted = 1", "axis = 0", "axis = -1, sorted = 0"])
def test_unique(attributes):
    proto = model(f"""(float[n, m] x) => (float y, int64 first, int64 inverse, int64 count) {{
        y, first, inverse, count = Unique<{attributes}>(x) }}""")
    library = compiled(proto)

    @hypothesis.given(MATRICES)
    def agrees(x):
        assert_all_same(library.run({"x": x}), reference_outputs(proto, {"x": x}))

    agrees()


def test_unique_takes_all_nans_as_one_value():
    library = compiled(model("(float[n] x) => (float y) { y = Unique(x) }"))
    got = library.run({"x": np.float32([np.nan, 1, np.nan, -0.0, 0])})["y"]
    assert_same(got, np.float32([0, 1, np.nan]))
