"""What the attention operators share. Heads are laid out as [batch, head, position, feature]."""

from __future__ import annotations

from onnxcc.dialects import dims
from onnxcc.dialects.builders import products, tensors
from onnxcc.dialects.builders.arithmetic import select, sqrt, tanh
from onnxcc.dialects.builders.tensors import Tensor, narrow, replaced, reshape, with_shape
from onnxcc.dialects.dims import Dim
from onnxcc.errors import CompileError


def require_rank(x: Tensor, rank: int, name: str) -> None:
    if x.rank != rank:
        raise CompileError(f"{name} must have rank {rank}, not {x.rank}")


def split_heads(x: Tensor, count: Dim) -> Tensor:
    """From [batch, position, feature]."""
    require_rank(x, 3, "a query, key or value")
    tensors.require(dims.le(1, count), "there cannot be {} heads", count)
    return tensors.move_axis(reshape(x, [*x.shape[:2], count, x.shape[2] // count]), 2, 1)


def merge_heads(x: Tensor) -> Tensor:
    batch, count, length, size = x.shape
    return reshape(tensors.move_axis(x, 1, 2), [batch, length, count * size])


def split(x: Tensor, axis: int, *sizes: Dim) -> list[Tensor]:
    x = with_shape(x, replaced(x.shape, axis, sum(sizes)))
    return [narrow(x, axis, sum(sizes[:i]), size) for i, size in enumerate(sizes)]


def rotate(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turn pairs of features by the angles of `positions`, which are [batch, position].

    The tables have a column for each pair. Any further features stay as they are.
    """
    require_rank(cos, 2, "a table of angles")
    batch, _, length, size = x.shape
    pairs = cos.shape[1]
    tensors.require(dims.le(2 * pairs, size), "a head of {} has no {} pairs", size, pairs)
    positions = tensors.unsqueeze(tensors.broadcast_to(positions, [batch, length]), 1)
    cos, sin = (tensors.look_up(with_shape(t, cos.shape), positions).widen() for t in (cos, sin))
    turned, rest = split(x.widen(), 3, 2 * pairs, tensors.as_size(size - 2 * pairs))
    side = 4 if interleaved else 3
    halves = reshape(turned, [*x.shape[:3], *((pairs, 2) if interleaved else (2, pairs))])
    real, imaginary = (tensors.squeeze(half, side) for half in split(halves, side, 1, 1))
    parts = real * cos - imaginary * sin, real * sin + imaginary * cos
    halves = tensors.concat([tensors.unsqueeze(part, side) for part in parts], side)
    return tensors.concat([reshape(halves, turned.shape), rest], 3).cast(x.dtype)


def _grouped_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Neighbouring heads of `a` share one of `b`."""
    (batch, count, *matrix), shared = a.shape, b.shape[1]
    b = with_shape(b, [batch, *b.shape[1:]])
    if count == shared:
        return products.matmul(a, b)
    groups = reshape(a, [batch, shared, count // shared, *matrix])
    y = products.matmul(groups, tensors.unsqueeze(b, 2))
    return reshape(y, [batch, count, *y.shape[3:]])


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *biases: Tensor | None,
    scale: float = 0,
    softcap: float = 0,
    visible: Tensor | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The result with its heads merged, and the scores that the softmax took.

    A `scale` of 0 means the usual one. `sinks` has a score for each head that takes its share of
    the softmax and has no value.
    """
    scores = _grouped_matmul(query.widen(), tensors.move_axis(key.widen(), 2, 3))
    scores *= scale or 1 / sqrt(Tensor.literal(query.shape[3], scores.dtype))
    if softcap > 0:
        scores = softcap * tanh(scores / softcap)
    for bias in biases:
        if bias is not None:
            scores += tensors.broadcast_to(bias.cast(scores.dtype), scores.shape)
    if visible is not None:  # finite, so that a row of padding that sees nothing gives no NaN
        scores = select(visible, scores, scores.dtype.limits[0])
    logits = scores
    if sinks is not None:
        column = reshape(sinks.cast(scores.dtype), [scores.shape[1], 1, 1])
        logits = tensors.concat([scores, tensors.broadcast_to(column, [*scores.shape[:3], 1])], 3)
    weights = narrow(tensors.softmax(logits, [3]), 3, 0, scores.shape[3])
    y = merge_heads(_grouped_matmul(weights, value.widen()))
    return y.cast(query.dtype), scores.cast(query.dtype)
