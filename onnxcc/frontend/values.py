"""ONNX's values besides tensors. They exist only here: in the IR each is a few plain tensors."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from onnxcc.dialects import dims
from onnxcc.dialects.builders import control, tensors
from onnxcc.dialects.builders.shapes import as_size, require
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.dtypes import Array, DType
from onnxcc.errors import CompileError
from onnxcc.frontend.structure import unranked

MAX_ITEM_RANK = 16
ANY_RANK = frozenset(range(MAX_ITEM_RANK + 1))
ROW = 1 + MAX_ITEM_RANK
"""An item's row in a packed sequence: its rank, its sizes, and then ones."""


@dataclass(frozen=True)
class Unranked:
    """A tensor whose rank only a run tells. Its shape is `shapes[case]`."""

    data: Tensor
    """The elements in row-major order, in any shape."""
    case: Dim
    shapes: tuple[Shape, ...]
    constants: tuple[Array, ...] = ()
    """Each case's elements, if the cases are constant lists of axes, which set other ranks."""

    @staticmethod
    def of(x: AnyTensor) -> Unranked:
        return x if isinstance(x, Unranked) else Unranked(x, 0, (x.shape,))

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def ranks(self) -> frozenset[int]:
        return frozenset(map(len, self.shapes))

    def choose(self, values: Sequence[Dim]) -> Dim:
        """`values[case]`"""
        if len(set(values)) == 1:
            return values[0]
        return sum(dims.eq(self.case, case) * value for case, value in enumerate(values))

    def shape_among(self, cases: Sequence[int]) -> Shape:
        """The shape, given that the case is one of `cases`, which all have one rank."""
        shapes = [self.shapes[k if k in cases else cases[0]] for k in range(len(self.shapes))]
        if len(set(shapes)) == 1:
            return shapes[0]
        return tuple(as_size(self.choose(sizes)) for sizes in zip(*shapes, strict=True))

    def of_rank(self, rank: int) -> Tensor:
        """The tensor, required to have this rank."""
        actual = self.choose([len(shape) for shape in self.shapes])
        is_right = dims.eq(actual, rank) if rank in self.ranks else 0
        require(is_right, "a tensor of rank {} must have rank {}", actual, rank)
        cases = [case for case, shape in enumerate(self.shapes) if len(shape) == rank]
        return tensors.reshape(self.data, self.shape_among(cases))

    def limited(self) -> Unranked:
        """The tensor, required to have a rank that a port or a sequence can hold."""
        fits = [len(shape) <= MAX_ITEM_RANK for shape in self.shapes]
        if all(fits):
            return self
        rank = self.choose([len(shape) for shape in self.shapes])
        message = f"a tensor has rank {{}}, and the limit is {MAX_ITEM_RANK}"
        require(self.choose(list(map(int, fits))), message, rank)
        case = as_size(self.choose([sum(fits[:k]) for k in range(len(fits))]))
        return Unranked(self.data, case, tuple(itertools.compress(self.shapes, fits)))


AnyTensor: TypeAlias = Tensor | Unranked


@dataclass(frozen=True)
class FixedSequence:
    """A sequence whose length the compiler knows. It costs nothing at run time."""

    items: tuple[AnyTensor, ...]
    dtype: DType

    @property
    def length(self) -> Dim:
        return len(self.items)

    @property
    def ranks(self) -> frozenset[int]:
        return frozenset(rank for item in self.items for rank in _ranks_of(item))

    def packed(self) -> PackedSequence:
        flat = map(flattened, self.items)
        data = tensors.concat([tensors.full([0], 0, self.dtype), *flat], 0)
        rows = [size for item in self.items for size in row_of(item)]
        return PackedSequence(data, tensors.sizes(rows, [len(self.items), ROW]), self.ranks)


