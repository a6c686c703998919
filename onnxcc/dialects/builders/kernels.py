"""Builds `kernel` IR: functions, loops, memory accesses and vectors.

with unit.function("scale", [ADDRESS, I64]) as (address, count):
    data = Pointer(address, F32)
    with for_range(0, count.index(), step=8) as i:
        data.store(data.load(i, lanes=8) * 2, i)
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache

from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp, SymbolRefAttr, UnitAttr, i1, i64
from xdsl.ir import Attribute, Block, Operation, Region

from onnxcc.dialects import dims, kernel
from onnxcc.dialects.attributes import scalar_type
from onnxcc.dialects.builders.arithmetic import equal, minimum, select
from onnxcc.dialects.builders.insertion import building, current, emit, emit_pure, nested
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import Atom, Dim
from onnxcc.dialects.dtypes import DType

_POINTER = scalar_type(DType.ADDRESS)


class Unit:
    """A module of functions under construction."""

    def __init__(self) -> None:
        self.module = ModuleOp([])
        self.names: set[str] = set()

    def add(self, op: Operation) -> None:
        self.module.body.block.add_op(op)

    @contextmanager
    def function(
        self, name: str, parameters: Sequence[DType], public: bool = False, **notes: Attribute
    ) -> Iterator[list[Scalar]]:
        self.names.add(name)
        block = Block(arg_types=[scalar_type(dtype) for dtype in parameters])
        with building(block) as session:
            session.symbol_values = {}
            yield [Scalar(argument) for argument in block.args]
            emit(func.ReturnOp())
        visibility = None if public else "private"
        function = func.FuncOp(name, (block.arg_types, ()), Region(block), visibility)
        function.attributes.update(notes)
        self.add(function)

    def declare(
        self,
        name: str,
        parameters: Sequence[Attribute],
        results: Sequence[Attribute] = (),
        **notes: Attribute,
    ) -> None:
        self.names.add(name)
        self.add(function := func.FuncOp.external(name, parameters, results))
        function.attributes.update(notes)

    def take_functions(self) -> list[func.FuncOp]:
        """Remove the functions that have bodies. They can still be called."""
        found = [x for x in self.module.ops if isinstance(x, func.FuncOp) and not x.is_declaration]
        for function in found:
            function.detach()
        return found

    def call(self, name: str, *arguments: Scalar | Dim, gives: DType | None = None) -> list[Scalar]:
        """Call a function of this module, or else declare and call one from outside."""
        values = [(a if isinstance(a, Scalar) else integer(a)).value for a in arguments]
        results = [] if gives is None else [scalar_type(gives)]
        if name not in self.names:
            self.declare(name, [value.type for value in values], results)
        callee = {"callee": _reference(name)}
        call = func.CallOp.create(operands=values, result_types=results, properties=callee)
        return [Scalar(result) for result in emit(call).results]


_reference = lru_cache(SymbolRefAttr)


def define_symbol(symbol: Atom, value: Scalar) -> None:
    values = current().session.symbol_values
    assert values is not None
    values[symbol] = value.value


@contextmanager
def for_range(start: Dim, stop: Dim, step: Dim = 1) -> Iterator[Dim]:
    """A loop from a `start` that is not negative."""
    if (start, stop) == (0, 1):
        yield 0
        return
    bounds = [integer(bound).value for bound in (start, stop, step)]
    with nested([i64]) as block:
        yield Scalar(block.args[0]).index(stop)
        emit(scf.YieldOp.create())
    emit(scf.ForOp.create(operands=bounds, regions=[Region(block)]))


@contextmanager
def while_true(test: Callable[[], Scalar]) -> Iterator[None]:
    with nested() as before:
        emit(scf.ConditionOp(test().value))
    with nested() as after:
        yield
        emit(scf.YieldOp.create())
    emit(scf.WhileOp([], [], [before], [after]))


@contextmanager
def when(condition: Scalar, is_rare: bool = False) -> Iterator[None]:
    """A branch. The code of a rare one is kept out of the way of what follows it."""
    with nested() as block:
        yield
        emit(scf.YieldOp.create())
    branch = emit(scf.IfOp.create(operands=[condition.value], regions=[Region(block), Region()]))
    if is_rare:
        branch.attributes[kernel.RARE] = UnitAttr()


@contextmanager
def otherwise() -> Iterator[None]:
    """The else branch of the preceding `when`."""
    branch = current().block.last_op
    assert isinstance(branch, scf.IfOp)
    branch.detach()  # so that ops hoisted out of this arm come before the branch
    with nested() as block:
        yield
        emit(scf.YieldOp.create())
    emit(branch).false_region.add_block(block)


@dataclass(frozen=True)
class Pointer:
    address: Scalar
    dtype: DType
    alignment: int = 0
    """The known alignment of the address in bytes, or 0 if accesses should state none."""

    def _aligned(self, count: Dim) -> int:
        steps = (self.dtype.bytes * coefficient for coefficient in dims.terms(count).values())
        return math.gcd(self.alignment, *steps) if self.alignment else 0

    def _properties(self, position: Dim) -> dict[str, int]:
        alignment = self._aligned(position)
        return {"alignment": alignment} if alignment and integer(position).lanes == 1 else {}

    def holding(self, dtype: DType) -> Pointer:
        return replace(self, dtype=dtype)

    def __add__(self, count: Dim) -> Pointer:
        if count == 0:
            return self
        operands = [self.address.value, integer(count).value]
        moved = emit_pure(kernel.OffsetOp, operands, _POINTER, scale=self.dtype.bytes)
        return Pointer(Scalar(moved), self.dtype, self._aligned(count))

    def load(self, position: Dim = 0, lanes: int = 1, mask: Scalar | None = None) -> Scalar:
        """Load `lanes` contiguous elements, or gather them if `position` is a vector."""
        place = integer(position)
        operands = [self.address.value, place.value, *([] if mask is None else [mask.value])]
        type_ = scalar_type(self.dtype, max(lanes, place.lanes))
        op = kernel.LoadOp.of(operands, [type_], (), **self._properties(position))
        return Scalar(emit(op).result)

    def store(self, value: Scalar, position: Dim = 0, mask: Scalar | None = None) -> None:
        assert value.dtype is self.dtype
        operands = [value.value, self.address.value, integer(position).value]
        operands += [] if mask is None else [mask.value]
        emit(kernel.StoreOp.of(operands, (), (), **self._properties(position)))

    def prefetch(self) -> None:
        emit(kernel.PrefetchOp.of([self.address.value]))


def stack(dtype: DType, count: int) -> Pointer:
    op = kernel.StackOp.of((), [_POINTER], bytes=dtype.bytes * count)
    return Pointer(Scalar(emit(op).result), dtype)


class Cell:
    """A variable that can be assigned. LLVM turns it into SSA form."""

    def __init__(self, dtype: DType, lanes: int = 1, initial: Scalar | None = None) -> None:
        self.dtype, self.lanes = dtype, lanes
        # A mask is kept as bytes, since a vector of bits has no address per lane.
        self.place = stack(DType.U8 if dtype is DType.BOOL else dtype, lanes)
        if initial is not None:
            self.set(initial)

    @staticmethod
    def holding(initial: Scalar, lanes: int = 1) -> Cell:
        return Cell(initial.dtype, max(lanes, initial.lanes), initial)

    def get(self) -> Scalar:
        return self.place.load(0, self.lanes).cast(self.dtype)

    def set(self, value: Scalar) -> None:
        self.place.store(splat(value.cast(self.place.dtype), self.lanes))


def text(string: str) -> Scalar:
    return Scalar(emit_pure(kernel.TextOp, (), _POINTER, text=string))


def iota(lanes: int, dtype: DType = DType.I64) -> Scalar:
    return Scalar(emit_pure(kernel.IotaOp, (), scalar_type(dtype, lanes)))


def shuffle(inputs: Sequence[Scalar], lanes: Sequence[int]) -> Scalar:
    if len(inputs) == 1 and list(lanes) == list(range(inputs[0].lanes)):
        return inputs[0]
    type_ = scalar_type(inputs[0].dtype, len(lanes))
    values = [value.value for value in inputs]
    return Scalar(emit_pure(kernel.ShuffleOp, values, type_, lanes=tuple(lanes)))


def splat(value: Scalar, lanes: int) -> Scalar:
    return value if value.lanes == lanes else shuffle([value], [0] * lanes)


def lane(value: Scalar, position: int) -> Scalar:
    return shuffle([value], [min(position, value.lanes - 1)])


def transpose(rows: Sequence[Scalar]) -> list[Scalar]:
    """Transpose a square of vectors in registers.

    Vectors of up to 16 bytes are zipped, which is one instruction everywhere. Wider ones swap ever
    smaller off-diagonal blocks, since AVX2 cannot zip across the halves of a register.
    """
    vectors, count = list(rows), len(rows)
    if count * rows[0].dtype.bytes <= 16:
        half = count // 2
        zips = [[start + x // 2 + x % 2 * count for x in range(count)] for start in (0, half)]
        for _ in range(1, count.bit_length()):
            vectors = [shuffle(vectors[i::half], lanes) for i in range(half) for lanes in zips]
        return vectors
    for step in (count >> level for level in range(1, count.bit_length())):
        for i in (i for i in range(count) if not i & step):
            vectors[i], vectors[i + step] = _swap_blocks(vectors[i], vectors[i + step], step)
    return vectors


def _swap_blocks(a: Scalar, b: Scalar, step: int) -> tuple[Scalar, Scalar]:
    """Swap the odd blocks of `step` lanes in `a` with the even ones in `b`."""
    count = a.lanes
    return (
        shuffle((a, b), [count + x - step if x & step else x for x in range(count)]),
        shuffle((a, b), [count + x if x & step else x + step for x in range(count)]),
    )


def sum_each(square: Sequence[Scalar]) -> Scalar:
    """The vector of the sums of the square's rows: a transpose that adds as it goes."""
    if (half := len(square) // 2) == 0:
        return square[0]
    pairs = (_swap_blocks(square[i], square[i + half], half) for i in range(half))
    return sum_each([low + high for low, high in pairs])


def multiply_accumulate(
    instruction: str, lhs: Scalar, rhs: Scalar, accumulator: Scalar, partial: bool = False
) -> Scalar:
    operands, type_ = [lhs.value, rhs.value, accumulator.value], accumulator.value.type
    properties = {"instruction": instruction, **({"partial": 1} if partial else {})}
    return Scalar(emit_pure(kernel.MultiplyAccumulateOp, operands, type_, **properties))


def any_lane(mask: Scalar) -> Scalar:
    return mask if mask.lanes == 1 else Scalar(emit_pure(kernel.AnyOp, [mask.value], i1))


def mask_bits(mask: Scalar) -> Scalar:
    return Scalar(emit_pure(kernel.MaskBitsOp, [mask.value], i64))


def first_lanes(count: Dim, lanes: int) -> Scalar:
    """A mask whose first `count` lanes are active, for a count from 0 to `lanes`."""
    return iota(lanes, DType.I32) < integer(count).cast(DType.I32)


def combine_lanes(
    value: Scalar, combine: Callable[[Scalar, Scalar], Scalar], lanes: int = 1
) -> Scalar:
    """Reduce a vector as a tree, down to one element or, if halving reaches it, to `lanes`."""
    if value.lanes == lanes:
        return value
    half = value.lanes // 2
    halves = shuffle([value], range(half)), shuffle([value], range(half, 2 * half))
    total = combine_lanes(combine(*halves), combine, lanes)
    return combine(total, lane(value, 2 * half)) if value.lanes % 2 else total


def first_where(mask: Scalar, value: Scalar) -> Scalar:
    """The integer of `value` in the first active lane of `mask`."""
    if 1 in (mask.lanes, value.lanes):
        return lane(value, 0)
    numbers = iota(mask.lanes)
    first = combine_lanes(select(mask, numbers, mask.lanes), minimum)
    return combine_lanes(select(equal(numbers, first), value, 0), lambda a, b: a | b)


def fail(context: Scalar, message: Scalar, values: Sequence[Scalar]) -> None:
    emit(kernel.FailOp.of([value.value for value in (context, message, *values)]))


def opaque(dim: Dim) -> Dim:
    """`dim` as one variable, computed here, so that expressions that use it stay short."""
    if isinstance(dim, int) or dims.as_atom(dim) is not None:
        return dim
    low, high = dims.bounds(dim)
    return integer(dim).index(int(min(high, 2**62)) + 1 if low >= 0 else None)
