"""Nucleus (top-p) sampling. A seed gives the same numbers as in ONNX Runtime on Linux."""

from __future__ import annotations

from dataclasses import dataclass

from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.arithmetic import maximum, minimum, remainder, select
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.tensors import Tensor, narrow
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.frontend.ops.indexing import gather_elements

MULTIPLIER, MODULUS = 16807, 2**31 - 1  # Park and Miller's minimal standard generator


@dataclass(frozen=True)
class Nucleus:
    """Draws among the likeliest tokens, whose probabilities together reach `top_p`."""

    top_p: float
    least: int
    """The fewest tokens that are kept, whatever `top_p` is."""
    filter_value: float
    seed: Dim

    def draw(self, scores: Tensor, step: Dim) -> Tensor:
        """A column with a token for each row of `scores`."""
        rows, vocabulary = scores.shape
        kept = self._filtered(scores).cast(DType.F64)
        cumulative = tensors.scan("add", tensors.softmax(kept, [1]), 1)
        uniform = tensors.compute([rows, 1], lambda row, _: self._uniform(step * rows + row))
        passed = cumulative <= uniform * narrow(cumulative, 1, vocabulary - 1, 1)
        return minimum(tensors.reduce("add", passed.cast(DType.I64), [1]), vocabulary - 1)

    def _filtered(self, scores: Tensor) -> Tensor:
        vocabulary, order = scores.shape[1], tensors.argsort(scores)
        ascending = gather_elements(scores, order, axis=1)
        is_tail = tensors.scan("add", tensors.softmax(ascending, [1]), 1) <= 1 - self.top_p
        is_tail &= tensors.iota(vocabulary) < vocabulary - max(self.least, 1)
        return tensors.scatter(scores, [0, order], select(is_tail, self.filter_value, ascending))

    def _uniform(self, number: Dim) -> Scalar:
        """The generator's `number`th double, from two states. Squaring jumps ahead to them."""

        def square(bit: Dim, state: Scalar, factor: Scalar) -> list[Scalar]:
            is_set = (scalars.integer(2 * number + 1) >> bit) & 1 > 0
            advanced = select(is_set, remainder(state * factor, MODULUS), state)
            return [advanced, remainder(factor * factor, MODULUS)]

        start = maximum(remainder(scalars.integer(self.seed), MODULUS), 1)
        low, _ = scalars.repeat(63, [start, scalars.integer(MULTIPLIER)], square)
        high, span = remainder(low * MULTIPLIER, MODULUS), MODULUS - 1
        return ((high - 1) * span + (low - 1)).cast(DType.F64) / span**2
