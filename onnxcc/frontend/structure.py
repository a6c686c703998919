"""Values that decide the structure of the code, such as a reduction's axes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from xdsl.ir import Block, Operation, SSAValue

from onnxcc.dialects import dims, graph, program
from onnxcc.dialects.builders.insertion import current
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Atom, Dim
from onnxcc.dialects.dtypes import Array
from onnxcc.dialects.evaluator.ops import evaluate_op
from onnxcc.dialects.evaluator.state import State
from onnxcc.dialects.module import bound_symbols, used_symbols, used_values
from onnxcc.errors import CompileError, RunError

LARGEST_STATIC_TENSOR = 1 << 26


@dataclass(frozen=True)
class Causes:
    """The facts about the model's inputs that a value follows from."""

    values: frozenset[str] = frozenset()
    """The inputs whose elements matter."""
    axes: frozenset[tuple[str, int]] = frozenset()
    """The inputs' axes whose sizes matter."""
    ranks: frozenset[str] = frozenset()
    """The inputs whose rank the model leaves open."""


class Unsettled(CompileError):
    """The structure of the code depends on something that only a run tells."""

    def __init__(self, problem: str, causes: Causes, value: SSAValue | None = None) -> None:
        super().__init__(problem)
        self.causes, self.value = causes, value
        self.tensor: str | None = None
        """The name in the model's main graph of the tensor that is needed, if it has one."""


def static_value(x: Tensor, name: str) -> Array:
    """The elements of `x`, which the compiler must know."""
    if (known := x.known) is not None and known.dtype != object:
        return known
    if x.size == 0 and not dims.symbols(*x.shape):
        return x.dtype.convert([]).reshape(State().shape(x.shape))
    ops = list(_producers([x.value], []))
    state = State()
    try:
        for op in _in_order(ops):
            if isinstance(op, program.ConstantOp):
                state.values[op.result] = op.array
            elif isinstance(op, graph.TensorOp) and _is_small_and_fixed(op):
                state.values[op.result] = evaluate_op(op, state)
            else:
                break
    except RunError as error:
        raise CompileError(str(error)) from None
    if x.value not in state.values:
        raise unsettled(f"the value of '{name}' must be known at compile time", x)
    return state.values[x.value]


def static_size(size: Dim, name: str) -> int:
    """A size that the compiler must know."""
    if not isinstance(size, int):
        problem = f"{name}, which is {dims.hinted(size)}, must be known at compile time"
        raise unsettled(problem, size)
    return size


def unsettled(problem: str, cause: Tensor | Dim) -> Unsettled:
    values = [cause.value] if isinstance(cause, Tensor) else []
    symbols: list[Atom] = [] if isinstance(cause, Tensor) else list(dims.symbols(cause))
    inputs, axes = set(), set()
    for op in _producers(values, symbols):
        if isinstance(op, program.InputOp):
            inputs.add(op.port.data)
    for op in _visible_ops():
        if isinstance(op, program.InputOp):
            sizes = enumerate(op.type.shape)
            axes |= {(op.port.data, axis) for axis, size in sizes if dims.as_atom(size) in symbols}
    return Unsettled(problem, Causes(frozenset(inputs), frozenset(axes)), next(iter(values), None))


def unranked(problem: str, rows: Tensor) -> Unsettled:
    """An error that blames the unranked input sequences behind `rows`, or else all of them."""
    names = frozenset(
        op.port.data
        for op in _visible_ops()
        if isinstance(op, program.InputOp) and op.holds is program.Part.ELEMENTS
        if op.item_rank is None
    )
    return Unsettled(problem, Causes(ranks=names & unsettled(problem, rows).causes.values or names))


def _is_small_and_fixed(op: graph.TensorOp) -> bool:
    return not used_symbols(op) and dims.surely_le(dims.product(op.shape), LARGEST_STATIC_TENSOR)


def _visible_ops() -> Iterator[Operation]:
    for scope in reversed(list(current().outwards())):
        yield from scope.block.ops


def _in_order(ops: list[Operation]) -> list[Operation]:
    wanted = set(ops)
    return [op for op in _visible_ops() if op in wanted]


def _producers(values: list[SSAValue], symbols: list[Atom]) -> Iterator[Operation]:
    """The ops that `values` and `symbols` follow from. `symbols` gains all that they use."""
    binders = {
        symbol: op
        for op in _visible_ops()
        if not isinstance(op, program.InputOp)
        for symbol in bound_symbols(op)
        if isinstance(op, program.BindOp) or symbol not in _outer_symbols(op)
    }
    pending: list[Operation | Block] = [value.owner for value in values]
    pending += (binders[symbol] for symbol in binders if symbol in symbols)
    seen: set[Operation] = set()
    while pending:
        if isinstance(op := pending.pop(), Block) or op in seen:
            continue
        seen.add(op)
        yield op
        pending += (value.owner for value in used_values(op))
        for symbol in () if isinstance(op, program.InputOp) else used_symbols(op):
            if symbol not in symbols:
                symbols.append(symbol)
                pending += [binders[symbol]] if symbol in binders else []


def _outer_symbols(op: Operation) -> set[Atom]:
    return {atom for value in used_values(op) for atom in dims.leaves(*Tensor(value).shape)}
