"""Matrix multiplication and determinants."""

from __future__ import annotations

from collections.abc import Sequence

from onnxcc.dialects import dims
from onnxcc.dialects.builders import contractions, control, scalars, tensors
from onnxcc.dialects.builders.arithmetic import equal, select
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.builders.shapes import as_size, same_size
from onnxcc.dialects.builders.tensors import Tensor, compute, gather
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.registry import Node, operator
from onnxcc.frontend.routing import by_group
from onnxcc.frontend.values import flag


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return contractions.matmul(a, b)


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    trans_a: bool = False,
    trans_b: bool = False,
    node: Node,
) -> Tensor:
    if b.rank != 2 or (a.rank != 2 and node.opset < 29):
        raise CompileError(f"it takes two matrices, not ranks {a.rank} and {b.rank}")
    # Integers stay exact unless alpha or beta has a fraction. Then the result is truncated.
    is_whole = alpha % 1 == 0 and (c is None or beta % 1 == 0)
    dtype = a.dtype.widened if a.dtype.is_float or is_whole else DType.F64

    def scaled(x: Tensor, factor: float) -> Tensor:
        x = x.cast(dtype)
        return x if factor == 1 else x * (factor if dtype.is_float else int(factor) % 2**64)

    left = tensors.move_axis(a, -1, -2) if trans_a and a.rank > 1 else a
    right = tensors.transpose(b, [1, 0]) if trans_b else b
    y = scaled(contractions.matmul(left.widen(), right.widen()), alpha)
    if c is not None and beta != 0:
        y += tensors.broadcast_to(scaled(c, beta), y.shape)
    return y.cast(a.dtype)


@operator("GroupedMatMul", since=29)
def grouped_matmul(
    x: Tensor, weights: Tensor, groups: Tensor, bias: Tensor | None = None, *, trans_b: bool = False
) -> Tensor:
    """One GEMM for each group in use. The standard's body would copy a matrix for every row."""
    if (ranks := (x.rank, weights.rank, groups.rank)) != (2, 3, 2):
        raise CompileError(f"its inputs must have ranks (2, 3, 2), not {ranks}")
    matrices = (tensors.move_axis(weights, 1, 2) if trans_b else weights).widen()
    count, _, width = matrices.shape
    y = by_group(
        x.widen(),
        groups,
        count,
        width,
        lambda rows, i: contractions.matmul(rows, tensors.entry(matrices, i)),
    )
    if bias is not None:
        y += gather(tensors.with_shape(bias, [count, width]), groups).widen()
    return y.cast(x.dtype)


def square_matrices(x: Tensor) -> Tensor:
    """`x` as float64[count, size, size]."""
    if x.rank < 2 or not x.dtype.is_float:
        raise CompileError(f"it takes matrices of floats, not {x.dtype}{list(x.shape)}")
    size = same_size(x.shape[-2], x.shape[-1], "a matrix of {} by {} is not square")
    return tensors.reshape(x.cast(DType.F64), [dims.product(x.shape[:-2]), size, size])


def pivot_rows(a: Tensor, column: Dim) -> Tensor:
    """For each matrix, the row from the diagonal down with the largest magnitude in `column`."""

    def largest(m: Dim) -> Scalar:
        def better(i: Dim, best: Scalar) -> list[Scalar]:
            row = column + i + 1
            return [select(abs(a[m, row, column]) > abs(a[m, best.index(), column]), row, best)]

        below = dims.maximum(a.shape[1] - column - 1, 0)
        return scalars.repeat(below, [integer(column)], better)[0]

    return compute(a.shape[:1], largest)


@operator("Det")
def det(x: Tensor) -> Tensor:
    """The determinant by Gaussian elimination with partial pivoting, in float64."""
    matrices = square_matrices(x)
    count, size, _ = matrices.shape

    def step(i: Dim, carried: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        pivots, rest = _eliminate(carried[1], as_size(size - 1 - i))
        return flag(True), [carried[0] * pivots, rest], []

    initial = [tensors.full([count], 1, DType.F64), matrices]
    [product, _], _ = control.loop(size, flag(True), initial, step)
    return tensors.reshape(product, x.shape[:-2]).cast(x.dtype)


def _eliminate(a: Tensor, smaller: Dim) -> tuple[Tensor, Tensor]:
    """Eliminate the first column. Return the signed pivots and the smaller matrices that remain."""
    count, chosen = a.shape[0], pivot_rows(a, 0)
    pivots = compute([count], lambda m: a[m, chosen[m].index(), 0])

    def reduced(m: Dim, i: Dim, j: Dim) -> Scalar:
        swapped, pivot = chosen[m], pivots[m]
        row = select(equal(swapped, i + 1), 0, integer(i + 1)).index()
        ratio = a[m, row, 0] / select(equal(pivot, 0), 1, pivot)
        return a[m, row, j + 1] - ratio * a[m, swapped.index(), j + 1]

    return select(equal(chosen, 0), pivots, -pivots), compute([count, smaller, smaller], reduced)
