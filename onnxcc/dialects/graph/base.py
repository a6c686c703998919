"""What the ops on tensors share."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue
from xdsl.irdl import (
    operand_def,
    result_def,
)

from onnxcc.dialects.attributes import (
    TensorType,
    dtype_of,
    shape_of,
)
from onnxcc.dialects.base import Op, expect
from onnxcc.dialects.dims import Dim, Shape
from onnxcc.dialects.dtypes import DType


class TensorOp(Op):
    """An op without effects that gives one tensor."""

    result = result_def(TensorType)

    @property
    def shape(self) -> Shape:
        return shape_of(self.result)

    @property
    def dtype(self) -> DType:
        return dtype_of(self.result)

    def expect_result(self, like: SSAValue, shape: Sequence[Dim] | None = None) -> None:
        """The result has the element type of `like`, and its shape unless another is given."""
        wanted = TensorType.of(dtype_of(like), shape_of(like) if shape is None else shape)
        expect(self.result.type == wanted, f"the result must be {wanted.text()}")

    def expect_axes(self, axes: Sequence[int], of: SSAValue) -> None:
        valid = [axis for axis in range(len(shape_of(of))) if axis in axes]
        expect(list(axes) == valid, "the axes must be ascending and within the rank")


class ViewOp(TensorOp):
    """An op whose every element is an element of its input, found by index arithmetic."""

    input = operand_def(TensorType)

    def source_index(self, index: Sequence[Dim]) -> Shape:
        raise NotImplementedError


class BijectionOp(ViewOp):
    """A view that contains each element of its input exactly once."""

    def result_index(self, index: Sequence[Dim]) -> Shape:
        raise NotImplementedError
