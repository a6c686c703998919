"""The formats that `--quantize` stores weights in, and their rounding, in NumPy.

A format turns a matrix of K x N floats into a record for each column. Those are the rows of an
embedding table, and their transposes are the operands of `graph.dequantize`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from onnxcc.dialects.dtypes import Array, DType
from onnxcc.dialects.weights import Weights, derive

CHUNK = 1 << 16
"""So many elements are rounded at a time, which keeps NumPy's temporaries in the cache."""
LEAST_SCALE = 1e-36
"""A scale counts as at least this, so that its inverse is finite."""
COLUMN_NORM, ROW_NORM, LONGEST_K = 120_000, 1 << 14, 1 << 20
"""The Euclidean norms of the operands of an int16 GEMM. By the Cauchy-Schwarz inequality, a sum
then fits in int32, with room for the rounding of so many terms."""


class Format(ABC):
    block: ClassVar[int] = 1

    @abstractmethod
    def fields(self, k: int) -> dict[str, tuple[DType, int]]:
        """The type and the length of each part of a column's record."""

    @abstractmethod
    def round(self, blocks: Array) -> Sequence[Array]:
        """The parts, for floats of shape [blocks, block, columns]. Each has columns last."""

    def parts(self, matrix: Weights) -> list[Weights]:
        """The parts of the records, each with a row for each of the matrix's columns."""
        k, n = matrix.shape
        records = derive(self, [matrix], self._record(k), [n], is_costly=True)
        return [
            derive(_Part(name), [records], dtype.numpy, (n, length))
            for name, (dtype, length) in self.fields(k).items()
        ]

    def _record(self, k: int) -> np.dtype[Any]:
        return np.dtype([(name, x.numpy, (count,)) for name, (x, count) in self.fields(k).items()])

    def __call__(self, matrix: Array) -> Array:
        k, n = matrix.shape
        records, width = np.empty(n, self._record(k)), max(CHUNK // k, 64)
        for start in range(0, n, width):
            columns = matrix[:, start : start + width]
            padded = np.zeros((k + -k % self.block, columns.shape[1]), np.float32)
            padded[:k] = columns
            parts = self.round(padded.reshape(-1, self.block, columns.shape[1]))
            for (name, (_, length)), part in zip(self.fields(k).items(), parts, strict=True):
                records[name][start : start + width] = part.reshape(-1, part.shape[-1])[:length].T
        return records


@dataclass(frozen=True)
class _Part:
    name: str

    def __call__(self, records: Array) -> Array:
        return np.ascontiguousarray(records[self.name])


class BlockFormat(Format):
    """Unsigned codes in int32 words, with a scale for each block."""

    bits: ClassVar[int]

    @property
    def order(self) -> Sequence[int]:
        """For each of a word's consecutive rows, the field that holds its code."""
        return range(32 // self.bits)

    def _words(self, codes: Array) -> Array:
        rows = codes.astype(np.uint32).reshape(-1, len(self.order), codes.shape[-1])
        words = np.zeros_like(rows[:, 0])
        for row, field in enumerate(self.order):
            words |= rows[:, row] << field * self.bits
        return words.view(np.int32)


@dataclass(frozen=True)
class Int8(BlockFormat):
    """`(code - zero_point) * step * unit`. A block has a step and a zero point, a column a unit.

    One scale for a whole column is too coarse where activations have outlier channels. The steps
    are integers, so that a column is int16 values, whose sum needs no scaling until its end.
    """

    is_paired: bool
    """Whether the words are laid out for a `graph.dequantize` that gives pairs of int16."""

    bits, block = 8, 16
    LARGEST: ClassVar = 32_000
    """With this magnitude, a step fits in a byte and a weight in int16."""

    @property
    def order(self) -> Sequence[int]:
        return (0, 2, 1, 3) if self.is_paired else range(4)

    def fields(self, k: int) -> dict[str, tuple[DType, int]]:
        blocks = DType.U8, -(-k // self.block)
        words = DType.I32, -(-k // 4)
        return {"words": words, "steps": blocks, "zero_points": blocks, "unit": (DType.F32, 1)}

    def round(self, blocks: Array) -> Sequence[Array]:
        low, high = (f(blocks, 1, keepdims=True, initial=0) for f in (np.min, np.max))
        peak = np.maximum(np.maximum(high, -low).max(0), LEAST_SCALE)
        norm = np.sqrt(np.square(blocks / peak).sum((0, 1)))
        unit = np.maximum(peak * np.maximum(norm / COLUMN_NORM, 1 / self.LARGEST), LEAST_SCALE)
        # Both ends are rounded, so the span leaves one code to spare.
        steps = np.maximum(np.ceil((high / unit - low / unit) / 254), 1)
        zero_points = np.rint(-low / (steps * unit))
        return self._words(np.rint(blocks / (steps * unit)) + zero_points), steps, zero_points, unit


@dataclass(frozen=True)
class Int4(BlockFormat):
    """`(code - 8) * scale`, with the scale that gives each block the least squared error."""

    bits, block = 4, 32
    ZERO_POINT: ClassVar = 8
    REACHES: ClassVar = (7, 7.5, 8, 8.5, 9)
    """The candidates: how many steps below zero a block's largest magnitude lies, unclipped."""

    def fields(self, k: int) -> dict[str, tuple[DType, int]]:
        return {"words": (DType.I32, -(-k // 8)), "scales": (DType.BF16, -(-k // self.block))}

    def round(self, blocks: Array) -> Sequence[Array]:
        low, high = blocks.min(1, keepdims=True), blocks.max(1, keepdims=True)
        extreme = _invertible(np.where(high > -low, -high, -low))
        values, best, fitted = blocks / extreme, np.zeros_like(low), np.zeros_like(low)
        for reach in self.REACHES:
            levels = self._levels(values * reach)
            overlap, norm = (np.einsum("bkn,bkn->bn", x, levels)[:, None] for x in (values, levels))
            scale = overlap / np.maximum(norm, 1)  # by least squares
            fitted = np.where(scale * overlap > best, scale, fitted)
            best = np.maximum(scale * overlap, best)
        scales = DType.BF16.convert(fitted * extreme)
        levels = self._levels(blocks / _invertible(scales.astype(np.float32)))
        return self._words(levels + self.ZERO_POINT), scales

    def _levels(self, values: Array) -> Array:
        return np.rint(values).clip(-self.ZERO_POINT, self.ZERO_POINT - 1)


@dataclass(frozen=True)
class Int8Filters(Format):
    """`code * scale`, with signed bytes and a scale for each column."""

    LARGEST: ClassVar = 127

    def fields(self, k: int) -> dict[str, tuple[DType, int]]:
        return {"codes": (DType.I8, k), "scale": (DType.F32, 1)}

    def round(self, blocks: Array) -> Sequence[Array]:
        scale = _invertible(np.abs(blocks).max(0) / self.LARGEST)
        return np.rint(blocks / scale), scale


def _invertible(scales: Array) -> Array:
    return np.where(np.abs(scales) < LEAST_SCALE, np.float32(LEAST_SCALE), scales)
