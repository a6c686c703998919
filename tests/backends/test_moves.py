"""Transposes, tiles, gathers, resampling and outer reductions: their schedules and answers."""

import re

import numpy as np
import pytest

import onnxcc
from tests.models import check, compiled, model, random

ROI_ALIGN = "RoiAlign <output_height = 3, output_width = 5{}> (x, regions, images)"
REGIONS = "float[n, 20, 9, 11] x, float[r, 4] regions, int64[r] images"
CONSTANTS = {
    "first": [0],
    "zero": 0,
    "twice": [2, 3],
    "flat": [0, -1],
    "scales": np.float32([1, 1, 2, 2]),
    "sizes": [1, 3, 17, 19],
}


def one_node(inputs, nodes):
    used = {name: value for name, value in CONSTANTS.items() if re.search(rf"\b{name}\b", nodes)}
    return model(f"({inputs}) => (float y) {{ {nodes} }}", **used)


def schedules(proto, target):
    """Each kernel's schedule, with the number of vectors of a generic one."""
    text = onnxcc.emit(proto, "scheduled", target=target)
    return ["".join(each) for each in re.findall(r"#cpu\.(\w+)<(?:vectors =( \d))?", text)]


SHARED = ["transpose", "generic 4", "transpose"]
FAMILIES = {
    "transpose": ("float[n, m] x", "y = Transpose(x)", ["transpose"]),
    "fused": ("float[40, m] x, float[40] b", "t = Transpose(x) y = Add(t, b)", ["transpose"]),
    "flattened": (
        "float[n, 24, 7, 9] x",
        "t = Transpose <perm = [0, 2, 3, 1]> (x) y = Reshape(t, flat)",
        ["transpose"],
    ),
    "whole rows": ("float[n, m, 64] x", "y = Transpose <perm = [1, 0, 2]> (x)", ["generic 1"]),
    "three channels": ("float[3, n] x", "y = Transpose(x)", ["generic 1"]),
    "outer sum": ("float[n, m] x", "y = ReduceSum(x, first)", ["stream"]),
    "short outer sum": ("float[8, m] x", "y = ReduceSum(x, first)", ["generic 4"]),
    "outer scan": ("float[n, m] x", "y = CumSum(x, zero)", ["stream"]),
    "log-softmax": ("float[n, m] x", "y = LogSoftmax(x)", ["row_blocks", "generic 1", "generic 0"]),
    "vocabulary": ("float[n, 50257] x", "y = LogSoftmax(x)", ["generic 0"]),
    "roi-align": (REGIONS, f"y = {ROI_ALIGN.format('')}", SHARED),
    "grid-sample": ("float[n, 32, 9, 9] x, float[n, 8, 8, 2] g", "y = GridSample(x, g)", SHARED),
    "resize": (
        "float[n, 3, 20, 20] x",
        'y = Resize <mode = "linear"> (x, "", scales)',
        [*SHARED, "generic 4"],
    ),
}


@pytest.mark.parametrize("target", ["avx2", "avx512"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gets_its_schedules(family, target):
    inputs, nodes, expected = FAMILIES[family]
    found = schedules(one_node(inputs, nodes), target)
    tables = found[: -len(expected)] if family == "grid-sample" else []
    assert found == [*tables, *expected]


@pytest.mark.parametrize(("length", "prefetches"), [(50257, True), (1000, False)])
def test_a_softmax_prefetches_only_long_rows(length, prefetches):
    text = onnxcc.emit(one_node(f"float[n, {length}] x", "y = Softmax(x)"), "kernel")
    assert ("kernel.prefetch" in text) == prefetches


def test_a_sparsely_sampled_tensor_is_not_transposed():
    inputs = "float[1, 20, 99, 99] x, float[2, 4] regions, int64[2] images"
    proto = one_node(inputs, f"y = {ROI_ALIGN.format('')}")
    assert schedules(proto, "avx2") == SHARED[1:]


def test_a_tile_divides_no_index():
    text = onnxcc.emit(one_node("float[n, m] x", "y = Tile(x, twice)"), "loop")
    assert "mod(" not in text and "floordiv(" not in text


@pytest.mark.parametrize(
    ("inputs", "nodes"),
    [
        ("float[64, 3] x", "y = Transpose(x)"),
        ("float[3, 64] x", "y = Transpose(x)"),
        ("float[1, 1, 32, 32] x", "y = SpaceToDepth <blocksize = 2> (x)"),
        ("float[1, 4, 32, 32] x", "y = DepthToSpace <blocksize = 2> (x)"),
        ("float[1, 1, 32, 32] x", 'y = Resize(x, "", scales)'),
    ],
)
def test_neighbouring_elements_are_loaded_as_vectors(inputs, nodes):
    text = onnxcc.emit(one_node(inputs, nodes), "kernel", target="avx2")
    loads = re.findall(r"kernel\.load.* : (.*f32>?)", text)
    assert loads and all(each.startswith("vector") for each in loads)


@pytest.mark.slow
def test_resampling_with_shared_indices_is_right():
    proto = model(
        f"""({REGIONS}, float[n, 6, 7, 2] grid, float[1, 3, h, w] image)
            => (float mean, float fixed, float sampled, float small, float large) {{
            mean = {ROI_ALIGN.format("")}
            fixed = {ROI_ALIGN.format(", sampling_ratio = 1")}
            sampled = GridSample(x, grid)
            small = Resize <mode = "linear", antialias = 1> (image, "", "", sizes)
            large = Resize <mode = "cubic"> (x, "", scales)
        }}""",
        sizes=CONSTANTS["sizes"],
        scales=CONSTANTS["scales"],
    )
    feed = {
        "x": random(2, 20, 9, 11),
        "regions": np.float32([[0, 0, 10, 8], [-3, 2, 4, 14], [5, 5, 5.5, 6]]),
        "images": np.array([1, 0, 1]),
        "grid": random(2, 6, 7, 2),
        "image": random(1, 3, 40, 67),
    }
    sparse = {"regions": feed["regions"][1:2], "images": feed["images"][:1]}
    check(proto, feed, feed | sparse, atol=1e-4)


def test_outer_reductions_are_the_same_bits_on_any_number_of_threads():
    text = "(float[n, m] x) => (float y, float z) { y = ReduceSum(x, first) z = CumSum(x, zero) }"
    proto, x = model(text, first=[0], zero=0), random(301, 2100)
    for threads in (1, 3):
        outputs = compiled(proto, threads).run({"x": x})
        np.testing.assert_array_equal(outputs["z"], np.cumsum(x, 0))
        np.testing.assert_array_equal(outputs["y"], outputs["z"][-1:])


def test_log_softmax_keeps_small_terms_and_counts_ties():
    library = compiled(one_node("float[n, m] x", "y = LogSoftmax(x)"))
    for length in (3, 5000):
        x = np.full((20, length), -30, np.float32)
        x[:, 0], x[::2, -1] = 0, 0
        others = (x < 0).sum(1, keepdims=True) * np.exp(-30.0) + (x[:, -1:] == 0)
        np.testing.assert_allclose(library.run({"x": x})["y"], x - np.log1p(others), rtol=1e-5)
