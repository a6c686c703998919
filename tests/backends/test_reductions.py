import numpy as np
import pytest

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
