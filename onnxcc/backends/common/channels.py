"""The channels of a contraction's lhs, and images that are stored with padding."""

from __future__ import annotations

from onnxcc.dialects import dims, graph
from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim

FEW_CHANNELS = 16


def contiguous_k(op: graph.ContractionOp) -> Dim:
    """How many consecutive elements of the lhs each result sums over: K, or a group's channels."""
    return Tensor(op.input).shape[-1] // (op.groups.data if isinstance(op, graph.ConvOp) else 1)


def has_few_channels(op: graph.ConvOp) -> bool:
    return op.groups.data == 1 and dims.surely_le(Tensor(op.input).shape[-1], FEW_CHANNELS - 1)


def padded_image(op: graph.ConvOp, x: Tensor, channels: Dim, fill: Tensor) -> Tensor:
    """`x` with `fill` wherever the windows of `op` leave it, and in any further `channels`."""

    def element(image: Dim, *index: Dim) -> Scalar:
        place = [at - pad for at, pad in zip(index, (*op.pads.data, 0), strict=True)]
        inside = scalars.within(place, x.shape[1:])
        return scalars.guarded(inside, lambda: x[image, *place], fill[()])

    spatial = (dims.maximum(size, 0) for size in op.reach)
    return tensors.compute([x.shape[0], *spatial, channels], element)
