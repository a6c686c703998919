"""Operators on 8-bit values with one scale for a tensor or for each column."""

from __future__ import annotations

from typing import Any

from onnxcc.dialects import dims
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.arithmetic import fma, select
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend import quantized
from onnxcc.frontend.axes import axis_of
from onnxcc.frontend.binding import call_standard
from onnxcc.frontend.ops.microsoft import microsoft
from onnxcc.frontend.ops.quantization import dynamic_quantize_linear
from onnxcc.frontend.quantized import F32, along, round_to, scalar, to_grid, zero_point_of
from onnxcc.frontend.registry import Node


def _offset(x: Tensor, zero_point: Tensor | None, dtype: DType = F32) -> Tensor:
    return scalar(zero_point_of(x, zero_point)).cast(dtype)


def _real(x: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    return quantized.dequantize(x, scalar(scale), scalar(zero_point_of(x, zero_point)))


def _quantized_like(x: Tensor, y: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    return to_grid(y / scalar(scale), scalar(zero_point_of(x, zero_point)))


@microsoft("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax", "QLinearReduceMean")
def qlinear_unary(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None,
    y_scale: Tensor,
    y_zero_point: Tensor | None = None,
    *,
    opset: int = 13,
    node: Node,
    **attributes: Any,
) -> Tensor:
    name, real = node.op_type.removeprefix("QLinear"), _real(x, x_scale, x_zero_point)
    if name == "Softmax":
        attributes = {"axis": -1, **attributes}  # whatever the opset's own default is
    y = call_standard(name, [real], attributes, opset)
    return _quantized_like(x, y, y_scale, y_zero_point)


@microsoft("QLinearGlobalAveragePool")
def qlinear_global_average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None,
    y_scale: Tensor,
    y_zero_point: Tensor | None = None,
    *,
    channels_last: bool = False,
) -> Tensor:
    """The sum is taken in integers, so a mean that lies halfway between two codes is a true tie."""
    axes = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    total = tensors.reduce("add", x.cast(DType.I32) - _offset(x, x_zero_point, DType.I32), axes)
    ratio = scalar(x_scale) / (scalar(y_scale) * dims.product(x.shape[axis] for axis in axes))
    return to_grid(total.cast(F32) * ratio, _offset(x, y_zero_point, x.dtype))


@microsoft("QLinearAveragePool")
def qlinear_average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None,
    y_scale: Tensor,
    y_zero_point: Tensor | None = None,
    *,
    channels_last: bool = False,
    **attributes: Any,
) -> Tensor:
    """A window over the whole image breaks ties as QLinearGlobalAveragePool does."""
    x = tensors.move_axis(x, -1, 1) if channels_last else x
    means = call_standard("AveragePool", [_real(x, x_scale, x_zero_point)], attributes)
    y = round_to(means / scalar(y_scale) + _offset(x, y_zero_point), x.dtype)
    is_whole = dims.product(map(dims.eq, x.shape[2:], attributes["kernel_shape"]))
    if is_whole != 0 and not any(attributes.get("pads", ())):
        whole = qlinear_global_average_pool(x, x_scale, x_zero_point, y_scale, y_zero_point)
        is_global = is_whole * dims.eq(dims.product(y.shape[2:]), 1)
        y = select(tensors.sizes([is_global], (), DType.BOOL), whole, y)
    return tensors.move_axis(y, 1, -1) if channels_last else y


@microsoft("QLinearAdd", "QLinearMul")
def qlinear_binary(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor | None,
    y_scale: Tensor,
    y_zero_point: Tensor | None = None,
    *,
    node: Node,
) -> Tensor:
    """The scales are combined first, as in ONNX Runtime, so that ties round the same way."""
    a_scale, b_scale, y_scale = map(scalar, (a_scale, b_scale, y_scale))
    a_zero, b_zero = _offset(a, a_zero_point), _offset(b, b_zero_point)
    y_zero = _offset(a, y_zero_point)
    if node.op_type == "QLinearMul":
        product = (a.cast(F32) - a_zero) * (b.cast(F32) - b_zero)
        return round_to(product * (a_scale * b_scale / y_scale) + y_zero, a.dtype)
    a_ratio, b_ratio = a_scale / y_scale, b_scale / y_scale
    bias = y_zero - fma(a_ratio, a_zero, b_ratio * b_zero)
    return round_to(fma(a.cast(F32), a_ratio, fma(b.cast(F32), b_ratio, bias)), a.dtype)


@microsoft("QLinearWhere")
def qlinear_where(
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
) -> Tensor:
    y = select(condition, _real(a, a_scale, a_zero_point), _real(b, b_scale, b_zero_point))
    return _quantized_like(a, y, y_scale, y_zero_point)


@microsoft("QLinearConcat")
def qlinear_concat(y_scale: Tensor, y_zero_point: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    if not inputs or len(inputs) % 3:
        raise CompileError("it takes each tensor with a scale and a zero point")
    parts = [
        _quantized_like(inputs[i], _real(*inputs[i : i + 3]), y_scale, y_zero_point)
        for i in range(0, len(inputs), 3)
    ]
    return tensors.concat(parts, axis_of(axis, parts[0].rank))


@microsoft("MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero_point: Tensor | None = None,
    b_zero_point: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    total = quantized.matmul(a, a_zero_point, b, b_zero_point)
    y = total.cast(F32) * quantized.matmul_scale(a, a_scale, b, b_scale, total)
    if bias is not None:
        y += tensors.broadcast_to(bias.widen(), y.shape)
    return y.cast(a_scale.dtype)


@microsoft("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    values, scale, zero_point = dynamic_quantize_linear(a)
    return matmul_integer_to_float(values, b, scale, b_scale, zero_point, b_zero_point, bias)


@microsoft("QGemm")
def qgemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero_point: Tensor | None = None,
    *,
    alpha: float = 1,
    trans_a: bool = False,
    trans_b: bool = False,
) -> Tensor:
    """`c` has the scale of the integer accumulator, so `alpha` applies to it too."""
    left = tensors.transpose(a, [1, 0] if trans_a else [0, 1])
    right = tensors.transpose(b, [1, 0] if trans_b else [0, 1])
    total = quantized.matmul(left, a_zero_point, right, b_zero_point)
    if c is not None:
        total += tensors.broadcast_to(c.cast(DType.I32), total.shape)
    scale = alpha * scalar(a_scale) * b_scale
    if y_scale is None:
        return total.cast(F32) * along(scale, total, -1)
    steps = total.cast(F32) * along(scale / scalar(y_scale), total, -1)
    return to_grid(steps, scalar(zero_point_of(a, None) if y_zero_point is None else y_zero_point))
