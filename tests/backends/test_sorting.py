"""Top-k, sorts, NonZero and non-maximum suppression: their schedules and their answers."""

import numpy as np
import pytest

from onnxcc.backends.targets.processors import find_target
from onnxcc.dialects.dtypes import DType
from tests.lowering.programs import agree
from tests.models import assert_same, check, compiled, model, onnxruntime_outputs, ops_of, random


def schedules(shape, k, axis=-1):
    text = f"(float[{shape}] x) => (float y) {{ y, i = TopK <axis = {axis}> (x, k) }}"
    [op] = ops_of(model(text, k=np.int64([k])), "scheduled", "loop.sort")
    return [variant.name for variant in op.variants]


def test_long_rows_are_filtered_and_short_ones_share_a_vector():
    assert schedules("n, 50257", 50) == schedules("50257", 50257) == ["cpu.top_k"]
    assert schedules("2048, 64", 4) == ["cpu.insertion_sort"]
    assert schedules("n, 64", 4) == ["cpu.insertion_sort", "cpu.top_k"]
    assert schedules("1, 64", 4) == ["cpu.top_k"]


def test_an_outer_axis_is_read_along_memory():
    assert schedules("1000, 64", 3, axis=0) == ["cpu.insertion_sort"]
    assert schedules("64, 1000", 3, axis=1) == ["cpu.top_k"]


def rows_of(dtype, length):
    """Rows that defeat a threshold: ties, sorted runs, periodic peaks and the type's extremes."""
    rng, ramp = np.random.default_rng(length), np.arange(length)
    extremes = [*dtype.limits, 0, 1] + [np.nan, -np.nan, np.inf, -np.inf, -0.0] * dtype.is_float
    extremes = np.array(extremes, dtype.numpy)
    noise = rng.integers(0, 256, length * dtype.bytes, np.uint8).view(dtype.numpy)
    ordinary = [ramp, ramp[::-1], 0 * ramp, ramp * (ramp % 64 == 5), rng.integers(0, 3, length)]
    special = [noise, rng.choice(extremes, length), extremes[0 * ramp], extremes[0 * ramp + 1]]
    return np.stack([*(row.astype(dtype.numpy) for row in ordinary), *special])


@pytest.mark.parametrize(
    ("name", "dtype", "target"),
    [
        ("float", DType.F32, None),
        ("uint64", DType.U64, None),
        ("double", DType.F64, "avx2"),
        ("int8", DType.I8, "avx2"),
        pytest.param("uint32", DType.U32, "sse2", marks=pytest.mark.slow),
        pytest.param("int64", DType.I64, "sse2", marks=pytest.mark.slow),
        pytest.param("float16", DType.F16, None, marks=pytest.mark.slow),
    ],
)
def test_top_k_is_the_start_of_a_stable_sort(name, dtype, target):
    if not find_target(target).runs_here:
        pytest.skip(f"this CPU lacks {target}")
    text = f"""({name}[n, m] x, int64[1] k) => (int64 low, int64 high) {{
        a, low = TopK <largest = 0> (x, k)  t = Transpose(x)  b, high = TopK <axis = 0> (t, k) }}"""
    library = compiled(model(text), target=target)
    for length in (0, 1, 2, 17, 64, 65, 200, 3001):
        x = rows_of(dtype, length)
        ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
        low, high = (np.argsort(keys, stable=True) for keys in (ranks, -ranks))
        for k in {min(k, length) for k in (0, 1, 3, 16, 50, 300, length)}:
            for rows in (slice(None), slice(5, 7)):
                got = library.run({"x": x[rows], "k": np.int64([k])})
                assert_same(got["low"], low[rows, :k])
                assert_same(got["high"], high[rows, :k].T)


def test_top_k_of_a_vocabulary_sorts_nothing_whole():
    proto = model("(float[n, 50257] x) => (float y, int64 i) { y, i = TopK(x, k) }", k=[50])
    [op] = ops_of(proto, "scheduled", "loop.sort")
    assert op.sizes("n", "key") == (50, 50257)
    feed = {"x": random(3, 50257)}
    for got, expected in zip(
        compiled(proto).run(feed).values(), onnxruntime_outputs(proto, feed), strict=True
    ):
        assert_same(got, expected, 0, 0)


