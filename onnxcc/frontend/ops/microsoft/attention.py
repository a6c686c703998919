"""Attention with a key and a value for every head, as BERT, GPT-2 and Whisper are optimised to."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from onnxcc.dialects import dims
from onnxcc.dialects.builders import contractions, scalars, tensors
from onnxcc.dialects.builders.arithmetic import select
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.shapes import as_size, require
from onnxcc.dialects.builders.tensors import Tensor, iota, narrow, squeeze, unsqueeze, with_shape
from onnxcc.dialects.builders.updates import write_rows
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.binding import call_operator
from onnxcc.frontend.heads import (
    attend,
    merge_heads,
    require_rank,
    require_together,
    split,
    split_heads,
)
from onnxcc.frontend.ops.microsoft import microsoft
from onnxcc.frontend.ops.microsoft.qlinear import matmul_integer_to_float
from onnxcc.frontend.registry import Node

MASK_FILTER_VALUE = -10000.0


def _is_padding(mask: Tensor, batch: Dim, length: Dim, total: Dim) -> Tensor:
    """Convert any form of mask to padding flags that broadcast to [batch, head, query, key]."""
    if mask.rank == 4:  # a square for the longest sequence, of which the last rows so far apply
        fits = dims.le(length, total) * dims.le(total, dims.minimum(*mask.shape[2:]))
        require(fits, "the mask does not reach position {}", total)
        return (
            tensors.strided(mask, [0, 0, total - length, 0], [*mask.shape[:2], length, total]) < 1
        )
    if mask.rank in (2, 3):
        return unsqueeze(mask, *range(1, 5 - mask.rank)) < 1
    require_rank(mask, 1, "a mask of lengths")
    has_starts = dims.eq(mask.size, 2 * batch)
    fits = dims.maximum(dims.eq(mask.size, batch), has_starts, dims.eq(mask.size, 3 * batch + 2))
    require(fits, "a mask of {} lengths does not fit a batch of {}", mask.size, batch)

    def element(entry: Dim, key: Dim) -> Scalar:
        start = mask[entry + has_starts * batch].cast(DType.I64) * has_starts
        return (start > key) | (mask[entry].cast(DType.I64) <= key)

    return unsqueeze(tensors.compute([batch, total], element), 1, 2)


def _unstack(x: Tensor, axis: int, count: int) -> list[Tensor]:
    require_rank(x, 5, "a packed input")
    return [squeeze(part, axis) for part in split(x, axis, *[1] * count)]


def _written(buffer: Tensor, new: Tensor, start: Dim) -> Tensor:
    """A cache of fixed length, with the new positions in it from `start` on."""
    require_rank(buffer, new.rank, "the past")
    axis = new.rank - 2
    capacity, length = buffer.shape[axis], new.shape[axis]
    buffer = with_shape(buffer, tensors.replaced(new.shape, axis, capacity))
    message = "a cache of {} positions has no room for {} after {}"
    require(dims.le(start + length, capacity), message, capacity, length, start)
    return write_rows(buffer, new, axis, tensors.sizes([start], ()))


def _along_beams(cache: Tensor, indirection: Tensor, past: Dim) -> Tensor:
    """Each beam's history. `indirection` names the beam that holds each of its past positions."""
    require_rank(indirection, 3, "cache_indirection")
    _, beams, reach = indirection.shape
    require(dims.le(past, reach), "cache_indirection does not reach position {}", past)
    indirection = tensors.reshape(indirection, [cache.shape[0], reach])

    def source(entry: Dim, position: Dim) -> Scalar:
        def ancestor() -> Scalar:
            beam = scalars.checked_index(indirection[entry, position], beams, from_end=False)
            return scalars.integer(entry // beams * beams + beam)

        is_shared = (scalars.integer(position) < past) & (scalars.integer(beams) > 1)
        return scalars.guarded(is_shared, ancestor, scalars.integer(entry))

    sources = tensors.compute([cache.shape[0], cache.shape[2]], source)
    return tensors.compute(cache.shape, lambda b, h, t, f: cache[sources[b, t].index(), h, t, f])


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
    past_sequence_length: Dim | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = MASK_FILTER_VALUE,
    scale: float = 0,
    unidirectional: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """With `past_sequence_length`, the past is a preallocated buffer, and so is the present."""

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
        is_cached = key is not None and key.rank == 4  # and already includes its bias
        for i in range(1 if is_cached else 3):
            parts[i] += tensors.reshape(terms[i], [num_heads, 1, parts[i].shape[3]])
    query, key, value = parts
    past: Dim = 0
    present = [key, value]
    require_together(past_key, past_value, "a past key and a past value")
    if past_key is not None and past_value is not None:
        if past_sequence_length is None:
            past = past_key.shape[2]
            present = [tensors.concat(pair, 2) for pair in ([past_key, key], [past_value, value])]
        else:
            past = as_size(past_sequence_length)
            present = [_written(past_key, key, past), _written(past_value, value, past)]
        key, value = (narrow(x, 2, 0, past + key.shape[2]) for x in present)
        if cache_indirection is not None:
            key, value = (_along_beams(x, cache_indirection, past) for x in (key, value))
    y, scores = _masked_attention(
        *(query, key, value, mask, attention_bias), past, mask_filter_value, scale, unidirectional
    )
    return y, present[0], present[1], scores


def _masked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    attention_bias: Tensor | None,
    past: Dim,
    mask_filter_value: float,
    scale: float,
    unidirectional: bool,
) -> tuple[Tensor, Tensor]:
    """The result with its heads merged, and the scores. The first `past` keys are older ones."""
    batch, _, length, _ = query.shape
    total, padding, visible = key.shape[2], None, None
    causal = None
    if unidirectional:  # the last query is the newest position, however many keys there are
        rows = unsqueeze(iota(length), 1)
        visible = causal = (iota(total) <= rows + past) | (rows >= length - 1)
    if mask is not None:
        is_padding = _is_padding(mask, batch, length, total)
        padding = select(is_padding, Tensor.literal(mask_filter_value, query.dtype.widened), 0)
        if mask_filter_value == -math.inf:
            visible = ~is_padding if causal is None else causal & ~is_padding
    result = attend(
        query, key, value, padding, attention_bias, scale=scale or None, visible=visible
    )
    scores = result.biased
    if causal is not None:
        scores = select(causal, scores, scores.dtype.limits[0])
    return merge_heads(result.output), scores.cast(query.dtype)


