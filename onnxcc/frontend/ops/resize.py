"""Resize and Upsample. Each axis is resampled on its own, and one that keeps its size is not."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from onnxcc.dialects import dims, graph
from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.arithmetic import (
    ceil,
    clip,
    floor,
    maximum,
    minimum,
    round_even,
    select,
)
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.shapes import as_size, require
from onnxcc.dialects.builders.tensors import Tensor, replaced
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.axes import axes_of
from onnxcc.frontend.interpolation import FAR, LINEAR, Filter, Taps, as_floats, cubic, interpolate
from onnxcc.frontend.registry import operator
from onnxcc.frontend.structure import static_size

LARGEST_EXACT_DENOMINATOR = 64
"""A constant scale that is a fraction this simple keeps the size a polynomial."""

ROUNDINGS: Mapping[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda x: ceil(x - 0.5),
    "round_prefer_ceil": lambda x: floor(x + 0.5),
    "floor": floor,
    "ceil": ceil,
}
REPEATING = {
    ("asymmetric", "floor"),
    ("tf_half_pixel_for_nn", "floor"),
    *(
        (transformation, rounding)
        for transformation in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
        for rounding in ("round_prefer_floor", "round_prefer_ceil")
    ),
}
"""The transformations and roundings under which a whole scale just repeats each element."""


def _real(size: Dim) -> Tensor:
    return Tensor.literal(size, DType.F64)


@dataclass(frozen=True)
class Stretch:
    """How one axis is resized.

    The scale is `new / old`, kept as a ratio so that ties stay exact.
    """

    length: Dim
    size: Dim
    new: Tensor
    old: Tensor
    factor: int | None = None
    """The scale, if it is known to be a whole number."""
    crop: tuple[Tensor, Tensor] | None = None

    @staticmethod
    def to_size(length: Dim, size: Dim) -> Stretch:
        ratio = 1 if size == length else size // length
        factor = ratio if isinstance(ratio, int) and ratio > 0 and ratio * length == size else None
        new, old = (_real(dims.maximum(each, 1)) for each in (size, length))
        return Stretch(length, size, new, old, factor)

    @staticmethod
    def by_scale(length: Dim, scale: Tensor) -> Stretch:
        one = Tensor.literal(1, scale.dtype)
        if (known := scale.splat) is not None:
            if not 0 < known < math.inf:
                raise CompileError(f"a scale must be positive and finite, not {known}")
            new, old = known.as_integer_ratio()
            if old <= LARGEST_EXACT_DENOMINATOR and new <= dims.MAX_SIZE:
                size = as_size(length * new // old)
                return Stretch(length, size, scale, one, new if old == 1 else None)

        def scaled() -> Scalar:
            scalars.check(scale[()] > 0, "a scale must be positive")
            # In the scale's own type, so that 0.7 times 10 is 7.
            return minimum(scale[()] * length, FAR).cast(DType.I64)

        return Stretch(length, tensors.bind(tensors.compute((), scaled), signed=False), scale, one)

    @property
    def is_identity(self) -> bool:
        return self.factor == 1 and self.crop is None

    def points(self, transformation: str) -> Tensor:
        """Where in the input each element of the result lies."""
        steps = tensors.iota(self.size)
        at, last = steps.cast(self.new.dtype), self.length - 1
        gaps, is_single = dims.maximum(self.size - 1, 1), _real(self.size) <= 1
        centres = (at + 0.5) * self.old / self.new
        match transformation:
            case "half_pixel":
                return centres - 0.5
            case "pytorch_half_pixel":
                return select(is_single, 0, centres - 0.5)
            case "half_pixel_symmetric":
                return centres - 0.5 + (self.length - self.size * self.old / self.new) / 2
            case "tf_half_pixel_for_nn":
                return centres
            case "asymmetric":
                return at * self.old / self.new
            case "align_corners" | "tf_crop_and_resize":
                start, end = self.crop or (_real(0), _real(1))
                spread = steps.cast(DType.F64) * (end - start) * last / gaps + start * last
                middle = (start + end) * last / 2 if transformation != "align_corners" else 0
                return select(is_single, middle, spread)
        raise CompileError(f"there is no coordinate_transformation_mode '{transformation}'")

    def taps(self, points: Tensor, filter_: Filter, antialias: bool, exclude_outside: bool) -> Taps:
        if antialias:
            scale = minimum(self.new / self.old, 1).cast(points.dtype)
            # Only an empty result has a scale so small that this limit applies.
            reach = minimum(ceil(filter_.radius / scale), filter_.radius * (2 * self.length + 1))
            taps = Taps.around(points, filter_, tensors.bind(reach, signed=False), scale)
        else:
            taps = Taps.around(points, filter_)
        positions, weights = taps.positions, taps.weights
        if exclude_outside:
            weights = select((positions >= 0) & (positions < self.length), weights, 0)
        if antialias or exclude_outside:
            weights /= tensors.reduce("add", weights, [0])
        return Taps(clip(positions, 0, self.length - 1), weights)


def _numbers(values: Tensor, count: int, name: str) -> list[Tensor]:
    """Split a vector into scalars. Those that a Concat took from a constant stay known."""
    message = f"'{name}' has {{}} values, but must have {count}"
    require(dims.eq(values.size, count), message, values.size)
    if isinstance(op := values.value.owner, graph.ConcatOp) and values.shape == (count,):
        parts = [Tensor(part) for part in op.inputs]
        return [x for part in parts for x in _numbers(part, static_size(part.size, name), name)]
    flat = tensors.reshape(values, [count])
    return [tensors.reshape(tensors.narrow(flat, 0, i, 1), ()) for i in range(count)]


def _by_scales(x: Tensor, axes: Sequence[int], scales: Tensor) -> dict[int, Stretch]:
    pairs = zip(axes, _numbers(scales, len(axes), "scales"), strict=True)
    return {axis: Stretch.by_scale(x.shape[axis], as_floats(scale)) for axis, scale in pairs}


def _to_sizes(x: Tensor, axes: Sequence[int], sizes: Tensor, policy: str) -> dict[int, Stretch]:
    stretches = {
        axis: Stretch.to_size(x.shape[axis], tensors.bind(size, signed=False))
        for axis, size in zip(axes, _numbers(sizes, len(axes), "sizes"), strict=True)
    }
    if policy == "stretch":
        return stretches
    if policy not in ("not_larger", "not_smaller"):
        raise CompileError(f"there is no keep_aspect_ratio_policy '{policy}'")
    scales = (each.size / each.old for each in stretches.values())
    scale = functools.reduce(minimum if policy == "not_larger" else maximum, scales)
    return {
        axis: Stretch(
            each.length, tensors.bind(scale * each.length + 0.5, signed=False), scale, _real(1)
        )
        for axis, each in stretches.items()
    }


def _cropped(stretches: Mapping[int, Stretch], roi: Tensor | None) -> dict[int, Stretch]:
    if roi is None:
        raise CompileError("tf_crop_and_resize needs the input 'roi'")
    count = len(stretches)
    ends = [end.cast(DType.F64) for end in _numbers(roi, 2 * count, "roi")]
    crops = zip(stretches.items(), ends[:count], ends[count:], strict=True)
    return {
        axis: stretch if (start.splat, end.splat) == (0, 1) else replace(stretch, crop=(start, end))
        for (axis, stretch), start, end in crops
    }


def _changed(stretches: Mapping[int, Stretch]) -> dict[int, Stretch]:
    for each in stretches.values():
        fits = dims.le(dims.minimum(each.size, 1), each.length) if each.factor is None else 1
        require(fits, "an empty axis cannot be resized to {}", each.size)
    return {axis: each for axis, each in stretches.items() if not each.is_identity}


def _nearest(
    x: Tensor, stretches: Mapping[int, Stretch], transformation: str, rounding: str
) -> Tensor:
    def source(stretch: Stretch) -> Callable[[Dim], Dim]:
        if (factor := stretch.factor) and (transformation, rounding) in REPEATING:
            return lambda at: at // factor
        points = stretch.points(transformation)
        if rounding in ROUNDINGS:
            points = ROUNDINGS[rounding](points)
        else:  # before opset 11
            points = select(stretch.new < stretch.old, ceil(points), floor(points))
        positions = clip(clip(points, 0, FAR).cast(DType.I64), 0, stretch.length - 1)
        return lambda at: positions[at].index(stretch.length)

    sources = {axis: source(stretch) for axis, stretch in stretches.items()}

    def element(*index: Dim) -> Scalar:
        return x[[sources[axis](at) if axis in sources else at for axis, at in enumerate(index)]]

    shape = [stretches[axis].size if axis in stretches else n for axis, n in enumerate(x.shape)]
    return tensors.compute(shape, element) if sources else x


def _cheapest_order(x: Tensor, axes: Mapping[int, Taps]) -> list[int]:
    """An inner axis costs the most, so it goes when the tensor is smallest.

    So do the batch and channels, which mostly turn out to keep their sizes.
    """
    leading = [axis for axis in sorted(axes) if axis < min(2, x.rank - 2)]
    spatial = [axis for axis in sorted(axes) if axis not in leading]
    grows = all(dims.surely_le(x.shape[axis], axes[axis].positions.shape[1]) for axis in spatial)
    return [*leading, *spatial[::-1]] if grows else [*spatial, *leading]


def _interpolated(x: Tensor, axes: Mapping[int, Taps]) -> Tensor:
    def along(y: Tensor, axis: int, taps: Taps) -> Tensor:
        return tensors.compute(
            replaced(y.shape, axis, taps.positions.shape[1]),
            lambda *at: interpolate(y, at[:axis], [taps], [at[axis]], *at[axis + 1 :]),
        )

    if not axes:
        return x
    y = x.widen()
    for axis in _cheapest_order(x, axes):
        y = along(y, axis, axes[axis])
    return (clip(round_even(y), *x.dtype.limits) if x.dtype.is_integer else y).cast(x.dtype)


@operator("Resize", since=11)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: bool = False,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    transformation = coordinate_transformation_mode
    axes = axes_of(axes or range(x.rank), x.rank)
    unused = 0 if scales is None else scales.size  # an empty tensor stands for a missing one
    if sizes is not None and (unused == 0 or static_size(sizes.size, "the number of sizes")):
        require(dims.eq(unused, 0), "it takes 'scales' or 'sizes', not both")
        stretches = _to_sizes(x, axes, sizes, keep_aspect_ratio_policy)
    elif scales is not None:
        stretches = _by_scales(x, axes, scales)
    else:
        raise CompileError("it needs 'scales' or 'sizes'")
    if transformation == "tf_crop_and_resize":
        stretches = _cropped(stretches, roi)
    stretches = _changed(stretches)

    if mode == "nearest":
        if nearest_mode not in ROUNDINGS:
            raise CompileError(f"there is no nearest_mode '{nearest_mode}'")
        y = _nearest(x, stretches, transformation, nearest_mode)
    elif mode in ("linear", "cubic"):
        filter_ = LINEAR if mode == "linear" else cubic(cubic_coeff_a)
        taps = {
            axis: each.taps(each.points(transformation), filter_, antialias, exclude_outside)
            for axis, each in stretches.items()
        }
        y = _interpolated(x, taps)
    else:
        raise CompileError(f"there is no mode '{mode}'")
    for axis, each in stretches.items():
        if each.crop is not None:
            points = each.points(transformation)
            points = tensors.reshape(points, replaced([1] * x.rank, axis, each.size))
            inside = (points >= 0) & (points <= each.length - 1)
            y = select(inside, y, tensors.constant(extrapolation_value, y.dtype))
    return y


@operator("Resize", "Upsample")
def upsample(x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    if mode != "nearest":
        return resize(x, None, scales, coordinate_transformation_mode="asymmetric", mode=mode)
    stretches = _changed(_by_scales(x, range(x.rank), scales))
    only_grows = all((stretch.new.splat or 0) >= 1 for stretch in stretches.values())
    return _nearest(x, stretches, "asymmetric", "floor" if only_grows else "by_direction")
