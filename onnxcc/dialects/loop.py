"""The `loop` dialect: fused kernels that read and write buffers, with no target chosen yet.

A kernel is a plain loop nest, or one of the structured ops of `dialects/structured.py`.
"""

from __future__ import annotations

from xdsl.dialects.builtin import i64
from xdsl.ir import Operation
from xdsl.irdl import (
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import NoTerminator

from onnxcc.dialects.attributes import DimsAttr, TensorType, dtype_of, shape_of
from onnxcc.dialects.base import Op, expect, op_definition
from onnxcc.dialects.schedules import ScheduleAttr, Variant


@op_definition
class AllocOp(Op):
    """A buffer with undefined contents. Inside a nest, each iteration has its own.

    With a `source`, the next op is a nest that copies that to the start of the buffer. The copy is
    left out where the buffer can lie in the source's own memory.
    """

    name = "loop.alloc"
    source = opt_operand_def(TensorType)
    result = result_def(TensorType)

    @property
    def initializer(self) -> Operation | None:
        return None if self.source is None else self.next_op

    def verify_(self) -> None:
        if self.source is not None:
            expect(dtype_of(self.source) is dtype_of(self.result), "the element types differ")
            expect(isinstance(self.next_op, NestOp), "a nest must follow, to copy the source")


@op_definition
class ReuseOp(Op):
    """The memory of `source` with its contents, in another shape or with room for more.

    The source is dead afterwards. Room grows geometrically, so that appending takes linear time.
    """

    name = "loop.reuse"
    source = operand_def(TensorType)
    result = result_def(TensorType)

    def verify_(self) -> None:
        expect(dtype_of(self.source) is dtype_of(self.result), "the element types differ")


class KernelOp(Op):
    """An op that is launched as one kernel when it stands in a partition."""

    extents = prop_def(DimsAttr)
    schedule = opt_prop_def(ScheduleAttr)

    @property
    def variants(self) -> tuple[Variant, ...]:
        return () if self.schedule is None else self.schedule.data

    @property
    def is_empty(self) -> bool:
        """Whether it is sure to have no iterations."""
        return 0 in self.extents.data


class _IndependentLoop(Op):
    variables = var_operand_def(i64)
    body = region_def("single_block")
    traits = traits_def(NoTerminator())

    def verify_(self) -> None:
        expect(len(self.body.block.args) == len(self.expressions), "it takes an axis per extent")


@op_definition
class NestOp(_IndependentLoop, KernelOp):
    """A loop nest. Its iterations may run in any order, or at once."""

    name = "loop.nest"


@op_definition
class EachOp(_IndependentLoop):
    """A loop inside a nest whose iterations are independent of each other."""

    name = "loop.each"
    extents = prop_def(DimsAttr)


@op_definition
class StoreOp(Op):
    name = "loop.store"
    indices = prop_def(DimsAttr)
    value = operand_def()
    destination = operand_def(TensorType)
    variables = var_operand_def(i64)

    def verify_(self) -> None:
        rank = len(shape_of(self.destination))
        expect(len(self.indices.data) == rank, "it takes an index per axis")
        expect(dtype_of(self.destination) is dtype_of(self.value), "the element types differ")


OPS: list[type[Op]] = [AllocOp, ReuseOp, NestOp, EachOp, StoreOp]
