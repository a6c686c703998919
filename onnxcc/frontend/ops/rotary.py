"""Rotary position embeddings (RoPE): the rotation itself, and the standard's operator."""

from __future__ import annotations

from onnxcc.dialects import dims
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.arithmetic import equal, select
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.builders.shapes import as_size, require
from onnxcc.dialects.builders.tensors import Tensor, reshape, with_shape
from onnxcc.dialects.dims import Dim
from onnxcc.errors import CompileError
from onnxcc.frontend.heads import merge_heads, require_rank, split, split_heads
from onnxcc.frontend.registry import operator


def rotate_by_angles(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotate pairs of features by angles of [batch, position, pair]. Further features stay."""
    size, pairs = x.shape[3], cos.shape[2]
    require(dims.le(2 * pairs, size), "a head of {} has no {} pairs", size, pairs)
    cos, sin = (tensors.unsqueeze(angles.widen(), 1) for angles in (cos, sin))
    turned, rest = split(x.widen(), 3, 2 * pairs, as_size(size - 2 * pairs))
    if interleaved:
        return tensors.concat([_rotate_neighbours(turned, cos, sin), rest], 3).cast(x.dtype)
    first, second = split(reshape(turned, [*x.shape[:3], 2, pairs]), 3, 1, 1)
    real, imaginary = tensors.squeeze(first, 3), tensors.squeeze(second, 3)
    parts = real * cos - imaginary * sin, real * sin + imaginary * cos
    paired = tensors.concat([tensors.unsqueeze(part, 3) for part in parts], 3)
    return tensors.concat([reshape(paired, turned.shape), rest], 3).cast(x.dtype)


def _rotate_neighbours(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Each feature is computed in its own place, so that a vector needs one swap and no scatter."""
    cos, sin = (tensors.broadcast_to(each, [*x.shape[:3], each.shape[3]]) for each in (cos, sin))

    def element(*index: Dim) -> Scalar:
        *row, feature = index
        partner = x[*row, feature + 1 - 2 * (feature % 2)]
        signed = select(equal(integer(feature % 2), 0), -partner, partner)
        return x[index] * cos[*row, feature // 2] + signed * sin[*row, feature // 2]

    return tensors.compute(x.shape, element)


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