@dataclass(frozen=True)
class PackedSequence:
    """The elements of all items end to end, and a row for each item."""

    data: Tensor
    rows: Tensor
    ranks: frozenset[int]
    """The ranks that an item may have."""
    starts: Tensor | None = None
    """Where each item starts in `data`, if that is known without adding up the sizes before it."""

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def length(self) -> Dim:
        return self.rows.shape[0]

    def packed(self) -> PackedSequence:
        return self

    def start_of(self, position: Dim) -> Dim:
        """Where an item starts in `data`. `position` is from 0 to the length."""
        before = tensors.strided(self.rows, [0, 1], [position, MAX_ITEM_RANK])
        counts = tensors.reduce("mul", before, [1])
        return tensors.bind(tensors.reduce("add", counts, [0]), signed=False)

    def indexed(self) -> PackedSequence:
        """The sequence with all its starts worked out, for a loop that reads every item."""
        counts = tensors.reduce("mul", tensors.narrow(self.rows, 1, 1, MAX_ITEM_RANK), [1])
        return replace(self, starts=tensors.scan("add", counts, 0) - counts)

    def item(self, position: Dim) -> AnyTensor:
        """The item at `position`, which must be below the length."""
        if self.ranks == ANY_RANK:
            raise unranked("the model does not say what rank the sequence's items have", self.rows)
        if not self.ranks:
            raise CompileError("the items of the sequence have no known rank")
        ranks = sorted(self.ranks)
        row = tensors.strided(self.rows, [position, 1], [1, ranks[-1]])
        sizes = tensors.as_dims(row, signed=False)
        count = dims.product(sizes)
        if self.starts is not None:
            start = tensors.bind(tensors.entry(self.starts, position), signed=False)
        elif position == self.length - 1:
            start = as_size(self.data.shape[0] - count)
        else:
            start = self.start_of(position)
        flat = tensors.narrow(self.data, 0, start, count)
        if len(ranks) == 1:
            return tensors.reshape(flat, sizes)
        rank = tensors.bind(tensors.strided(self.rows, [position, 0], [1, 1]), signed=False)
        case = sum(dims.le(each, rank) for each in ranks[1:])
        return Unranked(flat, case, tuple(sizes[:each] for each in ranks))


AnySequence: TypeAlias = FixedSequence | PackedSequence


@dataclass(frozen=True)
class Maybe:
    """An optional. Its `value` means nothing unless `present`, and is None if that is never."""

    present: Tensor
    value: AnyTensor | AnySequence | None

    def unwrap(self) -> AnyTensor | AnySequence:
        message = "the optional holds no value"
        if self.value is None:
            raise CompileError(message)
        require(tensors.bind(self.present), message)
        return self.value


@dataclass(frozen=True)
class Map:
    """A map or, if `values` is a matrix, a sequence of maps that all have the same keys."""

    keys: Tensor
    values: Tensor


Value: TypeAlias = AnyTensor | AnySequence | Maybe | Map


def flag(truth: bool) -> Tensor:
    return tensors.constant(truth, DType.BOOL)


def flattened(x: AnyTensor) -> Tensor:
    data = Unranked.of(x).data
    return tensors.reshape(data, [data.size])


def row_of(item: AnyTensor) -> list[Dim]:
    x = Unranked.of(item).limited()
    rows = ([len(shape), *shape, *[1] * (MAX_ITEM_RANK - len(shape))] for shape in x.shapes)
    return [x.choose(column) for column in zip(*rows, strict=True)]


def _ranks_of(item: AnyTensor) -> frozenset[int]:
    return Unranked.of(item).ranks & ANY_RANK


def from_collected(data: Tensor, rows: Tensor, ranks: frozenset[int]) -> PackedSequence:
    """The sequence of what a loop has collected: each item, and its `row_of`."""
    table = tensors.reshape(rows, [rows.shape[0] // ROW, ROW])
    return PackedSequence(data, table, ranks)


def generate(count: Dim, items: Callable[[Dim], Sequence[AnyTensor]]) -> list[PackedSequence]:
    """Sequences of `count` items, built in a loop: `items(i)` gives item i of each."""
    ranks: list[frozenset[int]] = []

    def step(i: Dim, _: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor], Sequence[Tensor]]:
        made = items(i)
        ranks[:] = map(_ranks_of, made)
        rows = [tensors.sizes(row_of(item)) for item in made]
        return flag(True), (), [*(Unranked.of(item).data for item in made), *rows]

    _, parts = control.loop(count, flag(True), (), step)
    return list(map(from_collected, parts, parts[len(ranks) :], ranks))
