"""Sampling an image at the points of a grid."""

from __future__ import annotations

from onnxcc.dialects import dims
from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.arithmetic import clip, minimum, remainder, round_even, select
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.shapes import same_size
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.interpolation import (
    FAR,
    LINEAR,
    Taps,
    as_floats,
    cubic,
    element_or_zero,
    interpolate,
)
from onnxcc.frontend.registry import operator
from onnxcc.frontend.structure import static_size

FILTERS = {"linear": LINEAR, "bilinear": LINEAR, "cubic": cubic(), "bicubic": cubic()}


def _padded(positions: Tensor, length: Dim, padding_mode: str, align_corners: bool) -> Tensor:
    """The positions that stand in for those outside the axis. For zeros, they stay outside."""
    match padding_mode:
        case "zeros":
            return positions
        case "border":
            return clip(positions, 0, length - 1)
        case "reflection":
            repeated = int(not align_corners)  # whether the mirror shows the edge again
            period = dims.maximum(2 * (length - 1 + repeated), 1)
            turned = remainder(select(positions < 0, -positions - repeated, positions), period)
            return minimum(turned, period - repeated - turned)
    raise CompileError(f"there is no padding_mode '{padding_mode}'")


@operator("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: bool = False,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    if x.rank < 3 or grid.rank != x.rank:
        raise CompileError(f"a grid {list(grid.shape)} does not fit an input {list(x.shape)}")
    if mode != "nearest" and mode not in FILTERS:
        raise CompileError(f"there is no mode '{mode}'")
    batch, channels, *spatial = x.shape
    rank, shape = len(spatial), [batch, channels, *grid.shape[1:-1]]
    grid = tensors.with_shape(grid.widen(), [batch, *shape[2:], rank])

    def points(axis: int) -> Tensor:
        unit = tensors.squeeze(tensors.narrow(grid, -1, rank - 1 - axis, 1), rank + 1) + 1
        return unit / 2 * (spatial[axis] - 1) if align_corners else (unit * spatial[axis] - 1) / 2

    def padded(positions: Tensor, axis: int) -> Tensor:
        return _padded(positions, spatial[axis], padding_mode, align_corners)

    if mode == "nearest":
        rounded = (round_even(clip(points(axis), -FAR, FAR)) for axis in range(rank))
        places = [padded(each.cast(DType.I64), axis) for axis, each in enumerate(rounded)]

        def nearest(image: Dim, channel: Dim, *at: Dim) -> Scalar:
            return element_or_zero(x, [image, channel, *(p[image, *at].index() for p in places)])

        return tensors.compute(shape, nearest)

    around = (Taps.around(points(axis), FILTERS[mode]) for axis in range(rank))
    axes = [Taps(padded(taps.positions, axis), taps.weights) for axis, taps in enumerate(around)]
    wide = as_floats(x)

    def blended(image: Dim, channel: Dim, *at: Dim) -> Scalar:
        return interpolate(wide, [image, channel], axes, [image, *at])

    return tensors.compute(shape, blended).cast(x.dtype)


@operator("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: bool = False) -> Tensor:
    if theta.rank != 3:
        raise CompileError(f"'theta' must have rank 3, not {theta.rank}")
    rank = static_size(same_size(theta.shape[1], size.size - 2), "the grid's rank")
    batch, _, *spatial = tensors.as_dims(tensors.with_shape(size, [rank + 2]), signed=False)
    batch = same_size(theta.shape[0], batch)
    matrices = tensors.with_shape(theta.widen(), [batch, rank, rank + 1])

    def element(image: Dim, *index: Dim) -> Scalar:
        *pixel, row = index
        total = matrices[image, row, rank]
        for column, (at, length) in enumerate(zip(pixel[::-1], spatial[::-1], strict=True)):
            steps = scalars.integer(2 * at + int(not align_corners)).cast(total.dtype)
            unit = steps / dims.maximum(length - int(align_corners), 1) - 1
            total += matrices[image, row, column] * unit
        return total

    return tensors.compute([batch, *spatial, rank], element).cast(theta.dtype)
