"""Operators that ONNX Runtime had before the standard did, or that vary one of the standard's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxcc.dialects import dims
from onnxcc.dialects.builders import contractions, tensors
from onnxcc.dialects.builders.shapes import as_size, require
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.axes import axis_of
from onnxcc.frontend.binding import call_standard
from onnxcc.frontend.ops import generators, indexing, padding, sampling, selection, shapes
from onnxcc.frontend.ops.microsoft import microsoft
from onnxcc.frontend.registry import operator

microsoft("GatherND")(indexing.gather_nd)
microsoft("GridSample")(sampling.grid_sample)
microsoft("Pad")(padding.pad)
microsoft("Trilu")(generators.trilu)
microsoft("ExpandDims")(shapes.unsqueeze)
# A model that was saved from a session on a GPU has these. Placement decides on copies anew.
operator("MemcpyFromHost", "MemcpyToHost")(shapes.identity)


@microsoft("Range")
def range_(start: Tensor, limit: Tensor, delta: Tensor | None = None) -> Tensor:
    return generators.range_(
        start, limit, Tensor.literal(1, start.dtype) if delta is None else delta
    )


@microsoft("Unique")
def unique(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The values in order of appearance, each element's place among them, and their counts."""
    values, _, places, counts = selection.unique(x, sorted_=False)
    return values, places, counts


@microsoft("ConvTransposeWithDynamicPads")
def conv_transpose(
    x: Tensor,
    weights: Tensor,
    pads: Sequence[int] | None = None,
    bias: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    margins = {"pads": list(pads)} if pads else {}
    return call_standard("ConvTranspose", [x, weights, bias], attributes | margins)


@microsoft("NhwcMaxPool")
def nhwc_max_pool(x: Tensor, **attributes: Any) -> Tensor:
    y = call_standard("MaxPool", [tensors.move_axis(x, -1, 1)], attributes)
    return tensors.move_axis(y, 1, -1)


@microsoft("MatMulInteger16")
def matmul_integer16(a: Tensor, b: Tensor) -> Tensor:
    if not all(x.dtype in (DType.I16, DType.U16) for x in (a, b)):
        raise CompileError(f"it multiplies 16-bit integers, not {a.dtype} and {b.dtype}")
    wide = DType.U32 if a.dtype.is_unsigned and b.dtype.is_unsigned else DType.I32
    return contractions.matmul(a.cast(wide), b.cast(wide))


@microsoft("UnfoldTensor")
def unfold(x: Tensor, *, size: int, dim: int = -1, step: int = 1) -> Tensor:
    """PyTorch's `unfold`: the windows along `dim`, with their elements in a new last axis."""
    if size < 1 or step < 1:
        raise CompileError(f"the size and the step must be positive, not {size} and {step}")
    length = x.shape[axis := axis_of(dim, x.rank)]
    require(dims.le(size, length), "a window of {} exceeds an axis of {}", size, length)
    count: Dim = as_size((length - size) // step + 1)
    return tensors.compute(
        [*tensors.replaced(x.shape, axis, count), size],
        lambda *index: x[tensors.replaced(index[:-1], axis, index[axis] * step + index[-1])],
    )
