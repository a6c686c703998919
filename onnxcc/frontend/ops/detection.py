"""Pooling over the regions that an object detector proposes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxcc.dialects import dims
from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.arithmetic import ceil, clip, floor, maximum, minimum, select
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.builders.shapes import as_size
from onnxcc.dialects.builders.tensors import Tensor, with_shape
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.interpolation import FAR
from onnxcc.frontend.registry import Node, operator

LONGEST_OVERHANG = 4096
"""The most pixels by which a bin may be longer than the image. Each pixel costs a sample."""


def _require_images(x: Tensor, bins: Sequence[int]) -> None:
    if x.rank != 4 or len(bins) != 2 or min(bins) < 1:
        raise CompileError(f"cannot pool an input {list(x.shape)} into {list(bins)} bins")


def _image_index(number: Scalar, x: Tensor) -> Dim:
    number, batch = number.cast(DType.I64), x.shape[0]
    message = "a region lies in image {}, but there are {}"
    scalars.check((number >= 0) & (number < batch), message, number, batch)
    return number.index(batch)


@operator("MaxRoiPool")
def max_roi_pool(
    x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    _require_images(x, pooled_shape)
    wide, regions = x.widen(), with_shape(rois.widen(), [*rois.shape[:1], 5])

    def pixel(coordinate: Scalar) -> Scalar:
        scaled = clip(coordinate * spatial_scale, -FAR, FAR)
        return select(scaled < 0, ceil(scaled - 0.5), floor(scaled + 0.5))

    def element(region: Dim, channel: Dim, *cell: Dim) -> Scalar:
        image, starts, extents = _image_index(regions[region, 0], x), [], []
        for axis, at in enumerate(cell):
            first, last = pixel(regions[region, 2 - axis]), pixel(regions[region, 4 - axis])
            step = maximum(last - first + 1, 1) / pooled_shape[axis]
            start, end = (
                clip((first + edge).cast(DType.I64), 0, x.shape[2 + axis])
                for edge in (floor(step * at), ceil(step * (at + 1)))
            )
            starts.append(start.index())
            extents.append(maximum(end - start, 0).index())
        highest = scalars.reduce_over(
            "max", extents, lambda i, j: wide[image, channel, starts[0] + i, starts[1] + j]
        )
        return select(integer(dims.product(extents)) > 0, highest, 0)

    return tensors.compute([regions.shape[0], x.shape[1], *pooled_shape], element).cast(x.dtype)


@dataclass(frozen=True)
class _Samples:
    """The evenly spaced points of one bin, along an axis of size `length`."""

    start: Scalar
    width: Scalar
    count: Scalar
    length: Dim

    def point(self, number: Dim) -> Scalar:
        place = Scalar.literal(number, self.start.dtype) + 0.5
        return self.start + place * self.width / self.count.cast(place.dtype)

    def is_near(self, point: Scalar) -> Scalar:
        return (point >= -1) & (point <= self.length) & (integer(self.length) > 0)

    def neighbours(self, point: Scalar) -> list[tuple[Dim, Scalar]]:
        """The two pixels around a near point, with their weights."""
        point = clip(point, 0, self.length - 1)
        below = floor(point)
        low, high = (minimum(below.cast(DType.I64) + i, self.length - 1) for i in (0, 1))
        return [(low.index(), 1 - (point - below)), (high.index(), point - below)]


@operator("CropAndResize", domain="com.microsoft")
def crop_and_resize(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    crop_size: Sequence[Dim],
    *,
    extrapolation_value: float = 0.0,
    mode: str = "bilinear",
) -> Tensor:
    """TensorFlow's operator. A region is top, left, bottom and right, as fractions of the image."""
    if x.rank != 4 or len(crop_size) != 2:
        raise CompileError(f"cannot crop an input {list(x.shape)} to the size {list(crop_size)}")
    if mode.lower() not in ("bilinear", "nearest"):
        raise CompileError(f"there is no mode '{mode}'")
    wide, regions = x.widen(), with_shape(rois.widen(), [*rois.shape[:1], 4])
    images = with_shape(batch_indices, regions.shape[:1])
    counts = [as_size(size) for size in crop_size]

    def points(axis: int) -> Tensor:
        extent, steps = x.shape[2 + axis] - 1, counts[axis] - 1

        def point(region: Dim, i: Dim) -> Scalar:
            first, last = regions[region, axis], regions[region, 2 + axis]
            stepped = first * extent + (last - first) * extent / dims.maximum(steps, 1) * i
            place = select(integer(i) < steps, stepped, last * extent)
            return select(integer(steps) > 0, place, 0.5 * (first + last) * extent)

        return tensors.compute([regions.shape[0], counts[axis]], point)

    downs, acrosses = points(0), points(1)

    def element(region: Dim, channel: Dim, row: Dim, column: Dim) -> Scalar:
        image = _image_index(images[region], x)
        down, across = downs[region, row], acrosses[region, column]

        def pixel(i: Scalar, j: Scalar) -> Scalar:
            return wide[image, channel, i.index(), j.index()]

        def sample() -> Scalar:
            if mode.lower() == "nearest":
                return pixel(floor(down + 0.5), floor(across + 0.5))
            return _lerp(down, lambda i: _lerp(across, lambda j: pixel(i, j)))

        height, width = x.shape[2:]
        inside = (down >= 0) & (down <= height - 1) & (across >= 0) & (across <= width - 1)
        return scalars.guarded(inside, sample, Scalar.literal(extrapolation_value, wide.dtype))

    return tensors.compute([regions.shape[0], x.shape[1], *counts], element).cast(x.dtype)


