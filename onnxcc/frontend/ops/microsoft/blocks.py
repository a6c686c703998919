"""Block-quantised weights: codes of a few bits, with a scale for every block of them."""

from __future__ import annotations

import math

import numpy as np

from onnxcc.dialects import dims
from onnxcc.dialects.builders import contractions, scalars, tensors
from onnxcc.dialects.builders.arithmetic import select
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.shapes import require
from onnxcc.dialects.builders.tensors import Tensor, replaced, with_shape
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.axes import axis_of
from onnxcc.frontend.block_quantized import QuantizedMatrix
from onnxcc.frontend.ops.microsoft import microsoft
from onnxcc.frontend.quantized import F32, dequantize, packed_element, unpacked, zero_point_of

# fmt: off
BNB4_LEVELS = {
    0: tuple(sign * level / 12 for sign in (1, -1) for level in (0.0, 0.0625, 8, 12, 4, 6, 2, 3)),
    1: (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ),
}
"""The values of bitsandbytes' codes, by `quant_type`: FP4, then QLoRA's NF4."""
# fmt: on


def _per_byte(bits: int) -> int:
    if bits not in (2, 4, 8):
        raise CompileError(f"it takes weights of 2, 4 or 8 bits, not {bits}")
    return 8 // bits


@microsoft("MatMulNBits")
def matmul_nbits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    k: int,
    n: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    """An `accuracy_level` of 4 permits int8. The others permit less than the float32 used."""
    per_byte = _per_byte(bits)
    if weight_prepacked:
        raise CompileError("weights that are prepacked for CUDA are not supported")
    if b.dtype is not DType.U8 or block_size < 1 or block_size % per_byte:
        raise CompileError(f"it takes whole bytes, not {b.dtype} in blocks of {block_size}")
    blocks = dims.ceildiv(k, block_size)

    def offsets() -> Tensor:
        if zero_points is None:
            return tensors.constant(2 ** (bits - 1), F32)
        if zero_points.dtype is not DType.U8:
            return tensors.reshape(zero_points, [n, blocks])
        packed = tensors.reshape(zero_points, [n, dims.ceildiv(blocks, per_byte)])
        return tensors.narrow(unpacked(packed, bits), 1, 0, blocks)

    def weights() -> Tensor:
        rows = tensors.reshape(b, [n, blocks * block_size // per_byte])
        steps, zeros = tensors.reshape(scales, [n, blocks]), offsets()
        if g_idx is None:
            return QuantizedMatrix.of(
                rows, steps, zeros, k=k, bits=bits, block=block_size
            ).dequantized()
        # Transposed, so that a vector of neighbouring columns is one load.
        codes, steps, zeros = (
            tensors.move_axis(x, 0, 1) if x.rank else x for x in (rows, steps, zeros)
        )
        groups = tensors.reshape(g_idx, [g_idx.size])
        require(dims.le(k, groups.size), "g_idx has only {} elements", groups.size)

        def element(row: Dim, column: Dim) -> Scalar:
            at = scalars.checked_index(groups[row], blocks, from_end=False)
            code = packed_element(codes, (row, column), 0, bits)
            return dequantize(code, steps[at, column], zeros[(at, column) if zeros.rank else ()])

        return tensors.compute([k, n], element)

    if b.size == 0:  # the projection is left out
        y = tensors.full(replaced(a.shape, -1, n), 0, F32)
    else:
        rounding = {"int8_blocks": block_size} if accuracy_level == 4 else {}
        y = contractions.matmul(a.widen(), weights(), **rounding)
    if bias is not None:
        y += with_shape(bias.widen(), [n])
    return y.cast(a.dtype)


@microsoft("MatMulBnb4")
def matmul_bnb4(
    a: Tensor,
    b: Tensor,
    absmax: Tensor,
    *,
    k: int,
    n: int,
    block_size: int,
    quant_type: int,
    training_mode: bool = False,
    trans_b: bool = True,
) -> Tensor:
    """Codes and blocks of the [N, K] weights run across rows. A byte's high nibble is first."""
    if b.dtype is not DType.U8 or quant_type not in BNB4_LEVELS or min(k, n, block_size) < 1:
        raise CompileError("it takes bytes, positive sizes, and a quant_type of 0 (FP4) or 1 (NF4)")
    b = tensors.reshape(b, [dims.ceildiv(n * k, 2)])
    swapped = (b >> 4) | (b << 4)
    if k % 2:  # every other row starts in the middle of a byte
        places = np.arange(n)[:, None] * k + np.minimum(np.arange(k + 1), k - 1)
        codes = tensors.gather(unpacked(swapped, 4), tensors.constant(places))
        low, high = (tensors.narrow(codes, 1, i, (k + 1) // 2, 2) for i in (0, 1))
        swapped = low | (high << 4)
    rows = tensors.reshape(swapped, [n, (k + 1) // 2])
    block = math.gcd(k, block_size)
    starts = np.arange(0, n * k, block).reshape(n, -1)
    absmax = tensors.reshape(absmax, [dims.ceildiv(n * k, block_size)])
    scales = tensors.gather(absmax, tensors.constant(starts // block_size))
    zero, levels = tensors.constant(0, F32), BNB4_LEVELS[quant_type]
    matrix = QuantizedMatrix.of(
        rows, scales, zero, k=k, bits=4, block=block, levels=levels
    ).dequantized()
    weights = matrix if trans_b else tensors.transpose(matrix, [1, 0])
    return contractions.matmul(a.widen(), weights).cast(a.dtype)


@microsoft("GatherBlockQuantized")
def gather_block_quantized(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Bytes hold several values along the last axis. An index out of range gives zeros."""
    if block_size < 0 or not indices.dtype.is_integer:
        raise CompileError("it takes integer indices, and a block size that is not negative")
    axis, blocked = axis_of(gather_axis, data.rank), axis_of(quantize_axis, data.rank)
    is_packed = data.dtype is DType.U8
    per_byte = _per_byte(bits) if is_packed else 1
    shape = replaced(data.shape, -1, data.shape[-1] * per_byte)
    span = block_size or dims.maximum(shape[blocked], 1)
    blocks = replaced(shape, blocked, dims.ceildiv(shape[blocked], span))
    steps = tensors.broadcast_to(scales, blocks)
    if zero_points is not None:
        stored = replaced(blocks, -1, dims.ceildiv(blocks[-1], per_byte))
        zero_points = with_shape(zero_point_of(data, zero_points), stored)

    def read(x: Tensor, index: dims.Shape) -> Scalar:
        return packed_element(x, index, -1, bits) if is_packed else x[index]

    def value(index: dims.Shape) -> Scalar:
        block = replaced(index, blocked, index[blocked] // span)
        middle = Scalar.literal(2 ** (bits - 1) if is_packed else 0, F32)
        offset = middle if zero_points is None else read(zero_points, block)
        return dequantize(read(data, index), steps[block], offset)

    def element(*index: Dim) -> Scalar:
        end, size = axis + indices.rank, shape[axis]
        position = indices[index[axis:end]].cast(DType.I64)
        position = select(position < 0, position + size, position)
        return scalars.guarded(
            (position >= 0) & (position < size),
            lambda: value((*index[:axis], position.index(), *index[end:])),
            Scalar.literal(0, F32),
        )

    return tensors.compute(replaced(shape, axis, *indices.shape), element).cast(scales.dtype)
