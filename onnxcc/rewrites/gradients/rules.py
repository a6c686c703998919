"""The gradients of the ops that apply functions, move elements or combine them along axes."""

from __future__ import annotations

import operator
from functools import reduce

from onnxcc.dialects import graph, program
from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.arithmetic import apply, equal, exp, select, sqrt
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.builders.tensors import Tensor, build, replaced
from onnxcc.dialects.builders.updates import destination
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.rewrites.gradients.backward import (
    Flow,
    Shares,
    Undifferentiable,
    pull_back,
    sum_to,
    zeros_like,
)
from onnxcc.rewrites.gradients.partials import times_partial


@pull_back.register
def _elementwise(op: graph.ElementwiseOp, flow: Flow) -> Shares:
    inputs, y = [Tensor(value) for value in op.inputs], Tensor(op.result)
    for position, x in enumerate(inputs):
        if x.value in flow.wanted:
            share = times_partial(op.function.data, position, flow.gradient, y, *inputs)
            if share is not None:
                yield x.value, sum_to(share, x)


@pull_back.register
def _cast(op: graph.CastOp | graph.WidenOp, flow: Flow) -> Shares:
    yield op.input, flow.gradient.cast(Tensor(op.input).dtype)


@pull_back.register
def _variable(op: program.VariableOp, flow: Flow) -> Shares:
    yield op.value, flow.gradient


@pull_back.register
def _reshape(op: graph.ReshapeOp, flow: Flow) -> Shares:
    yield op.input, build(graph.ReshapeOp, [flow.gradient], op.dtype, Tensor(op.input).shape)


@pull_back.register
def _transpose(op: graph.TransposeOp, flow: Flow) -> Shares:
    perm = op.perm.data
    yield op.input, tensors.transpose(flow.gradient, [*map(perm.index, range(len(perm)))])


@pull_back.register
def _broadcast(op: graph.BroadcastOp, flow: Flow) -> Shares:
    x = Tensor(op.input)
    total = sum_to(flow.gradient, x)
    for axis, size in enumerate(x.shape):
        if total.shape[axis] != size:
            total = _sum_if_stretched(total, axis, size)
    yield op.input, total


def _sum_if_stretched(gradient: Tensor, axis: int, size: Dim) -> Tensor:
    """Sum along `axis` if `size` is 1 at run time. Otherwise the axis was not broadcast."""
    total = tensors.reduce("add", gradient, [axis])

    def element(*index: Dim) -> Scalar:
        whole = total[replaced(index, axis, 0)]
        return scalars.guarded(integer(size) > 1, lambda: gradient[index], whole)

    return tensors.compute(replaced(gradient.shape, axis, size), element)


@pull_back.register
def _slice(op: graph.SliceOp, flow: Flow) -> Shares:
    def element(*index: Dim) -> Scalar:
        place: list[Dim] = []
        tests = []
        for at, start, step in zip(index, op.starts.data, op.steps.data, strict=True):
            if step in (1, -1):
                place.append((at - start) * step)
            else:
                steps = integer(at - start) / integer(step)
                place.append(steps.index())
                tests.append(equal(steps * step, at - start))
        is_taken = reduce(operator.and_, tests, scalars.within(place, op.shape))
        return scalars.guarded(is_taken, lambda: flow.gradient[place], Scalar.literal(0, op.dtype))

    yield op.input, tensors.compute(Tensor(op.input).shape, element)


@pull_back.register
def _concat(op: graph.ConcatOp, flow: Flow) -> Shares:
    axis = op.axis.data
    start: Dim = 0
    for part in map(Tensor, op.inputs):
        yield part.value, tensors.narrow(flow.gradient, axis, start, part.shape[axis])
        start += part.shape[axis]


@pull_back.register
def _gather(op: graph.GatherOp, flow: Flow) -> Shares:
    axis, positions = op.axis.data, Tensor(op.positions)
    after = range(axis + positions.rank, len(op.shape))
    chosen = tensors.reshape(positions, [*positions.shape, *[1] * len(after)])
    places: list[Tensor | int] = [*range(axis), chosen, *after]
    yield op.input, tensors.scatter(zeros_like(op.input), places, flow.gradient, "add")


