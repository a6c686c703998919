"""The gradients of matmuls and convolutions, which are contractions themselves."""

from __future__ import annotations

from functools import partial

from onnxcc.dialects import dims, graph
from onnxcc.dialects.builders import contractions, scalars, tensors
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.tensors import Tensor, move_axis, reshape
from onnxcc.dialects.dims import Dim
from onnxcc.rewrites.gradients.backward import Flow, Shares, pull_back, sum_to

LARGE_IMAGE = 256
"""From this many pixels on, each image gets a GEMM of its own, for threads to share."""
FEW_CHANNELS = 7
"""Up to this many channels do not fill a vector, so the pixels become the inner axis."""


def _transposed(matrices: Tensor) -> Tensor:
    return move_axis(matrices, -1, -2)


def _as_rows(x: Tensor) -> Tensor:
    return reshape(x, [dims.product(x.shape[:-1]), x.shape[-1]])


@pull_back.register
def _matmul(op: graph.MatmulOp, flow: Flow) -> Shares:
    x, weights, g = Tensor(op.input), Tensor(op.weights), flow.gradient
    if op.input in flow.wanted:
        yield op.input, contractions.matmul(g, _transposed(weights))
    if op.weights in flow.wanted:
        if dims.product(weights.shape[:-2]) == 1:
            x, g = (tensors.to_rank(_as_rows(each), each.rank) for each in (x, g))
        yield op.weights, sum_to(_transposed_matmul(x, g), weights)


def _transposed_matmul(a: Tensor, b: Tensor) -> Tensor:
    """transpose(a) @ b. The lhs must be stored transposed, so the narrower operand becomes it."""
    if dims.surely_le(b.shape[-1] + 1, a.shape[-1]):
        return _transposed(contractions.matmul(_transposed(b), a))
    return contractions.matmul(_transposed(a), b)


@pull_back.register
def _conv(op: graph.ConvOp, flow: Flow) -> Shares:
    if op.input in flow.wanted:
        yield from _by_image(op, flow.gradient)
    if op.weights in flow.wanted:
        yield op.weights, _by_weights(op, flow.gradient)


def _by_image(op: graph.ConvOp, g: Tensor) -> Shares:
    _, *spatial, channels = Tensor(op.input).shape
    taps, groups, ones = dims.product(op.window.data), op.groups.data, [1] * len(spatial)
    width, filters = channels // groups, op.shape[-1] // groups
    weights = reshape(Tensor(op.weights), [taps, width, groups, filters])
    geometry = zip(op.window.data, op.dilations.data, op.pads.data, strict=True)
    pads = [(size - 1) * gap - pad for size, gap, pad in geometry]
    conv = partial(contractions.conv, strides=ones, dilations=op.dilations.data, groups=groups)
    if max(op.strides.data) == 1 and all(dims.surely_le(0, pad) for pad in pads):
        # A convolution with mirrored windows, and with channels and filters swapped.
        weights = tensors.transpose(tensors.narrow(weights, 0, taps - 1, taps, -1), [0, 3, 2, 1])
        weights = reshape(weights, [taps * filters, groups * width])
        yield op.input, conv(g, weights, spatial, window=op.window.data, pads=pads)
        return
    # Compute each window's gradient, and add it back where the window was read (col2im).
    weights = reshape(tensors.transpose(weights, [3, 2, 0, 1]), [filters, groups * taps * width])
    windows = conv(g, weights, op.shape[1:-1], window=ones, pads=[0] * len(ones))
    windows = move_axis(reshape(windows, [*op.shape[:-1], groups, taps, width]), -3, -2)
    patches = _patches(op)
    assert isinstance(patches.value.owner, graph.ComputeOp)
    yield from pull_back(patches.value.owner, Flow([reshape(windows, patches.shape)], [op.input]))


def _patches(op: graph.ConvOp, pixels_last: bool = False) -> Tensor:
    """The im2col tensor: [image, *pixel, *tap, channel], or with the pixels last."""
    x, rank = Tensor(op.input), len(op.window.data)
    planes = move_axis(x, -1, 1)

    def element(image: Dim, *index: Dim) -> Scalar:
        index = (*index[-rank:], *index[:-rank]) if pixels_last else index
        geometry = zip(
            index, op.strides.data, index[rank:], op.dilations.data, op.pads.data, strict=False
        )
        place = [at * stride + tap * gap - pad for at, stride, tap, gap, pad in geometry]
        return scalars.guarded(
            scalars.within(place, x.shape[1:-1]),
            lambda: (
                planes[image, index[-1], *place] if pixels_last else x[image, *place, index[-1]]
            ),
            Scalar.literal(0, x.dtype),
        )

    pixels, contents = op.shape[1:-1], (*op.window.data, x.shape[-1])
    axes = (*contents, *pixels) if pixels_last else (*pixels, *contents)
    return tensors.compute([op.shape[0], *axes], element)


def _by_weights(op: graph.ConvOp, g: Tensor) -> Tensor:
    weights, taps, groups = Tensor(op.weights), dims.product(op.window.data), op.groups.data
    width, filters = weights.shape[0] // taps, op.shape[-1] // groups
    images, pixels = op.shape[0], dims.product(op.shape[1:-1])
    if groups == 1 and dims.surely_le(width, FEW_CHANNELS):
        rows = reshape(_patches(op, pixels_last=True), [images, taps * width, pixels])
        return sum_to(contractions.matmul(rows, reshape(g, [images, pixels, filters])), weights)
    if not dims.surely_le(LARGE_IMAGE, pixels):
        images, pixels = 1, images * pixels
    patches = reshape(_patches(op), [images, pixels, taps, groups, width])
    if width == 1:
        terms = patches * reshape(g, [images, pixels, 1, groups, filters])
        return reshape(tensors.reduce("add", terms, [0, 1]), weights.shape)
    patches = reshape(move_axis(patches, 3, 1), [images, groups, pixels, taps * width])
    g = move_axis(reshape(g, [images, pixels, groups, filters]), 1, 2)
    total = tensors.reduce("add", _transposed_matmul(patches, g), [0])
    return reshape(move_axis(total, 1, 2), weights.shape)
