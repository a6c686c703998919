"""Splits the scan of a few long rows, so that all blocks share it."""

from __future__ import annotations

from onnxcc.dialects import dims, graph
from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.arithmetic import apply
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.builders.tensors import Tensor, replaced
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.functions import identity

CHUNK, SHORTEST_ROW = 512, 8192
MANY_ROWS = 128
"""With a block for each, so many rows fill a GPU as they are."""


def split_scan(op: graph.ScanOp) -> Tensor | None:
    """Scan each chunk, scan the chunks' totals, and combine each element with the total before."""
    x, axis, combiner = Tensor(op.input), op.axis.data, op.combiner.data
    length, rows = x.shape[axis], dims.product(replaced(x.shape, axis))
    if not dims.surely_le(SHORTEST_ROW, length) or dims.surely_le(MANY_ROWS, rows):
        return None

    def nothing() -> Scalar:
        return Scalar.literal(identity(combiner, x.dtype), x.dtype)

    def padded(*index: Dim) -> Scalar:
        position = index[axis] * CHUNK + index[axis + 1]
        place = *index[:axis], position, *index[axis + 2 :]
        return scalars.guarded(scalars.within([position], [length]), lambda: x[place], nothing())

    def combined(*index: Dim) -> Scalar:
        chunk, step = index[axis] // CHUNK, index[axis] % CHUNK
        before = scalars.guarded(
            integer(chunk) > 0, lambda: totals[replaced(index, axis, chunk - 1, 0)], nothing()
        )
        return apply(combiner, before, local[replaced(index, axis, chunk, step)])

    chunks = tensors.compute(replaced(x.shape, axis, dims.ceildiv(length, CHUNK), CHUNK), padded)
    local = tensors.scan(combiner, chunks, axis + 1)
    totals = tensors.scan(combiner, tensors.narrow(local, axis + 1, CHUNK - 1, 1), axis)
    return tensors.compute(x.shape, combined)
