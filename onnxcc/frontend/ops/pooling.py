"""Pooling."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxcc.dialects import dims
from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.arithmetic import equal, is_nan, power, select, sqrt
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.functions import identity
from onnxcc.errors import CompileError
from onnxcc.frontend.registry import Node, operator
from onnxcc.frontend.windows import Windows, windows_from, windows_over


def pool(combiner: str, x: Tensor, windows: Windows) -> Tensor:
    """Combine the elements of each window that lie inside `x`."""
    x = x.widen()

    def element(image: Dim, channel: Dim, *window: Dim) -> Scalar:
        def term(*tap: Dim) -> Scalar:
            place = windows.place(window, tap)
            nothing = Scalar.literal(identity(combiner, x.dtype), x.dtype)
            inside = scalars.within(place, x.shape[2:])
            return scalars.guarded(inside, lambda: x[image, channel, *place], nothing)

        return scalars.reduce_over(combiner, windows.size, term)

    return tensors.compute([*x.shape[:2], *windows.counts], element)


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    storage_order: bool = False,
    strides: Sequence[int] | None = None,
    node: Node,
) -> list[Tensor]:
    windows = windows_over(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    y = pool("max", x, windows)
    indices = [_positions(x.widen(), y, windows, storage_order)] if any(node.outputs[1:]) else []
    return [y.cast(x.dtype), *indices]


def _positions(x: Tensor, maxima: Tensor, windows: Windows, column_major: bool) -> Tensor:
    """The flat index of each maximum's first occurrence, or -1 for a window of only padding."""
    spatial, area = x.shape[2:], dims.product(windows.size)
    order = slice(None, None, -1 if column_major else 1)

    def element(image: Dim, channel: Dim, *window: Dim) -> Scalar:
        highest = maxima[image, channel, *window]

        def rank(*tap: Dim) -> Scalar:
            place = windows.place(window, tap)

            def if_highest() -> Scalar:
                value, number = x[image, channel, *place], dims.linearize(tap, windows.size)
                return select(equal(value, highest) | is_nan(value), integer(number), area)

            return scalars.guarded(scalars.within(place, spatial), if_highest, integer(area))

        first = scalars.reduce_over("min", windows.size, rank)
        place = windows.place(window, dims.delinearize(first.index(), windows.size))
        flat = dims.linearize([image, channel, *place[order]], [*x.shape[:2], *spatial[order]])
        return select(first < area, integer(flat), -1)

    return tensors.compute(maxima.shape, element)


@operator("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    if output_shape is None:
        shape = (*x.shape[:2], *windows_from(x, kernel_shape, strides, None, pads)[1])
    else:
        shape = tensors.as_dims(tensors.with_shape(output_shape, [x.rank]), signed=False)
    zeros = tensors.full([dims.product(shape)], 0, x.dtype)
    return tensors.reshape(tensors.scatter(zeros, [tensors.with_shape(indices, x.shape)], x), shape)


@operator("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    windows = windows_over(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    total = pool("add", x, windows)
    is_padded = any(pad != 0 for pad in (*windows.before, *windows.after))
    if not ceil_mode and (count_include_pad or not is_padded):
        return (total / dims.product(kernel_shape)).cast(x.dtype)

    def taps_counted(*window: Dim) -> Scalar:
        """A window's divisor. Taps beyond the padding, which `ceil_mode` allows, never count."""
        count: Dim = 1
        for axis, start in enumerate(windows.place(window, [0] * len(window))):
            low: Dim = 0
            high = x.shape[2 + axis]
            if count_include_pad:
                low, high = low - windows.before[axis], high + windows.after[axis]
            first, end = (
                dims.clamp(
                    dims.ceildiv(edge - start, windows.dilations[axis]), 0, kernel_shape[axis]
                )
                for edge in (low, high)
            )
            count *= end - first
        return integer(count).cast(total.dtype)

    return (total / tensors.compute(windows.counts, taps_counted)).cast(x.dtype)


def _lp_norm(x: Tensor, p: float, add_up: Callable[[Tensor], Tensor]) -> Tensor:
    if p <= 0:
        raise CompileError(f"p must be positive, not {p}")
    wide = x.widen()
    if p == 2:
        return sqrt(add_up(wide * wide)).cast(x.dtype)
    return (add_up(abs(wide)) if p == 1 else power(add_up(power(abs(wide), p)), 1 / p)).cast(
        x.dtype
    )


@operator("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
    dilations: Sequence[int] | None = None,
    p: float = 2,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    windows = windows_over(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return _lp_norm(x, p, lambda powers: pool("add", powers, windows))


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: float = 2) -> Tensor:
    return _lp_norm(x, p, lambda powers: tensors.reduce("add", powers, range(2, x.rank)))


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return tensors.mean(x, range(2, x.rank))


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return tensors.reduce("max", x, range(2, x.rank))
