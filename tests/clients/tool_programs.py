"""Uses ONNX Runtime's Python tools, and knows nothing of onnxcc.

    python tool_programs.py MODEL FOLDER

Each tool writes its model to FOLDER.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.datasets import get_example
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.tools.onnx_model_utils import optimize_model
from onnxruntime.transformers import optimizer


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.samples = iter(np.random.default_rng(0).standard_normal((4, 1, 5, 32), np.float32))

    def get_next(self):
        return next(({"x": sample} for sample in self.samples), None)


source, folder = map(Path, sys.argv[1:])
quantization.quant_pre_process(source, folder / "prepared.onnx")
quantization.quant_pre_process(
    onnx.load(source), folder / "from-memory.onnx", skip_symbolic_shape=True
)
quantization.quantize_dynamic(folder / "prepared.onnx", folder / "dynamic.onnx")
for method in quantization.CalibrationMethod.MinMax, quantization.CalibrationMethod.Percentile:
    path = folder / f"{method.name}.onnx"
    quantization.quantize_static(source, path, Samples(), calibrate_method=method)
for name, quantizer in {
    "nbits": MatMulNBitsQuantizer(onnx.load(source), block_size=16),
    "bnb4": MatMulBnb4Quantizer(onnx.load(source), MatMulBnb4Quantizer.NF4, block_size=16),
}.items():
    quantizer.process()
    quantizer.model.save_model_to_file(str(folder / f"{name}.onnx"))
optimize_model(source, folder / "folded.onnx")
optimizer.optimize_model(str(source), opt_level=1).save_model_to_file(str(folder / "fused.onnx"))
session = onnxruntime.InferenceSession(get_example("sigmoid.onnx"))
print(type(session).__module__.partition(".")[0], session.get_inputs()[0].shape)
