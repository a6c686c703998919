"""Evaluates the body of a `graph.compute` for all indices at once, with masks for branches."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.ir import Block, Operation

from onnxcc.dialects import dims, graph, scalar
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.base import Op
from onnxcc.dialects.dtypes import Array
from onnxcc.dialects.evaluator.state import NUMPY_FUNCTIONS, State, failure
from onnxcc.dialects.functions import FUNCTIONS, identity


def evaluate_compute(op: graph.ComputeOp, state: State) -> Array:
    shape = state.shape(op.shape)
    if 0 in shape:
        return np.zeros(shape, op.dtype.numpy)
    [result] = _run(op.body.block, np.indices(shape, sparse=True), np.array(True), state)
    return np.broadcast_to(result, shape)


def _run(block: Block, arguments: Sequence[Any], active: Array, state: State) -> list[Array]:
    state.values.update(zip(block.args, map(np.asarray, arguments), strict=True))
    *body, terminator = block.ops
    for op in body:
        state.values.update(zip(op.results, _step(op, active, state), strict=True))
    return [state.values[value] for value in terminator.operands]


def _expressions(op: Op, state: State) -> list[Array]:
    leaves = state.symbols | {slot: state.values[value] for slot, value in op.slots().items()}
    return [
        np.asarray(dims.fold(dim, leaves.__getitem__, NUMPY_FUNCTIONS), np.int64)
        for dim in op.expressions
    ]


def _merge(mask: Array, new: Sequence[Array], old: Sequence[Array]) -> list[Array]:
    return [np.where(mask, a, b) for a, b in zip(new, old, strict=True)]


def _longest(extent: Array, active: Array) -> range:
    return range(int(np.where(active, extent, 0).max()))


def _step(op: Operation, active: Array, state: State) -> Sequence[Array]:
    inputs = [state.values[value] for value in op.operands]
    match op:
        case scalar.ConstantOp():
            return [dtype_of(op.result).convert(op.value.data)]
        case scalar.ApplyOp():
            return [FUNCTIONS[op.function.data].evaluate(*inputs)]
        case scalar.CastOp():
            return [dtype_of(op.result).convert(inputs[0])]
        case scalar.BitcastOp():
            return [inputs[0].view(dtype_of(op.result).numpy)]
        case scalar.IndexOp():
            return _expressions(op, state)
        case scalar.LoadOp():
            return [_load(op, inputs[0], _expressions(op, state), active)]
        case scalar.CheckOp():
            failed, *values = np.broadcast_arrays(active & ~inputs[0], *inputs[1:])
            if failed.any():
                raise failure(op, op.message.data, *(value[failed][0] for value in values))
            return []
        case scalar.IfOp():
            then = _run(op.then.block, (), active & inputs[0], state)
            otherwise = _run(op.otherwise.block, (), active & ~inputs[0], state)
            return _merge(inputs[0], then, otherwise)
        case scalar.ReduceOp():
            return [_reduce(op, active, state)]
        case scalar.ForOp():
            [count], carried = _expressions(op, state), inputs[: len(op.results)]
            for step in _longest(count, active):
                running = active & (step < count)
                following = _run(op.body.block, [step, *carried], running, state)
                carried = _merge(running, following, carried)
            return carried
        case scalar.WhileOp():
            while (active := active & _run(op.test.block, inputs, active, state)[0]).any():
                inputs = _merge(active, _run(op.body.block, inputs, active, state), inputs)
            return inputs
    raise NotImplementedError(op.name)


def _load(op: scalar.LoadOp, source: Array, index: Sequence[Array], active: Array) -> Array:
    if not active.any():
        return np.zeros((), source.dtype)
    safe = []
    for coordinate, size in zip(index, source.shape, strict=True):
        outside = (coordinate < 0) | (coordinate >= size)
        if (outside & active).any():
            raise IndexError(f"a load reads outside its tensor of shape {source.shape}: {op}")
        safe.append(np.where(outside, 0, coordinate))
    return np.asarray(source[tuple(safe)])


def _reduce(op: scalar.ReduceOp, active: Array, state: State) -> Array:
    dtype, extents = dtype_of(op.result), _expressions(op, state)
    total = dtype.convert(identity(op.combiner.data, dtype))
    for index in itertools.product(*(_longest(extent, active) for extent in extents)):
        running = active
        for coordinate, extent in zip(index, extents, strict=True):
            running = running & (coordinate < extent)
        [term] = _run(op.body.block, index, running, state)
        total = np.where(running, FUNCTIONS[op.combiner.data].evaluate(total, term), total)
    return total
