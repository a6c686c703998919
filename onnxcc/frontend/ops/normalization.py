"""Normalisations."""

from __future__ import annotations

from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.arithmetic import sqrt
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.errors import CompileError
from onnxcc.frontend.axes import axis_of
from onnxcc.frontend.registry import operator


@operator("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    y = tensors.norm(x, range(axis_of(axis, x.rank), x.rank), epsilon) * scale
    return y if bias is None else y + bias


@operator("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: bool = True,
    training_mode: bool = False,
) -> Tensor:
    if training_mode or not spatial:
        raise CompileError("only inference with statistics per channel is supported")

    def per_channel(values: Tensor) -> Tensor:
        return tensors.reshape(values.cast(x.dtype.widened), [values.size, *[1] * (x.rank - 2)])

    factor = per_channel(scale) / sqrt(per_channel(variance) + epsilon)
    return ((x.widen() - per_channel(mean)) * factor + per_channel(bias)).cast(x.dtype)
