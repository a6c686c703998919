"""The ops that order elements or choose among them. Each gives positions, not values."""

from __future__ import annotations

from typing import ClassVar

from xdsl.irdl import operand_def, opt_operand_def, prop_def

from onnxcc.dialects import dims
from onnxcc.dialects.attributes import DimsAttr, IntAttr, TensorType, dtype_of, shape_of
from onnxcc.dialects.base import expect, op_definition
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.graph.base import TensorOp


@op_definition
class SortOp(TensorOp):
    """The positions that order each row of the last axis. Ties keep their order; NaN is highest.

    A result with shorter rows has only the first of them, which makes it a top-k.
    """

    name = "graph.sort"
    descending = prop_def(IntAttr)
    input = operand_def(TensorType)

    def verify_(self) -> None:
        shape = shape_of(self.input)
        expect(dtype_of(self.input) is not DType.STRING, "it cannot sort strings")
        expect(shape and self.shape, "it takes an axis to sort along")
        wanted = TensorType.of(DType.I64, (*shape[:-1], self.shape[-1]))
        expect(self.result.type == wanted, f"the result must be {wanted.text()}")
        expect(dims.lt(shape[-1], self.shape[-1]) != 1, "the result is longer than the input")


@op_definition
class SortRowsOp(TensorOp):
    """The positions that put a matrix's rows in lexicographic order, by `sort`'s rules."""

    name = "graph.sort_rows"
    input = operand_def(TensorType)

    def verify_(self) -> None:
        shape = shape_of(self.input)
        expect(dtype_of(self.input) is not DType.STRING, "it cannot sort strings")
        expect(len(shape) == 2 and shape[1] != 0, "it takes a matrix with columns")
        wanted = TensorType.of(DType.I64, shape[:1])
        expect(self.result.type == wanted, f"the result must be {wanted.text()}")


@op_definition
class PackBitsOp(TensorOp):
    """A vector of flags as 64-bit words, the first flag lowest. The last word is never full."""

    name = "graph.pack_bits"
    WORD: ClassVar = 64
    input = operand_def(TensorType)

    def verify_(self) -> None:
        shape = shape_of(self.input)
        expect(dtype_of(self.input) is DType.BOOL and len(shape) == 1, "it takes a vector of flags")
        wanted = TensorType.of(DType.U64, [shape[0] // self.WORD + 1])
        expect(self.result.type == wanted, f"the result must be {wanted.text()}")


@op_definition
class NonZeroOp(TensorOp):
    """A column for each set bit of `words`, in order: its index in a tensor of shape `within`.

    `ends` counts the set bits up to the end of each word, so that words are independent.
    """

    name = "graph.nonzero"
    within = prop_def(DimsAttr)
    words = operand_def(TensorType)
    ends = operand_def(TensorType)

    def verify_(self) -> None:
        shape = shape_of(self.words)
        expect(dtype_of(self.words) is DType.U64 and len(shape) == 1, "it takes a vector of words")
        expect(self.ends.type == TensorType.of(DType.I64, shape), "it takes an end for each word")
        has_rows = self.shape[:-1] == (len(self.within.data),)
        expect(self.dtype is DType.I64 and has_rows, "the result must have a row of i64 per axis")


@op_definition
class SuppressOp(TensorOp):
    """Greedy non-maximum suppression: for each image and class, the boxes kept, padded with -1.

    Boxes whose scores exceed `least` are tried from the best down, until the result's row is full.
    One is dropped if its intersection over union with a kept one exceeds `overlap`. A box is two
    opposite corners or, if `centered`, its centre and its sides.
    """

    name = "graph.suppress"
    centered = prop_def(IntAttr)
    boxes = operand_def(TensorType)
    scores = operand_def(TensorType)
    overlap = operand_def(TensorType)
    least = opt_operand_def(TensorType)

    def verify_(self) -> None:
        shape = shape_of(self.scores)
        expect(all(dtype_of(x) is DType.F32 for x in self.operands), "it takes float32")
        expect(len(shape) == 3, "the scores must be [image, class, box]")
        expect(shape_of(self.boxes) == (shape[0], shape[2], 4), "the boxes must be [image, box, 4]")
        expect(not any(map(shape_of, self.operands[2:])), "the thresholds must be scalars")
        has_rows = self.shape[:-1] == shape[:-1]
        expect(self.dtype is DType.I32 and has_rows, "the result must have a row of i32 per class")
