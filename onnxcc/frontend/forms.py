"""Passes ONNX's values through branches and loops, where the IR has only tensors of one rank."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.values import (
    MAX_ITEM_RANK,
    AnySequence,
    FixedSequence,
    Map,
    Maybe,
    PackedSequence,
    Unranked,
    Value,
    flag,
    flattened,
)

Outline = tuple[int, int | None]
"""A rank, and the length of a vector that may be a shape, since that sets other tensors' ranks."""


def outline_of(dtype: DType, shape: Shape) -> Outline:
    match shape:
        case (int(length),) if dtype is DType.I64 and length <= MAX_ITEM_RANK:
            return 1, length
    return len(shape), None


@dataclass(frozen=True)
class Form:
    """How a value is flattened into the same list of tensors on every path.

    A tensor with several outlines passes as its elements, the number of its outline, and an empty
    tensor for each outline. Those carry the sizes, so the ones that all paths agree on stay known.
    """

    dtype: DType | None = None
    """The element type, or None for an optional that never holds a value."""
    shapes: Mapping[Outline, Shape] = field(default_factory=dict)
    """For each outline of a tensor, the placeholder shape of a path that has another outline."""
    item_ranks: frozenset[int] = frozenset()
    is_sequence: bool = False
    is_optional: bool = False

    @staticmethod
    def of(value: Value | None, is_shared: Callable[[Dim], bool], lengths: bool = False) -> Form:
        """`is_shared` says which sizes all paths see.

        With `lengths`, vectors' lengths stay known.
        """
        if value is None:
            return Form()
        if isinstance(value, Map):
            raise CompileError("a map cannot pass through a branch or a loop")
        if isinstance(value, Maybe):
            return Form.of(value.value, is_shared, lengths) | Form(is_optional=True)
        if isinstance(value, AnySequence):
            return Form(value.dtype, item_ranks=value.ranks, is_sequence=True)
        shapes = {}
        for shape in Unranked.of(value).shapes:
            outline = outline_of(value.dtype, shape) if lengths else (len(shape), None)
            shapes[outline] = tuple(size if is_shared(size) else 0 for size in shape)
        return Form(value.dtype, shapes)

    def __or__(self, other: Form) -> Form:
        """The form that can hold the values of both forms."""
        if self.dtype and other.dtype and self.is_sequence != other.is_sequence:
            raise CompileError("a value is a tensor on one path and a sequence on another")
        return Form(
            self.dtype or other.dtype,
            {**other.shapes, **self.shapes},
            self.item_ranks | other.item_ranks,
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
            rank, length = next(iter(self.shapes))
            inner = tensors.full([length or 0] * rank, 0, self.dtype)
        if isinstance(inner, AnySequence):
            packed = inner.packed()
            return [*parts, packed.data, packed.rows]
        if len(self.shapes) == 1:
            [(rank, _)] = self.shapes
            return [*parts, Unranked.of(inner).of_rank(rank)]
        return [*parts, *self._flatten_cases(Unranked.of(inner))]

    def _flatten_cases(self, x: Unranked) -> Iterator[Tensor]:
        outlines = list(self.shapes)
        numbers = [
            outlines.index(own if own in outlines else (len(shape), None))
            for shape in x.shapes
            for own in [outline_of(x.dtype, shape)]
        ]
        yield flattened(x)
        yield tensors.sizes([x.choose(numbers)], ())
        for number, unused in enumerate(self.shapes.values()):
            cases = [case for case, each in enumerate(numbers) if each == number]
            yield tensors.full([0, *(x.shape_among(cases) if cases else unused)], 0, DType.BOOL)

    def restore(self, parts: Iterator[Tensor]) -> Value:
        """The inverse of `flatten`. It takes as many of `parts` as it needs."""
        present = next(parts) if self.is_optional else None
        inner: Tensor | Unranked | AnySequence | None = None
        if self.is_sequence:
            inner = PackedSequence(next(parts), next(parts), self.item_ranks)
        elif len(self.shapes) > 1:
            data, case = next(parts), tensors.bind(next(parts), signed=False)
            inner = Unranked(data, case, tuple(next(parts).shape[1:] for _ in self.shapes))
        elif self.shapes:
            inner = next(parts)
        if present is not None:
            return Maybe(present, inner)
        assert inner is not None
        return inner


def flatten(forms: Sequence[Form], values: Sequence[Value]) -> list[Tensor]:
    return [x for form, value in zip(forms, values, strict=True) for x in form.flatten(value)]


def restore(forms: Sequence[Form], parts: Sequence[Tensor]) -> list[Value]:
    remaining = iter(parts)
    return [form.restore(remaining) for form in forms]
