import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.models import check, compiled, model, random


def grid_sample(mode, padding, align_corners=0):
    return model(
        f"""(float[n, c, h, w] x, float[n, p, q, 2] grid) => (float y) {{ y = GridSample
            <mode = "{mode}", padding_mode = "{padding}", align_corners = {align_corners}> (x, grid)
        }}"""
    )


@settings(max_examples=6)
@given(
    st.sampled_from(["nearest", "linear", "cubic"]),
    st.sampled_from(["zeros", "border", "reflection"]),
    st.integers(0, 1),
)
def test_grid_sample_far_outside_the_image(mode, padding, align_corners):
    sizes = [(2, 4, 3), (1, 2, 1), (0, 2, 2), (1, 2, 0)]
    feeds = ({"x": random(n, 3, h, 5), "grid": 2 * random(n, p, 9, 2)} for n, h, p in sizes)
    check(grid_sample(mode, padding, align_corners), *feeds)


def test_grid_sample_reads_nothing_for_wild_points():
    grid = np.float32([[[[np.inf, 0], [0, -1e30], [np.nan, 0]]]])
    y = compiled(grid_sample("linear", "zeros")).run({"x": random(1, 1, 2, 2), "grid": grid})["y"]
    np.testing.assert_array_equal(y.ravel(), [0, 0, np.nan])


def test_affine_grid_takes_its_size_at_run_time():
    proto = model(
        """(float[n, 2, 3] theta, int64[4] size) => (float a, float b) {
            a = AffineGrid(theta, size)
            b = AffineGrid <align_corners = 1> (theta, size) }"""
    )
    sizes = [[2, 1, 3, 9], [1, 5, 2, 2]]
    check(proto, *({"theta": random(size[0], 2, 3), "size": np.int64(size)} for size in sizes))
