"""Split-K for attention: threads share the keys when there are few queries, as in flash decoding.

Each part of the keys leaves its accumulators, its highest score and its total in a workspace, and a
second kernel merges the parts. The sizes alone decide the parts, so threads change no bit.
"""

from __future__ import annotations

from collections.abc import Sequence

from onnxcc.backends.common.attention.softmax import normalized, rescaling
from onnxcc.dialects import dims
from onnxcc.dialects.builders import scalars
from onnxcc.dialects.builders.insertion import building, located
from onnxcc.dialects.builders.scalars import Scalar, load, reduce_over
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.expansion import Inliner
from onnxcc.dialects.loop import NestOp
from onnxcc.dialects.schedules import Variant
from onnxcc.dialects.structured import AttentionOp
from onnxcc.lowering.provider import Unsuitable

MOST_ROWS = 16
"""With more, as in prefill, the blocks of rows give the threads enough to share."""


def has_cache(op: AttentionOp) -> bool:
    """With a key for each query there is no cache, and few rows are little work anyway."""
    return dims.hinted(op.sizes("key")[0]) not in map(dims.hinted, op.sizes("m"))


def is_split(op: AttentionOp, keys_per_part: int) -> Dim:
    if not keys_per_part:
        return 0
    return dims.le(op.rows, MOST_ROWS) * dims.lt(keys_per_part, op.sizes("key")[0])


def common_split(op: AttentionOp, variants: Sequence[Variant]) -> int:
    """The keys per part, or 0 if no run splits them. All variants share one merging kernel."""
    sizes = {int(dict(variant.parameters).get("keys_per_part", 0)) for variant in variants}
    sizes = {0 if is_split(op, size) == 0 else size for size in sizes}
    if len(sizes) > 1:
        raise Unsuitable("its variants must have one keys_per_part, which is 0 for one without it")
    return max(sizes, default=0)


def split_keys(op: AttentionOp, keys_per_part: int, most_parts: Dim | None = None) -> NestOp:
    """Give `op` its workspace [*batch, part, row, n + 2], and add the kernel that merges it."""
    assert op.parent is not None
    (columns, keys), batch = op.sizes("n", "key"), op.sizes("batch")
    parts, rows = dims.ceildiv(keys, keys_per_part), is_split(op, keys_per_part) * op.rows
    parts = parts if most_parts is None else dims.minimum(parts, most_parts)
    with building(op.parent, before=op):
        partials = scalars.allocate(op.dtype, [*batch, parts, rows, columns + 2])
    op.operands = [*op.operands, partials]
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
    assert isinstance(op.next_op, NestOp)
    return op.next_op
