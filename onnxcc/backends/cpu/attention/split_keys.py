"""Split-K for attention: threads share the keys when there are few queries, as in flash decoding.

Each part of the keys leaves its accumulators, its highest score and its total in a workspace, and a
second kernel merges the parts. The sizes alone decide the parts, so threads change no bit.
"""

from __future__ import annotations

from onnxcc.backends.cpu.attention.softmax import normalized, rescaling
from onnxcc.dialects import dims
from onnxcc.dialects.builders import scalars
from onnxcc.dialects.builders.insertion import building, located
from onnxcc.dialects.builders.scalars import Scalar, load, reduce_over
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.expansion import Inliner
from onnxcc.dialects.structured import AttentionOp

MOST_ROWS = 16
"""With more, as in prefill, the blocks of rows give the threads enough to share."""


def is_split(op: AttentionOp, keys_per_part: int) -> Dim:
    if not keys_per_part:
        return 0
    return dims.le(op.rows, MOST_ROWS) * dims.lt(keys_per_part, op.sizes("key")[0])


def split_keys(op: AttentionOp, keys_per_part: int) -> None:
    """Give `op` its workspace [*batch, part, row, n + 2], and add the kernel that merges it."""
    assert op.parent is not None
    (columns, keys), batch = op.sizes("n", "key"), op.sizes("batch")
    parts, rows = dims.ceildiv(keys, keys_per_part), is_split(op, keys_per_part) * op.rows
    with building(op.parent, before=op):
        partials = scalars.allocate(op.dtype, [*batch, parts, rows, columns + 2])
    op.operands = [partials]
    inliner = Inliner(op)
    with (
        building(op.parent, before=op.next_op),
        located(op.location),
        scalars.nest([*batch, rows, columns]) as (*outer, row, column),
    ):

        def of_part(part: Dim, field: Dim) -> Scalar:
            return load(partials, (*outer, part, row, field))

        def merged(field: Dim) -> Scalar:
            return reduce_over(
                "add",
                [parts],
                lambda i: of_part(i, field) * rescaling(of_part(i, columns), highest),
            )

        highest = reduce_over("max", [parts], lambda i: of_part(i, columns))
        index = op.index(batch=outer, m=dims.delinearize(row, op.sizes("m")), n=[column])
        result = normalized(
            op,
            merged(column),
            merged(columns + 1),
            lambda p: inliner.inline(op.probability, index, p)[0],
        )
        inliner.inline(op.epilogue, index, result)
