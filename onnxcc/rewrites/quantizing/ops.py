"""Builds matmuls, convolutions and lookups on quantised weights.

Activations get a scale for each row or image, so the items of a batch stay independent.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from onnxcc.dialects import graph
from onnxcc.dialects.builders import contractions, scalars, tensors
from onnxcc.dialects.builders.arithmetic import maximum, round_even, sqrt
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.weights import Weights
from onnxcc.rewrites.matching import arguments, viewed
from onnxcc.rewrites.quantizing.formats import (
    LEAST_SCALE,
    ROW_NORM,
    Format,
    Int4,
    Int8,
    Int8Filters,
)

F32, I32 = DType.F32, DType.I32


def matmul(x: Tensor, matrix: Weights, form: Int4 | Int8, **notes: str) -> Tensor:
    """`notes` are properties for the matmul of dequantised weights."""
    k, n = matrix.shape
    if isinstance(form, Int4):
        operands = [*_columns(matrix, form), tensors.constant(form.ZERO_POINT, F32)]
        weights = _dequantized(operands, F32, (k, n), form.bits, form.block)
        return contractions.matmul(x, weights, int8_blocks=form.block, **notes)
    *operands, units = _columns(matrix, form)
    if not form.is_paired:
        weights = _dequantized(operands, F32, (k, n), form.bits, form.block)
        return contractions.matmul(x, weights, **notes) * units
    wide = x.cast(DType.F64)  # in which no square overflows or underflows
    scales = _scales(sqrt(tensors.reduce("add", wide * wide, [x.rank - 1])) * (1 / ROW_NORM))
    codes = _rounded(x, scales, DType.I16)
    words = tensors.build(graph.WordsOp, [codes], I32, (*x.shape[:-1], k // 2))
    pairs = _dequantized(operands, I32, (k // 2, n), form.bits, form.block // 2)
    factors = [words, tensors.to_rank(pairs, x.rank)]
    sums = tensors.build(graph.MatmulOp, factors, I32, (*x.shape[:-1], n), multiplier="dot2")
    return sums.cast(F32) * units * scales


def conv(op: graph.ConvOp, matrix: Weights) -> Tensor:
    """A convolution of bytes, as a model that is quantised already has it."""
    x, (filters, units) = Tensor(op.input), _columns(matrix, Int8Filters())
    dtype = DType.U8 if _is_rectified(op.input) else DType.I8
    # Two stages, so that threads can share an image.
    peaks = tensors.reduce("max", abs(x), range(2, x.rank))
    scales = _scales(tensors.reduce("max", peaks, [1]) / dtype.limits[1])
    operands = [_rounded(x, scales, dtype).cast(I32), filters.cast(I32)]
    keys = "window", "strides", "dilations", "pads", "groups"
    geometry = {key: getattr(op, key).data for key in keys}
    sums = tensors.build(graph.ConvOp, operands, I32, op.shape, **geometry)
    return sums.cast(F32) * units * scales


def lookup(ids: Tensor, matrix: Weights, form: Int4 | Int8) -> Tensor:
    """Columns of `matrix`. They are stored as a matmul's, so that `tie-embeddings` finds a twin."""
    words, scales, *others = map(tensors.holding, form.parts(matrix))
    k, n = matrix.shape

    def element(*index: Dim) -> Scalar:
        row, place = scalars.checked_index(ids[index[:-1]], n), index[-1]
        field, block = place % len(form.order), place // form.block
        if isinstance(form, Int8) and form.is_paired:
            field = field // 2 + field % 2 * 2
        word = words[row, place // len(form.order)]
        code: Scalar = ((word >> field * form.bits) & (2**form.bits - 1)).cast(F32)
        scale: Scalar = scales[row, block].cast(F32)
        if isinstance(form, Int4):
            return (code - form.ZERO_POINT) * scale
        zero_points, units = others
        return (code - zero_points[row, block].cast(F32)) * scale * units[row, 0]

    return tensors.compute((*ids.shape, k), element)


def _columns(matrix: Weights, form: Format) -> list[Tensor]:
    parts = map(tensors.holding, form.parts(matrix))
    return [tensors.folded(tensors.transpose(part, [1, 0])) for part in parts]


def _dequantized(
    operands: Sequence[Tensor], dtype: DType, shape: Sequence[int], bits: int, block: int
) -> Tensor:
    return tensors.build(graph.DequantizeOp, operands, dtype, shape, bits=bits, block=block)


def _scales(exact: Tensor) -> Tensor:
    """Scales that can be inverted. An infinite one becomes NaN, and so do its results."""
    scales = maximum(exact.cast(F32), LEAST_SCALE)
    return scales + (scales - scales)


def _rounded(x: Tensor, scales: Tensor, dtype: DType) -> Tensor:
    """`x / scales`, as one kernel that divides once for each scale."""

    def element(*index: Dim) -> Scalar:
        place = [0 if size == 1 else at for at, size in zip(index, scales.shape, strict=True)]
        return round_even(x[index] * (1 / scales[place])).cast(dtype)

    return tensors.compute(x.shape, element)


def _is_rectified(value: SSAValue) -> bool:
    """Whether no element is negative, as after Relu or Clip."""
    source = viewed(value)
    if (number := Tensor(source).splat) is not None:
        return number >= 0
    least = arguments(source, "min")
    return (
        all(map(_is_rectified, least))
        if least
        else any(map(_is_rectified, arguments(source, "max")))
    )
