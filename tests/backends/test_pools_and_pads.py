"""Pools run as separable filters, and padded rows are split into an interior and borders."""

import re

import numpy as np
import onnx
import pytest

import onnxcc
from onnxcc.backends.targets.processors import find_target
from tests.models import assert_same, compiled, model, onnxruntime_outputs, random

TARGETS = pytest.mark.parametrize("target", [None, pytest.param("sse2", marks=pytest.mark.slow)])


def graph(inputs, nodes, **weights):
    """A model whose outputs are y0, y1 and so on, one for each node."""
    body = "\n".join(node.format(y=f"y{n}") for n, node in enumerate(nodes))
    outputs = ", ".join(f"y{n}" for n in range(len(nodes)))
    proto = model(f"({inputs}) => ({outputs}) {{ {body} }}", opset=22, **weights)
    return onnx.shape_inference.infer_shapes(proto)


def schedules(proto, **options):
    return re.findall(r"#cpu\.(\w+)", onnxcc.emit(proto, "scheduled", **options))


def build(proto, target):
    if target and not find_target(target).runs_here:
        pytest.skip(f"this machine does not run {target}")
    return compiled(proto, target=target)


def assert_as_onnxruntime(proto, feeds, target):
    library = build(proto, target)
    for feed in feeds:
        got = library.run(feed)
        for output, want in zip(proto.graph.output, onnxruntime_outputs(proto, feed), strict=True):
            assert_same(got[output.name], want)


def channels_last(node):
    """`node` on the planes of `x`, between two transposes that cancel."""
    inner = node.replace("(x", "({y}_in").replace("{y} =", "{y}_out =")
    first, last = "Transpose <perm = [0, 3, 1, 2]>", "Transpose <perm = [0, 2, 3, 1]>"
    return f"{{y}}_in = {first} (x) {inner} {{y}} = {last} ({{y}}_out)"


POOLS = [
    "{y} = MaxPool <kernel_shape = [5, 5], pads = [2, 2, 2, 2]> (x)",
    """{y} = MaxPool <kernel_shape = [4, 3], pads = [1, 1, 1, 0], strides = [2, 2],
        ceil_mode = 1> (x)""",
    "{y} = MaxPool <kernel_shape = [3, 4], pads = [2, 1, 0, 3], dilations = [2, 2]> (x)",
    "{y} = AveragePool <kernel_shape = [19, 21], pads = [9, 10, 9, 10], strides = [1, 3]> (x)",
    """{y} = AveragePool <kernel_shape = [2, 23], pads = [0, 11, 1, 11], strides = [1, 10],
        count_include_pad = 1> (x)""",
    '{y} = LpPool <kernel_shape = [4, 4], strides = [3, 3], auto_pad = "SAME_UPPER"> (x)',
    "{y} = MaxPool <kernel_shape = [11, 1], pads = [5, 0, 5, 0], strides = [1, 2]> (x)",
]


@TARGETS
@pytest.mark.parametrize("is_last", [False, True], ids=["first", "last"])
@pytest.mark.parametrize(
    "is_open", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["fixed", "open"]
)
def test_pools_of_images(is_last, is_open, target):
    sizes = [(19, 37, 45), (3, 5, 7), (2, 6, 4500)] if is_open else [(19, 21, 37)]
    axes = ["c", "h", "w"] if is_open else list(sizes[0])
    order = [1, 2, 0] if is_last else [0, 1, 2]
    shape = ", ".join(str(axes[axis]) for axis in order)
    proto = graph(f"float[2, {shape}] x", list(map(channels_last, POOLS)) if is_last else POOLS)
    assert schedules(proto).count("separable_pool") == len(POOLS)
    feeds = [{"x": random(2, *(size[axis] for axis in order))} for size in sizes]
    assert_as_onnxruntime(proto, feeds, target)


