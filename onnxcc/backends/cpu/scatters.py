"""The schedule for a nest whose every iteration makes a series of stores, in order.

Where the nest's last axis runs along memory, a piece of it goes through the series together, so
that rows are read and written whole.
"""

from __future__ import annotations

from xdsl.traits import Pure

from onnxcc.backends.common.accesses import Analysis, cost, has_uniform_loops
from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.backends.cpu.loops import grain, items
from onnxcc.dialects import dims, loop, scalar
from onnxcc.dialects.builders.kernels import for_range, opaque
from onnxcc.dialects.dims import Dim, Variable
from onnxcc.lowering.provider import Work

PIECE = 128


def match_series(nest: loop.NestOp) -> scalar.ForOp | None:
    """The loop that is all that the nest does, if it carries no values."""
    match [op for op in nest.body.block.ops if not op.has_trait(Pure)]:
        case [scalar.ForOp() as series] if not series.results and nest.body.block.args:
            return series if has_uniform_loops(nest) else None
    return None


def schedule_series(nest: loop.NestOp, series: scalar.ForOp, body: BodyBuilder) -> Work:
    analysis, block = body.analysis, nest.body.block
    (*outer, length), last = analysis.merged_extents(nest), analysis.axes(nest)[-1]
    piece = PIECE if analysis.contiguous_accesses(series, last) > 0 else 1
    width = body.target.lanes() if piece > 1 and _stores_rows(series, last, analysis) else 1
    counts = [*outer, dims.ceildiv(length, piece)]

    def one_step(step: Dim, *index: Dim) -> None:
        body.bind(block, index)
        for op in block.ops:
            if op is series:
                body.run(series.body.block, step)
            else:
                body.step(op)

    with items(body.frame, counts) as (*index, number):
        count = 1 if piece == 1 else opaque(dims.clamp(length - number * piece, 0, piece))
        with for_range(0, series.extents.data[0]) as step:
            body.vector_loop(count, width, lambda i: one_step(step, *index, number * piece + i))
    item_cost = cost([series]) * dims.minimum(length, piece)
    return Work(dims.product(counts), grain(item_cost), body.scratch.bytes)


def _stores_rows(series: scalar.ForOp, axis: Variable, analysis: Analysis) -> bool:
    """Whether the positions from data are the same all along `axis`. Else vectors only cost."""
    stores = (op for op in series.walk() if isinstance(op, loop.StoreOp))
    variables = {value for op in stores for value in op.variables} - {axis.value}
    return not any(axis in analysis.dependencies(value) for value in variables)
