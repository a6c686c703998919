"""Pooling."""

from __future__ import annotations

from collections.abc import Sequence

from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.functions import identity
from onnxcc.frontend.registry import operator
from onnxcc.frontend.windows import Windows, windows_over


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
    storage_order: int = 0,
    strides: Sequence[int] | None = None,
) -> Tensor:
    windows = windows_over(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return pool("max", x, windows).cast(x.dtype)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return tensors.mean(x, range(2, x.rank))


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return tensors.reduce("max", x, range(2, x.rank))
