"""The loops of Winograd's transforms. One iteration takes a whole tile, for one channel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from xdsl.ir import SSAValue

from onnxcc.dialects.attributes import shape_of
from onnxcc.dialects.builders import scalars
from onnxcc.dialects.builders.arithmetic import fma
from onnxcc.dialects.builders.replay import Read
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.winograd import TRANSFORMS, Matrix, PatchesOp, TilesOp


def _combination(factors: Sequence[float], values: Sequence[Scalar]) -> Scalar:
    terms = [pair for pair in zip(factors, values, strict=True) if pair[0]]
    (first_factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if first_factor == 1 else total * first_factor
    for factor, x in rest:
        total = total + x if factor == 1 else total - x if factor == -1 else fma(x, factor, total)
    return total


def _transform(
    matrix: Matrix,
    element: Callable[[int, int], Scalar],
    result: Callable[[int, int, Scalar], None],
) -> None:
    size, rows = len(matrix[0]), []
    for i in range(size):
        values = [element(i, j) for j in range(size)]
        rows.append([_combination(factors, values) for factors in matrix])
    for i, factors in enumerate(matrix):
        for j in range(len(matrix)):
            result(i, j, _combination(factors, [row[j] for row in rows]))


def build_patches(op: PatchesOp, read: Read, target: SSAValue) -> None:
    tile, (top, left) = op.tile.data, op.pads.data
    with scalars.nest((*op.shape[:3], op.shape[4])) as (image, row, column, channel):

        def element(i: int, j: int) -> Scalar:
            place = row * tile + i - top, column * tile + j - left
            return scalars.guarded(
                scalars.within(place, shape_of(op.input)[1:3]),
                lambda: read(op.input, (image, *place, channel)),
                Scalar.literal(0, op.dtype),
            )

        def result(i: int, j: int, value: Scalar) -> None:
            scalars.store(value, target, (image, row, column, i * (tile + 2) + j, channel))

        _transform(TRANSFORMS[tile].patch, element, result)


def build_tiles(op: TilesOp, read: Read, finish: Callable[[Sequence[Dim], Scalar], None]) -> None:
    tile, source = op.tile.data, shape_of(op.input)
    with scalars.nest((*source[:3], source[4])) as (image, row, column, channel):

        def element(i: int, j: int) -> Scalar:
            return read(op.input, (image, row, column, i * (tile + 2) + j, channel))

        def finished(index: Sequence[Dim], value: Scalar) -> list[Scalar]:
            finish(index, value)
            return []

        def result(i: int, j: int, value: Scalar) -> None:
            place = row * tile + i, column * tile + j
            inside = scalars.within(place, op.shape[1:3])
            scalars.branch(inside, partial(finished, (image, *place, channel), value), list)

        _transform(TRANSFORMS[tile].result, element, result)
