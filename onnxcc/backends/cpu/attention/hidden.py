"""Finds the blocks of keys that a causal mask, a window or padding hides, so that they are skipped.

It evaluates the score region at the bounds of the dot products. So it needs no name for the mask,
which may be computed from positions or be an input.
"""

from __future__ import annotations

import math
import operator

import numpy as np
from xdsl.ir import Region

from onnxcc.backends.cpu.attention import softmax, split_keys
from onnxcc.backends.cpu.attention.blocks import Blocks, Item
from onnxcc.backends.cpu.gemm import Share
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.arithmetic import equal, maximum, select
from onnxcc.dialects.builders.kernels import Cell, for_range, opaque, when
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType


def is_hidden(blocks: Blocks, item: Item, keys: Share, assumed: Scalar) -> Scalar:
    """Whether no score of the block can come near its row's highest, and every value is finite.

    Two corners are tried first. Under a causal mask or a window, one is in sight if any key is.
    """
    margin = math.log(np.finfo(blocks.op.dtype.numpy).smallest_subnormal) - 8
    verdict = Cell.holding(integer(item.rows.count) > split_keys.MOST_ROWS)

    def is_negligible(row: Dim, key: Dim, product: Scalar) -> Scalar:
        [score] = blocks.run(blocks.op.score, item, row, product, key=keys.start + key)
        peak = softmax.higher(assumed, blocks.highest.load([row], None))
        return (score - peak < margin) | equal(score, -math.inf)

    with when(verdict.get()), for_range(0, 2) as corner:
        row, key = corner * (item.rows.count - 1), (1 - corner) * (keys.count - 1)
        verdict.set(verdict.get() & is_negligible(opaque(row), opaque(key), blocks.number(0)))
    with when(verdict.get()):
        largest_key = _magnitude(blocks, blocks.op.key, "depth", item, keys)
        verdict.set(_magnitude(blocks, blocks.op.value, "n", item, keys) < math.inf)
        hidden_lanes = Cell.holding(Scalar.literal(True, DType.BOOL), blocks.lanes)
        with for_range(0, item.rows.count) as row:
            norm = Cell.holding(blocks.number(0), blocks.lanes)
            load = lambda d: abs(blocks.queries.load([row, d], blocks.body.lanes))  # noqa: E731
            blocks.folded(blocks.depth, operator.add, norm, load)
            bound = 2 * largest_key * kernels.combine_lanes(norm.get(), operator.add)
            blocks.folded(
                keys.count,
                operator.and_,
                hidden_lanes,
                lambda key: is_negligible(row, key, bound) & is_negligible(row, key, -bound),
            )
        verdict.set(verdict.get() & ~kernels.any_lane(~hidden_lanes.get()))
    return verdict.get()


def _magnitude(blocks: Blocks, region: Region, kind: str, item: Item, keys: Share) -> Scalar:
    """The largest among the block's keys or values, or NaN."""
    largest = Cell.holding(blocks.number(0), blocks.lanes)

    def visit(key: Dim, other: Dim, element: Scalar) -> None:
        mask = blocks.body.lanes.mask if blocks.body.lanes else None
        size = abs(element) if mask is None else select(mask, abs(element), 0)
        largest.set(maximum(largest.get(), size))

    blocks.visit(region, kind, item, keys, visit)
    return kernels.combine_lanes(largest.get(), maximum)
