"""Activation functions."""

from __future__ import annotations

import math

from onnxcc.dialects.builders import arithmetic, tensors
from onnxcc.dialects.builders.arithmetic import erf, maximum, minimum, tanh
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.errors import CompileError
from onnxcc.frontend.axes import axis_of
from onnxcc.frontend.registry import operator


@operator("Relu")
def relu(x: Tensor) -> Tensor:
    return maximum(x, 0)


@operator("Sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return arithmetic.sigmoid(x.widen()).cast(x.dtype)


@operator("Clip")
def clip(x: Tensor, min_: Tensor | None = None, max_: Tensor | None = None) -> Tensor:
    if min_ is not None:
        x = maximum(x, tensors.reshape(min_, ()).cast(x.dtype))
    return x if max_ is None else minimum(x, tensors.reshape(max_, ()).cast(x.dtype))


@operator("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    wide = x.widen()
    if approximate == "tanh":
        step = tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * wide * wide * wide))
    elif approximate == "none":
        step = erf(wide * math.sqrt(0.5))
    else:
        raise CompileError(f"there is no approximation '{approximate}'")
    return (0.5 * wide * (1 + step)).cast(x.dtype)


@operator("Softmax")
def softmax_over_trailing_axes(x: Tensor, *, axis: int = 1) -> Tensor:
    return tensors.softmax(x, range(axis_of(axis, x.rank), x.rank))


@operator("Softmax", since=13)
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return tensors.softmax(x, [axis_of(axis, x.rank)])
