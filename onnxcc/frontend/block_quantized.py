"""Block-quantised matrices, which a GEMM dequantises as it reads them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnxcc.dialects import dims, graph
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.tensors import Tensor, narrow
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.frontend.structure import static_size


def little_endian(rows: Tensor, size: int) -> Tensor:
    """Combine each `size` bytes of a row into an int32. The last is padded with arbitrary bytes."""
    length = static_size(rows.shape[-1], "the length of a row of weights")
    rows = tensors.concat([rows, *[narrow(rows, -1, 0, 1)] * (-length % size)], rows.rank - 1)
    count = dims.ceildiv(length, size)
    word, *others = (narrow(rows, -1, i, count, size).cast(DType.I32) for i in range(size))
    for i, byte in enumerate(others, 1):
        word |= byte << 8 * i
    return word


@dataclass(frozen=True)
class QuantizedMatrix:
    """The operands of `graph.dequantize`, for one matrix or a stack of them."""

    words: Tensor
    scales: Tensor
    zero_points: Tensor
    k: Dim
    bits: int
    block: int
    levels: Sequence[float] = ()

    @staticmethod
    def of(
        rows: Tensor,
        scales: Tensor,
        zero_points: Tensor,
        *,
        k: Dim,
        bits: int,
        block: int,
        levels: Sequence[float] = (),
    ) -> QuantizedMatrix:
        """Convert from a row of bytes, of scales and of zero points for each of the N columns."""
        if bits == 3:  # eight codes fill three bytes, and are spread to four bits each
            triples = little_endian(rows, 3)
            words, bits = triples & 7, 4
            for i in range(1, 8):
                words |= (triples & (7 << 3 * i)) << i
        else:
            words = little_endian(rows, 4)
        words = narrow(words, -1, 0, dims.ceildiv(k, 32 // bits))
        # Transposed, so that a vector of neighbouring columns is one load.
        words, scales, zero_points = (
            tensors.move_axis(x, -1, -2) if x.rank else x for x in (words, scales, zero_points)
        )
        return QuantizedMatrix(words, scales, zero_points, k, bits, block, levels)

    def member(self, number: Dim) -> QuantizedMatrix:
        words, scales, zero_points = (
            tensors.entry(x, number) if x.rank else x
            for x in (self.words, self.scales, self.zero_points)
        )
        return replace(self, words=words, scales=scales, zero_points=zero_points)

    def dequantized(self) -> Tensor:
        return tensors.build(
            graph.DequantizeOp,
            [self.words, self.scales, self.zero_points],
            DType.F32,
            (self.k, self.words.shape[1]),
            bits=self.bits,
            block=self.block,
            **({"levels": tuple(self.levels)} if self.levels else {}),
        )
