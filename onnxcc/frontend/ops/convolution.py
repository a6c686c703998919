"""Convolutions. All become `graph.conv`, an implicit GEMM with channels last."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from onnxcc.dialects import dims
from onnxcc.dialects.builders import contractions, scalars, tensors
from onnxcc.dialects.builders.arithmetic import equal
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.shapes import as_size, require
from onnxcc.dialects.builders.tensors import Tensor, move_axis, replaced, reshape, with_shape
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.interpolation import LINEAR, Taps, interpolate
from onnxcc.frontend.registry import operator
from onnxcc.frontend.structure import static_size
from onnxcc.frontend.windows import Windows, windows_from, windows_over


def _kernel(
    x: Tensor, weights: Tensor, kernel_shape: Sequence[int] | None, group: int
) -> Sequence[int]:
    if weights.rank != x.rank or x.rank < 3:
        raise CompileError(f"weights {list(weights.shape)} do not fit an input {list(x.shape)}")
    if group < 1:
        raise CompileError(f"the number of groups must be positive, not {group}")
    return kernel_shape or [static_size(size, "the kernel's size") for size in weights.shape[2:]]


def _per_group(count: Dim, group: int, name: str) -> Dim:
    require(dims.eq(count % group, 0), f"{{}} {name} do not make {group} groups", count)
    return count // group


def _channels_last(x: Tensor, channels: Dim) -> Tensor:
    message = "the input has {} channels, but the weights take {}"
    require(dims.eq(x.shape[1], channels), message, x.shape[1], channels)
    return move_axis(with_shape(x.widen(), replaced(x.shape, 1, channels)), 1, -1)


def _filter_matrix(weights: Tensor, window: Sequence[int], group: int) -> Tensor:
    """Rearrange [filters, channels, *window] into the K x N matrix of `contractions.conv`."""
    filters, channels = _per_group(weights.shape[0], group, "filters") * group, weights.shape[1]
    weights = with_shape(weights.widen(), [filters, channels, *window])
    weights = tensors.transpose(weights, [*range(2, weights.rank), 1, 0])
    return reshape(weights, [dims.product(window) * channels, filters])


def _dense_conv(
    image: Tensor, matrix: Tensor, counts: Sequence[Dim], window: Sequence[int], group: int
) -> Tensor:
    ones, pads = [1] * len(window), [0] * len(window)
    return contractions.conv(
        image, matrix, counts, window=window, strides=ones, dilations=ones, pads=pads, groups=group
    )


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + with_shape(bias.widen(), y.shape[-1:])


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
    window = _kernel(x, weights, kernel_shape, group)
    windows = windows_over(x, window, strides, dilations, pads, auto_pad)
    y = contractions.conv(
        _channels_last(x, weights.shape[1] * group),
        _filter_matrix(weights, window, group),
        windows.counts,
        window=window,
        strides=windows.strides,
        dilations=windows.dilations,
        pads=windows.before,
        groups=group,
    )
    return move_axis(_biased(y, bias).cast(x.dtype), -1, 1)


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    window = _kernel(x, weights, kernel_shape, group)
    windows, sizes = windows_from(
        x, window, strides, dilations, pads, auto_pad, output_padding, output_shape
    )
    channels, filters = _per_group(weights.shape[0], group, "channels"), weights.shape[1]
    image = _channels_last(x, channels * group)
    weights = with_shape(weights.widen(), [channels * group, filters, *window])
    weights = reshape(weights, [group, channels, filters, *window])
    axes = zip(window, windows.strides, windows.dilations, strict=True)
    if all(stride == 1 or (gap == 1 and size % stride == 0) for size, stride, gap in axes):
        y = _polyphase(image, weights, bias, window, windows, sizes)
    else:  # Phases of unequal length would need zero weights, and those turn infinity into NaN.
        y = _biased(_patchwise(image, weights, windows, sizes), bias)
    return move_axis(y.cast(x.dtype), -1, 1)


def _polyphase(
    image: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    window: Sequence[int],
    windows: Windows,
    sizes: Shape,
) -> Tensor:
    """A transposed convolution by polyphase decomposition.

    The results at one remainder modulo the stride are a plain convolution with some of the taps. So
    one convolution computes all these phases as channels, which are then interleaved.
    """
    group, channels, filters = weights.shape[:3]
    rank, strides, batch = len(window), windows.strides, image.shape[0]
    taps = [size // stride for size, stride in zip(window, strides, strict=True)]
    weights = reshape(weights, [group, channels, filters, *_interleaved(taps, strides)])
    tap_axes, phase_axes = range(3, weights.rank, 2), range(4, weights.rank, 2)
    for axis, count in zip(tap_axes, taps, strict=True):
        weights = tensors.narrow(weights, axis, count - 1, count, -1) if count > 1 else weights
    weights = tensors.transpose(weights, [*tap_axes, 1, 0, *phase_axes, 2])
    phases = dims.product(strides)

    pads, starts, counts = [], [], []
    for axis, (stride, before) in enumerate(zip(strides, windows.before, strict=True)):
        reach = (taps[axis] - 1) * windows.dilations[axis]
        skipped = dims.minimum(before // stride, reach)
        pads.append(reach - skipped)
        starts.append(before - skipped * stride)
        counts.append(as_size(dims.ceildiv(starts[-1] + sizes[axis], stride)))
    y = contractions.conv(
        image,
        reshape(weights, [dims.product(taps) * channels, group * phases * filters]),
        counts,
        window=taps,
        strides=[1] * rank,
        dilations=windows.dilations,
        pads=pads,
        groups=static_size(group, "the number of groups"),
    )
    if bias is not None:
        bias = reshape(with_shape(bias, [group * filters]), [group, 1, filters])
        y = _biased(y, reshape(tensors.broadcast_to(bias, [group, phases, filters]), y.shape[-1:]))

    y = reshape(y, [batch, *counts, group, *strides, filters])
    pixels = [axis for i in range(1, rank + 1) for axis in (i, i + rank + 1)]
    y = tensors.transpose(y, [0, *pixels, rank + 1, y.rank - 1])
    whole = [count * stride for count, stride in zip(counts, strides, strict=True)]
    y = reshape(y, [batch, *whole, group * filters])
    return tensors.strided(y, [0, *starts, 0], [batch, *sizes, group * filters])


def _interleaved(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [item for pair in zip(first, second, strict=True) for item in pair]


def _patchwise(image: Tensor, weights: Tensor, windows: Windows, sizes: Shape) -> Tensor:
    """A transposed convolution as one GEMM that gives each pixel's patch, followed by col2im."""
    group, channels, filters, *window = weights.shape
    rank, batch = len(window), image.shape[0]
    matrix = tensors.transpose(weights, [1, 0, *range(3, weights.rank), 2])
    matrix = reshape(matrix, [channels, group * dims.product(window) * filters])
    groups = static_size(group, "the number of groups")
    patches = _dense_conv(image, matrix, windows.counts, [1] * rank, groups)
    patches = reshape(patches, [batch, *windows.counts, group, *window, filters])

    def element(number: Dim, *index: Dim) -> Scalar:
        part, member = dims.delinearize(index[-1], [group, filters])
        return _overlapping(
            windows,
            index[:-1],
            patches.dtype,
            lambda at, tap: patches[number, *at, part, *tap, member],
        )

    return tensors.compute([batch, *sizes, group * filters], element)


