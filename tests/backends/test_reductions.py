import numpy as np
import pytest

import onnxcc
from tests.models import check, model, ops_of, random, reference_outputs


@pytest.mark.parametrize(("shape", "count"), [("a, b, 64", 2), ("a, b, 3", 1), ("2, 3, 64", 1)])
def test_a_long_reduction_to_one_value_goes_row_by_row(shape, count):
    proto = model(f"(float[{shape}] x) => (float y) {{ y = ReduceMax(x) }}")
    assert len(ops_of(proto, "partitioned", "graph.reduce")) == count
    x = random(2, 3, int(shape.split()[-1]))
    check(proto, {"x": x}, {"x": np.where(x == x.min(), np.nan, x)}, oracle=reference_outputs)


@pytest.mark.parametrize(("shape", "count"), [("a, b, 64", 2), ("a, b, 3", 1)])
def test_a_minimum_and_a_maximum_share_their_kernels(shape, count):
    proto = model(
        f"(float[{shape}] x) => (float y, float z) {{ y = ReduceMin(x) z = ReduceMax(x) }}"
    )
    assert len(ops_of(proto, "partitioned", "graph.reduce")) == count
    x = random(2, 3, int(shape.split()[-1]))
    cases = x, x - 9, np.where(x == x.min(), np.nan, x), x[:0]
    check(proto, *({"x": each} for each in cases), oracle=reference_outputs, rtol=0, atol=0)


def test_a_few_columns_are_reduced_many_rows_at_a_time():
    proto = model(
        """(float[n, t, 4] boxes, int32[n, t, 3] points, float[n, t, 2] x, float[n, 1, 2] centre)
        => (float most, int32 sums, float spread) {
            most = ReduceMax(boxes, a) sums = ReduceSum(points, a)
            d = Sub(x, centre) spread = ReduceSumSquare(d, a) }""",
        a=[1],
    )
    assert "vector<24xi32>" in onnxcc.emit(proto, "kernel", target="avx2")

    def feed(t):
        boxes = random(2, t, 4)
        boxes[0, t // 2 :, 1] = np.nan
        others = {"points": random(2, t, 3, dtype=np.int32), "centre": random(2, 1, 2)}
        return {"boxes": boxes, "x": random(2, t, 2), **others}

    check(proto, *map(feed, (0, 1, 16, 75)), oracle=reference_outputs)
