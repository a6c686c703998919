"""Chooses Winograd's algorithm for the 3 x 3 convolutions on which it wins.

In F(2, 3), each output is computed from the inputs of its own window alone. In F(4, 3) the rest of
the tile enters too and only cancels, which is exact for integers. Floats get it only on request.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onnxcc.backends.common.channels import contiguous_k
from onnxcc.backends.common.int16x2 import joined_rows, magnitude, words
from onnxcc.dialects import dims, graph, winograd
from onnxcc.dialects.attributes import shape_of
from onnxcc.dialects.builders import contractions, scalars, tensors
from onnxcc.dialects.builders.arithmetic import equal
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.dtypes import Array, DType
from onnxcc.dialects.weights import Weights, derive
from onnxcc.rewrites.continuity import reaches_discontinuity

FEWEST_CHANNELS = 16
"""With fewer, the transforms cost more than the products save."""
SHORTEST_SIDE = 12
"""A smaller image has too few tiles to repay reading the larger weights."""
LARGEST_SAFE_VALUE = 2.0**50
"""If no weight and no window's sum of magnitudes is larger, the transforms cannot overflow."""
OUTLIER_SHARE = 1 / 3
"""An input with this share of its window's magnitudes would swamp the others in the transform."""
SIGNIFICAND_BITS = 24


def suits_winograd(op: graph.ConvOp) -> bool:
    geometry = op.window.data, op.strides.data, op.dilations.data, op.groups.data
    return (
        geometry == ((3, 3), (1, 1), (1, 1), 1)
        and op.term == "mul"
        and not op.is_direct
        and all(dims.surely_le(FEWEST_CHANNELS, shape_of(x)[-1]) for x in op.operands)
        and min(dims.bounds(size)[1] for size in op.shape[1:3]) >= SHORTEST_SIDE
    )


def _float_weights(op: graph.ConvOp) -> Weights | None:
    """The constant float32 weights, if they and the sizes of `op` suit Winograd's algorithm."""
    weights = Tensor(op.weights).weights if op.dtype is DType.F32 and suits_winograd(op) else None
    return weights if weights is not None and weights.all(_is_safe) else None


def _is_safe(weights: Array) -> bool:
    return bool(max(weights.max(), -weights.min()) < LARGEST_SAFE_VALUE)


def use_winograd(op: graph.ConvOp) -> Tensor | None:
    """conv(x, w) -> F(2, 3). A window that holds an outlier is summed directly instead."""
    if (weights := _float_weights(op)) is None or reaches_discontinuity(op.result):
        return None
    if weights.ask(_has_masked_taps) or weights.ask(_has_integer_filter):
        return None
    is_safe, y = _safe_windows(op), _float_winograd(op, weights, 2)

    def element(*index: Dim) -> Scalar:
        arms = lambda: [y[index]], lambda: [_direct_sum(op, *index)]
        return scalars.branch(is_safe[index[:3]], *arms)[0]

    return tensors.compute(op.shape, element)


def approximate_winograd(op: graph.ConvOp) -> Tensor | None:
    """conv(x, w) -> F(4, 3), whose error follows the largest input of each 6 x 6 patch."""
    weights = _float_weights(op)
    return None if weights is None else _float_winograd(op, weights, 4)


def _float_winograd(op: graph.ConvOp, weights: Weights, tile: int) -> Tensor:
    """tiles(patches(x) @ transformed w), with a product for each point of a patch."""
    shape = (tile + 2) ** 2, weights.shape[0] // 9, weights.shape[1]
    filters = derive(_FloatFilters(tile), [weights], weights.dtype, shape)
    rows = _by_point(_patches(op, Tensor(op.input), tile))
    return _tiles(op, contractions.matmul(rows, tensors.holding(filters)), tile)


@dataclass(frozen=True)
class _FloatFilters:
    tile: int

    def __call__(self, weights: Array) -> Array:
        matrix = np.array(winograd.TRANSFORMS[self.tile].filter)
        return DType.F32.convert(_transformed(weights, matrix))


def _has_masked_taps(weights: Array) -> bool:
    """Whether a 3 x 3 kernel has some weights of zero. The inputs under those must not count."""
    if weights.all():
        return False
    is_zero = weights.reshape(9, -1) == 0
    return bool((is_zero.any(axis=0) & ~is_zero.all(axis=0)).any())


def _has_integer_filter(weights: Array) -> bool:
    """Whether a filter is small integers times a power of two, so that direct sums can be exact."""
    totals = np.abs(weights).sum(axis=0, dtype=np.float64)
    exponents, candidates = SIGNIFICAND_BITS - np.frexp(totals)[1], totals > 0
    for rows in np.array_split(weights, 9):
        units = np.ldexp(rows[:, candidates].astype(np.float64), exponents[candidates])
        candidates[candidates] = (units == np.rint(units)).all(axis=0)
    return bool(candidates.any())


def _padded(op: graph.ConvOp, x: Tensor, pixel: Shape, tap: Shape, channel: Dim) -> Scalar:
    """The element of the image `x` under one tap of an output pixel's window."""
    image, *corner = pixel
    place = [at + i - pad for at, i, pad in zip(corner, tap, op.pads.data, strict=True)]
    inside = scalars.within(place, x.shape[1:3])
    return scalars.guarded(inside, lambda: x[image, *place, channel], Scalar.literal(0, x.dtype))


