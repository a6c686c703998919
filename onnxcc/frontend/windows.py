"""The geometry that convolutions and pooling share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxcc.dialects import dims
from onnxcc.dialects.builders.tensors import Tensor, as_size, require
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.errors import CompileError


@dataclass(frozen=True)
class Windows:
    """Where the windows over an input's spatial axes lie."""

    size: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Shape
    after: Shape
    counts: Shape

    def place(self, window: Sequence[Dim], tap: Sequence[Dim]) -> Shape:
        """The position in the input of one tap of one window. It may lie in the padding."""
        axes = zip(window, self.strides, tap, self.dilations, self.before, strict=True)
        return tuple(at * stride + i * dilation - pad for at, stride, i, dilation, pad in axes)


def windows_over(
    x: Tensor,
    size: Sequence[int],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: str,
    ceil_mode: bool = False,
) -> Windows:
    """`x` is [batch, channels, *spatial]."""
    rank = x.rank - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads if pads and auto_pad in ("NOTSET", "") else [0] * 2 * rank
    if rank < 1 or {len(size), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise CompileError(f"the kernel, strides, dilations and pads do not fit rank {x.rank}")
    if min(*size, *strides, *dilations) < 1 or min(pads) < 0:
        raise CompileError(
            "the kernel, strides and dilations must be positive, and no pad negative"
        )
    if auto_pad not in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise CompileError(f"there is no auto_pad '{auto_pad}'")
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
            message = f"a window of size {extent} does not fit into an axis of size {{}}"
            require(dims.le(0, count), message, length)
        axes.append((before, after, as_size(dims.maximum(count, 0))))
    return Windows(size, strides, dilations, *zip(*axes, strict=True))
