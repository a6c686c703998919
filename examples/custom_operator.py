"""Adds two operators that ONNX lacks, and compiles a model that uses them.

python examples/custom_operator.py
"""

import numpy as np
import onnx

import onnxcc
from onnxcc.ops import Dim, Scalar, Tensor, compute, reduce, sqrt


@onnxcc.operator("UnitLength", domain="com.example")
def unit_length(x: Tensor, *, axis: int = -1, epsilon: float = 1e-12) -> Tensor:
    return x / sqrt(reduce("add", x * x, [axis]) + epsilon)


@onnxcc.operator("Roll", domain="com.example")
def roll(x: Tensor, shift: Dim) -> Tensor:
    def element(*index: Dim) -> Scalar:
        return x[*index[:-1], (index[-1] - shift) % x.shape[-1]]

    return compute(x.shape, element)


MODEL = """
<ir_version: 10, opset_import: ["": 21, "com.example": 1]>
example (float[rows, columns] x, int64 shift) => (float[rows, columns] y) {
    unit = com.example.UnitLength<axis = 1>(x)
    y = com.example.Roll(unit, shift)
}
"""

if __name__ == "__main__":
    model = onnxcc.compile(onnx.parser.parse_model(MODEL))
    print(model.run({"x": np.array([[3, 4, 0], [0, 0, 2]], np.float32), "shift": 1})["y"])
