"""Counter-based random numbers: each is a hash of its index and a key, with no shared state."""

from __future__ import annotations

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from onnxcc.dialects import dims, program
from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.arithmetic import V, apply, exp, log, select, sqrt
from onnxcc.dialects.builders.insertion import emit_located
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.builders.shapes import require
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.registry import operator

GOLDEN_STEP = 0x9E3779B97F4A7C15


def _scrambled(x: V) -> V:
    """SplitMix64's output function (Steele, Lea and Flood, 2014)."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def stream_of(*keys: Tensor) -> Tensor:
    """One key for random numbers, from several integers."""
    stream = tensors.constant(GOLDEN_STEP, DType.U64)
    for key in keys:
        stream = _scrambled(stream + key.cast(DType.U64))
    return stream


def _new_stream(seed: float | None) -> Tensor:
    op = program.RandomOp.of((), [program.INTEGER], repeatable=int(seed is not None))
    seed_bits = tensors.constant(np.array(seed or 0, np.float64).view(np.uint64))
    return stream_of(seed_bits, Tensor(emit_located(op).result))


def uniform(shape: Sequence[Dim], dtype: DType, seed: float | None) -> Tensor:
    """Numbers in [0, 1), in the widened type. They stay below 1 when they are cast to `dtype`."""
    if not dtype.is_float:
        raise CompileError(f"it draws floats, not {dtype}")
    return _drawn(_new_stream(seed), shape, dtype)


def _drawn(stream: Tensor, shape: Sequence[Dim], dtype: DType) -> Tensor:
    digits = ml_dtypes.finfo(dtype.numpy).nmant + 1

    def element(*index: Dim) -> Scalar:
        place = integer(dims.linearize(index, shape)).cast(DType.U64)
        bits = _scrambled(stream[()] + place * GOLDEN_STEP) >> (64 - digits)
        return bits.cast(DType.I32 if digits < 32 else DType.I64).cast(dtype.widened) * 0.5**digits

    return tensors.compute(shape, element)


@operator("RandomUniform")
def random_uniform(
    *,
    shape: Sequence[Dim],
    dtype: DType = DType.F32,
    low: float = 0,
    high: float = 1,
    seed: float | None = None,
) -> Tensor:
    fraction = uniform(shape, dtype, seed)
    if dtype.widened.number(high - low) in (math.inf, -math.inf):
        return (low * (1 - fraction) + high * fraction).cast(dtype)
    return (low + (high - low) * fraction).cast(dtype)


@operator("RandomUniformLike")
def random_uniform_like(
    x: Tensor,
    *,
    dtype: DType | None = None,
    low: float = 0,
    high: float = 1,
    seed: float | None = None,
) -> Tensor:
    return random_uniform(shape=x.shape, dtype=dtype or x.dtype, low=low, high=high, seed=seed)


@operator("RandomNormal")
def random_normal(
    *,
    shape: Sequence[Dim],
    dtype: DType = DType.F32,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
) -> Tensor:
    """Normal numbers by the Box-Muller transform."""
    radius = sqrt(-2 * log(1 - uniform(shape, dtype.widened, seed)))
    angle = math.tau * uniform(shape, dtype.widened, seed)
    return (mean + scale * radius * apply("cos", angle)).cast(dtype)


@operator("RandomNormalLike")
def random_normal_like(
    x: Tensor,
    *,
    dtype: DType | None = None,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
) -> Tensor:
    return random_normal(shape=x.shape, dtype=dtype or x.dtype, mean=mean, scale=scale, seed=seed)


@operator("Bernoulli")
def bernoulli(chance: Tensor, *, dtype: DType | None = None, seed: float | None = None) -> Tensor:
    wide = chance.widen()
    return (uniform(wide.shape, wide.dtype, seed) < wide).cast(dtype or chance.dtype)


@operator("Multinomial")
def multinomial(
    logits: Tensor, *, dtype: DType = DType.I32, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    if logits.rank != 2:
        raise CompileError(f"it takes a matrix, not rank {logits.rank}")
    rows, classes = logits.shape
    require(dims.le(1, classes), "there is no class to draw")
    wide = logits.cast(DType.F64)
    totals = tensors.scan("add", exp(wide - tensors.reduce("max", wide, [1])), 1)
    fractions = uniform([rows, sample_size], DType.F64, seed)

    def first_above(row: Dim, sample: Dim) -> Scalar:
        threshold = fractions[row, sample] * totals[row, classes - 1]

        def halve(low: Scalar, high: Scalar) -> list[Scalar]:
            middle = (low + high) >> 1
            is_above = totals[row, middle.index(classes)] > threshold
            return [select(is_above, low, middle + 1), select(is_above, middle, high)]

        bounds = [integer(0), integer(classes - 1)]
        return scalars.repeat_while(bounds, lambda low, high: low < high, halve)[0]

    return tensors.compute(fractions.shape, first_above).cast(dtype)


@operator("Dropout")
def dropout_with_float_mask(x: Tensor, *, ratio: float = 0.5) -> Sequence[Tensor]:
    """Before opset 12 a model cannot ask for training, so nothing is dropped."""
    return x, tensors.full(x.shape, 1, x.dtype)


@operator("Dropout", since=10)
def dropout(
    x: Tensor,
    ratio: Tensor | None = None,
    training_mode: Tensor | None = None,
    *,
    seed: int | None = None,
) -> Sequence[Tensor]:
    if training_mode is None or training_mode.splat is False:
        return x, tensors.full(x.shape, True, DType.BOOL)
    given = tensors.constant(0.5) if ratio is None else tensors.reshape(ratio, ())
    return dropped(x, select(tensors.reshape(training_mode, ()), given, 0), _new_stream(seed))


def dropped(x: Tensor, ratio: Tensor, stream: Tensor) -> Sequence[Tensor]:
    """Apply dropout, and return the result and the mask."""
    wide = x.widen()
    rate = tensors.reshape(ratio, ()).cast(wide.dtype)
    require(tensors.bind((rate >= 0) & (rate < 1)), "the ratio must lie in [0, 1)")
    kept = _drawn(stream, x.shape, wide.dtype) >= rate
    return (wide * kept.cast(wide.dtype) * (1 / (1 - rate))).cast(x.dtype), kept
