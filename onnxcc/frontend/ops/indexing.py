"""Reading and writing at positions that come from data."""

from __future__ import annotations

from collections.abc import Sequence

from onnxcc.dialects import dims, graph
from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.arithmetic import remainder, select
from onnxcc.dialects.builders.scalars import Scalar, checked_index, integer
from onnxcc.dialects.builders.shapes import require
from onnxcc.dialects.builders.tensors import Tensor, replaced
from onnxcc.dialects.builders.updates import write_rows
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.axes import axes_of, axis_of
from onnxcc.frontend.registry import operator
from onnxcc.frontend.structure import static_size

_COMBINERS = {"none": "replace", "add": "add", "mul": "mul", "min": "min", "max": "max"}
_BOOLEAN_COMBINERS = _COMBINERS | {"add": "max", "mul": "min"}


def _integers(indices: Tensor) -> Tensor:
    if not indices.dtype.is_integer:
        raise CompileError(f"indices must be integers, not {indices.dtype}")
    return indices


def _require_elementwise_indices(x: Tensor, indices: Tensor, axis: int) -> None:
    if _integers(indices).rank != x.rank:
        raise CompileError(f"the indices have rank {indices.rank}, and the data rank {x.rank}")
    for other, (count, size) in enumerate(zip(indices.shape, x.shape, strict=True)):
        if other != axis:
            require(dims.le(count, size), "{} indices exceed an axis of size {}", count, size)


def _tuple_length(indices: Tensor, axes: int) -> int:
    """How many coordinates each position has. They lie along the last axis."""
    if _integers(indices).rank == 0:
        raise CompileError("the indices must have an axis")
    length = static_size(indices.shape[-1], "the size of the indices' last axis")
    if length > axes:
        raise CompileError(f"{length} coordinates are too many for {axes} axes")
    return length


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return tensors.gather(x, indices, axis_of(axis, x.rank))


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, x.rank)
    _require_elementwise_indices(x, indices, axis)
    if x.rank == 1:
        return tensors.gather(x, indices)

    def element(*index: Dim) -> Scalar:
        return x[replaced(index, axis, checked_index(indices[index], x.shape[axis]))]

    return tensors.compute(indices.shape, element)


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    length, outer = _tuple_length(indices, x.rank - batch_dims), indices.rank - 1
    if not 0 <= batch_dims <= outer:
        raise CompileError(f"batch_dims is {batch_dims}, and the indices have rank {indices.rank}")
    if (batch_dims, length) == (0, 1):
        return tensors.gather(x, tensors.squeeze(indices, outer))
    indices = tensors.with_shape(indices, x.shape[:batch_dims] + indices.shape[batch_dims:])

    def element(*index: Dim) -> Scalar:
        sizes = enumerate(x.shape[batch_dims : batch_dims + length])
        place = [checked_index(indices[*index[:outer], i], size) for i, size in sizes]
        return x[*index[:batch_dims], *place, *index[outer:]]

    return tensors.compute(indices.shape[:-1] + x.shape[batch_dims + length :], element)


@operator("Scatter", "ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    axis = axis_of(axis, x.rank)
    _require_elementwise_indices(x, indices, axis)
    positions = [indices if i == axis else i for i in range(x.rank)]
    return _scatter(x, positions, tensors.with_shape(updates, indices.shape), reduction)


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    length, outer = _tuple_length(indices, x.rank), indices.shape[:-1]
    inner = x.shape[length:]
    updates = tensors.with_shape(updates, outer + inner)
    columns = (tensors.narrow(indices, len(outer), i, 1) for i in range(length))
    given = [tensors.reshape(column, outer + (1,) * len(inner)) for column in columns]
    return _scatter(x, [*given, *range(len(outer), updates.rank)], updates, reduction)


def _scatter(
    x: Tensor, positions: Sequence[Tensor | int], updates: Tensor, reduction: str
) -> Tensor:
    if reduction == "mean":
        return _scatter_mean(x, positions, updates)
    if reduction not in _COMBINERS:
        raise CompileError(f"there is no reduction '{reduction}'")
    combiners = _BOOLEAN_COMBINERS if x.dtype is DType.BOOL else _COMBINERS
    return tensors.scatter(x, positions, updates, combiners[reduction])


def _scatter_mean(x: Tensor, positions: Sequence[Tensor | int], updates: Tensor) -> Tensor:
    """The old element counts as one of the values. Integers round down."""
    if x.dtype is DType.BOOL:
        raise CompileError("booleans have no mean")
    wide = DType.F64 if x.dtype.is_float else DType.U64 if x.dtype.is_unsigned else DType.I64
    totals = tensors.scatter(x.cast(wide), positions, updates.cast(wide), "add")
    old, new = (tensors.full(each.shape, 1, wide) for each in (x, updates))
    counts = tensors.scatter(old, positions, new, "add")
    if wide is DType.I64:
        totals -= select(totals < 0, counts - 1, 0)
    return (totals / counts).cast(x.dtype)


@operator("TensorScatter")
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    if (axis := axis_of(axis, cache.rank)) == 0:
        raise CompileError("the axis cannot be that of the batch")
    if mode not in ("linear", "circular"):
        raise CompileError(f"there is no mode '{mode}'")
    room, count = cache.shape[axis], update.shape[axis]
    require(dims.le(count, room), "{} entries do not fit in a cache of {}", count, room)
    update = tensors.with_shape(update, replaced(cache.shape, axis, count))
    starts = tensors.full(cache.shape[:1], 0, DType.I64)
    if write_indices is not None:
        starts = tensors.with_shape(_integers(write_indices), starts.shape).cast(DType.I64)

    message = "cannot write {} entries at {} in a cache of {}"

    def checked_start(entry: Dim) -> Scalar:
        start = starts[entry]
        scalars.check((start >= 0) & (start <= room - count), message, count, start, room)
        return start

    def wrapped_row(*index: Dim) -> Scalar:
        """A negative remainder counts from the end, as positions do."""
        return remainder(remainder(starts[index[0]], room) + index[axis], room)

    if mode == "linear" and starts.size == 1 and isinstance(starts.value.owner, graph.SizesOp):
        start = tensors.bind(starts)
        require(dims.le(0, start) * dims.le(start, room - count), message, count, start, room)
        return write_rows(cache, update, axis, starts)
    if mode == "linear":
        return write_rows(cache, update, axis, tensors.compute(starts.shape, checked_start))
    shape = [size if each in (0, axis) else 1 for each, size in enumerate(update.shape)]
    rows = tensors.compute(shape, wrapped_row)
    return tensors.scatter(cache, [rows if i == axis else i for i in range(cache.rank)], update)


@operator("ReverseSequence")
def reverse_sequence(
    x: Tensor, sequence_lens: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    batch_axis, time_axis = axes_of([batch_axis, time_axis], x.rank)
    lengths = tensors.with_shape(_integers(sequence_lens), [x.shape[batch_axis]])
    steps = x.shape[time_axis]

    def element(*index: Dim) -> Scalar:
        length, time = lengths[index[batch_axis]].cast(DType.I64), integer(index[time_axis])
        message = "a length of {} is out of range for {} steps"
        scalars.check((length >= 0) & (length <= steps), message, length, steps)
        source = select(time < length, length - 1 - time, time)
        return x[replaced(index, time_axis, source.index(steps))]

    return tensors.compute(x.shape, element)
