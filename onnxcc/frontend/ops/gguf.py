"""The block formats of GGUF files. Each is a function that dequantises one element of a block."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.arithmetic import equal, select
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import Array, DType
from onnxcc.errors import CompileError
from onnxcc.frontend.registry import operator

F32, I32 = DType.F32, DType.I32


@dataclass(frozen=True)
class Block:
    """Reads the fields of one block. Integers come as int32, and offsets are in bytes."""

    blocks: Tensor
    number: Dim
    codebook: Tensor

    def word(self, at: Dim, size: int = 1) -> Scalar:
        first, *others = (self.blocks[self.number, at + i].cast(I32) for i in range(size))
        return sum((byte << 8 * i for i, byte in enumerate(others, 1)), first)

    def signed(self, at: Dim) -> Scalar:
        return self.word(at).cast(DType.I8).cast(F32)

    def f16(self, at: Dim) -> Scalar:
        return _f16(self.word(at, 2))

    def field(self, at: Dim, bits: int, place: Dim, run: int = 1) -> Scalar:
        """A field of a packed array.

        Fields fill the low bits of `run` bytes, then the next bits.
        """
        plane, per_byte = place // run, 8 // bits
        byte = self.word(at + plane // per_byte * run + place % run)
        return _bits(byte, plane % per_byte * bits, bits)

    def entry(self, row: Scalar, place: Dim = 0) -> Scalar:
        """An entry of the codebook. `row` must have no more bits than index it."""
        rows, width = self.codebook.shape
        return self.codebook[row.index(rows), place % width]


def _bits(word: Scalar, start: Dim, count: int) -> Scalar:
    return (word >> start) & ((1 << count) - 1)


def _f16(bits: Scalar) -> Scalar:
    return bits.cast(DType.U16).bitcast(DType.F16).cast(F32)


def _times(scale: Scalar, *factors: Scalar) -> Scalar:
    for factor in factors:
        scale *= factor.cast(F32)
    return scale


def _five_bits(b: Block, at: int, i: Dim) -> Scalar:
    return b.field(at + 4, 4, i, 16) | b.field(at, 1, i) << 4


def _q2_k(b: Block, i: Dim) -> Scalar:
    scales = b.word(i // 16)
    return _times(b.f16(80), scales & 15, b.field(16, 2, i, 32)) - _times(b.f16(82), scales >> 4)


def _q3_k(b: Block, i: Dim) -> Scalar:
    scale = b.field(96, 4, i // 16, 8) | b.field(104, 2, i // 16, 4) << 4
    return _times(b.f16(108), scale - 32, (b.field(32, 2, i, 32) | b.field(0, 1, i, 32) << 2) - 4)


def _affine_k(b: Block, i: Dim, value: Scalar) -> Scalar:
    """Scale and shift `value` by its sub-block's 6-bit fields, sixteen of which fill 12 bytes."""

    def six_bits(which: int) -> Scalar:
        early, shared = b.word(4 + 4 * which + i // 32 % 4), b.word(12 + i // 32 % 4)
        return select(integer(i) < 128, early & 63, _bits(shared, 4 * which, 4) | early >> 6 << 4)

    return _times(b.f16(0), six_bits(0), value) - _times(b.f16(2), six_bits(1))


def _q5_k(b: Block, i: Dim) -> Scalar:
    return _affine_k(b, i, b.field(48, 4, i, 32) | b.field(16, 1, i, 32) << 4)


def _q6_k(b: Block, i: Dim) -> Scalar:
    value = b.field(0, 4, i, 64) | b.field(128, 2, i, 32) << 4
    return _times(b.f16(208), b.signed(192 + i // 16), value - 32)


def _iq4_xs(b: Block, i: Dim) -> Scalar:
    scale = b.field(4, 4, i // 32) | b.field(2, 2, i // 32) << 4
    return _times(b.f16(0), scale - 32, b.entry(b.field(8, 4, i, 16)))


def _implied_sign(signs: Scalar, i: Dim) -> Scalar:
    """Sign bit `i` of eight. Seven are stored, and the last makes their parity even."""
    parity = signs
    for distance in (4, 2, 1):
        parity ^= parity >> distance
    return _bits(signs | parity << 7, i % 8, 1)


def _on_lattice(b: Block, i: Dim, row: Scalar, scale: Scalar, sign: Scalar, unit: float) -> Scalar:
    return _times(b.f16(0), (2 * scale + 1).cast(F32) * unit, b.entry(row, i), 1 - 2 * sign)


def _xxs(b: Block, i: Dim, row: Scalar, signs_and_scale: Scalar, unit: float) -> Scalar:
    sign = _implied_sign(_bits(signs_and_scale, i // 8 % 4 * 7, 7), i)
    return _on_lattice(b, i, row, _bits(signs_and_scale, 28, 4), sign, unit)


def _iq2_xxs(b: Block, i: Dim) -> Scalar:
    group = 2 + i // 32 * 8
    return _xxs(b, i, b.word(group + i // 8 % 4), b.word(group + 4, 4), 1 / 8)


def _iq3_xxs(b: Block, i: Dim) -> Scalar:
    return _xxs(b, i, b.word(2 + i // 4), b.word(66 + i // 32 * 4, 4), 1 / 4)


def _iq2_xs(b: Block, i: Dim) -> Scalar:
    code = b.word(2 + i // 8 * 2, 2)
    return _on_lattice(
        b, i, code & 511, b.field(66, 4, i // 16), _implied_sign(code >> 9, i), 1 / 8
    )


def _iq2_s(b: Block, i: Dim) -> Scalar:
    row = b.word(2 + i // 8) | b.field(66, 2, i // 8) << 8
    return _on_lattice(b, i, row, b.field(74, 4, i // 16), b.field(34, 1, i), 1 / 8)


def _iq3_s(b: Block, i: Dim) -> Scalar:
    row = b.word(2 + i // 4) | b.field(66, 1, i // 4) << 8
    return _on_lattice(b, i, row, b.field(106, 4, i // 32), b.field(74, 1, i), 1)


def _shifted_ternary(b: Block, i: Dim, low: Scalar, high: Scalar, is_down: Scalar) -> Scalar:
    return b.entry(low | high << 8, i) + (1 - 2 * is_down).cast(F32) / 8


def _iq1_s(b: Block, i: Dim) -> Scalar:
    group = b.word(34 + i // 32 * 2, 2)
    value = _shifted_ternary(b, i, b.word(2 + i // 8), _bits(group, i // 8 % 4 * 3, 3), group >> 15)
    return _times(b.f16(0), 2 * _bits(group, 12, 3) + 1, value)


def _iq1_m(b: Block, i: Dim) -> Scalar:
    first, *others = (b.word(49 + 2 * nibble) >> 4 << 4 * nibble for nibble in range(4))
    scale, high = _bits(b.word(48 + i // 64 * 2, 2), i // 16 % 4 * 3, 3), b.field(32, 4, i // 8)
    value = _shifted_ternary(b, i, b.word(i // 8), high & 7, high >> 3)
    return _times(_f16(sum(others, first)), 2 * scale + 1, value)


def _tq1_0(b: Block, i: Dim) -> Scalar:
    """A byte is a fraction of 256 whose digits in base 3 are the values. The runs get shorter."""
    byte, digit = b.word(i % 32), integer(i // 32)
    for start, at, run in ((160, 32, 16), (240, 48, 4)):
        byte = select(integer(i) < start, byte, b.word(at + i % run))
        digit = select(integer(i) < start, digit, integer(i // run - start // run))
    return _times(b.f16(52), (((byte * b.entry(digit).cast(I32)) & 255) * 3 >> 8) - 1)


def _mxfp4(b: Block, i: Dim) -> Scalar:
    """The codebook's values are doubled, so the scale is halved."""
    exponent = b.word(0)
    scale = select(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23).bitcast(F32)
    return scale * b.entry(b.field(1, 4, i, 16))


def _nvfp4(b: Block, i: Dim) -> Scalar:
    code = b.word(i // 16)
    exponent, mantissa = _bits(code, 3, 4), code & 7
    steps = select(equal(exponent, 0), 2 * mantissa, (8 + mantissa) << exponent)
    scale = select(equal(code, 127), 0, steps).cast(F32) * 2.0**-11
    return scale * b.entry(b.field(4, 4, i, 8))


def _column(*values: int) -> Array:
    return np.array(values)[:, None]


def _lattice(name: str) -> Array:
    """The standard's tables have thousands of entries, and the onnx package carries them."""
    tables = importlib.import_module("onnx.reference.ops._gguf_codebooks").CODEBOOKS
    width, levels, bits, digits = tables[f"{name}_grid"]
    codes = np.unpackbits(np.frombuffer(bytes.fromhex(digits), np.uint8), bitorder="little")
    choices: Array = np.array(levels)[codes.reshape(-1, width, bits) @ 2 ** np.arange(bits)]
    return choices


_IQ4 = partial(_column, -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4 = partial(_column, 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True)
class Format:
    elements: int
    bytes: int
    dequantize: Callable[[Block, Dim], Scalar]
    codebook: Callable[[], Array] = _column


FORMATS = {
    "q1_0": Format(128, 18, lambda b, i: _times(b.f16(0), 2 * b.field(2, 1, i) - 1)),
    "q2_0": Format(64, 18, lambda b, i: _times(b.f16(0), b.field(2, 2, i) - 1)),
    "q4_0": Format(32, 18, lambda b, i: _times(b.f16(0), b.field(2, 4, i, 16) - 8)),
    "q4_1": Format(32, 20, lambda b, i: _times(b.f16(0), b.field(4, 4, i, 16)) + b.f16(2)),
    "q5_0": Format(32, 22, lambda b, i: _times(b.f16(0), _five_bits(b, 2, i) - 16)),
    "q5_1": Format(32, 24, lambda b, i: _times(b.f16(0), _five_bits(b, 4, i)) + b.f16(2)),
    "q8_0": Format(32, 34, lambda b, i: b.f16(0) * b.signed(2 + i)),
    "q8_1": Format(32, 36, lambda b, i: b.f16(0) * b.signed(4 + i)),
    "q2_k": Format(256, 84, _q2_k),
    "q3_k": Format(256, 110, _q3_k),
    "q4_k": Format(256, 144, lambda b, i: _affine_k(b, i, b.field(16, 4, i, 32))),
    "q5_k": Format(256, 176, _q5_k),
    "q6_k": Format(256, 210, _q6_k),
    "q8_k": Format(256, 292, lambda b, i: b.word(0, 4).bitcast(F32) * b.signed(4 + i)),
    "iq1_s": Format(256, 50, _iq1_s, partial(_lattice, "iq1s")),
    "iq1_m": Format(256, 56, _iq1_m, partial(_lattice, "iq1s")),
    "iq2_xxs": Format(256, 66, _iq2_xxs, partial(_lattice, "iq2xxs")),
    "iq2_xs": Format(256, 74, _iq2_xs, partial(_lattice, "iq2xs")),
    "iq2_s": Format(256, 82, _iq2_s, partial(_lattice, "iq2s")),
    "iq3_xxs": Format(256, 98, _iq3_xxs, partial(_lattice, "iq3xxs")),
    "iq3_s": Format(256, 110, _iq3_s, partial(_lattice, "iq3s")),
    "iq4_nl": Format(32, 18, lambda b, i: b.f16(0) * b.entry(b.field(2, 4, i, 16)), _IQ4),
    "iq4_xs": Format(256, 136, _iq4_xs, _IQ4),
    "tq1_0": Format(256, 54, _tq1_0, partial(_column, 1, 3, 9, 27, 81)),
    "tq2_0": Format(256, 66, lambda b, i: _times(b.f16(64), b.field(0, 2, i, 32) - 1)),
    "mxfp4": Format(32, 17, _mxfp4, _FP4),
    "nvfp4": Format(64, 36, _nvfp4, _FP4),
}


@operator("DequantizePacked", since=29)
def dequantize_packed(
    x: Tensor, *, format_: str, shape: Sequence[int], output_dtype: DType = F32
) -> Tensor:
    family, _, name = format_.partition(":")
    if family != "gguf" or (form := FORMATS.get(name)) is None:
        raise CompileError(f"there is no format '{format_}'")
    if x.dtype is not DType.U8:
        raise CompileError(f"it takes bytes, not {x.dtype}")
    if not shape or min(shape) < 0 or shape[-1] % form.elements:
        raise CompileError(f"the shape {list(shape)} has no rows of blocks of {form.elements}")
    count = math.prod(shape) // form.elements
    values = _dequantized(tensors.with_shape(x, [count * form.bytes]), form, count)
    return tensors.reshape(values, shape).cast(output_dtype)


def _dequantized(x: Tensor, form: Format, count: Dim) -> Tensor:
    blocks = tensors.reshape(x, [count, form.bytes])
    codebook = tensors.constant(form.codebook(), F32)
    return tensors.compute(
        [count, form.elements],
        lambda number, i: form.dequantize(Block(blocks, number, codebook), i),
    )


GGML_TYPES = {
    0: Format(1, 4, lambda b, _: b.word(0, 4).bitcast(F32)),
    1: Format(1, 2, lambda b, _: b.f16(0)),
    2: FORMATS["q4_0"],
    6: FORMATS["q5_0"],
    8: FORMATS["q8_0"],
    13: FORMATS["q5_k"],
    14: FORMATS["q6_k"],
    16: FORMATS["iq2_xxs"],
    17: FORMATS["iq2_xs"],
    18: FORMATS["iq3_xxs"],
    20: FORMATS["iq4_nl"],
    22: FORMATS["iq2_s"],
    23: FORMATS["iq4_xs"],
    30: Format(1, 2, lambda b, _: (b.word(0, 2) << 16).bitcast(F32)),
    42: FORMATS["q2_0"],
}
"""The formats that ONNX Runtime takes, by ggml's numbers for them."""


@operator("GatherPacked", domain="com.microsoft")
def gather_packed(
    data: Tensor, indices: Tensor, *, k: int, packed_type: int, output_dtype: DType = DType.BF16
) -> Tensor:
    """Gather rows and dequantise only those. An index out of range takes row 0."""
    if (form := GGML_TYPES.get(packed_type)) is None:
        raise CompileError(f"there is no packed_type {packed_type}")
    if data.dtype is not DType.U8 or data.rank != 2 or k < 1 or k % form.elements:
        raise CompileError(f"it takes rows of bytes with whole blocks of {form.elements}")
    blocks, count, ids = k // form.elements, data.shape[0], indices.cast(DType.I64)
    table = tensors.with_shape(data, [count, blocks * form.bytes])
    rows = tensors.gather(table, select((ids >= 0) & (ids < count), ids, 0))
    values = _dequantized(rows, form, indices.size * blocks)
    return tensors.reshape(values, [*indices.shape, k]).cast(output_dtype)
