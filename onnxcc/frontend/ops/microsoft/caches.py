"""The key-value caches of GroupQueryAttention: which positions they hold, and in what form."""

from __future__ import annotations

from dataclasses import dataclass

from onnxcc.dialects import dims
from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.arithmetic import clip, maximum, round_even
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.shapes import require
from onnxcc.dialects.builders.tensors import Tensor, narrow, reshape, with_shape
from onnxcc.dialects.builders.updates import replace_tail
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.quantized import F32, unpacked


def kept_lengths(ends: Tensor, added: Tensor, dropped: Tensor, total: Dim, stored: Dim) -> Tensor:
    """How many rows of the past each entry of the batch keeps, checked to be there."""

    def element(entry: Dim) -> Scalar:
        end, count = ends[entry], added[entry]
        message = "seqlens_k gives a length of {}, and total_sequence_length is {}"
        scalars.check((end >= 0) & (end <= total), message, end, total)
        kept = maximum(end - count, 0) - dropped[entry]
        message = "{} new positions need a past of {}, and it has {}"
        scalars.check((count >= 0) & (kept <= stored), message, count, kept, stored)
        return kept

    return tensors.compute(ends.shape, element)


def evicted(ends: Tensor, capacity: Dim, window: int) -> Tensor:
    """How many of `ends` positions a windowed cache has dropped. When full, it keeps the window."""
    message = "a cache of {} positions cannot hold a window of {}"
    require(dims.le(window, capacity), message, capacity, window)
    stride = dims.maximum(capacity - window + 1, 1)
    return (maximum(ends - capacity, 0) + (stride - 1)) / stride * stride


def appended(past: Tensor, new: Tensor, kept: Tensor, capacity: Dim) -> Tensor:
    """The first `kept` positions of the past, then the new ones, then padding."""
    past = with_shape(past, tensors.replaced(new.shape, 2, past.shape[2]))
    return replace_tail(past, new, 2, with_shape(kept, new.shape[:1]), capacity)


def compacted(cache: Tensor, starts: Tensor, capacity: Dim) -> Tensor:
    """`capacity` rows of each entry of the batch, from its own start on."""

    def element(entry: Dim, head: Dim, position: Dim, feature: Dim) -> Scalar:
        row = position + starts[entry].index()
        return scalars.guarded(
            scalars.within([row], [cache.shape[2]]),
            lambda: cache[entry, head, row, feature],
            Scalar.literal(0, cache.dtype),
        )

    return tensors.compute(tensors.replaced(cache.shape, 2, capacity), element)


@dataclass(frozen=True)
class CacheFormat:
    """With a scale, a cache holds int8 values, or two 4-bit codes in a byte with 8 for zero."""

    scale: Tensor | None = None
    bits: int = 0

    @staticmethod
    def of(quant_type: str, scale: Tensor | None, bits: int, values: Tensor) -> CacheFormat:
        _, count, _, size = values.shape
        shapes = {"PER_TENSOR": (), "PER_CHANNEL": (count, 1, size)}
        if quant_type == "NONE":
            return CacheFormat()
        if quant_type not in shapes:
            raise CompileError(f"there is no quantisation '{quant_type}'")
        if scale is None or bits not in (4, 8):
            raise CompileError("a quantised cache needs a scale and a kv_cache_bit_width of 4 or 8")
        return CacheFormat(reshape(scale.cast(F32), shapes[quant_type]), bits)

    def encode(self, x: Tensor) -> Tensor:
        if self.scale is None:
            return x
        middle = 2 ** (self.bits - 1)
        steps = clip(round_even(x.cast(F32) / self.scale), -middle, middle - 1)
        if self.bits == 8:
            return steps.cast(DType.I8)
        size = x.shape[3]
        require(dims.eq(size % 2, 0), "a head of {} does not fill whole bytes", size)
        low, high = (narrow(steps + middle, 3, i, size // 2, 2).cast(DType.U8) for i in (0, 1))
        return low | (high << 4)

    def decode(self, cache: Tensor) -> Tensor:
        if self.scale is None:
            return cache
        return (
            cache.cast(F32) if self.bits == 8 else unpacked(cache, 4).cast(F32) - 8
        ) * self.scale
