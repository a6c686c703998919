"""Lays out the operands of products as the micro-kernel reads them."""

from __future__ import annotations

from xdsl.ir import SSAValue

from onnxcc.backends.cpu.microkernel import Tile
from onnxcc.backends.targets import Target
from onnxcc.dialects import dims, graph
from onnxcc.dialects.builders import products, scalars, tensors
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.rewrites.driver import Patterns

MULTIPLIED_TYPES = (DType.F32, DType.F64, DType.I32)
FEW_CHANNELS = 16


def packing_patterns(target: Target) -> Patterns:
    def pack_weights(op: graph.ProductOp) -> Tensor | None:
        """Cut the weights into panels. Constant folding does that now, if they are constant."""
        weights = Tensor(op.weights)
        groups = op.groups.data if isinstance(op, graph.ConvOp) else 1
        columns = weights.shape[-1] // groups
        if op.dtype not in MULTIPLIED_TYPES or columns in (0, 1) or _is_packed(op.weights):
            return None
        width = Tile.of(target, op.dtype).columns
        if groups == 1:
            packed = products.packed(weights, width)
        else:
            matrices = tensors.reshape(weights, [weights.shape[0], groups, columns])
            matrices = products.packed(tensors.move_axis(matrices, 1, 0), width)
            packed = tensors.reshape(tensors.move_axis(matrices, 0, 1), weights.shape)
        return tensors.rebuild(op, [Tensor(op.input), packed], op.shape)

    return Patterns([pad_few_channels, pack_weights])


def _is_packed(value: SSAValue) -> bool:
    while isinstance(value.owner, graph.BijectionOp):
        value = value.owner.input
    return isinstance(value.owner, graph.UnpackOp)


def pad_few_channels(op: graph.ConvOp) -> Tensor | None:
    """Store the padding of an image with few channels, so that a window's row is one long run."""
    x, pads = Tensor(op.input), op.pads.data
    batch, *spatial, channels = x.shape
    geometry = zip(op.shape[1:-1], op.strides.data, op.window.data, op.dilations.data, strict=True)
    reach = [(count - 1) * stride + (size - 1) * gap + 1 for count, stride, size, gap in geometry]
    is_inside = all(pad == 0 for pad in pads) and all(map(dims.surely_le, reach, spatial))
    if is_inside or op.groups.data > 1 or not dims.surely_le(channels, FEW_CHANNELS - 1):
        return None
    if all(pad == 0 for pad in pads) and not all(isinstance(size, int) for size in reach):
        return None  # nothing shows that a window leaves the image

    def element(image: Dim, *index: Dim) -> Scalar:
        place = [at - pad for at, pad in zip(index, pads, strict=False)]
        inside = scalars.within(place, spatial)
        return scalars.guarded(
            inside, lambda: x[image, *place, index[-1]], Scalar.literal(0, x.dtype)
        )

    padded = tensors.compute([batch, *(dims.maximum(size, 0) for size in reach), channels], element)
    return tensors.rebuild(op, [padded, Tensor(op.weights)], op.shape, pads=(0,) * len(pads))
