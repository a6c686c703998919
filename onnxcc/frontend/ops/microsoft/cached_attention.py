"""How GroupQueryAttention extends each kind of KV cache, and which of its rows it then reads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import and_

from onnxcc.dialects import dims
from onnxcc.dialects.builders import control, scalars, tensors
from onnxcc.dialects.builders.arithmetic import select
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.tensors import Tensor, iota, narrow, reshape, unsqueeze
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.frontend.heads import Attention, merge_heads, require_rank
from onnxcc.frontend.ops.microsoft import caches


@dataclass(frozen=True)
class CachedAttention:
    """Each public method gives the output, the present keys and values, and any scores."""

    attend: Callable[..., Attention]
    """`heads.attend`, bound to the queries and to the operator's settings."""
    pasts: tuple[Tensor, Tensor]
    news: tuple[Tensor, Tensor]
    formats: tuple[caches.CacheFormat, caches.CacheFormat]
    positions: Tensor
    """The position of each query, as [batch, query]."""
    ends: Tensor
    added: Tensor
    """For each entry of the batch, its length after this step, and how much of that is new."""
    total: Dim
    bias: Tensor | None
    causal: bool
    window: int
    qk_output: int

    @property
    def stored(self) -> Dim:
        return self.pasts[0].shape[2]

    @property
    def fills_past(self) -> bool:
        """Whether the sizes show one sequence without padding, which uses all of its past."""
        batch, length = self.positions.shape
        if batch != 1 or self.news[0].shape[2] != length or self.stored + length != self.total:
            return False
        ends, added = self.ends.known, self.added.known
        return ends is not None and added is not None and (*ends, *added) == (self.total, length)

    def appended(self) -> list[Tensor]:
        """The present is a plain concat, and the keys before every query's window are not read."""
        present = [tensors.concat(pair, 2) for pair in zip(self.pasts, self.news, strict=True)]
        is_tight = self.causal and self.window != 0 and self.bias is None and not self.qk_output
        seen = self.total
        if is_tight and self.window > 0:
            seen = dims.minimum(seen, self.positions.shape[1] + self.window - 1)
        first = self.total - seen
        columns = iota(seen) if first == 0 else iota(seen) + first
        in_sight = [narrow(x, 2, first, seen) for x in present]
        output, scores = self._attend_to(in_sight, columns, self.bias, is_tight)
        return [output, *present, scores]

    def in_buffer(self) -> list[Tensor]:
        """Each entry of the batch has its own length, and the past may be longer than that."""
        kept = self._kept(tensors.full(self.ends.shape, 0, DType.I64))
        present = self._extended(kept, dims.maximum(self.total, self.stored))
        output, scores = self._attend_to(present, iota(self.total), self.bias)
        return [output, *present, scores]

    def windowed(self) -> list[Tensor]:
        """A step that must evict stages the past with the new rows, and then drops the oldest."""
        dropped = caches.evicted(self.ends - self.added, self.stored, self.window)
        starts = caches.evicted(self.ends, self.stored, self.window) - dropped
        kept = self._kept(dropped)

        def attended(capacity: Dim, used: Dim) -> list[Tensor]:
            present = self._extended(kept, capacity)
            columns = unsqueeze(dropped, 1, 2, 3) + iota(used)
            bias = None if self.bias is None else _at_columns(self.bias, columns, self.total)
            return [self._attend_to(present, columns, bias)[0], *present]

        def evicting() -> list[Tensor]:
            length = self.stored + self.news[0].shape[2]
            output, *staged = attended(length, length)
            return [output, *(caches.compacted(x, starts, self.stored) for x in staged)]

        return control.if_else(
            reshape(tensors.reduce("max", starts, [0]), ()) > 0,
            evicting,
            lambda: attended(self.stored, dims.minimum(self.stored, self.total)),
        )

    def _kept(self, dropped: Tensor) -> Tensor:
        return caches.kept_lengths(self.ends, self.added, dropped, self.total, self.stored)

    def _extended(self, kept: Tensor, capacity: Dim) -> list[Tensor]:
        pairs = zip(self.pasts, self.news, strict=True)
        return [caches.appended(past, new, kept, capacity) for past, new in pairs]

    def _attend_to(
        self, present: list[Tensor], columns: Tensor, bias: Tensor | None, is_tight: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Attend to the first rows, of the positions `columns`. If `is_tight`, each is seen."""
        ends = None if is_tight else self.ends
        visible = visible_keys(self.positions, columns, ends, self.causal, self.window)
        pairs = zip(self.formats, present, strict=True)
        used = (each.decode(narrow(x, 2, 0, columns.shape[-1])) for each, x in pairs)
        result = self.attend(*used, bias, visible=visible, has_unseen_keys=not is_tight)
        scores = result.weights if self.qk_output == 2 else select(visible, result.biased, 0)
        return merge_heads(result.output), scores.cast(result.output.dtype)


def visible_keys(
    positions: Tensor, columns: Tensor, ends: Tensor | None, causal: bool, window: int
) -> Tensor:
    """Which of the keys at the positions `columns` each query sees. Padding starts at `ends`."""
    queries = unsqueeze(positions, 1, 3)
    conditions = [] if ends is None else [columns < unsqueeze(ends, 1, 2, 3)]
    if causal:
        conditions.append(columns <= queries)
    if window >= 0:
        conditions.append(queries - window < columns)
    return reduce(and_, conditions)


def _at_columns(bias: Tensor, columns: Tensor, total: Dim) -> Tensor:
    """The part of a bias over all positions that belongs to the rows of a windowed cache."""
    require_rank(bias, 4, "attention_bias")
    batch, _, _, used = columns.shape
    bias = tensors.broadcast_to(bias, [batch, *bias.shape[1:3], total])

    def element(entry: Dim, head: Dim, row: Dim, key: Dim) -> Scalar:
        column, zero = columns[entry, 0, 0, key].index(), Scalar.literal(0, bias.dtype)
        is_given = scalars.within([column], [total])
        return scalars.guarded(is_given, lambda: bias[entry, head, row, column], zero)

    return tensors.compute([*bias.shape[:3], used], element)
