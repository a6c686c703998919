"""The `loop` dialect: fused loop nests that read and write buffers, with no target chosen yet."""

from __future__ import annotations

from xdsl.dialects.builtin import i64
from xdsl.ir import Dialect
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import NoTerminator

from onnxcc.dialects.attributes import DimsAttr, TensorType, dtype_of, shape_of
from onnxcc.dialects.base import Op, expect


@irdl_op_definition
class AllocOp(Op):
    """A buffer with undefined contents. Inside a nest, each iteration has its own."""

    name = "loop.alloc"
    result = result_def(TensorType)


class _IndependentLoop(Op):
    extents = prop_def(DimsAttr)
    variables = var_operand_def(i64)
    body = region_def("single_block")
    traits = traits_def(NoTerminator())

    def verify_(self) -> None:
        expect(len(self.body.block.args) == len(self.extents.data), "it takes an axis per extent")


@irdl_op_definition
class NestOp(_IndependentLoop):
    """What becomes one kernel. Its iterations may run in any order, or at once."""

    name = "loop.nest"


@irdl_op_definition
class EachOp(_IndependentLoop):
    """A loop inside a nest whose iterations are independent of each other."""

    name = "loop.each"


@irdl_op_definition
class StoreOp(Op):
    name = "loop.store"
    indices = prop_def(DimsAttr)
    value = operand_def()
    target = operand_def(TensorType)
    variables = var_operand_def(i64)

    def verify_(self) -> None:
        expect(len(self.indices.data) == len(shape_of(self.target)), "it takes an index per axis")
        expect(dtype_of(self.target) is dtype_of(self.value), "the element types differ")


LOOP = Dialect("loop", [AllocOp, NestOp, EachOp, StoreOp])
