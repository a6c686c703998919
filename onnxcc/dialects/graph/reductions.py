"""The ops that combine elements along axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from xdsl.irdl import (
    operand_def,
    opt_prop_def,
    prop_def,
)

from onnxcc.dialects.attributes import (
    IntAttr,
    IntsAttr,
    NumberAttr,
    TensorType,
    TextAttr,
    shape_of,
)
from onnxcc.dialects.base import expect, op_definition
from onnxcc.dialects.dims import Shape
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.graph.base import TensorOp
from onnxcc.dialects.scalar import verify_combiner


@op_definition
class ReduceOp(TensorOp):
    """Combines along `axes`, which stay in the result with size 1."""

    name = "graph.reduce"
    MNEMONIC: ClassVar = "combiner"
    combiner = prop_def(TextAttr)
    axes = prop_def(IntsAttr)
    input = operand_def(TensorType)

    def verify_(self) -> None:
        verify_combiner(self.combiner.data, self.input)
        self.expect_axes(self.axes.data, self.input)
        self.expect_result(self.input, reduced_shape(shape_of(self.input), self.axes.data))


def reduced_shape(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


class RowOp(TensorOp):
    """An op that rescales each group of elements along `axes` by the group's statistics."""

    axes = prop_def(IntsAttr)
    input = operand_def(TensorType)

    def verify_(self) -> None:
        self.expect_axes(self.axes.data, self.input)
        self.expect_result(self.input)
        expect(self.dtype in (DType.F32, DType.F64), "it takes float32 or float64")


@op_definition
class SoftmaxOp(RowOp):
    """Softmax. If `masked`, a row of only -inf gives zeros instead of NaN."""

    name = "graph.softmax"
    masked = opt_prop_def(IntAttr)


@op_definition
class LogSoftmaxOp(RowOp):
    """The logarithm of softmax, exact to the last places even where softmax is nearly 1."""

    name = "graph.log_softmax"


@op_definition
class NormOp(RowOp):
    """d / sqrt(mean(d * d) + epsilon), where d is the input, less its mean if `centered`."""

    name = "graph.norm"
    epsilon = prop_def(NumberAttr)
    centered = prop_def(IntAttr)


@op_definition
class ScanOp(TensorOp):
    """An inclusive scan: each element combined with all before it along `axis`."""

    name = "graph.scan"
    MNEMONIC: ClassVar = "combiner"
    combiner = prop_def(TextAttr)
    axis = prop_def(IntAttr)
    input = operand_def(TensorType)

    def verify_(self) -> None:
        verify_combiner(self.combiner.data, self.input)
        self.expect_axes([self.axis.data], self.input)
        self.expect_result(self.input)
