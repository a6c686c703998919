"""How a loop's iterations suit threads: alone or in teams, and how many at a time."""

from __future__ import annotations

from collections.abc import Iterable

from xdsl.ir import Operation

from onnxcc.backends.common.accesses import (
    Access,
    Analysis,
    IndependentLoop,
    Loop,
    buffer_of,
    has_uniform_loops,
    loaded_buffers,
    stored_buffers,
)
from onnxcc.backends.common.schedules import OtherKind
from onnxcc.dialects import dims, loop, scalar
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.base import Op, yielded
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.functions import COMBINERS
from onnxcc.dialects.grid import ALIGNMENT, WARP
from onnxcc.dialects.structured import ContractOp
from onnxcc.lowering.provider import Unsuitable

BLOCK = 256
"""How many threads a block has, unless its schedule chooses another number."""
SHORT_ROW = 16
"""A warp that shared fewer steps than this would be mostly idle."""


def scan_step(op: Operation) -> scalar.ApplyOp | None:
    """If `op` is a loop that only keeps a running total, the op that adds to that."""
    if not isinstance(op, scalar.ForOp) or len(op.results) != 1 or op.slots():
        return None
    step, total = yielded(op.body)[0].owner, op.body.block.args[1]
    if not isinstance(step, scalar.ApplyOp) or step.function.data not in COMBINERS:
        return None
    if step.parent is not op.body.block or step.inputs[0] is not total or not total.has_one_use():
        return None
    ops = list(op.body.block.ops)
    stores_early = any(stored_buffers(each) for each in ops[: ops.index(step)])
    return None if stores_early or stored_buffers(op) & loaded_buffers(op) else step


def has_shared_rounds(op: IndependentLoop) -> bool:
    """Whether `op` repeats rounds that hold independent loops, as tiled suppression does."""
    rounds = (each for each in op.body.block.ops if isinstance(each, scalar.WhileOp))
    return any(isinstance(inner, loop.EachOp) for each in rounds for inner in each.walk())


def _inner_loops(op: IndependentLoop) -> list[Loop]:
    return [each for each in op.body.block.ops if isinstance(each, Loop)]


def shared_row(op: IndependentLoop) -> Dim:
    """The most steps that a team can share in an iteration of `op`. Raises `Unsuitable` if none."""
    if not (inner := _inner_loops(op)):
        raise OtherKind("it has no inner loop for threads to share")
    if not all((isinstance(x, IndependentLoop) or scan_step(x)) and x.expressions for x in inner):
        raise Unsuitable("one of its inner loops must run in order")
    if not (lengths := [dims.product(each.expressions) for each in inner if not each.slots()]):
        raise Unsuitable("its inner loops vary in length")
    return dims.maximum(*lengths)


def team_row(op: IndependentLoop, analysis: Analysis) -> Dim:
    """The `shared_row`. Raises `Unsuitable` too if one thread for each iteration is faster."""
    length, shareable = shared_row(op), _inner_loops(op)
    if dims.surely_le(length, SHORT_ROW - 1):
        raise Unsuitable(f"its inner loops have fewer than {SHORT_ROW} steps")
    if dims.surely_le(dims.product(analysis.resolve(op)), WARP):
        return length
    across = analysis.axes(op)[-1]
    steps = [each.body.block.args[len(each.expressions) - 1] for each in shareable]
    inside = sum(map(analysis.contiguous_accesses, shareable, map(analysis.variable, steps)))
    outside = sum(analysis.contiguous_accesses(each, across) for each in shareable)
    if inside <= outside:
        raise Unsuitable("its outer axis is the contiguous one")
    return length


def vector_width(
    op: IndependentLoop | ContractOp, analysis: Analysis, multiple: Dim, body: Iterable[Operation]
) -> int:
    """How many steps of the last axis fill the widest access of `body`. It divides `multiple`."""
    axes, ops = analysis.axes(op), [inner for each in body for inner in each.walk()]
    if not axes or not has_uniform_loops(op) or any(isinstance(x, loop.AllocOp) for x in ops):
        return 1
    strides = {x: dims.stride(analysis.address(x), axes[-1]) for x in ops if isinstance(x, Access)}
    contiguous = [access for access, stride in strides.items() if stride == 1]
    if len(contiguous) <= sum(stride not in (0, 1) for stride in strides.values()):
        return 1
    width = ALIGNMENT // min(dtype_of(buffer_of(access)).bytes for access in contiguous)
    while width > 1 and multiple % width != 0:
        width //= 2
    return width


def is_steered_by_data(nest: loop.KernelOp) -> bool:
    """Whether what the nest loads may decide an address, or how long a loop runs."""
    axes = {
        axis
        for op in nest.walk()
        if isinstance(op, Op)
        for region in op.regions
        for axis in region.block.args[: len(op.axes_of(region))]
    }
    return any(
        isinstance(op, scalar.WhileOp)
        or (isinstance(op, Op) and not axes.issuperset(op.slots().values()))
        for op in nest.walk()
    )
