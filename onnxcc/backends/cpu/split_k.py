"""Split-K: a matmul with a long K and a small result becomes a batch that threads can share."""

from __future__ import annotations

from xdsl.ir import Operation

from onnxcc.dialects import dims, graph
from onnxcc.dialects.builders import contractions, tensors
from onnxcc.dialects.builders.tensors import Tensor, narrow, reshape
from onnxcc.rewrites.attention import attention_matmuls
from onnxcc.rewrites.driver import Patterns
from onnxcc.rewrites.matching import viewed

PART = 4096
"""The steps of K in each part. Threads have no say in it, so they change no bit."""
FEWEST_PARTS = 4
LONGEST_SIDE = 32
"""A larger result has register tiles enough for several threads."""


def split_k(partition: Operation) -> None:
    fused = attention_matmuls(partition)

    def split(op: graph.MatmulOp) -> Tensor | None:
        """a @ b -> sum(a[:, part] @ b[part] for each whole part) + a[:, rest] @ b[rest]"""
        a, b = Tensor(op.input), Tensor(op.weights)
        (*batch, m, n), k = op.shape, a.shape[-1]
        if op in fused or not op.dtype.is_float or dims.surely_le(k, FEWEST_PARTS * PART - 1):
            return None
        if dims.product(batch) != 1 or not dims.surely_le(dims.maximum(m, n), LONGEST_SIDE):
            return None
        if isinstance(viewed(op.weights).owner, graph.DequantizeOp):
            return None
        a, b, parts, rest = reshape(a, [m, k]), reshape(b, [k, n]), k // PART, k % PART
        lhs = reshape(narrow(a, 1, 0, parts * PART), [m, parts, PART])
        rhs = reshape(narrow(b, 0, 0, parts * PART), [parts, PART, n])
        sums = tensors.reduce("add", contractions.matmul(tensors.move_axis(lhs, 1, 0), rhs), [0])
        if rest != 0:
            sums += contractions.matmul(narrow(a, 1, k - rest, rest), narrow(b, 0, k - rest, rest))
        return reshape(sums, op.shape)

    Patterns([split], once=True).apply(partition)
