"""The gradient of `graph.compute`: each load adds a term to the element that it read.

In general that is a scatter-add. Where the load's index can be solved for the loops' axes, as in
pooling and padding, each element gathers its terms instead, so all can be computed in parallel.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce

from xdsl.ir import Block, Operation

from onnxcc.dialects import dims, graph, scalar
from onnxcc.dialects.builders import scalars, tensors
from onnxcc.dialects.builders.arithmetic import equal
from onnxcc.dialects.builders.replay import Replay
from onnxcc.dialects.builders.scalars import Scalar, integer
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Atom, Dim, Shape, Variable
from onnxcc.dialects.dtypes import DType
from onnxcc.rewrites.gradients.backward import Flow, Shares, Undifferentiable, pull_back, zeros_like
from onnxcc.rewrites.gradients.tangents import Tangents, drop_unused, loads_of


@pull_back.register
def _compute(op: graph.ComputeOp, flow: Flow) -> Shares:
    for source in flow.wanted:
        for load in loads_of(op, source):
            site = _Site(op, load, flow.gradient)
            solved = site.solve()
            yield source, site.scattered() if solved is None else site.gathered(solved)


def _computed(shape: Sequence[Dim], element: Callable[..., Scalar]) -> Tensor:
    result = tensors.compute(shape, element)
    if isinstance(op := result.value.owner, graph.ComputeOp):
        drop_unused(op.body.block)
    return result


class _Site:
    """A load site. It runs once for each point of the op's axes and of the enclosing reductions."""

    def __init__(self, op: graph.ComputeOp, load: scalar.LoadOp, gradient: Tensor) -> None:
        self.op, self.load, self.gradient, self.source = op, load, gradient, Tensor(load.source)
        self.blocks: list[Block] = []
        inner: Operation = load
        while inner is not op:
            outer = inner.parent_op()
            assert inner.parent is not None and outer is not None
            self.blocks.insert(0, inner.parent)
            inner = outer
        around = [block.parent_op() for block in self.blocks[1:]]
        self.loops = [each for each in around if isinstance(each, scalar.ReduceOp)]
        has_other_loops = any(isinstance(each, scalar.ForOp | scalar.WhileOp) for each in around)
        if has_other_loops or any(each.slots() for each in self.loops):
            raise Undifferentiable("each element takes a loop of its own length")
        self.extents = (*op.shape, *(size for each in self.loops for size in each.extents.data))
        arguments = [axis for block in self.blocks for axis in block.args]
        self.axes = list(map(Variable, arguments, self.extents))
        known = {axis.value: axis.dim for axis in self.axes}
        self.place = load.resolve(lambda value: known.get(value, Variable(None).dim))

    def _split(self, point: Sequence[Dim]) -> list[Shape]:
        """The arguments of each block around the load."""
        rest = iter(point)
        return [tuple(next(rest) for _ in block.args) for block in self.blocks]

    def share(self, *point: Dim) -> Scalar:
        index, *inner = self._split(point)
        steps = {
            block.parent_op(): step for block, step in zip(self.blocks[1:], inner, strict=True)
        }
        seed = self.gradient[index].cast(self.source.dtype)
        tangents = Tangents(self.load, seed, {each: steps[each] for each in self.loops})
        return tangents.follow(self.op.body.block, *index)[0].cast(self.source.dtype)

    def solve(self) -> dict[int, Variable] | None:
        """For each varying coordinate of the load, an axis that moves only it, linearly."""
        used = [{x for x in dims.leaves(at) if isinstance(x, Variable)} for at in self.place]
        solved = {}
        for position, (at, own) in enumerate(zip(self.place, used, strict=True)):
            shared = set().union(*used[:position], *used[position + 1 :])
            steps = ((axis, dims.stride(at, axis)) for axis in self.axes if axis in own - shared)
            even = [axis for axis, step in steps if isinstance(step, int)]
            if own and not (even and own <= {*self.axes}):
                return None
            if own:
                solved[position] = even[0]
        return solved

    def gathered(self, solved: dict[int, Variable]) -> Tensor:
        extents = dict(zip(self.axes, self.extents, strict=True))
        free = [axis for axis in self.axes if axis not in solved.values()]

        def term(index: Shape, steps: Shape) -> Scalar:
            values: dict[Atom, Dim] = dict(zip(free, steps, strict=True))
            tests = [Scalar.literal(True, DType.BOOL)]
            for position, (at, wanted) in enumerate(zip(self.place, index, strict=True)):
                if (axis := solved.get(position)) is None:
                    tests.append(equal(integer(wanted), at))
                    continue
                step = dims.stride(at, axis)
                assert isinstance(step, int)
                distance = (wanted - dims.substitute(at, values | {axis: 0})) * (step // abs(step))
                values[axis] = distance // abs(step)
                tests.append(scalars.within([values[axis]], [extents[axis]]))
                tests += [equal(integer(distance % abs(step)), 0)] * (abs(step) > 1)
            point, zero = [values[axis] for axis in self.axes], Scalar.literal(0, self.source.dtype)
            is_read = reduce(operator.and_, [x for x in tests if x.constant is None] or tests[:1])
            return scalars.guarded(is_read, lambda: self.share(*point), zero)

        def element(*index: Dim) -> Scalar:
            counts = [extents[axis] for axis in free]
            if dims.product(counts) == 1:
                return term(index, (0,) * len(free))
            total = scalars.reduce_over("add", counts, lambda *steps: term(index, steps).widen())
            return total.cast(self.source.dtype)

        return _computed(self.source.shape, element)

    def coordinate(self, axis: int, point: Sequence[Dim]) -> Scalar:
        """Where the load reads along one axis, or 0 if it does not run."""
        replay, arguments = Replay(scalars.load), self._split(point)

        def enter(depth: int) -> Scalar:
            replay.run(self.blocks[depth], *arguments[depth])
            if depth + 1 == len(self.blocks):
                return integer(self.load.resolve(replay.index)[axis])
            inner = self.blocks[depth + 1]
            if not isinstance(branch := inner.parent_op(), scalar.IfOp):
                return enter(depth + 1)
            condition = replay.scalar(branch.condition)
            is_taken = condition if inner is branch.then.block else ~condition
            return scalars.guarded(is_taken, lambda: enter(depth + 1), integer(0))

        return enter(0)

    def scattered(self) -> Tensor:
        places: list[Tensor | int] = []
        following = 0  # a scatter's own axes must be in order
        for axis, (at, size) in enumerate(zip(self.place, self.source.shape, strict=True)):
            candidates = range(following, len(self.axes))
            same = [i for i in candidates if (self.axes[i].dim, self.extents[i]) == (at, size)]
            if same:
                places.append(same[0])
                following = same[0] + 1
            else:
                places.append(_computed(self.extents, lambda *p, i=axis: self.coordinate(i, p)))
        shares = _computed(self.extents, self.share)
        return tensors.scatter(zeros_like(self.source.value), places, shares, "add")
