"""Normalisations. Variances are centred first, and narrow floats are computed as float32."""

from __future__ import annotations

from collections.abc import Sequence

from onnxcc.dialects import dims
from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.arithmetic import equal, power, select, sqrt
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.shapes import require
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.axes import axes_of, axis_of
from onnxcc.frontend.interpolation import element_or_zero
from onnxcc.frontend.registry import Node, operator


def _stashed(x: Tensor, stash_type: DType) -> Tensor:
    """`x` in the type for its statistics, which is never narrower than its own."""
    return x.cast(DType.F64) if stash_type is DType.F64 else x.widen()


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    mean = tensors.mean(x, axes)
    centred = x - mean
    return mean, tensors.mean(centred * centred, axes)


def _affine(y: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    y *= tensors.broadcast_to(scale.cast(y.dtype), y.shape)
    return y if bias is None else y + tensors.broadcast_to(bias.cast(y.dtype), y.shape)


def _channels(x: Tensor) -> Dim:
    if x.rank < 2:
        raise CompileError(f"the shape {list(x.shape)} has no axis of channels")
    return x.shape[1]


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    values = tensors.with_shape(values, [_channels(x)])
    return tensors.reshape(values, [*values.shape, *[1] * (x.rank - 2)])


@operator("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: DType = DType.F32,
    node: Node,
) -> list[Tensor]:
    wide, axes = _stashed(x, stash_type), range(axis_of(axis, x.rank), x.rank)
    y = _affine(tensors.norm(wide, axes, epsilon), scale, bias).cast(x.dtype)
    if not any(node.outputs[1:]):
        return [y]
    mean, variance = _moments(wide, axes)
    return [y, mean.cast(stash_type), (1 / sqrt(variance + epsilon)).cast(stash_type)]


@operator("RMSNormalization")
def rms_normalization(
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: DType = DType.F32,
) -> Tensor:
    axes = range(axis_of(axis, x.rank), x.rank)
    y = tensors.norm(_stashed(x, stash_type), axes, epsilon, centered=False)
    return _affine(y.cast(scale.dtype.widened), scale).cast(scale.dtype)


@operator("InstanceNormalization")
def instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    scale, bias = _per_channel(scale, x), _per_channel(bias, x)
    return _affine(tensors.norm(x.widen(), range(2, x.rank), epsilon), scale, bias).cast(x.dtype)


@operator("GroupNormalization")
def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: DType = DType.F32,
    node: Node,
) -> Tensor:
    channels = _channels(x)
    is_even = dims.eq(channels % num_groups, 0) if num_groups > 0 else 0
    require(is_even, f"{{}} channels do not make {num_groups} groups", channels)
    members = channels // num_groups
    grouped = tensors.with_shape(x, tensors.replaced(x.shape, 1, num_groups * members))
    grouped = tensors.reshape(grouped, tensors.replaced(x.shape, 1, num_groups, members))
    y = tensors.norm(_stashed(grouped, stash_type), range(2, grouped.rank), epsilon)
    # Before opset 21, a group's channels share their scale and bias.
    shape = [num_groups, members if node.opset >= 21 else 1, *[1] * (x.rank - 2)]
    y = _affine(y, tensors.reshape(scale, shape), tensors.reshape(bias, shape))
    return tensors.reshape(y.cast(x.dtype), x.shape)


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
    node: Node,
) -> list[Tensor]:
    wide = tensors.unsqueeze(x.widen(), 1) if x.rank == 1 else x.widen()
    shape = [_channels(wide), *([1] * (wide.rank - 2) if spatial else wide.shape[2:])]

    def spread(values: Tensor) -> Tensor:
        return tensors.reshape(values.cast(wide.dtype), shape)

    def like(values: Tensor, given: Tensor) -> Tensor:
        return tensors.reshape(values, given.shape).cast(given.dtype)

    centre, square, statistics = spread(mean), spread(variance), []
    if training_mode or (node.opset < 14 and any(node.outputs[1:])):
        old = centre, square
        centre, square = _moments(wide, [0, *range(2, wide.rank)] if spatial else [0])
        new = centre, square
        running = [a * momentum + b * (1 - momentum) for a, b in zip(old, new, strict=True)]
        statistics = list(map(like, [*running, *new], [mean, variance] * 2))
    factor = spread(scale) / sqrt(square + epsilon)
    return [like((wide - centre) * factor + spread(bias), x), *statistics]


@operator("MeanVarianceNormalization")
def experimental_mean_variance_normalization(
    x: Tensor, *, across_channels: bool = False, normalize_variance: bool = True
) -> Tensor:
    axes = [axis for axis in range(x.rank) if across_channels or axis != 1]
    if normalize_variance:
        return mean_variance_normalization(x, axes=axes)
    return (x.widen() - tensors.mean(x.widen(), axes)).cast(x.dtype)


@operator("MeanVarianceNormalization", since=9)
def mean_variance_normalization(
    x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    mean, variance = _moments(x.widen(), axes_of(axes or range(x.rank), x.rank))
    return ((x.widen() - mean) / (sqrt(variance) + epsilon)).cast(x.dtype)


@operator("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    if p not in (1, 2):
        raise CompileError(f"p must be 1 or 2, not {p}")
    wide = x.widen()
    total = tensors.reduce("add", abs(wide) if p == 1 else wide * wide, [axis_of(axis, x.rank)])
    length = total if p == 1 else sqrt(total)
    return select(equal(length, 0), 0, wide / length).cast(x.dtype)


@operator("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    if size < 1 or x.rank < 2:
        raise CompileError(f"a size of {size} does not fit an input {list(x.shape)}")
    wide = x.widen()

    def squares(image: Dim, channel: Dim, *pixel: Dim) -> Scalar:
        def term(tap: Dim) -> Scalar:
            value = element_or_zero(wide, [image, channel + tap - (size - 1) // 2, *pixel])
            return value * value

        return scalars.reduce_over("add", [size], term)

    divisor = power(tensors.compute(x.shape, squares) * (alpha / size) + bias, beta)
    return (wide / divisor).cast(x.dtype)