def test_non_zero_keeps_a_few_bits_for_each_element():
    library = compiled(model("(float[n, m, 7] x) => (int64 y) { y = NonZero(x) }"))
    for shape in [(0, 3), (1, 1), (1, 9), (8, 8), (64, 1), (300, 501)]:
        x = random(*shape, 7)
        for least in (-np.inf, 1.5, np.inf):
            kept = np.where(x > least, x, np.float32(0))
            assert_same(library.run({"x": kept})["y"], np.argwhere(kept).T)
    assert library.workspace_bytes < x.size


def test_suppression_goes_on_past_any_number_of_overlapping_boxes():
    proto = model(
        """(float[1, n, 4] boxes, float[1, 1, n] scores) => (int64 y) {
            y = NonMaxSuppression <center_point_box = 1> (boxes, scores, most, overlap) }""",
        most=[3],
        overlap=np.float32([0.5]),
    )
    assert len(ops_of(proto, "optimized", "graph.suppress")) == 1
    library = compiled(proto)
    for apart in ([], [999], [20, 500, 998]):
        boxes = np.ones((1, 1000, 4), np.float32)
        boxes[0, apart, 0] = apart
        scores = -np.arange(1000, dtype=np.float32).reshape(1, 1, -1)
        got = library.run({"boxes": boxes, "scores": scores})["y"]
        assert got[:, 2].tolist() == [0, *apart][:3]


def test_unique_orders_long_rows_by_their_first_difference():
    text = """(float[n, m] x) => (float y, int64 first, int64 inverse) {
        y, first, inverse = Unique <axis = 0> (x) }"""
    proto, rng = model(text), np.random.default_rng(0)
    assert len(ops_of(proto, "optimized", "graph.sort_rows")) == 1
    kinds = np.float32(rng.random((30, 40)) < 0.05)
    feeds = ({"x": kinds[rng.integers(30, size=count)]} for count in (1, 2, 500))
    check(proto, *feeds, oracle=lambda _, feed: np.unique(feed["x"], True, True, axis=0))


def test_unique_takes_long_rows_with_nans_and_zeros_of_either_sign_as_equal():
    x = np.tile(np.float32([np.nan, 0]), (4, 10))
    x[1] *= -1
    x[2, -1], x[3, 0] = -1, np.inf
    proto = model("(float[4, 20] x) => (int64 y) { rows, firsts, y = Unique <axis = 0> (x) }")
    assert agree(proto, {"x": x}).run({"x": x})["y"].tolist() == [2, 2, 1, 0]


def test_suppression_of_many_boxes_takes_longer_blocks():
    proto = model(
        """(float[1, n, 4] boxes, float[1, 2, n] scores) => (int64 y) {
            y = NonMaxSuppression(boxes, scores, most, overlap, least) }""",
        most=[40],
        overlap=np.float32([0.1]),
        least=np.float32([-1]),
    )
    check(proto, {"boxes": random(1, 70001, 4), "scores": random(1, 2, 70001).round(1)})


@pytest.mark.parametrize("count", [0, 1, 65])
def test_selection_at_fixed_sizes_and_without_optional_inputs(count):
    proto = model(
        f"""(float[2, {count}, 4] boxes, float[2, 5, {count}] scores)
            => (int64 none, int64 some, int64 found, int64 best, int64 firsts) {{
            none = NonMaxSuppression(boxes, scores)  some = NonMaxSuppression(boxes, scores, most)
            positive = Relu(scores)  found = NonZero(positive)
            top, best = TopK <axis = 1> (scores, most)
            rows, firsts = Unique <axis = 1> (positive) }}""",
        most=[2],
    )
    feed = {"boxes": random(2, count, 4), "scores": random(2, 5, count)}
    assert agree(proto, feed).run(feed)["none"].shape == (0, 3)
