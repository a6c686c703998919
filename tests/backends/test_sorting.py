"""Top-k, sorts, NonZero and non-maximum suppression: their schedules and their answers."""

import numpy as np
import pytest

from onnxcc.backends.targets.processors import find_target
from onnxcc.dialects.dtypes import DType
from tests.models import assert_same, compiled, model, onnxruntime_outputs, ops_of, random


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


def test_suppression_sorts_more_candidates_when_the_first_all_overlap():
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
