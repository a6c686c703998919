"""Lets channels share the indices and weights of a resampling, such as Resize or RoiAlign.

Where each pixel reads at positions of its own, a vector of pixels needs gathers. With the channels
last, each position is worked out once, and is read for a whole vector of channels.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from xdsl.ir import Block, SSAValue

from onnxcc.backends.common.accesses import loops_in, may_vary, trips
from onnxcc.dialects import dims, graph, scalar
from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.replay import Read, replay
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim, Shape, Variable
from onnxcc.dialects.dtypes import DType

FEWEST_CHANNELS = 8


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
        is_gather = last not in load.variables and any(may_vary(x, last) for x in from_data)
        if not is_gather or [index[i] for i in positions] != [variable.dim]:
            return None
        found.add((load.source, positions[0]))
    if len(found) != 1:
        return None
    [(value, position)] = found
    return (Tensor(value), position) if _reads(op, value) != 1 else None


def _reads(op: graph.ComputeOp, source: SSAValue) -> Dim:
    """About how many elements of `source` go into each element of the result."""
    loads = sum(isinstance(x, scalar.LoadOp) and x.source is source for x in op.walk())
    return loads * dims.product(trips(each) for each in loops_in(op))


def _with_channels_last(op: graph.ComputeOp, axis: int, source: Tensor, position: int) -> Tensor:
    """The transposes are `compute` ops, since fusion would inline views and so undo them.

    A source with more elements than are read is not worth transposing, and is read with a stride.
    """
    # Sizes that both have, such as the batch, cancel out. That often settles it at compile time.
    old, new = Counter(source.shape), Counter(op.shape)
    elements, results = (dims.product(each.elements()) for each in (old - new, new - old))
    is_dense = dims.lt(elements, results * _reads(op, source.value))
    if position == source.rank - 1:
        is_dense = 0
    first, *rest = _to_end(source.shape, position)
    moved = tensors.compute([first * is_dense, *rest], lambda *at: source[_from_end(at, position)])

    def read_moved(value: SSAValue, index: Sequence[Dim]) -> Scalar:
        if value is source.value:
            return moved[_to_end(index, position)]
        return scalars.load(value, index)

    def element(*at: Dim) -> Scalar:
        def arm(read: Read) -> Callable[[], list[Scalar]]:
            return lambda: [replay(op, _from_end(at, axis), read)]

        condition = Scalar.literal(is_dense, DType.BOOL)
        return scalars.branch(condition, arm(read_moved), arm(scalars.load))[0]

    result = tensors.compute(_to_end(op.shape, axis), element)
    return tensors.compute(op.shape, lambda *index: result[_to_end(index, axis)])


def _to_end(index: Sequence[Dim], axis: int) -> Shape:
    return *index[:axis], *index[axis + 1 :], index[axis]


def _from_end(index: Sequence[Dim], axis: int) -> Shape:
    return *index[:axis], index[-1], *index[axis:-1]
