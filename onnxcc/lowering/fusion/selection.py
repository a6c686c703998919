"""The kernels of the ops that order elements or choose among them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from xdsl.ir import SSAValue

from onnxcc.dialects import dims, graph, structured
from onnxcc.dialects.attributes import shape_of
from onnxcc.dialects.builders import scalars
from onnxcc.dialects.builders.arithmetic import (
    equal,
    maximum,
    minimum,
    not_equal,
    popcount,
    select,
    trailing_zeros,
)
from onnxcc.dialects.builders.replay import Read
from onnxcc.dialects.builders.scalars import Scalar, allocate, each, integer, load, nest, store
from onnxcc.dialects.builders.sorting import merge_sort
from onnxcc.dialects.builders.structured import build_structured
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.dtypes import DType

WORD = graph.PackBitsOp.WORD


def sort_key(x: Scalar) -> Scalar:
    """A signed integer that orders as `x` does. Both zeros are equal, and so are all NaNs."""
    dtype = DType.I64 if x.dtype.bytes == 8 else DType.I32
    lowest, highest = dtype.limits
    if not x.dtype.is_float:
        has_top_bit = x.dtype.is_unsigned and x.dtype.bytes == dtype.bytes
        return x.cast(dtype) ^ lowest if has_top_bit else x.cast(dtype)
    bits, infinity = x.bitcast(dtype), x.dtype.convert(math.inf).view(dtype.numpy).item()
    magnitude = bits & highest
    return select(magnitude > infinity, infinity + 1, select(bits < 0, -magnitude, magnitude))


def build_sort(op: graph.SortOp, read: Read, finish: Callable[[Shape, Scalar], None]) -> None:
    axes = [("batch", size) for size in op.shape[:-1]]
    axes += [("n", op.shape[-1]), ("key", shape_of(op.input)[-1])]

    def key(index: Shape) -> Scalar:
        ascending = sort_key(read(op.input, (*index[:-2], index[-1])))
        return ~ascending if op.descending.data else ascending

    def epilogue(index: Shape, position: Scalar) -> None:
        finish(index[:-1], position)

    build_structured(structured.SortOp, DType.I64, axes, key, epilogue)


def build_sort_rows(op: graph.SortRowsOp, read: Read, target: SSAValue) -> None:
    """A merge sort. Equal rows take longest to compare, so a union-find remembers them."""
    count, width = shape_of(op.input)
    with nest(()):
        parents = allocate(DType.I64, [count])
        with each([count]) as (row,):
            store(integer(row), parents, [row])

        def parent(row: Scalar) -> Scalar:
            return load(parents, [row.index(count)])

        def root(row: Dim) -> Scalar:
            climb = lambda at: not_equal(parent(at), at), lambda at: [parent(at)]
            return scalars.repeat_while([integer(row)], *climb)[0]

        def keys(a: Dim, b: Dim, column: Dim) -> list[Scalar]:
            return [sort_key(read(op.input, [row, column])) for row in (a, b)]

        def compare(a: Scalar, b: Scalar) -> Scalar:
            rows = a.index(count), b.index(count)

            def if_different(column: Dim) -> Scalar:
                return select(equal(*keys(*rows, column)), width - 1, integer(column))

            x, y = keys(*rows, scalars.reduce_over("min", [width], if_different).index(width))
            later = maximum(a, b)
            store(select(equal(x, y), minimum(a, b), later), parents, [later.index(count)])
            return x < y

        def precedes(first: Dim, second: Dim) -> Scalar:
            def break_tie() -> Scalar:
                a, b = root(first), root(second)
                return scalars.guarded(not_equal(a, b), lambda: compare(a, b), x < y)

            x, y = keys(first, second, 0)
            return scalars.guarded(equal(x, y), break_tie, x < y)

        position = merge_sort(count, precedes)
        with each([count]) as (n,):
            store(position(n), target, [n])


def build_pack_bits(
    op: graph.PackBitsOp, read: Read, finish: Callable[[Shape, Scalar], None]
) -> None:
    [count] = shape_of(op.input)
    with nest(op.shape) as (word,):

        def bit(i: Dim) -> Scalar:
            weight = Scalar.literal(1, DType.U64) << integer(i).cast(DType.U64)
            return select(read(op.input, [word * WORD + i]), weight, 0)

        def last_word() -> Sequence[Scalar]:
            none = Scalar.literal(0, DType.U64)
            return scalars.repeat(count % WORD, [none], lambda i, bits: [bits | bit(i)])

        if count // WORD == 0:
            [bits] = last_word()
        else:
            is_full = integer(word) < count // WORD
            [bits] = scalars.branch(
                is_full, lambda: [scalars.reduce_over("add", [WORD], bit)], last_word
            )
        finish((word,), bits)


def build_non_zero(op: graph.NonZeroOp, read: Read, target: SSAValue) -> None:
    shape = op.within.data
    with nest(shape_of(op.words)) as (word,):

        def write_lowest(bits: Scalar, column: Scalar) -> list[Scalar]:
            position = (trailing_zeros(bits).cast(DType.I64) + word * WORD).index(
                dims.product(shape)
            )
            for axis, coordinate in enumerate(dims.delinearize(position, shape)):
                store(integer(coordinate), target, [axis, column.index()])
            return [bits & (bits - 1), column + 1]

        bits = read(op.words, [word])
        first = read(op.ends, [word]) - popcount(bits).cast(DType.I64)
        scalars.repeat_while([bits, first], lambda rest, _: not_equal(rest, 0), write_lowest)
