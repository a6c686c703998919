"""Convolutions that are vectorised along their pixels: when they are, and what they give."""

from dataclasses import dataclass

import numpy as np
import pytest

from onnxcc.backends.cpu.direct import choice
from onnxcc.compiler import Compilation
from onnxcc.dialects import loop
from onnxcc.dialects import module as modules
from onnxcc.options import Options
from tests.models import assert_same, check, compiled, model, onnxruntime_outputs, random


@dataclass
class Layer:
    channels: int
    filters: int
    sides: tuple
    window: tuple
    attributes: str = 'auto_pad = "SAME_UPPER"'
    groups: int = 1
    layouts: str = "ff"
    """Whether the input's channels, and the output's, come first or last."""

    def shape(self, batch, sides):
        if self.layouts[0] == "f":
            return batch, self.channels, *sides
        return batch, *sides, self.channels

    def proto(self, dtype=np.float32):
        axes = list(range(len(self.sides) + 2))
        before = axes if self.layouts[0] == "f" else [0, axes[-1], *axes[1:-1]]
        after = axes if self.layouts[1] == "f" else [0, *axes[2:], 1]
        name = {np.float16: "float16", np.float32: "float", np.float64: "double"}[dtype]
        shape = ", ".join(map(str, self.shape("n", self.sides)))
        return model(
            f"""({name}[{shape}] x) => ({name} y) {{
                planes = Transpose<perm = {before}>(x)
                sums = Conv<group = {self.groups}, {self.attributes}>(planes, w, b)
                y = Transpose<perm = {after}>(sums)
            }}""",
            w=random(self.filters, self.channels // self.groups, *self.window, dtype=dtype),
            b=random(self.filters, dtype=dtype),
        )


def schedules(proto, target="avx2"):
    module = Compilation(proto, Options(target=target)).lower("scheduled")
    modules.verify(module)
    return [op.variants[-1] for op in module.walk() if isinstance(op, loop.KernelOp)]


@pytest.fixture
def always_direct(monkeypatch):
    monkeypatch.setattr(choice._Costs, "along_pixels", lambda self: 0)


DIRECT = {
    "depthwise": Layer(96, 96, (56, 56), (7, 7), groups=96),
    "depthwise-of-open-size": Layer(144, 144, ("h", "w"), (3, 3), "strides = [2, 2]", 144),
    "multiplier": Layer(96, 192, (56, 56), (3, 3), groups=96),
    "multiplier-in-a-network": Layer(96, 192, (56, 56), (3, 3), groups=96, layouts="ll"),
    "groups": Layer(128, 128, (56, 56), (3, 3), groups=32),
    "groups-in-a-network": Layer(128, 128, (56, 56), (3, 3), groups=32, layouts="ll"),
    "last-layer": Layer(64, 3, (128, 128), (3, 3), layouts="lf"),
    "waveform": Layer(1, 512, (16000,), (10,), "strides = [5]"),
    "volume": Layer(4, 24, (16, 32, 32), (3, 3, 3)),
}
NOT_DIRECT = {
    "first-layer": Layer(3, 32, (224, 224), (3, 3), "strides = [2, 2]", layouts="fl"),
    "pointwise": Layer(96, 24, (56, 56), (1, 1), layouts="ll"),
    "depthwise": Layer(96, 96, (56, 56), (3, 3), groups=96, layouts="ll"),
    "wide-groups": Layer(1024, 1024, (7, 7), (3, 3), groups=32, layouts="ll"),
    "few-pixels": Layer(256, 256, (4, 4), (3, 3)),
}


@pytest.mark.parametrize("target", ["avx2", "avx512"])
@pytest.mark.parametrize("name", DIRECT)
def test_a_layer_is_one_direct_kernel(name, target):
    assert [each.name for each in schedules(DIRECT[name].proto(), target)] == ["cpu.direct_conv"]


@pytest.mark.parametrize("target", ["avx2", "avx512"])
@pytest.mark.parametrize("name", NOT_DIRECT)
def test_a_layer_that_fills_vectors_with_its_filters_keeps_them(name, target):
    assert "cpu.direct_conv" not in [x.name for x in schedules(NOT_DIRECT[name].proto(), target)]


def test_a_depthwise_tile_shares_loads_between_rows_and_a_network_takes_several_groups():
    [depthwise], [grouped] = (
        schedules(DIRECT[x].proto()) for x in ("depthwise", "groups-in-a-network")
    )
    assert dict(depthwise.parameters)["stacked"] == 1
    assert dict(grouped.parameters)["groups"] == 2


@pytest.mark.parametrize("layouts", ["ff", "ll"])
@pytest.mark.parametrize(
    "layer",
    [
        (6, 6, (19, 21), (3, 3), "pads = [1, 1, 1, 1]", 6),
        (6, 39, (9, 70), (3, 5), "pads = [2, 0, 1, 3], strides = [2, 3]", 3),
        (5, 53, (7, 7), (2, 3), "pads = [4, 3, 0, 5], dilations = [3, 2]"),
        (4, 4, (11, 23), (3, 4), "pads = [1, 2, 3, 4], strides = [4, 2], dilations = [6, 3]", 2),
        (70, 2, (41, 300), (3, 3), "pads = [1, 1, 1, 1]"),
        (1, 13, (20011,), (23,), "pads = [5, 9], strides = [10]"),
        (2, 3, (5, 4, 18), (3, 1, 2), "pads = [1, 0, 1, 2, 1, 0], strides = [2, 1, 1]"),
    ],
    ids=["depthwise", "strided", "dilated", "both", "blocks", "signal", "volume"],
)
def test_any_geometry_in_either_layout(always_direct, layer, layouts):
    layer = Layer(*layer, layouts=layouts)
    proto, feed = layer.proto(), {"x": random(*layer.shape(2, layer.sides))}
    assert_same(compiled(proto).run(feed)["y"], *onnxruntime_outputs(proto, feed), atol=1e-4)


@pytest.mark.parametrize(
    ("layouts", "strides"),
    [
        ("ff", 2),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [("ff", 1), ("fl", 2), ("lf", 2)]
        ),
    ],
)
def test_sizes_that_only_a_run_knows(always_direct, layouts, strides):
    attributes = f'auto_pad = "SAME_LOWER", strides = [{strides}, {strides}]'
    layer = Layer(4, 6, ("h", "w"), (4, 3), attributes, 2, layouts)
    sizes = [(1, (1, 1)), (0, (3, 3)), (2, (9, 7)), (1, (90, 33)), (1, (5, 1100))]
    check(layer.proto(), *({"x": random(*layer.shape(*size))} for size in sizes))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 1e-2), (np.float64, 1e-5)])
