"""Rotary position embeddings (RoPE): the rotation itself, and the standard's operator."""

from __future__ import annotations

from onnxcc.dialects import dims
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.tensors import Tensor, reshape, with_shape
from onnxcc.errors import CompileError
from onnxcc.frontend.heads import merge_heads, require_rank, split, split_heads
from onnxcc.frontend.registry import operator


def rotate_by_angles(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotate pairs of features by angles of [batch, position, pair]. Further features stay."""
    size, pairs = x.shape[3], cos.shape[2]
    tensors.require(dims.le(2 * pairs, size), "a head of {} has no {} pairs", size, pairs)
    cos, sin = (tensors.unsqueeze(angles.widen(), 1) for angles in (cos, sin))
    turned, rest = split(x.widen(), 3, 2 * pairs, tensors.as_size(size - 2 * pairs))
    side = 4 if interleaved else 3
    paired = reshape(turned, [*x.shape[:3], *((pairs, 2) if interleaved else (2, pairs))])
    real, imaginary = (tensors.squeeze(half, side) for half in split(paired, side, 1, 1))
    parts = real * cos - imaginary * sin, real * sin + imaginary * cos
    paired = tensors.concat([tensors.unsqueeze(part, side) for part in parts], side)
    return tensors.concat([reshape(paired, turned.shape), rest], 3).cast(x.dtype)


def rotate(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turn pairs of each head's features by the angles of `positions`, which are [batch, position].

    The tables have a row for each position and a column for each pair.
    """
    require_rank(cos, 2, "a table of angles")
    rows = tensors.broadcast_to(positions, [x.shape[0], x.shape[2]])
    cos, sin = (tensors.look_up(with_shape(table, cos.shape), rows) for table in (cos, sin))
    return rotate_by_angles(x, cos, sin, interleaved)


@operator("RotaryEmbedding", since=23)
def standard_rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    """The standard's body would count a negative position from the end of the tables."""
    if x.rank != 4 and num_heads < 1:
        raise CompileError("an input without an axis of heads needs num_heads")
    by_head = x if x.rank == 4 else split_heads(x, num_heads)
    batch, _, length, size = by_head.shape
    pairs = (rotary_embedding_dim or size) // 2
    cos, sin = (with_shape(table, [*table.shape[:-1], pairs]) for table in (cos, sin))
    if position_ids is None:
        cos, sin = (tensors.broadcast_to(table, [batch, length, pairs]) for table in (cos, sin))
        y = rotate_by_angles(by_head, cos, sin, interleaved)
    else:
        y = rotate(by_head, position_ids, cos, sin, interleaved)
    return y if x.rank == 4 else merge_heads(y)
