import functools

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from onnxcc.errors import RunError
from tests.models import assert_same, check, compiled, model, onnxruntime_outputs, random

SUPPRESSION = model(
    """(float[n, b, 4] boxes, float[n, c, b] scores, int64[1] most, float[1] least) => (int64 y) {
        y = NonMaxSuppression(boxes, scores, most, overlap, least) }""",
    overlap=np.float32([0.3]),
)
ALIGNMENT = model(
    """(float[n, c, h, w] x, float[r, 4] rois, int64[r] images) => (float a, float b) {
        a = RoiAlign <output_height = 2, output_width = 3, spatial_scale = 0.5> (x, rois, images)
        b = RoiAlign <mode = "max", sampling_ratio = 2,
            coordinate_transformation_mode = "output_half_pixel"> (x, rois, images) }"""
)


@functools.cache
def suppression():
    return compiled(SUPPRESSION)


def detections(batch, classes, count, most, least):
    return {
        "boxes": random(batch, count, 4),
        "scores": random(batch, classes, count).round(1),
        "most": np.int64([most]),
        "least": np.float32([least]),
    }


@settings(max_examples=30)
@given(*[st.integers(0, 3)] * 2, st.integers(0, 20), st.integers(-1, 9), st.integers(-3, 3))
@example(1, 2, 3000, 2**63 - 1, -1)
def test_suppression_of_any_number_of_boxes(batch, classes, count, most, least):
    feed = detections(batch, classes, count, most, least)
    assert_same(suppression().run(feed)["y"], *onnxruntime_outputs(SUPPRESSION, feed))


def test_suppression_in_the_evaluator():
    check(SUPPRESSION, detections(2, 2, 12, 4, 0), detections(1, 1, 0, 4, 0))


def regions(count):
    corners = 4 + 6 * random(count, 2)
    return np.hstack([corners, corners + 9 * abs(random(count, 2, seed=1))])


def test_roi_align_over_the_edges():
    feeds = (
        {"x": random(2, 9, h, 7), "rois": regions(count), "images": np.arange(count) % 2}
        for h, count in [(6, 11), (1, 3), (2, 0)]
    )
    check(ALIGNMENT, *feeds)


def test_roi_align_refuses_bad_regions():
    library, x = compiled(ALIGNMENT), random(1, 1, 2, 2)
    with pytest.raises(RunError, match="a region lies in image 1, but there are 1"):
        library.run({"x": x, "rois": regions(1), "images": np.int64([1])})
    with pytest.raises(RunError, match="region 0 is far larger than the image"):
        library.run({"x": x, "rois": np.float32([[0, 0, np.inf, 1]]), "images": np.int64([0])})


def test_max_roi_pool():
    proto = model(
        """(float[n, c, h, w] x, float[r, 5] rois) => (float y) {
            y = MaxRoiPool <pooled_shape = [2, 3], spatial_scale = 0.5> (x, rois) }"""
    )
    rois = np.hstack([np.arange(11)[:, None] % 2, regions(11).round()]).astype(np.float32)
    check(proto, {"x": random(2, 3, 6, 7), "rois": rois})
