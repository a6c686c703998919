"""Finds the blocks of keys that a causal mask, a window or padding hides, so that they are skipped.

It evaluates the score region at the bounds of the dot products. So it needs no name for the mask,
which may be computed from positions or be an input.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from xdsl.ir import Region

from onnxcc.backends.common.attention import softmax, split_keys
from onnxcc.backends.cpu.attention.blocks import Blocks, Item
from onnxcc.backends.cpu.gemm import Share
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.arithmetic import maximum, select
from onnxcc.dialects.builders.kernels import Cell, for_range, opaque, when
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType


def query_bound(blocks: Blocks, item: Item) -> Scalar:
    """A bound on the item's dot products, for keys of magnitude 1."""
    largest = _Magnitude(blocks)
    with for_range(0, item.rows.count) as row:
        blocks.along(
            blocks.depth, lambda d: largest.add(blocks.queries.load([row, d], blocks.body.lanes))
        )
    return largest.get() * (2 * blocks.depth)  # twice, to cover rounding


def is_hidden(blocks: Blocks, item: Item, keys: Share, reach: Scalar, assumed: Scalar) -> Scalar:
    """Whether no score of the block can come near its row's highest, and every value is finite.

    `reach` is the item's `query_bound`. Two corners are tried first: under a causal mask or a wide
    window, one of them is in sight if any key is.
    """
    verdict = Cell.holding(integer(item.rows.count) > split_keys.MOST_ROWS)

    def negligibility(row: Dim) -> Callable[[Dim, Scalar], Scalar]:
        peak = softmax.higher(assumed, blocks.highest.load([row], None))

        def is_negligible(key: Dim, product: Scalar) -> Scalar:
            [score] = blocks.run(blocks.op.score, item, row, product, key=keys.start + key)
            return softmax.is_negligible(score, peak)

        return is_negligible

    with when(verdict.get()), for_range(0, 2) as corner:
        row, key = corner * (item.rows.count - 1), (1 - corner) * (keys.count - 1)
        verdict.set(verdict.get() & negligibility(opaque(row))(opaque(key), blocks.number(0)))
    with when(verdict.get()):
        bound = reach * _magnitude(blocks, blocks.op.key, "depth", item, keys)
        is_finite = _magnitude(blocks, blocks.op.value, "n", item, keys) < math.inf
        visible = Cell.holding(Scalar.literal(0, DType.I32), blocks.lanes)
        with for_range(0, item.rows.count) as row:
            test = negligibility(row)

            def is_visible(key: Dim) -> Scalar:
                return (~(test(key, bound) & test(key, -bound))).cast(DType.I32)

            blocks.folded(keys.count, operator.or_, visible, is_visible)
        verdict.set(is_finite & ~kernels.any_lane(visible.get() > 0))
    return verdict.get()


class _Magnitude:
    """The largest absolute value so far, or NaN. Comparing bits as integers is the fastest way."""

    def __init__(self, blocks: Blocks) -> None:
        self.body, self.dtype = blocks.body, blocks.op.dtype
        bits = DType.I32 if self.dtype.bytes == 4 else DType.I64
        self.largest = Cell.holding(Scalar.literal(0, bits), blocks.lanes)

    def add(self, elements: Scalar) -> None:
        bits, lanes = abs(elements).bitcast(self.largest.dtype), self.body.lanes
        bits = bits if lanes is None or lanes.mask is None else select(lanes.mask, bits, 0)
        self.largest.set(maximum(self.largest.get(), bits))

    def get(self) -> Scalar:
        return kernels.combine_lanes(self.largest.get(), maximum).bitcast(self.dtype)


def _magnitude(blocks: Blocks, region: Region, kind: str, item: Item, keys: Share) -> Scalar:
    largest = _Magnitude(blocks)
    blocks.visit(region, kind, item, keys, lambda key, other, elements: largest.add(elements))
    return largest.get()
