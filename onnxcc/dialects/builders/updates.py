"""Builds the forms of `graph.update` that write a run of rows, and says where an update goes."""

from __future__ import annotations

from collections.abc import Sequence

from onnxcc.dialects import graph
from onnxcc.dialects.attributes import shape_of
from onnxcc.dialects.builders import scalars
from onnxcc.dialects.builders.replay import Read
from onnxcc.dialects.builders.tensors import Tensor, build, replaced
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.errors import CompileError


def write_rows(x: Tensor, rows: Tensor, axis: int, starts: Tensor) -> Tensor:
    """`x` with `rows` written along `axis`. `starts` is a scalar, or has some leading axes."""
    return _shifted([x, rows, starts], axis, x.shape[axis])


def replace_tail(x: Tensor, rows: Tensor, axis: int, starts: Tensor, length: Dim) -> Tensor:
    """`x` up to `starts`, then `rows`, then padding up to `length`, which is at least `x`'s."""
    return _shifted([x, rows, starts], axis, length, truncates=1)


def append(x: Tensor, rows: Tensor, axis: int) -> Tensor:
    return _shifted([x, rows], axis, x.shape[axis] + rows.shape[axis])


def _shifted(operands: Sequence[Tensor], axis: int, length: Dim, **flags: int) -> Tensor:
    x, rows, *_ = operands
    if rows.dtype is not x.dtype:
        raise CompileError(f"a cache of {x.dtype} cannot take values of {rows.dtype}")
    shape, follows = replaced(x.shape, axis, length), tuple(range(x.rank))
    properties = {"combiner": "replace", "follows": follows, "axis": axis, **flags}
    return build(graph.UpdateOp, operands, x.dtype, shape, **properties)


def start_of(op: graph.UpdateOp, index: Sequence[Dim], read: Read) -> Dim:
    """Where the rows start along `op.axis`, for the leading coordinates of `index`."""
    assert op.axis is not None
    if op.starts is None:
        return shape_of(op.input)[op.axis.data]
    return read(op.starts, index[: len(shape_of(op.starts))]).index()


def destination(op: graph.UpdateOp, index: Sequence[Dim], read: Read) -> Shape:
    """Where the update at `index` goes. It lies inside the result, unless the op truncates."""
    if op.axis is None:
        given = (read(positions, index) for positions in op.positions)
        return tuple(
            scalars.checked_index(next(given), size) if axis == op.GIVEN else index[axis]
            for axis, size in zip(op.follows.data, op.shape, strict=True)
        )
    axis = op.axis.data
    row = start_of(op, index, read) + index[axis]
    if op.starts is not None and op.truncates is None:
        row = scalars.checked_index(scalars.integer(row), op.shape[axis], from_end=False)
    return replaced(index, axis, row)
