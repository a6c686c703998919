"""Operators that the standard dropped with opset 10. Older exports have them."""

from __future__ import annotations

from collections.abc import Sequence

from onnxcc.dialects import dims
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.arithmetic import tanh
from onnxcc.dialects.builders.shapes import as_size, require, same_size
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.errors import CompileError
from onnxcc.frontend.heads import require_rank
from onnxcc.frontend.ops.activations import softplus
from onnxcc.frontend.ops.shapes import slice_
from onnxcc.frontend.registry import operator

operator("DynamicSlice")(slice_)


@operator("Affine")
def affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return (alpha * x.widen() + beta).cast(x.dtype)


@operator("Scale")
def scale_(x: Tensor, *, scale: float = 1.0) -> Tensor:
    return (scale * x.widen()).cast(x.dtype)


@operator("ScaledTanh")
def scaled_tanh(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return (alpha * tanh(beta * x.widen())).cast(x.dtype)


@operator("ParametricSoftplus")
def parametric_softplus(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return (alpha * softplus(beta * x.widen())).cast(x.dtype)


@operator("ImageScaler")
def image_scaler(x: Tensor, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Tensor:
    require_rank(x, 4, "the input")
    y = scale * x.widen()
    if bias:
        same_size(len(bias), x.shape[1], "it has {} biases for {} channels")
        y += tensors.reshape(tensors.constant(bias, y.dtype), [len(bias), 1, 1])
    return y.cast(x.dtype)


@operator("Crop")
def crop(x: Tensor, *, border: Sequence[int], scale: Sequence[int] = ()) -> Tensor:
    """`border` is left, top, right and bottom. `scale`, if given, is the result's size."""
    require_rank(x, 4, "the input")
    if len(border) != 4 or len(scale) not in (0, 2) or min(*border, *scale) < 0:
        raise CompileError("it takes four borders and no or two sizes, none of them negative")
    left, top, right, bottom = border
    for axis, before, after in (2, top, bottom), (3, left, right):
        size = x.shape[axis]
        count: Dim = scale[axis - 2] if scale else size - before - after
        needed = before + dims.maximum(after, count)
        require(dims.le(needed, size), "it needs {} pixels, and has {}", needed, size)
        x = tensors.narrow(x, axis, before, as_size(count))
    return x
