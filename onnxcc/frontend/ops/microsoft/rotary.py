"""ONNX Runtime's rotary embeddings, with one position for each token or, for images, three."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxcc.dialects import dims
from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.shapes import require, same_size
from onnxcc.dialects.builders.tensors import Tensor, iota, narrow, reshape, with_shape
from onnxcc.dialects.dims import Dim
from onnxcc.errors import CompileError
from onnxcc.frontend.heads import merge_heads, require_rank, split_heads
from onnxcc.frontend.ops.microsoft import microsoft
from onnxcc.frontend.ops.rotary import rotate, rotate_by_angles


def _by_head(x: Tensor, table: Tensor, num_heads: int) -> Tensor:
    require_rank(table, 2, "a table of angles")
    return x if x.rank == 4 else split_heads(x, num_heads or x.shape[-1] // (2 * table.shape[1]))


def _with_pairs(table: Tensor, pairs: int) -> Tensor:
    """ONNX Runtime reads a wider table's memory as rows of `pairs`, and not its first columns."""
    require_rank(table, 2, "a table of angles")
    rows, width = table.shape
    require(dims.le(pairs, width), "a table of {} angles has no {} pairs", width, pairs)
    return reshape(narrow(reshape(table, [table.size]), 0, 0, rows * pairs), [rows, pairs])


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
    by_head = _by_head(x, cos, num_heads)
    if rotary_embedding_dim:
        cos, sin = (_with_pairs(table, rotary_embedding_dim // 2) for table in (cos, sin))
    if position_ids.rank < 2:  # only the first position is given
        position_ids = reshape(position_ids, ()) + iota(by_head.shape[2])
    y = rotate(by_head, position_ids, cos, sin, interleaved)
    return y if x.rank == 4 else merge_heads(y)


def _streams(sections: Sequence[int], is_interleaved: bool) -> Tensor:
    """For each pair, which position turns it: 0 for time, 1 for height and 2 for width."""
    if not is_interleaved:
        return tensors.constant(np.repeat(np.arange(3), sections))
    streams = np.zeros(sum(sections), np.int64)
    for stream in (1, 2):
        streams[stream : 3 * sections[stream] : 3] = stream
    return tensors.constant(streams)


@microsoft("MRotaryEmbedding")
def multimodal_rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    mrope_section: Sequence[int],
    interleaved: bool = False,
    is_packed_batching: bool = False,
    mrope_layout: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
) -> Tensor:
    if len(mrope_section) != 3 or min(mrope_section) < 0 or mrope_layout not in (0, 1):
        raise CompileError("it takes three sizes of sections, and an mrope_layout of 0 or 1")
    by_head, pairs = _by_head(x, cos, num_heads), sum(mrope_section)
    batch, _, length, size = by_head.shape
    turned = rotary_embedding_dim or size
    same_size(pairs, turned // 2, "mrope_section has {} pairs, and must have {}")
    positions, count = with_shape(position_ids, [3, batch, length]), cos.shape[0]
    streams = _streams(mrope_section, mrope_layout == 1)

    def angles(table: Tensor) -> Tensor:
        table = with_shape(table, [count, pairs])

        def element(entry: Dim, position: Dim, pair: Dim) -> Scalar:
            row = positions[streams[pair].index(3), entry, position]
            return table[scalars.checked_index(row, count, from_end=False), pair].widen() * scale

        return tensors.compute([batch, length, pairs], element)

    y = rotate_by_angles(by_head, angles(cos), angles(sin), interleaved)
    return y if x.rank == 4 else merge_heads(y)
