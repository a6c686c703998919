"""Reads bounds tests as affine inequalities, and solves them for the interior of an axis."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from xdsl.ir import Block, SSAValue

from onnxcc.backends.common.accesses import Analysis
from onnxcc.dialects import dims, scalar
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.dims import Dim, Variable
from onnxcc.dialects.dtypes import DType


def conjuncts(condition: SSAValue) -> Iterator[SSAValue]:
    """The tests that must all pass for `condition` to hold."""
    op = condition.owner
    if isinstance(op, scalar.ApplyOp) and op.function.data == "and":
        for operand in op.inputs:
            yield from conjuncts(operand)
    else:
        yield condition


def as_index(value: SSAValue, analysis: Analysis) -> Dim | None:
    """`value` as an expression of loop axes and sizes, unless it depends on anything else."""
    if dtype_of(value) is not DType.I64:
        return None
    match op := value.owner:
        case Block():
            return analysis.variable(value).dim
        case scalar.ConstantOp():
            return int(op.value.data)
        case scalar.IndexOp() if all(isinstance(each.owner, Block) for each in op.variables):
            return analysis.resolve(op)[0]
    return None


def slack(test: SSAValue, analysis: Analysis) -> Dim | None:
    """An index expression that is at least 0 exactly where `test` passes, if it compares two."""
    op = test.owner
    if not isinstance(op, scalar.ApplyOp) or op.function.data not in ("le", "lt"):
        return None
    low, high = (as_index(operand, analysis) for operand in op.inputs)
    if low is None or high is None:
        return None
    return high - low - int(op.function.data == "lt")


def variables_of(dim: Dim) -> set[Variable]:
    return {atom for atom in dims.leaves(dim) if isinstance(atom, Variable)}


def interior(inequalities: Iterable[tuple[int, Dim]], count: Dim) -> tuple[Dim, Dim]:
    """The start and the end of the i below `count` that make each `slope * i + offset >= 0`."""
    start: Dim = 0
    end = count
    for slope, offset in inequalities:
        if slope > 0:
            start = dims.maximum(start, dims.ceildiv(-offset, slope))
        else:
            end = dims.minimum(end, offset // -slope + 1)
    start = dims.minimum(start, count)
    return start, dims.maximum(end, start)
