"""Einsum, as a sequence of matmuls in a greedily chosen order."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from onnxcc.dialects import dims
from onnxcc.dialects.builders import contractions, tensors
from onnxcc.dialects.builders.shapes import broadcast_shapes, same_size
from onnxcc.dialects.builders.tensors import Tensor, reshape
from onnxcc.dialects.dims import Dim
from onnxcc.errors import CompileError
from onnxcc.frontend.registry import operator

Labels = Sequence[str]
"""A label for each axis. The axes of an ellipsis are numbered from its end, as they broadcast."""

TYPICAL_SIZE = 64
"""The value assumed for a symbolic size when the order of the contractions is chosen."""


@dataclass(frozen=True, eq=False)
class _Term:
    tensor: Tensor
    labels: Labels

    def arranged(self, labels: Labels) -> Tensor:
        return tensors.transpose(self.tensor, [self.labels.index(label) for label in labels])

    def summed(self, kept: Collection[str]) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        total = tensors.squeeze(tensors.reduce("add", self.tensor, axes), *axes)
        return _Term(total, [label for label in self.labels if label in kept])


@operator("Einsum")
def einsum(*inputs: Tensor, equation: str) -> Tensor:
    operands, result = _parse(equation, [x.rank for x in inputs])
    terms = [_diagonal(x.widen(), labels) for x, labels in zip(inputs, operands, strict=True)]
    sizes: dict[str, Dim] = {}
    for term in terms:
        for label, size in zip(term.labels, term.tensor.shape, strict=True):
            [sizes[label]] = broadcast_shapes([sizes.get(label, 1)], [size])
    terms = [
        _Term(tensors.broadcast_to(term.tensor, [sizes[x] for x in term.labels]), term.labels)
        for term in terms
    ]

    def needed_beyond(pair: Sequence[_Term]) -> set[str]:
        return set(result).union(*(term.labels for term in terms if term not in pair))

    def result_size(pair: Sequence[_Term]) -> int:
        kept = needed_beyond(pair) & {*pair[0].labels, *pair[1].labels}
        size = dims.product(sizes[label] for label in kept)
        return int(dims.fold(size, lambda _: TYPICAL_SIZE, dims.FUNCTIONS))

    while len(terms) > 1:
        pair = min(itertools.combinations(terms, 2), key=result_size)
        contracted = _contract(*pair, needed_beyond(pair), sizes)
        terms = [contracted, *(term for term in terms if term not in pair)]
    return terms[0].summed(result).arranged(result).cast(inputs[0].dtype)


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    if not all(re.fullmatch(r"[A-Za-z]*(\.\.\.[A-Za-z]*)?", text) for text in (*texts, right)):
        raise CompileError(f"the equation '{equation}' is malformed")
    if len(texts) != len(ranks):
        raise CompileError(f"the equation has {len(texts)} terms for {len(ranks)} inputs")

    def labels(text: str, unnamed: int) -> list[str]:
        before, ellipsis, after = text.partition("...")
        return [*before, *(map(str, range(-unnamed, 0)) if ellipsis else ()), *after]

    spare = [rank - len(text.replace(".", "")) for text, rank in zip(texts, ranks, strict=True)]
    operands: list[Labels] = list(map(labels, texts, spare))
    for text, operand, rank in zip(texts, operands, ranks, strict=True):
        if len(operand) != rank:
            raise CompileError(f"the term '{text}' does not fit an input of rank {rank}")
    if not arrow:
        right = "..." + "".join(sorted(x for x in left if x.isalpha() and left.count(x) == 1))
    result = labels(right, max(spare))
    if len(set(result)) < len(result) or not set(result) <= set().union(*operands):
        raise CompileError(f"the result '{right}' must name axes of the inputs, each once")
    return operands, result


def _diagonal(x: Tensor, labels: Labels) -> _Term:
    """The elements whose coordinates agree wherever a label repeats."""
    sizes: dict[str, Dim] = {}
    for label, size in zip(labels, x.shape, strict=True):
        sizes[label] = same_size(sizes.get(label, size), size)
    unique = list(sizes)
    if len(unique) == len(labels):
        return _Term(x, labels)
    diagonal = tensors.compute(
        list(sizes.values()), lambda *index: x[[index[unique.index(label)] for label in labels]]
    )
    return _Term(diagonal, unique)


def _contract(a: _Term, b: _Term, kept: set[str], sizes: Mapping[str, Dim]) -> _Term:
    """Contract two terms over every label that is not `kept`."""
    a, b = a.summed(kept.union(b.labels)), b.summed(kept.union(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in kept]
    k = [label for label in a.labels if label not in kept]
    m = [label for label in a.labels if label not in b.labels]
    n = [label for label in b.labels if label not in a.labels]

    def matrices(term: _Term, first: Labels, second: Labels) -> Tensor:
        merged = (dims.product(sizes[label] for label in group) for group in (first, second))
        shape = [*(sizes[label] for label in batch), *merged]
        return reshape(term.arranged([*batch, *first, *second]), shape)

    left, right = matrices(a, m, k), matrices(b, k, n)
    result = contractions.matmul(left, right) if k else left * right
    labels = [*batch, *m, *n]
    return _Term(reshape(result, [sizes[label] for label in labels]), labels)
