"""Attention as one nest, so that its matrix of scores is never stored.

A product, a softmax of its rows and a second product each need only the same rows of the one
before. They run on a block of rows at a time, in small buffers of the nest's own. Whatever scales
or masks the scores is already part of their groups, so no spelling of attention is special.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from xdsl.ir import SSAValue

from onnxcc.dialects import dims, graph
from onnxcc.dialects.builders import scalars
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.dtypes import DType
from onnxcc.lowering.fusion.elements import Place
from onnxcc.lowering.fusion.groups import Group
from onnxcc.lowering.fusion.roots import allocate

ROW_ALIGNMENT = 16
"""In elements: no vector of a row then straddles two cache lines."""


def find_chains(groups: Mapping[graph.TensorOp, Group]) -> dict[Group, list[Group]]:
    """For each group that ends a chain, the groups that run inside its nest, in order."""
    chains: dict[Group, list[Group]] = {}
    taken: set[Group] = set()
    for first in groups.values():
        if not isinstance(first.anchor, graph.MatmulOp) or (middle := first.feeds) is None:
            continue
        softmax, last = middle.anchor, middle.feeds
        if not isinstance(softmax, graph.SoftmaxOp) or last is None or first.views or middle.views:
            continue
        product = last.anchor
        if (
            isinstance(product, graph.MatmulOp)
            and _unwidened(product.input) is middle.root.result is not _unwidened(product.weights)
            and first.root.shape == softmax.shape
            and softmax.axes.data == (len(softmax.shape) - 1,)
            and taken.isdisjoint([first, middle, last])
        ):
            chains[last] = [first, middle]
            taken.update([first, middle, last])
    return chains


def _unwidened(value: SSAValue) -> SSAValue:
    return value.owner.input if isinstance(value.owner, graph.WidenOp) else value


@dataclass(frozen=True)
class RowBlock:
    """The rows that one iteration of a chain's nest takes."""

    outer: Shape
    first: Dim
    count: Dim
    most: int
    buffers: dict[DType, SSAValue] = field(default_factory=dict)

    @contextmanager
    def loops(self, extents: Sequence[Dim]) -> Iterator[Shape]:
        """Stands in for a nest over `extents`, of which only this block's rows are taken."""
        with scalars.each([self.count, extents[-1]]) as (row, column):
            yield *self.outer, self.first + row, column

    def place_for(self, op: graph.TensorOp) -> Place:
        """A softmax reads a whole row before it writes any, so it overwrites its scores."""
        if op.dtype not in self.buffers:
            width = dims.ceildiv(op.shape[-1], ROW_ALIGNMENT) * ROW_ALIGNMENT
            self.buffers[op.dtype] = allocate(op.dtype, [self.most, width])
        return Place(self.buffers[op.dtype], lambda index: (index[-2] - self.first, index[-1]))


@contextmanager
def row_blocks(shape: Shape, most: int) -> Iterator[RowBlock]:
    *batch, rows, _ = shape
    blocks = dims.ceildiv(rows, most)
    height = dims.minimum(dims.ceildiv(rows, blocks), most)
    with scalars.nest([*batch, blocks]) as (*outer, block):
        first = block * height
        yield RowBlock(tuple(outer), first, dims.clamp(rows - first, 0, height), most)
