"""Sequences and optionals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxcc.dialects import dims
from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.arithmetic import equal
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.shapes import as_size, require, same_size
from onnxcc.dialects.builders.tensors import Tensor, narrow
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.axes import axis_of
from onnxcc.frontend.branching import for_each_rank
from onnxcc.frontend.registry import Subgraph, operator
from onnxcc.frontend.values import (
    AnySequence,
    AnyTensor,
    FixedSequence,
    Maybe,
    PackedSequence,
    Unranked,
    Value,
    flag,
    generate,
)

LONGEST_FIXED_SEQUENCE = 256


@operator("SequenceEmpty")
def empty(*, dtype: DType = DType.F32) -> FixedSequence:
    return FixedSequence((), dtype)


@operator("SequenceConstruct")
def construct(first: AnyTensor, *others: AnyTensor) -> FixedSequence:
    for item in others:
        _require_type(item, first.dtype)
    return FixedSequence((first, *others), first.dtype)


def _require_type(item: AnyTensor, dtype: DType) -> None:
    if item.dtype is not dtype:
        raise CompileError(f"a sequence of {dtype} cannot hold {item.dtype}")


@operator("SequenceLength")
def length(sequence: AnySequence) -> Tensor:
    return tensors.sizes([sequence.length], ())


def _place(sequence: AnySequence, position: Dim, last: Dim) -> Dim:
    count = sequence.length
    fits = dims.le(-count, position) * dims.le(position, last)
    require(fits, "position {} is out of range for a sequence of length {}", position, count)
    return as_size(position + dims.lt(position, 0) * count)


@operator("SequenceAt")
def at(sequence: AnySequence, position: Dim) -> AnyTensor:
    place = _place(sequence, position, sequence.length - 1)
    if isinstance(sequence, FixedSequence) and isinstance(place, int):
        return sequence.items[place]
    return sequence.packed().item(sequence.length - 1 if position == -1 else place)


def _spliced(sequence: AnySequence, start: Dim, removed: int, *new: AnyTensor) -> AnySequence:
    if isinstance(sequence, FixedSequence) and isinstance(start, int):
        items = sequence.items
        return FixedSequence((*items[:start], *new, *items[start + removed :]), sequence.dtype)
    old, added = sequence.packed(), FixedSequence(new, sequence.dtype).packed()

    def offset(position: Dim) -> Dim:
        return old.data.shape[0] if position == old.length else old.start_of(position)

    def splice(x: Tensor, begin: Dim, end: Dim, middle: Tensor) -> Tensor:
        tail = narrow(x, 0, end, as_size(x.shape[0] - end))
        return tensors.concat([narrow(x, 0, 0, begin), middle, tail], 0)

    data = splice(old.data, offset(start), offset(start + removed), added.data)
    rows = splice(old.rows, start, start + removed, added.rows)
    return PackedSequence(data, rows, old.ranks | added.ranks)


@operator("SequenceInsert")
def insert(sequence: AnySequence, item: AnyTensor, position: Dim | None = None) -> AnySequence:
    _require_type(item, sequence.dtype)
    end = sequence.length
    return _spliced(sequence, end if position is None else _place(sequence, position, end), 0, item)


@operator("SequenceErase")
def erase(sequence: AnySequence, position: Dim = -1) -> AnySequence:
    return _spliced(sequence, _place(sequence, position, sequence.length - 1), 1)


@operator("SplitToSequence")
def split_to_sequence(
    x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: bool = True
) -> AnySequence:
    axis = axis_of(axis, x.rank)
    total = x.shape[axis]
    if split is None or split.rank == 0:
        chunk = 1 if split is None else tensors.bind(split, signed=False)
        require(dims.le(1, chunk), "it cannot split into parts of size {}", chunk)
        count = dims.ceildiv(total, chunk)
    else:
        count, ends = split.shape[0], tensors.scan("add", split.cast(DType.I64), 0)
        given = tensors.bind(tensors.reduce("add", split.cast(DType.I64), [0]))
        require(dims.eq(given, total), "the parts add up to {}, not {}", given, total)

    def part(i: Dim) -> Tensor:
        if split is None:
            piece = narrow(x, axis, i, 1)
            return piece if keepdims else tensors.squeeze(piece, axis)
        if split.rank == 0:
            return narrow(x, axis, i * chunk, as_size(dims.minimum(chunk, total - i * chunk)))
        size, end = (tensors.bind(narrow(y, 0, i, 1), signed=False) for y in (split, ends))
        require(dims.le(size, end) * dims.le(end, total), "a part has a negative size")
        return narrow(x, axis, end - size, size)

    if isinstance(count, int) and count <= LONGEST_FIXED_SEQUENCE:
        return FixedSequence(tuple(map(part, range(count))), x.dtype)
    return generate(count, lambda i: [part(i)])[0]


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: AnySequence, *, axis: int, new_axis: bool = False) -> Value:
    require(dims.le(1, sequence.length), "it cannot join an empty sequence")
    first = at(sequence, 0)
    return for_each_rank(lambda x: [_joined(sequence, x.rank, axis, new_axis)], first)[0]


def _joined(sequence: AnySequence, rank: int, axis: int, new_axis: bool) -> Tensor:
    axis = axis_of(axis, rank + new_axis)

    def item(i: Dim) -> Tensor:
        x = Unranked.of(at(sequence, i)).of_rank(rank)
        return tensors.unsqueeze(x, axis) if new_axis else x

    if isinstance(sequence, FixedSequence):
        return tensors.concat([item(i) for i in range(len(sequence.items))], axis)
    if new_axis or axis == 0:
        return _joined_in_order(sequence, item(0).shape, axis, new_axis)
    sequence = sequence.indexed()
    # With the joined axis first, joining is laying the items end to end.
    others = tensors.replaced(item(0).shape, axis)

    def turned(i: Dim) -> list[Tensor]:
        x = tensors.move_axis(item(i), axis, 0)
        return [tensors.with_shape(x, [x.shape[0], *others])]

    [joined] = generate(sequence.length, turned)
    total = tensors.bind(tensors.reduce("add", narrow(joined.rows, 1, 1, 1), [0]), signed=False)
    return tensors.move_axis(tensors.reshape(joined.data, [total, *others]), 0, axis)


def _joined_in_order(sequence: PackedSequence, first: Shape, axis: int, new_axis: bool) -> Tensor:
    """Items that are joined along their first axis, or a new one, already lie end to end."""
    count, others = sequence.length, tensors.replaced(first, axis)
    rank, skipped = len(first) - new_axis, int(not new_axis)

    def checked_length(i: Dim) -> Scalar:
        given = sequence.rows[i, 0]
        scalars.check(equal(given, rank), "a tensor of rank {} must have rank {}", given, rank)
        for column, size in enumerate(others, 1 + skipped):
            given = sequence.rows[i, column]
            scalars.check(equal(given, size), "a size of {} must be {}", given, size)
        return scalars.integer(1) if new_axis else sequence.rows[i, 1]

    total = tensors.bind(
        tensors.reduce("add", tensors.compute([count], checked_length), [0]), signed=False
    )
    return tensors.move_axis(tensors.reshape(sequence.data, [total, *others]), 0, axis)


@operator("SequenceMap")
def sequence_map(
    sequence: AnySequence, *others: Tensor | AnySequence, body: Subgraph
) -> Sequence[AnySequence]:
    count = sequence.length
    for other in others:
        if not isinstance(other, Tensor):
            same_size(count, other.length, "the sequences have lengths {} and {}")

    operands = [x.indexed() if isinstance(x, PackedSequence) else x for x in (sequence, *others)]

    def mapped(i: Dim) -> list[AnyTensor]:
        results = body.build(*(x if isinstance(x, Tensor) else at(x, i) for x in operands))
        items = [result for result in results if isinstance(result, AnyTensor)]
        if len(items) < len(results):
            raise CompileError("the body must give tensors")
        return items

    if isinstance(count, int) and count:
        return [construct(*items) for items in zip(*map(mapped, range(count)), strict=True)]
    return generate(count, mapped)


@operator("Optional")
def optional(value: Tensor | AnySequence | None = None, *, type_: Any = None) -> Maybe:
    return Maybe(flag(value is not None), value)


@operator("OptionalHasElement")
def has_element(value: Value | None = None) -> Tensor:
    return value.present if isinstance(value, Maybe) else flag(value is not None)


@operator("OptionalGetElement")
def get_element(value: Tensor | AnySequence) -> Value:
    return value
