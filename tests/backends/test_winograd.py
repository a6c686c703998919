"""Winograd's algorithm is taken where it gains, and never changes what an output depends on."""

import numpy as np
import pytest

from onnxcc.compiler import Compilation
from onnxcc.dialects.dtypes import DType
from onnxcc.options import Options
from tests.models import check, compiled, model, onnxruntime_outputs, random, reference_outputs

pytestmark = pytest.mark.usefixtures("without_direct_convolutions")
WEIGHTS = random(19, 20, 3, 3) / 13
IMAGE = random(2, 20, 14, 15)


def convolution(size="h, w", attributes="pads = [1, 1, 1, 1]", weights=WEIGHTS, then="Identity(c)"):
    return model(
        f"""(float[n, 20, {size}] x) => (float y) {{
            c = Conv <{attributes}> (x, w)
            {then if "y = " in then else f"y = {then}"}
        }}""",
        w=np.float32(weights),
        zero=np.float32(0),
        one=np.float32(1),
        mixing=random(19, 19, 1, 1),
    )


def tiles(proto, **options):
    module = Compilation(proto, Options(**options)).lower("partitioned")
    return [op.tile.data for op in module.walk() if op.name == "graph.winograd_tiles"]


@pytest.fixture(scope="module")
def convolve():
    options = {"disabled": ("direct-convolutions",)}
    assert tiles(convolution(), **options) == [2]
    library = compiled(convolution(), **options)
    return lambda x: library.run({"x": x})["y"]