@TARGETS
def test_pools_of_other_ranks_and_types(target):
    nodes = [
        "{y} = MaxPool <kernel_shape = [3], pads = [1, 1], strides = [2]> (line)",
        "{y} = AveragePool <kernel_shape = [400], strides = [160]> (line)",
        "{y} = MaxPool <kernel_shape = [3, 3, 3], pads = [1, 0, 1, 1, 1, 1]> (volume)",
        "{y} = AveragePool <kernel_shape = [2, 2, 2], strides = [2, 2, 2]> (volume)",
        "{y} = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]> (bytes)",
        "{y} = MaxPool <kernel_shape = [2, 3], pads = [1, 1, 1, 1]> (precise)",
        "{y} = MaxPool <kernel_shape = [3, 2], strides = [1, 2]> (half)",
    ]
    feed = {
        "line": random(1, 1, 9001),
        "volume": random(1, 2, 5, 6, 19),
        "bytes": random(1, 2, 7, 150, dtype=np.int8),
        "precise": random(1, 2, 3, 11, dtype=np.float64),
        "half": random(1, 2, 5, 41, dtype=np.float16),
    }
    inputs = """float[1, 1, 9001] line, float[1, 2, 5, 6, 19] volume, int8[1, 2, 7, 150] bytes,
        double[1, 2, 3, 11] precise, float16[1, 2, 5, 41] half"""
    proto = graph(inputs, nodes)
    assert schedules(proto).count("separable_pool") == len(nodes)
    assert_as_onnxruntime(proto, [feed], target)


def test_a_nan_reaches_exactly_the_maxima_whose_windows_hold_it():
    proto = graph("float[n, 1, 9, 40] x", POOLS[:1])
    x = random(25, 1, 9, 40)
    x[np.arange(25), 0, np.arange(25) % 9, np.arange(25) * 3 % 40] = np.nan
    x[:, :, :, 30:] = np.where(np.isnan(x[:, :, :, 30:]), np.nan, -np.inf)
    padded = np.pad(x, [(0, 0), (0, 0), (2, 2), (2, 2)], constant_values=-np.inf)
    want = np.lib.stride_tricks.sliding_window_view(padded, (5, 5), (2, 3)).max((4, 5))
    np.testing.assert_array_equal(compiled(proto).run({"x": x})["y0"], want)


@pytest.mark.parametrize("target", ["avx2", "avx512"])
@pytest.mark.parametrize(("side", "schedule"), [(3, "window"), (13, "separable_pool")])
def test_only_a_large_window_over_channels_takes_two_passes(side, schedule, target):
    node = f"{{y}} = MaxPool <kernel_shape = [{side}, {side}], pads = [1, 1, 1, 1]> (x)"
    proto = graph("float[n, 20, 20, 64] x", [channels_last(node)])
    assert schedules(proto, target=target) == [schedule]


@pytest.mark.parametrize(
    "reader",
    [
        "Flatten(most)",
        "Transpose <perm = [0, 2, 3, 1]> (most)",
        "GlobalAveragePool(most)",
        "Add(most, mean)",
        "Concat <axis = 1> (most, mean)",
    ],
)
def test_a_pool_keeps_its_schedule_whatever_reads_it(reader):
    window = "<kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (x)"
    nodes = f"most = MaxPool {window} mean = AveragePool {window} {{y}} = {reader}"
    found = schedules(graph("float[n, 8, 20, 20] x", [nodes]))
    assert found.count("separable_pool") == 1 + ("mean" in reader)


MODES = ["constant", "reflect", "edge", "wrap"]
PADS = [f'{{y}} = Pad <mode = "{mode}"> (x, pads)' for mode in MODES]


def assert_pads_as_numpy(library, x, pads, fed=False):
    pairs = np.reshape(pads, (2, -1)).T
    kept = x[tuple(slice(max(-a, 0), min(b, 0) or None) for a, b in pairs)]
    got = library.run({"x": x, "pads": np.int64(pads)} if fed else {"x": x})
    for n, mode in enumerate(MODES):
        assert_same(got[f"y{n}"], np.pad(kept, np.maximum(pairs, 0), mode), 0, 0)


