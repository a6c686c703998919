"""The schedule for scatters: each iteration of the nest makes a series of stores, in order.

Where the nest's last axis runs along memory, a piece of it goes through the series together, so
that rows are read and written whole.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from xdsl.traits import Pure

from onnxcc.backends.common.accesses import Analysis, cost, has_uniform_loops
from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.backends.common.schedules import OtherKind, Schedule, Subject
from onnxcc.backends.cpu.loops import grain, items, shared_piece
from onnxcc.dialects import dims, loop, scalar
from onnxcc.dialects.builders.kernels import for_range, opaque
from onnxcc.dialects.dims import Dim, Variable
from onnxcc.lowering.provider import Frame, Unsuitable, Work

PIECE = 1024
LINE = 16
"""Threads that share a row take at least a cache line of it each."""


@dataclass(frozen=True)
class Scatter(Schedule):
    name = "cpu.scatter"

    piece: int
    """The most steps of the last axis that go through the series together."""
    vectors: int
    """1 to vectorise the piece, and 0 not to."""

    @classmethod
    def default(cls, subject: Subject) -> Self:
        series, analysis = _series_of(subject.op), subject.analysis
        last = analysis.axes(subject.nest)[-1]
        if analysis.contiguous_accesses(series, last) <= 0:
            return cls(piece=1, vectors=0)
        return cls(PIECE, vectors=int(_stores_rows(series, last, analysis)))

    def check(self, subject: Subject) -> None:
        self.require("piece", range(1, 65537))
        self.require("vectors", (0, 1) if self.piece > 1 else (0,))

    def build(self, subject: Subject, frame: Frame) -> Work:
        width = subject.target.lanes() if self.vectors else 1
        return _build_series(subject.nest, subject.builder(frame), self.piece, width)


def _series_of(nest: loop.KernelOp) -> scalar.ForOp:
    """The loop that is all that the nest does. It must carry no values."""
    if isinstance(nest, loop.NestOp):
        match [op for op in nest.body.block.ops if not op.has_trait(Pure)]:
            case [scalar.ForOp() as series] if not series.results:
                if not nest.body.block.args:
                    raise Unsuitable("its stores have no independent axis")
                if not has_uniform_loops(nest):
                    raise Unsuitable("its inner loops vary in length")
                return series
    raise OtherKind("it is no series of stores")


def _build_series(nest: loop.NestOp, body: BodyBuilder, limit: int, width: int) -> Work:
    series, block = _series_of(nest), nest.body.block
    *outer, length = body.analysis.merged_extents(nest)
    piece = shared_piece(length, dims.product(outer), limit, LINE)
    counts = [*outer, dims.ceildiv(length, piece)]

    def one_step(step: Dim, *index: Dim) -> None:
        body.bind(block, index)
        for op in block.ops:
            if op is series:
                body.run(series.body.block, step)
            else:
                body.step(op)

    with items(body.frame, counts) as (*index, number):
        first = opaque(number * opaque(piece))
        count = 1 if piece == 1 else opaque(dims.clamp(length - first, 0, piece))
        with for_range(0, series.extents.data[0]) as step:
            body.vector_loop(count, width, lambda i: one_step(step, *index, first + i))
    item_cost = cost([series]) * dims.minimum(length, piece)
    return Work(dims.product(counts), grain(item_cost), body.scratch.bytes)


def _stores_rows(series: scalar.ForOp, axis: Variable, analysis: Analysis) -> bool:
    """Whether the stores' indices from data do not vary along `axis`, so that vectors pay."""
    stores = (op for op in series.walk() if isinstance(op, loop.StoreOp))
    variables = {value for op in stores for value in op.variables} - {axis.value}
    return not any(axis in analysis.dependencies(value) for value in variables)