@microsoft("DecoderMaskedMultiHeadAttention")
def decoder_masked_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Dim | None = None,
    beam_width: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = MASK_FILTER_VALUE,
    output_qk: bool = False,
    past_present_share_buffer: bool = False,
    scale: float = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """MultiHeadAttention for one new token. `cache_indirection`'s shape gives the beam width."""
    if key is None:
        query, key, value = split(query, 2, *[query.shape[-1] // 3] * 3)
    past = past_sequence_length if past_present_share_buffer else None
    return multi_head_attention(
        *(query, key, value, bias, mask, attention_bias, past_key, past_value),
        past,
        cache_indirection,
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
    )


def _self_attention(
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    attention_bias: Tensor | None,
    past_sequence_length: Dim | None = None,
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
    if do_rotary:
        raise CompileError("do_rotary is not supported")
    if past_present_share_buffer and past is not None and past_sequence_length is None:
        raise CompileError("past_present_share_buffer needs past_sequence_length")
    require_rank(projected, 3, "the input")
    if len(qkv_hidden_sizes) not in (0, 3) or min(qkv_hidden_sizes, default=0) < 0:
        raise CompileError(f"qkv_hidden_sizes {list(qkv_hidden_sizes)} are not three sizes")
    thirds = [projected.shape[2] // 3] * 3
    query, key, value = split(projected, 2, *(qkv_hidden_sizes or thirds))
    query, key, value = (split_heads(x, num_heads) for x in (query, key, value))
    old: Dim = 0
    present = []
    # Keys and values of different sizes have no common present, so it is made only if needed.
    if past is not None or any(node.outputs[1:]):
        present = [tensors.concat([unsqueeze(key, 0), unsqueeze(value, 0)], 0)]
    if past is not None:
        require_rank(past, 5, "the past")
        if past_present_share_buffer and past_sequence_length is not None:
            old = as_size(past_sequence_length)
            present = [_written(past, present[0], old)]
        else:
            old, present = past.shape[3], [tensors.concat([past, *present], 3)]
        key, value = _unstack(narrow(present[0], 3, 0, old + key.shape[2]), 0, 2)
    y, _ = _masked_attention(
        *(query, key, value, mask, attention_bias), old, mask_filter_value, scale, unidirectional
    )
    return [y, *present]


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
    projected = contractions.matmul(x.widen(), weights.widen())
    if bias is not None:
        projected += tensors.with_shape(bias.widen(), projected.shape[-1:])
    inputs = [projected.cast(x.dtype), mask, past, attention_bias, past_sequence_length]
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
