"""Hashes of the n-grams that end at each token, which index an Engram embedding."""

from __future__ import annotations

from onnxcc.dialects import dims
from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.arithmetic import equal, not_equal, remainder, select
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.tensors import Tensor, narrow, with_shape
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.ops.microsoft import microsoft
from onnxcc.frontend.quantized import scalar


@microsoft("NGramHashMapping")
def ngram_hash_mapping(
    ids: Tensor,
    multipliers: Tensor,
    vocab_sizes: Tensor,
    past: Tensor | None = None,
    head_offsets: Tensor | None = None,
    eos: Tensor | None = None,
    segments: Tensor | None = None,
    *,
    max_ngram_size: int,
    n_head_per_ngram: int,
    pad_id: int,
    reset_on_eos: bool = False,
) -> tuple[Tensor, Tensor]:
    """The hashes for each length from 2 and each head, and the tokens that the next call needs."""
    if ids.rank != 2 or max_ngram_size < 2 or n_head_per_ngram < 1:
        raise CompileError("it takes a matrix of ids, n-grams of 2 or more, and at least one head")
    (batch, length), reach = ids.shape, max_ngram_size - 1
    factors = tensors.reshape(multipliers, [multipliers.size])
    enough = dims.le(max_ngram_size, factors.size)
    tensors.require(enough, "{} multipliers are too few", factors.size)
    filler = Tensor.literal(pad_id, ids.dtype) if eos is None else scalar(eos)
    past = tensors.broadcast_to(filler, [batch, reach]) if past is None else past
    history = tensors.concat([with_shape(past, [batch, reach]), ids], 1)

    def factor(distance: int) -> Tensor:
        return narrow(factors, 0, distance, 1)

    mix, mixes = ids * factor(0), []
    is_cut_off = tensors.full(ids.shape, False, DType.BOOL)
    for distance in range(1, max_ngram_size):
        earlier = narrow(history, 1, reach - distance, length)
        if reset_on_eos and eos is not None:
            is_cut_off |= equal(earlier, filler)
        if segments is not None:
            is_cut_off |= _differs_from_earlier(with_shape(segments, ids.shape), distance)
        mix ^= select(is_cut_off, filler, earlier) * factor(distance)
        mixes.append(tensors.unsqueeze(mix, 2))
    orders, moduli = tensors.concat(mixes, 2), with_shape(vocab_sizes, [reach * n_head_per_ngram])

    def bucket(row: Dim, position: Dim, head: Dim) -> Scalar:
        modulus = moduli[head]
        scalars.check(modulus > 0, "a vocabulary size of {} is not positive", modulus)
        rest = remainder(orders[row, position, head // n_head_per_ngram], modulus)
        return select(rest < 0, rest + modulus, rest)

    hashes = tensors.compute([batch, length, moduli.size], bucket)
    if head_offsets is not None:
        hashes += with_shape(head_offsets, moduli.shape)
    return hashes, narrow(history, 1, length, reach)


def _differs_from_earlier(segments: Tensor, distance: int) -> Tensor:
    """Positions before the first count as part of its segment."""
    return tensors.compute(
        segments.shape,
        lambda row, i: not_equal(segments[row, i], segments[row, dims.maximum(i - distance, 0)]),
    )
