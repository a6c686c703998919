"""Lays out the operands of contractions as the micro-kernel reads them."""

from __future__ import annotations

from functools import partial

from xdsl.ir import Operation, SSAValue

from onnxcc.backends.common.channels import contiguous_k, has_few_channels, padded_image
from onnxcc.backends.common.packing import (
    Packer,
    dequantization,
    is_packed,
    packed,
    with_packed_codes,
)
from onnxcc.backends.cpu.dots import is_thin
from onnxcc.backends.cpu.small_k import MOST_K
from onnxcc.backends.cpu.tiles import Tile
from onnxcc.backends.targets.processors import Target
from onnxcc.dialects import dims, graph, program
from onnxcc.dialects.attributes import dtype_of, shape_of
from onnxcc.dialects.builders import contractions, tensors
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import F16_AND_BF16, DType
from onnxcc.rewrites.attention import attention_matmuls
from onnxcc.rewrites.driver import Patterns
from onnxcc.rewrites.matching import varies_with

MULTIPLIED_TYPES = (DType.F32, DType.F64, DType.I32)
MOST_COPIES = 64
MANY = 32
"""With this many rows and columns for sure, a kernel of its own packs any rhs."""


def pack_operands(target: Target, partition: Operation) -> None:
    packed_by_their_kernel = attention_matmuls(partition)

    def pack_weights(op: graph.ContractionOp) -> Tensor | None:
        """Cut the weights into panels. Constant folding does that now, if they are constant."""
        weights = Tensor(op.weights)
        groups = op.groups.data if isinstance(op, graph.ConvOp) else 1
        columns = weights.shape[-1] // groups
        if op.dtype not in MULTIPLIED_TYPES or columns in (0, 1) or is_packed(op.weights):
            return None
        if op in packed_by_their_kernel or (isinstance(op, graph.ConvOp) and op.is_direct):
            return None
        if _is_read_in_place(op):
            in_place = _widened_on_reading(op.weights)
            if in_place is None:
                return None
            return tensors.rebuild(op, [Tensor(op.input), in_place], op.shape)
        pack = _packer(target, op)
        if (coded := with_packed_codes(weights, pack)) is not None:
            panels = coded
        elif groups == 1:
            panels = _packed_once(weights, pack)
        else:
            matrices = tensors.reshape(weights, [weights.shape[0], groups, columns])
            matrices = pack(tensors.move_axis(matrices, 1, 0))
            panels = tensors.reshape(tensors.move_axis(matrices, 0, 1), weights.shape)
        return tensors.rebuild(op, [Tensor(op.input), panels], op.shape)

    Patterns([pad_few_channels, pack_weights]).apply(partition)


def _packer(target: Target, op: graph.ContractionOp) -> Packer:
    """Panels are interleaved as the best instruction reads them, unless ISA variants share them."""
    tile = Tile.choices(target, op.dtype, op.dtype, op.term, contiguous_k(op))[0]
    if _takes_dot_products(op, tile):
        return partial(contractions.packed, width=1)
    interleave = 1 if target.isa_variants else tile.step
    return partial(contractions.packed, width=tile.panel, interleave=interleave)


def _is_float_matmul(op: graph.ContractionOp) -> bool:
    is_coded = dequantization(op.weights) is not None
    return isinstance(op, graph.MatmulOp) and op.dtype.is_float and not is_coded


def _takes_dot_products(op: graph.ContractionOp, tile: Tile) -> bool:
    """Whether the weights have so few columns that each is best a panel of its own."""
    k, columns = shape_of(op.weights)[-2:]
    is_long = not dims.surely_le(k, MOST_K)
    return _is_float_matmul(op) and is_long and is_thin(columns, k, tile) == 1


def _is_read_in_place(op: graph.ContractionOp) -> bool:
    """Whether the rhs is new each time, and a run may have too few rows or columns to pack it."""
    source = op.weights
    while isinstance(source.owner, graph.ViewOp | graph.CastOp):
        source = source.owner.input
    if not _is_float_matmul(op) or Tensor(source).is_known or _is_invariant(source, op):
        return False
    if isinstance(source.owner, graph.ElementwiseOp) and _copies(Tensor(op.weights)) > 1:
        return False  # packing computes and stores only one of the copies
    return not all(dims.surely_le(MANY, size) for size in op.shape[-2:])


def _is_invariant(value: SSAValue, op: Operation) -> bool:
    """Whether `op` is in a loop that `value` comes from outside of. It is packed once, there."""
    loop = op.parent_op()
    while loop is not None and not isinstance(loop, program.WhileOp):
        loop = loop.parent_op()
    return loop is not None and not loop.is_ancestor(value.owner)


def _widened_on_reading(value: SSAValue) -> Tensor | None:
    """`value`, such that its 16-bit source is not stored as float32 first, if it has one."""
    op = value.owner
    if isinstance(op, graph.CastOp) and dtype_of(op.input) in F16_AND_BF16:
        is_widening = op.dtype is DType.F32
        source = [Tensor(op.input)]
        return tensors.build(graph.WidenOp, source, op.dtype, op.shape) if is_widening else None
    if isinstance(op, graph.ViewOp) and (inner := _widened_on_reading(op.input)) is not None:
        return tensors.rebuild(op, [inner], op.shape)
    return None


def _packed_once(weights: Tensor, pack: Packer) -> Tensor:
    """Matrices that repeat along the last batch axis, as grouped heads' keys do, share panels."""
    if (copies := _copies(weights)) == 1:
        return packed(weights, pack)
    distinct = pack(tensors.narrow(weights, -3, 0, weights.shape[-3] // copies, copies))
    spread = tensors.unsqueeze(distinct, weights.rank - 2)
    spread = tensors.broadcast_to(spread, tensors.replaced(spread.shape, -3, copies))
    return tensors.reshape(spread, weights.shape)


def _copies(weights: Tensor) -> int:
    """How many matrices in a row are sure to be equal."""
    if weights.rank < 3 or not isinstance(count := weights.shape[-3], int):
        return 1
    for copies in (n for n in range(min(count, MOST_COPIES), 1, -1) if count % n == 0):
        copy = dims.Variable(None, copies)
        index = [dims.Variable(None, size).dim for size in weights.shape]
        first = dims.Variable(None, count // copies).dim * copies
        if not varies_with(copy, weights.value, tensors.replaced(index, -3, first + copy.dim)):
            return copies
    return 1


def pad_few_channels(op: graph.ConvOp) -> Tensor | None:
    """Store the padding of an image with few channels, so that a window's row is one long run."""
    x, pads = Tensor(op.input), op.pads.data
    if op.is_direct or op.is_unpadded or not has_few_channels(op):
        return None
    if all(pad == 0 for pad in pads) and not all(isinstance(size, int) for size in op.reach):
        return None  # nothing shows that a window leaves the image
    padded = padded_image(op, x, x.shape[-1], Tensor.literal(0, x.dtype))
    return tensors.rebuild(op, [padded, Tensor(op.weights)], op.shape, pads=(0,) * len(pads))
