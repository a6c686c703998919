"""Quantisation, and the matmuls and convolutions of quantised values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnxcc.dialects import dims
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.arithmetic import V, equal, maximum, minimum, select
from onnxcc.dialects.builders.tensors import Tensor, replaced
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend import quantized
from onnxcc.frontend.axes import axis_of
from onnxcc.frontend.quantized import F32, along, scalar, to_grid
from onnxcc.frontend.reader import element_type
from onnxcc.frontend.registry import operator


def _map_with_parameters(
    function: Callable[..., Tensor], x: Tensor, *parameters: Tensor, axis: int, block_size: int
) -> Tensor:
    """Apply `function` to each element and its per-tensor, per-axis or per-block parameters."""
    if block_size < 0:
        raise CompileError(f"the block size {block_size} is negative")
    if not block_size or all(parameter.size == 1 for parameter in parameters):
        if any(parameter.rank > 1 and parameter.size != 1 for parameter in parameters):
            raise CompileError("without a block size, the scale must be a scalar or a vector")
        return function(x, *(along(parameter, x, axis) for parameter in parameters))
    axis = axis_of(axis, x.rank)
    blocks = replaced(x.shape, axis, dims.ceildiv(x.shape[axis], block_size))
    # A block that is longer than the axis would only make the view larger.
    size = x.shape[axis]
    length = min(block_size, max(size, 1)) if isinstance(size, int) else block_size

    def spread(table: Tensor) -> Tensor:
        table = tensors.unsqueeze(tensors.with_shape(table, blocks), axis + 1)
        table = tensors.broadcast_to(table, replaced(table.shape, axis + 1, length))
        table = tensors.reshape(table, replaced(blocks, axis, blocks[axis] * length))
        return tensors.narrow(table, axis, 0, size)

    return function(x, *(spread(each) if each.rank else each for each in parameters))


@operator("QuantizeLinear")
@operator("QuantizeLinear", domain="com.microsoft")
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: bool = True,
) -> Tensor:
    if zero_point is None:
        zero_point = tensors.constant(0, element_type(output_dtype) if output_dtype else DType.U8)
    elif output_dtype and element_type(output_dtype) is not zero_point.dtype:
        raise CompileError(f"output_dtype is not the zero point's type, {zero_point.dtype}")
    if precision:
        division = element_type(precision)
    elif x.dtype.is_integer or scale.dtype.is_integer:
        division = DType.F64
    else:
        division = x.dtype if x.dtype is scale.dtype else F32

    def quantize(x: V, scale: V, zero_point: V) -> V:
        quotient = x.strict_cast(division) / scale.strict_cast(division)
        return to_grid(quotient.strict_cast(division.widened), zero_point, saturate)

    return _map_with_parameters(quantize, x, scale, zero_point, axis=axis, block_size=block_size)


@operator("DequantizeLinear")
@operator("DequantizeLinear", domain="com.microsoft")
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    operands = x, scale, quantized.zero_point_of(x, zero_point)
    y = _map_with_parameters(quantized.dequantize, *operands, axis=axis, block_size=block_size)
    return y.cast(element_type(output_dtype) if output_dtype else scale.dtype)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x = x.widen()
    low, high = (scalar(tensors.reduce(end, x, range(x.rank))) for end in ("min", "max"))
    span = maximum(high, 0) - minimum(low, 0)
    scale = select(equal(span, 0), 1, span / 255)
    zero_point = to_grid(-low / scale, tensors.constant(0, DType.U8))
    return to_grid(x / scale, zero_point), scale, zero_point


@operator("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None
) -> Tensor:
    return quantized.matmul(a, a_zero_point, b, b_zero_point)


@operator("ConvInteger")
def conv_integer(
    x: Tensor,
    weights: Tensor,
    x_zero_point: Tensor | None = None,
    weights_zero_point: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    return quantized.conv(x, x_zero_point, weights, weights_zero_point, None, attributes)


@operator("QLinearMatMul")
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
) -> Tensor:
    total = quantized.matmul(a, a_zero_point, b, b_zero_point)
    scale = quantized.matmul_scale(a, a_scale, b, b_scale, total)
    steps = total.cast(F32) * (scale / along(y_scale.widen(), total, -2))
    return to_grid(steps, along(y_zero_point, total, -2))


@operator("QLinearConv")
@operator("QLinearConv", domain="com.microsoft")
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    weights: Tensor,
    weights_scale: Tensor,
    weights_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    bias: Tensor | None = None,
    *,
    channels_last: bool = False,
    **attributes: Any,
) -> Tensor:
    x = tensors.move_axis(x, -1, 1) if channels_last else x
    total = quantized.conv(x, x_zero_point, weights, weights_zero_point, bias, attributes)
    ratio = along(scalar(x_scale) * weights_scale / scalar(y_scale), total, 1)
    y = to_grid(total.cast(F32) * ratio, scalar(y_zero_point))
    return tensors.move_axis(y, 1, -1) if channels_last else y
