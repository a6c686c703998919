"""Distances between rows, and inverses of matrices."""

from __future__ import annotations

from collections.abc import Sequence

from onnxcc.dialects.builders import control, scalars, tensors
from onnxcc.dialects.builders.arithmetic import equal, select, sqrt
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.builders.shapes import same_size
from onnxcc.dialects.builders.tensors import Tensor, compute
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.ops.linear import pivot_rows, square_matrices
from onnxcc.frontend.ops.microsoft import microsoft
from onnxcc.frontend.values import flag


@microsoft("CDist")
def cdist(a: Tensor, b: Tensor, *, metric: str = "sqeuclidean") -> Tensor:
    """Pairwise distances. Expanding into |a|² - 2ab + |b|² would cancel for near neighbours."""
    if metric not in ("sqeuclidean", "euclidean"):
        raise CompileError(f"there is no metric '{metric}'")
    if (a.rank, b.rank) != (2, 2):
        raise CompileError(f"it takes two matrices, not ranks {a.rank} and {b.rank}")
    features = same_size(a.shape[1], b.shape[1], "rows of {} and {} features differ")
    rows, columns = a.widen(), tensors.transpose(b.widen(), [1, 0])

    def distance(i: Dim, j: Dim) -> Scalar:
        def square(k: Dim) -> Scalar:
            difference = rows[i, k] - columns[k, j]
            return difference * difference

        total = scalars.reduce_over("add", [features], square)
        return sqrt(total) if metric == "euclidean" else total

    return compute([a.shape[0], b.shape[0]], distance).cast(a.dtype)


@microsoft("Inverse")
def inverse(x: Tensor) -> Tensor:
    """Gauss-Jordan with partial pivoting, in float64. A singular matrix gives infinities or NaN."""
    matrices = square_matrices(x)
    size = matrices.shape[1]
    identity = compute(matrices.shape, lambda _, i, j: equal(integer(i), j).cast(DType.F64))

    def step(column: Dim, carried: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        return flag(True), [_clear_column(carried[0], column)], []

    augmented = tensors.concat([matrices, identity], 2)
    [solved], _ = control.loop(size, flag(True), [augmented], step)
    return tensors.reshape(tensors.narrow(solved, 2, size, size), x.shape).cast(x.dtype)


def _clear_column(a: Tensor, column: Dim) -> Tensor:
    """Row operations that leave 1 on the diagonal of `column`, and 0 above and below."""
    count, _, width = a.shape
    chosen = pivot_rows(a, column)

    def unit(m: Dim, j: Dim) -> Scalar:
        row = chosen[m].index()
        return a[m, row, j] / a[m, row, column]

    pivot_row = compute([count, width], unit)

    def element(m: Dim, i: Dim, j: Dim) -> Scalar:
        row = select(equal(chosen[m], i), column, integer(i)).index()
        cleared = a[m, row, j] - a[m, row, column] * pivot_row[m, j]
        return select(equal(integer(i), column), pivot_row[m, j], cleared)

    return compute(a.shape, element)
