"""The attention and the position embedding that language models are exported with."""

from __future__ import annotations

from onnxcc.dialects import dims
from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.arithmetic import maximum, minimum, select
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.tensors import Tensor, iota, narrow, reshape, unsqueeze, with_shape
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.ops.microsoft import heads, microsoft
from onnxcc.frontend.ops.microsoft.heads import require_rank, split, split_heads
from onnxcc.frontend.ops.microsoft.normalization import normalize


@microsoft("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    is_packed_batching: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
) -> Tensor:
    """ONNX Runtime takes `scale` and does not use it."""
    require_rank(cos, 2, "a table of angles")
    if rotary_embedding_dim:
        pairs = rotary_embedding_dim // 2
        cos, sin = (with_shape(table, [table.shape[0], pairs]) for table in (cos, sin))
    by_head = x if x.rank == 4 else split_heads(x, num_heads or x.shape[-1] // (2 * cos.shape[1]))
    if position_ids.rank < 2:  # only the first position is given
        position_ids = reshape(position_ids, ()) + iota(by_head.shape[2])
    y = heads.rotate(by_head, position_ids, cos, sin, interleaved)
    return y if x.rank == 4 else heads.merge_heads(y)


def _kept_lengths(ends: Tensor, added: Tensor, total: Dim, stored: Dim) -> Tensor:
    """How many positions of the past each entry of the batch keeps, checked to be there."""

    def element(entry: Dim) -> Scalar:
        end, count = ends[entry], added[entry]
        message = "seqlens_k gives a length of {}, and total_sequence_length is {}"
        scalars.check((end >= 0) & (end <= total), message, end, total)
        kept = maximum(end - count, 0)
        message = "{} new positions need a past of {}, and it has {}"
        scalars.check((count >= 0) & (kept <= stored), message, count, kept, stored)
        return kept

    return tensors.compute(ends.shape, element)


def _appended(past: Tensor, new: Tensor, kept: Tensor, capacity: Dim) -> Tensor:
    """The first `kept` positions of the past, then the new ones, then zeros."""
    batch, count, length, size = new.shape
    if past.dtype is not new.dtype:
        raise CompileError(f"a cache of {past.dtype} for values of {new.dtype} is not supported")
    past = with_shape(past, [batch, count, past.shape[2], size])

    def element(entry: Dim, head: Dim, position: Dim, feature: Dim) -> Scalar:
        row, zero = position - kept[entry].index(), Scalar.literal(0, new.dtype)
        old = scalars.guarded(
            scalars.integer(row) < 0, lambda: past[entry, head, position, feature], zero
        )
        is_new = scalars.within([row], [length])
        return scalars.guarded(is_new, lambda: new[entry, head, row, feature], old)

    return tensors.compute([batch, count, capacity, size], element)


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
) -> tuple[Tensor, Tensor, Tensor]:
    """Each entry of the batch has its own length, and the past may be a longer buffer than that."""
    if sliding_window_cache or qk_output or {k_quant_type, v_quant_type} != {"NONE"}:
        raise CompileError("qk_output, and a windowed or quantised cache, are not supported")
    if kv_num_heads < 1 or num_heads % kv_num_heads:
        raise CompileError(f"{num_heads} heads do not make {kv_num_heads} groups")
    if key is None or value is None:
        packed = split_heads(query, num_heads + 2 * kv_num_heads)
        query, key, value = split(packed, 1, num_heads, kv_num_heads, kv_num_heads)
    else:
        query = split_heads(query, num_heads)
        key, value = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    if past_key is None or past_value is None:
        past_key, past_value = narrow(key, 2, 0, 0), narrow(value, 2, 0, 0)
    require_rank(past_key, 4, "the past")
    batch, _, length, _ = query.shape
    key, value = (with_shape(x, [batch, *key.shape[1:3], x.shape[3]]) for x in (key, value))
    total, stored = tensors.as_size(total_sequence_length), past_key.shape[2]
    past_value = with_shape(past_value, tensors.replaced(past_value.shape, 2, stored))

    ends = reshape(seqlens_k, [batch]).cast(DType.I64) + 1
    if query_seqlens is None:
        queries, added = (tensors.full([batch], x.shape[2], DType.I64) for x in (query, key))
    else:
        queries = added = reshape(query_seqlens, [batch]).cast(DType.I64)
    kept = _kept_lengths(ends, added, total, stored)
    positions = unsqueeze(maximum(ends - queries, 0), 1) + iota(length)

    if q_norm_weight is not None and k_norm_weight is not None:
        query = normalize(query, q_norm_weight, q_norm_epsilon or qk_norm_epsilon, False)
        key = normalize(key, k_norm_weight, k_norm_epsilon or qk_norm_epsilon, False)
        query, key = query.cast(value.dtype), key.cast(value.dtype)
    if do_rotary:
        if cos is None or sin is None:
            raise CompileError("do_rotary needs the tables of cosines and sines")
        angles = minimum(positions, total - 1)  # padding may lie beyond the tables
        if position_ids is not None:
            angles = _given_positions(position_ids, batch, length, total, query_seqlens is None)
        query = heads.rotate(query, angles, cos, sin, rotary_interleaved)
        tensors.require(dims.le(key.shape[2], length), "there are more new keys than queries")
        key = heads.rotate(key, narrow(angles, 1, 0, key.shape[2]), cos, sin, rotary_interleaved)
    present_key = _appended(past_key, key, kept, dims.maximum(total, stored))
    present_value = _appended(past_value, value, kept, dims.maximum(total, stored))

    visible = iota(total) < reshape(ends, [batch, 1, 1, 1])
    distance = unsqueeze(positions, 1, 3) - iota(total)
    if causal:
        visible &= distance >= 0
    if local_window_size >= 0:
        visible &= distance < local_window_size
    if head_sink is None and smooth_softmax == 1:
        head_sink = tensors.full([num_heads], 0, query.dtype)
    y, _ = heads.attend(
        query,
        narrow(present_key, 2, 0, total),
        narrow(present_value, 2, 0, total),
        attention_bias,
        scale=scale,
        softcap=softcap,
        visible=visible,
        sinks=head_sink,
    )
    return y, present_key, present_value


def _given_positions(ids: Tensor, batch: Dim, length: Dim, total: Dim, may_start: bool) -> Tensor:
    """A first prompt counts on from the first id, and ignores the others."""
    ids = tensors.broadcast_to(ids, [batch, length])
    is_first = dims.eq(length, total) if may_start else 0

    def element(entry: Dim, position: Dim) -> Scalar:
        return select(scalars.integer(is_first) > 0, ids[0, 0] + position, ids[entry, position])

    return tensors.compute([batch, length], element)
