"""Finds normalisations that a model spells out, so that each becomes one pass over its rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from xdsl.ir import SSAValue

from onnxcc.dialects import dims, graph
from onnxcc.dialects.attributes import shape_of
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import DType
from onnxcc.rewrites.driver import CANONICAL, unbroadcast


def _arguments(value: SSAValue, function: str) -> Sequence[SSAValue]:
    """The operands of `value`, if it is the result of `function`; else none."""
    op = value.owner
    return op.inputs if isinstance(op, graph.ElementwiseOp) and op.function.data == function else ()


def _either_order(value: SSAValue, function: str) -> Iterator[Sequence[SSAValue]]:
    if pair := _arguments(value, function):
        yield from (pair, pair[::-1])


def _as_mean(value: SSAValue) -> graph.ReduceOp | None:
    """The sum that `value` is the mean of."""
    match _arguments(value, "div"):
        case [total, count] if isinstance(op := total.owner, graph.ReduceOp):
            wanted = dims.product(shape_of(op.input)[axis] for axis in op.axes.data)
            if op.combiner.data == "add" and _is_size(count, wanted):
                return op
    return None


def _is_size(value: SSAValue, size: dims.Dim) -> bool:
    if isinstance(value.owner, graph.CastOp):
        source = Tensor(value.owner.input)
        known = source.known if source.dtype is DType.I64 else None
        return known is not None and known.size == 1 and known.item() == size
    return Tensor(value).splat == size


@CANONICAL.add
def find_norm(op: graph.ElementwiseOp) -> Tensor | None:
    """x / sqrt(mean(x * x) + epsilon) -> norm(x)"""
    if op.function.data != "div" or op.dtype not in (DType.F32, DType.F64):
        return None
    x, divisor = op.inputs
    for shifted in _arguments(unbroadcast(divisor), "sqrt"):
        for variance, constant in _either_order(shifted, "add"):
            total, epsilon = _as_mean(variance), Tensor(constant).splat
            if total is None or epsilon is None or shape_of(x) != op.shape:
                continue
            if list(_arguments(total.input, "mul")) == [x, x]:
                return tensors.norm(Tensor(x), total.axes.data, epsilon, centered=False)
    return None


@CANONICAL.add
def center_norm(op: graph.NormOp) -> Tensor | None:
    """norm(x - mean(x)) -> centered norm(x), where both are along the same axes."""
    match _arguments(op.input, "sub"):
        case [x, mean] if not op.centered.data and shape_of(x) == op.shape:
            total = _as_mean(unbroadcast(mean))
            if total is not None and total.input is x and total.axes == op.axes:
                return tensors.norm(Tensor(x), op.axes.data, op.epsilon.data)
    return None