def test_other_floats(dtype, tolerance):
    layer, x = Layer(8, 16, (20, 20), (3, 3), groups=8), random(1, 8, 20, 20, dtype=dtype)
    assert [each.name for each in schedules(layer.proto(dtype))] == ["cpu.direct_conv"]
    [expected] = onnxruntime_outputs(layer.proto(), {"x": x.astype(np.float32)})
    got = compiled(layer.proto(dtype)).run({"x": x})["y"]
    assert_same(got, expected.astype(dtype), tolerance, tolerance)


def test_the_default_expansion_means_the_same():
    layer = Layer(6, 12, (20, 20), (3, 2), "pads = [1, 0, 2, 1], strides = [2, 1]", 3)
    proto, feed = layer.proto(), {"x": random(1, 6, 20, 20)}
    assert [each.name for each in schedules(proto)] == ["cpu.direct_conv"]
    library = compiled(proto, enabled=("expand-structured",))
    assert_same(library.run(feed)["y"], *onnxruntime_outputs(proto, feed))


def integer_depthwise(window):
    return model(
        """(uint8[1, 4, 40, 40] x, uint8 zero) => (int32 y) {
            y = ConvInteger<group = 4, pads = [1, 1, 1, 1]>(x, w, zero)
        }""",
        w=np.full((4, 1, window, window), -127, np.int8),
    )


@pytest.mark.parametrize(("window", "is_direct"), [(3, True), (22, True), (23, False)])
def test_bytes_are_summed_as_floats_only_while_that_is_exact(window, is_direct):
    proto, x = integer_depthwise(window), np.full((1, 4, 40, 40), 255, np.uint8)
    assert (schedules(proto)[-1].name == "cpu.direct_conv") == is_direct
    check(proto, *({"x": x, "zero": np.array(zero, np.uint8)} for zero in (0, 7)))


def test_nan_reaches_only_its_windows_and_threads_change_no_bit(always_direct):
    proto, x = Layer(4, 60, (30, 30), (3, 3)).proto(), random(1, 4, 30, 30)
    x[0, 1, 10, 29] = np.nan
    one, three = (compiled(proto, threads).run({"x": x})["y"] for threads in (1, 3))
    assert np.isnan(one).sum() == np.isnan(one[0, :, 9:12, 28:]).sum() == 60 * 6
    assert_same(three, one, rtol=0, atol=0)
