"""What the attention operators share. Heads are laid out as [batch, head, position, feature]."""

from __future__ import annotations

import math
from dataclasses import dataclass

from onnxcc.dialects import dims
from onnxcc.dialects.builders import contractions, tensors
from onnxcc.dialects.builders.arithmetic import select, sqrt, tanh
from onnxcc.dialects.builders.shapes import require
from onnxcc.dialects.builders.tensors import Tensor, narrow, replaced, reshape, with_shape
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError


def require_rank(x: Tensor, rank: int, name: str) -> None:
    if x.rank != rank:
        raise CompileError(f"{name} must have rank {rank}, not {x.rank}")


def require_together(first: Tensor | None, second: Tensor | None, names: str) -> None:
    """Refuse one of two optional inputs without the other, which would be silently ignored."""
    if (first is None) != (second is None):
        raise CompileError(f"it takes {names} together")


def split_heads(x: Tensor, count: Dim) -> Tensor:
    """Split [batch, position, feature] into `count` heads."""
    require_rank(x, 3, "a query, key or value")
    require(dims.le(1, count), "there cannot be {} heads", count)
    return tensors.move_axis(reshape(x, [*x.shape[:2], count, x.shape[2] // count]), 2, 1)


def merge_heads(x: Tensor) -> Tensor:
    batch, count, length, size = x.shape
    return reshape(tensors.move_axis(x, 1, 2), [batch, length, count * size])


def split(x: Tensor, axis: int, *sizes: Dim) -> list[Tensor]:
    x = with_shape(x, replaced(x.shape, axis, sum(sizes)))
    return [narrow(x, axis, sum(sizes[:i]), size) for i, size in enumerate(sizes)]


def repeat_heads(x: Tensor, count: Dim, axis: int = 1) -> Tensor:
    """A view with `count` heads along `axis`, in which consecutive heads share one of `x`."""
    shared = x.shape[axis]
    if shared == count:
        return x
    is_even = dims.le(1, shared) * dims.eq(count % shared, 0) if shared != 0 else 0
    require(is_even, "{} heads do not make {} groups", count, shared)
    groups = replaced(x.shape, axis, shared, count // shared)
    copies = tensors.broadcast_to(tensors.unsqueeze(x, axis + 1), groups)
    return reshape(copies, replaced(x.shape, axis, count))


def scaled(x: Tensor, scale: float | None, head_size: Dim) -> Tensor:
    """`x` times `scale`, which by default is 1 / sqrt(head_size)."""
    return x * (1 / sqrt(Tensor.literal(head_size, x.dtype)) if scale is None else scale)


@dataclass(frozen=True)
class Attention:
    """The output of attention, and its intermediate [batch, head, query, key] tensors."""

    output: Tensor
    scores: Tensor
    capped: Tensor
    biased: Tensor
    masked: Tensor
    weights: Tensor


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *biases: Tensor | None,
    scale: float | None = None,
    softcap: float = 0,
    visible: Tensor | None = None,
    has_unseen_keys: bool = True,
    sinks: Tensor | None = None,
    precision: DType = DType.F32,
) -> Attention:
    """Scaled dot-product attention. A row whose keys are all hidden or score -inf gives zeros.

    `visible` broadcasts to the scores. It selects among them, since no bias could hide a NaN.
    Without `has_unseen_keys`, the caller knows that some query sees each key.
    `sinks` has a score for each head that takes its share of the softmax and has no value.
    `precision` is the least that the softmax is computed in.
    """
    batch, count, length, size = query.shape
    key = with_shape(key, [batch, *key.shape[1:3], size])
    value = with_shape(value, [*key.shape[:3], value.shape[3]])
    keys = tensors.move_axis(repeat_heads(key, count), 2, 3)
    raw = scaled(contractions.matmul(query.widen(), keys.widen()), scale, size)
    masked = biased = capped = softcap * tanh(raw / softcap) if softcap > 0 else raw
    for bias in biases:
        if bias is not None:
            masked = biased = biased + tensors.broadcast_to(bias.cast(raw.dtype), raw.shape)
    if visible is not None:
        masked = select(tensors.broadcast_to(visible, raw.shape), biased, -math.inf)
        value = _without_unseen(value, visible) if has_unseen_keys else value
    logits = masked.cast(precision) if precision.bits > masked.dtype.bits else masked
    if sinks is not None:
        column = reshape(sinks.cast(logits.dtype), [count, 1, 1])
        column = tensors.broadcast_to(column, [batch, count, length, 1])
        logits = tensors.concat([logits, column], 3)
    weights = narrow(tensors.masked_softmax(logits), 3, 0, raw.shape[3]).cast(raw.dtype)
    output = contractions.matmul(weights.cast(value.dtype), repeat_heads(value, count))
    return Attention(output.cast(query.dtype), raw, capped, biased, masked, weights)


def _without_unseen(value: Tensor, visible: Tensor) -> Tensor:
    """Zero the values that no query sees, such as a cache's unused part, since 0 * NaN is NaN."""
    is_seen = tensors.reduce("max", tensors.to_rank(visible, 4), [1, 2])
    return select(tensors.broadcast_to(tensors.move_axis(is_seen, 3, 2), value.shape), value, 0)
