"""Reading a tensor between its elements.

Where to read and with what weight is worked out once, in tables that all channels share.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.arithmetic import clip, floor, maximum, not_equal, select
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType

FAR = 2.0**40
"""A coordinate outside any tensor, yet safe to compute with as an integer."""


@dataclass(frozen=True)
class Filter:
    """An element's weight, by its distance from the point. From `radius` on it is 0."""

    radius: int
    weight: Callable[[Tensor], Tensor]


LINEAR = Filter(1, lambda distance: maximum(1 - distance, 0))


def cubic(a: float = -0.75) -> Filter:
    """Keys's cubic convolution, whose slope at distance 1 is `a`."""

    def weight(d: Tensor) -> Tensor:
        near = (d - 1) * (((a + 2) * d - 1) * d - 1)
        return select(d >= 2, 0, select(d <= 1, near, a * (d - 1) * (d - 2) * (d - 2)))

    return Filter(2, weight)


@dataclass(frozen=True)
class Taps:
    """The positions and weights of each point's taps along one axis, both [taps, *points]."""

    positions: Tensor
    weights: Tensor

    @staticmethod
    def around(
        points: Tensor, filter_: Filter, radius: Dim | None = None, scale: Tensor | None = None
    ) -> Taps:
        """The taps around `points`.

        `scale` multiplies distances, widening the filter to `radius`.
        """
        radius = filter_.radius if radius is None else radius
        offsets = tensors.iota(2 * radius) + (1 - radius)
        offsets = tensors.reshape(offsets, [2 * radius, *[1] * points.rank])
        points = clip(points, -FAR, FAR)
        below = floor(points)
        distances = abs(offsets.cast(points.dtype) - (points - below))
        weights = filter_.weight(distances if scale is None else distances * scale)
        return Taps(below.cast(DType.I64) + offsets, weights)


def element_or_zero(x: Tensor, index: Sequence[Dim]) -> Scalar:
    inside = scalars.within(index, x.shape)
    return scalars.guarded(inside, lambda: x[index], Scalar.literal(0, x.dtype))


def interpolate(
    x: Tensor, before: Sequence[Dim], axes: Sequence[Taps], point: Sequence[Dim], *after: Dim
) -> Scalar:
    """`x[*before, ..., *after]` at one of the points of `axes`. Outside, `x` is zero.

    Integers are blended as float64.
    """
    dtype = x.dtype if x.dtype.is_float else DType.F64

    def term(*taps: Dim) -> Scalar:
        pairs = list(zip(axes, taps, strict=True))
        place = [axis.positions[tap, *point].index() for axis, tap in pairs]
        weight, *others = (axis.weights[tap, *point].cast(dtype) for axis, tap in pairs)
        for other in others:
            weight *= other
        # An infinity must not reach a point that lies exactly on its neighbour.
        counts = scalars.within(place, x.shape[len(before) :][: len(axes)]) & not_equal(weight, 0)
        zero = Scalar.literal(0, x.dtype)
        return weight * scalars.guarded(counts, lambda: x[*before, *place, *after], zero).cast(
            dtype
        )

    return scalars.reduce_over("add", [axis.weights.shape[0] for axis in axes], term)


def as_floats(x: Tensor) -> Tensor:
    """`x` in the type to interpolate it in."""
    return x.widen() if x.dtype.is_float else x.cast(DType.F64)
