"""The gradients of branches and loops. A body is computed again, and then walked backwards."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from xdsl.ir import Block, Operation, SSAValue

from onnxcc.dialects import dims, program
from onnxcc.dialects.attributes import TensorType
from onnxcc.dialects.base import dims_in
from onnxcc.dialects.builders import control, tensors
from onnxcc.dialects.builders.insertion import emit, emit_located, fresh_symbol, nested
from onnxcc.dialects.builders.shapes import require
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Atom, Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.module import bound_symbols, change_sizes
from onnxcc.rewrites.gradients.backward import (
    Flow,
    Shares,
    Undifferentiable,
    backpropagate,
    pull_back,
    zeros_like,
)


def _copy(op: Operation, sizes: Mapping[Atom, Dim], values: dict[SSAValue, SSAValue]) -> Operation:
    copy = op.clone(values)
    change_sizes(copy, lambda size: dims.substitute(size, sizes))
    for old, new in zip(op.results, copy.results, strict=True):
        values[old] = new
    return copy


def _new_symbols(block: Block) -> dict[Atom, Dim]:
    """Fresh symbols for those that are local to `block`, so that a copy of it binds its own."""
    outer = dims.symbols(*(size for op in _before(block) for size in dims_in(op)))
    bound = {symbol for op in block.walk() for symbol in bound_symbols(op)}.difference(outer)
    return {symbol: fresh_symbol(symbol.name, symbol.signed) for symbol in sorted(bound)}


def _before(block: Block) -> Iterator[Operation]:
    """The ops that run before the block's, at its level and further out."""
    op = block.parent_op()
    while op is not None:
        if op.prev_op is not None:
            yield op.prev_op
        op = op.prev_op or op.parent_op()


def _recompute(
    block: Block, arguments: Sequence[Tensor], sizes: Mapping[Atom, Dim]
) -> tuple[list[Operation], list[Tensor]]:
    """Inline a copy of the block, and return the new ops and the values that they yield."""
    if any(isinstance(op, program.RandomOp) for op in block.walk()):
        raise Undifferentiable("it draws random numbers inside a branch or a loop")
    copies: dict[SSAValue, SSAValue] = dict(
        zip(block.args, (x.value for x in arguments), strict=True)
    )
    (*ops, terminator), sizes = block.ops, {**_new_symbols(block), **sizes}
    built = [emit(_copy(op, sizes, copies)) for op in ops]
    return built, [Tensor(copies.get(value, value)) for value in terminator.operands]


def _seeds(values: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> Shares:
    pairs = zip(values, gradients, strict=True)
    return [(x.value, tensors.with_shape(g, x.shape)) for x, g in pairs if g is not None]


@pull_back.register
def _if(op: program.IfOp, flow: Flow) -> Shares:
    captured = list(flow.wanted)

    def arm(block: Block) -> list[Tensor]:
        ops, results = _recompute(block, (), {})
        return backpropagate(ops, _seeds(results, flow.gradients), captured)

    then, otherwise = (region.block for region in op.regions)
    gradients = control.if_else(Tensor(op.condition), lambda: arm(then), lambda: arm(otherwise))
    return zip(captured, gradients, strict=True)


@pull_back.register
def _while(op: program.WhileOp, flow: Flow) -> Shares:
    """A loop from the last step to the first, which also sums the gradients of what it captures."""
    body, initial = op.body.block, [Tensor(value) for value in op.initial]
    if [value.type for value in op.initial] != list(body.arg_types):
        raise Undifferentiable("a value that the loop carries changes its size")
    count, tapes = _record(op)
    floats = [i for i, x in enumerate(initial) if x.dtype.is_float]
    inside = {value for inner in body.walk() for value in inner.operands}
    captured = [value for value in flow.wanted if value in inside]

    def step(number: Dim, gradients: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], tuple[()]]:
        at = count - 1 - number
        state = [_step_of(tape, at, x) for tape, x in zip(tapes, initial, strict=True)]
        ops, (_, *results) = _recompute(body, state, {op.bound: at})
        seeds = [*_seeds([results[i] for i in floats], gradients[: len(floats)])]
        for x, g in list(zip(results, flow.gradients, strict=True))[len(initial) :]:
            if g is not None:
                message = "a value that the loop collects changes its size"
                require(dims.eq(x.size * count, g.size), message)
                seeds.append((x.value, _step_of(g, at, x)))
        shares = backpropagate(ops, seeds, [*(state[i].value for i in floats), *captured])
        sums = [a + b for a, b in list(zip(gradients, shares, strict=True))[len(floats) :]]
        return proceed, [*shares[: len(floats)], *sums], ()

    proceed, arrived = tensors.constant(True), [flow.gradients[i] for i in floats]
    starts = [initial[i].value for i in floats]
    last = [zeros_like(x) if g is None else g for x, g in zip(starts, arrived, strict=True)]
    gradients, _ = control.loop(count, proceed, [*last, *map(zeros_like, captured)], step)
    return zip([*starts, *captured], gradients, strict=True)


def _step_of(flat: Tensor, step: Dim, like: Tensor) -> Tensor:
    return tensors.reshape(tensors.narrow(flat, 0, step * like.size, like.size), like.shape)


def _record(op: program.WhileOp) -> tuple[Dim, list[Tensor]]:
    """Run a copy of the loop that tapes each step's state. Return the step count and the tapes."""
    counter, count = fresh_symbol("step"), fresh_symbol("steps")
    with nested(op.body.block.arg_types, sealed=True) as body:
        state = [Tensor(argument) for argument in body.args]
        _, results = _recompute(op.body.block, state, {op.bound: counter})
        passed = results[: len(state) + 1]
        emit(program.YieldOp.of([x.value for x in (*passed, passed[0], *state)]))
    tapes = [TensorType.of(x.dtype, [fresh_symbol()]) for x in state]
    types = [*body.arg_types, TensorType.of(DType.BOOL, [count]), *tapes]
    loop = program.WhileOp.of(op.operands, types, [body], counter=counter, limit=op.limit.data)
    return count, [Tensor(value) for value in emit_located(loop).results[len(passed) :]]
