"""Overlaps the memory traffic of a long row with its arithmetic, as in a softmax.

Such a row is read in one pass, worked on in another and written in a third, so memory and the
arithmetic units would take turns. The middle pass prefetches its result and the next row.
"""

from __future__ import annotations

from collections.abc import Iterator

from onnxcc.backends.common.accesses import (
    TRANSCENDENTAL_COST,
    Access,
    buffer_of,
    cost,
    is_direct,
)
from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.backends.common.memory import CACHE_LINE, Lanes
from onnxcc.dialects import dims, loop, scalar
from onnxcc.dialects.builders.kernels import Pointer
from onnxcc.dialects.builders.scalars import Scalar

SHORT_ROW = 4096
"""The processor's own prefetcher keeps ahead of rows of up to this many elements."""


class PrefetchingBuilder(BodyBuilder):
    def combined(self, op: scalar.ReduceOp, partial: Scalar) -> Scalar:
        if self.lanes and _is_long_and_costly(op):
            for pointer in self._wanted_soon(op, self.lanes):
                for offset in range(0, self.lanes.count, CACHE_LINE // pointer.dtype.bytes):
                    (pointer + offset).prefetch()
        return super().combined(op, partial)

    def _wanted_soon(self, op: scalar.ReduceOp, lanes: Lanes) -> Iterator[Pointer]:
        """What later passes store at this step, and what the first one loads there next time."""
        if (lane := dims.as_atom(lanes.index)) is None or op.parent is None:
            return
        index = [dims.substitute(self.index(axis), {lane: 0}) for axis in op.body.block.args]
        passes = [x for x in op.parent.ops if isinstance(x, scalar.ReduceOp | loop.EachOp)]
        for each in passes:
            is_later = op.is_before_in_block(each)
            if each is op or each.extents != op.extents or not (is_later or each is passes[0]):
                continue
            self.bind(each.body.block, index)
            for access in each.body.block.ops:
                is_wanted = isinstance(access, loop.StoreOp) == is_later
                if isinstance(access, Access) and is_wanted and self._is_row(access, each):
                    buffer = self.buffers[buffer_of(access)]
                    position = dims.linearize(self.resolve(access), buffer.shape)
                    ahead = 0 if is_later else dims.product(op.extents.data)
                    yield buffer.pointer + (position + ahead)

    def _is_row(self, access: Access, within: scalar.ReduceOp | loop.EachOp) -> bool:
        if buffer_of(access) not in self.frame.buffers or not is_direct(access):
            return False
        return dims.stride(self.analysis.address(access), self.analysis.axes(within)[-1]) == 1


def _is_long_and_costly(op: scalar.ReduceOp) -> bool:
    return (
        isinstance(op.parent_op(), loop.NestOp)
        and not op.slots()
        and not dims.surely_le(dims.product(op.extents.data), SHORT_ROW)
        and dims.surely_le(TRANSCENDENTAL_COST, cost(list(op.body.block.ops)))
    )
