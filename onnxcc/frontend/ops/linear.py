"""Matrix products."""

from __future__ import annotations

from onnxcc.dialects.builders import products, tensors
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.errors import CompileError
from onnxcc.frontend.registry import operator


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return products.matmul(a, b)


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    trans_a: bool = False,
    trans_b: bool = False,
) -> Tensor:
    if (a.rank, b.rank) != (2, 2):
        raise CompileError(f"it takes two matrices, not ranks {a.rank} and {b.rank}")

    def scaled(x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else x * factor

    left = tensors.transpose(a, [1, 0]) if trans_a else a
    right = tensors.transpose(b, [1, 0]) if trans_b else b
    y = scaled(products.matmul(left.widen(), right.widen()), alpha)
    if c is not None and beta != 0:
        y += tensors.broadcast_to(scaled(c.widen(), beta), y.shape)
    return y.cast(a.dtype)
