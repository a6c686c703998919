"""Builds branches and loops over tensors. A size that differs between paths becomes a symbol."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from xdsl.ir import Block

from onnxcc.dialects import dims, program
from onnxcc.dialects.attributes import TensorType
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.insertion import (
    Scope,
    current,
    emit,
    emit_located,
    fresh_relative,
    fresh_symbol,
    nested,
    resumed,
)
from onnxcc.dialects.builders.shapes import as_size
from onnxcc.dialects.builders.tensors import Tensor, reshape
from onnxcc.dialects.dims import Dim, Symbol
from onnxcc.errors import CompileError

T = TypeVar("T")
MOST_COPIED_ELEMENTS = 256


def _require_alike(a: Sequence[Tensor], b: Sequence[Tensor], paths: str) -> None:
    if len(a) != len(b):
        raise CompileError(f"{paths} give {len(a)} and {len(b)} values")
    for x, y in zip(a, b, strict=True):
        if x.dtype is not y.dtype:
            raise CompileError(f"{paths} give a value as {x.dtype} and as {y.dtype}")
        if x.rank != y.rank:
            raise CompileError(f"{paths} give a value with rank {x.rank} and with rank {y.rank}")


def _common_hint(a: Dim, b: Dim) -> Symbol | None:
    """The symbol that both sizes reduce to when equally named axes are equal, if there is one."""
    hint = dims.as_atom(dims.hinted(a))
    return hint if isinstance(hint, Symbol) and hint.dim == dims.hinted(b) else None


def _new_size(hint: Symbol | None) -> Dim:
    return fresh_symbol() if hint is None else fresh_relative(hint)


@dataclass(frozen=True)
class Arm(Generic[T]):
    """One side of a branch, built but not yet ended, so that both sides can be compared first."""

    scope: Scope
    result: T

    @staticmethod
    def of(build: Callable[[], T]) -> Arm[T]:
        with nested(sealed=True):
            return Arm(current(), build())


def join(
    condition: Tensor, then: Arm[T], otherwise: Arm[T], flatten: Callable[[T], Sequence[Tensor]]
) -> list[Tensor]:
    """The branch between two arms, each of which yields `flatten` of its result."""
    results = []
    for arm in (then, otherwise):
        with resumed(arm.scope):
            results.append(flatten(arm.result))
            emit(program.YieldOp.of([x.value for x in results[-1]]))
    _require_alike(results[0], results[1], "the branches")
    blocks = [then.scope.block, otherwise.scope.block]
    if _only_picks_tables(blocks, [*results[0], *results[1]]):
        is_true = tensors.bind(condition, signed=False)
        return [_picked(is_true, a, b) for a, b in zip(*results, strict=True)]
    types = []
    for a, b in zip(*results, strict=True):
        # Sizes that are written alike use no symbol that only one branch binds.
        pairs = zip(a.shape, b.shape, strict=True)
        shape = [m if m == n else _new_size(_common_hint(m, n)) for m, n in pairs]
        types.append(TensorType.of(a.dtype, shape))
    op = emit_located(program.IfOp.of([condition.value], types, blocks))
    return [Tensor(value) for value in op.results]


def _only_picks_tables(blocks: Sequence[Block], results: Sequence[Tensor]) -> bool:
    """Whether the arms only give large constants, as those that choose long rope's angles do."""
    is_idle = all(
        isinstance(op, program.ConstantOp | program.YieldOp) for x in blocks for op in x.ops
    )
    sizes = [x.weights.size for x in results if x.weights is not None]
    return is_idle and len(sizes) == len(results) and sum(sizes) > MOST_COPIED_ELEMENTS


def _picked(is_true: Dim, a: Tensor, b: Tensor) -> Tensor:
    """A view of both constants end to end. A branch would copy its choice in every run."""
    held = (tensors.holding(x.weights) for x in (a, b) if x.weights is not None)
    both = tensors.folded(tensors.concat([tensors.folded(reshape(x, [x.size])) for x in held], 0))
    shape = [as_size(dims.select(is_true, m, n)) for m, n in zip(a.shape, b.shape, strict=True)]
    return reshape(tensors.narrow(both, 0, (1 - is_true) * a.size, dims.product(shape)), shape)


def if_else(
    condition: Tensor,
    then: Callable[[], Sequence[Tensor]],
    otherwise: Callable[[], Sequence[Tensor]],
) -> list[Tensor]:
    return join(condition, Arm.of(then), Arm.of(otherwise), list)


Step = Callable[[Dim, Sequence[Tensor]], tuple[Tensor, Sequence[Tensor], Sequence[Tensor]]]
"""A loop's body.

It maps the iteration number and the carried values to a flag to continue, the next carried values,
and the values to collect.
"""


def loop(
    limit: Dim, condition: Tensor, initial: Sequence[Tensor], step: Step
) -> tuple[list[Tensor], list[Tensor]]:
    """Build a loop, and return its final carried values and its collected values.

    Each collected value is the elements of all iterations, flattened.

    `step` is traced again whenever it changes a size that was assumed to be loop-invariant.
    """
    varying: dict[tuple[int, int], Symbol | None] = {}

    def carried_types() -> list[TensorType]:
        def size(i: int, axis: int) -> Dim:
            return _new_size(varying[i, axis]) if (i, axis) in varying else initial[i].shape[axis]

        return [
            TensorType.of(x.dtype, [size(i, axis) for axis in range(x.rank)])
            for i, x in enumerate(initial)
        ]

    while True:
        counter = fresh_symbol("step")
        with nested(carried_types(), sealed=True) as block:
            carried = [Tensor(argument) for argument in block.args]
            proceed, following, collected = step(counter, carried)
            emit(program.YieldOp.of([x.value for x in (proceed, *following, *collected)]))
        _require_alike(carried, following, "the start and the body of the loop")
        changed = {
            (i, axis): _common_hint(old.shape[axis], new.shape[axis])
            for i, (old, new) in enumerate(zip(carried, following, strict=True))
            for axis in range(old.rank)
            if old.shape[axis] != new.shape[axis]
        }
        changed |= {key: None for key, hint in varying.items() if hint is None}
        if changed.items() <= varying.items():
            break
        varying |= changed
        block.erase(safe_erase=False)
    types = carried_types() + [TensorType.of(x.dtype, [fresh_symbol()]) for x in collected]
    operands = [x.value for x in (condition, *initial)]
    limit = dims.minimum(limit, dims.MAX_SIZE)
    op = emit_located(program.WhileOp.of(operands, types, [block], counter=counter, limit=limit))
    results = [Tensor(value) for value in op.results]
    return results[: len(initial)], results[len(initial) :]


def variable(x: Tensor) -> Tensor:
    return Tensor(emit(program.VariableOp.of([x.value], [x.value.type])).result)


def gradients(total: Tensor, variables: Sequence[Tensor]) -> list[Tensor]:
    """The gradients of `sum(total)` by `variables`, each a model input or a `variable`."""
    for x in (total, *variables):
        if not x.dtype.is_float:
            raise CompileError(f"only floats have gradients, not {x.dtype}")
    values = [x.value for x in variables]
    op = emit_located(program.GradientOp.of([total.value, *values], [x.type for x in values]))
    return [Tensor(value) for value in op.results]
