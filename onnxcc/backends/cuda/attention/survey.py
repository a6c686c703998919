"""Finds for each query the span of keys that its mask leaves in sight, before attention runs.

The heads share that work, so a block of rows has only to read where its keys start and end. As on
the CPU, the score region is evaluated at the bounds of the dot products. So any mask is served, and
a key is skipped only if its probability is exactly 0 and no operand holds a NaN or an infinity.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

from xdsl.ir import Region, SSAValue

from onnxcc.backends.common.attention import softmax, split_keys
from onnxcc.dialects import dims, scalar
from onnxcc.dialects.attributes import shape_of
from onnxcc.dialects.builders import scalars
from onnxcc.dialects.builders.arithmetic import equal, minimum, select
from onnxcc.dialects.builders.insertion import building, located
from onnxcc.dialects.builders.scalars import Scalar, integer, load, reduce_over, store
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.expansion import Inliner
from onnxcc.dialects.structured import AttentionOp

START, END, UNMASKED_END = FIELDS = range(3)
"""A row's record. From `START` up to `UNMASKED_END`, the masks change no score."""
CHUNK_KEYS = 128
FEWEST_SHARING_HEADS = 4
"""With fewer for each row of the mask, the survey would cost more than it saves."""


def neutral_masks(op: AttentionOp) -> dict[SSAValue, float]:
    """The score region's biases and conditions, each with the value at which it does nothing."""
    *_, key, product = op.score.block.args
    from_key: set[SSAValue] = {key}
    from_product: set[SSAValue] = {product}
    masks: dict[SSAValue, float] = {}
    for step in op.score.block.ops:
        operands = {operand for inner in step.walk() for operand in inner.operands}
        for known in (from_key, from_product):
            known.update(step.results if operands & known else ())
        if not isinstance(step, scalar.ApplyOp) or step.result not in from_product:
            continue
        for mask in (x for x in step.inputs if x in from_key and x not in from_product):
            if step.function.data == "add":
                masks[mask] = -0.0  # LLVM drops this addition, and keeps that of 0.0
            elif step.function.data == "select" and mask is step.inputs[0]:
                masks[mask] = step.inputs[1] in from_product
    return masks


def _mask_shape(op: AttentionOp) -> Shape:
    """The batch and m axes, with extent 1 for those that the score region ignores."""
    pairs = zip(op.sizes("batch", "m"), op.score.block.args, strict=False)
    return tuple(1 if axis.first_use is None else size for size, axis in pairs)


def is_surveyed(op: AttentionOp, fewest_scores: int) -> Dim:
    if not fewest_scores or not softmax.can_hide_keys(op):
        return 0
    rows, [keys] = dims.product(op.sizes("batch", "m")), op.sizes("key")
    pairs = zip(op.sizes("batch", "m"), _mask_shape(op), strict=True)
    sharing = dims.product(size for size, own in pairs if own == 1)
    is_large = dims.le(fewest_scores, rows * keys) * dims.lt(split_keys.MOST_ROWS, op.rows)
    return is_large * dims.le(FEWEST_SHARING_HEADS, sharing)


def add_survey(op: AttentionOp, fewest_scores: int) -> None:
    """Give `op` its workspace [1, *batch, *m, field], which is empty in runs without a survey."""
    assert op.parent is not None
    if (runs := is_surveyed(op, fewest_scores)) == 0:
        return
    with building(op.parent, before=op), located(op.location):
        magnitudes = _measure_operands(op, runs)
        spans = scalars.allocate(DType.I64, [runs, *_mask_shape(op), len(FIELDS)])
        with scalars.nest([runs, *_mask_shape(op)]) as (run, *row):
            for field, key in enumerate(_span(op, row, _reach(op, magnitudes))):
                store(key, spans, [run, *row, field])
    op.operands = [*op.operands, spans]


def _measure_operands(op: AttentionOp, runs: Dim) -> SSAValue:
    """The largest query and key of each chunk. The latter is NaN unless the values are finite."""
    inliner, [keys], batch = Inliner(op), op.sizes("key"), op.sizes("batch")
    chunks = dims.ceildiv(keys, CHUNK_KEYS)
    heads, height = runs * dims.product(batch), dims.ceildiv(op.rows, dims.maximum(chunks, 1))
    magnitudes = scalars.allocate(op.dtype, [2, heads, chunks])
    with scalars.nest([heads, chunks]) as (head, chunk):

        def largest(region: Region, kind: str, count: Dim, row: Callable[[Dim], Shape]) -> Scalar:
            def element(i: Dim, column: Dim) -> Scalar:
                axes = {"m" if region is op.query else "key": row(i), kind: [column]}
                index = op.index(batch=dims.delinearize(head, batch), **axes)
                return abs(inliner.inline(region, index)[0])

            return reduce_over("max", [count, *op.sizes(kind)], element)

        def query(i: Dim) -> Shape:
            return dims.delinearize(dims.minimum(chunk * height + i, op.rows - 1), op.sizes("m"))

        def key(i: Dim) -> Shape:
            return (dims.minimum(chunk * CHUNK_KEYS + i, keys - 1),)

        store(largest(op.query, "depth", height, query), magnitudes, [0, head, chunk])
        poison = largest(op.value, "n", CHUNK_KEYS, key) * 0
        store(largest(op.key, "depth", CHUNK_KEYS, key) + poison, magnitudes, [1, head, chunk])
    return magnitudes


def _reach(op: AttentionOp, magnitudes: SSAValue) -> Scalar:
    """A bound on all dot products. It is doubled, to cover rounding."""

    def largest(operand: int) -> Scalar:
        chunks = shape_of(magnitudes)[1:]
        return reduce_over("max", chunks, lambda *index: load(magnitudes, [operand, *index]))

    return largest(0) * largest(1) * (2 * op.sizes("depth")[0])


def _span(op: AttentionOp, row: Sequence[Dim], reach: Scalar) -> list[Scalar]:
    inliner, [keys] = Inliner(op), op.sizes("key")

    def score(key: Dim, product: Scalar) -> Scalar:
        return inliner.inline(op.score, (*row, 0, key, 0), product)[0]

    def is_hidden(key: Dim) -> Scalar:
        low, high = (softmax.is_negligible(score(key, end), peak) for end in (-reach, reach))
        return low & high & (reach < math.inf)

    def is_unmasked(key: Dim) -> Scalar:
        score(key, reach)
        tests = (equal(inliner.scalar(mask), x) for mask, x in neutral_masks(op).items())
        return functools.reduce(operator.and_, tests, Scalar.literal(True, DType.BOOL))

    def first_unless(test: Callable[[Dim], Scalar]) -> Scalar:
        return reduce_over("min", [keys], lambda key: select(test(key), keys, integer(key)))

    peak = reduce_over("max", [keys], lambda key: minimum(score(key, -reach), score(key, reach)))
    start = first_unless(is_hidden)
    end = reduce_over("max", [keys], lambda key: select(is_hidden(key), 0, integer(key + 1)))
    return [start, end, first_unless(lambda key: (integer(key) < start) | is_unmasked(key))]
