"""Changes of element type."""

from __future__ import annotations

from onnxcc.dialects.builders.arithmetic import clip
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import DType
from onnxcc.frontend.registry import operator


@operator("Cast")
def cast(x: Tensor, *, to: DType, saturate: bool = True) -> Tensor:
    if saturate and to.is_float and to.bits == 8:
        x = clip(x.cast(DType.F32), *to.limits)
    return x.cast(to)