def exactly(x):
    """Term by term in float64, since a matrix product may not propagate infinities."""
    padded = np.pad(np.float64(x), [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    with np.errstate(all="ignore"):
        return np.einsum("nchwij,mcij->nmhw", windows, np.float64(WEIGHTS))


@pytest.mark.slow
def test_it_takes_any_image_size():
    proto = convolution(attributes="pads = [1, 0, 2, 1]", then="Relu(c)")
    assert tiles(proto) == [2]
    check(proto, *({"x": random(n, 20, h, w)} for n, h, w in [(2, 9, 14), (1, 1, 2), (0, 4, 4)]))


@pytest.mark.parametrize("value", [3, 300, 1e9, -3.4e38, np.inf, np.nan])
@pytest.mark.parametrize(("row", "column"), [(5, 6), (6, 7), (0, 14)])
def test_one_input_changes_no_bit_outside_its_window(convolve, value, row, column):
    x = IMAGE.copy()
    x[0, 3, row, column] = value
    y, is_outside = convolve(x), np.ones((2, 19, 14, 15), bool)
    is_outside[0, :, max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2] = False
    np.testing.assert_array_equal(y[is_outside], convolve(IMAGE)[is_outside])
    np.testing.assert_allclose(y, exactly(x), rtol=1e-5, atol=1e-5)


def test_a_border_of_the_lowest_float_does_not_overflow(convolve):
    x = IMAGE.copy()
    x[:, 0, :2] = np.finfo(np.float32).min
    scale = np.abs(exactly(x)).max(axis=1, keepdims=True)
    np.testing.assert_allclose(convolve(x) / scale, exactly(x) / scale, atol=1e-5)


def test_a_region_of_zeros_gives_zeros(convolve):
    x = IMAGE * 1000
    x[:, :, 3:10, 4:11] = 0
    assert not convolve(x)[:, :, 4:9, 5:10].any()


def test_an_impulse_gives_the_weights_exactly(convolve):
    x = np.zeros_like(IMAGE)
    x[0, 7, 5, 6] = x[1, 2, 8, 8] = 1
    np.testing.assert_array_equal(convolve(x), exactly(x))


def test_a_dilated_mask_is_exact():
    then = "b = Greater(c, zero) y = Cast<to = 1>(b)"
    proto = convolution(weights=np.ones_like(WEIGHTS), then=then)
    check(proto, {"x": np.float32(IMAGE > 2.7)}, rtol=0, atol=0)


def with_filter(values):
    return np.concatenate([WEIGHTS[1:], np.broadcast_to(values, (1, 20, 3, 3))])


@pytest.mark.parametrize(
    "proto",
    [
        convolution("7, 40"),
        convolution(attributes="strides = [1, 2]"),
        convolution(attributes="dilations = [2, 1]"),
        convolution(weights=random(19, 20, 3, 1)),
        convolution(weights=with_filter(np.inf)),
        convolution(weights=with_filter(np.nan)),
        convolution(weights=with_filter(np.arange(1, 181).reshape(20, 3, 3))),
        convolution(weights=with_filter(np.outer([1, 2, 1], [1, 2, 1]) / 16)),
        convolution(weights=WEIGHTS * np.tri(3)),
    ],
    ids=["tiny", "strided", "dilated", "3x1", "infinite", "nan", "integers", "binomial", "masked"],
)
def test_it_declines_sizes_and_weights(proto):
    assert tiles(proto) == []


@pytest.mark.parametrize(
    ("then", "is_taken"),
    [
        ("b = Greater(c, zero) y = Where(b, one, zero)", False),
        ("b = Less(c, one) y = Where(b, c, zero)", False),
        ("p = MaxPool<kernel_shape = [1, 1]>(c) b = Equal(p, one) y = Cast<to = 1>(b)", False),
        ("s = Sigmoid(c) i = ArgMax<axis = 1>(s) y = Cast<to = 1>(i)", False),
        ("i = Cast<to = 6>(c) y = Cast<to = 1>(i)", False),
        ("Round(c)", False),
        ("Sign(c)", False),
        ("LeakyRelu(c)", True),
        ("Celu(c)", True),
        ("HardSwish(c)", True),
        ("MaxPool<kernel_shape = [2, 2]>(c)", True),
        ("m = Conv(c, mixing) y = Round(m)", True),
    ],
)
def test_it_declines_results_that_reach_a_discontinuity(then, is_taken):
    assert bool(tiles(convolution(then=then))) == is_taken


@pytest.mark.slow
def test_larger_tiles_are_taken_on_request():
    proto, options = convolution(), {"enabled": ("approximate-winograd",)}
    assert tiles(proto, **options) == [4]
    [expected] = onnxruntime_outputs(proto, {"x": IMAGE})
    y = compiled(proto, **options).run({"x": IMAGE})["y"]
    np.testing.assert_allclose(y, expected, atol=1e-4)


def integer_convolution(weights, dtype=np.uint8, zero=0):
    return model(
        f"""({np.dtype(dtype).name}[n, {weights.shape[1]}, h, w] x) => (int32 y) {{
            y = ConvInteger <pads = [1, 0, 2, 1]> (x, filters, zero)
        }}""",
        filters=weights,
        zero=dtype(zero),
    )


def integer_tiles(proto):
    module = Compilation(proto, Options(target="avx2")).lower("partitioned")
    return [op.dtype for op in module.walk() if op.name == "graph.winograd_tiles"]


@pytest.mark.parametrize(("dtype", "zero"), [(np.uint8, 0), (np.uint8, 255), (np.int8, -7)])
def test_winograd_on_integers_is_exact(dtype, zero):
    weights = random(19, 22, 3, 3, dtype=np.int8)
    weights[0], weights[1] = 127, -128
    proto = integer_convolution(weights, dtype, zero)
    assert integer_tiles(proto) == [DType.I32]
    noise = random(2, 22, 9, 14, dtype=np.int8).view(dtype)
    extremes = np.where(noise % 2, np.iinfo(dtype).max, np.iinfo(dtype).min).astype(dtype)
    images = noise, extremes, noise[:1, :, :1, :2]
    check(proto, *({"x": x} for x in images), oracle=reference_outputs, rtol=0, atol=0)


@pytest.mark.parametrize(("channels", "wanted"), [(114, [DType.I32]), (116, []), (17, [])])
@pytest.mark.slow
def test_winograd_on_integers_declines_sums_that_could_overflow_and_odd_depths(channels, wanted):
    proto = integer_convolution(np.full((16, channels, 3, 3), -128, np.int8))
    assert integer_tiles(proto) == wanted
    x = np.full((1, channels, 5, 5), 255, np.uint8)
    check(proto, {"x": x}, oracle=reference_outputs, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("target", "side", "is_taken"),
    [("avx512vnni", 14, False), ("avx512vnni", 28, True), ("avx2", 14, True)],
)
def test_small_images_of_bytes_stay_direct_where_bytes_multiply_fast(target, side, is_taken):
    text = f"(uint8[n, 16, {side}, {side}] x) => (int32 y) {{ y = ConvInteger(x, w) }}"
    proto = model(text, w=random(16, 16, 3, 3, dtype=np.int8))
    assert bool(tiles(proto, target=target)) == is_taken
