"""Builds matmuls and convolutions. Narrow floats are multiplied and accumulated in float32."""

from __future__ import annotations

from collections.abc import Sequence

from onnxcc.dialects import graph
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.shapes import broadcast_shapes, same_size
from onnxcc.dialects.builders.tensors import Tensor, build, replaced, reshape, with_shape
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError


def _require_alike(a: Tensor, b: Tensor) -> None:
    if a.dtype is not b.dtype or a.dtype is DType.BOOL:
        raise CompileError(f"cannot multiply {a.dtype} by {b.dtype}")


def matmul(a: Tensor, b: Tensor, **properties: int | str) -> Tensor:
    """NumPy's `matmul`, as a `graph.MatmulOp` with the `properties`."""
    _require_alike(a, b)
    if not (a.rank and b.rank):
        raise CompileError("a matrix product does not take a scalar")
    if b.rank == 1:
        y = matmul(a, tensors.unsqueeze(b, 1), **properties)
        return reshape(y, y.shape[:-1])
    if a.rank == 1:
        y = matmul(tensors.unsqueeze(a, 0), b, **properties)
        return reshape(y, replaced(y.shape, -2))
    k = same_size(a.shape[-1], b.shape[-2], "the inner sizes {} and {} differ")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    left = with_shape(a.widen(), replaced(a.shape, -1, k))
    left = tensors.broadcast_to(left, (*batch, *left.shape[-2:]))
    right = tensors.to_rank(with_shape(b.widen(), replaced(b.shape, -2, k)), left.rank)
    shared = [1 if size == 1 else full for size, full in zip(right.shape, batch, strict=False)]
    right = tensors.broadcast_to(right, (*shared, *right.shape[-2:]))
    shape = replaced(left.shape, -1, right.shape[-1])
    return build(graph.MatmulOp, [left, right], left.dtype, shape, **properties).cast(a.dtype)


def conv(
    x: Tensor,
    weights: Tensor,
    spatial: Sequence[Dim],
    *,
    window: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[Dim],
    groups: int,
) -> Tensor:
    """A convolution in the layouts of `graph.ConvOp`. `spatial` is the size of the result."""
    _require_alike(x, weights)
    return build(
        graph.ConvOp,
        [x.widen(), weights.widen()],
        x.dtype.widened,
        (x.shape[0], *spatial, weights.shape[1]),
        window=tuple(window),
        strides=tuple(strides),
        dilations=tuple(dilations),
        pads=tuple(pads),
        groups=groups,
    ).cast(x.dtype)


def packed(matrices: Tensor, width: int, interleave: int = 1) -> Tensor:
    """`matrices`, kept in memory as panels of `width` columns. See `graph.PackOp`."""
    shape = graph.packed_shape(matrices.shape, width, interleave)
    layout = {"interleave": interleave} if interleave > 1 else {}
    panels = build(graph.PackOp, [matrices], matrices.dtype, shape, **layout)
    return build(graph.UnpackOp, [panels], matrices.dtype, matrices.shape, **layout)
