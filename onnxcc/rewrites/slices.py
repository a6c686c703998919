"""Computes only the rows that are used, as a decoder's last token or a classifier's first is.

A slice moves up through matmuls, norms and elementwise ops. Each op is built again where its slice
was, so it comes after every check that keeps the slice in range.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from onnxcc.dialects import dims, graph
from onnxcc.dialects.attributes import shape_of
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.insertion import building, located
from onnxcc.dialects.builders.shapes import require
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.module import tensor_blocks
from onnxcc.rewrites.driver import erase, erase_unused, replace
from onnxcc.rewrites.independence import is_whole, on_operands

LONG_AXIS = 1024
"""The size that stands for every symbol, to judge how much a slice drops."""
MAX_DEPTH = 8
"""How far above a slice there must be work to save."""


class Cut(NamedTuple):
    start: Dim
    length: Dim
    step: Dim


def hoist_slices(module: ModuleOp) -> None:
    """slice(op(x)) -> op(slice(x)), if nothing reads the rest of op(x)."""
    for block in tensor_blocks(module):
        for op in list(reversed(block.ops)):
            if isinstance(op, graph.GatherOp):
                _slice_for_gather(op)
            elif isinstance(op, graph.TensorOp) and op.parent is block:
                _narrow(op)


def _narrow(op: graph.TensorOp) -> None:
    users = {use.operation for use in op.result.uses}
    slices = [x for x in users if isinstance(x, graph.SliceOp) and x.parent is op.parent]
    if len(slices) < len(users) or len({(x.starts, x.steps, x.shape) for x in slices}) != 1:
        return
    first = next(x for x in slices if not any(y.is_before_in_block(x) for y in users - {x}))
    places = enumerate(zip(first.starts.data, first.shape, first.steps.data, strict=True))
    cuts = {axis: Cut(*place) for axis, place in places if not is_whole(first, axis)}
    if not _pays(op.result, cuts) or (moved := on_operands(op, cuts)) is None:
        return
    assert op.parent is not None
    with building(op.parent, before=first), located(op.location):
        narrow = tensors.rebuild(op, list(map(_cut, op.operands, moved)), first.shape).value
    narrow.name_hint = op.result.name_hint
    for each in slices:
        replace(each.result, narrow)
        erase(each)
    erase(op)


def _slice_for_gather(op: graph.GatherOp) -> None:
    """gather(x, i) -> x[i : i + 1], for one constant i."""
    axis, positions = op.axis.data, Tensor(op.positions)
    if positions.size != 1 or not isinstance(index := positions.splat, int):
        return
    size = shape_of(op.input)[axis]
    fits = dims.le(-size, index) * dims.lt(index, size)
    cuts = {axis: Cut(index + size if index < 0 else index, 1, 1)}
    if op.parent is None or fits == 0 or not op.input.has_one_use() or not _pays(op.input, cuts):
        return
    with building(op.parent, before=op):
        require(fits, "index {} is out of range for an axis of size {}", index, size)
        row = _cut(op.input, cuts)
        replace(op.result, tensors.build(graph.ReshapeOp, [row], op.dtype, op.shape).value)
    erase_unused(op)


def _cut(value: SSAValue, cuts: Mapping[int, Cut]) -> Tensor:
    if not cuts:
        return Tensor(value)
    places = [cuts.get(axis, Cut(0, size, 1)) for axis, size in enumerate(shape_of(value))]
    return tensors.strided(Tensor(value), *zip(*places, strict=True))


def _pays(value: SSAValue, cuts: Mapping[int, Cut]) -> bool:
    """Dropping a few rows would save little, and keep the layer from sharing others' kernels."""
    kept = dims.product(cut.length for cut in cuts.values())
    spare = dims.product(shape_of(value)[axis] for axis in cuts) - 2 * kept
    typical = dims.substitute(spare, dict.fromkeys(dims.symbols(spare), LONG_AXIS))
    return dims.surely_le(0, typical) and _reaches_work(value, cuts, MAX_DEPTH)


def _reaches_work(value: SSAValue, cuts: Mapping[int, Cut], depth: int) -> bool:
    """Whether the cuts reach an op with loops of its own. Fusion computes others where read."""
    op = value.owner
    if not (cuts and depth and isinstance(op, graph.TensorOp)):
        return False
    if (moved := on_operands(op, cuts)) is None:
        return False
    if isinstance(op, graph.MatmulOp):
        return len(op.shape) - 1 not in cuts  # a slice of the weights would hide their format
    operands = zip(op.operands, moved, strict=True)
    return isinstance(op, graph.RowOp) or any(_reaches_work(*x, depth - 1) for x in operands)
