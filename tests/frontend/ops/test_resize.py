import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxcc.errors import RunError
from tests.models import check, compiled, model, ops_of, random, reference_outputs

TRANSFORMATIONS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "asymmetric",
    "align_corners",
]


@settings(max_examples=5)
@given(
    st.sampled_from(TRANSFORMATIONS),
    st.sampled_from(["linear", "cubic"]),
    st.integers(0, 1),
    st.integers(0, 1),
)
def test_interpolation_to_any_size(transformation, mode, antialias, exclude_outside):
    proto = model(
        f"""(float[n, l] x, int64[1] sizes) => (float y) {{
            y = Resize <axes = [-1], mode = "{mode}", antialias = {antialias},
                exclude_outside = {exclude_outside},
                coordinate_transformation_mode = "{transformation}"> (x, , , sizes) }}"""
    )
    lengths = [(2, 7, 3), (1, 1, 4), (3, 5, 1), (1, 4, 19), (2, 3, 0), (0, 3, 2)]
    feeds = ({"x": random(n, old), "sizes": np.int64([new])} for n, old, new in lengths)
    check(proto, *feeds, oracle=reference_outputs)


def test_a_whole_scale_needs_no_table_and_no_new_size():
    proto = model(
        "(float[n, 3, h, w] x) => (float y) { y = Resize(x, , scales) }",
        scales=np.float32([1, 1, 2, 3]),
    )
    [op] = ops_of(proto, "optimized", "graph.compute")
    assert list(map(str, op.shape)) == ["n", "3", "2*h", "3*w"]
    check(proto, {"x": random(2, 3, 4, 5)})


def test_an_exact_tie_is_not_lost_to_rounding():
    proto = model(
        """(int64[l] x) => (int64 y) {
            y = Resize <nearest_mode = "round_prefer_ceil"> (x, , , sizes) }""",
        sizes=np.int64([6]),
    )
    expected = 2**60 + np.int64([1, 5, 8, 11, 15, 18])
    check(proto, {"x": 2**60 + np.arange(20)}, oracle=lambda *_: [expected])


@pytest.mark.parametrize(("name", "opset"), [("Upsample", 9), ("Resize", 10)])
def test_the_first_versions_with_fed_scales(name, opset):
    proto = model(
        f"""(float[n, c, h, w] x, float[4] scales) => (float a, float b) {{
            a = {name}(x, scales)
            b = {name} <mode = "linear"> (x, scales) }}""",
        opset,
    )
    scales = [[1, 1, 1.5, 2.3], *([[1, 1, 0.7, 0.4]] if name == "Resize" else [])]
    check(proto, *({"x": random(1, 2, 10, 7), "scales": np.float32(s)} for s in scales))


def test_an_axis_that_is_fed_a_scale_of_one_keeps_infinity_to_itself():
    proto = model(
        """(float[c, l] x, float[2] scales) => (float y) {
            y = Resize <mode = "cubic"> (x, , scales) }"""
    )
    x = np.float32([[1, np.inf], [2, 3]])
    check(proto, {"x": x, "scales": np.float32([1, 1])}, oracle=lambda *_: [x])


def test_integers_are_rounded_and_saturated():
    proto = model(
        """(uint8[l] x) => (uint8 y) { y = Resize <mode = "cubic"> (x, , scales) }""",
        scales=np.float32([3]),
    )
    check(proto, {"x": np.uint8([0, 0, 255, 255, 7])}, oracle=reference_outputs)


def test_bad_scales_and_sizes_end_the_run():
    by_scale = compiled(model("(float[l] x, float[1] s) => (float y) { y = Resize(x, , s) }"))
    for scale in (0, -1, np.nan, np.inf):
        with pytest.raises(RunError, match="Resize"):
            by_scale.run({"x": random(3), "s": np.float32([scale])})
    to_size = compiled(model("(float[l] x, int64[1] s) => (float y) { y = Resize(x, , , s) }"))
    with pytest.raises(RunError, match="an empty axis cannot be resized to 2"):
        to_size.run({"x": random(0), "s": np.int64([2])})
