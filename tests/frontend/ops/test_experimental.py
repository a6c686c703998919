"""The operators that left the standard with opset 10, against ONNX Runtime."""

import numpy as np
import pytest

from onnxcc.errors import CompileError
from tests.models import check, lowered, model, random


def test_experimental_operators():
    proto = model(
        """(float[n, 3, h, w] x, int64[2] starts) => (float image, float affine, float scaled,
                float squashed, float soft, float border, float window, float sliced,
                float centered, float normal) {
            image = ImageScaler <scale = 0.25, bias = [-1.0, 0.5, 2.0]> (x)
            affine = Affine <alpha = 2.0, beta = -1.0> (x)
            scaled = Scale <scale = 3.0> (x)
            squashed = ScaledTanh <alpha = 2.0, beta = 0.5> (x)
            soft = ParametricSoftplus <alpha = 0.5, beta = 60.0> (x)
            border = Crop <border = [1, 2, 0, 1]> (x)
            window = Crop <border = [2, 1, 0, 0], scale = [2, 1]> (x)
            sliced = DynamicSlice(x, starts, ends, axes)
            centered = MeanVarianceNormalization <across_channels = 1, normalize_variance = 0> (x)
            normal = MeanVarianceNormalization(x)
        }""",
        opset=8,
        ends=[100, -1],
        axes=[3, 2],
    )
    shapes = [(2, 3, 6, 5), (1, 3, 3, 3)]
    check(proto, *({"x": random(*shape), "starts": np.array([1, -3])} for shape in shapes))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("ImageScaler <bias = [1.0, 2.0]> (x)", "2 biases for 3 channels"),
        ("Crop <border = [3, 0, 2, 0]> (x)", "needs 5 pixels, and has 4"),
        ("Crop <border = [0, 1, 0, 0], scale = [4, 4]> (x)", "needs 5 pixels, and has 4"),
        ("Crop <border = [-1, 0, 0, 0]> (x)", "negative"),
    ],
)
def test_refusals(node, message):
    with pytest.raises(CompileError, match=message):
        lowered(model(f"(float[1, 3, 4, 4] x) => (float y) {{ y = {node} }}", opset=8), "graph")
