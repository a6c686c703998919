"""ONNX's values besides tensors. They exist only here: in the IR each is a few plain tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from onnxcc.dialects import dims
from onnxcc.dialects.builders import control, tensors
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.structure import unranked

MAX_ITEM_RANK = 16
ANY_RANK = frozenset(range(MAX_ITEM_RANK + 1))
ROW = 1 + MAX_ITEM_RANK
"""An item's row in a packed sequence: its rank, its sizes, and then ones."""


@dataclass(frozen=True)
class FixedSequence:
    """A sequence whose length the compiler knows. It costs nothing at run time."""

    items: tuple[Tensor, ...]
    dtype: DType

    @property
    def length(self) -> Dim:
        return len(self.items)

    @property
    def ranks(self) -> frozenset[int]:
        return frozenset(item.rank for item in self.items)

    def packed(self) -> PackedSequence:
        flat = [tensors.reshape(item, [item.size]) for item in self.items]
        data = tensors.concat([tensors.full([0], 0, self.dtype), *flat], 0)
        rows = [size for item in self.items for size in row_of(item)]
        return PackedSequence(data, tensors.sizes(rows, [len(self.items), ROW]), self.ranks)


@dataclass(frozen=True)
class PackedSequence:
    """The elements of all items end to end, and a row for each item."""

    data: Tensor
    rows: Tensor
    ranks: frozenset[int]
    """Those that an item may have."""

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

    def item(self, position: Dim) -> Tensor:
        """`position` is below the length."""
        if self.ranks == ANY_RANK:
            raise unranked("the model does not say what rank the sequence's items have", self.rows)
        if len(self.ranks) != 1:
            kinds = f"have ranks {sorted(self.ranks)}" if self.ranks else "have no known rank"
            raise control.RankMismatch(f"the items of the sequence {kinds}")
        [rank] = self.ranks
        shape = tensors.as_dims(tensors.strided(self.rows, [position, 1], [1, rank]), signed=False)
        flat = tensors.narrow(self.data, 0, self.start_of(position), dims.product(shape))
        return tensors.reshape(flat, shape)


AnySequence: TypeAlias = FixedSequence | PackedSequence


@dataclass(frozen=True)
class Maybe:
    """An optional. Its `value` means nothing unless `present`, and is None if that is never."""

    present: Tensor
    value: Tensor | AnySequence | None

    def unwrap(self) -> Tensor | AnySequence:
        message = "the optional holds no value"
        if self.value is None:
            raise CompileError(message)
        tensors.require(tensors.bind(self.present), message)
        return self.value


@dataclass(frozen=True)
class Map:
    """If `values` has rows, a sequence of maps that all have the same keys."""

    keys: Tensor
    values: Tensor


Value: TypeAlias = Tensor | AnySequence | Maybe | Map


def flag(truth: bool) -> Tensor:
    return tensors.constant(truth, DType.BOOL)


def row_of(item: Tensor) -> list[Dim]:
    if item.rank > MAX_ITEM_RANK:
        raise CompileError(f"an item has rank {item.rank}, and the limit is {MAX_ITEM_RANK}")
    return [item.rank, *item.shape, *[1] * (MAX_ITEM_RANK - item.rank)]


def from_collected(data: Tensor, rows: Tensor, rank: int) -> PackedSequence:
    """The sequence of what a loop has collected: each item, and its `row_of`."""
    table = tensors.reshape(rows, [rows.shape[0] // ROW, ROW])
    return PackedSequence(data, table, frozenset([rank]))


def generate(count: Dim, items: Callable[[Dim], Sequence[Tensor]]) -> list[PackedSequence]:
    """Sequences of `count` items, built in a loop: `items(i)` gives item i of each."""
    ranks: list[int] = []

    def step(i: Dim, _: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor], Sequence[Tensor]]:
        made = items(i)
        ranks[:] = [item.rank for item in made]
        return flag(True), (), [*made, *(tensors.sizes(row_of(item)) for item in made)]

    _, parts = control.loop(count, flag(True), (), step)
    return list(map(from_collected, parts, parts[len(ranks) :], ranks))


@dataclass(frozen=True)
class Form:
    """How a value passes through control flow, where only tensors can."""

    dtype: DType | None = None
    """None for an optional that never holds a value."""
    ranks: frozenset[int] = frozenset()
    is_sequence: bool = False
    is_optional: bool = False

    @staticmethod
    def of(value: Value | None) -> Form:
        if value is None:
            return Form()
        if isinstance(value, Map):
            raise CompileError("a map cannot pass through a branch or a loop")
        if isinstance(value, Maybe):
            return Form.of(value.value) | Form(is_optional=True)
        if isinstance(value, Tensor):
            return Form(value.dtype, frozenset([value.rank]))
        return Form(value.dtype, value.ranks, is_sequence=True)

    def __or__(self, other: Form) -> Form:
        """The form that holds values of both."""
        if self.dtype and other.dtype:
            if self.is_sequence != other.is_sequence:
                raise CompileError("a value is a tensor on one path and a sequence on another")
            if not self.is_sequence and self.ranks != other.ranks:
                a, b = *self.ranks, *other.ranks
                raise control.RankMismatch(f"a value has rank {a} on one path and {b} on another")
        return Form(
            self.dtype or other.dtype,
            self.ranks | other.ranks,
            self.is_sequence or other.is_sequence,
            self.is_optional or other.is_optional,
        )

    def flatten(self, value: Value) -> list[Tensor]:
        assert not isinstance(value, Map)
        inner = value.value if isinstance(value, Maybe) else value
        parts = [value.present if isinstance(value, Maybe) else flag(True)] * self.is_optional
        if self.dtype is None:
            return parts
        if inner is None and self.is_sequence:
            inner = FixedSequence((), self.dtype)
        elif inner is None:
            inner = tensors.full([0] * min(self.ranks), 0, self.dtype)
        if isinstance(inner, Tensor):
            return [*parts, inner]
        packed = inner.packed()
        return [*parts, packed.data, packed.rows]

    def restore(self, parts: Iterator[Tensor]) -> Value:
        """The inverse of `flatten`. It takes as many of `parts` as it needs."""
        present = next(parts) if self.is_optional else None
        inner: Tensor | AnySequence | None = None
        if self.dtype is not None:
            inner = next(parts)
            if self.is_sequence:
                inner = PackedSequence(inner, next(parts), self.ranks)
        if present is not None:
            return Maybe(present, inner)
        assert inner is not None
        return inner


def flatten(forms: Sequence[Form], values: Sequence[Value]) -> list[Tensor]:
    return [x for form, value in zip(forms, values, strict=True) for x in form.flatten(value)]


def restore(forms: Sequence[Form], parts: Sequence[Tensor]) -> list[Value]:
    remaining = iter(parts)
    return [form.restore(remaining) for form in forms]
