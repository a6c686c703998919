"""The native functions that ONNX Runtime's weight-only quantisers call, written in NumPy.

Each quantises a matrix of [k, n] in blocks along k, and writes into the caller's arrays.
"""

from __future__ import annotations

from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

__all__ = [
    "quantize_matmul_2bits",
    "quantize_matmul_4bits",
    "quantize_matmul_8bits",
    "quantize_matmul_bnb4",
    "quantize_qdq_matmul_4bits",
]

Array: TypeAlias = NDArray[Any]
_FP4 = 0


def _quantize_matmul(
    bits: int,
    packed: Array,
    weights: Array,
    scales: Array,
    zero_points: Array,
    block_size: int,
    n: int,
    k: int,
    is_symmetric: bool,
    /,
) -> None:
    """Quantise for MatMulNBits, whose operands have a row for each of the n columns."""
    blocks = _blocks(weights.reshape(-1, n)[:k].T, block_size)
    scale, zero = _parameters(blocks, bits, is_symmetric, scales.dtype)
    codes = np.clip(_rounded(blocks * _reciprocal(scale) + zero), 0, 2**bits - 1)
    _fill(packed, _packed(codes, bits))
    _fill(scales, scale)
    if not is_symmetric:
        _fill(zero_points, _packed(zero[..., 0], bits, padding=2 ** (bits - 1)))


quantize_matmul_2bits = partial(_quantize_matmul, 2)
quantize_matmul_4bits = partial(_quantize_matmul, 4)
quantize_matmul_8bits = partial(_quantize_matmul, 8)


def quantize_qdq_matmul_4bits(
    packed: Array,
    weights: Array,
    scales: Array,
    zero_points: Array,
    block_size: int,
    n: int,
    k: int,
    is_symmetric: bool,
    /,
) -> bool:
    """Quantise for DequantizeLinear, and return whether the integers are signed."""
    blocks = _blocks(weights.reshape(k, n).T, block_size)
    scale, zero = _parameters(blocks, 4, is_symmetric, scales.dtype)
    codes = np.clip(_rounded(blocks * _reciprocal(scale)) + zero, 0, 15)
    if is_symmetric:
        codes = (codes - zero) % 16
    else:
        _fill(zero_points, _packed(zero.T.reshape(-1), 4))
    _fill(packed, _packed(codes.reshape(n, -1)[:, :k].T.reshape(-1), 4))
    _fill(scales, scale.T)
    return is_symmetric


def quantize_matmul_bnb4(
    packed: Array, weights: Array, scales: Array, block_size: int, kind: int, n: int, k: int, /
) -> None:
    """Quantise transposed weights for MatMulBnb4, to the nearest values of FP4's or NF4's table."""
    from onnxcc.frontend.ops.microsoft.blocks import BNB4_LEVELS  # imports the compiler

    table, blocks = np.array(BNB4_LEVELS[kind], np.float32), _blocks(weights.ravel(), block_size)
    scale = np.abs(blocks).max(-1, keepdims=True)
    values = (blocks * _reciprocal(scale)).ravel()[: n * k + n * k % 2]
    if kind == _FP4:  # a sign bit, and a magnitude
        codes = 8 * (values < 0) + _nearest(table[:8], np.abs(values))
    else:
        codes = _nearest(table, values)
    _fill(packed, _packed(codes.reshape(-1, 2)[:, ::-1], 4))
    _fill(scales, scale)


def _nearest(table: Array, values: Array) -> Array:
    """The index of each value's nearest entry. A tie goes to the smaller entry."""
    order = np.argsort(table)
    return order[np.searchsorted((table[order[1:]] + table[order[:-1]]) / 2, values)]


def _blocks(rows: Array, size: int) -> Array:
    return _grouped(rows.astype(np.float32), size, padding=0)


def _grouped(rows: Array, size: int, padding: int) -> Array:
    """Split the last axis into groups of `size`, and pad the last group."""
    widths = [(0, 0)] * (rows.ndim - 1) + [(0, -rows.shape[-1] % size)]
    return np.pad(rows, widths, constant_values=padding).reshape(*rows.shape[:-1], -1, size)


def _parameters(
    blocks: Array, bits: int, is_symmetric: bool, stored: np.dtype[Any]
) -> tuple[Array, Array]:
    """Each block's scale, rounded to the type that it is `stored` in, and its zero point."""
    low, high = blocks.min(-1, keepdims=True, initial=0), blocks.max(-1, keepdims=True, initial=0)
    if is_symmetric:  # the largest magnitude gets the lowest code, so a scale may be negative
        zero = np.full_like(low, 2 ** (bits - 1))
        scale = np.where(high > -low, high, low) / -zero
    else:
        scale = (high - low) / (2**bits - 1)
        zero = np.clip(_rounded(-low / np.where(scale, scale, 1)), 0, 2**bits - 1)
    return scale.astype(stored).astype(np.float32), zero


def _reciprocal(scale: Array) -> Array:
    return np.divide(1, scale, out=np.zeros_like(scale), where=scale != 0)


def _rounded(values: Array) -> Array:
    """Round halves away from zero, as C's `roundf` does."""
    whole = np.trunc(values)
    return np.asarray(whole + np.trunc(2 * (values - whole)))


def _packed(codes: Array, bits: int, padding: int = 0) -> Array:
    """Pack the last axis into bytes, with the first code in the lowest bits."""
    groups = _grouped(codes.astype(np.uint8), 8 // bits, padding)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return np.asarray(np.bitwise_or.reduce(groups << shifts, axis=-1))


def _fill(destination: Array, values: Array) -> None:
    destination[...] = values.reshape(destination.shape)
