"""Multiplies small integers as int16x2 dot products, which never saturate."""

from __future__ import annotations

from typing import Any

from xdsl.ir import SSAValue

from onnxcc.dialects import dims, graph
from onnxcc.dialects.attributes import dtype_of, shape_of
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import Array, DType

LOOKBACK = 8
"""How many ops back a value's range is traced."""


def use_int16x2(op: graph.ContractionOp, term: str) -> Tensor | None:
    """A contraction of int32 values that fit in 16 bits -> one of half the K, on pairs."""
    if any(magnitude(value) >= 2**15 for value in op.operands):
        return None
    return as_dot_product(op, term, Tensor(op.input).cast(DType.I16), Tensor(op.weights))


def as_dot_product(
    op: graph.ContractionOp, term: str, lhs: Tensor, rhs: Tensor, **changes: Any
) -> Tensor:
    """`op` on a narrow `lhs` and an `rhs` that fits as few bits, which `term` takes in words."""
    operands = [words(lhs), joined_rows(rhs, lhs.dtype.bits)]
    return tensors.rebuild(op, operands, op.shape, multiplier=term, **changes)


def words(codes: Tensor) -> Tensor:
    shape = tensors.replaced(codes.shape, -1, codes.shape[-1] // (32 // codes.dtype.bits))
    view = codes.value.owner
    if isinstance(view, graph.BroadcastOp) and Tensor(view.input).shape[-1:] == codes.shape[-1:]:
        # Words are read from memory, so a broadcast in front of them would have to be stored.
        return tensors.build(graph.BroadcastOp, [words(Tensor(view.input))], DType.I32, shape)
    return tensors.build(graph.WordsOp, [codes], DType.I32, shape)


def joined_rows(weights: Tensor, bits: int) -> Tensor:
    """Words that each hold a column's weights from consecutive rows, the first lowest."""
    count, narrow = 32 // bits, weights.cast(DType.I8 if bits == 8 else DType.I16)
    word, *lower = (
        tensors.narrow(narrow, -2, first, weights.shape[-2] // count, count).cast(DType.I32)
        for first in reversed(range(count))
    )
    for part in lower:
        word = (word << bits) | (part & ((1 << bits) - 1))
    return word


def is_exact_in_float32(op: graph.ContractionOp) -> bool:
    """Whether every partial sum of an integer contraction fits a float's significand."""
    k = dims.bounds(shape_of(op.weights)[-2])[1]
    return k * magnitude(op.input) * magnitude(op.weights) <= 2**24


def magnitude(value: SSAValue) -> int:
    """A bound on the absolute value of an integer tensor's elements."""
    low, high = value_range(value)
    return max(-low, high)


def value_range(value: SSAValue, steps: int = LOOKBACK) -> tuple[int, int]:
    """Bounds on an integer tensor's elements."""
    op, dtype = value.owner, dtype_of(value)
    if (weights := Tensor(value).weights) is not None:
        return weights.ask(_extremes)
    low, high = least, most = int(dtype.limits[0]), int(dtype.limits[1])
    if steps and isinstance(op, graph.ViewOp | graph.CastOp) and not dtype_of(op.input).is_float:
        low, high = value_range(op.input, steps - 1)
    elif steps and isinstance(op, graph.ElementwiseOp) and op.function.data in ("add", "sub"):
        (a, b), (c, d) = (value_range(operand, steps - 1) for operand in op.inputs)
        low, high = (a + c, b + d) if op.function.data == "add" else (a - d, b - c)
    return (low, high) if least <= low and high <= most else (least, most)  # or else it may wrap


def _extremes(values: Array) -> tuple[int, int]:
    wide = DType.of(values.dtype).widened.convert(values)
    return int(wide.min(initial=0)), int(wide.max(initial=0))
