"""One element of a tensor as scalar code. Inlining these into each other is what fuses ops."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from xdsl.ir import SSAValue

from onnxcc.dialects import dims, graph, program
from onnxcc.dialects.attributes import dtype_of, shape_of
from onnxcc.dialects.builders import scalars
from onnxcc.dialects.builders.arithmetic import apply, equal, select
from onnxcc.dialects.builders.insertion import current, located
from onnxcc.dialects.builders.replay import replay
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.builders.tensors import Tensor, replaced
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import Number

HALVES = 0x10001
"""Multiplying by this repeats 16 bits in both halves of a word."""


class Elements:
    """Reads tensors: a stored one from its buffer, any other by computing the element."""

    def __init__(self) -> None:
        self.buffers: dict[SSAValue, SSAValue] = {}
        """The buffer of each value that is stored. A value from outside the block is a buffer."""
        self.given: dict[SSAValue, Scalar] = {}

    @contextmanager
    def giving(self, value: SSAValue, element: Scalar) -> Iterator[None]:
        """In this context `value` reads as `element`, as a fusion root does in its epilogue."""
        self.given[value] = element
        yield
        del self.given[value]

    def read(self, value: SSAValue, index: Sequence[Dim]) -> Scalar:
        if value in self.given:
            return self.given[value]
        scope, key = current(), (value, *index)
        element: Scalar | None = scope.recall(key)
        if element is None:
            if (number := _common_number(value)) is not None:
                element = Scalar.literal(number, dtype_of(value))
            elif value in self.buffers or not isinstance(value.owner, graph.TensorOp):
                element = scalars.load(self.buffers.get(value, value), index)
            else:
                element = self.compute(value.owner, index)
            scope.memo[key] = element
        return element

    def compute(self, op: graph.TensorOp, index: Sequence[Dim]) -> Scalar:
        match op:
            case graph.ViewOp():
                return self.read(op.input, op.source_index(index)).cast(op.dtype)
            case graph.ElementwiseOp():
                inputs = [self.read(x, index if shape_of(x) else ()) for x in op.inputs]
                return apply(op.function.data, *inputs)
            case graph.CastOp():
                return self.read(op.input, index).cast(op.dtype)
            case graph.ComputeOp():
                return replay(op, index, self.read)
            case graph.SizesOp():
                return _size(op, index)
            case graph.GatherOp():
                return self._gathered(op, index)
            case graph.PackOp():
                return self._packed(op, index)
            case graph.WordsOp():
                return scalars.load(self.buffers.get(op.input, op.input), index, op.dtype)
            case graph.ConcatOp():
                return self._concatenated(op.inputs, op.axis.data, index)
            case graph.DequantizeOp():
                return self._dequantized(op, *index)
        raise NotImplementedError(op.name)

    def _concatenated(self, parts: Sequence[SSAValue], axis: int, index: Sequence[Dim]) -> Scalar:
        first, *rest = parts
        if not rest:
            return self.read(first, index)
        size = shape_of(first)[axis]
        later = replaced(index, axis, index[axis] - size)
        arms = lambda: [self.read(first, index)], lambda: [self._concatenated(rest, axis, later)]
        return scalars.branch(integer(index[axis]) < size, *arms)[0]

    def _dequantized(self, op: graph.DequantizeOp, row: Dim, column: Dim) -> Scalar:
        bits, block = op.bits.data, (row // op.block.data, column)
        code = self.read(op.words, (row // op.per_word, column))
        if op.per_word > 1:
            code = (code >> (row % op.per_word * bits)) & (2**bits - 1) * (
                HALVES if op.is_paired else 1
            )
        if op.levels is not None:
            code = _level(code, [Scalar.literal(level, op.dtype) for level in op.levels.data])
        zero_point = self.read(op.zero_points, block if shape_of(op.zero_points) else ())
        scale = self.read(op.scales, block)
        if op.is_paired:
            return _pair(code, zero_point.cast(op.dtype), scale.cast(op.dtype))
        return (code.cast(op.dtype) - zero_point.cast(op.dtype)) * scale.cast(op.dtype)

    def _gathered(self, op: graph.GatherOp, index: Sequence[Dim]) -> Scalar:
        axis = op.axis.data
        end = axis + len(shape_of(op.positions))
        position = self.read(op.positions, index[axis:end])
        with located(op.location):
            place = scalars.checked_index(position, shape_of(op.input)[axis])
        return self.read(op.input, (*index[:axis], place, *index[end:]))

    def _packed(self, op: graph.PackOp, index: Sequence[Dim]) -> Scalar:
        *batch, panel, row, lane = index
        count = graph.interleave_of(op)
        row, column = row * count + lane % count, panel * (op.shape[-1] // count) + lane // count
        return scalars.guarded(
            scalars.within([column], shape_of(op.input)[-1:]),
            lambda: self.read(op.input, (*batch, row, column)),
            Scalar.literal(0, op.dtype),
        )


def _pair(codes: Scalar, zero_point: Scalar, scale: Scalar) -> Scalar:
    """Dequantise both halves of a word at once. A bias keeps one from borrowing from the other."""
    bias = 1 << 15
    return (codes * scale + (bias - zero_point * scale) * HALVES) ^ (bias * HALVES - 2**32)


def _level(code: Scalar, levels: Sequence[Scalar]) -> Scalar:
    """`levels[code]` as a tree of selects, which keeps a vector of codes in registers."""
    if (half := len(levels) // 2) == 0:
        return levels[0]
    return select(equal(code & half, 0), _level(code, levels[:half]), _level(code, levels[half:]))


def _common_number(value: SSAValue) -> Number | None:
    """The value of a one-element constant that is worth writing into the code.

    A fraction that one op uses, such as a layer's scale, is not: it would keep the kernels of
    otherwise equal layers apart.
    """
    number = Tensor(value).splat if isinstance(value.owner, program.ConstantOp) else None
    is_fraction = isinstance(number, float) and math.isfinite(number) and not number.is_integer()
    return None if is_fraction and value.has_one_use() else number


def _size(op: graph.SizesOp, index: Sequence[Dim]) -> Scalar:
    position = integer(dims.linearize(index, op.shape))
    result, *others = map(integer, op.values.data)
    for place, value in enumerate(others, 1):
        result = select(equal(position, place), value, result)
    return result.cast(op.dtype)
