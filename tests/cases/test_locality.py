"""An output depends only on the inputs that define it, whatever short cut computes it."""

import numpy as np
import pytest

from tests.models import compiled, model, onnxruntime_outputs, random

CONSTANTS = {
    "w3": random(16, 16, 3, 3),
    "w4": random(16, 4, 4, 4),
    "w5": random(16, 1, 5, 5),
    "grouped": random(6, 8, 3, 3),
    "matrix": random(13, 5),
    "doubled": np.float32([1, 1, 2, 2]),
    "shrunk": np.float32([1, 1, 0.375, 0.625]),  # exact, so that a filter ends where it should
    "grid": np.tanh(random(2, 15, 15, 2)) * 1.2,
    "boxes": np.float32([[1, 1, 7, 8], [0, 5, 12, 13]]),
    "images": np.int64([0, 0]),
    "axis": np.int64(3),
    "pads": np.int64([0, 0, 2, 1, 0, 0, 1, 3]),
}
CASES = [
    "Conv<pads = [1, 1, 1, 1]>(x, w3)",
    "Conv<pads = [2, 2, 2, 2], group = 16>(x, w5)",
    "Conv<strides = [2, 1], group = 2>(x, grouped)",
    "ConvTranspose<strides = [2, 2]>(x, w4)",
    "ConvTranspose<strides = [3, 2]>(x, w4)",
    "ConvTranspose<strides = [2, 2], dilations = [2, 1]>(x, w3)",
    "MatMul(x, matrix)",
    'Einsum<equation = "nchw,wk->nkh">(x, matrix)',
    "AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x)",
    "LpPool<kernel_shape = [3, 2], strides = [2, 2]>(x)",
    "LRN<size = 3>(x)",
    "CumSum<exclusive = 1>(x, axis)",
    "CumSum<exclusive = 1, reverse = 1>(x, axis)",
    "Trilu(x)",
    'Pad<mode = "reflect">(x, pads)',
    "Softmax<axis = 2>(x)",
    "LpNormalization<axis = 1>(x)",
    'Resize<mode = "linear">(x, "", doubled)',
    'Resize<mode = "cubic", exclude_outside = 1>(x, "", doubled)',
    'Resize<mode = "linear", antialias = 1>(x, "", shrunk)',
    'Resize<mode = "cubic", antialias = 1>(x, "", shrunk)',
    "GridSample(x, grid)",
    'GridSample<mode = "cubic", padding_mode = "border">(x, grid)',
    "RoiAlign<output_height = 3, output_width = 3>(x, boxes, images)",
]


def operators(cases):
    outputs = ", ".join(f"float y{i}" for i in range(len(cases)))
    nodes = "\n".join(f"y{i} = {case}" for i, case in enumerate(cases))
    return model(f"(float[n, 16, 14, 13] x) => ({outputs}) {{ {nodes} }}", **CONSTANTS)


@pytest.fixture(scope="module")
def outcomes():
    """ONNX Runtime's outputs and ours: for a clean image, then with NaN in one pixel or another."""
    proto, clean = operators(CASES), random(2, 16, 14, 13)
    library, images = compiled(proto), [clean]
    for row, column in (0, 0), (6, 7), (13, 12), (1, 11), (12, 5):
        images.append(clean.copy())
        images[-1][0, 3, row, column] = np.nan
    theirs = [onnxruntime_outputs(proto, {"x": x}) for x in images]
    return theirs, [list(library.run({"x": x}).values()) for x in images]


@pytest.mark.parametrize("number", range(len(CASES)), ids=CASES)
def test_nan_spreads_no_further_than_in_onnx_runtime(outcomes, number):
    (_, *theirs), (clean, *ours) = ([run[number] for run in side] for side in outcomes)
    assert np.isnan(ours).any()
    for expected, found in zip(theirs, ours, strict=True):
        is_spared = ~np.isnan(expected)
        np.testing.assert_array_equal(found[is_spared], clean[is_spared])


@pytest.mark.parametrize(("operator", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_recurrence_ignores_the_steps_past_a_sequences_length(operator, gates):
    proto = model(
        f"""(float[t, 2, 3] x, int32[2] ends) => (float y, float last) {{
            y, last = {operator}<hidden_size = 4, direction = "bidirectional">(x, w, r, "", ends)
        }}""",
        w=random(2, 4 * gates, 3),
        r=random(2, 4 * gates, 4),
    )
    library, feed = compiled(proto), {"x": random(5, 2, 3), "ends": np.int32([5, 2])}
    expected = library.run(feed)
    feed["x"][2:, 1] = np.nan
    for name, found in library.run(feed).items():
        np.testing.assert_array_equal(found, expected[name])
