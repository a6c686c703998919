"""Re-emits the body of a `graph.compute` at a given index, with its loads redirected."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xdsl.ir import Block, Operation, SSAValue

from onnxcc.dialects import graph, scalar
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.builders import scalars
from onnxcc.dialects.builders.arithmetic import apply
from onnxcc.dialects.builders.insertion import located
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.dims import Dim, Shape

Read = Callable[[SSAValue, Sequence[Dim]], Scalar]
"""Builds the element of a tensor at an index."""


def replay(op: graph.ComputeOp, index: Sequence[Dim], read: Read) -> Scalar:
    return Replay(read).run(op.body.block, *index)[0]


class Replay:
    def __init__(self, read: Read) -> None:
        self.read = read
        self.values: dict[SSAValue, Scalar | Dim] = {}

    def scalar(self, value: SSAValue) -> Scalar:
        new = self.values[value]
        return new if isinstance(new, Scalar) else scalars.integer(new)

    def index(self, value: SSAValue) -> Dim:
        new = self.values[value]
        return new.index() if isinstance(new, Scalar) else new

    def run(self, block: Block, *arguments: Scalar | Dim) -> Sequence[Scalar]:
        self.values.update(zip(block.args, arguments, strict=True))
        for op in block.ops:
            if isinstance(op, scalar.YieldOp):
                return [self.scalar(value) for value in op.values]
            self.values.update(zip(op.results, self.rebuild(op), strict=True))
        return []

    def rebuild(self, op: Operation) -> Sequence[Scalar] | Shape:
        def region(position: int) -> Callable[..., Sequence[Scalar]]:
            return lambda *arguments: self.run(op.regions[position].block, *arguments)

        def first(position: int) -> Callable[..., Scalar]:
            return lambda *arguments: region(position)(*arguments)[0]

        match op:
            case scalar.ConstantOp():
                return [Scalar.literal(op.value.data, dtype_of(op.result))]
            case scalar.ApplyOp():
                return [apply(op.function.data, *map(self.scalar, op.inputs))]
            case scalar.CastOp():
                return [self.scalar(op.input).cast(dtype_of(op.result))]
            case scalar.BitcastOp():
                return [self.scalar(op.input).bitcast(dtype_of(op.result))]
            case scalar.IndexOp():
                return op.resolve(self.index)
            case scalar.LoadOp():
                return [self.read(op.source, op.resolve(self.index))]
            case scalar.CheckOp():
                condition, *values = map(self.scalar, op.operands)
                with located(op.location):
                    scalars.check(condition, op.message.data, *values)
                return []
            case scalar.IfOp():
                return scalars.branch(self.scalar(op.condition), region(0), region(1))
            case scalar.ReduceOp():
                return [scalars.reduce_over(op.combiner.data, op.resolve(self.index), first(0))]
            case scalar.ForOp():
                initial = [self.scalar(value) for value in op.initial]
                return scalars.repeat(op.resolve(self.index)[0], initial, region(0))
            case scalar.WhileOp():
                initial = [self.scalar(value) for value in op.initial]
                return scalars.repeat_while(initial, first(0), region(1))
        raise NotImplementedError(op.name)
