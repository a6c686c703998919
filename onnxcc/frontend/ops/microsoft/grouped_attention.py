"""The attention that language models are exported with: grouped heads over a key-value cache."""

from __future__ import annotations

from functools import partial

from onnxcc.dialects import dims
from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.arithmetic import equal, maximum, minimum, select
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.shapes import as_size, require
from onnxcc.dialects.builders.tensors import Tensor, iota, narrow, reshape, unsqueeze, with_shape
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.heads import (
    attend,
    merge_heads,
    require_rank,
    require_together,
    split,
    split_heads,
)
from onnxcc.frontend.ops.microsoft import caches, microsoft
from onnxcc.frontend.ops.microsoft.cached_attention import CachedAttention, visible_keys
from onnxcc.frontend.ops.microsoft.normalization import normalize
from onnxcc.frontend.ops.rotary import rotate


def _by_head(
    query: Tensor, key: Tensor | None, value: Tensor | None, count: int, groups: int
) -> list[Tensor]:
    """Without a key and a value, the query holds all three."""
    if groups < 1 or count % groups:
        raise CompileError(f"{count} heads do not make {groups} groups")
    require_together(key, value, "a key and a value")
    if key is None or value is None:
        return split(split_heads(query, count + 2 * groups), 1, count, groups, groups)
    query, key, value = split_heads(query, count), *(split_heads(x, groups) for x in (key, value))
    return [
        query,
        *(with_shape(x, [query.shape[0], *key.shape[1:3], x.shape[3]]) for x in (key, value)),
    ]


def _rotated(
    query: Tensor,
    key: Tensor,
    angles: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
) -> tuple[Tensor, Tensor]:
    if cos is None or sin is None:
        raise CompileError("do_rotary needs the tables of cosines and sines")
    require(dims.le(key.shape[2], query.shape[2]), "there are more new keys than queries")
    return (
        rotate(query, angles, cos, sin, interleaved),
        rotate(key, narrow(angles, 1, 0, key.shape[2]), cos, sin, interleaved),
    )


@microsoft("GroupQueryAttention")
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens_k: Tensor,
    total_sequence_length: Dim,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    query_seqlens: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: bool = True,
    do_rotary: bool = False,
    k_norm_epsilon: float = 0,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float = 0,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: bool = False,
    scale: float = 0,
    sliding_window_cache: bool = False,
    smooth_softmax: int = 0,
    softcap: float = 0,
    v_quant_type: str = "NONE",
) -> list[Tensor]:
    require_together(past_key, past_value, "a past key and a past value")
    require_together(q_norm_weight, k_norm_weight, "q_norm_weight and k_norm_weight")
    if sliding_window_cache and (local_window_size < 1 or past_key is None or qk_output):
        raise CompileError("sliding_window_cache needs a past and a window, and has no qk_output")
    query, key, value = _by_head(query, key, value, num_heads, kv_num_heads)
    key_format = caches.CacheFormat.of(k_quant_type, k_scale, kv_cache_bit_width, key)
    value_format = caches.CacheFormat.of(v_quant_type, v_scale, kv_cache_bit_width, value)
    batch, _, length, _ = query.shape
    total = as_size(total_sequence_length)
    ends = reshape(seqlens_k, [batch]).cast(DType.I64) + 1
    if query_seqlens is None:
        queries, added = (tensors.full([batch], x.shape[2], DType.I64) for x in (query, key))
    else:
        queries = added = reshape(query_seqlens, [batch]).cast(DType.I64)
    positions = unsqueeze(maximum(ends - queries, 0), 1) + iota(length)

    if q_norm_weight is not None and k_norm_weight is not None:
        query = normalize(query, q_norm_weight, q_norm_epsilon or qk_norm_epsilon, False)
        key = normalize(key, k_norm_weight, k_norm_epsilon or qk_norm_epsilon, False)
        query, key = query.cast(value.dtype), key.cast(value.dtype)
    if do_rotary:
        angles = minimum(positions, total - 1)  # padding may lie beyond the tables
        if position_ids is not None:
            angles = _given_positions(position_ids, batch, length, total, query_seqlens is None)
        query, key = _rotated(query, key, angles, cos, sin, rotary_interleaved)

    key, value = key_format.encode(key), value_format.encode(value)
    if past_key is None or past_value is None:
        past_key, past_value = narrow(key, 2, 0, 0), narrow(value, 2, 0, 0)
    require_rank(past_key, 4, "the past")
    past_value = with_shape(past_value, tensors.replaced(past_value.shape, 2, past_key.shape[2]))
    if head_sink is None and smooth_softmax == 1:
        head_sink = tensors.full([num_heads], 0, query.dtype)

    attention = CachedAttention(
        partial(attend, query, scale=scale or None, softcap=softcap, sinks=head_sink),
        (past_key, past_value),
        (key, value),
        (key_format, value_format),
        positions,
        ends,
        added,
        total,
        attention_bias,
        causal,
        local_window_size,
        qk_output,
    )
    if sliding_window_cache:
        return attention.windowed()
    return attention.appended() if attention.fills_past else attention.in_buffer()


