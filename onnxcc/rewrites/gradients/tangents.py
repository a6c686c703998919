"""Forward-mode differentiation of a `graph.compute` body by one of its loads."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from functools import reduce

from xdsl.ir import Block, Operation, SSAValue

from onnxcc.dialects import dims, scalar
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.base import yielded
from onnxcc.dialects.builders import scalars
from onnxcc.dialects.builders.arithmetic import equal, is_nan, select
from onnxcc.dialects.builders.replay import Replay
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.module import used_values
from onnxcc.rewrites.gradients.backward import Undifferentiable
from onnxcc.rewrites.gradients.partials import times_partial


class Tangents(Replay):
    """Replays a body, and builds each value's tangent, given `seed` as the tangent of `load`.

    `steps` fixes the index of each reduction that encloses the load.
    """

    def __init__(
        self, load: scalar.LoadOp, seed: Scalar, steps: Mapping[Operation, Sequence[Dim]]
    ) -> None:
        super().__init__(scalars.load)
        self.load, self.steps = load, steps
        self.tangents: dict[SSAValue, Scalar] = {load.result: seed}

    def follow(self, block: Block, *arguments: Dim) -> list[Scalar]:
        """The tangents of what the block yields."""
        self.run(block, *arguments)
        for op in block.ops:
            is_moved = any(value in self.tangents for value in used_values(op))
            if op is not self.load and (is_moved or op.is_ancestor(self.load)):
                floats = any(dtype_of(result).is_float for result in op.results)
                self.tangents.update(zip(op.results, self._of(op) if floats else (), strict=False))
        assert block.parent is not None
        return [
            self.tangents[x] if x in self.tangents else Scalar.literal(0, dtype_of(x))
            for x in yielded(block.parent)
        ]

    def _of(self, op: Operation) -> Sequence[Scalar]:
        match op:
            case scalar.ApplyOp():
                values = [self.scalar(value) for value in (op.result, *op.inputs)]
                shares = (
                    times_partial(op.function.data, position, self.tangents[x], *values)
                    for position, x in enumerate(op.inputs)
                    if x in self.tangents
                )
                terms = [share for share in shares if share is not None]
                return [reduce(operator.add, terms)] if terms else []
            case scalar.CastOp():
                is_float = dtype_of(op.input).is_float
                return [self.tangents[op.input].cast(dtype_of(op.result))] * is_float
            case scalar.IfOp():
                then, otherwise = (region.block for region in op.regions)
                condition = self.scalar(op.condition)
                return scalars.branch(
                    condition, lambda: self.follow(then), lambda: self.follow(otherwise)
                )
            case scalar.ReduceOp() if op.combiner.data != "mul":
                return [self._of_reduction(op)]
        raise Undifferentiable(f"it computes each element with {op.name}")

    def _of_reduction(self, op: scalar.ReduceOp) -> Scalar:
        extents, first = op.resolve(self.index), self._first_extreme(op)

        def term(*index: Dim) -> Scalar:
            [tangent] = self.follow(op.body.block, *index)
            is_first = None if first is None else equal(first, dims.linearize(index, extents))
            return tangent if is_first is None else select(is_first, tangent, 0)

        return (
            term(*self.steps[op]) if op in self.steps else scalars.reduce_over("add", extents, term)
        )

    def _first_extreme(self, op: scalar.ReduceOp) -> Scalar | None:
        """The number of the step that gives a maximum or a minimum its value."""
        if op.combiner.data == "add":
            return None
        extents, result = op.resolve(self.index), self.scalar(op.result)

        def number(*index: Dim) -> Scalar:
            [value] = self.run(op.body.block, *index)
            is_extreme = equal(value, result) | is_nan(value)
            return select(
                is_extreme, integer(dims.linearize(index, extents)), dims.product(extents)
            )

        return scalars.reduce_over("min", extents, number)


def drop_unused(block: Block) -> None:
    """Erase the scalar code that gives nothing to the block's results. Checks stay."""
    for op in reversed(block.ops):
        is_used = any(result.first_use is not None for result in op.results)
        has_checks = any(isinstance(inner, scalar.CheckOp) for inner in op.walk())
        if op.results and not is_used and not has_checks:
            block.erase_op(op)
        else:
            for region in op.regions:
                drop_unused(region.block)


def loads_of(op: Operation, source: SSAValue) -> list[scalar.LoadOp]:
    return [x for x in op.walk() if isinstance(x, scalar.LoadOp) and x.source is source]
