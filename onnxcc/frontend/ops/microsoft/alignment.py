"""Dynamic time warping, with which Whisper aligns tokens and audio frames."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnxcc.dialects import dims
from onnxcc.dialects.builders import control, scalars, tensors
from onnxcc.dialects.builders.arithmetic import not_equal, select
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.builders.tensors import Tensor, compute, narrow, reshape
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.ops.microsoft import microsoft
from onnxcc.frontend.values import flag

DIAGONAL, UP, LEFT = range(3)
"""Where the cheapest path to a cell comes from."""


@microsoft("DynamicTimeWarping")
def dynamic_time_warping(x: Tensor) -> Tensor:
    """The rows and the columns of the cheapest path from the first cell to the last."""
    if x.rank not in (2, 3):
        raise CompileError(f"it takes the shape [M, N] or [1, M, N], not {list(x.shape)}")
    rows, columns = x.shape[-2:]
    moves = _best_moves(reshape(x.widen(), [rows, columns]))

    def step(_: Dim, carried: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        [cell] = carried

        def previous(axis: Dim) -> Scalar:
            row, column = cell[0].index(), cell[1].index()
            stays = select(integer(axis) > 0, integer(UP), LEFT)
            return cell[axis] - not_equal(moves[row + column, row], stays).cast(DType.I64)

        before = compute([2], previous)
        return compute((), lambda: (before[0] >= 0) & (before[1] >= 0)), [before], [cell]

    last = tensors.sizes([rows - 1, columns - 1])
    _, [backwards] = control.loop(rows + columns, tensors.sizes([x.size], ()) > 0, [last], step)
    length = backwards.size // 2
    path = narrow(reshape(backwards, [length, 2]), 0, length - 1, length, -1)
    return tensors.transpose(path, [1, 0]).cast(DType.I32)


def _best_moves(costs: Tensor) -> Tensor:
    """Each cell's move, at [row + column, row]. The cells of an antidiagonal are independent."""
    rows, columns = costs.shape
    border = tensors.full([1], math.inf, costs.dtype)

    def step(k: Dim, carried: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        def cost(row: Dim) -> Scalar:
            inside = scalars.within([k - row], [columns])
            outside = Scalar.literal(math.inf, costs.dtype)
            return scalars.guarded(inside, lambda: costs[row, k - row], outside)

        older, newer = carried  # the totals of two antidiagonals, from row -1 on
        diagonal, up, left = (
            narrow(x, 0, i, rows) for x, i in [(older, 0), (newer, 0), (newer, 1)]
        )
        is_diagonal, is_up = (diagonal < up) & (diagonal < left), (up < diagonal) & (up < left)
        totals = select(is_diagonal, diagonal, select(is_up, up, left)) + compute([rows], cost)
        moves = select(is_diagonal, DIAGONAL, select(is_up, UP, Tensor.literal(LEFT, DType.I64)))
        return flag(True), [newer, tensors.concat([border, totals], 0)], [moves]

    unreachable = tensors.full([rows + 1], math.inf, costs.dtype)
    origin = select(tensors.iota(rows + 1) > 0, unreachable, 0)
    count = dims.maximum(rows + columns - 1, 0)
    _, [moves] = control.loop(count, flag(True), [origin, unreachable], step)
    return reshape(moves, [count, rows])
