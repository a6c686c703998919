"""Tensors whose elements follow from their positions."""

from __future__ import annotations

from collections.abc import Sequence

from onnxcc.dialects import dims
from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.arithmetic import ceil, equal, maximum, not_equal, select
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.builders.shapes import as_size, require
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.axes import axis_of
from onnxcc.frontend.registry import Node, operator

_ZERO_DELTA = "delta must not be zero"


def coordinates(shape: Sequence[Dim], axis: int) -> Tensor:
    """Each element's position along `axis`."""
    return tensors.compute(shape, lambda *index: integer(index[axis]))


def _diagonals(shape: Sequence[Dim]) -> Tensor:
    """How far above the main diagonal of its matrix each element lies."""
    if len(shape) < 2:
        raise CompileError(f"it takes a matrix, not a tensor of rank {len(shape)}")
    return tensors.compute(shape, lambda *index: integer(index[-1] - index[-2]))


@operator("EyeLike")
def eye_like(x: Tensor, *, dtype: DType | None = None, k: int = 0) -> Tensor:
    return equal(_diagonals(x.shape), k).cast(dtype or x.dtype)


@operator("Trilu")
def trilu(x: Tensor, k: Dim = 0, *, upper: bool = True) -> Tensor:
    diagonal = _diagonals(x.shape)
    return select(diagonal >= k if upper else diagonal <= k, x, 0)


@operator("OneHot")
def one_hot(
    indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1, node: Node
) -> Tensor:
    axis, count = axis_of(axis, indices.rank + 1), tensors.bind(depth, signed=False)
    hot = tensors.unsqueeze(indices.cast(DType.I64), axis)
    if node.opset >= 11:
        hot = select(hot < 0, hot + count, hot)
    pair = tensors.reshape(values, [2])
    off, on = (tensors.reshape(tensors.narrow(pair, 0, i, 1), ()) for i in range(2))
    return select(equal(coordinates(tensors.replaced(hot.shape, axis, count), axis), hot), on, off)


@operator("Range")
def range_(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: DType = DType.F32) -> Tensor:
    dtype = start.dtype
    wide = DType.I64 if dtype.is_integer else dtype.widened
    if dtype is not dtype.widened and stash_type is DType.F64:
        wide = stash_type
    start, limit, delta = bounds = [
        tensors.reshape(x, ()).cast(wide) for x in (start, limit, delta)
    ]
    if dtype.is_integer and all(x.known is not None for x in bounds):
        count = _symbolic_count(*(tensors.bind(x) for x in bounds))
    else:
        counted = tensors.compute((), lambda: _count(*(x[()] for x in bounds)))
        count = tensors.bind(counted, signed=False)
    return (start + tensors.iota(count).cast(wide) * delta).cast(dtype)


def _symbolic_count(start: Dim, limit: Dim, delta: Dim) -> Dim:
    require(1 - dims.eq(delta, 0), _ZERO_DELTA)
    distance = dims.select(dims.lt(delta, 0), start - limit, limit - start)
    return as_size(dims.ceildiv(dims.maximum(distance, 0), dims.maximum(delta, -delta)))


def _count(start: Scalar, limit: Scalar, delta: Scalar) -> Scalar:
    scalars.check(not_equal(delta, 0), _ZERO_DELTA)
    if delta.dtype.is_float:
        # A difference rounded to float32 would give Range(0.1, 0.4, 0.1) a fourth element.
        start, limit, delta = (x.cast(DType.F64) for x in (start, limit, delta))
        count = maximum(ceil((limit - start) / delta), 0)
    else:
        low, high = select(delta < 0, limit, start), select(delta < 0, start, limit)
        distance = (high - low).cast(DType.U64)  # which may not fit in an int64
        count = select(low < high, (distance - 1) / abs(delta).cast(DType.U64) + 1, 0)
    scalars.check(count <= dims.MAX_SIZE, "the range is too long, or is not a number")
    return count.cast(DType.I64)
