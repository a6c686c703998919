"""Stores the operands of contractions as a GPU reads them best."""

from __future__ import annotations

import math
from functools import partial
from typing import cast

from xdsl.ir import Block, Operation

from onnxcc.backends.common.channels import contiguous_k, padded_image
from onnxcc.backends.common.packing import is_packed, with_packed_codes
from onnxcc.backends.cuda.operands import is_worth_tiling
from onnxcc.dialects import graph, program
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.builders import contractions, tensors
from onnxcc.dialects.builders.insertion import building
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import F16_AND_BF16, DType
from onnxcc.rewrites.driver import Patterns, erase_unused
from onnxcc.rewrites.matching import viewed
from onnxcc.rewrites.views import viewed_as

PIXEL = 4
"""A padded image has a multiple of so many channels."""


def _widened(x: Tensor) -> Tensor:
    return tensors.build(graph.WidenOp, [x], x.dtype.widened, x.shape)


def widen_where_read(op: graph.CastOp) -> Tensor | None:
    """A 16-bit float costs less to convert again than to store in 32 bits."""
    is_widening = dtype_of(op.input) in F16_AND_BF16 and op.dtype is DType.F32
    return _widened(Tensor(op.input)) if is_widening else None


def keep_halves(partition: Operation) -> None:
    """Store in 16 bits the operands that the model has in 16 bits, for the tensor cores."""
    Patterns([widen_where_read]).apply(partition)
    block = partition.regions[0].block
    for op in list(block.ops):
        if isinstance(op, graph.ContractionOp) and op.halves is not None and is_tiled(op):
            half = next(half for half in F16_AND_BF16 if half.spelling == op.halves.data)
            sources = [Tensor(value) for value in dict.fromkeys(map(viewed, op.operands))]
            # A rewrite may have scaled the weights since, so that they would lose bits.
            if all(x.weights is None or x.weights.all(half.holds) for x in sources):
                for x in sources:
                    if not isinstance(x.value.owner, graph.WidenOp | graph.DequantizeOp):
                        _store_as(half, x, block)
    Patterns([widen_last], once=True).apply(partition)


def widen_last(op: graph.ContractionOp) -> Tensor | None:
    """views(widen(x)) -> widen(views(x)), so that an lhs that must be copied stays in 16 bits."""
    source = viewed(op.input).owner
    if not isinstance(source, graph.WidenOp) or source is op.input.owner or not is_tiled(op):
        return None
    x = viewed_as(op.input, Tensor(source.input))
    return tensors.rebuild(op, [_widened(x), Tensor(op.weights)], op.shape)


def pad_channels(op: graph.ConvOp) -> Tensor | None:
    """Add channels of zeros to a 16-bit image, so that `cp.async` can take its pixels."""
    x, weights, channels = Tensor(op.input), Tensor(op.weights), contiguous_k(op)
    if op.halves is None or op.groups.data > 1 or channels % 2 != 1 or weights.weights is None:
        return None
    if channels == 1 or not is_tiled(op):
        return None
    taps, filters = math.prod(op.window.data), weights.shape[-1]
    zeros = tensors.folded(tensors.full([taps, -channels % PIXEL, filters], 0, op.dtype))
    by_tap = tensors.folded(tensors.reshape(weights, [taps, channels, filters]))
    by_tap = tensors.folded(tensors.concat([by_tap, zeros], 1))
    weights = tensors.folded(tensors.reshape(by_tap, [taps * by_tap.shape[1], filters]))
    image = padded_image(op, x, by_tap.shape[1], Tensor.literal(0, x.dtype))
    return tensors.rebuild(op, [image, weights], op.shape, pads=(0,) * len(op.pads.data))


def is_tiled(op: graph.ContractionOp) -> bool:
    groups = op.groups.data if isinstance(op, graph.ConvOp) else 1
    depth, columns = Tensor(op.weights).shape[-2:]
    return is_worth_tiling(columns // groups, depth)


def _store_as(half: DType, x: Tensor, block: Block) -> None:
    """All of the partition's ops read the rounded value, so that only that one is stored."""
    source = x.value.owner
    is_inside = isinstance(source, Operation) and source.parent is block
    users = (use.operation for use in x.value.uses if block.is_ancestor(use.operation))
    readers = {op for op in users if not isinstance(op, program.YieldOp)}
    with building(block, before=cast(Operation, source).next_op if is_inside else block.first_op):
        wide = _widened(x.cast(half) if x.weights is None else tensors.folded(x.cast(half)))
    x.value.replace_uses_with_if(wide.value, lambda use: use.operation in readers)
    if isinstance(source, Operation):
        erase_unused(source)


def transpose_weights(op: graph.ContractionOp) -> Tensor | None:
    """Store each column of constant weights as one run, which a warp can read at full speed."""
    source = op.weights.owner
    weights = Tensor(source.input if isinstance(source, graph.WidenOp) else op.weights)
    is_half = weights.dtype is not op.dtype
    if not weights.is_known or not is_tiled(op):
        return None
    columns = contractions.packed(weights, 1)
    return tensors.rebuild(
        op, [Tensor(op.input), _widened(columns) if is_half else columns], op.shape
    )


def transpose_codes(op: graph.MatmulOp) -> Tensor | None:
    """Store each column of quantised weights as one run of words, and likewise its scales."""
    if is_packed(op.weights):
        return None
    weights = with_packed_codes(Tensor(op.weights), partial(contractions.packed, width=1))
    return None if weights is None else tensors.rebuild(op, [Tensor(op.input), weights], op.shape)
