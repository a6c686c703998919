"""Operators that pick out elements, so that the data decides the result's size."""

from __future__ import annotations

from collections.abc import Sequence

from onnxcc.dialects import dims, graph
from onnxcc.dialects.builders import control, scalars, tensors
from onnxcc.dialects.builders.arithmetic import equal, is_nan, not_equal, popcount
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.builders.shapes import as_size, require
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.frontend.axes import axis_of
from onnxcc.frontend.ops.indexing import gather_elements
from onnxcc.frontend.python import call
from onnxcc.frontend.registry import operator
from onnxcc.frontend.values import flag
from onnxcc.runtime.python import functions

MOST_SORTED_COLUMNS = 16
"""Up to this width, a radix sort for each column beats a merge sort of whole rows."""


@operator("NonZero")
def non_zero(x: Tensor) -> Tensor:
    """The flags are kept as bits, so with their counts the workspace is two bits an element."""
    flags = tensors.reshape(x, [x.size]).cast(DType.BOOL)
    last = x.size // graph.PackBitsOp.WORD
    words = tensors.build(graph.PackBitsOp, [flags], DType.U64, [last + 1])
    ends = tensors.scan("add", popcount(words).cast(DType.I64), 0)
    shape = x.rank, tensors.bind(tensors.entry(ends, last), signed=False)
    return tensors.build(graph.NonZeroOp, [words, ends], DType.I64, shape, within=x.shape)


def true_positions(mask: Tensor) -> Tensor:
    """The row-major positions of the elements that are not zero, in order."""
    return tensors.squeeze(non_zero(tensors.reshape(mask, [mask.size])), 0)


def _along(x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """The tensor and its axis. Without an axis, an operator works on the flattened tensor."""
    return (tensors.reshape(x, [x.size]), 0) if axis is None else (x, axis_of(axis, x.rank))


@operator("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x, axis = _along(x, axis)
    return tensors.gather(x, true_positions(condition), axis)


@operator("TopK")
def top_k(
    x: Tensor, k: Dim, *, axis: int = -1, largest: bool = True, sorted_: bool = True
) -> tuple[Tensor, Tensor]:
    """The result is sorted even where it need not be."""
    axis, k = axis_of(axis, x.rank), as_size(k)
    require(dims.le(k, x.shape[axis]), "cannot take {} of {} elements", k, x.shape[axis])
    order = tensors.argsort(tensors.move_axis(x, axis, -1), largest, k)
    indices = tensors.move_axis(order, -1, axis)
    return gather_elements(x, indices, axis=axis), indices


@operator("Unique")
def unique(
    x: Tensor, *, axis: int | None = None, sorted_: bool = True
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x, axis = _along(x, axis)
    count, width = x.shape[axis], dims.product(tensors.replaced(x.shape, axis))
    rows = tensors.reshape(tensors.move_axis(x, axis, 0), [count, width])
    keys = rows.cast(DType.I64) if x.dtype is DType.STRING and not sorted_ else rows
    if keys.dtype is DType.STRING:  # a handle does not tell where its text comes in order
        [keys] = call(functions.text_ranks, [rows], (DType.I64, rows.shape))
    order = _lexicographic_order(keys)
    is_new = _differs_from_previous(rows, order)
    firsts = tensors.gather(order, true_positions(is_new))
    groups = tensors.scan("add", is_new.cast(DType.I64), 0) - 1
    inverse = tensors.scatter(tensors.full([count], 0, DType.I64), [order], groups)
    if not sorted_:
        by_occurrence = tensors.argsort(firsts)
        firsts = tensors.gather(firsts, by_occurrence)
        inverse = tensors.gather(tensors.argsort(by_occurrence), inverse)
    zeros, ones = tensors.full(firsts.shape, 0, DType.I64), tensors.full([count], 1, DType.I64)
    counts = tensors.scatter(zeros, [inverse], ones, "add")
    return tensors.gather(x, firsts, axis), firsts, inverse, counts


def _lexicographic_order(rows: Tensor) -> Tensor:
    count, width = rows.shape

    def by_merging() -> list[Tensor]:
        return [tensors.build(graph.SortRowsOp, [rows.widen()], DType.I64, [count])]

    if isinstance(is_short := dims.le(width, MOST_SORTED_COLUMNS), int):
        return _order_by_columns(rows) if is_short else by_merging()[0]
    condition = tensors.sizes([is_short], ()) > 0
    return control.if_else(condition, lambda: [_order_by_columns(rows)], by_merging)[0]


def _order_by_columns(rows: Tensor) -> Tensor:
    """The order of the rows, by a stable sort on each column from the last to the first."""
    count, width = rows.shape

    def column(position: Dim) -> Tensor:
        return tensors.squeeze(tensors.narrow(rows, 1, position, 1), 1)

    def step(i: Dim, carried: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        [order] = carried
        keys = tensors.gather(column(width - 1 - i), order)
        return flag(True), [tensors.gather(order, tensors.argsort(keys))], []

    if width == 1:
        return tensors.argsort(column(0))
    if width == 0:
        return tensors.iota(count)
    [order], _ = control.loop(width, flag(True), [tensors.iota(count)], step)
    return tensors.with_shape(order, [count])


def _differs_from_previous(rows: Tensor, order: Tensor) -> Tensor:
    """Whether each row in `order` differs from the one before. NaNs are equal, as in NumPy."""
    count, width = rows.shape

    def element(i: Dim) -> Scalar:
        own, previous = (order[at].index(count) for at in (i, dims.maximum(i - 1, 0)))

        def differs(j: Dim) -> Scalar:
            a, b = rows[own, j], rows[previous, j]
            return not_equal(a, b) & ~(is_nan(a) & is_nan(b))

        return equal(integer(i), 0) | scalars.reduce_over("max", [width], differs)

    return tensors.compute([count], element)
