"""Keeps the quantised weights of a float matmul quantised, for its GEMM to dequantise.

Folding would make them four to sixteen times as large, and a few rows wait on memory. So this must
run before it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from onnxcc.dialects import dims, graph
from onnxcc.dialects.attributes import dtype_of, shape_of
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim, Shape, Variable
from onnxcc.dialects.dtypes import F16_AND_BF16, Array, DType
from onnxcc.dialects.weights import Weights, derive
from onnxcc.rewrites.driver import Patterns
from onnxcc.rewrites.matching import arguments

CODE_TYPES = (DType.I8, DType.U8, DType.I4, DType.U4, DType.I2, DType.U2)
FEWEST_ELEMENTS, FEWEST_COLUMNS, SHORTEST_BLOCK = 1 << 12, 17, 8
"""Below any of these, floats are as fast and take little more room."""


def keep_weights_quantized(module: ModuleOp, skips_rounding: bool) -> None:
    """With `skips_rounding`, weights that the model dequantises to 16 bits are taken too."""

    def dequantize_in_gemm(op: graph.MatmulOp) -> Tensor | None:
        if (matrix := _quantized(op.weights, skips_rounding)) is None:
            return None
        weights = tensors.reshape(matrix, shape_of(op.weights))
        return tensors.rebuild(op, [Tensor(op.input), weights], op.shape)

    Patterns([dequantize_in_gemm], once=True).apply(module)


def _quantized(value: SSAValue, skips_rounding: bool) -> Tensor | None:
    """views((codes - zero_points) * scales) -> dequantize(words, scales, zero_points)"""
    *batch, k, n = shape_of(value)
    if not (isinstance(k, int) and isinstance(n, int)) or dims.product(batch) != 1:
        return None
    if dtype_of(value) is not DType.F32 or k * n < FEWEST_ELEMENTS or n < FEWEST_COLUMNS:
        return None
    row, column = Variable(None, k), Variable(None, n)
    index: Shape = (*(0 for _ in batch), row.dim, column.dim)
    value, index = _source(value, index, (DType.F32, *F16_AND_BF16) if skips_rounding else ())
    if not (factors := arguments(value, "mul")) or not (terms := arguments(factors[0], "sub")):
        return None
    tables = [_Table.of(x, index, row, column) for x in (*terms, factors[1])]
    codes, zero_points, scales = tables
    if codes is None or zero_points is None or scales is None or dtype_of(value) is not DType.F32:
        return None
    block = math.gcd(zero_points.block, scales.block) or k
    if codes.dtype not in CODE_TYPES or block < SHORTEST_BLOCK:
        return None
    if is_symmetric := zero_points.weights.all(_is_zero):
        zero_points = _Table(Weights(np.zeros((), np.uint8)), 0, row, column)
    # Bytes that need no zero point are fastest as they are. Codes that share a word are unsigned.
    bits = codes.dtype.bits
    are_bytes = bits == 8 and is_symmetric
    narrow, offset = (codes.dtype, 0) if are_bytes else (DType.U8, -int(codes.dtype.limits[0]))
    zero_type = narrow if zero_points.dtype is codes.dtype else DType.F32
    blocks = -(-k // block), n
    words = codes.sampled(1, (k, n), narrow, offset)
    steps = scales.sampled(block, blocks, DType.F32)
    zero_shape = blocks if zero_points.weights.size > 1 else ()
    zeros = zero_points.sampled(block, zero_shape, zero_type, offset)
    if words is None or steps is None or zeros is None:
        return None
    if not are_bytes:
        words = derive(_Words(bits), [words], np.dtype(np.int32), (-(-k * bits // 32), n))
    operands = [tensors.holding(each) for each in (words, steps, zeros)]
    return tensors.build(graph.DequantizeOp, operands, DType.F32, (k, n), bits=bits, block=block)


def _source(value: SSAValue, index: Shape, casts: tuple[DType, ...]) -> tuple[SSAValue, Shape]:
    """The element that `value[index]` is, through views and the implied casts to these types."""
    while True:
        op = value.owner
        if isinstance(op, graph.ViewOp):
            value, index = op.input, op.source_index(index)
        elif isinstance(op, graph.CastOp) and op.dtype in casts and op.strict is None:
            value = op.input
        else:
            return value, index


@dataclass(frozen=True)
class _Table:
    """A constant, and the position in it that each row and column of the matrix reads."""

    weights: Weights
    position: Dim
    row: Variable
    column: Variable

    @staticmethod
    def of(value: SSAValue, index: Shape, row: Variable, column: Variable) -> _Table | None:
        value, index = _source(value, index if shape_of(value) else (), (DType.F32,))
        position = dims.linearize(index, shape_of(value))
        if (weights := Tensor(value).weights) is None or dims.symbols(position):
            return None
        return _Table(weights, position, row, column)

    @property
    def dtype(self) -> DType:
        return DType.of(self.weights.dtype)

    def at(self, row: Dim, column: Dim) -> Dim:
        return dims.substitute(self.position, {self.row: row, self.column: column})

    @property
    def block(self) -> int:
        """How many of the first rows read one element, or 0 if all do."""
        if self.row not in dims.leaves(self.position):
            return 0
        rows = range(int(dims.bounds(self.row.dim)[1]) + 1)
        return next((row for row in rows if self.at(row, 0) != self.at(0, 0)), 0)

    def sampled(
        self, block: int, shape: tuple[int, ...], dtype: DType, offset: int = 0
    ) -> Weights | None:
        """One row for each block of rows, if those are equal and the positions are strided."""
        blocks = shape[0] if shape else 1
        outer, inner = (Variable(None, size).dim if size > 1 else 0 for size in (blocks, block))
        start = self.at(0, 0)
        down = self.at(block, 0) - start if blocks > 1 else 0
        across = self.at(0, 1) - start
        strided = start + outer * down + self.column.dim * across
        if self.at(outer * block + inner, self.column.dim) != strided:
            return None
        assert isinstance(start, int) and isinstance(down, int) and isinstance(across, int)
        step = _Strided(start, (down, across)[: len(shape)], shape, dtype, offset)
        return derive(step, [self.weights], dtype.numpy, shape)


def _is_zero(values: Array) -> bool:
    return not values.astype(bool).any()


@dataclass(frozen=True)
class _Strided:
    start: int
    strides: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: DType
    offset: int

    def __call__(self, values: Array) -> Array:
        flat = self.dtype.convert(values).ravel()
        flat = flat + self.dtype.convert(self.offset) if self.offset else flat
        strides = [stride * flat.itemsize for stride in self.strides]
        return np.ndarray(self.shape, flat.dtype, flat, self.start * flat.itemsize, strides).copy()


@dataclass(frozen=True)
class _Words:
    """Joins the codes of consecutive rows into int32 words, the first lowest."""

    bits: int

    def __call__(self, codes: Array) -> Array:
        count = 32 // self.bits
        words = np.zeros((-(-len(codes) // count), codes.shape[1]), np.uint32)
        for i in range(count):
            rows = codes[i::count]
            words[: len(rows)] |= rows.astype(np.uint32) << i * self.bits
        return words.view(np.int32)
