"""The layer normalisations of transformers, with the sums that come before them."""

from __future__ import annotations

from collections.abc import Sequence

from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.arithmetic import equal, sqrt
from onnxcc.dialects.builders.tensors import Tensor, broadcast_to
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.axes import axis_of
from onnxcc.frontend.ops.microsoft import microsoft
from onnxcc.frontend.quantized import dequantize, scalar
from onnxcc.frontend.registry import operator


def _sum(x: Tensor, *terms: Tensor | None) -> Tensor:
    total = x.widen()
    for term in terms:
        if term is not None:
            total += broadcast_to(term.cast(total.dtype), x.shape)
    return total


def normalize(
    x: Tensor, scale: Tensor, epsilon: float, centered: bool, axes: Sequence[int] = ()
) -> Tensor:
    """Normalise and scale in the widened type, over the last axis unless `axes` are given."""
    y = tensors.norm(x.widen(), axes or [axis_of(-1, x.rank)], epsilon, centered)
    return y * broadcast_to(scale.cast(y.dtype), y.shape)


def _inverse_deviation(centered: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    return 1 / sqrt(tensors.mean(centered * centered, axes) + epsilon)


@operator("SimplifiedLayerNormalization")  # ONNX Runtime writes it into the default domain
def simplified_layer_normalization(
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: DType = DType.F32,
) -> tuple[Tensor, Tensor]:
    axes = range(axis_of(axis, x.rank), x.rank)
    y = normalize(x, scale, epsilon, False, axes)
    return y.cast(scale.dtype), _inverse_deviation(x.widen(), axes, epsilon).cast(stash_type)


@microsoft("SkipLayerNormalization")
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total, last = _sum(x, skip, bias), [axis_of(-1, x.rank)]
    y, mean = _sum(normalize(total, gamma, epsilon, True), beta), tensors.mean(total, last)
    inverse = _inverse_deviation(total - mean, last, epsilon)
    return y.cast(x.dtype), mean, inverse, total.cast(x.dtype)


@microsoft("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    total = _sum(x, skip, bias)
    y = normalize(total, gamma, epsilon, False)
    inverse = _inverse_deviation(total, [x.rank - 1], epsilon)
    mean = tensors.full(inverse.shape, 0, inverse.dtype)
    return y.cast(x.dtype), mean, inverse, total.cast(x.dtype)


@microsoft("EmbedLayerNormalization")
def embed_layer_normalization(
    word_ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    if word_ids.rank != 2 or (segment_ids is None) != (segments is None):
        raise CompileError("it takes a matrix of ids, and segment ids along with their embedding")
    batch, length = word_ids.shape
    lookups = (
        (positions, tensors.iota(length) if position_ids is None else position_ids),
        (segments, segment_ids),
    )
    terms = (tensors.look_up(x, ids) for x, ids in lookups if x is not None and ids is not None)
    total = _sum(tensors.look_up(words, word_ids), *terms)
    y = _sum(normalize(total, gamma, epsilon, True), beta)
    if mask is None:
        lengths = tensors.full([batch], 0, DType.I32)
    else:
        is_word = equal(tensors.with_shape(mask, word_ids.shape), 1)
        lengths = tensors.squeeze(tensors.reduce("add", is_word.cast(DType.I32), [1]), 1)
    return y.cast(words.dtype), lengths, total.cast(words.dtype)


@microsoft("QEmbedLayerNormalization")
def quantized_embed_layer_normalization(
    word_ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None,
    words_scale: Tensor,
    positions_scale: Tensor,
    segments_scale: Tensor | None,
    gamma_scale: Tensor,
    beta_scale: Tensor,
    words_zero_point: Tensor,
    positions_zero_point: Tensor,
    segments_zero_point: Tensor | None,
    gamma_zero_point: Tensor,
    beta_zero_point: Tensor,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, Tensor]:
    def real(codes: Tensor, scale: Tensor | None, zero_point: Tensor | None) -> Tensor:
        if scale is None or zero_point is None:
            raise CompileError("it takes a scale and a zero point with the segments' embedding")
        return dequantize(codes, scalar(scale), scalar(zero_point))

    return embed_layer_normalization(
        word_ids,
        segment_ids,
        real(words, words_scale, words_zero_point),
        real(positions, positions_scale, positions_zero_point),
        None if segments is None else real(segments, segments_scale, segments_zero_point),
        real(gamma, gamma_scale, gamma_zero_point),
        real(beta, beta_scale, beta_zero_point),
        mask,
        epsilon=epsilon,
    )[:2]
