"""Builds scalar code: the bodies of `graph.compute` and of loop nests.

An index is a `Dim`, so that it simplifies. `integer` converts an index to a scalar, and
`Scalar.index` converts it back.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

from xdsl.dialects.builtin import i64
from xdsl.ir import Attribute, Block, SSAValue

from onnxcc.dialects import dims, loop, scalar
from onnxcc.dialects.attributes import TensorType, dtype_of, element_of, scalar_type
from onnxcc.dialects.base import Op
from onnxcc.dialects.builders import arithmetic
from onnxcc.dialects.builders.arithmetic import Literal, Operand
from onnxcc.dialects.builders.insertion import current, emit, emit_located, emit_pure, nested
from onnxcc.dialects.dims import Atom, Call, Dim, Monomial, Poly, Shape, Variable
from onnxcc.dialects.dtypes import DType, Number
from onnxcc.dialects.module import block_of


class Scalar(Operand):
    """One element or, in the kernel dialect, a vector of `lanes` elements."""

    def __init__(self, value: SSAValue) -> None:
        self.value = value
        self.dtype, self.lanes = element_of(value.type)

    @classmethod
    def literal(cls, value: Literal, dtype: DType) -> Scalar:
        if isinstance(value, Poly):
            return integer(value).cast(dtype)
        type_ = scalar_type(dtype)
        return Scalar(emit_pure(scalar.ConstantOp, (), type_, value=dtype.number(value)))

    @classmethod
    def _apply(cls, function: str, operands: Sequence[Scalar], dtype: DType) -> Scalar:
        type_ = scalar_type(dtype, max([operand.lanes for operand in operands]))
        values = [operand.value for operand in operands]
        return Scalar(emit_pure(scalar.ApplyOp, values, type_, function=function))

    def cast(self, dtype: DType) -> Scalar:
        return self._converted(scalar.CastOp, dtype)

    def bitcast(self, dtype: DType) -> Scalar:
        return self._converted(scalar.BitcastOp, dtype)

    def _converted(self, op_type: type[Op], dtype: DType) -> Scalar:
        if dtype is self.dtype:
            return self
        return Scalar(emit_pure(op_type, [self.value], scalar_type(dtype, self.lanes)))

    @property
    def constant(self) -> Number | None:
        owner = self.value.owner
        return owner.value.data if isinstance(owner, scalar.ConstantOp) else None

    def index(self, extent: Dim | None = None) -> Dim:
        """This integer as an index. Give `extent` if it is sure to lie in [0, extent)."""
        if self.constant is not None:
            return int(self.constant)
        value, known = self.cast(DType.I64).value, current().session.indices
        if value not in known:
            known[value] = Variable(value, extent).dim
        return known[value]


def integer(dim: Dim) -> Scalar:
    """The value of a size or an index, as an int64."""
    if isinstance(dim, int):
        return Scalar.literal((dim + 2**63) % 2**64 - 2**63, DType.I64)  # wraps, as in a run
    if isinstance(atom := dim.atom, Variable):
        return Scalar(atom.value)
    session = current().session
    if session.symbol_values is not None:
        computed: Scalar | None = current().recall(dim)
        if computed is None:
            computed = _arithmetic(dim)
            home = block_of(computed.value)
            next(s for s in current().outwards() if s.sealed or s.block is home).memo[dim] = (
                computed
            )
        return computed
    indices, variables = with_slots([dim])
    value = emit_pure(scalar.IndexOp, variables, i64, indices=indices)
    session.indices.setdefault(value, dim)
    return Scalar(value)


def _arithmetic(dim: Poly) -> Scalar:
    """Emit `dim` with the outermost values first, so that partial sums are hoisted out of loops."""
    depths = {scope.block: -depth for depth, scope in enumerate(current().outwards())}

    def depth(value: Scalar) -> tuple[int, int]:
        block = block_of(value.value)
        return value.lanes, depths[block] if block in depths else -len(depths)

    def term(monomial: Monomial, coefficient: int) -> Scalar:
        factors = [integer(coefficient)] if coefficient != 1 or not monomial else []
        return reduce(operator.mul, sorted([*factors, *map(_factor, monomial)], key=depth))

    values = [term(*pair) for pair in dim.terms.items()]
    return reduce(operator.add, sorted(values, key=depth))


def _factor(atom: Atom) -> Scalar:
    if isinstance(atom, Variable):
        return Scalar(atom.value)
    if not isinstance(atom, Call):
        values = current().session.symbol_values
        assert values is not None
        return Scalar(values[atom])
    if atom.function in ("floordiv", "mod"):
        return _division(atom.function, *atom.args)
    args = [integer(arg) for arg in atom.args]
    if atom.function == "broadcast":
        return reduce(lambda a, b: arithmetic.select(arithmetic.equal(b, 1), a, b), args)
    return reduce(lambda a, b: arithmetic.apply(atom.function, a, b), args).cast(DType.I64)


def _division(function: str, dividend: Dim, divisor: Dim) -> Scalar:
    a, b = integer(dividend), integer(dims.maximum(divisor, 1))
    if dims.surely_le(0, dividend):
        quotient = (a.cast(DType.U64) / b.cast(DType.U64)).cast(DType.I64)
    else:
        quotient = a / b
        quotient -= (quotient * b > a).cast(DType.I64)
    return quotient if function == "floordiv" else a - quotient * b


def with_slots(expressions: Sequence[Dim]) -> tuple[Shape, list[SSAValue]]:
    """The expressions as an op stores them, and the operands that fill their slots."""
    variables = sorted(atom for atom in dims.leaves(*expressions) if isinstance(atom, Variable))
    slots: dict[Atom, Dim] = {atom: dims.slot(place).dim for place, atom in enumerate(variables)}
    stored = tuple(dims.substitute(expression, slots) for expression in expressions)
    return stored, [atom.value for atom in variables]


def allocate(dtype: DType, shape: Sequence[Dim], source: SSAValue | None = None) -> SSAValue:
    sources = [] if source is None else [source]
    return emit(loop.AllocOp.of(sources, [TensorType.of(dtype, shape)])).result


def load(source: SSAValue, index: Sequence[Dim], dtype: DType | None = None) -> Scalar:
    indices, variables = with_slots(index)
    type_ = scalar_type(dtype or dtype_of(source))
    return Scalar(emit(scalar.LoadOp.of([source, *variables], [type_], indices=indices)).result)


def store(value: Scalar, destination: SSAValue, index: Sequence[Dim]) -> None:
    indices, variables = with_slots(index)
    emit(loop.StoreOp.of([value.value, destination, *variables], indices=indices))


def check(condition: Scalar, message: str, *values: Scalar | Dim) -> None:
    """End the run unless `condition` holds. Each `{}` of the message shows one of `values`."""
    shown = [v.cast(DType.I64) if isinstance(v, Scalar) else integer(v) for v in values]
    emit_located(scalar.CheckOp.of([v.value for v in (condition, *shown)], message=message))


def checked_index(position: Scalar, size: Dim, *, from_end: bool = True) -> Dim:
    """An index from data, which ends the run if out of range. `from_end` allows negative ones."""
    position = position.cast(DType.I64)
    message = "index {} is out of range for an axis of size {}"
    check((position >= (-size if from_end else 0)) & (position < size), message, position, size)
    if from_end:
        position = arithmetic.select(position < 0, position + size, position)
    return position.index(size)


def within(index: Sequence[Dim], shape: Sequence[Dim]) -> Scalar:
    """Whether `index` lies inside `shape`."""
    tests = []
    for coordinate, size in zip(index, shape, strict=True):
        if not dims.surely_le(0, coordinate):
            tests.append(integer(coordinate) >= 0)
        if not dims.surely_le(coordinate, size - 1):
            tests.append(integer(coordinate) < size)
    return reduce(operator.and_, tests) if tests else Scalar.literal(True, DType.BOOL)


def _yield(values: Sequence[Scalar]) -> list[Attribute]:
    emit(scalar.YieldOp.of([value.value for value in values]))
    return [value.value.type for value in values]


def branch(
    condition: Scalar,
    then: Callable[[], Sequence[Scalar]],
    otherwise: Callable[[], Sequence[Scalar]],
) -> Sequence[Scalar]:
    if condition.constant is not None:
        return then() if condition.constant else otherwise()
    blocks = []
    for arm in (then, otherwise):
        with nested() as block:
            types = _yield(arm())
        blocks.append(block)
    return [Scalar(v) for v in emit(scalar.IfOp.of([condition.value], types, blocks)).results]


def guarded(condition: Scalar, value: Callable[[], Scalar], default: Scalar) -> Scalar:
    """`value()` if `condition` holds, and else `default`. The call runs only in its branch."""
    return branch(condition, lambda: [value()], lambda: [default])[0]


@contextmanager
def axes(
    extents: Sequence[Dim], carried: Sequence[Scalar] = (), *, sealed: bool = False
) -> Iterator[tuple[Block, Shape]]:
    """Build a block with an argument per axis, then one per carried value."""
    types = [i64] * len(extents) + [value.value.type for value in carried]
    with nested(types, sealed=sealed) as block:
        pairs = zip(block.args, extents, strict=False)
        yield block, tuple(0 if size == 1 else Scalar(arg).index(size) for arg, size in pairs)


def _spread(index: Shape, extents: Sequence[Dim]) -> Shape:
    """Insert a 0 into `index` for each extent of 1, since those extents have no loop."""
    rest = iter(index)
    return tuple(0 if extent == 1 else next(rest) for extent in extents)


def reduce_over(combiner: str, extents: Sequence[Dim], term: Callable[..., Scalar]) -> Scalar:
    """Combine `term(*index)` over all indices, by "add", "mul", "min" or "max"."""
    kept = [extent for extent in extents if extent != 1] or [1]
    with axes(kept) as (block, index):
        types = _yield([term(*_spread(index, extents))])
    stored, variables = with_slots(kept)
    op = scalar.ReduceOp.of(variables, types, [block], combiner=combiner, extents=stored)
    return Scalar(emit(op).result)


def repeat(
    count: Dim, initial: Sequence[Scalar], step: Callable[..., Sequence[Scalar]]
) -> Sequence[Scalar]:
    """Set the values to `step(i, *values)` for each i below `count`, in order."""
    with axes([count], initial) as (block, index):
        types = _yield(step(*index, *map(Scalar, block.args[1:])))
    stored, variables = with_slots([count])
    operands = [*(value.value for value in initial), *variables]
    op = emit(scalar.ForOp.of(operands, types, [block], extents=stored))
    return [Scalar(value) for value in op.results]


def repeat_while(
    initial: Sequence[Scalar], test: Callable[..., Scalar], step: Callable[..., Sequence[Scalar]]
) -> Sequence[Scalar]:
    """Set the values to `step(*values)` for as long as `test(*values)` holds."""
    with axes((), initial) as (test_block, _):
        _yield([test(*map(Scalar, test_block.args))])
    with axes((), initial) as (body, _):
        types = _yield(step(*map(Scalar, body.args)))
    op = emit(scalar.WhileOp.of([value.value for value in initial], types, [test_block, body]))
    return [Scalar(value) for value in op.results]


@contextmanager
def _independent(op_type: type[Op], extents: Sequence[Dim], sealed: bool) -> Iterator[Shape]:
    kept = [extent for extent in extents if extent != 1]
    with axes(kept, sealed=sealed) as (block, index):
        yield _spread(index, extents)
    stored, variables = with_slots(kept)
    (emit_located if sealed else emit)(op_type.of(variables, (), [block], extents=stored))


@contextmanager
def nest(extents: Sequence[Dim]) -> Iterator[Shape]:
    with _independent(loop.NestOp, extents, sealed=True) as index:
        yield index


@contextmanager
def each(extents: Sequence[Dim]) -> Iterator[Shape]:
    with _independent(loop.EachOp, extents, sealed=False) as index:
        yield index
