"""Hashes of the n-grams that end at each token, which index the embeddings of Engram layers."""

from __future__ import annotations

from dataclasses import dataclass

from onnxcc.dialects import dims
from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.arithmetic import equal, not_equal, remainder, select
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.shapes import require
from onnxcc.dialects.builders.tensors import Tensor, narrow, reshape, unsqueeze, with_shape
from onnxcc.dialects.dims import Dim
from onnxcc.errors import CompileError
from onnxcc.frontend.heads import repeat_heads, require_rank
from onnxcc.frontend.ops.microsoft import microsoft
from onnxcc.frontend.ops.microsoft.ragged import Ragged, captured, last_positions


@dataclass(frozen=True)
class Hasher:
    """Hashes n-grams. `missing` stands for a token before the start, or before a reset."""

    multipliers: Tensor
    vocab_sizes: Tensor
    head_offsets: Tensor | None
    missing: Tensor
    resets_on_missing: bool
    reach: int
    heads: int

    def __post_init__(self) -> None:
        if min(self.reach, self.heads) < 1:
            raise CompileError("max_ngram_size must be at least 2, and n_head_per_ngram at least 1")
        require_rank(self.multipliers, 1, "the multipliers")
        count = self.multipliers.size
        require(dims.lt(self.reach, count), "there are only {} multipliers", count)

    def history(self, past: Tensor | None, new: Tensor, default: Tensor) -> Tensor:
        shape = new.shape[0], self.reach
        past = tensors.broadcast_to(default, shape) if past is None else with_shape(past, shape)
        return tensors.concat([past, new], 1)

    def segments(self, past: Tensor | None, new: Tensor) -> Tensor:
        """The segment ids with their history.

        Without a past, the first segment extends backwards.
        """
        first = tensors.compute(
            [new.shape[0], 1],
            lambda entry, _: scalars.guarded(
                scalars.within([0], new.shape[1:]),
                lambda: new[entry, 0],
                Scalar.literal(0, new.dtype),
            ),
        )
        return self.history(past, new, first)

    def hashes(self, history: Tensor, segments: Tensor | None, length: Dim) -> Tensor:
        def back(x: Tensor, distance: int) -> Tensor:
            return narrow(x, 1, self.reach - distance, length)

        mix = back(history, 0) * narrow(self.multipliers, 0, 0, 1)
        is_cut, mixes = tensors.constant(False), []
        for distance in range(1, self.reach + 1):
            token = back(history, distance)
            if self.resets_on_missing:
                is_cut |= equal(token, self.missing)
            if segments is not None:
                is_cut |= not_equal(back(segments, distance), back(segments, 0))
            mix ^= select(is_cut, self.missing, token) * narrow(self.multipliers, 0, distance, 1)
            mixes.append(unsqueeze(mix, 2))
        count = self.reach * self.heads
        given = with_shape(self.vocab_sizes, [count])

        def checked(head: Dim) -> Scalar:
            scalars.check(given[head] > 0, "a vocabulary cannot have {} entries", given[head])
            return given[head]

        sizes = tensors.compute([count], checked)
        rest = remainder(repeat_heads(tensors.concat(mixes, 2), count, 2), sizes)
        ids = select(rest < 0, rest + sizes, rest)
        return ids if self.head_offsets is None else ids + with_shape(self.head_offsets, [count])


@microsoft("NGramHashMapping")
def ngram_hash_mapping(
    ids: Tensor,
    multipliers: Tensor,
    vocab_sizes: Tensor,
    past_ids: Tensor | None = None,
    head_offsets: Tensor | None = None,
    eos: Tensor | None = None,
    segment_ids: Tensor | None = None,
    *,
    max_ngram_size: int,
    n_head_per_ngram: int,
    pad_id: int,
    reset_on_eos: bool = False,
) -> tuple[Tensor, Tensor]:
    require_rank(ids, 2, "input_ids")
    missing = Tensor.literal(pad_id, ids.dtype) if eos is None else reshape(eos, ())
    resets, reach = reset_on_eos and eos is not None, max_ngram_size - 1
    hasher = Hasher(
        multipliers, vocab_sizes, head_offsets, missing, resets, reach, n_head_per_ngram
    )
    history, segments = hasher.history(past_ids, ids, missing), None
    if segment_ids is not None:
        segments = hasher.segments(None, with_shape(segment_ids, ids.shape))
    return hasher.hashes(history, segments, ids.shape[1]), narrow(history, 1, ids.shape[1], reach)


@microsoft("VarlenNGramHashMapping")
def ragged_ngram_hash_mapping(
    ids: Tensor,
    multipliers: Tensor,
    vocab_sizes: Tensor,
    offsets: Tensor,
    past_ids: Tensor | None = None,
    head_offsets: Tensor | None = None,
    eos: Tensor | None = None,
    segment_ids: Tensor | None = None,
    past_segment_ids: Tensor | None = None,
    capture_count: Tensor | None = None,
    *,
    max_ngram_size: int,
    n_head_per_ngram: int,
    pad_id: int,
    reset_on_eos: bool = False,
    state_update_capacity: int = 0,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    require_rank(ids, 1, "input_ids")
    missing = Tensor.literal(pad_id, ids.dtype) if eos is None else reshape(eos, ())
    resets, reach = reset_on_eos and eos is not None, max_ngram_size - 1
    hasher = Hasher(
        multipliers, vocab_sizes, head_offsets, missing, resets, reach, n_head_per_ngram
    )
    ragged = Ragged.of(offsets, ids.size)
    history, segments = hasher.history(past_ids, ragged.padded(ids), missing), None
    if segment_ids is not None:
        segments = hasher.segments(past_segment_ids, ragged.padded(segment_ids))
    shape = history.shape[0], ragged.longest, reach
    states = tensors.compute(shape, lambda entry, token, i: history[entry, token + 1 + i])
    return (
        ragged.packed(hasher.hashes(history, segments, ragged.longest)),
        last_positions(history, ragged.lengths, reach),
        None if segments is None else last_positions(segments, ragged.lengths, reach),
        captured(states, ragged.lengths, capture_count, state_update_capacity, pad_id),
    )
