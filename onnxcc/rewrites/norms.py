"""Finds normalisations that a model spells out, so that each becomes one pass over its rows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from xdsl.ir import SSAValue

from onnxcc.dialects import dims, graph
from onnxcc.dialects.attributes import shape_of
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import DType
from onnxcc.rewrites.driver import Patterns, unbroadcast
from onnxcc.rewrites.matching import arguments, either_order

FIND_NORMS = Patterns()


@dataclass(frozen=True)
class _Deviation:
    """sqrt(mean(x * x) + epsilon)"""

    x: SSAValue
    total: graph.ReduceOp
    epsilon: float


def _unshaped(value: SSAValue) -> SSAValue:
    """Look through a reshape. It keeps the statistics' order, so only their final shape matters."""
    return value.owner.input if isinstance(value.owner, graph.ReshapeOp) else value


def _lines_up(statistic: SSAValue, total: graph.ReduceOp) -> bool:
    """Whether `statistic` broadcasts so that each row of the sum's input meets its own."""
    shape = shape_of(statistic)
    return (1,) * (len(total.shape) - len(shape)) + shape == total.shape


def _as_mean(value: SSAValue) -> graph.ReduceOp | None:
    """The sum that `value` is the mean of."""
    match arguments(_unshaped(value), "div"):
        case [total, count] if isinstance(op := _unshaped(total).owner, graph.ReduceOp):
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


def _radicands(root: SSAValue) -> Iterator[SSAValue]:
    """x, if `root` is sqrt(x), or x to the power 0.5, which differs only at -0 and -inf."""
    yield from arguments(root, "sqrt")
    match arguments(root, "select"):
        case [condition, _, otherwise]:
            for x, special in either_order(condition, "eq"):
                roots = [list(arguments(each, "sqrt")) for each in arguments(otherwise, "abs")]
                if roots == [[x]] and Tensor(special).splat == -math.inf:
                    yield x


def _as_deviation(value: SSAValue) -> _Deviation | None:
    for shifted in _radicands(_unshaped(value)):
        for variance, constant in either_order(_unshaped(shifted), "add"):
            total, epsilon = _as_mean(variance), Tensor(constant).splat
            if total is None or epsilon is None or not epsilon >= 0:
                continue
            match arguments(total.input, "mul"):
                case [x, y] if x is y and total.dtype in (DType.F32, DType.F64):
                    return _Deviation(x, total, epsilon)
    return None


def _as_inverse_deviation(value: SSAValue) -> _Deviation | None:
    match arguments(_unshaped(value), "div"):
        case [one, divisor] if Tensor(one).splat == 1:
            return _as_deviation(divisor)
    return None


def _is_mean_of(x: SSAValue, mean: SSAValue, axes: tuple[int, ...]) -> bool:
    total = _as_mean(mean := unbroadcast(mean))
    if total is None:
        return False
    return total.input is x and total.axes.data == axes and _lines_up(mean, total)


@FIND_NORMS.add
def find_norm(op: graph.ElementwiseOp) -> Tensor | None:
    """x / deviation(x) -> norm(x), and likewise x * (1 / deviation(x))."""
    spellings = [(pair, _as_inverse_deviation) for pair in either_order(op.result, "mul")]
    if op.function.data == "div":
        spellings.append((op.inputs, _as_deviation))
    for (x, spread), recognize in spellings:
        found = recognize(statistic := unbroadcast(spread))
        if found and found.x is x and shape_of(x) == op.shape and _lines_up(statistic, found.total):
            return tensors.norm(Tensor(x), found.total.axes.data, found.epsilon, centered=False)
    return None


@FIND_NORMS.add
def center_norm(op: graph.NormOp) -> Tensor | None:
    """norm(x - mean(x)) -> centered norm(x), where both are along the same axes."""
    match arguments(op.input, "sub"):
        case [x, mean] if not op.centered.data and _is_mean_of(x, mean, op.axes.data):
            return tensors.norm(Tensor(x), op.axes.data, op.epsilon.data)
    return None


@FIND_NORMS.add
def find_distributed_norm(op: graph.ElementwiseOp) -> Tensor | None:
    """x * s + (bias - mean(x) * s) -> norm(x) * gain + bias, as TensorFlow writes it.

    Here s is gain * (1 / deviation(x - mean(x))).
    """
    for scaled, shift in either_order(op.result, "add"):
        match arguments(unbroadcast(shift), "sub"):
            case [bias, offset]:
                for x, scale in either_order(scaled, "mul"):
                    for mean, same in either_order(unbroadcast(offset), "mul"):
                        if unbroadcast(same) is not unbroadcast(scale) or shape_of(x) != op.shape:
                            continue
                        if (y := _scaled_norm(x, mean, unbroadcast(scale))) is not None:
                            return y + _spread(bias, y)
    return None


def _scaled_norm(x: SSAValue, mean: SSAValue, scale: SSAValue) -> Tensor | None:
    for inverse, gain in either_order(scale, "mul"):
        found = _as_inverse_deviation(statistic := unbroadcast(inverse))
        if found is None or not _lines_up(statistic, found.total):
            continue
        axes = found.total.axes.data
        match arguments(found.x, "sub"):
            case [same, center] if same is x:
                if _is_mean_of(x, center, axes) and _is_mean_of(x, mean, axes):
                    y = tensors.norm(Tensor(x), axes, found.epsilon)
                    return y * _spread(gain, y)
    return None


def _spread(value: SSAValue, like: Tensor) -> Tensor:
    return tensors.build(graph.BroadcastOp, [Tensor(unbroadcast(value))], like.dtype, like.shape)
