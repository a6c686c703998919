"""Attention with a key and a value for every head, as BERT, GPT-2 and Whisper are optimised to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxcc.dialects import dims
from onnxcc.dialects.builders import products, tensors
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.tensors import Tensor, iota, squeeze, unsqueeze
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.binding import call_operator
from onnxcc.frontend.ops.microsoft import heads, microsoft
from onnxcc.frontend.ops.microsoft.heads import require_rank, split, split_heads
from onnxcc.frontend.ops.microsoft.qlinear import matmul_integer_to_float
from onnxcc.frontend.registry import Node

MASK_FILTER_VALUE = -10000.0


def _is_padding(mask: Tensor, batch: Dim, length: Dim, total: Dim) -> Tensor:
    """From any form of mask, something that broadcasts to [batch, head, query, key]."""
    if mask.rank == 4:  # a square for the longest sequence, of which the last rows so far apply
        fits = dims.le(length, total) * dims.le(total, dims.minimum(*mask.shape[2:]))
        tensors.require(fits, "the mask does not reach position {}", total)
        return (
            tensors.strided(mask, [0, 0, total - length, 0], [*mask.shape[:2], length, total]) < 1
        )
    if mask.rank in (2, 3):
        return unsqueeze(mask, *range(1, 5 - mask.rank)) < 1
    require_rank(mask, 1, "a mask of lengths")
    has_starts = dims.eq(mask.size, 2 * batch)
    fits = dims.maximum(dims.eq(mask.size, batch), has_starts, dims.eq(mask.size, 3 * batch + 2))
    tensors.require(fits, "a mask of {} lengths does not fit a batch of {}", mask.size, batch)

    def element(entry: Dim, key: Dim) -> Scalar:
        start = mask[entry + has_starts * batch].cast(DType.I64) * has_starts
        return (start > key) | (mask[entry].cast(DType.I64) <= key)

    return unsqueeze(tensors.compute([batch, total], element), 1, 2)


def _unstack(x: Tensor, axis: int, count: int) -> list[Tensor]:
    require_rank(x, 5, "a packed input")
    return [squeeze(part, axis) for part in split(x, axis, *[1] * count)]


@microsoft("MultiHeadAttention")
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = MASK_FILTER_VALUE,
    scale: float = 0,
    unidirectional: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if past_sequence_length is not None or cache_indirection is not None:
        raise CompileError("a past that shares its buffer with the present is not supported")

    def unpacked(x: Tensor, count: int) -> list[Tensor]:
        return [tensors.move_axis(part, 2, 1) for part in _unstack(x, 3, count)]

    if key is None:
        parts = unpacked(query, 3)
    elif value is None:
        parts = [split_heads(query, num_heads), *unpacked(key, 2)]
    else:
        parts = [x if x.rank == 4 else split_heads(x, num_heads) for x in (query, key, value)]
    if bias is not None:
        terms = split(bias, 0, *(num_heads * x.shape[3] for x in parts))
        is_cached = key is not None and key.rank == 4  # and so has had its bias
        for i in range(1 if is_cached else 3):
            parts[i] += tensors.reshape(terms[i], [num_heads, 1, parts[i].shape[3]])
    query, key, value = parts
    batch, _, length, _ = query.shape
    past: Dim = 0
    if past_key is not None and past_value is not None:
        key, value = tensors.concat([past_key, key], 2), tensors.concat([past_value, value], 2)
        past = past_key.shape[2]
    elif past_key is not None or past_value is not None:
        raise CompileError("it takes a past key and a past value together")
    total, padding, visible = key.shape[2], None, None
    if mask is not None:
        is_padding = _is_padding(mask, batch, length, total)
        padding = is_padding.cast(query.dtype.widened) * mask_filter_value
    if unidirectional:  # the last query is the newest position, however many keys there are
        rows = unsqueeze(iota(length), 1)
        visible = (iota(total) <= rows + past) | (rows >= length - 1)
    y, scores = heads.attend(
        query, key, value, padding, attention_bias, scale=scale, visible=visible
    )
    return y, key, value, scores


def _self_attention(
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    attention_bias: Tensor | None,
    *,
    num_heads: int,
    do_rotary: bool = False,
    mask_filter_value: float = MASK_FILTER_VALUE,
    past_present_share_buffer: bool = False,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0,
    unidirectional: bool = False,
    node: Node,
) -> list[Tensor]:
    """`projected` holds the queries, keys and values side by side."""
    if do_rotary or past_present_share_buffer:
        raise CompileError("do_rotary and past_present_share_buffer are not supported")
    require_rank(projected, 3, "the input")
    if len(qkv_hidden_sizes) not in (0, 3) or min(qkv_hidden_sizes, default=0) < 0:
        raise CompileError(f"qkv_hidden_sizes {list(qkv_hidden_sizes)} are not three sizes")
    thirds = [projected.shape[2] // 3] * 3
    query, key, value = split(projected, 2, *(qkv_hidden_sizes or thirds))
    y, *present, _ = multi_head_attention(
        *(query, key, value, None, mask, attention_bias),
        *([] if past is None else _unstack(past, 0, 2)),
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )
    if not any(node.outputs[1:]):  # keys and values of different sizes have no common present
        return [y]
    return [y, tensors.concat([unsqueeze(x, 0) for x in present], 0)]


@microsoft("Attention")
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    *,
    node: Node,
    **attributes: Any,
) -> Any:
    projected = products.matmul(x.widen(), weights.widen())
    if bias is not None:
        projected += tensors.with_shape(bias.widen(), projected.shape[-1:])
    inputs = [projected.cast(x.dtype), mask, past, attention_bias]
    return call_operator(_self_attention, node, inputs, attributes)


@microsoft("QAttention")
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weights_scale: Tensor,
    mask: Tensor | None = None,
    x_zero_point: Tensor | None = None,
    weights_zero_point: Tensor | None = None,
    past: Tensor | None = None,
    *,
    node: Node,
    **attributes: Any,
) -> Any:
    projected = matmul_integer_to_float(
        x, weights, x_scale, weights_scale, x_zero_point, weights_zero_point, bias
    )
    return call_operator(_self_attention, node, [projected, mask, past, None], attributes)
