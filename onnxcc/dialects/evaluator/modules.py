"""Evaluates a whole module, with its sizes, checks and control flow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from onnxcc.dialects import dims, graph, program
from onnxcc.dialects.attributes import dtype_of, shape_of
from onnxcc.dialects.dtypes import Array
from onnxcc.dialects.evaluator.ops import evaluate_op
from onnxcc.dialects.evaluator.ports import part_of, value_of
from onnxcc.dialects.evaluator.state import State, failure


def evaluate(module: ModuleOp, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """The outputs of a module of `graph` ops. Each value is checked against its type."""
    state = State()
    outputs: dict[str, dict[program.Part, Array]] = {}
    for op in module.body.block.ops:
        if isinstance(op, program.InputOp):
            fed = op.default is None or op.port.data in feeds
            array = part_of(feeds.get(op.port.data), op) if fed else state.values[op.operands[0]]
            _define(op.results, [array], state)
        elif isinstance(op, program.OutputOp):
            part, array = op.holds, np.array(state.values[op.value])
            if op.row is not None:
                rank, *sizes = state.shape(op.row.data)
                part, array = program.Part.WHOLE, array.reshape(sizes[:rank])
            outputs.setdefault(op.port.data, {})[part] = array
        else:
            _define(op.results, _step(op, state), state)
    return {name: value_of(parts) for name, parts in outputs.items()}


def _define(values: Sequence[SSAValue], arrays: Sequence[Array], state: State) -> None:
    for value, array in zip(values, arrays, strict=True):
        for dim, size in zip(shape_of(value), array.shape, strict=True):
            if isinstance(atom := dims.as_atom(dim), dims.Symbol):
                state.symbols.setdefault(atom, size)
        if (array.dtype, array.shape) != (dtype_of(value).numpy, state.shape(shape_of(value))):
            raise TypeError(f"a value of {value.type} is {array.dtype}{list(array.shape)}")
        state.values[value] = array


def _run(block: Block, arguments: Sequence[Array], state: State) -> list[Array]:
    _define(block.args, arguments, state)
    *body, terminator = block.ops
    for op in body:
        _define(op.results, _step(op, state), state)
    return [state.values[value] for value in terminator.operands]


def _inner(state: State) -> State:
    """The state for a region, whose symbols end with it."""
    return State(state.values, dict(state.symbols), state.random_keys)


def _step(op: Operation, state: State) -> Sequence[Array]:
    match op:
        case graph.TensorOp():
            return [evaluate_op(op, state)]
        case program.ConstantOp():
            return [op.array]
        case program.BindOp():
            value = state.size(op.size.data) if op.size else int(state.values[op.operands[0]])
            state.symbols[op.bound] = value
            if not op.bound.bounds[0] <= value <= op.bound.bounds[1]:
                raise failure(op, program.BAD_SIZE, value)
            return []
        case program.RandomOp():
            return [np.array(next(state.random_keys[op.repeatable.data]), np.int64)]
        case program.CheckOp():
            if not state.size(op.condition.data):
                raise failure(op, op.message.data, *state.shape(op.values.data))
            return []
        case program.PartitionOp():
            return _run(op.body.block, (), state)
        case program.CopyOp():
            return [state.values[op.source]]
        case program.IfOp():
            region = op.then if state.values[op.condition] else op.otherwise
            return _run(region.block, (), _inner(state))
        case program.WhileOp():
            return _loop(op, state)
    raise NotImplementedError(op.name)


def _loop(op: program.WhileOp, state: State) -> list[Array]:
    proceed, *carried = (state.values[value] for value in op.operands)
    collected = [[np.zeros(0, dtype_of(value).numpy)] for value in op.outputs[len(carried) :]]
    for step in range(state.size(op.limit.data)):
        if not proceed:
            break
        inner = _inner(state)
        inner.symbols[op.bound] = step
        proceed, *values = _run(op.body.block, carried, inner)
        carried = values[: len(carried)]
        for parts, value in zip(collected, values[len(carried) :], strict=True):
            parts.append(value.ravel())
    return [*carried, *map(np.concatenate, collected)]
