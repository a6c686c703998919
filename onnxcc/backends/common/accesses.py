"""What a schedule needs to know about a nest: its addresses, its loops and its cost."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import copy

from xdsl.ir import Block, Operation, Region, SSAValue

from onnxcc.backends.llvm.instructions import has_instruction
from onnxcc.dialects import dims, loop, scalar
from onnxcc.dialects.attributes import dtype_of, shape_of
from onnxcc.dialects.base import Op, yielded
from onnxcc.dialects.dims import Atom, Dim, Shape, Variable
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.structured import RESULT, StructuredOp

IndependentLoop = loop.NestOp | loop.EachOp | scalar.ReduceOp
"""The loops that may be vectorised, since their iterations are independent."""
Loop = IndependentLoop | scalar.ForOp | scalar.WhileOp
Access = scalar.LoadOp | loop.StoreOp
UNKNOWN_TRIPS = 16
TRANSCENDENTAL_COST = 12


def buffer_of(access: Access) -> SSAValue:
    return access.source if isinstance(access, scalar.LoadOp) else access.destination


def stored_buffers(op: Operation) -> set[SSAValue]:
    return {inner.destination for inner in op.walk() if isinstance(inner, loop.StoreOp)}


def loaded_buffers(op: Operation) -> set[SSAValue]:
    return {inner.source for inner in op.walk() if isinstance(inner, scalar.LoadOp)}


def is_idempotent(nest: Operation) -> bool:
    """Whether an iteration may run twice, since the nest reads nothing that it writes."""
    return stored_buffers(nest).isdisjoint(loaded_buffers(nest))


def widest_type(nest: Operation) -> DType:
    """The widest element type that the nest loads, converts to or stores."""
    values = [op.result for op in nest.walk() if isinstance(op, scalar.LoadOp | scalar.CastOp)]
    return max(map(dtype_of, [*values, *stored_buffers(nest)]), key=lambda dtype: dtype.bytes)


def is_direct(access: Access) -> bool:
    """Whether the access's index depends only on loop axes, and not on loaded data."""
    return all(isinstance(value.owner, Block) for value in access.variables)


def operands_of(value: SSAValue, function: str) -> tuple[SSAValue, ...]:
    """The operands of `function`, if `value` is its result, or else none."""
    op = value.owner
    if isinstance(op, scalar.ApplyOp) and op.function.data == function:
        return tuple(op.operands)
    return ()


def unguarded(value: SSAValue) -> tuple[SSAValue, SSAValue | None]:
    """Split `if c: x else: 0`, which is zero padding, into x and c. Any other value has no c."""
    if isinstance(branch := value.owner, scalar.IfOp) and len(branch.results) == 1:
        default = yielded(branch.otherwise)[0].owner
        has_checks = any(isinstance(op, scalar.CheckOp) for op in branch.walk())
        if isinstance(default, scalar.ConstantOp) and default.value.data == 0 and not has_checks:
            return yielded(branch.then)[0], branch.condition
    return value, None


def steps(region: Region) -> list[Operation]:
    """The region's ops without its yield."""
    return [op for op in region.block.ops if not isinstance(op, scalar.YieldOp)]


def loops_in(op: Operation) -> Iterator[Loop]:
    return (inner for inner in op.walk() if inner is not op and isinstance(inner, Loop))


def has_uniform_loops(op: Operation, along: SSAValue | None = None) -> bool:
    """Whether every loop inside `op` runs equally often, whatever the index and the data.

    With `along`, that need only hold for iterations that differ in this one axis.
    """
    return not any(
        isinstance(inner, scalar.WhileOp)
        or any(along is None or may_vary(value, along) for value in inner.slots().values())
        for inner in loops_in(op)
    )


def may_vary(value: SSAValue, axis: SSAValue) -> bool:
    """Whether `value` is a vector when `axis` is vectorised, as all that loops carry is."""
    values = [value]
    for each in values:
        if isinstance(owner := each.owner, Block):
            if each is axis or isinstance(owner.parent_op(), scalar.ForOp | scalar.WhileOp):
                return True
        elif owner.regions or (isinstance(owner, scalar.LoadOp) and _is_local(owner.source)):
            return True
        else:
            operands = owner.variables if isinstance(owner, scalar.LoadOp) else owner.operands
            values += [operand for operand in operands if operand not in values]
    return False


