"""Padding and cropping."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from onnxcc.dialects import dims
from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.arithmetic import select
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.builders.shapes import as_size, require
from onnxcc.dialects.builders.tensors import Tensor, replaced
from onnxcc.dialects.dims import Dim
from onnxcc.errors import CompileError
from onnxcc.frontend.axes import axes_of
from onnxcc.frontend.registry import operator

Margins = Mapping[int, tuple[Dim, Dim]]
"""For some axes, how many elements to add before and after. A negative number removes them."""


def _reflected(position: Dim, size: Dim) -> Dim:
    period = dims.maximum(2 * size - 2, 1)
    return dims.minimum(position % period, period - position % period)


_SOURCES: Mapping[str, Callable[[Dim, Dim], Dim]] = {
    "edge": lambda position, size: dims.clamp(position, 0, size - 1),
    "reflect": _reflected,
    "wrap": dims.mod,
}
"""For each mode that copies elements, the map from a position outside an axis to its source."""


@operator("Pad")
def pad(
    x: Tensor,
    pads: Sequence[Dim],
    value: Tensor | None = None,
    axes: Sequence[int] | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    axes = axes_of(range(x.rank) if axes is None else axes, x.rank)
    if len(pads) != 2 * len(axes):
        raise CompileError(f"{len(axes)} axes take {2 * len(axes)} pads, not {len(pads)}")
    pairs = zip(pads, pads[len(axes) :], strict=False)
    margins = {axis: pair for axis, pair in zip(axes, pairs, strict=True) if pair != (0, 0)}
    if mode == "constant":
        if value is None or value.size == 0:
            value = Tensor.literal(0, x.dtype)
        return pad_with(x, margins, tensors.reshape(value, ()).cast(x.dtype))
    if mode not in _SOURCES:
        raise CompileError(f"there is no mode '{mode}'")
    return _extend(x, margins, _SOURCES[mode]) if margins else x


def pad_with(x: Tensor, margins: Margins, value: Tensor) -> Tensor:
    if not margins:
        return x
    shape, shifts = list(x.shape), list[Dim]([0] * x.rank)
    for axis, (before, after) in margins.items():
        shape[axis], shifts[axis] = as_size(shape[axis] + before + after), before
    if x.is_known and x.weights is None:
        return _join_margins(x, margins, value)

    def element(*index: Dim) -> Scalar:
        source = [at - shift for at, shift in zip(index, shifts, strict=True)]
        return scalars.guarded(scalars.within(source, x.shape), lambda: x[source], value[()])

    return tensors.compute(shape, element)


def _join_margins(x: Tensor, margins: Margins, value: Tensor) -> Tensor:
    """Pad by views and concatenation, which keep a tensor of sizes symbolic."""
    for axis, (before, after) in margins.items():
        head, tail = (
            tensors.broadcast_to(value, replaced(x.shape, axis, as_size(dims.maximum(count, 0))))
            for count in (before, after)
        )
        start, count = dims.maximum(-before, 0), as_size(x.shape[axis] + before + after)
        x = tensors.narrow(tensors.concat([head, x, tail], axis), axis, start, count)
    return x


def _extend(x: Tensor, margins: Margins, source: Callable[[Dim, Dim], Dim]) -> Tensor:
    """Pad by copying elements. Negative pads crop first."""
    shape, kept = list(x.shape), {}
    for axis, (before, after) in margins.items():
        shape[axis] = as_size(x.shape[axis] + before + after)
        kept[axis] = as_size(x.shape[axis] - dims.maximum(-before, 0) - dims.maximum(-after, 0))
        is_possible = dims.maximum(dims.lt(0, kept[axis]), dims.eq(shape[axis], 0))
        require(is_possible, "it cannot extend an empty axis")

    def copied(axis: int, at: Dim) -> Scalar:
        before = margins[axis][0]
        return integer(dims.maximum(-before, 0) + source(at - dims.maximum(before, 0), kept[axis]))

    def table(axis: int) -> Tensor:
        return tensors.compute([shape[axis]], partial(copied, axis))

    if x.is_known and x.weights is None:  # gathers keep a tensor of sizes symbolic
        for axis in margins:
            x = tensors.gather(x, table(axis), axis)
        return x

    # A schedule unrolls a border of known length. Any other would divide for each element.
    tables = {axis: table(axis) for axis, pair in margins.items() if dims.symbols(*pair)}

    def position(axis: int, at: Dim) -> Dim:
        """The bounds test changes no result. It shows a schedule where the plain copy lies."""
        before = margins[axis][0]
        is_inside = scalars.within([at - dims.maximum(before, 0)], [kept[axis]])
        outside = tables[axis][at] if axis in tables else copied(axis, at)
        return select(is_inside, integer(at - before), outside).index(x.shape[axis])

    def element(*index: Dim) -> Scalar:
        return x[[position(axis, at) if axis in margins else at for axis, at in enumerate(index)]]

    return tensors.compute(shape, element)
