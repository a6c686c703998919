"""The loops of the ops that bring their own. Each hands its elements to `finish`, the epilogue."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import singledispatch

from xdsl.ir import SSAValue

from onnxcc.dialects import dims, graph, loop, winograd
from onnxcc.dialects.attributes import TensorType, shape_of
from onnxcc.dialects.builders import scalars
from onnxcc.dialects.builders.arithmetic import apply, maximum, sqrt
from onnxcc.dialects.builders.insertion import emit
from onnxcc.dialects.builders.replay import Read
from onnxcc.dialects.builders.scalars import Scalar, each, load, reduce_over, store
from onnxcc.dialects.builders.tensors import replaced
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.functions import identity
from onnxcc.lowering.fusion.winograd import build_tiles

Finish = Callable[[Sequence[Dim], Scalar], None]
Loops = Callable[[Sequence[Dim]], AbstractContextManager[Shape]]
"""Opens the loops over some extents: a nest, unless the op runs inside another's."""


def allocate(dtype: DType, shape: Sequence[Dim]) -> SSAValue:
    return emit(loop.AllocOp.of((), [TensorType.of(dtype, shape)])).result


def _overlay(outer: Sequence[Dim], axes: Sequence[int], inner: Sequence[Dim]) -> Shape:
    """The index `outer`, with `inner` along `axes`."""
    along = dict(zip(axes, inner, strict=True))
    return tuple(along.get(axis, coordinate) for axis, coordinate in enumerate(outer))


@singledispatch
def build_anchor(op: graph.TensorOp, read: Read, finish: Finish, loops: Loops) -> None:
    raise NotImplementedError(op.name)


@build_anchor.register
def _matmul(op: graph.MatmulOp, read: Read, finish: Finish, loops: Loops) -> None:
    *stacked, depth, _ = shape_of(op.weights)
    with loops(op.shape) as index:
        *batch, row, column = index
        matrix = [0 if size == 1 else i for i, size in zip(batch, stacked, strict=True)]

        def term(k: Dim) -> Scalar:
            value = read(op.input, (*batch, row, k))
            return apply(op.term, value, read(op.weights, (*matrix, k, column)))

        finish(index, reduce_over("add", [depth], term))


@build_anchor.register
def _conv(op: graph.ConvOp, read: Read, finish: Finish, loops: Loops) -> None:
    _, *spatial, channels = shape_of(op.input)
    groups = op.groups.data
    depth, filters = channels // groups, op.shape[-1] // groups
    extents = (*op.window.data, depth)
    with loops((*op.shape[:-1], groups, filters)) as (image, *pixel, group, member):
        column = group * filters + member

        def term(*tap: Dim) -> Scalar:
            geometry = zip(
                pixel, op.strides.data, tap, op.dilations.data, op.pads.data, strict=False
            )
            place = [at * stride + i * dilation - pad for at, stride, i, dilation, pad in geometry]
            value = scalars.guarded(
                scalars.within(place, spatial),
                lambda: read(op.input, (image, *place, group * depth + tap[-1])),
                Scalar.literal(0, op.dtype),
            )
            return apply(op.term, value, read(op.weights, (dims.linearize(tap, extents), column)))

        finish((image, *pixel, column), reduce_over("add", extents, term))


@build_anchor.register
def _reduce(op: graph.ReduceOp, read: Read, finish: Finish, loops: Loops) -> None:
    axes = op.axes.data
    extents = [shape_of(op.input)[axis] for axis in axes]
    with loops(op.shape) as index:
        total = reduce_over(
            op.combiner.data, extents, lambda *inner: read(op.input, _overlay(index, axes, inner))
        )
        finish(index, total)


class _Row:
    """One group of elements that a softmax or a norm rescales, kept between its passes."""

    def __init__(self, op: graph.RowOp, index: Shape, read: Read) -> None:
        self.op, self.index, self.read = op, index, read
        self.extents = [op.shape[axis] for axis in op.axes.data]
        self.buffer = allocate(op.dtype, self.extents)
        self.is_filled = False

    def reduce(
        self, combiner: str, change: Callable[[Scalar], Scalar], square: bool = False
    ) -> Scalar:
        """Replace each element x by `change(x)`, and combine those, or their squares."""

        def term(*inner: Dim) -> Scalar:
            source = _overlay(self.index, self.op.axes.data, inner)
            old = load(self.buffer, inner) if self.is_filled else self.read(self.op.input, source)
            store(new := change(old), self.buffer, inner)
            return new * new if square else new

        total = reduce_over(combiner, self.extents, term)
        self.is_filled = True
        return total

    def finish_scaled(self, scale: Scalar, finish: Finish) -> None:
        with each(self.extents) as inner:
            finish(_overlay(self.index, self.op.axes.data, inner), load(self.buffer, inner) * scale)


@build_anchor.register
def _softmax(op: graph.SoftmaxOp, read: Read, finish: Finish, loops: Loops) -> None:
    with loops(graph.reduced_shape(op.shape, op.axes.data)) as index:
        row = _Row(op, index, read)
        highest = row.reduce("max", lambda x: x)
        if op.masked is not None:  # -inf less -inf would be NaN
            highest = maximum(highest, op.dtype.limits[0])
        total = row.reduce("add", lambda x: apply("decay", x - highest))
        row.finish_scaled(1 / (total if op.masked is None else maximum(total, 1)), finish)


@build_anchor.register
def _norm(op: graph.NormOp, read: Read, finish: Finish, loops: Loops) -> None:
    with loops(graph.reduced_shape(op.shape, op.axes.data)) as index:
        row = _Row(op, index, read)
        count = dims.product(row.extents)
        mean = row.reduce("add", lambda x: x) / count if op.centered.data else None
        squares = row.reduce("add", lambda x: x if mean is None else x - mean, square=True)
        row.finish_scaled(1 / sqrt(squares / count + op.epsilon.data), finish)


@build_anchor.register
def _scan(op: graph.ScanOp, read: Read, finish: Finish, loops: Loops) -> None:
    axis, combiner = op.axis.data, op.combiner.data
    with loops(replaced(op.shape, axis, 1)) as outer:

        def step(position: Dim, total: Scalar) -> list[Scalar]:
            index = replaced(outer, axis, position)
            total = apply(combiner, total, read(op.input, index))
            finish(index, total)
            return [total]

        scalars.repeat(
            op.shape[axis], [Scalar.literal(identity(combiner, op.dtype), op.dtype)], step
        )


@build_anchor.register
def _tiles(op: winograd.TilesOp, read: Read, finish: Finish, loops: Loops) -> None:
    build_tiles(op, read, finish)
