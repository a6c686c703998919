"""Padding and cropping."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from onnxcc.dialects import dims
from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.tensors import Tensor, as_size, replaced, require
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
    for axis, (before, after) in margins.items():
        x = _extend(x, axis, before, after, _SOURCES[mode])
    return x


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


def _extend(
    x: Tensor, axis: int, before: Dim, after: Dim, source: Callable[[Dim, Dim], Dim]
) -> Tensor:
    """Pad one axis by copying elements. Negative pads crop first."""
    start, count = dims.maximum(-before, 0), as_size(x.shape[axis] + before + after)
    kept = as_size(x.shape[axis] - start - dims.maximum(-after, 0))
    require(dims.maximum(dims.lt(0, kept), dims.eq(count, 0)), "it cannot extend an empty axis")
    positions = tensors.compute(
        [count], lambda i: scalars.integer(start + source(i - dims.maximum(before, 0), kept))
    )
    return tensors.gather(x, positions, axis)
