"""The ops that compute or move elements one by one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from xdsl.ir import SSAValue
from xdsl.irdl import (
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    var_operand_def,
)

from onnxcc.dialects import dims
from onnxcc.dialects.attributes import (
    DimsAttr,
    IntAttr,
    IntsAttr,
    TensorType,
    TextAttr,
    dtype_of,
    scalar_type,
    shape_of,
)
from onnxcc.dialects.base import expect, op_definition
from onnxcc.dialects.dims import Shape
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.functions import COMBINERS
from onnxcc.dialects.graph.base import TensorOp
from onnxcc.dialects.scalar import verify_combiner, verify_function, verify_yield


@op_definition
class SizesOp(TensorOp):
    """A small integer tensor whose elements are expressions of the sizes."""

    name = "graph.sizes"
    values = prop_def(DimsAttr)

    def verify_(self) -> None:
        expect(dims.product(self.shape) == len(self.values.data), "it takes a value per element")


@op_definition
class ElementwiseOp(TensorOp):
    """One of the elementwise functions. An operand has the result's shape, or rank 0."""

    name = "graph.elementwise"
    MNEMONIC: ClassVar = "function"
    function = prop_def(TextAttr)
    inputs = var_operand_def(TensorType)

    def verify_(self) -> None:
        verify_function(self.function.data, self.inputs, self.result)
        shapes = {shape_of(value) for value in self.inputs}
        expect(shapes | {()} == {(), self.shape}, "the shapes differ")


@op_definition
class CastOp(TensorOp):
    """If it is `strict`, the model asks for it, so its 16-bit side is never kept in float32."""

    name = "graph.cast"
    strict = opt_prop_def(IntAttr)
    input = operand_def(TensorType)

    def verify_(self) -> None:
        expect(shape_of(self.input) == self.shape, "the shapes differ")
        types = {dtype_of(self.input), self.dtype}
        expect(DType.STRING not in types or DType.I64 in types, "it does not take strings")


@op_definition
class ConcatOp(TensorOp):
    name = "graph.concat"
    axis = prop_def(IntAttr)
    inputs = var_operand_def(TensorType)

    def verify_(self) -> None:
        axis = self.axis.data
        self.expect_axes([axis], self.result)
        ranks = {len(shape_of(value)) for value in self.inputs}
        expect(ranks == {len(self.shape)}, "it takes inputs of the result's rank")
        total = sum(shape_of(value)[axis] for value in self.inputs)
        for value in self.inputs:
            shape = shape_of(value)
            self.expect_result(value, (*shape[:axis], total, *shape[axis + 1 :]))


@op_definition
class GatherOp(TensorOp):
    """NumPy's `take`. A negative index counts from the end; one out of range ends the run."""

    name = "graph.gather"
    axis = prop_def(IntAttr)
    input = operand_def(TensorType)
    positions = operand_def(TensorType)

    def verify_(self) -> None:
        axis, shape = self.axis.data, shape_of(self.input)
        self.expect_axes([axis], self.input)
        expect(dtype_of(self.positions).is_integer, "the positions must be integers")
        self.expect_result(
            self.input, (*shape[:axis], *shape_of(self.positions), *shape[axis + 1 :])
        )


@op_definition
class ComputeOp(TensorOp):
    """Each element is what the body yields for its index. The body loads from any tensor."""

    name = "graph.compute"
    extents = prop_def(DimsAttr)
    body = region_def("single_block")

    def verify_(self) -> None:
        expect(self.extents.data == self.shape, "the axes must span the result")
        verify_yield(self.body, [scalar_type(self.dtype)])


@op_definition
class UpdateOp(TensorOp):
    """The input with `updates` written or combined into it, in their row-major order.

    The result is tied to the input: if this is the input's last use, it takes over its memory.

    For each axis of the input, `follows` names the axis of `updates`, no longer than it, whose
    index is the position. Updates that differ along such an axis never meet. Where it says `GIVEN`,
    the next tensor of `positions`, shaped like `updates`, has the position: a negative one counts
    from the end, and one out of range ends the run.

    With an `axis`, the updates are a run of rows along it, and `positions` holds only where they
    start: a scalar, or a tensor over axes before `axis`. Without that, they are appended.

    If it `truncates`, the input ends at the start, the result may be longer than the input, and
    rows beyond the result are dropped. The rest is zeros, except that in a buffer which the caller
    has bound as both input and output it keeps its contents.
    """

    name = "graph.update"
    MNEMONIC: ClassVar = "combiner"
    GIVEN: ClassVar = -1
    combiner = prop_def(TextAttr)  # or "replace"
    follows = prop_def(IntsAttr)
    axis = opt_prop_def(IntAttr)
    truncates = opt_prop_def(IntAttr)
    input = operand_def(TensorType)
    updates = operand_def(TensorType)
    positions = var_operand_def(TensorType)

    @staticmethod
    def accumulates(combiner: str, follows: Sequence[int], updates: Shape) -> bool:
        """Whether an element may be rounded more than once, which a 16-bit float must not be."""
        may_meet = any(size != 1 for axis, size in enumerate(updates) if axis not in follows)
        return may_meet and combiner in ("add", "mul")

    @property
    def starts(self) -> SSAValue | None:
        return self.positions[0] if self.axis is not None and self.positions else None

    def verify_(self) -> None:
        combiner, follows, shape = self.combiner.data, self.follows.data, shape_of(self.updates)
        if self.accumulates(combiner, follows, shape):
            verify_combiner(combiner, self.input)
        elif combiner != "replace":
            expect(combiner in COMBINERS, f"'{combiner}' cannot combine values")
            verify_function(combiner, [self.input, self.input], self.input)
        self.expect_result(self.updates, self.shape)
        expect(len(follows) == len(self.shape), "it takes a position per axis")
        self.expect_axes([axis for axis in follows if axis != self.GIVEN], self.updates)
        expect(self.truncates is None or self.starts is not None, "it truncates only at a start")
        if self.axis is not None:
            self._verify_rows(self.axis.data)
            return
        self.expect_result(self.input)
        wanted = [TensorType.of(DType.I64, shape)] * follows.count(self.GIVEN)
        expect([value.type for value in self.positions] == wanted, "the positions do not fit")

    def _verify_rows(self, axis: int) -> None:
        old, rows = shape_of(self.input), shape_of(self.updates)
        self.expect_axes([axis], self.result)
        is_plain = self.follows.data == tuple(range(len(rows))) and self.combiner.data == "replace"
        expect(is_plain and len(old) == len(rows), "rows follow every axis, and replace")
        if self.starts is None:
            length = old[axis] + rows[axis]
        else:
            allowed = [[TensorType.of(DType.I64, rows[:rank])] for rank in range(axis + 1)]
            expect([value.type for value in self.positions] in allowed, "the starts do not fit")
            length = old[axis] if self.truncates is None else self.shape[axis]
            expect(dims.lt(length, old[axis]) != 1, "the result is shorter than the input")
        for value in (self.input, self.updates):
            self.expect_result(
                value, (*shape_of(value)[:axis], length, *shape_of(value)[axis + 1 :])
            )