def _lerp(point: Scalar, value: Callable[[Scalar], Scalar]) -> Scalar:
    below = value(floor(point))
    return below + (value(ceil(point)) - below) * (point - floor(point))


@operator("RoiAlign")
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    node: Node,
) -> Tensor:
    bins = output_height, output_width
    _require_images(x, bins)
    default = "half_pixel" if node.opset >= 16 else "output_half_pixel"
    transformation = coordinate_transformation_mode or default
    if transformation not in ("half_pixel", "output_half_pixel"):
        raise CompileError(f"there is no coordinate_transformation_mode '{transformation}'")
    if mode not in ("avg", "max"):
        raise CompileError(f"there is no mode '{mode}'")
    wide, regions = x.widen(), with_shape(rois.widen(), [*rois.shape[:1], 4])
    images = with_shape(batch_indices, regions.shape[:1])
    shift = 0.5 if transformation == "half_pixel" else 0

    def samples(region: Dim, axis: int, at: Dim) -> _Samples:
        first, last = (regions[region, i - axis] * spatial_scale - shift for i in (1, 3))
        width = (last - first if shift else maximum(last - first, 1)) / bins[axis]
        length, count = x.shape[2 + axis], integer(sampling_ratio)
        if sampling_ratio <= 0:
            message = "region {} is far larger than the image, or not finite"
            scalars.check(width <= length + LONGEST_OVERHANG, message, region)
            count = ceil(maximum(width, 0)).cast(DType.I64)
        return _Samples(first + width * at, width, count, length)

    def element(region: Dim, channel: Dim, row: Dim, column: Dim) -> Scalar:
        image, zero = _image_index(images[region], x), Scalar.literal(0, wide.dtype)
        rows, columns = samples(region, 0, row), samples(region, 1, column)

        def sample(i: Dim, j: Dim) -> Scalar:
            down, across = rows.point(i), columns.point(j)

            def blended() -> Scalar:
                corners = itertools.product(rows.neighbours(down), columns.neighbours(across))
                a, b, c, d = (v * w * wide[image, channel, p, q] for (p, v), (q, w) in corners)
                return a + b + c + d if mode == "avg" else maximum(maximum(a, b), maximum(c, d))

            return scalars.guarded(rows.is_near(down) & columns.is_near(across), blended, zero)

        counts = [rows.count.index(), columns.count.index()]
        total = scalars.reduce_over("add" if mode == "avg" else "max", counts, sample)
        count = rows.count * columns.count
        return select(count > 0, total / count.cast(total.dtype) if mode == "avg" else total, 0)

    return tensors.compute([regions.shape[0], x.shape[1], *bins], element).cast(x.dtype)
