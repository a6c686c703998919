import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxcc.errors import CompileError
from tests.models import check, lowered, model, ops_of, random, reference_outputs


def test_conv_takes_weights_of_any_size():
    proto = model(
        """(float[n, c, h] x, float[m, d, k] w, float[f] b) => (float y) {
            y = Conv <kernel_shape = [3], group = 2, pads = [1, 0]> (x, w, b) }"""
    )
    sizes = [(1, 1), (3, 9)]
    check(
        proto,
        *(
            {"x": random(2, 2 * d, 7), "w": random(2 * m, d, 3), "b": random(2 * m)}
            for d, m in sizes
        ),
    )


def test_conv_transpose_in_two_dimensions():
    proto = model(
        """(float[n, 4, h, w] x) => (float a, float b, float c, float d, float e) {
            a = ConvTranspose <strides = [2, 3], pads = [3, 0, 0, 1], group = 2> (x, k, bias)
            b = ConvTranspose <strides = [3, 2], dilations = [2, 2], group = 2> (x, k, bias)
            c = ConvTranspose <strides = [2, 1], dilations = [1, 2], output_padding = [1, 0]> (x, k)
            d = ConvTranspose <strides = [3, 3], auto_pad = "SAME_UPPER"> (x, k)
            e = ConvTranspose <strides = [2, 3], auto_pad = "SAME_LOWER"> (x, k) }""",
        k=random(4, 3, 4, 3),
        bias=random(6),
    )
    check(proto, {"x": random(2, 4, 5, 3)}, {"x": random(1, 4, 1, 1)})


def test_conv_transpose_crops_to_its_output_shape():
    proto = model(
        """(float[1, 2, n] x) => (float y) {
            y = ConvTranspose <strides = [2], output_shape = [7]> (x, k) }""",
        k=random(2, 3, 4),
    )
    check(proto, *({"x": random(1, 2, n)} for n in (3, 4, 7)))


@pytest.mark.parametrize("size", [3, 4])
def test_conv_transpose_multiplies_by_no_inserted_zero(size):
    proto = model(
        "(float[1, 1, n] x) => (float y) { y = ConvTranspose <strides = [2]> (x, k) }",
        k=np.ones((1, 2, size), np.float32),
    )
    [conv] = ops_of(proto, "optimized", "graph.conv")
    assert np.prod(conv.weights.type.shape) == 2 * size
    check(proto, {"x": np.float32([[[1, np.inf, 2, 3]]])})


@settings(max_examples=5)
@given(*[st.integers(1, 3)] * 4, st.integers(0, 2), st.integers(1, 2))
def test_conv_transpose_in_any_geometry(size, stride, dilation, length, batch, group):
    def scattered(_, feed):
        y = np.zeros((batch, 2 * group, (length - 1) * stride + (size - 1) * dilation + 1), "f")
        for channel, at, tap in np.ndindex(group, length, size):
            patch = feed["x"][:, channel, at, None] * weights[channel, :, tap]
            y[:, 2 * channel : 2 * channel + 2, at * stride + tap * dilation] += patch
        return [y]

    weights = random(group, 2, size)
    proto = model(
        f"""(float[n, c, l] x) => (float y) {{ y = ConvTranspose
            <strides = [{stride}], dilations = [{dilation}], group = {group}> (x, k) }}""",
        k=weights,
    )
    check(proto, {"x": random(batch, group, length)}, oracle=scattered)


def test_col2im_takes_its_shapes_at_run_time():
    proto = model(
        """(float[n, c, l] x, int64[2] image, int64[2] block) => (float y) {
            y = Col2Im <strides = [2, 1], dilations = [1, 2], pads = [1, 0, 0, 1]> (x, image, block)
        }"""
    )
    check(
        proto,
        {"x": random(2, 12, 8), "image": np.int64([5, 5]), "block": np.int64([3, 2])},
        {"x": random(1, 3, 2), "image": np.int64([1, 1]), "block": np.int64([1, 1])},
    )


def test_deform_conv_with_groups_and_a_mask():
    proto = model(
        """(float[n, 4, h, w] x, float[n, 16, p, q] offset, float[n, 8, p, q] mask) => (float y) {
            y = DeformConv <group = 2, offset_group = 2, strides = [2, 1], pads = [1, 0, 1, 0]>
                (x, k, offset, bias, mask) }""",
        k=random(6, 2, 2, 2),
        bias=random(6),
    )
    feed = {"x": random(2, 4, 3, 4), "offset": random(2, 16, 2, 3), "mask": random(2, 8, 2, 3)}
    check(proto, feed, oracle=reference_outputs)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ("group = 3", "4 channels do not make 3 groups"),
        ("strides = [0]", "must be positive"),
        ("pads = [5, 5]", "the pads leave an axis of size -6"),
        ("output_padding = [1, 1]", "output_padding and output_shape do not fit"),
    ],
)
def test_conv_transpose_refuses_bad_attributes(attributes, message):
    text = f"(float[1, 4, 2] x) => (float y) {{ y = ConvTranspose <{attributes}> (x, k) }}"
    with pytest.raises(CompileError, match=message):
        lowered(model(text, k=random(4, 1, 3)), "graph")
