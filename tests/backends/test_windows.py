"""Windows that slide over channels, and shallow products: both are cut into blocks with edges."""

import numpy as np
import pytest

from tests.models import assert_same, check, compiled, model, ops_of, random


def depthwise(channels, kernel, attributes, size="h, w"):
    return model(
        f"""(float[n, {size}, {channels}] x) => (float y) {{
            planes = Transpose<perm = [0, 3, 1, 2]>(x)
            sums = Conv<group = {channels}, {attributes}>(planes, w, b)
            positive = Relu(sums)
            y = Transpose<perm = [0, 2, 3, 1]>(positive)
        }}""",
        w=random(channels, 1, *kernel),
        b=random(channels),
    )


@pytest.mark.parametrize(
    ("channels", "kernel", "attributes"),
    [
        (40, (3, 3), "pads = [1, 1, 1, 1]"),
        (19, (3, 3), "pads = [0, 0, 1, 1], strides = [2, 2]"),
        (16, (2, 5), "pads = [3, 4, 0, 2], dilations = [1, 2]"),
        (3, (3, 2), "strides = [1, 3]"),
    ],
)
def test_depthwise_convolution_of_any_width(channels, kernel, attributes):
    feeds = [{"x": random(2, 5, width, channels)} for width in (3, 4, 9, 16, 23)]
    check(depthwise(channels, kernel, attributes), *feeds)


@pytest.mark.parametrize("width", [1, 7, 13])
def test_depthwise_convolution_of_a_fixed_width(width):
    proto = depthwise(24, (3, 3), "pads = [1, 1, 1, 1]", f"2, {width}")
    check(proto, {"x": random(3, 2, width, 24)}, {"x": random(0, 2, width, 24)})


def test_pooling_pads_with_its_own_constant_for_any_number_of_channels():
    proto = model(
        """(float[1, 6, w, c] x) => (float y) {
            planes = Transpose<perm = [0, 3, 1, 2]>(x)
            highest = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(planes)
            y = Transpose<perm = [0, 2, 3, 1]>(highest)
        }"""
    )
    check(proto, *({"x": -abs(random(1, 6, 10, channels))} for channels in (1, 16, 21)))


def test_neighbouring_pixels_share_their_loads():
    proto = depthwise(16, (3, 3), "pads = [1, 1, 1, 1]", "8, 8")
    vectors = [
        op for op in ops_of(proto, "kernel", "kernel.load") if "vector" in str(op.result.type)
    ]
    pixels, inputs, weights = 4, 3 * 6, 9
    assert len(vectors) == inputs + weights + pixels  # each pixel loads the bias


def dense(depth, columns, rows="n"):
    return model(
        f"""(float[{rows}, {depth}] x, float[{rows}, {columns}] skip) => (float y) {{
            product = MatMul(x, w)
            y = Add(product, skip)
        }}""",
        w=random(depth, columns),
    )


@pytest.mark.parametrize(("depth", "columns"), [(16, 96), (7, 33), (100, 24), (27, 17), (1, 5)])
def test_shallow_product_of_any_height(depth, columns):
    feeds = [{"x": random(n, depth), "skip": random(n, columns)} for n in (0, 1, 31, 32, 149)]
    check(dense(depth, columns), *feeds)


@pytest.mark.parametrize(("depth", "calls_micro_kernel"), [(16, False), (300, True)])
def test_only_a_deep_product_calls_the_micro_kernel(depth, calls_micro_kernel):
    callees = [
        op.callee.string_value() for op in ops_of(dense(depth, 64, 50), "kernel", "func.call")
    ]
    assert any(name.startswith("gemm_") for name in callees) == calls_micro_kernel


def test_a_row_has_the_same_bits_in_a_tile_as_alone():
    library = compiled(dense(24, 40), threads=2)
    x, skip = random(200, 24), random(200, 40)
    alone = [library.run({"x": x[[i]], "skip": skip[[i]]})["y"] for i in range(len(x))]
    assert_same(library.run({"x": x, "skip": skip})["y"], np.concatenate(alone), rtol=0, atol=0)


def test_shallow_convolution_reads_zeros_outside_the_image():
    proto = model(
        "(float[n, 16, 7, 9] x) => (float y) { y = Conv<pads = [1, 0, 0, 1]>(x, w) }",
        w=random(20, 16, 2, 2),
    )
    check(proto, {"x": random(3, 16, 7, 9)})
