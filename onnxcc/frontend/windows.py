"""The geometry that convolutions and pooling share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxcc.dialects import dims
from onnxcc.dialects.builders.shapes import as_size, require
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.errors import CompileError


@dataclass(frozen=True)
class Windows:
    """Where the windows over an input's spatial axes lie."""

    size: Sequence[Dim]
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Shape
    after: Shape
    counts: Shape

    def place(self, window: Sequence[Dim], tap: Sequence[Dim]) -> Shape:
        """The position in the input of one tap of one window. It may lie in the padding."""
        axes = zip(window, self.strides, tap, self.dilations, self.before, strict=True)
        return tuple(at * stride + i * dilation - pad for at, stride, i, dilation, pad in axes)


def _checked(
    x: Tensor,
    size: Sequence[Dim],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: str,
) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
    """The strides, dilations and pads, with their defaults."""
    rank = x.rank - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads if pads and auto_pad in ("NOTSET", "") else [0] * 2 * rank
    if rank < 1 or {len(size), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise CompileError(f"the kernel, strides, dilations and pads do not fit rank {x.rank}")
    message = "the kernel, strides and dilations must be positive, and no pad negative"
    require(dims.le(1, dims.minimum(*size, *strides, *dilations, min(pads) + 1)), message)
    if auto_pad not in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise CompileError(f"there is no auto_pad '{auto_pad}'")
    return strides, dilations, pads


def windows_over(
    x: Tensor,
    size: Sequence[Dim],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: str,
    ceil_mode: bool = False,
) -> Windows:
    """The windows over an `x` of [batch, channels, *spatial]."""
    rank = x.rank - 2
    strides, dilations, pads = _checked(x, size, strides, dilations, pads, auto_pad)
    axes = []
    for axis, length in enumerate(x.shape[2:]):
        stride, extent = strides[axis], (size[axis] - 1) * dilations[axis] + 1
        before: Dim = pads[axis]
        after: Dim = pads[rank + axis]
        if auto_pad.startswith("SAME"):
            count = dims.ceildiv(length, stride)
            total = dims.maximum((count - 1) * stride + extent - length, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        else:
            slack = length + before + after - extent
            count = (dims.ceildiv(slack, stride) if ceil_mode else slack // stride) + 1
            if ceil_mode:  # no window may start in the padding at the end
                count = dims.minimum(count, dims.ceildiv(length + before, stride))
            message = "a window of size {} does not fit into an axis of size {}"
            require(dims.le(0, count), message, extent, length)
        axes.append((before, after, as_size(dims.maximum(count, 0))))
    return Windows(size, strides, dilations, *zip(*axes, strict=True))


def windows_from(
    x: Tensor,
    size: Sequence[int],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
) -> tuple[Windows, Shape]:
    """The transpose of `windows_over`: a window per pixel of `x`, and the image they lie in."""
    rank = x.rank - 2
    strides, dilations, pads = _checked(x, size, strides, dilations, pads, auto_pad)
    extra = output_padding or [0] * rank
    if len(extra) != rank or min(extra) < 0 or len(output_shape or extra) not in (rank, x.rank):
        raise CompileError(f"output_padding and output_shape do not fit rank {x.rank}")
    axes = []
    for axis, count in enumerate(x.shape[2:]):
        whole = (count - 1) * strides[axis] + (size[axis] - 1) * dilations[axis] + 1 + extra[axis]
        before: Dim = pads[axis]
        length = whole - before - pads[rank + axis]
        if output_shape or auto_pad.startswith("SAME"):
            length = output_shape[axis - rank] if output_shape else count * strides[axis]
            total = dims.maximum(whole - length, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        require(dims.le(0, length), "the pads leave an axis of size {}", length)
        axes.append((before, whole - before - length, as_size(dims.maximum(length, 0))))
    befores, afters, image = zip(*axes, strict=True)
    return Windows(size, strides, dilations, befores, afters, x.shape[2:]), image
