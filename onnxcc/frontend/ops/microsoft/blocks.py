"""Weights of a few bits each, with a scale for every block of them."""

from __future__ import annotations

from onnxcc.dialects import dims, graph
from onnxcc.dialects.builders import products, scalars, tensors
from onnxcc.dialects.builders.arithmetic import select
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.tensors import Tensor, replaced, with_shape
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.errors import CompileError
from onnxcc.frontend.axes import axis_of
from onnxcc.frontend.ops.microsoft import microsoft
from onnxcc.frontend.quantized import F32, dequantize, packed_element, zero_point_of


def _per_byte(bits: int) -> int:
    if bits not in (2, 4, 8):
        raise CompileError(f"it takes weights of 2, 4 or 8 bits, not {bits}")
    return 8 // bits


def _words(rows: Tensor, count: Dim) -> Tensor:
    """The first `count` little-endian int32 words of each row of bytes."""
    a, b, c, d = (tensors.narrow(rows, 1, i, count, 4).cast(DType.I32) for i in range(4))
    return a | (b << 8) | (c << 16) | (d << 24)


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
    """`accuracy_level` only permits less precision than the float32 that is used."""
    per_byte = _per_byte(bits)
    if weight_prepacked:
        raise CompileError("weights that are prepacked for CUDA are not supported")
    if b.dtype is not DType.U8 or block_size < 1 or block_size % per_byte:
        raise CompileError(f"it takes whole bytes, not {b.dtype} in blocks of {block_size}")
    blocks = dims.ceildiv(k, block_size)

    def by_column(x: Tensor, count: Dim) -> Tensor:
        """Transposed, so that a vector of neighbouring columns is one load."""
        return tensors.transpose(tensors.reshape(x, [n, count]), [1, 0])

    def offsets() -> Tensor:
        if zero_points is None:
            return tensors.constant(2 ** (bits - 1), F32)
        if zero_points.dtype is not DType.U8:
            return by_column(zero_points, blocks)
        count = dims.ceildiv(blocks, per_byte)
        packed = tensors.unsqueeze(by_column(zero_points, count), 1)
        fields = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
        rows = tensors.reshape(tensors.concat(fields, 1), [count * per_byte, n])
        return tensors.narrow(rows, 0, 0, blocks)

    def weights() -> Tensor:
        length = blocks * block_size // per_byte
        steps, zeros = by_column(scales, blocks), offsets()
        if g_idx is None and length % 4 == 0:
            words = _words(tensors.reshape(b, [n, length]), dims.ceildiv(k, 4 * per_byte))
            operands = [tensors.transpose(words, [1, 0]), steps, zeros]
            return tensors.build(
                graph.DequantizeOp, operands, F32, (k, n), bits=bits, block=block_size
            )
        codes = by_column(b, length)
        groups = None if g_idx is None else tensors.reshape(g_idx, [g_idx.size])
        if groups is not None:
            tensors.require(dims.le(k, groups.size), "g_idx has only {} elements", groups.size)

        def element(row: Dim, column: Dim) -> Scalar:
            at = (
                row // block_size
                if groups is None
                else scalars.checked_index(groups[row], blocks, from_end=False)
            )
            code = packed_element(codes, (row, column), 0, bits)
            return dequantize(code, steps[at, column], zeros[(at, column) if zeros.rank else ()])

        return tensors.compute([k, n], element)

    if b.size == 0:  # the projection is left out
        y = tensors.full(replaced(a.shape, -1, n), 0, F32)
    else:
        y = products.matmul(a.widen(), weights())
    if bias is not None:
        y += with_shape(bias.widen(), [n])
    return y.cast(a.dtype)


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
