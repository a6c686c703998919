"""Chooses among the rewrites of integer contractions, by the matrix instructions of a target."""

from __future__ import annotations

from onnxcc.backends.common import int8x4
from onnxcc.backends.common.channels import contiguous_k, has_few_channels
from onnxcc.backends.common.int16x2 import use_int16x2
from onnxcc.backends.cpu.winograd import use_integer_winograd
from onnxcc.backends.targets.processors import Target
from onnxcc.dialects import dims, graph
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.functions import DOTS

PAIRS = "dot2"
"""The term that pays even without an instruction, since it halves the operands' bytes."""
SMALL_SIDE = 20
"""Up to this size, reading Winograd's eightfold weights takes longer than multiplying bytes."""


class IntegerRewrites:
    """In a portable library, the graph suits the best ISA variant, and the others expand it."""

    def __init__(self, target: Target) -> None:
        rows = [row for each in (target, *target.isa_variants) for row in each.instructions]
        # A term with a limit is worth naming only if some instruction has that limit.
        native = {
            term
            for term, dot in DOTS.items()
            if any(term in row.terms and row.rhs_limit == dot.rhs_limit for row in rows)
        }
        self.dots = {term: dot for term, dot in DOTS.items() if term in {*native, PAIRS}}
        self.has_pairs = PAIRS in native
        self.has_full_bytes = any(x.count == 4 and not x.rhs_limit for x in self.dots.values())
        """Whether bytes multiply at least twice as fast as pairs, which repays an extra pass."""

    def fills_words(self, op: graph.ContractionOp) -> bool:
        """Whether K is whole words of some dot product, without which integers gain nothing."""
        return contiguous_k(op) % 2 == 0 or self._lacks_one_channel(op)

    def _lacks_one_channel(self, op: graph.ContractionOp) -> bool:
        count = max(dot.count for dot in self.dots.values())
        is_image = isinstance(op, graph.ConvOp) and has_few_channels(op)
        return is_image and contiguous_k(op) != 1 and contiguous_k(op) % count == count - 1

    def add_channel(self, op: graph.ConvOp) -> Tensor | None:
        """Make the pixels of a colour image whole words."""
        if not _multiplies_int32(op) or not self._lacks_one_channel(op):
            return None
        byte_types = (dot.lhs for dot in self.dots.values() if dot.count == 4)
        return int8x4.add_channel(op, next(byte_types, DType.U8))

    def use_winograd(self, op: graph.ConvOp) -> Tensor | None:
        """Winograd's algorithm multiplies pairs, which lose to bytes if only those are native."""
        is_small = any(dims.surely_le(size, SMALL_SIDE) for size in op.shape[1:3])
        if self.has_full_bytes and (is_small or not self.has_pairs):
            return None
        return use_integer_winograd(op)

    def use_dot_products(self, op: graph.ContractionOp) -> Tensor | None:
        """A contraction of int32 values -> one on words of the narrowest type that is exact."""
        if not _multiplies_int32(op) or (k := contiguous_k(op)) == 0:
            return None
        rewritten = (
            use_int16x2(op, term)
            if dot.count == 2
            else int8x4.use_int8x4(op, term, allows_passes=self.has_full_bytes)
            for term, dot in self.dots.items()
            if k % dot.count == 0
        )
        return next((each for each in rewritten if each is not None), None)


def _multiplies_int32(op: graph.ContractionOp) -> bool:
    return op.dtype is DType.I32 and op.term == "mul"
