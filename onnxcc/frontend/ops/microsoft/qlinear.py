"""Operators on 8-bit values with one scale for a tensor or for each column."""

from __future__ import annotations

from typing import Any

from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.arithmetic import select
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend import quantized
from onnxcc.frontend.axes import axis_of
from onnxcc.frontend.binding import call_standard
from onnxcc.frontend.ops.microsoft import microsoft
from onnxcc.frontend.ops.quantization import dynamic_quantize_linear
from onnxcc.frontend.quantized import F32, along, scalar, to_grid, zero_point_of
from onnxcc.frontend.registry import Node


def _real(x: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    return quantized.dequantize(x, scalar(scale), scalar(zero_point_of(x, zero_point)))


def _quantized_like(x: Tensor, y: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    return to_grid(y / scalar(scale), scalar(zero_point_of(x, zero_point)))


@microsoft("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax", "QLinearReduceMean")
@microsoft("QLinearAveragePool", "QLinearGlobalAveragePool")
def qlinear_unary(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None,
    y_scale: Tensor,
    y_zero_point: Tensor | None = None,
    *,
    channels_last: bool = False,
    opset: int = 13,
    node: Node,
    **attributes: Any,
) -> Tensor:
    name, real = node.op_type.removeprefix("QLinear"), _real(x, x_scale, x_zero_point)
    if name == "Softmax":
        attributes = {"axis": -1, **attributes}  # whatever the opset's own default is
    real = tensors.move_axis(real, -1, 1) if channels_last else real
    y = call_standard(name, [real], attributes, opset)
    y = tensors.move_axis(y, 1, -1) if channels_last else y
    return _quantized_like(x, y, y_scale, y_zero_point)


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
    operands = _real(a, a_scale, a_zero_point), _real(b, b_scale, b_zero_point)
    y = call_standard(node.op_type.removeprefix("QLinear"), operands, {})
    return _quantized_like(a, y, y_scale, y_zero_point)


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
    """`c` is on the scale of the integer sums, so `alpha` applies to it too."""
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
