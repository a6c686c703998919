"""The standard's Attention. Its function body hides keys by adding -inf, which a NaN survives."""

from __future__ import annotations

import math
from functools import reduce
from operator import and_

from onnxcc.dialects import dims
from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.arithmetic import not_equal
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.shapes import require
from onnxcc.dialects.builders.tensors import Tensor, iota
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.heads import attend, merge_heads, require_rank, require_together, split_heads
from onnxcc.frontend.registry import operator


def _padded(mask: Tensor, total: Dim) -> Tensor:
    """Pad a mask that is shorter than the keys, so that it hides the rest."""
    mask = tensors.to_rank(mask, max(mask.rank, 1))
    if (given := mask.shape[-1]) == total:
        return mask
    require(dims.le(given, total), "a mask of {} keys exceeds the {} given", given, total)

    def element(*index: Dim) -> Scalar:
        hidden = Scalar.literal(-math.inf if mask.dtype.is_float else 0, mask.dtype)
        return scalars.guarded(scalars.within(index[-1:], [given]), lambda: mask[index], hidden)

    return tensors.compute(tensors.replaced(mask.shape, -1, total), element)


@operator("Attention", since=23)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    nonpad_kv_seqlen: Tensor | None = None,
    *,
    is_causal: bool = False,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: DType = DType.F32,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if qk_matmul_output_mode not in range(4) or min(left_window_size, right_window_size) < -1:
        raise CompileError("qk_matmul_output_mode must be 0 to 3, and a window size at least -1")
    if is_merged := query.rank == 3:
        query = split_heads(query, q_num_heads)
        key, value = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    for x in (query, key, value):
        require_rank(x, 4, "a query, key or value")
    batch, _, length, _ = query.shape
    positions = tensors.unsqueeze(iota(length), 1)
    require_together(past_key, past_value, "a past key and a past value")
    if past_key is not None and past_value is not None:
        key, value = tensors.concat([past_key, key], 2), tensors.concat([past_value, value], 2)
        positions += past_key.shape[2]

    columns, conditions, bias = iota(key.shape[2]), [], None
    if nonpad_kv_seqlen is not None:
        ends = tensors.reshape(nonpad_kv_seqlen, [batch, 1, 1, 1]).cast(DType.I64)
        conditions.append(columns < ends)
        if past_key is None:  # the queries are the last of each entry's keys
            positions += ends - length
    if is_causal:
        conditions.append(columns <= positions)
    if left_window_size >= 0:
        conditions.append(positions - columns <= left_window_size)
    if right_window_size >= 0:
        conditions.append(columns - positions <= right_window_size)
    if attn_mask is not None and attn_mask.dtype is DType.BOOL:
        conditions.append(_padded(attn_mask, key.shape[2]))
    elif attn_mask is not None:
        bias = _padded(attn_mask.cast(query.dtype.widened), key.shape[2])
        conditions.append(not_equal(bias, -math.inf))

    result = attend(
        *(query, key, value, bias),
        scale=scale,
        softcap=softcap,
        visible=reduce(and_, conditions) if conditions else None,
        precision=softmax_precision,
    )
    stage = (result.scores, result.capped, result.masked, result.weights)[qk_matmul_output_mode]
    y = merge_heads(result.output) if is_merged else result.output
    return y, key, value, stage.cast(query.dtype)
