"""Sorts, long scans and non-maximum suppression on the GPU, whose results are exact."""

import numpy as np
import pytest

from onnxcc.backends.cuda import merging
from onnxcc.dialects import grid
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.module import to_text
from tests.cuda.devices import agree, gpu_module, on_gpu, providers_of
from tests.lowering.programs import program
from tests.models import compiled, model, random

F32, I64 = DType.F32, DType.I64
EXACT = {"rtol": 0, "atol": 0}


def with_ties(*shape, dtype=np.float32):
    """Few distinct values, among them both zeros, the type's extremes and NaN."""
    if dtype is np.int64:
        special = [np.iinfo(dtype).min, np.iinfo(dtype).max]
    else:
        special = [np.nan, -np.nan, np.inf, -np.inf, -0.0]
    values = np.array([*special, *range(-40, 40)], dtype)
    return np.random.default_rng(shape).choice(values, shape)


def launches(proto):
    return sum(isinstance(op, grid.LaunchGridOp) for op in gpu_module(proto, "kernel").walk())


def test_a_block_sorts_several_short_rows_and_keeps_ties_in_order():
    proto = program(lambda x: tensors.argsort(x), x=(I64, "m", 45))
    agree(proto, *({"x": with_ties(m, 45, dtype=np.int64)} for m in (0, 1, 19)))
    assert launches(proto) == 1


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [F32, I64])
def test_rows_of_any_length_are_sorted(dtype, monkeypatch):
    monkeypatch.setattr(merging, "FAN_IN", 2)  # so that five chunks need every merge
    proto = program(lambda x: tensors.argsort(x, descending=dtype is F32), x=(dtype, "m", "n"))
    sizes = [(2, 0), (3, 1), (2, 77), (1, 2048), (2, 2049), (1, 9000)]
    agree(proto, *({"x": with_ties(*size, dtype=dtype.numpy.type)} for size in sizes))


@pytest.mark.slow
def test_top_k_for_any_k():
    text = "(float[2, 4500] x, int64[1] k) => (float y, int64 i) { y, i = TopK(x, k) }"
    feeds = ({"x": with_ties(2, 4500), "k": np.array([k])} for k in (0, 1, 500, 3000))
    agree(model(text), *feeds, **EXACT)


@pytest.mark.slow
def test_top_k_of_a_vocabulary_runs_on_the_gpu():
    text = "(float16[1, 150000] x) => (float16 y, int64 i) { y, i = TopK(x, k) }"
    proto = model(text, k=np.array([50]))
    agree(proto, {"x": random(1, 150000, dtype=np.float16)}, **EXACT)
    assert providers_of(proto, simulates=False) == ["cuda"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("combiner", "shape", "axis"), [("add", (2, 9001), 1), ("max", (8192, 3), 0)]
)
def test_blocks_share_a_long_scan(combiner, shape, axis):
    proto = program(lambda x: tensors.scan(combiner, x, axis), x=(F32, *shape))
    x = np.rint(random(*shape) * 9)
    x[-1, -1], x.flat[17000] = np.inf, np.nan
    agree(proto, {"x": x}, **EXACT)
    assert launches(proto) == 3


@pytest.mark.slow
@pytest.mark.parametrize(("least", "centered"), [(", least", 0), ("", 1)])
def test_suppression_keeps_the_boxes_that_the_cpu_keeps(least, centered):
    proto = model(
        f"""(float[b, n, 4] boxes, float[b, c, n] scores, int64[1] most) => (int64 y) {{
            y = NonMaxSuppression <center_point_box = {centered}> (boxes, scores, most, iou{least})
        }}""",
        iou=np.float32(0.2),
        least=np.float32(-10),
    )
    assert "#cuda.rows<threads = 256>" in to_text(gpu_module(proto, "scheduled"))
    on_device, on_host = on_gpu(proto), compiled(proto)
    for b, c, n, most in (
        (2, 3, 40, 5),
        (1, 1, 0, 5),
        (1, 2, 9, 0),
        (1, 1, 2300, 2300),
        (1, 1, 700, 70),
    ):
        boxes = np.rint(random(b, n, 4) * [9, 9, 3, 3]).astype(np.float32)
        boxes[:, 3::50, 1] = np.nan
        feed = {"boxes": boxes, "scores": with_ties(b, c, n), "most": np.array([most])}
        expected = on_host.run(feed)["y"]
        assert len(expected) >= min(n, most, 70)
        np.testing.assert_array_equal(on_device.run(feed)["y"], expected)