def _safe_windows(op: graph.ConvOp) -> Tensor:
    """For each output pixel: whether its window is free of outliers, infinities and NaN."""
    x = Tensor(op.input)

    def across_window(combiner: str) -> Callable[[Shape], Scalar]:
        def across_channels(*at: Dim) -> Scalar:
            return scalars.reduce_over(combiner, x.shape[3:], lambda c: abs(x[*at[:3], c]))

        by_pixel = tensors.compute((*x.shape[:3], 1), across_channels)
        return lambda pixel: scalars.reduce_over(
            combiner, (3, 3), lambda *tap: _padded(op, by_pixel, pixel, tap, 0)
        )

    totals, peaks = across_window("add"), across_window("max")

    def element(*pixel: Dim) -> Scalar:
        total, peak = totals(pixel), peaks(pixel)
        return (total < LARGEST_SAFE_VALUE) & (equal(total, 0) | (peak < total * OUTLIER_SHARE))

    return tensors.compute(op.shape[:3], element)


def _direct_sum(op: graph.ConvOp, *index: Dim) -> Scalar:
    x, weights = Tensor(op.input), Tensor(op.weights)
    extents = 3, 3, x.shape[-1]

    def term(*tap: Dim) -> Scalar:
        weight = weights[dims.linearize(tap, extents), index[3]]
        return _padded(op, x, index[:3], tap[:2], tap[2]) * weight

    return scalars.reduce_over("add", extents, term)


def use_integer_winograd(op: graph.ConvOp) -> Tensor | None:
    """F(4, 3) on pairs of small integers, exactly. Smaller tiles do not repay the pairs.

    The filters' transform has fractions. Each of its rows is scaled to whole numbers, and the sums
    are scaled back modulo 2**32, where only a power of two cannot be divided out until the end.
    """
    tile = 4
    if op.dtype is not DType.I32 or not suits_winograd(op) or contiguous_k(op) % 2 != 0:
        return None
    if (weights := Tensor(op.weights).weights) is None:
        return None
    transforms = winograd.TRANSFORMS[tile]
    divisors: list[int] = np.kron(*[_denominators(tile)] * 2).tolist()
    power = max(divisor & -divisor for divisor in divisors)

    largest, growth = magnitude(op.input), np.abs(transforms.patch).sum(axis=1).max() ** 2
    if largest * growth >= 2**15 or not weights.ask(_fits_pairs, tile, largest * power):
        return None

    sizes = len(divisors), weights.shape[0] // 9, weights.shape[1]
    filters = tensors.holding(derive(_WholeFilters(tile), [weights], np.dtype(np.int64), sizes))
    rows = _by_point(words(_patches(op, Tensor(op.input).cast(DType.I16), tile)))
    pairs = joined_rows(filters, 16)
    shape = (*rows.shape[:-1], op.shape[-1])
    sums = tensors.build(graph.MatmulOp, [rows, pairs], op.dtype, shape, multiplier="dot2")
    factors = np.array([_wrapped_quotient(power, divisor) for divisor in divisors], np.uint32)
    sums *= tensors.constant(factors.view(np.int32).reshape(-1, 1, 1))
    return _tiles(op, sums, tile) >> (power.bit_length() - 1)


def _denominators(tile: int) -> Array:
    """What makes each row of the filters' transform whole numbers."""
    matrix = np.array(winograd.TRANSFORMS[tile].filter)
    return np.array([round(1 / np.abs(row[row != 0]).min()) for row in matrix])


@dataclass(frozen=True)
class _WholeFilters:
    tile: int

    def __call__(self, weights: Array) -> Array:
        matrix = winograd.TRANSFORMS[self.tile].filter * _denominators(self.tile)[:, None]
        return _transformed(weights.astype(np.int64), np.rint(matrix).astype(np.int64))


def _fits_pairs(weights: Array, tile: int, factor: int) -> bool:
    """Whether sums of the weights times `factor` fit in int32, and their transform in int16."""
    largest_sum = int(np.abs(weights.astype(np.int64)).sum(axis=0).max())
    return factor * largest_sum < 2**31 and int(np.abs(_WholeFilters(tile)(weights)).max()) < 2**15


def _wrapped_quotient(dividend: int, divisor: int) -> int:
    """Modulo 2**32, where every odd number has an inverse."""
    common = math.gcd(dividend, divisor)
    return dividend // common * pow(divisor // common, -1, 2**32) % 2**32


def _transformed(weights: Array, matrix: Array) -> Array:
    """A matrix of weights for each point."""
    points = np.kron(matrix, matrix) @ weights.reshape(9, -1)
    return points.reshape(len(points), -1, weights.shape[1])


def _grid(op: graph.ConvOp, tile: int) -> Shape:
    return (op.shape[0], *(dims.ceildiv(size, tile) for size in op.shape[1:3]))


def _patches(op: graph.ConvOp, x: Tensor, tile: int) -> Tensor:
    shape = (*_grid(op, tile), (tile + 2) ** 2, x.shape[-1])
    return tensors.build(winograd.PatchesOp, [x], x.dtype, shape, tile=tile, pads=op.pads.data)


def _by_point(patches: Tensor) -> Tensor:
    """A matrix for each point, with a row for each tile."""
    *grid, points, depth = patches.shape
    return tensors.move_axis(tensors.reshape(patches, [dims.product(grid), points, depth]), 1, 0)


def _tiles(op: graph.ConvOp, sums: Tensor, tile: int) -> Tensor:
    points, _, filters = sums.shape
    sums = tensors.reshape(tensors.move_axis(sums, 0, 1), (*_grid(op, tile), points, filters))
    return tensors.build(winograd.TilesOp, [sums], op.dtype, op.shape, tile=tile)
