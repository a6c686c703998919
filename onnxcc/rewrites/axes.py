"""Recovers the equalities between axes of one name that the operators force.

Each such axis is imported with a symbol of its own, since a run may give them different sizes. But
once a block checks that two are equal, all of it can use one symbol for both.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from onnxcc.dialects import dims, graph, program
from onnxcc.dialects.attributes import TensorType, dtype_of, shape_of
from onnxcc.dialects.base import dims_in
from onnxcc.dialects.dims import Atom, Dim, Symbol
from onnxcc.dialects.module import block_of, bound_symbols, change_sizes, loop_symbols
from onnxcc.rewrites.driver import erase, move_before


def unify_axes(module: ModuleOp) -> None:
    inputs = [op for op in module.ops if isinstance(op, program.InputOp)]
    known = {symbol for op in inputs for symbol in bound_symbols(op)}
    if any(symbol.name != symbol.hint for symbol in known):
        _unify(module.body.block, known, inputs)


def compares_hinted_sizes(op: Operation) -> bool:
    """Whether the op is a check that only fails if axes of one name differ."""
    return isinstance(op, program.CheckOp) and dims.hinted(op.condition.data) == 1


def _unify(block: Block, known: set[Symbol], inputs: Sequence[program.InputOp] = ()) -> None:
    """Unify the symbols of `block`. `known` holds those bound before it, and gains its own."""
    ops = list(block.ops)[block.get_operation_index(inputs[-1]) + 1 if inputs else 0 :]
    prologue = dict.fromkeys(_early_ops(ops, known))
    body = [op for op in ops if op not in prologue]
    for op in prologue:
        move_before(op, body[0])
    if (values := _solve(list(prologue))) and not _always_fails(body, values):
        _merge_inputs(inputs, [op for op in prologue if op.parent is not None], values)
        _substitute(body, values)
    for op in body:
        if isinstance(op, program.IfOp | program.WhileOp):
            for region in op.regions:
                _unify(region.block, known | set(loop_symbols(op)))
        known.update(bound_symbols(op))


def _early_ops(ops: Sequence[Operation], known: set[Symbol]) -> Iterator[Operation]:
    """The binds and checks that relate axes of one name, and that need no tensor."""
    for op in ops:
        if isinstance(op, program.BindOp) and op.size is not None:
            if op.bound.name != op.bound.hint and known.issuperset(dims.symbols(op.size.data)):
                known.add(op.bound)
                yield op
        elif compares_hinted_sizes(op) and known.issuperset(dims.symbols(*dims_in(op))):
            yield op


def _solve(prologue: Sequence[Operation]) -> dict[Atom, Dim]:
    """The replacement for each symbol or broadcast size that the prologue proves redundant.

    The prologue's own checks are simplified by the earlier ones, which leaves few for each layer.
    """
    values: dict[Atom, Dim] = {}
    checked: set[Dim] = {1}
    for op in prologue:
        if isinstance(op, program.CheckOp):
            change_sizes(op, lambda size: _replaced(size, values))
            if op.condition.data in checked:
                erase(op)
                continue
            checked.add(op.condition.data)
        _learn(op, values)
    remaining = [op for op in prologue if op.parent is not None]
    while sum(_learn(op, values) for op in remaining):
        pass
    return values


def _learn(op: Operation, values: dict[Atom, Dim]) -> bool:
    """Add what the bind or check proves to `values`. False if that is nothing new."""
    found = {}
    if isinstance(op, program.BindOp) and op.size is not None:
        if isinstance(dims.as_atom(size := _replaced(op.size.data, values)), Symbol):
            found = _isolate(_replaced(op.bound.dim, values), size)
    elif isinstance(op, program.CheckOp):
        sides = dims.as_call(_replaced(op.condition.data, values), "eq")
        found = _isolate(*sides) if sides else {}
    if found:
        values.update({atom: _replaced(size, found) for atom, size in values.items()} | found)
    return bool(found)


def _isolate(a: Dim, b: Dim) -> dict[Atom, Dim]:
    """Solve `a == b` for one atom, if that gives it a simpler spelling."""
    for side, other in ((a, b), (b, a)):
        atom = dims.as_atom(side)
        if atom and dims.as_call(side, "broadcast") and atom.key not in str(other):
            return {atom: other}
    difference = dims.terms(a - b)
    if list(map(len, difference)) == [1, 1] and sum(difference.values()) == 0:
        [x], [y] = difference
        if isinstance(x, Symbol) and isinstance(y, Symbol) and x.hint == y.hint:
            kept, dropped = sorted((x, y), key=lambda symbol: symbol.number)
            return {dropped: kept.dim}
    return {}


def _replaced(size: Dim, values: Mapping[Atom, Dim]) -> Dim:
    def broadcast(*sizes: Dim) -> Dim:
        common = dims.broadcast(*sizes)
        atom = dims.as_atom(common)
        return common if atom is None else values.get(atom, common)

    if "broadcast(" not in str(size):
        return dims.substitute(size, values)
    functions = {**dims.FUNCTIONS, "broadcast": broadcast}
    result: Dim = dims.fold(size, lambda atom: values.get(atom, atom.dim), functions)
    return result


def _always_fails(body: Sequence[Operation], values: Mapping[Atom, Dim]) -> bool:
    """Whether some check can never pass. Substituting would then give later ops invalid sizes."""
    checks = (op for outer in body for op in outer.walk() if isinstance(op, program.CheckOp))
    return any(_replaced(op.condition.data, values) == 0 for op in checks)


def _merge_inputs(
    inputs: Sequence[program.InputOp], prologue: Sequence[Operation], values: Mapping[Atom, Dim]
) -> None:
    """Give equal input axes one symbol. The inputs then check it themselves, and need no view."""
    own = {symbol.dim for op in inputs for symbol in bound_symbols(op)}
    merged = {atom: size for atom, size in values.items() if {atom.dim, size} <= own}
    for op in (*inputs, *prologue) if merged else ():
        change_sizes(op, lambda size: dims.substitute(size, merged))
        if isinstance(op, program.CheckOp) and op.condition.data == 1:
            erase(op)


def _substitute(body: Sequence[Operation], values: Mapping[Atom, Dim]) -> None:
    """Substitute `values` in `body`. An outer tensor keeps its type, and is read through a view."""
    change = functools.cache(lambda size: _replaced(size, values))
    inner = list(itertools.chain.from_iterable(op.walk() for op in body))
    blocks = {region.block for op in inner for region in op.regions}
    owners = set(body)

    @functools.cache
    def view_of(value: SSAValue) -> SSAValue:
        shape = tuple(map(change, shape_of(value)))
        if shape == shape_of(value):
            return value
        type_, rank = TensorType.of(dtype_of(value), shape), len(shape)
        view = graph.SliceOp.of([value], [type_], starts=(0,) * rank, steps=(1,) * rank)
        assert body[0].parent is not None
        body[0].parent.insert_op_before(view, body[0])
        return view.result

    for op in inner:
        for position, value in enumerate(op.operands):
            if value.owner not in owners and block_of(value) not in blocks:
                op.operands[position] = view_of(value)
    for op in body:
        change_sizes(op, change)
