"""Finds the values whose last bits matter, because a step function magnifies them."""

from __future__ import annotations

from xdsl.ir import Operation, SSAValue
from xdsl.traits import IsTerminator

from onnxcc.dialects import graph, scalar
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.functions import FUNCTIONS
from onnxcc.rewrites.matching import arguments

STEP_FUNCTIONS = ("floor", "ceil", "round", "rem")


def reaches_discontinuity(value: SSAValue) -> bool:
    """Whether `value` is compared, sorted or made an integer before a contraction sums over it."""
    pending, seen = [value], {value}
    while pending:
        for user in {use.operation for use in pending.pop().uses}:
            if _is_discontinuous(user):
                return True
            fresh = [each for each in _dependents(user) if each not in seen]
            seen.update(fresh)
            pending += fresh
    return False


def _dependents(op: Operation) -> list[SSAValue]:
    if isinstance(op, graph.ContractionOp):
        return []
    holder = op.parent_op() if op.has_trait(IsTerminator) else op
    assert holder is not None
    carried = (argument for region in holder.regions for argument in region.block.args)
    return [value for value in (*holder.results, *carried) if dtype_of(value).is_float]


def _is_discontinuous(op: Operation) -> bool:
    if isinstance(op, graph.ElementwiseOp | scalar.ApplyOp):
        function = FUNCTIONS[op.function.data]
        return function.name in STEP_FUNCTIONS or (function.compares and not _joins_at_zero(op))
    if isinstance(op, graph.CastOp | scalar.CastOp):
        return not dtype_of(op.result).is_float
    return isinstance(op, graph.SortOp | graph.SortRowsOp | graph.SuppressOp | scalar.BitcastOp)


def _joins_at_zero(test: graph.ElementwiseOp | scalar.ApplyOp) -> bool:
    """Whether the sign of x only selects between two functions that meet at 0, as in LeakyRelu."""
    if not isinstance(test, graph.ElementwiseOp):
        return False
    tested = [x for x in test.inputs if Tensor(x).splat != 0]
    for user in (use.operation for use in test.result.uses):
        if not isinstance(user, graph.ElementwiseOp) or user.function.data != "select":
            return False
        if len(tested) != 1 or not all(_vanishes_with(tested[0], arm) for arm in user.inputs[1:]):
            return False
    return True


def _vanishes_with(x: SSAValue, value: SSAValue, depth: int = 4) -> bool:
    """Whether `value` is 0 where `x` is."""
    if value is x or Tensor(value).splat == 0:
        return True
    factors = *arguments(value, "mul"), *arguments(value, "div")[:1], *arguments(value, "expm1")
    return depth > 0 and any(_vanishes_with(x, factor, depth - 1) for factor in factors)
