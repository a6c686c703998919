"""Ragged batches: sequences that lie end to end, as servers with continuous batching feed them."""

from __future__ import annotations

from dataclasses import dataclass

from onnxcc.dialects import dims
from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.arithmetic import equal, minimum
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.shapes import as_size, require
from onnxcc.dialects.builders.tensors import Tensor, narrow, replaced
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.heads import require_rank


@dataclass(frozen=True)
class Ragged:
    """Converts between [token, ...] and [batch, position, ...], which is padded with zeros."""

    starts: Tensor
    lengths: Tensor
    longest: Dim
    total: Dim

    @staticmethod
    def of(offsets: Tensor, total: Dim) -> Ragged:
        """`offsets` has the start of each sequence, and then the end of the last."""
        require_rank(offsets, 1, "the offsets of the sequences")
        require(dims.le(2, offsets.size), "there must be at least one sequence")
        offsets, batch = offsets.cast(DType.I64), as_size(offsets.size - 1)

        def length(entry: Dim) -> Scalar:
            start, end = offsets[entry], offsets[entry + 1]
            fits = equal(offsets[0], 0) & equal(offsets[batch], total) & (start <= end)
            scalars.check(fits, "the offsets of the sequences must rise from 0 to {}", total)
            return end - start

        lengths = tensors.compute([batch], length)
        longest = tensors.bind(tensors.reduce("max", lengths, [0]), signed=False)
        return Ragged(narrow(offsets, 0, 0, batch), lengths, longest, total)

    def padded(self, x: Tensor) -> Tensor:
        x = tensors.with_shape(x, replaced(x.shape, 0, self.total))

        def element(entry: Dim, position: Dim, *rest: Dim) -> Scalar:
            return scalars.guarded(
                self.lengths[entry] > position,
                lambda: x[self.starts[entry].index() + position, *rest],
                Scalar.literal(0, x.dtype),
            )

        return tensors.compute(replaced(x.shape, 0, self.starts.size, self.longest), element)

    def packed(self, x: Tensor) -> Tensor:
        has_begun = self.starts <= tensors.unsqueeze(tensors.iota(self.total), 1)
        owners = tensors.reduce("add", has_begun.cast(DType.I64), [1]) - 1

        def element(token: Dim, *rest: Dim) -> Scalar:
            entry = owners[token, 0].index()
            return x[entry, token - self.starts[entry].index(), *rest]

        return tensors.compute([self.total, *x.shape[2:]], element)


def last_positions(history: Tensor, lengths: Tensor, count: Dim) -> Tensor:
    """The last `count` positions of each history, which has `count` old ones and `lengths` new."""

    def element(entry: Dim, position: Dim, *rest: Dim) -> Scalar:
        return history[entry, lengths[entry].index() + position, *rest]

    return tensors.compute(replaced(history.shape, 1, count), element)


def captured(
    x: Tensor, lengths: Tensor, counts: Tensor | None, capacity: int, fill: int = 0
) -> Tensor:
    """The first `counts` positions of each sequence, for a speculative decoder to replay."""
    if capacity < 0 or (counts is None) != (capacity == 0):
        raise CompileError("it takes capture_count exactly if state_update_capacity is positive")
    if counts is not None:
        lengths = minimum(lengths, tensors.with_shape(counts, lengths.shape).cast(DType.I64))

    def element(entry: Dim, position: Dim, *rest: Dim) -> Scalar:
        is_kept, unused = lengths[entry] > position, Scalar.literal(fill, x.dtype)
        return scalars.guarded(is_kept, lambda: x[entry, position, *rest], unused)

    return tensors.compute(replaced(x.shape, 1, capacity), element)
