"""Fetches single elements at indices from data, which are seldom negative.

One unsigned comparison shows that an index is in range and needs no wrapping. The full check and
the wrapping lie behind that branch.
"""

from __future__ import annotations

from collections.abc import Callable

from xdsl.ir import Operation, SSAValue

from onnxcc.backends.common.accesses import Analysis, operands_of
from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.backends.common.bounds import as_index
from onnxcc.dialects import scalar
from onnxcc.dialects.builders.kernels import Cell, for_range, opaque, when
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType

UNROLL = 4
"""A loop of one element is bound by fetching its instructions, and so by where they lie."""


class GatheringBuilder(BodyBuilder):
    """Builds scalar code only, and the ops of a block in their order."""

    _wrapped: Operation | None = None
    """The op whose result the last check has already given."""

    def step(self, op: Operation) -> None:
        if op is self._wrapped:
            return
        if not isinstance(op, scalar.CheckOp) or not (found := _wrapping(op, self.analysis)):
            super().step(op)
            return
        self._wrapped, position, size = found[0], *map(self.value, found[1:])
        place = Cell.holding(position)
        with when(position.cast(DType.U64) >= size.cast(DType.U64), is_rare=True):
            super().step(op)
            place.set(position + size)
        self.values[found[0].result] = place.get()

    def unrolled_loop(self, count: Dim, body: Callable[[Dim], object]) -> None:
        whole = opaque(count // UNROLL) * UNROLL
        with for_range(0, whole, UNROLL) as first:
            for offset in range(UNROLL):
                body(first + offset)
        with for_range(whole, count) as step:
            body(step)


def _wrapping(
    check: scalar.CheckOp, analysis: Analysis
) -> tuple[scalar.ApplyOp, SSAValue, SSAValue] | None:
    """For a check of `-size <= i < size`: a later `i + size if i < 0 else i`, and i and size."""
    if not (tests := operands_of(check.condition, "and")):
        return None
    low, high = operands_of(tests[0], "le"), operands_of(tests[1], "lt")
    if not low or not high or low[1] is not high[0]:
        return None
    position, size = high
    if (limit := as_index(size, analysis)) is None or as_index(low[0], analysis) != -limit:
        return None
    for op in (use.operation for use in position.uses):
        if isinstance(op, scalar.ApplyOp) and (choice := operands_of(op.result, "select")):
            sign = operands_of(choice[0], "lt")
            if (
                sign[:1] == choice[2:] == (position,)
                and as_index(sign[1], analysis) == 0
                and operands_of(choice[1], "add") == high
                and op.parent is check.parent
                and check.is_before_in_block(op)
            ):
                return op, position, size
    return None
