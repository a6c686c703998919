"""The kernels of the ops that order elements or choose among them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from xdsl.ir import SSAValue

from onnxcc.dialects import dims, graph, structured
from onnxcc.dialects.attributes import dtype_of, shape_of
from onnxcc.dialects.builders import scalars
from onnxcc.dialects.builders.arithmetic import (
    maximum,
    minimum,
    not_equal,
    popcount,
    select,
    trailing_zeros,
)
from onnxcc.dialects.builders.replay import Read
from onnxcc.dialects.builders.scalars import Scalar, allocate, each, integer, load, nest, store
from onnxcc.dialects.builders.structured import build_structured
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.dtypes import DType

WORD = graph.PackBitsOp.WORD


def _sort_key(x: Scalar) -> Scalar:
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
        ascending = _sort_key(read(op.input, (*index[:-2], index[-1])))
        return ~ascending if op.descending.data else ascending

    def epilogue(index: Shape, position: Scalar) -> None:
        finish(index[:-1], position)

    build_structured(structured.SortOp, DType.I64, axes, key, epilogue)


def build_pack_bits(
    op: graph.PackBitsOp, read: Read, finish: Callable[[Shape, Scalar], None]
) -> None:
    [count] = shape_of(op.input)
    whole = count // WORD

    def packed(first: Dim, flags: Dim) -> Scalar:
        def bit(i: Dim) -> Scalar:
            one = Scalar.literal(1, DType.U64)
            return select(read(op.input, [first + i]), one << integer(i).cast(DType.U64), 0)

        return scalars.reduce_over("add", [flags], bit)

    with nest(op.shape) as (word,):
        [bits] = scalars.branch(
            Scalar.literal(False, DType.BOOL) if whole == 0 else integer(word) < whole,
            lambda: [packed(word * WORD, WORD)],
            lambda: [packed(word * WORD, count % WORD)],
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


def _overlaps(a: Sequence[Scalar], b: Sequence[Scalar], threshold: Scalar) -> Scalar:
    """Whether the intersection over union exceeds `threshold`. A box is four edges and an area."""
    height, width = (minimum(a[i + 2], b[i + 2]) - maximum(a[i], b[i]) for i in (0, 1))
    shared = height * width
    return (height > 0) & (width > 0) & (shared / (a[4] + b[4] - shared) > threshold)


def build_suppress(op: graph.SuppressOp, read: Read, target: SSAValue) -> None:
    """Each box is compared with vectors of the kept ones, so boxes after the last cost nothing."""
    [limit], count = op.shape, shape_of(op.boxes)[0]
    with nest(()):
        kept, threshold = allocate(dtype_of(op.boxes), [5, limit]), read(op.threshold, ())

        def consider(position: Scalar, filled: Scalar) -> list[Scalar]:
            box = [read(op.boxes, [position.index(count), edge]) for edge in range(4)]
            box.append((box[2] - box[0]) * (box[3] - box[1]))

            def suppresses(other: Dim) -> Scalar:
                earlier = [load(kept, [row, other]) for row in range(len(box))]
                return _overlaps(earlier, box, threshold).cast(DType.I32)

            def keep() -> list[Scalar]:
                for row, value in enumerate(box):
                    store(value, kept, [row, filled.index(limit)])
                store(position, target, [filled.index(limit)])
                return [filled + 1]

            is_free = scalars.reduce_over("max", [filled.index(limit)], suppresses) <= 0
            return [position + 1, *scalars.branch(is_free, keep, lambda: [filled])]

        with each([limit]) as index:
            store(integer(-1), target, index)
        scalars.repeat_while(
            [integer(0), integer(0)], lambda at, filled: (at < count) & (filled < limit), consider
        )
