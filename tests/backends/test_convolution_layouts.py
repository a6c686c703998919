"""Convolutions that are no direct ones: with channels first, wide padding, or bytes."""

import numpy as np
import pytest

import onnxcc
from tests.backends.test_direct_convolutions import Layer, schedules
from tests.models import assert_same, check, compiled, model, ops_of, random

pytestmark = pytest.mark.usefixtures("without_direct_convolutions")
DILATED = "pads = [6, 6, 6, 6], dilations = [6, 6]"


def test_a_gemm_stores_planes_with_vectors_of_pixels():
    layer = Layer(20, 37, ("h", "w"), (1, 2), layouts="lf")
    stores = ops_of(layer.proto(), "kernel", "kernel.store")
    assert not any("vector" in str(op.operands[2].type) for op in stores)  # no scatter
    sizes = [(1, (1, 1)), (3, (5, 7)), (2, (13, 14)), (40, (1, 3))]
    check(layer.proto(), *({"x": random(*layer.shape(*size))} for size in sizes))


def test_an_epilogue_that_broadcasts_along_one_axis_keeps_rows_apart():
    proto = model(
        """(float[2, 20, 9, 19] x, float[19] ramp) => (float y) {
            sums = Conv(x, w)
            y = Add(sums, ramp)
        }""",
        w=random(33, 20, 1, 1),
    )
    check(proto, {"x": random(2, 20, 9, 19), "ramp": random(19)})


def test_winograd_gets_channels_last_from_two_transposes():
    names = [each.name for each in schedules(Layer(32, 32, (28, 28), (3, 3)).proto())]
    assert names[0] == names[-1] == "cpu.transpose"


def test_tiles_skip_the_taps_that_lie_in_the_padding():
    layer = Layer(40, 33, (9, 17), (3, 3), DILATED, layouts="ll")
    assert "gemm_skipping" in onnxcc.emit(layer.proto(), "kernel")
    check(layer.proto(), {"x": random(*layer.shape(2, layer.sides))}, atol=1e-4)


def test_padding_times_an_infinite_weight_is_nan():
    weights = random(33, 40, 3, 3)
    weights[0, 0, 0, 0] = np.inf
    text = f"(float[1, 40, 9, 17] x) => (float y) {{ y = Conv<{DILATED}>(x, w) }}"
    y = compiled(model(text, w=weights)).run({"x": np.ones((1, 40, 9, 17), np.float32)})["y"]
    expected = np.full((9, 17), np.nan, np.float32)
    expected[6:, 6:] = np.inf
    assert_same(y[0, 0], expected)


@pytest.mark.parametrize(
    ("dtype", "zero", "attributes"),
    [(np.uint8, 200, "pads = [1, 0, 2, 1]"), (np.int8, -7, "strides = [2, 2]")],
)
def test_a_depthwise_window_reads_bytes(dtype, zero, attributes):
    name = np.dtype(dtype).name
    proto = model(
        f"""({name}[n, h, w, 19] x) => (int32 y) {{
            planes = Transpose<perm = [0, 3, 1, 2]>(x)
            sums = ConvInteger<group = 19, {attributes}>(planes, filters, zero)
            y = Transpose<perm = [0, 2, 3, 1]>(sums)
        }}""",
        filters=random(19, 1, 3, 3, dtype=np.int8) * 4,
        zero=dtype(zero),
    )
    assert schedules(proto)[-1].name == "cpu.window"
    assert [op.result.type.dtype.bytes for op in ops_of(proto, "loop", "loop.alloc")].count(4) == 1
    shapes = [(2, 5, 9, 19), (1, 3, 3, 19)]
    check(
        proto, *({"x": np.random.default_rng(0).integers(0, 256, s).astype(dtype)} for s in shapes)
    )


@pytest.mark.parametrize(("perm", "kernels"), [([0, 1, 2, 3], 2), ([0, 2, 3, 1], 1)])
def test_upsampled_pixels_are_gathered_unless_their_channels_stay_together(perm, kernels):
    proto = model(
        f"""(float[n, 5, 7, 20] x) => (float y) {{
            planes = Transpose<perm = [0, 3, 1, 2]>(x)
            larger = ConvTranspose<strides = [2, 2]>(planes, w)
            y = Transpose<perm = {perm}>(larger)
        }}""",
        w=random(20, 16, 2, 2),
    )
    assert len(schedules(proto)) == kernels
    check(proto, {"x": random(2, 5, 7, 20)})