@pull_back.register
def _update(op: graph.UpdateOp, flow: Flow) -> Shares:
    if op.combiner.data not in ("add", "replace"):
        raise Undifferentiable(f"its updates are combined by {op.combiner.data}")
    old, updates, *positions = map(Tensor, op.operands)

    def at_destinations(x: Tensor) -> Tensor:
        def element(*index: Dim) -> Scalar:
            place = destination(op, index, scalars.load)
            zero = Scalar.literal(0, x.dtype)
            return scalars.guarded(scalars.within(place, x.shape), lambda: x[place], zero)

        return tensors.compute(updates.shape, element)

    arriving = at_destinations(flow.gradient)
    if op.combiner.data == "add":
        yield from ((op.input, flow.gradient), (op.updates, arriving))
        return
    # Replay the update on labels, to see what each element of the result came from.
    numbers = tensors.reshape(tensors.iota(updates.size), updates.shape)
    labels = [tensors.full(old.shape, -1, DType.I64), numbers, *positions]
    last = tensors.rebuild(op, labels, op.shape, DType.I64)
    yield op.input, tensors.strided(select(last < 0, flow.gradient, 0), [0] * old.rank, old.shape)
    yield op.updates, select(equal(at_destinations(last), numbers), arriving, 0)


@pull_back.register
def _reduce(op: graph.ReduceOp, flow: Flow) -> Shares:
    x, g, axes = Tensor(op.input), flow.gradient, op.axes.data

    def count(flags: Tensor) -> Tensor:
        return tensors.reduce("add", flags.cast(x.dtype), axes)

    if op.combiner.data == "add":
        yield op.input, tensors.broadcast_to(g, x.shape)
    elif op.combiner.data == "mul":
        is_zero = equal(x, 0)
        factors = select(is_zero, 1, x)
        others = tensors.reduce("mul", factors, axes) / factors
        yield op.input, select(count(is_zero) > is_zero.cast(x.dtype), 0, g * others)
    else:
        is_extreme = equal(x, Tensor(op.result))
        yield op.input, select(is_extreme, g / count(is_extreme), 0)


@pull_back.register
def _scan(op: graph.ScanOp, flow: Flow) -> Shares:
    if op.combiner.data != "add":
        raise Undifferentiable(f"it is a running {op.combiner.data}")
    axis = op.axis.data

    def backwards(x: Tensor) -> Tensor:
        return tensors.narrow(x, axis, op.shape[axis] - 1, op.shape[axis], -1)

    yield op.input, backwards(tensors.scan("add", backwards(flow.gradient), axis))


@pull_back.register
def _softmax(op: graph.SoftmaxOp, flow: Flow) -> Shares:
    g, y = flow.gradient, Tensor(op.result)
    yield op.input, y * (g - tensors.reduce("add", g * y, op.axes.data))


@pull_back.register
def _log_softmax(op: graph.LogSoftmaxOp, flow: Flow) -> Shares:
    """g - exp(y) * sum(g). Where exp(y) is nearly 1, expm1 keeps that from cancelling."""
    g, y = flow.gradient, Tensor(op.result)
    total = tensors.reduce("add", g, op.axes.data)
    yield op.input, select(y > -0.5, g - total - apply("expm1", y) * total, g - exp(y) * total)


@pull_back.register
def _norm(op: graph.NormOp, flow: Flow) -> Shares:
    x, g, y, axes = Tensor(op.input), flow.gradient, Tensor(op.result), op.axes.data
    along = y * tensors.mean(g * y, axes)
    if op.centered.data:
        x, g = x - tensors.mean(x, axes), g - tensors.mean(g, axes)
    yield op.input, (g - along) * (1 / sqrt(tensors.mean(x * x, axes) + op.epsilon.data))
