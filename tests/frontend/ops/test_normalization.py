import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.models import check, model, random, reference_outputs


def standardised(x, axes):
    x = x.astype(np.float64)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


@settings(max_examples=3)
@given(st.integers(0, 2), st.integers(1, 9))
def test_norms_of_any_size(batch, length):
    proto = model(
        """(float[n, 4, l] x) => (float a, float b, float c, float d, float mean, float inverse) {
            a = InstanceNormalization(x, scale, bias)
            b = GroupNormalization <num_groups = 2> (x, scale, bias)
            c = LpNormalization <axis = 1, p = 1> (x)
            d, mean, inverse = LayerNormalization <axis = 1> (x, column) }""",
        scale=random(4),
        bias=random(4, seed=1),
        column=random(4, 1),
    )

    def oracle(proto, feed):
        if batch:
            return reference_outputs(proto, feed)
        return [feed["x"]] * 4 + [random(0, 1, 1)] * 2

    check(proto, {"x": random(batch, 4, length)}, oracle=oracle)


@pytest.mark.parametrize(("dtype", "name"), [(np.float32, "float"), (np.float16, "float16")])
def test_a_large_mean_does_not_cancel_the_variance(dtype, name):
    proto = model(
        f"""({name}[n, 2, l] x) => ({name} a, {name} b, {name} c) {{
            a = InstanceNormalization(x, ones, zeros)
            b = MeanVarianceNormalization <axes = [2]> (x)
            c = GroupNormalization <num_groups = 2> (x, ones, zeros) }}""",
        ones=np.ones(2, dtype),
        zeros=np.zeros(2, dtype),
    )
    x = (8192 + 8 * np.arange(32).reshape(1, 2, 16)).astype(dtype)
    check(proto, {"x": x}, oracle=lambda *_: [standardised(x, 2).astype(dtype)] * 3)


def test_group_normalization_18_scales_whole_groups():
    proto = model(
        "(float[n, 6, l] x) => (float y) { y = GroupNormalization <num_groups = 2> (x, s, b) }",
        18,
        s=np.float32([2, 3]),
        b=np.float32([0, 1]),
    )
    x = random(2, 6, 5)
    y = standardised(x.reshape(2, 2, 15), 2) * [[2], [3]] + [[0], [1]]
    check(proto, {"x": x}, oracle=lambda *_: [np.float32(y).reshape(x.shape)])


def test_batch_normalization_with_statistics_per_element():
    proto = model(
        "(float[n, 3, 2] x) => (float y) { y = BatchNormalization <spatial = 0> (x, s, b, m, v) }",
        7,
        **{name: abs(random(3, 2, seed=seed)) for seed, name in enumerate("sbmv")},
    )
    check(proto, {"x": random(4, 3, 2)})


def test_batch_normalization_9_trains_if_it_has_more_outputs():
    ones, x = np.ones(3, np.float32), random(4, 3)
    proto = model(
        """(float[n, 3] x) => (float y, float mean, float var) {
            y, mean, var = BatchNormalization <momentum = 0.5> (x, ones, ones, ones, ones) }""",
        9,
        ones=ones,
    )
    expected = [np.float32(standardised(x, 0) + 1), (1 + x.mean(0)) / 2, (1 + x.var(0)) / 2]
    check(proto, {"x": x}, oracle=lambda *_: expected)


def test_lrn_of_even_size_reaches_further_up():
    proto = model("(float[n, c, h, w] x) => (float y) { y = LRN <size = 4, alpha = 2.0> (x) }")
    check(proto, {"x": random(2, 5, 1, 3)}, oracle=reference_outputs)
