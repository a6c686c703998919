"""Greedy, sampling and beam search, each as one loop around a decoder's step."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnxcc.dialects import dims
from onnxcc.dialects.builders import control, tensors
from onnxcc.dialects.builders.arithmetic import equal, power, remainder, select
from onnxcc.dialects.builders.shapes import require
from onnxcc.dialects.builders.tensors import Tensor, concat, full, narrow, reshape, with_shape
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.frontend.ops.microsoft.generation.decoders import Decoder
from onnxcc.frontend.ops.microsoft.generation.logits import Rules
from onnxcc.frontend.ops.padding import pad_with
from onnxcc.frontend.ops.selection import top_k

F32, I32 = DType.F32, DType.I32


class Choice(NamedTuple):
    """One step of a search."""

    tokens: Tensor
    origins: Tensor | None
    """The row that each token continues, if that is not its own."""
    state: Sequence[Tensor]
    """The state for the next step. Its first tensor flags the inputs whose search has ended."""
    record: Sequence[Tensor] = ()


Choose = Callable[[Tensor, Tensor, Sequence[Tensor], bool], Choice]
"""Makes a `Choice` from the logits, the sequences, the state and whether this is the first step."""


@dataclass(frozen=True)
class Search:
    decoder: Decoder
    rules: Rules
    max_length: Dim
    pad: int
    vocab_size: int
    """If positive, the size of the vocabulary. Any further logits are padding."""

    def single(self, pick: Callable[[Tensor, Dim], Tensor]) -> Tensor:
        """Generate one sequence for each input. `pick` gets the scores and the step's number."""

        def choose(
            logits: Tensor, sequences: Tensor, state: Sequence[Tensor], is_first: bool
        ) -> Choice:
            step = sequences.shape[1] - self.decoder.prompt.shape[1]
            tokens = pick(self.rules.apply(logits, sequences, is_first), step)
            done = state[0] | equal(tokens, self.rules.eos)
            return Choice(select(done, self.pad, tokens.cast(I32)), None, [done])

        rows = self.decoder.prompt.shape[0]
        return self.padded(self.run(choose, [full([rows, 1], False, DType.BOOL)])[0])

    def padded(self, sequences: Tensor) -> Tensor:
        margin = 0, self.max_length - sequences.shape[1]
        longer = pad_with(sequences, {1: margin}, Tensor.literal(self.pad, I32))
        return with_shape(longer, [sequences.shape[0], self.max_length])

    def run(
        self, choose: Choose, initial: Sequence[Tensor]
    ) -> tuple[Tensor, Sequence[Tensor], Sequence[Tensor]]:
        """The last sequences and state, and the flat records of all steps."""
        rows, start = self.decoder.prompt.shape
        message = "max_length is {}, and must exceed the prompt's length of {}"
        require(dims.lt(start, self.max_length), message, self.max_length, start)

        def advance(
            sequences: Tensor, outputs: Sequence[Tensor], state: Sequence[Tensor], is_first: bool
        ) -> tuple[Tensor, list[Tensor], Sequence[Tensor]]:
            logits, *caches = outputs
            choice = choose(self._next_logits(logits), sequences, state, is_first)
            if choice.origins is not None:
                sequences = tensors.gather(sequences, choice.origins)
                caches = [tensors.gather(x, choice.origins, self.decoder.row_axis) for x in caches]
            sequences = concat([sequences, reshape(choice.tokens, [rows, 1])], 1)
            is_open = tensors.reduce("max", ~choice.state[0], [0, 1])
            return reshape(is_open, ()), [sequences, *choice.state, *caches], choice.record

        def step(
            _: Dim, carried: Sequence[Tensor]
        ) -> tuple[Tensor, list[Tensor], Sequence[Tensor]]:
            sequences, state, caches = carried[0], carried[1:split], carried[split:]
            return advance(sequences, self.decoder.step(sequences, caches), state, False)

        split = 1 + len(initial)
        is_open, carried, first = advance(self.decoder.prompt, self.decoder.outputs, initial, True)
        carried, later = control.loop(self.max_length - start - 1, is_open, carried, step)
        records = [concat([reshape(a, [a.size]), b], 0) for a, b in zip(first, later, strict=True)]
        return carried[0], carried[1:split], records

    @property
    def vocabulary(self) -> Dim:
        return self.vocab_size if self.vocab_size > 0 else self.decoder.outputs[0].shape[-1]

    def _next_logits(self, logits: Tensor) -> Tensor:
        rows, (_, length, width) = self.decoder.prompt.shape[0], logits.shape
        fits = dims.le(self.vocabulary, width) * dims.le(1, length)
        require(fits, "{} by {} logits are too few", length, width)
        last = tensors.strided(logits, [0, length - 1, 0], [logits.shape[0], 1, self.vocabulary])
        return with_shape(tensors.squeeze(last, 1), [rows, self.vocabulary]).cast(F32)


