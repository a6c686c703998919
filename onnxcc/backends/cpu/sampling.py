"""Lets channels share the indices and weights of a resampling, such as Resize or RoiAlign.

Where each pixel reads at positions of its own, a vector of pixels needs gathers. With the channels
last, each position is worked out once, and is read for a whole vector of channels.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Block, SSAValue

from onnxcc.backends.common.accesses import may_vary
from onnxcc.dialects import dims, graph, scalar
from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.replay import replay
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim, Shape, Variable

FEWEST_CHANNELS = 8
LARGEST_SOURCE = 32
"""A source of over this many times the result's size is mostly not read, and stays as it is."""


def share_indices(op: graph.ComputeOp) -> Tensor | None:
    """compute(x) -> transpose(compute(transpose(x))), where the channel axis is the last one."""
    for axis in reversed(range(len(op.shape) - 1)):
        is_short = dims.surely_le(op.shape[axis], FEWEST_CHANNELS - 1)
        if not is_short and (sampled := _sampled(op, axis)):
            return _with_channels_last(op, axis, *sampled)
    return None


def _sampled(op: graph.ComputeOp, axis: int) -> tuple[Tensor, int] | None:
    """The tensor that `op` samples, with its channel axis, if `axis` does nothing but index it."""
    channel, last = op.body.block.args[axis], op.body.block.args[-1]
    loads, variable = [use.operation for use in channel.uses], Variable(channel)
    found: set[tuple[SSAValue, int]] = set()
    for load in loads:
        if not isinstance(load, scalar.LoadOp):
            return None
        index = load.resolve(lambda value: (variable if value is channel else Variable(value)).dim)
        positions = [i for i, at in enumerate(index) if variable in dims.leaves(at)]
        from_data = (value for value in load.variables if not isinstance(value.owner, Block))
        is_gather = any(may_vary(value, last) for value in from_data)
        if not is_gather or [index[i] for i in positions] != [variable.dim]:
            return None
        found.add((load.source, positions[0]))
    if len(found) != 1:
        return None
    [(value, position)] = found
    source = Tensor(value)
    blends = len(loads) > 1 or any(isinstance(inner, scalar.ReduceOp) for inner in op.walk())
    is_sparse = dims.surely_le(LARGEST_SOURCE * dims.product(op.shape), source.size)
    return (source, position) if blends and not is_sparse else None


def _with_channels_last(op: graph.ComputeOp, axis: int, source: Tensor, position: int) -> Tensor:
    """The transposes are `compute` ops, since fusion would inline views and so undo them."""
    moved = source
    if position != source.rank - 1:
        shape = _to_end(source.shape, position)
        moved = tensors.compute(shape, lambda *index: source[_from_end(index, position)])

    def read(value: SSAValue, index: Sequence[Dim]) -> Scalar:
        if value is source.value:
            return moved[_to_end(index, position)]
        return scalars.load(value, index)

    result = tensors.compute(
        _to_end(op.shape, axis), lambda *index: replay(op, _from_end(index, axis), read)
    )
    return tensors.compute(op.shape, lambda *index: result[_to_end(index, axis)])


def _to_end(index: Sequence[Dim], axis: int) -> Shape:
    return *index[:axis], *index[axis + 1 :], index[axis]


def _from_end(index: Sequence[Dim], axis: int) -> Shape:
    return *index[:axis], index[-1], *index[axis:-1]
