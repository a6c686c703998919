"""The kernels of the fusion roots. Each hands its elements to `finish`, the epilogue."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import singledispatch

import numpy as np
from xdsl.ir import SSAValue

from onnxcc.dialects import dims, graph, scalar, winograd
from onnxcc.dialects.attributes import dtype_of, shape_of
from onnxcc.dialects.builders import scalars
from onnxcc.dialects.builders.arithmetic import apply, equal, maximum, select, sqrt
from onnxcc.dialects.builders.replay import Read
from onnxcc.dialects.builders.scalars import Scalar, allocate, each, load, nest, reduce_over, store
from onnxcc.dialects.builders.structured import build_structured
from onnxcc.dialects.builders.tensors import Tensor, replaced
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.dtypes import Array
from onnxcc.dialects.functions import identity
from onnxcc.dialects.structured import ContractOp, ConvOp
from onnxcc.lowering.fusion.selection import build_pack_bits, build_sort
from onnxcc.lowering.fusion.winograd import build_tiles
from onnxcc.rewrites.attention import rhs_index
from onnxcc.rewrites.matching import varies_with, viewed

Finish = Callable[[Sequence[Dim], Scalar], None]
LONGEST_COPIED_ROW = 4096
WIDE_PADDING = 2


def _overlay(outer: Sequence[Dim], axes: Sequence[int], inner: Sequence[Dim]) -> Shape:
    """The index `outer`, with `inner` along `axes`."""
    along = dict(zip(axes, inner, strict=True))
    return tuple(along.get(axis, coordinate) for axis, coordinate in enumerate(outer))


@singledispatch
def build_root(op: graph.TensorOp, read: Read, finish: Finish) -> None:
    raise NotImplementedError(op.name)


build_root.register(graph.SortOp, build_sort)
build_root.register(graph.PackBitsOp, build_pack_bits)


@build_root.register
def _matmul(op: graph.MatmulOp, read: Read, finish: Finish) -> None:
    """A leading axis along which the rhs stays the same is one more m axis."""
    leading = [dims.Variable(None, size) for size in op.shape[:-2]]
    matrix = rhs_index(op, [axis.dim for axis in leading], 0, 0)
    kinds = ["batch" if varies_with(axis, op.weights, matrix) else "m" for axis in leading]
    axes = [*zip([*kinds, "m", "n"], op.shape, strict=True), ("k", shape_of(op.input)[-1])]

    def lhs(index: Shape) -> Scalar:
        *outer, _, k = index
        return read(op.input, (*outer, k))

    def rhs(index: Shape) -> Scalar:
        *batch, _, column, k = index
        return read(op.weights, rhs_index(op, batch, k, column))

    def epilogue(index: Shape, total: Scalar) -> None:
        finish(index[:-1], total)

    notes: dict[str, int | str] = {}
    if op.int8_blocks is not None:
        notes["int8_blocks"] = op.int8_blocks.data
    if op.halves is not None and isinstance(viewed(op.weights).owner, graph.DequantizeOp):
        notes["halves"] = op.halves.data
    build_structured(ContractOp, op.dtype, axes, lhs, rhs, epilogue, term=op.term, **notes)


@build_root.register
def _conv(op: graph.ConvOp, read: Read, finish: Finish) -> None:
    (_direct_conv if op.is_direct else _implicit_gemm)(op, read, finish)


def _direct_conv(op: graph.ConvOp, read: Read, finish: Finish) -> None:
    (batch, *pixels, filters), (_, *spatial, channels) = op.shape, shape_of(op.input)
    rank, summed = len(op.shape), (*op.window.data, channels // op.groups.data)
    kinds = {"batch": [batch], "m": pixels, "n": [filters], "k": summed, "place": spatial}
    axes = [(kind, size) for kind, sizes in kinds.items() for size in sizes]

    def image(index: Shape) -> Scalar:
        return read(op.input, (index[0], *index[rank + len(summed) :]))

    def weight(index: Shape) -> Scalar:
        k = dims.linearize(index[rank : rank + len(summed)], summed)
        return read(op.weights, (k, index[rank - 1]))

    def epilogue(index: Shape, total: Scalar) -> None:
        finish(index[:rank], total)

    geometry = {key: getattr(op, key).data for key in ("strides", "dilations", "pads", "groups")}
    axes.append(("channel", channels))
    build_structured(ConvOp, op.dtype, axes, image, weight, epilogue, **geometry)


def _implicit_gemm(op: graph.ConvOp, read: Read, finish: Finish) -> None:
    """The pixels are m, the groups a batch, and the window and channels k."""
    _, *spatial, channels = shape_of(op.input)
    groups, rank = op.groups.data, len(op.shape) - 1
    depth, filters = channels // groups, op.shape[-1] // groups
    summed = (*op.window.data, depth)
    axes = [*(("m", size) for size in op.shape[:-1]), ("batch", groups), ("n", filters)]
    axes += [("k", size) for size in summed]

    def column(index: Shape) -> Dim:
        return index[rank] * filters + index[rank + 1]

    def lhs(index: Shape) -> Scalar:
        (image, *pixel), group, (*tap, channel) = index[:rank], index[rank], index[rank + 2 :]
        geometry = zip(pixel, op.strides.data, tap, op.dilations.data, op.pads.data, strict=True)
        place = [at * stride + i * dilation - pad for at, stride, i, dilation, pad in geometry]
        return scalars.guarded(
            scalars.within(place, spatial),
            lambda: read(op.input, (image, *place, group * depth + channel)),
            Scalar.literal(0, op.dtype),
        )

    def rhs(index: Shape) -> Scalar:
        return read(op.weights, (dims.linearize(index[rank + 2 :], summed), column(index)))

    def epilogue(index: Shape, total: Scalar) -> None:
        finish((*index[:rank], column(index)), total)

    notes = {"finite": 1} if _has_wide_padding(op) and _is_finite(op.weights) else {}
    build_structured(ContractOp, op.dtype, axes, lhs, rhs, epilogue, term=op.term, **notes)


def _has_wide_padding(op: graph.ConvOp) -> bool:
    """Whether many rows of the result have whole rows of taps in the padding."""
    return any(not dims.surely_le(pad, WIDE_PADDING - 1) for pad in op.pads.data[:-1])


def _is_finite(weights: SSAValue) -> bool:
    while isinstance(weights.owner, graph.ViewOp):
        weights = weights.owner.input
    values = Tensor(weights).weights
    return not dtype_of(weights).is_float or (values is not None and values.all(_all_finite))


def _all_finite(values: Array) -> bool:
    return bool(np.isfinite(values).all())


@build_root.register
def _reduce(op: graph.ReduceOp, read: Read, finish: Finish) -> None:
    axes = op.axes.data
    extents = [shape_of(op.input)[axis] for axis in axes]
    with nest(op.shape) as index:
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

    def element(self, inner: Shape) -> Scalar:
        if self.is_filled:
            return load(self.buffer, inner)
        return self.read(self.op.input, _overlay(self.index, self.op.axes.data, inner))

    def reduce(
        self, combiner: str, change: Callable[[Scalar], Scalar], square: bool = False
    ) -> Scalar:
        """Replace each element x by `change(x)`, and combine those, or their squares."""
        is_filled = True

        def term(*inner: Dim) -> Scalar:
            nonlocal is_filled
            new = change(self.element(inner))
            if self.is_filled or not self._is_read_in_place(new, inner):
                store(new, self.buffer, inner)
            else:
                is_filled = False
            return new * new if square else new

        total = reduce_over(combiner, self.extents, term)
        self.is_filled = is_filled
        return total

    def _is_read_in_place(self, element: Scalar, inner: Shape) -> bool:
        """Whether it lies in a long, contiguous row, whose copy would only crowd the cache."""
        source, axes = element.value.owner, self.op.axes.data
        index, variables = scalars.with_slots(_overlay(self.index, axes, inner))
        return (
            isinstance(source, scalar.LoadOp)
            and (source.indices.data, list(source.variables)) == (index, variables)
            and axes[-1] == len(index) - 1
            and not dims.surely_le(dims.product(self.extents), LONGEST_COPIED_ROW)
        )

    def sum(self, term: Callable[[Scalar], Scalar]) -> Scalar:
        """Add up `term(x)` for each element x, and leave the elements as they are."""
        return reduce_over("add", self.extents, lambda *inner: term(self.element(inner)))

    def finish(self, change: Callable[[Scalar], Scalar], finish: Finish) -> None:
        with each(self.extents) as inner:
            finish(_overlay(self.index, self.op.axes.data, inner), change(self.element(inner)))

    def finish_scaled(self, scale: Scalar, finish: Finish) -> None:
        self.finish(lambda x: x * scale, finish)


@build_root.register
def _softmax(op: graph.SoftmaxOp, read: Read, finish: Finish) -> None:
    with nest(graph.reduced_shape(op.shape, op.axes.data)) as index:
        row = _Row(op, index, read)
        highest = row.reduce("max", lambda x: x)
        if op.masked is not None:  # -inf less -inf would be NaN
            highest = maximum(highest, op.dtype.limits[0])
        total = row.reduce("add", lambda x: apply("decay", x - highest))
        row.finish_scaled(1 / (total if op.masked is None else maximum(total, 1)), finish)


@build_root.register
def _log_softmax(op: graph.LogSoftmaxOp, read: Read, finish: Finish) -> None:
    with nest(graph.reduced_shape(op.shape, op.axes.data)) as index:
        row = _Row(op, index, read)
        highest = row.reduce("max", lambda x: x)
        # The highest element adds exactly 1, which would swallow what the small ones add.
        ties = row.sum(lambda x: select(equal(x, highest), Scalar.literal(1, op.dtype), 0)) - 1
        others = row.sum(lambda x: select(equal(x - highest, 0), 0, apply("decay", x - highest)))
        logarithm = apply("log1p", ties + others)
        row.finish(lambda x: x - highest - logarithm, finish)


@build_root.register
def _norm(op: graph.NormOp, read: Read, finish: Finish) -> None:
    with nest(graph.reduced_shape(op.shape, op.axes.data)) as index:
        row = _Row(op, index, read)
        count = dims.product(row.extents)
        mean = row.reduce("add", lambda x: x) / count if op.centered.data else None
        squares = row.reduce("add", lambda x: x if mean is None else x - mean, square=True)
        row.finish_scaled(1 / sqrt(squares / count + op.epsilon.data), finish)


@build_root.register
def _scan(op: graph.ScanOp, read: Read, finish: Finish) -> None:
    axis, combiner = op.axis.data, op.combiner.data
    with nest(replaced(op.shape, axis, 1)) as outer:

        def step(position: Dim, total: Scalar) -> list[Scalar]:
            index = replaced(outer, axis, position)
            total = apply(combiner, total, read(op.input, index))
            finish(index, total)
            return [total]

        scalars.repeat(
            op.shape[axis], [Scalar.literal(identity(combiner, op.dtype), op.dtype)], step
        )


@build_root.register
def _tiles(op: winograd.TilesOp, read: Read, finish: Finish) -> None:
    build_tiles(op, read, finish)