@dataclass(frozen=True)
class BeamSearch:
    """Keeps `beams` open sequences for each of `batch` inputs, and as many finished hypotheses."""

    search: Search
    batch: Dim
    beams: Dim
    length_penalty: Tensor
    early_stopping: bool
    records_scores: bool

    def run(self) -> tuple[Tensor, Tensor, Sequence[Tensor]]:
        """The hypotheses and their scores, best first, and the records."""
        shape = self.batch, self.beams
        # All beams start alike, so only the first may be continued.
        totals = select(tensors.iota(self.beams) > 0, -1e9, full(shape, 0, F32))
        done = full([self.batch, 1], False, DType.BOOL)
        nothing = full([*shape, self.search.max_length], self.search.pad, I32)
        initial = [done, totals, nothing, full(shape, -math.inf, F32)]
        sequences, state, records = self.search.run(self._choose, initial)
        done, totals, hypotheses, scores = state
        open_totals = select(done, -math.inf, totals)
        return *self._keep_best(hypotheses, scores, sequences, open_totals), records

    def _choose(
        self, logits: Tensor, sequences: Tensor, state: Sequence[Tensor], is_first: bool
    ) -> Choice:
        done, totals, hypotheses, scores = state
        (rows, vocabulary), beams, rules = logits.shape, self.beams, self.search.rules
        sums = rules.apply(tensors.log_softmax(logits, [1]), sequences, is_first)
        sums += reshape(totals, [rows, 1])
        # At most one candidate of each beam ends, so twice as many leave enough that go on.
        best, places = top_k(reshape(sums, [self.batch, beams * vocabulary]), 2 * beams)
        tokens = remainder(places, vocabulary)
        origins = places / vocabulary + tensors.unsqueeze(tensors.iota(self.batch) * beams, 1)
        ends = equal(tokens, rules.eos)

        ended = tensors.gather(sequences, reshape(narrow(origins, 1, 0, beams), [rows]))
        ended_totals = narrow(select(ends & ~done, best, -math.inf), 1, 0, beams)
        hypotheses, scores = self._keep_best(hypotheses, scores, ended, ended_totals)
        worst = narrow(scores, 1, beams - 1, 1)
        is_settled = worst > -math.inf
        if not self.early_stopping:
            is_settled &= worst >= self._normalized(narrow(best, 1, 0, 1), sequences)

        going = narrow(tensors.argsort(ends.cast(I32)), 1, 0, beams)
        tokens, origins, totals = (_pick(x, going) for x in (tokens, origins, best))
        return Choice(
            select(done, self.search.pad, tokens.cast(I32)),
            reshape(origins, [rows]),
            [done | is_settled, select(done, 0, totals), hypotheses, scores],
            [sums] if self.records_scores else [],
        )

    def _normalized(self, totals: Tensor, sequences: Tensor) -> Tensor:
        return totals / power(Tensor.literal(sequences.shape[1], F32), self.length_penalty)

    def _keep_best(
        self, hypotheses: Tensor, scores: Tensor, sequences: Tensor, totals: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Merge new hypotheses into the best so far. A total of -inf marks a sequence to skip."""
        candidates = concat(
            [hypotheses, reshape(self.search.padded(sequences), hypotheses.shape)], 1
        )
        scores, places = top_k(concat([scores, self._normalized(totals, sequences)], 1), self.beams)
        return _pick(candidates, places), scores


def _pick(x: Tensor, places: Tensor) -> Tensor:
    """`x[i, places[i, j], ...]`"""
    return tensors.compute(
        [*places.shape, *x.shape[2:]], lambda i, j, *rest: x[i, places[i, j].index(), *rest]
    )