@TARGETS
@pytest.mark.parametrize(
    ("type_", "dtype", "pads", "shapes"),
    [
        ("float[n, 5, 37]", np.float32, [0, 2, 3, 0, 1, 19], [(2, 5, 37), (0, 5, 37)]),
        ("int8[h, w]", np.int8, [1, 2, 0, 70], [(1, 1), (3, 64), (2, 20_000)]),
        ("float[h, w, 3]", np.float32, [2, 6, 0, 1, 2, 0], [(1, 1, 3), (4, 9, 3), (2, 9000, 3)]),
        ("float16[w]", np.float16, [-3, 5], [(4,), (100,)]),
    ],
)
def test_constant_pads_in_each_mode(type_, dtype, pads, shapes, target):
    proto = graph(f"{type_} x", PADS, pads=pads)
    assert schedules(proto) == ["borders"] * len(MODES)
    library = build(proto, target)
    for shape in shapes:
        assert_pads_as_numpy(library, random(*shape, dtype=dtype), pads)


@TARGETS
def test_fed_pads_in_each_mode(target):
    proto = graph("float[h, w] x, int64[4] pads", PADS)
    assert schedules(proto).count("borders") == len(MODES)
    library = build(proto, target)
    for pads in ([0, 0, 0, 0], [1, 3, 2, 50], [-1, 40, 9, -5], [2, -20, -2, 1]):
        assert_pads_as_numpy(library, random(4, 37), pads, fed=True)


@TARGETS
def test_fed_pads_copy_whole_rows_of_pixels_unless_they_pad_the_channels(target):
    proto = graph("float[h, w, 3] x, int64[6] pads", PADS[:1])
    library = build(proto, target)
    for channels in ((0, 0), (1, -1), (-1, 1), (0, 2), (-1, 0)):
        for shape, pairs in (((4, 37), [(1, 2), (3, 9)]), ((2, 3000), [(-1, 0), (2, -5)])):
            x, margins = random(*shape, 3), np.int64([*pairs, channels])
            kept = x[tuple(slice(max(-a, 0), min(b, 0) or None) for a, b in margins)]
            got = library.run({"x": x, "pads": margins.T.ravel()})["y0"]
            assert_same(got, np.pad(kept, np.maximum(margins, 0)), 0, 0)


@pytest.mark.parametrize("target", ["avx2", "avx512"])
def test_padded_rows_need_no_mask_and_no_gather(target):
    proto = graph("float[n, 8, 50, 50] x", [*PADS, *POOLS], pads=[0, 0, 3, 3] * 2)
    assert "llvm.masked" not in onnxcc.emit(proto, "llvm", target=target)


def test_a_wide_tail_with_a_loop_keeps_to_vectors_that_llvm_can_split():
    node = "{y} = Col2Im <pads = [1, 1, 1, 1]> (x, image, block)"
    proto = graph("float[1, 18, 168] x", [node], image=[3, 56], block=[3, 3])
    text = onnxcc.emit(proto, "llvm", target="avx512")
    assert set(re.findall(r"<(\d+) x float>", text)) == {"32", "16", "8"}
    assert "masked.gather" not in text
    assert_as_onnxruntime(proto, [{"x": random(1, 18, 168)}], None)


def test_a_flattened_pad_keeps_its_schedule_and_its_values():
    node = '{y}_padded = Pad <mode = "edge"> (x, PADS) {y} = Flatten({y}_padded)'
    pads = {"rows": [0, 19, 0, 0, 0, 0, 0, 0], "frame": [0, 1, 2, 0, 0, 1, 2, 0]}
    nodes = [node.replace("PADS", name) for name in pads]
    assert schedules(graph("float[2, 4, 9, 3] x", nodes, **pads)) == ["borders"] * 2
    proto = graph("float[2, 4, w, 3] x", nodes, **pads)
    assert_as_onnxruntime(proto, [{"x": random(2, 4, 2, 3)}], None)


def test_overlapping_strided_blocks_are_read_without_gathers():
    node = "{y} = Col2Im <pads = [1, 1, 1, 1], strides = [2, 2]> (x, image, block)"
    proto = graph("float[n, 18, 196] x", [node], image=[28, 28], block=[3, 3])
    assert "masked.gather" not in onnxcc.emit(proto, "llvm", target="avx512")
    assert_as_onnxruntime(proto, [{"x": random(1, 18, 196)}], None)
