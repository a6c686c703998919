"""Convolutions."""

from __future__ import annotations

from collections.abc import Sequence

from onnxcc.dialects import dims
from onnxcc.dialects.builders import products, tensors
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.errors import CompileError
from onnxcc.frontend.registry import operator
from onnxcc.frontend.windows import windows_over


@operator("Conv")
def conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    if weights.rank != x.rank or x.rank < 3 or group < 1:
        raise CompileError(f"weights {list(weights.shape)} do not fit an input {list(x.shape)}")
    filters, depth, *taps = weights.shape
    window = kernel_shape or [size for size in taps if isinstance(size, int)]
    windows = windows_over(x, window, strides, dilations, pads, auto_pad)
    message = "the input has {} channels, but the weights take {}"
    tensors.require(dims.eq(x.shape[1], depth * group), message, x.shape[1], depth * group)
    tensors.require(
        dims.eq(filters % group, 0), f"{{}} filters do not make {group} groups", filters
    )
    weights = tensors.with_shape(weights.widen(), [filters // group * group, depth, *window])
    matrix = tensors.transpose(weights, [*range(2, x.rank), 1, 0])
    image = tensors.with_shape(x.widen(), tensors.replaced(x.shape, 1, depth * group))
    y = products.conv(
        tensors.move_axis(image, 1, -1),
        tensors.reshape(matrix, [dims.product(matrix.shape[:-1]), matrix.shape[-1]]),
        windows.counts,
        window=window,
        strides=windows.strides,
        dilations=windows.dilations,
        pads=windows.before,
        groups=group,
    )
    if bias is not None:
        y += tensors.with_shape(bias.widen(), y.shape[-1:])
    return tensors.move_axis(y.cast(x.dtype), -1, 1)
