"""Recognises a nest that is a matrix product, whatever computes its two factors.

A factor is any expression of some of the axes. So a convolution is a product whose left factor
is a guarded load, and no patch of it is ever stored.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import Block, Operation, SSAValue
from xdsl.traits import Pure

from onnxcc.backends.common.accesses import Analysis
from onnxcc.dialects import dims, loop, scalar
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.base import yielded
from onnxcc.dialects.dims import Variable
from onnxcc.dialects.dtypes import HALVES, DType
from onnxcc.dialects.module import used_values

COPIED_BYTES = (16, 8, 4)
SHORTEST_SIDE = 8


@dataclass(frozen=True)
class Copy:
    """A factor that lies in global memory: `load`, or zero where `guard` is false."""

    load: scalar.LoadOp
    guard: SSAValue | None
    guard_ops: Sequence[Operation]
    width: int
    """How many neighbours are sure to be contiguous, aligned and guarded alike."""


@dataclass(frozen=True)
class Factor:
    value: SSAValue
    ops: Sequence[Operation]
    """Those that compute it from the axes."""
    axes: Sequence[int]
    """The places of the nest's axes that the other factor does not use."""
    exact_type: DType
    """The narrowest type that is known to hold it."""
    runs_along_depth: bool
    """Whether its neighbours in memory are terms of one sum."""
    copy: Copy | None


@dataclass(frozen=True)
class Contraction:
    """`total[batch, row, column] = sum(left[batch, row, k] * right[batch, column, k])`"""

    nest: loop.NestOp | loop.EachOp
    total: scalar.ReduceOp
    batch: Sequence[int]
    left: Factor
    right: Factor


def is_worth_tiling(columns: dims.Dim, depth: dims.Dim) -> bool:
    return not any(dims.surely_le(size, SHORTEST_SIDE - 1) for size in (columns, depth))


def match_contraction(nest: loop.NestOp | loop.EachOp, analysis: Analysis) -> Contraction | None:
    ops, axes = list(nest.body.block.ops), nest.body.block.args
    total = next((op for op in ops if not op.has_trait(Pure)), None)
    if not axes or not isinstance(total, scalar.ReduceOp) or total.combiner.data != "add":
        return None
    product, (*terms, _) = yielded(total.body)[0].owner, total.body.block.ops
    if not isinstance(product, scalar.ApplyOp) or product.function.data != "mul" or total.slots():
        return None
    available = [*ops[: ops.index(total)], *terms]
    slices = {value: _slice(value, available) for value in product.inputs}
    used = {value: _arguments(value, ops) for value, ops in slices.items()}
    left, right = sorted(product.inputs, key=lambda value: axes[-1] in used[value])
    columns = [i for i, axis in enumerate(axes) if axis in used[right] - used[left]]
    rows = [i for i, axis in enumerate(axes) if axis not in used[right]]
    effects = {op for op in terms if not op.has_trait(Pure)}
    width = dims.product(analysis.resolve(nest)[i] for i in columns)
    if (
        len(axes) - 1 not in columns
        or not effects <= {*slices[left], *slices[right]}
        or dtype_of(total.result).bytes < 4
        or not is_worth_tiling(width, dims.product(total.extents.data))
    ):
        return None

    def factor(value: SSAValue, own: Sequence[int]) -> Factor:
        across = [analysis.variable(axes[i]) for i in own[-1:]]
        return _factor(value, slices[value], own, [analysis.axes(total)[-1], *across], analysis)

    batch = [i for i in range(len(axes)) if i not in rows and i not in columns]
    return Contraction(nest, total, batch, factor(left, rows), factor(right, columns))


def _slice(value: SSAValue, ops: Sequence[Operation]) -> list[Operation]:
    """Those of `ops` that `value` needs, in order."""
    needed, kept = {value}, []
    for op in reversed(ops):
        if needed.intersection(op.results):
            needed.update(used_values(op))
            kept.append(op)
    return kept[::-1]


def _arguments(value: SSAValue, ops: Sequence[Operation]) -> set[SSAValue]:
    used = (value, *(operand for op in ops for operand in used_values(op)))
    return {each for each in used if isinstance(each.owner, Block)}


def _factor(
    value: SSAValue,
    ops: Sequence[Operation],
    own: Sequence[int],
    directions: Sequence[Variable],
    analysis: Analysis,
) -> Factor:
    """`directions` are the sum's last axis, and the factor's own last axis if it has one."""
    source, guard = _unguarded(value)
    if isinstance(cast := source.owner, scalar.CastOp) and dtype_of(value) is DType.F32:
        source = cast.input if dtype_of(cast.input) in HALVES else source
    loads = [x for op in ops for x in op.walk() if isinstance(x, scalar.LoadOp)]
    addresses = [analysis.address(load) for load in loads[:1]]
    is_across = any(_step(x, directions[0]) != 1 == _step(x, directions[-1]) for x in addresses)
    copy = None
    if loads == [source.owner] and _is_global(load := loads[0]):
        guard_ops = [] if guard is None else _slice(guard, ops)
        direction = directions[-1 if is_across else 0]
        is_uniform = guard is None or direction.value not in _arguments(guard, guard_ops)
        for width in (size // dtype_of(source).bytes for size in COPIED_BYTES):
            if width == 1 or (width and is_uniform and _is_run(addresses[0], direction, width)):
                copy = Copy(load, guard, guard_ops, width)
                break
    return Factor(value, ops, own, dtype_of(source), not is_across, copy)


def _unguarded(value: SSAValue) -> tuple[SSAValue, SSAValue | None]:
    """What `value` is where it is not zero, and the condition for that."""
    if isinstance(branch := value.owner, scalar.IfOp) and len(branch.results) == 1:
        default = yielded(branch.otherwise)[0].owner
        has_checks = any(isinstance(op, scalar.CheckOp) for op in branch.walk())
        if isinstance(default, scalar.ConstantOp) and default.value.data == 0 and not has_checks:
            return yielded(branch.then)[0], branch.condition
    return value, None


def _is_global(load: scalar.LoadOp) -> bool:
    owner = load.source.owner
    is_local = isinstance(owner, loop.AllocOp) and isinstance(owner.parent_op(), loop.NestOp)
    return not is_local and all(isinstance(value.owner, Block) for value in load.variables)


def _step(address: dims.Dim, axis: Variable) -> dims.Dim | None:
    """From the axis's first step to its second."""
    first, second = (dims.substitute(address, {axis: position}) for position in (0, 1))
    return second - first


def _is_run(address: dims.Dim, axis: Variable, width: int) -> bool:
    extent = axis.at_most[0] + 1
    if extent % width != 0:
        return False
    lane = Variable(None, width)
    position = dims.substitute(
        address, {axis: Variable(None, extent // width).dim * width + lane.dim}
    )
    start = dims.terms(dims.substitute(position, {lane: 0}))
    return dims.stride(position, lane) == 1 and math.gcd(width, *start.values()) == width