def _given_positions(ids: Tensor, batch: Dim, length: Dim, total: Dim, may_start: bool) -> Tensor:
    """A first prompt counts on from the first id, and ignores the others."""
    ids = tensors.broadcast_to(ids, [batch, length])
    is_first = dims.eq(length, total) if may_start else 0

    def element(entry: Dim, position: Dim) -> Scalar:
        return select(scalars.integer(is_first) > 0, ids[0, 0] + position, ids[entry, position])

    return tensors.compute([batch, length], element)


@microsoft("SparseAttention")
def sparse_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor,
    past_value: Tensor,
    block_row_indices: Tensor,
    block_col_indices: Tensor,
    total_sequence_length: Dim,
    key_total_sequence_lengths: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    sparse_block_size: int,
    do_rotary: bool = False,
    rotary_interleaved: bool = False,
    scale: float = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Causal attention in which a block of queries sees only some blocks of keys (Phi-3-small)."""
    query, key, value = _by_head(query, key, value, num_heads, kv_num_heads)
    require_rank(past_key, 4, "the past")
    batch, _, length, _ = query.shape
    total, stored = as_size(total_sequence_length), past_key.shape[2]
    require(dims.le(total, stored), "a cache of {} cannot hold {} positions", stored, total)
    past_value = with_shape(past_value, past_key.shape)
    ends = reshape(key_total_sequence_lengths, [batch]).cast(DType.I64)
    added, dropped = (tensors.full([batch], count, DType.I64) for count in (length, 0))
    kept = caches.kept_lengths(ends, added, dropped, total, stored)
    positions = minimum(unsqueeze(kept, 1) + iota(length), total - 1)
    if do_rotary:
        query, key = _rotated(query, key, positions, cos, sin, rotary_interleaved)
    keys = caches.appended(past_key, key, kept, stored)
    values = caches.appended(past_value, value, kept, stored)

    if sparse_block_size < 1:
        raise CompileError(f"a block cannot have {sparse_block_size} positions")
    layouts = _dense_layouts(block_row_indices, block_col_indices, positions / sparse_block_size)
    by_key = tensors.gather(layouts, iota(total) / sparse_block_size, 3)
    count = layouts.shape[1]
    in_layout = tensors.gather(
        by_key, tensors.compute([num_heads], lambda head: scalars.integer(head % count)), 1
    )
    visible = visible_keys(positions, iota(total), ends, True, -1) & in_layout
    used = (narrow(x, 2, 0, total) for x in (keys, values))
    result = attend(query, *used, scale=scale or None, visible=visible)
    return merge_heads(result.output), keys, values


def _dense_layouts(offsets: Tensor, columns: Tensor, rows: Tensor) -> Tensor:
    """The `rows` of matrices of blocks in CSR form, as flags of [batch, layout, query, block]."""
    require_rank(offsets, 2, "block_row_indices")
    count, edges = offsets.shape
    columns = with_shape(columns, [count, columns.shape[-1]])

    def element(entry: Dim, layout: Dim, query: Dim, block: Dim) -> Scalar:
        row = scalars.checked_index(rows[entry, query], edges - 1, from_end=False)
        start, end = (offsets[layout, row + i].cast(DType.I64) for i in (0, 1))
        fits = (start >= 0) & (start <= end) & (end <= columns.shape[1])
        scalars.check(fits, "block_row_indices runs from {} to {}", start, end)

        def step(i: Dim, found: Scalar) -> list[Scalar]:
            return [found | equal(columns[layout, start.index() + i].cast(DType.I64), block)]

        return scalars.repeat((end - start).index(), [Scalar.literal(False, DType.BOOL)], step)[0]

    return tensors.compute([rows.shape[0], count, rows.shape[1], as_size(edges - 1)], element)
