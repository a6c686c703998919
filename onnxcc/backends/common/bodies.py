"""Turns the scalar body of a nest into `kernel` IR, for one iteration or for a vector of them.

While an axis is vectorised, its index holds a vector variable. Whatever is computed from it is a
vector, and the rest stays scalar. Lanes that must not run, in a loop's tail or in one arm of a
branch, are masked off. At least one lane is always active.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from xdsl.ir import Block, Operation, Region, SSAValue

from onnxcc.backends.common import storage
from onnxcc.backends.common.accesses import Analysis, IndependentLoop, loops_in, operands_of
from onnxcc.backends.common.bounds import conjuncts, slack, variables_of
from onnxcc.backends.common.memory import Buffer, Lanes, Scratch
from onnxcc.backends.common.operations import lower_cast, lower_function
from onnxcc.backends.targets.processors import Target
from onnxcc.dialects import dims, loop, scalar
from onnxcc.dialects.attributes import dtype_of, tensor_type
from onnxcc.dialects.base import Op, yielded
from onnxcc.dialects.builders import kernels
from onnxcc.dialects.builders.arithmetic import apply, fma, select
from onnxcc.dialects.builders.kernels import Cell, for_range, when
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.dims import Atom, Dim, Shape
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.functions import identity
from onnxcc.dialects.structured import StructuredOp
from onnxcc.lowering.provider import Frame

INTERLEAVED_VECTORS = 4
"""The number of independent vectors in flight, to hide the latency of dependent instructions."""
MOST_MASKED_TAPS = 7


class BodyBuilder:
    def __init__(self, frame: Frame, target: Target, analysis: Analysis) -> None:
        self.frame, self.target, self.analysis = frame, target, analysis
        self.scratch = Scratch(frame.scratch)
        self.buffers = {v: Buffer(at, tensor_type(v)) for v, at in frame.buffers.items()}
        self.values: dict[SSAValue, Scalar | Dim] = {}
        self.lanes: Lanes | None = None
        """The lanes of the enclosing vectorised axis, if there is one."""
        self.assumed: Mapping[SSAValue, bool] = {}

    def value(self, value: SSAValue) -> Scalar:
        built = self.values[value]
        return built if isinstance(built, Scalar) else integer(built)

    def index(self, value: SSAValue) -> Dim:
        built = self.values[value]
        return built.index() if isinstance(built, Scalar) else built

    def resolve(self, op: Op) -> Shape:
        return op.resolve(self.index)

    def source(self, load: scalar.LoadOp) -> Buffer:
        return self.buffers[load.source].read_as(load.indexed)

    def bind(self, block: Block, arguments: Sequence[Scalar | Dim]) -> None:
        self.values.update(zip(block.args, arguments, strict=True))

    def run(self, block: Block, *arguments: Scalar | Dim) -> list[Scalar]:
        """Build `block`, and give what it yields."""
        self.bind(block, arguments)
        for op in block.ops:
            if isinstance(op, scalar.YieldOp):
                return [self.value(value) for value in op.values]
            self.step(op)
        return []

    def bind_axes(self, op: StructuredOp, index: Sequence[Dim]) -> None:
        """Set the axes of all the op's regions."""
        for region in op.regions:
            own = (index[axis] for axis in op.axes_of(region))
            self.values.update(zip(region.block.args, own, strict=False))

    def run_region(
        self, op: StructuredOp, region: Region, index: Sequence[Dim], *values: Scalar
    ) -> list[Scalar]:
        return self.run(region.block, *(index[axis] for axis in op.axes_of(region)), *values)

    def compute(self, value: SSAValue) -> Scalar:
        """Build only `value` and its operands. It must depend on nothing but the axes."""
        if isinstance(op := value.owner, Operation):
            for operand in op.variables if isinstance(op, scalar.LoadOp) else op.operands:
                self.compute(operand)
            self.step(op)
        return self.value(value)

    def step(self, op: Operation) -> None:
        self.values.update(zip(op.results, self._build(op), strict=False))

    @contextmanager
    def assuming(self, outcomes: Mapping[SSAValue, bool]) -> Iterator[None]:
        """Build code in which some conditions have a known outcome, without the other arms."""
        outer, self.assumed = self.assumed, {**self.assumed, **outcomes}
        try:
            yield
        finally:
            self.assumed = outer

    def _outcome(self, condition: SSAValue) -> bool | None:
        if not self.assumed or condition in self.assumed:
            return self.assumed.get(condition)
        return all(self.assumed.get(test) for test in conjuncts(condition)) or None

    def _build(self, op: Operation) -> Sequence[Scalar | Dim]:
        match op:
            case scalar.ApplyOp() if op.result in self.assumed:
                return [Scalar.literal(self.assumed[op.result], dtype_of(op.result))]
            case scalar.ApplyOp() if (
                op.function.data == "select" and (holds := self._outcome(op.inputs[0])) is not None
            ):
                return [self.values[op.inputs[1 if holds else 2]]]
            case scalar.IfOp() if (holds := self._outcome(op.condition)) is not None:
                return self.run((op.then if holds else op.otherwise).block)
            case scalar.ConstantOp():
                return [storage.literal(op.value.data, dtype_of(op.result))]
            case scalar.ApplyOp():
                inputs, dtype = [self.value(x) for x in op.inputs], dtype_of(op.inputs[-1])
                return [lower_function(op.function.data, inputs, dtype, self.target)]
            case scalar.CastOp():
                types = dtype_of(op.input), dtype_of(op.result)
                return [lower_cast(self.value(op.input), *types, self.target)]
            case scalar.BitcastOp():
                return [self._bitcast(op)]
            case scalar.IndexOp():
                return self.resolve(op)
            case scalar.LoadOp():
                return [self.source(op).load(self.resolve(op), self.lanes)]
            case scalar.IfOp():
                return self._branch(op)
            case scalar.ReduceOp():
                return [self._reduce(op)]
            case scalar.ForOp():
                return self._for(op)
            case scalar.WhileOp():
                return self._while(op)
            case scalar.CheckOp():
                self._check(op)
            case loop.StoreOp():
                self.buffers[op.destination].store(
                    self.value(op.value), self.resolve(op), self.lanes
                )
            case loop.AllocOp():
                self.buffers[op.result] = self.scratch.buffer(op.result, self.lanes)
            case loop.EachOp():
                self._iterate(op, self._free_lanes(op, 1), lambda i: self.run(op.body.block, *i))
            case _:
                raise NotImplementedError(op.name)
        return []

    def _bitcast(self, op: scalar.BitcastOp) -> Scalar:
        bits = self.value(op.input).cast(storage.stored_as(dtype_of(op.input)))
        result = dtype_of(op.result)
        return bits.bitcast(storage.stored_as(result)).cast(storage.held_as(result))

    # Vectors and masks

    @contextmanager
    def _inside(self, lanes: Lanes | None) -> Iterator[None]:
        outer, self.lanes = self.lanes, lanes
        try:
            yield
        finally:
            self.lanes = outer

    def vector_loop(
        self, count: Dim, width: int, body: Callable[[Dim], object], narrow_tail: bool = True
    ) -> None:
        """Strip-mine a loop of `count` steps into vectors of `width` lanes, and a tail."""
        if width == 1:
            with for_range(0, count) as step:
                body(step)
            return

        def build(start: Dim, lanes: Lanes) -> None:
            with self._inside(lanes):
                body(start + lanes.index)

        whole = kernels.opaque(count // width)
        if whole != 0:
            with for_range(0, whole) as step:
                build(step * width, Lanes(width))
        rest = count % width
        if isinstance(rest, int) and rest and narrow_tail:
            start = whole * width
            for lanes in self._tail_widths(rest, width):
                build(start, Lanes(lanes))
                start += lanes
        elif rest != 0:
            with when(integer(rest) > 0):
                build(whole * width, Lanes(width, kernels.first_lanes(rest, width)))

    def _tail_widths(self, rest: int, width: int) -> list[int]:
        """LLVM scalarises a vector that crosses a branch, unless it halves down to registers."""
        if rest <= self.target.lanes() or width.bit_count() > 1 or not self.analysis.has_branches:
            return [rest]
        first = 1 << rest.bit_length() - 1
        return [first, *self._tail_widths(rest - first, width)] if rest > first else [rest]

    def interleaved_loop(
        self,
        count: Dim,
        width: int,
        body: Callable[[Dim], object],
        narrow_tail: bool = True,
        dtype: DType = DType.F32,
    ) -> None:
        """A `vector_loop` that is several vectors of `dtype` wide, then single vectors."""
        done: Dim = 0
        if width > (single := self.target.lanes(dtype)):
            done = kernels.opaque(count // width) * width
            self.vector_loop(done, width, body)
            count, width = count % width, single
        self.vector_loop(count, width, lambda step: body(done + step), narrow_tail)

    def overlapping_loop(self, count: Dim, width: int, body: Callable[[Dim], object]) -> None:
        """A `vector_loop` for steps that may run twice: the last vector steps back to fit."""
        if width == 1 or count % width == 0 or (isinstance(count, int) and count < width):
            self.vector_loop(dims.maximum(count, 0), width, body)
            return
        if isinstance(count, int) and (rest := count % width) <= width // 2:
            last = 1 << (rest - 1).bit_length()
            self.vector_loop(count - rest, width, body)
            self.vector_loop(last, last, lambda step: body(count - last + step))
            return
        vectors = kernels.opaque(dims.ceildiv(count, width) * dims.le(width, count))
        with for_range(0, vectors) as step, self._inside(lanes := Lanes(width)):
            body(kernels.opaque(dims.minimum(step * width, count - width)) + lanes.index)
        if not dims.surely_le(width, count):
            is_short = (integer(count) > 0) & (integer(count) < width)
            lanes = Lanes(width, kernels.first_lanes(count, width))
            with when(is_short), self._inside(lanes):
                body(lanes.index)

    def _masked(self, condition: Scalar) -> Scalar:
        mask = self.lanes.mask if self.lanes else None
        return condition if mask is None else condition & mask

    def _cell(self, value: SSAValue) -> Cell:
        return Cell(storage.held_as(dtype_of(value)), self.lanes.count if self.lanes else 1)

    def _check(self, op: scalar.CheckOp) -> None:
        failed = self._masked(~self.value(op.condition))
        with when(kernels.any_lane(failed)):
            values = [kernels.first_where(failed, self.value(value)) for value in op.values]
            kernels.fail(self.frame.context, self.frame.messages[op], values)

    def _branch(self, op: scalar.IfOp) -> list[Scalar]:
        condition = self.value(op.condition)
        if condition.lanes > 1:
            tests = [self.value(test) for test in conjuncts(op.condition)]
            then = self._arm(op.then.block, tests, op.results)
            otherwise = self._arm(op.otherwise.block, [~condition], op.results)
            return [select(condition, *pair) for pair in zip(then, otherwise, strict=True)]
        cells = [self._cell(result) for result in op.results]
        for arm, region in zip((when(condition), kernels.otherwise()), op.regions, strict=True):
            with arm:
                _assign(cells, self.run(region.block))
        return [cell.get() for cell in cells]

    def _arm(
        self, block: Block, tests: Sequence[Scalar], results: Sequence[SSAValue]
    ) -> list[Scalar]:
        """Build `block` for the lanes that pass all `tests`.

        Tests that all lanes share stay out of the mask, so that it can be hoisted further.
        """
        if block.first_op is block.last_op:
            return self.run(block)
        mask = self._masked(functools.reduce(operator.and_, (x for x in tests if x.lanes > 1)))
        shared = (test for test in tests if test.lanes == 1)
        runs = functools.reduce(operator.and_, shared, kernels.any_lane(mask))
        cells = [self._cell(result) for result in results]
        _assign(cells, [Scalar.literal(0, cell.dtype) for cell in cells])
        with when(runs), self._inside(Lanes(mask.lanes, mask)):
            _assign(cells, self.run(block))
        return [cell.get() for cell in cells]

    # Loops

    def _free_lanes(self, op: IndependentLoop, vectors: int) -> int:
        """The vector width of an inner loop.

        It is 1 unless the loop is innermost in scalar code.
        """
        if self.lanes is not None or not op.body.block.args or any(loops_in(op)):
            return 1
        steps = dims.bounds(self.analysis.merged_extents(op)[-1])[1]
        width = self.target.lanes() * vectors
        while width >= 2 * max(steps, 1) or width > max(steps, self.target.lanes()):
            width //= 2
        return width

    def _merged_extents(self, op: IndependentLoop) -> list[Dim]:
        values: dict[Atom, Dim] = {
            self.analysis.variable(value): self.index(value) for value in op.slots().values()
        }
        return [dims.substitute(extent, values) for extent in self.analysis.merged_extents(op)]

    def _iterate(self, op: IndependentLoop, width: int, body: Callable[[Shape], object]) -> None:
        extents = self._merged_extents(op)
        with ExitStack() as loops:
            outer = [0 if n == 1 else loops.enter_context(for_range(0, n)) for n in extents[:-1]]
            if taps := self._masked_taps(op, extents):
                for tap in range(taps):
                    body((*outer, tap))
            elif extents:
                count = dims.maximum(extents[-1], 0)
                narrow = not isinstance(op, scalar.ReduceOp)
                self.interleaved_loop(count, width, lambda last: body((*outer, last)), narrow)
            else:
                body(())

    def _masked_taps(self, op: IndependentLoop, extents: Sequence[Dim]) -> int:
        """The length of the last axis if it is short and each step has its own mask, or else 0.

        Such an axis is unrolled, so that its masks are computed outside the loops around it.
        """
        if self.lanes is None or not extents or any(loops_in(op)):
            return 0
        if not isinstance(taps := extents[-1], int) or not 1 < taps <= MOST_MASKED_TAPS:
            return 0
        tap, lanes = self.analysis.axes(op)[-1], dims.leaves(self.lanes.index)
        branches = (inner for inner in op.body.block.ops if isinstance(inner, scalar.IfOp))
        for test in (test for branch in branches for test in conjuncts(branch.condition)):
            if (room := slack(test, self.analysis)) is not None and tap in dims.leaves(room):
                outer = (x.value for x in variables_of(room) if x.value not in op.body.block.args)
                if lanes & dims.leaves(*map(self.index, outer)):
                    return taps
        return 0

    def _reduce(self, op: scalar.ReduceOp) -> Scalar:
        dtype, combiner = dtype_of(op.result), op.combiner.data
        width = self._free_lanes(op, INTERLEAVED_VECTORS)
        widths = [self.lanes.count] if self.lanes else [width, min(width, self.target.lanes())]
        nothing = Scalar.literal(identity(combiner, dtype), dtype)
        partials = {lanes: Cell.holding(nothing, lanes) for lanes in dict.fromkeys(widths)}

        def accumulate(index: Shape) -> None:
            partial = partials[self.lanes.count if self.lanes else 1]
            self.run(op.body.block, *index)
            new = self.combined(op, old := partial.get())
            mask = self.lanes.mask if self.lanes else None
            partial.set(select(mask, new, old) if width > 1 and mask is not None else new)

        self._iterate(op, width, accumulate)
        total, *rest = (cell.get() for cell in partials.values())
        if width == 1:
            return total
        combine = functools.partial(apply, combiner)
        for vector in rest:
            total = combine(kernels.combine_lanes(total, combine, vector.lanes), vector)
        return kernels.combine_lanes(total, combine)

    def combined(self, op: scalar.ReduceOp, partial: Scalar) -> Scalar:
        """Combine `partial` with the term that was built last, by FMA if that term is a product."""
        [term] = yielded(op.body)
        if op.combiner.data == "add" and (factors := operands_of(term, "mul")):
            return fma(self.value(factors[0]), self.value(factors[1]), partial)
        return apply(op.combiner.data, partial, self.value(term))

    def _carried(self, initial: Sequence[SSAValue]) -> list[Cell]:
        cells = [self._cell(value) for value in initial]
        _assign(cells, [self.value(value) for value in initial])
        return cells

    def _for(self, op: scalar.ForOp) -> list[Scalar]:
        cells = self._carried(op.initial)
        with for_range(0, self.resolve(op)[0]) as step:
            _assign(cells, self.run(op.body.block, step, *(cell.get() for cell in cells)))
        return [cell.get() for cell in cells]

    def _while(self, op: scalar.WhileOp) -> list[Scalar]:
        cells = self._carried(op.initial)
        with kernels.while_true(lambda: self.run(op.test.block, *(c.get() for c in cells))[0]):
            _assign(cells, self.run(op.body.block, *(cell.get() for cell in cells)))
        return [cell.get() for cell in cells]


def _assign(cells: Sequence[Cell], values: Sequence[Scalar]) -> None:
    for cell, value in zip(cells, values, strict=True):
        cell.set(value)
