"""How the GEMM schedule reaches a contraction's operands: copied as they lie, or computed.

A convolution's lhs is a guarded load, so it is copied too, and no patch is ever stored.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from xdsl.ir import Region, SSAValue

from onnxcc.backends.common.accesses import Analysis, is_direct, unguarded
from onnxcc.dialects import dims, scalar
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.base import yielded
from onnxcc.dialects.dims import Dim, Variable
from onnxcc.dialects.dtypes import F16_AND_BF16, DType
from onnxcc.dialects.structured import ContractOp
from onnxcc.lowering.provider import Unsuitable

COPIED_BYTES = (16, 8, 4)
COMPUTED_WIDTHS = (8, 4, 2)
SHORTEST_SIDE = 8


@dataclass(frozen=True)
class Operand:
    region: Region
    kind: str
    """The iterator that only this operand has: m or n."""
    exact_type: DType
    """The narrowest type that is known to hold it."""
    runs_along_k: bool
    """Whether its neighbours in memory are terms of one sum."""
    load: scalar.LoadOp | None
    """Set if it is nothing but this load, or zero where `guard` is false."""
    guard: SSAValue | None
    along: str
    """The iterator along which a thread brings a vector of it into shared memory."""
    width: int = 1
    is_copied: bool = False
    """Whether `cp.async` can take such a vector: it is contiguous, aligned and guarded alike."""
    is_aligned: Dim = 0
    """Whether a run's sizes allow copies of 16 bytes, where those are not sure to."""

    def forms(self) -> list[tuple[Dim, Operand]]:
        """The ways to bring it in, each with the condition under which a run takes it."""
        if self.is_aligned == 0:
            return [(1, self)]
        widest = replace(self, width=COPIED_BYTES[0] // self.exact_type.bytes, is_copied=True)
        return [(self.is_aligned, widest), (1 - self.is_aligned, self)]


@dataclass(frozen=True)
class GemmOperands:
    op: ContractOp
    lhs: Operand
    rhs: Operand

    @staticmethod
    def of(op: ContractOp, analysis: Analysis) -> GemmOperands:
        """Raises `Unsuitable` if tiles would not serve the contraction."""
        if op.term.data not in ("mul", "dot4", "udot4") or op.dtype.bytes < 4:
            raise Unsuitable(f"tiles do not take {op.term.data} on {op.dtype}")
        if not is_worth_tiling(op.sizes("n")[0], dims.product(op.sizes("k"))):
            raise Unsuitable(f"n or k is below {SHORTEST_SIDE}")
        return GemmOperands(
            op, _operand(op, op.lhs, "m", analysis), _operand(op, op.rhs, "n", analysis)
        )


def is_worth_tiling(n: Dim, k: Dim) -> bool:
    return not any(dims.surely_le(size, SHORTEST_SIDE - 1) for size in (n, k))


def _operand(op: ContractOp, region: Region, kind: str, analysis: Analysis) -> Operand:
    [value], axes = yielded(region), analysis.iterators[op]
    depth, own = axes[-1], axes[op.axes(kind)[-1]] if op.axes(kind) else axes[-1]
    source, guard = unguarded(value)
    if isinstance(cast := source.owner, scalar.CastOp) and dtype_of(value) is DType.F32:
        source = cast.input if dtype_of(cast.input) in F16_AND_BF16 else source
    loads = [each for each in region.walk() if isinstance(each, scalar.LoadOp)]
    addresses = [analysis.address(load) for load in loads]
    is_across = any(_step(x, depth) != 1 == _step(x, own) for x in addresses[:1])
    along, direction = (kind, own) if is_across else ("k", depth)
    load = loads[0] if loads == [source.owner] and is_direct(loads[0]) else None
    operand = Operand(region, kind, dtype_of(source), not is_across, load, guard, along)
    is_uniform = guard is None or direction not in analysis.dependencies(guard)
    if load is not None:
        widest = COPIED_BYTES[0] // dtype_of(source).bytes
        if is_uniform and step_in_run(addresses[0], direction, widest) != 1:
            is_aligned = _is_aligned(addresses[0], axes, direction, widest)
            operand = replace(operand, is_aligned=is_aligned)
        for width in (size // dtype_of(source).bytes for size in COPIED_BYTES):
            if width == 1 or (
                width and is_uniform and step_in_run(addresses[0], direction, width) == 1
            ):
                return replace(operand, width=width, is_copied=True)
    if not loads or any(each.regions for each in region.walk()):
        return operand
    for width in COMPUTED_WIDTHS:  # one load serves all the codes of a word
        if all(step_in_run(x, depth, width) == 0 for x in addresses):
            return replace(operand, along="k", width=width)
    for width in COMPUTED_WIDTHS:
        if all(step_in_run(x, direction, width) is not None for x in addresses):
            return replace(operand, width=width)
    return operand


def _is_aligned(address: Dim, axes: Sequence[Variable], axis: Variable, width: int) -> Dim:
    """The condition on the sizes under which each `width` steps of `axis` are an aligned vector."""
    strides = [dims.stride(address, each) for each in axes if each is not axis]
    known = [each for each in strides if each is not None and dims.leaves(each).isdisjoint(axes)]
    if dims.stride(address, axis) != 1 or len(known) < len(strides):
        return 0
    start, extent = dims.substitute(address, dict.fromkeys(axes, 0)), axis.at_most[0] + 1
    return dims.eq(sum(each % width for each in {start, extent, *known}), 0)


def _step(address: Dim, axis: Variable) -> Dim | None:
    """From the axis's first step to its second."""
    first, second = (dims.substitute(address, {axis: position}) for position in (0, 1))
    return second - first


def step_in_run(address: Dim, axis: Variable, width: int) -> int | None:
    """0 if each `width` steps of the axis share an element, or 1 if they are an aligned vector."""
    extent = axis.at_most[0] + 1
    if extent % width != 0:
        return None
    lane = Variable(None, width)
    position = dims.substitute(
        address, {axis: Variable(None, extent // width).dim * width + lane.dim}
    )
    if lane not in dims.leaves(position):
        return 0
    start = dims.terms(dims.substitute(position, {lane: 0}))
    is_aligned = math.gcd(width, *start.values()) == width
    return 1 if dims.stride(position, lane) == 1 and is_aligned else None
