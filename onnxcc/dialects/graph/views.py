"""The views: ops that only do index arithmetic."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.irdl import (
    prop_def,
)

from onnxcc.dialects import dims
from onnxcc.dialects.attributes import (
    DimsAttr,
    IntsAttr,
    dtype_of,
    shape_of,
)
from onnxcc.dialects.base import expect, op_definition
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.graph.base import BijectionOp, ViewOp


@op_definition
class ReshapeOp(BijectionOp):
    """Keeps the elements in row-major order. The builder checks symbolic element counts."""

    name = "graph.reshape"

    def source_index(self, index: Sequence[Dim]) -> Shape:
        return _reindex(index, self.shape, shape_of(self.input))

    def result_index(self, index: Sequence[Dim]) -> Shape:
        return _reindex(index, shape_of(self.input), self.shape)

    def verify_(self) -> None:
        self.expect_result(self.input, self.shape)
        counts = dims.product(self.shape), dims.product(shape_of(self.input))
        expect(dims.eq(*counts) != 0, "the element counts differ")


def _reindex(index: Sequence[Dim], shape: Shape, other: Shape) -> Shape:
    """Convert an index of `shape` to one of `other`. Shared outer axes need no division."""
    if shape and other and shape[0] == other[0]:
        return index[0], *_reindex(index[1:], shape[1:], other[1:])
    if shape and other and shape[-1] == other[-1]:
        return *_reindex(index[:-1], shape[:-1], other[:-1]), index[-1]
    return dims.delinearize(dims.linearize(index, shape), other)


@op_definition
class TransposeOp(BijectionOp):
    """Axis i of the result is axis `perm[i]` of the input."""

    name = "graph.transpose"
    perm = prop_def(IntsAttr)

    def source_index(self, index: Sequence[Dim]) -> Shape:
        return tuple(index[self.perm.data.index(axis)] for axis in range(len(index)))

    def result_index(self, index: Sequence[Dim]) -> Shape:
        return tuple(index[axis] for axis in self.perm.data)

    def verify_(self) -> None:
        source = shape_of(self.input)
        expect(sorted(self.perm.data) == list(range(len(source))), "perm is no permutation")
        self.expect_result(self.input, self.result_index(source))


@op_definition
class BroadcastOp(ViewOp):
    """Repeats axes of size 1 and adds leading ones. A symbolic axis may turn out to be 1."""

    name = "graph.broadcast"

    def source_index(self, index: Sequence[Dim]) -> Shape:
        source = shape_of(self.input)
        added = len(index) - len(source)
        return tuple(
            coordinate * _step(size, full)
            for coordinate, size, full in zip(
                index[added:], source, self.shape[added:], strict=True
            )
        )

    def verify_(self) -> None:
        self.expect_result(self.input, self.shape)
        source = shape_of(self.input)
        expect(len(source) <= len(self.shape), "it cannot lower the rank")
        for size, full in zip(source[::-1], self.shape[::-1], strict=False):
            expect(dims.eq(size, 1) != 0 or dims.eq(size, full) != 0, "the sizes differ")


def _step(size: Dim, full: Dim) -> Dim:
    """The stride along an axis: 0 if it is repeated, else 1. It is 1 once hinted sizes agree."""
    if dims.hinted(size) == dims.hinted(full):
        return dims.eq(size, full)
    return 1 - dims.eq(size, 1)


@op_definition
class SliceOp(ViewOp):
    """Element i is the input's at `starts + i * steps`. The result's type gives the counts."""

    name = "graph.slice"
    starts = prop_def(DimsAttr)
    steps = prop_def(DimsAttr)

    def source_index(self, index: Sequence[Dim]) -> Shape:
        axes = zip(index, self.starts.data, self.steps.data, strict=True)
        return tuple(start + coordinate * step for coordinate, start, step in axes)

    def verify_(self) -> None:
        self.expect_result(self.input, self.shape)
        lists = shape_of(self.input), self.shape, self.starts.data, self.steps.data
        expect(len(set(map(len, lists))) == 1, "it takes a start and a step per axis")
        for size, count, start, step in zip(*lists, strict=True):
            if isinstance(count, int) and count > 0:
                for position in (start, start + (count - 1) * step):
                    outside = dims.surely_le(position, -1) or dims.surely_le(size, position)
                    expect(not outside, f"element {position} lies outside an axis of size {size}")


@op_definition
class WidenOp(ViewOp):
    """A cast from f16 or bf16 that each reader repeats, so the data stays narrow. Never folded."""

    name = "graph.widen"

    def source_index(self, index: Sequence[Dim]) -> Shape:
        return tuple(index)

    def verify_(self) -> None:
        expect(shape_of(self.input) == self.shape, "the shapes differ")
        expect(dtype_of(self.input).widened is self.dtype, "the element types differ")
