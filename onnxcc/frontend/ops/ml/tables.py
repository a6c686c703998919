"""Look-up tables whose keys are known at compile time: indexed directly, or by cuckoo hashing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

import numpy as np

from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.arithmetic import equal, is_nan, minimum, select
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import Array, DType

I64, U64 = DType.I64, DType.U64
Slots = tuple[Array, Callable[[Scalar], Scalar]]
"""The number of the key in each slot, and a function that builds the slot of a code.

The last slot is for codes that match no key. It and all empty slots hold -1.
"""
EVICTION_ROUNDS = 200


def mapped(x: Tensor, keys: Array, values: Array) -> Tensor:
    """Each element's entry in `values`, which has one more at its end for all other elements."""
    codes, from_end = np.unique(_codes(keys)[::-1], return_index=True)
    values = np.append(values[len(keys) - 1 - from_end], values[-1:])
    is_dense = int(codes[-1]) - int(codes[0]) < 4 * len(codes) + 256
    numbers, slot_of = (_direct if is_dense else _hashed)(codes)
    table, wide = tensors.constant(values[numbers]), x.cast(DType.F64 if x.dtype.is_float else I64)
    return tensors.compute(x.shape, lambda *at: table[slot_of(_code(wide[at])).index(len(numbers))])


def _codes(keys: Array) -> Array:
    """Integers that are equal where the keys are. All NaNs are one key, and so are both zeros."""
    if not DType.of(keys.dtype).is_float:
        return I64.convert(keys)
    wide = DType.F64.convert(keys)
    return np.where(np.isnan(wide), math.nan, np.where(wide == 0, 0.0, wide)).view(np.int64)


def _code(x: Scalar) -> Scalar:
    """`_codes`, for an int64 or a float64 of a run."""
    if not x.dtype.is_float:
        return x
    return select(is_nan(x), int(_codes(np.array([math.nan]))[0]), (x + 0).bitcast(I64))


def _direct(codes: Array) -> Slots:
    first, span = int(codes[0]), int(codes[-1] - codes[0]) + 1
    numbers = np.full(span + 1, -1)
    numbers[codes - first] = np.arange(len(codes))
    return numbers, lambda code: minimum((code - first).cast(U64), span)


def _hashed(codes: Array) -> Slots:
    """Each key lies in one of two slots, so a look-up has no loop. Under half of them are used."""
    rng = np.random.default_rng(0)
    for attempt in itertools.count():
        bits = (5 * len(codes) // 2).bit_length() + attempt // 8
        factors = rng.integers(0, 2**64, 2, np.uint64) | np.uint64(1)
        words = codes.view(np.uint64)
        choices = (words ^ words >> np.uint64(29)) * factors[:, None] >> np.uint64(64 - bits)
        if (numbers := _placed(choices.astype(np.int64), 1 << bits)) is not None:
            break
    assert numbers is not None
    # An empty slot holds a code that is no key. A match there gives the default, as it should.
    absent = np.setdiff1d(np.arange(len(codes) + 1), codes)[:1]
    held = tensors.constant(np.append(codes, absent)[numbers])

    def slot_of(code: Scalar) -> Scalar:
        word, found = code.cast(U64), Scalar.literal(1 << bits, I64)
        for factor in factors:
            slot = ((word ^ word >> 29) * int(factor) >> 64 - bits).cast(I64)
            found = select(equal(held[slot.index(1 << bits)], code), slot, found)
        return found

    return np.append(numbers, -1), slot_of


def _placed(choices: Array, size: int) -> Array | None:
    """Put each key into one of its two `choices` of slots, or give None if evictions go on."""
    numbers, side = np.full(size, -1), np.zeros(choices.shape[1], np.int64)
    homeless = np.arange(len(side))
    for _ in range(EVICTION_ROUNDS):
        slots, firsts = np.unique(choices[side[homeless], homeless], return_index=True)
        evicted, numbers[slots] = numbers[slots], homeless[firsts]
        homeless = np.append(np.delete(homeless, firsts), evicted[evicted >= 0])
        if not homeless.size:
            return numbers
        side[homeless] ^= 1
    return None