class Analysis:
    """A nest's index expressions, with a variable for each value that they use."""

    def __init__(self, nest: loop.KernelOp) -> None:
        self.variables: dict[SSAValue, Variable] = {}
        self.iterators: dict[StructuredOp, list[Variable]] = {}
        """The variable of each axis of a structured op, which all of its regions share."""
        inside = nest.body.walk() if isinstance(nest, loop.NestOp) else ()
        self.has_branches = any(op.regions for op in inside)
        """Whether this is a plain nest whose body holds a branch or a loop."""
        for op in nest.walk():
            if isinstance(op, IndependentLoop | scalar.ForOp):
                for axis, extent in zip(op.body.block.args, self.resolve(op), strict=False):
                    self.variables[axis] = Variable(axis, extent)
            elif isinstance(op, StructuredOp):
                self.iterators[op] = axes = [Variable(None, size) for size in self.resolve(op)]
                for region in op.regions:
                    own = (axes[axis] for axis in op.axes_of(region))
                    self.variables.update(zip(region.block.args, own, strict=False))

    def variable(self, value: SSAValue) -> Variable:
        return self.variables.setdefault(value, Variable(value))

    def axes(self, op: IndependentLoop | StructuredOp) -> list[Variable]:
        """The variables of a loop's axes, or of a structured op's result axes."""
        if isinstance(op, StructuredOp):
            return self.iterators[op][: len(op.axes(*RESULT))]
        return [self.variable(axis) for axis in op.body.block.args]

    def resolve(self, op: Op) -> Shape:
        return op.resolve(lambda value: self.variable(value).dim)

    def address(self, access: Access) -> Dim:
        if isinstance(access, scalar.LoadOp):
            return dims.linearize(self.resolve(access), access.indexed.shape)
        return dims.linearize(self.resolve(access), shape_of(access.destination))

    def dependencies(self, value: SSAValue) -> set[Atom]:
        """The axes that `value` is computed from."""
        if isinstance(value.owner, Block):
            return {self.variable(value)}
        return {axis for operand in value.owner.operands for axis in self.dependencies(operand)}

    def contiguous_accesses(self, within: Operation, axis: Variable) -> int:
        """The number of accesses with unit stride along `axis`, minus the strided ones.

        Buffers that are allocated inside a loop do not count.
        """
        strides = [
            dims.stride(self.address(op), axis)
            for op in within.walk()
            if isinstance(op, Access) and not _is_local(buffer_of(op))
        ]
        return sum(1 if stride == 1 else -1 for stride in strides if stride != 0)

    def overrunning(self, axis: SSAValue) -> Analysis:
        """This analysis for an axis that runs past its extent, so nothing may rely on that."""
        free = copy(self)
        free.variables = self.variables | {axis: Variable(axis, 2**62)}
        return free

    def merged_extents(self, op: IndependentLoop, into: int = -1) -> Shape:
        """The loop's extents, with the contiguous axes before the axis `into` collapsed into it.

        A collapsed axis gets extent 1, and the axis `into` runs through the steps of all of them.
        """
        if not (extents := list(self.resolve(op))):
            return ()
        free = self.overrunning(argument := op.body.block.args[into])
        axes = free.axes(op)
        expressions: list[Dim] = []
        direct: set[SSAValue] = set()
        for inner in op.body.walk():
            if isinstance(inner, Access):
                expressions.append(free.address(inner))
            elif isinstance(inner, Op):
                expressions += free.resolve(inner)
            slots = len(inner.slots()) if isinstance(inner, Op) else 0
            direct.update(inner.operands[: len(inner.operands) - slots])
        if argument in direct:
            return tuple(extents)
        for position in reversed(range(into % len(axes))):
            if axes[position].value in direct or not all(
                _continues(expression, axes[position], axes[into], extents[into])
                for expression in expressions
            ):
                break
            # Else two negative extents multiply to a positive one.
            steps = dims.maximum(extents[position], 0)
            extents[position], extents[into] = 1, extents[into] * steps
        return tuple(extents)


def _is_local(buffer: SSAValue) -> bool:
    owner = buffer.owner
    return isinstance(owner, loop.AllocOp) and isinstance(owner.parent_op(), Loop)


def _continues(expression: Dim, outer: Atom, inner: Atom, extent: Dim) -> bool:
    """Whether one step along `outer` moves `expression` as far as `extent` along `inner`."""
    step = dims.stride(expression, inner)
    if step is None or outer in dims.leaves(step):
        return False
    return dims.stride(expression, outer) == step * extent


def cost(ops: Sequence[Operation]) -> Dim:
    """Roughly how many scalar instructions `ops` take."""
    total: Dim = 0
    for op in ops:
        if op.regions:
            inside = cost([inner for region in op.regions for inner in region.block.ops])
            total += inside * trips(op)
        elif isinstance(op, scalar.ApplyOp):
            is_cheap = has_instruction(op.function.data, dtype_of(op.inputs[-1]).widened)
            total += 1 if is_cheap else TRANSCENDENTAL_COST
        elif not isinstance(op, scalar.ConstantOp | scalar.YieldOp):
            total += 1
    return total


def trips(op: Operation) -> Dim:
    if not isinstance(op, Loop):
        return 1
    if isinstance(op, scalar.WhileOp) or op.slots():
        return UNKNOWN_TRIPS
    return dims.product(op.expressions)