def _overlapping(
    windows: Windows, pixel: Sequence[Dim], dtype: DType, read: Callable[[Shape, Shape], Scalar]
) -> Scalar:
    """The sum of `read(window, tap)` over the taps that fall on `pixel`."""
    places = [at + before for at, before in zip(pixel, windows.before, strict=True)]
    # Without dilation, only every stride-th tap can fall on it.
    steps = [
        s if gap == 1 else 1 for s, gap in zip(windows.strides, windows.dilations, strict=True)
    ]

    def term(*turns: Dim) -> Scalar:
        window, tap, is_hit = [], [], Scalar.literal(True, DType.BOOL)
        for axis, (place, step, turn) in enumerate(zip(places, steps, turns, strict=True)):
            stride = windows.strides[axis]
            tap.append(place % step + turn * step)
            if step == stride and windows.dilations[axis] == 1:
                window.append(place // stride - turn)
            else:
                start = place - turn * windows.dilations[axis]
                window.append(start // stride)
                is_hit &= equal(scalars.integer(start % stride), 0)
        is_hit &= scalars.within([*window, *tap], [*windows.counts, *windows.size])
        zero = Scalar.literal(0, dtype)
        return scalars.guarded(is_hit, lambda: read(tuple(window), tuple(tap)), zero)

    return scalars.reduce_over("add", list(map(dims.ceildiv, windows.size, steps)), term)


@operator("Col2Im")
def col2im(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    if x.rank != 3:
        raise CompileError(f"the input must have rank 3, not {x.rank}")
    rank = static_size(image_shape.size, "the image's rank")
    sizes, block = (
        tensors.as_dims(with_shape(shape, [rank]), signed=False)
        for shape in (image_shape, block_shape)
    )
    batch, channels = x.shape[0], x.shape[1] // dims.maximum(dims.product(block), 1)
    blank = tensors.full([batch, channels, *sizes], 0, x.dtype)
    windows = windows_over(blank, block, strides, dilations, pads, "NOTSET")
    patches = with_shape(x, [batch, channels * dims.product(block), dims.product(windows.counts)])
    patches = reshape(patches.widen(), [batch, channels, *block, *windows.counts])

    def element(number: Dim, channel: Dim, *pixel: Dim) -> Scalar:
        return _overlapping(
            windows, pixel, patches.dtype, lambda at, tap: patches[number, channel, *tap, *at]
        )

    return tensors.compute(blank.shape, element).cast(x.dtype)


@operator("DeformConv")
def deform_conv(
    x: Tensor,
    weights: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    offset_group: int = 1,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    """Samples each window into a row, and convolves the rows."""
    window = _kernel(x, weights, kernel_shape, min(group, offset_group))
    windows = windows_over(x, window, strides, dilations, pads, "NOTSET")
    batch, counts, rank, area = x.shape[0], windows.counts, len(window), math.prod(window)
    channels = weights.shape[1] * group
    image = _channels_last(x, channels)
    sharing = _per_group(channels, offset_group, "channels")
    offsets = with_shape(offset.widen(), [batch, offset_group * area * rank, *counts])

    def taps_along(axis: int) -> Taps:
        def point(number: Dim, part: Dim, tap: Dim, *at: Dim) -> Scalar:
            place = windows.place(at, dims.delinearize(tap, window))[axis]
            return offsets[number, (part * area + tap) * rank + axis, *at] + place

        return Taps.around(tensors.compute([batch, offset_group, area, *counts], point), LINEAR)

    axes = [taps_along(axis) for axis in range(rank)]
    if mask is not None:
        mask = with_shape(mask.widen(), [batch, offset_group * area, *counts])

    def sample(number: Dim, *index: Dim) -> Scalar:
        *at, tap, part, member = index
        value = interpolate(
            image, [number], axes, [number, part, tap, *at], part * sharing + member
        )
        return value if mask is None else value * mask[number, part * area + tap, *at]

    rows = tensors.compute([batch, *counts, area, offset_group, sharing], sample)
    rows = reshape(rows, [batch, *counts, area, channels])
    matrix = _filter_matrix(weights, window, group)
    y = _dense_conv(rows, matrix, [*counts, 1], [*[1] * rank, area], group)
    return move_axis(tensors.squeeze(_biased(y, bias), rank + 1).cast(x.dtype), -1, 1)
