"""Austin Appleby's MurmurHash3 (x86, 32 bits), with which scikit-learn hashes features."""

from __future__ import annotations

from collections.abc import Callable

from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.insertion import fresh_symbol
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.ops.microsoft import microsoft
from onnxcc.frontend.python import call
from onnxcc.runtime.python import functions

U32 = DType.U32


@microsoft("MurmurHash3")
def murmur_hash3(x: Tensor, *, positive: bool = True, seed: int = 0) -> Tensor:
    """A number is hashed as its little-endian bytes, and a string as its UTF-8."""
    if x.dtype is DType.STRING:
        results = (U32, [fresh_symbol()]), (DType.I64, x.shape), (DType.I64, x.shape)
        words, starts, lengths = call(functions.utf8_words, [x], *results)

        def element(*index: Dim) -> Scalar:
            start = starts[index].index()
            return _hash(lambda i: words[start + i], lengths[index].index(), seed)

    elif x.dtype.bits in (32, 64):

        def element(*index: Dim) -> Scalar:
            bits = x[index].bitcast(U32 if x.dtype.bits == 32 else DType.U64).cast(DType.U64)
            return _hash(lambda i: (bits >> 32 * i).cast(U32), x.dtype.bytes, seed)

    else:
        raise CompileError(f"it hashes strings and numbers of 32 or 64 bits, not {x.dtype}")
    return tensors.compute(x.shape, element).cast(U32 if positive else DType.I32)


def _hash(word: Callable[[Dim], Scalar], length: Dim, seed: int) -> Scalar:
    """Hash `length` bytes, given as words. The word after the last whole one is padded with 0."""

    def scrambled(i: Dim) -> Scalar:
        return _rotate_left(word(i) * 0xCC9E2D51, 15) * 0x1B873593

    def absorb(i: Dim, state: Scalar) -> list[Scalar]:
        return [_rotate_left(state ^ scrambled(i), 13) * 5 + 0xE6546B64]

    [state] = scalars.repeat(length // 4, [Scalar.literal(seed % 2**32, U32)], absorb)
    state = state ^ scrambled(length // 4) ^ integer(length).cast(U32)
    state = (state ^ (state >> 16)) * 0x85EBCA6B
    state = (state ^ (state >> 13)) * 0xC2B2AE35
    return state ^ (state >> 16)


def _rotate_left(x: Scalar, bits: int) -> Scalar:
    return (x << bits) | (x >> (32 - bits))
