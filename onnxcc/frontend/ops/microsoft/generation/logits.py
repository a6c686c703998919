"""Rules that change the scores of the next token, given the tokens so far."""

from __future__ import annotations

import math
from dataclasses import dataclass

from onnxcc.dialects import dims
from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.arithmetic import equal, select
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.builders.tensors import Tensor, with_shape
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.ops.microsoft import microsoft
from onnxcc.frontend.quantized import scalar

BANNED = DType.F32.limits[0]


@dataclass(frozen=True)
class Rules:
    """The logits processors.

    A mask is 0 for a banned token; `first_mask` has a row per sequence.
    """

    eos: int
    ngram_size: int
    min_length: Dim
    repetition_penalty: Tensor | None
    mask: Tensor | None
    first_mask: Tensor | None
    temperature: Tensor | None = None

    def apply(self, scores: Tensor, sequences: Tensor, is_first: bool) -> Tensor:
        """`scores` are [rows, vocabulary], and `sequences` are [rows, length]."""
        vocabulary = scores.shape[1]
        if self.repetition_penalty is not None:
            penalty = scalar(self.repetition_penalty).widen()
            penalized = select(scores < 0, scores * penalty, scores / penalty)
            scores = select(repeats(sequences, vocabulary, 1), penalized, scores)
        if self.ngram_size > 0:
            scores = select(repeats(sequences, vocabulary, self.ngram_size), BANNED, scores)
        if self.mask is not None:
            scores = select(equal(with_shape(self.mask, [vocabulary]), 0), BANNED, scores)
        if self.first_mask is not None and is_first:
            scores = select(equal(with_shape(self.first_mask, scores.shape), 0), BANNED, scores)
        is_short = tensors.sizes([dims.lt(sequences.shape[1], self.min_length)], (), DType.BOOL)
        scores = select(equal(tensors.iota(vocabulary), self.eos) & is_short, BANNED, scores)
        return scores if self.temperature is None else scores / scalar(self.temperature).widen()


def repeats(sequences: Tensor, vocabulary: Dim, size: int) -> Tensor:
    """For each row and token, whether appending the token would repeat an n-gram of `size`."""
    rows, length = sequences.shape
    count = dims.maximum(length - size + 1, 0)

    def completion(row: Dim, start: Dim) -> Scalar:
        def agrees(i: Dim) -> Scalar:
            return equal(sequences[row, start + i], sequences[row, count + i])

        token = sequences[row, start + size - 1]
        place = integer(scalars.checked_index(token, vocabulary, from_end=False))
        if size == 1:
            return place
        return select(scalars.reduce_over("min", [size - 1], agrees), place, vocabulary)

    tokens = tensors.compute([rows, count], completion)
    unmarked = tensors.full([rows, vocabulary + 1], False, DType.BOOL)  # with a spare column
    marked = tensors.scatter(unmarked, [0, tokens], tensors.full(tokens.shape, True, DType.BOOL))
    return tensors.narrow(marked, 1, 0, vocabulary)


@microsoft("NGramRepeatBlock")
def ngram_repeat_block(input_ids: Tensor, scores: Tensor, *, ngram_size: int) -> Tensor:
    if (input_ids.rank, scores.rank) != (2, 2) or ngram_size < 1:
        raise CompileError("it takes two matrices, and an ngram_size of at least 1")
    sequences = with_shape(input_ids, [scores.shape[0], input_ids.shape[1]])
    return select(repeats(sequences, scores.shape[1], ngram_size), -math.inf, scores)
