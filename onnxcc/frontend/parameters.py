"""Separates a model's architecture from its parameters, which another training would change."""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace

import onnx

from onnxcc.dialects.weights import Bits, Trace
from onnxcc.errors import CompileError
from onnxcc.frontend.functions import opsets_of
from onnxcc.frontend.importer import OLDEST_OPSET
from onnxcc.frontend.reader import ModelFile, copy_of, refer_to, tensors_in

_STRUCTURAL = (onnx.TensorProto.INT64, onnx.TensorProto.BOOL, onnx.TensorProto.STRING)


def with_parameters(model: ModelFile) -> ModelFile:
    """The model with its weights traced, and none of them in its `proto`.

    Single numbers stay, since kernels hold them as immediates. Equal weights become one.
    """
    proto, numbers = copy_of(model.proto), dict[Bits, int]()
    # ONNX's converter of old opsets may read small tensors.
    takes_small = opsets_of(proto).get("", OLDEST_OPSET) >= OLDEST_OPSET
    for tensor, is_weight in tensors_in(proto):
        is_large = tensor.data_location == onnx.TensorProto.EXTERNAL
        is_small = tensor.data_type not in _STRUCTURAL and math.prod(tensor.dims[:64]) > 1
        if is_large or (is_weight and is_small and takes_small):
            with contextlib.suppress(CompileError):  # the importer reports it, if it is used
                refer_to(tensor, numbers.setdefault(Bits(model.array(tensor)), len(numbers)))
    arrays = [each.array for each in numbers]
    return replace(model, proto=proto, weights=arrays, trace=Trace(arrays))
