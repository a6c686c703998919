"""The blocked layout in which ONNX Runtime saves a convolutional network optimised for x86.

A tensor has the shape [N, C, H, W] and the element order [N, C / block, H, W, block]. The standard
operators between these rely on that order, so each one here restores the plain layout, applies the
standard operator, and blocks its result again.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from llvmlite import binding as llvm

from onnxcc.dialects import dims
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.shapes import require
from onnxcc.dialects.builders.tensors import Tensor, move_axis, reshape
from onnxcc.dialects.dims import Dim
from onnxcc.errors import CompileError
from onnxcc.frontend.binding import call_operator, call_standard
from onnxcc.frontend.heads import require_rank
from onnxcc.frontend.ops.microsoft.fused import fused_conv
from onnxcc.frontend.ops.padding import pad_with
from onnxcc.frontend.registry import Node, operator
from onnxcc.frontend.structure import static_size

nchwc = partial(operator, domain="com.microsoft.nchwc")
_ELSEWHERE = "ONNX Runtime optimised the model for another CPU; use the original model"


def block_size() -> int:
    """The channels in a block. The file omits it, and ONNX Runtime derives it from the CPU."""
    features = llvm.get_host_cpu_features()
    if not features.get("sse2"):
        raise CompileError(_ELSEWHERE)
    return 16 if features.get("avx512f") else 8


def _blocks(channels: Dim) -> Dim:
    block = block_size()
    message = f"{{}} channels are not blocks of {block}: {_ELSEWHERE}"
    require(dims.eq(channels % block, 0), message, channels)
    return channels // block


def _plain(x: Tensor) -> Tensor:
    require_rank(x, 4, "the input")
    batch, channels, *spatial = x.shape
    blocked = reshape(x, [batch, _blocks(channels), *spatial, block_size()])
    return reshape(move_axis(blocked, -1, 2), x.shape)


def _blocked(x: Tensor) -> Tensor:
    batch, channels, *spatial = x.shape
    split = reshape(x, [batch, _blocks(channels), block_size(), *spatial])
    return reshape(move_axis(split, 2, -1), x.shape)


@nchwc("ReorderInput")
def reorder_input(x: Tensor, *, channels_last: bool = False) -> Tensor:
    require_rank(x, 4, "the input")
    x = move_axis(x, -1, 1) if channels_last else x
    spare = -x.shape[1] % block_size()
    return _blocked(x if spare == 0 else pad_with(x, {1: (0, spare)}, Tensor.literal(0, x.dtype)))


@nchwc("ReorderOutput")
def reorder_output(x: Tensor, *, channels: int, channels_last: bool = False) -> Tensor:
    x = _plain(x)
    fits = dims.eq(_blocks(x.shape[1]), dims.ceildiv(channels, block_size()))
    require(fits, f"{{}} channels are not padded to {{}}: {_ELSEWHERE}", channels, x.shape[1])
    y = tensors.narrow(x, 1, 0, channels)
    return move_axis(y, 1, -1) if channels_last else y


@nchwc("Conv")
def conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    node: Node,
    **attributes: Any,
) -> Tensor:
    """With fewer input channels than a block, the image is plain unless the filter is depthwise."""
    require_rank(weights, 4, "the weights")
    outputs, inputs, *window = weights.shape
    block = block_size()
    inner = block if static_size(inputs, "the number of channels") >= block else 1
    stored = reshape(weights, [_blocks(outputs), inputs // inner, *window, inner, block])
    filters = reshape(tensors.transpose(stored, [0, 5, 1, 4, 2, 3]), weights.shape)
    image = _plain(x) if inner == block or attributes.get("group", 1) > 1 else x
    operands = [image, filters, bias, None if residual is None else _plain(residual)]
    return _blocked(call_operator(fused_conv, node, operands, attributes))


@nchwc("AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool")
def pool(x: Tensor, *, node: Node, **attributes: Any) -> Tensor:
    return _blocked(call_standard(node.op_type, [_plain(x)], attributes))


@nchwc("Upsample")
def upsample(
    x: Tensor,
    *,
    scales: Sequence[float],
    mode: str = "nearest",
    coordinate_transformation_mode: str = "asymmetric",
) -> Tensor:
    attributes = {
        "scales": [float(scale) for scale in scales],
        "mode": mode,
        "coordinate_transformation_mode": coordinate_transformation_mode,
        "nearest_mode": "floor",
    }
    return _blocked(call_standard("Resize", [_plain(x)], attributes))
