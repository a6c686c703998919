import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxcc.errors import RunError
from tests.models import check, compiled, model, random


@settings(max_examples=5)
@given(st.integers(2, 3), st.integers(1, 3), st.integers(1, 2), *[st.integers(0, 1)] * 3)
def test_pools_in_any_geometry(size, stride, dilation, pad, ceil_mode, flag):
    geometry = f"""kernel_shape = [{size}, 1], strides = [{stride}, 1], dilations = [{dilation}, 1],
        pads = [{pad}, 0, 1, 0], ceil_mode = {ceil_mode}"""
    proto = model(
        f"""(float[n, 2, h, w] x) => (float mean, float top, int64 where, float norm) {{
            mean = AveragePool <{geometry}, count_include_pad = {flag}> (x)
            top, where = MaxPool <{geometry}, storage_order = {flag}> (x)
            norm = LpPool <{geometry}, p = {2 + flag}> (x) }}"""
    )
    shapes = [(2, 2, 8, 3), (1, 2, 5, 1), (0, 2, 6, 2)]
    check(proto, *({"x": random(*shape).round()} for shape in shapes))


def test_max_pool_points_at_nan_and_at_the_lowest_value():
    proto = model(
        """(float[1, 1, l] x) => (float y, int64 i) {
            y, i = MaxPool <kernel_shape = [2], strides = [2], pads = [1, 0]> (x) }"""
    )
    expected = [np.float32([[[-np.inf, np.nan]]]), np.int64([[[0, 2]]])]
    check(proto, {"x": np.float32([[[-np.inf, 1, np.nan]]])}, oracle=lambda *_: expected)


def test_global_lp_pool():
    proto = model("(float[n, c, h, w] x) => (float y) { y = GlobalLpPool <p = 3> (x) }")
    check(proto, {"x": random(2, 3, 4, 5)})


def test_max_unpool_checks_its_indices():
    proto = model(
        """(float[1, 1, l] x, int64[1, 1, l] i) => (float y) {
            y = MaxUnpool <kernel_shape = [2], strides = [2]> (x, i) }"""
    )
    with pytest.raises(RunError, match="index 4 is out of range"):
        compiled(proto).run({"x": random(1, 1, 2), "i": np.int64([[[0, 4]]])})
