"""Recognises a nest that is a matrix product on packed weights, whatever op it came from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import Block, Operation, SSAValue
from xdsl.traits import Pure

from onnxcc.backends.common.accesses import Analysis, is_direct
from onnxcc.dialects import dims, loop, scalar
from onnxcc.dialects.attributes import dtype_of, shape_of
from onnxcc.dialects.base import yielded
from onnxcc.dialects.dims import Atom, Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.functions import DOTS

NARROW_WEIGHTS = (DType.BF16, DType.F16)
"""The types that panels of float32 weights may be stored in."""


@dataclass(frozen=True)
class Contraction:
    """`total[batch, row, column] = sum(input[batch, row, tap, run] * weights[batch, k, column])`

    `batch` and `rows` are positions among the nest's axes, and the column is its last axis. Of the
    sum's axes, the trailing ones that walk through consecutive inputs make the run, and the others
    the taps. Where `guard` is false, the input counts as zero.

    The weights are a load from panels, or else what the ops of `decoding` compute from such loads,
    of which `weights` is then the first.
    """

    nest: loop.NestOp | loop.EachOp
    total: scalar.ReduceOp
    input: scalar.LoadOp
    weights: scalar.LoadOp
    guard: SSAValue | None
    batch: Sequence[int]
    rows: Sequence[int]
    taps: Sequence[int]
    run: Dim
    epilogue: Sequence[Operation]
    decoding: Sequence[Operation]

    @property
    def term(self) -> str:
        product = yielded(self.total.body)[0].owner
        assert isinstance(product, scalar.ApplyOp)
        return product.function.data

    @property
    def panel_width(self) -> Dim:
        return shape_of(self.weights.source)[-1]


def match_contraction(nest: loop.NestOp | loop.EachOp, analysis: Analysis) -> Contraction | None:
    ops, axes = list(nest.body.block.ops), analysis.axes(nest)
    total = next((op for op in ops if not op.has_trait(Pure)), None)
    if not axes or not isinstance(total, scalar.ReduceOp) or (factors := _factors(total)) is None:
        return None
    source, decoding, guard = factors
    column, inner, extents = axes[-1], analysis.axes(total), total.extents.data
    loads = [op for op in decoding if isinstance(op, scalar.LoadOp)]
    if total.slots() or not loads or any(len(shape_of(load.source)) < 3 for load in loads):
        return None

    weights = loads[0]
    width, address = shape_of(weights.source)[-1], analysis.address(source)
    guarded: set[Atom] = set() if guard is None else analysis.dependencies(guard)
    if column in dims.leaves(address) | guarded:
        return None
    for load in loads:
        *matrix, panel, depth, lane = analysis.resolve(load)
        if (
            (panel, lane) != (column.dim // width, column.dim % width)
            or shape_of(load.source)[-1] != width
            or column in dims.leaves(depth)
            or not dims.leaves(*matrix).isdisjoint([column, *inner])
        ):
            return None
    is_stored = (
        _only_loads(decoding)
        and depth == dims.linearize([axis.dim for axis in inner], extents)
        and shape_of(weights.source)[-2] == dims.product(extents)
    )
    used = {operand for op in decoding for operand in op.operands}

    run: Dim = 1
    taps = list(extents)
    for axis in reversed(inner):
        if axis in guarded or dims.stride(address, axis) != run:
            break
        run *= taps.pop()
    fixed_taps = [extent for extent in taps if isinstance(extent, int)]
    if len(fixed_taps) < len(taps):
        return None
    if is_stored:
        decoding = []
    elif len(inner) > 1 or math.prod(fixed_taps) != 1:
        return None
    batch = [i for i, axis in enumerate(axes[:-1]) if axis.value in used]
    rows = [i for i in range(len(axes) - 1) if i not in batch]
    epilogue = [op for op in ops if op is not total]
    return Contraction(
        nest, total, source, weights, guard, batch, rows, fixed_taps, run, epilogue, decoding
    )


def _only_loads(ops: Sequence[Operation]) -> bool:
    """Whether `ops` are one load, and at most the widening that the micro-kernel does itself."""
    match ops:
        case [scalar.LoadOp(), scalar.CastOp() as cast]:
            return dtype_of(cast.input) in NARROW_WEIGHTS and dtype_of(cast.result) is DType.F32
    return len(ops) == 1


def _expression(value: SSAValue) -> list[Operation]:
    """The ops that compute `value` from loads and axes, each after its operands."""
    op = value.owner
    if isinstance(op, Block):
        return []
    operands = () if isinstance(op, scalar.LoadOp) else op.operands
    return list(dict.fromkeys([*(inner for x in operands for inner in _expression(x)), op]))


def _factors(
    total: scalar.ReduceOp,
) -> tuple[scalar.LoadOp, list[Operation], SSAValue | None] | None:
    """Of a sum that only multiplies: the input's load, the weight's ops, and the input's guard."""
    product = yielded(total.body)[0].owner
    if not isinstance(product, scalar.ApplyOp):
        return None
    if total.combiner.data != "add" or product.function.data not in ("mul", *DOTS):
        return None
    source, decoding = product.inputs[0].owner, _expression(product.inputs[1])
    guard = None
    if isinstance(source, scalar.IfOp) and len(source.results) == 1:
        default = yielded(source.otherwise)[0].owner
        if not isinstance(default, scalar.ConstantOp) or default.value.data != 0:
            return None
        guard, source = source.condition, yielded(source.then)[0].owner
    if not isinstance(source, scalar.LoadOp):
        return None
    loads = [source, *(op for op in decoding if isinstance(op, scalar.LoadOp))]
    if not all(op in loads or op.has_trait(Pure) for op in decoding):
        return None
    allowed = scalar.IfOp | scalar.YieldOp
    others = [
        op for op in total.body.walk() if not op.has_trait(Pure) and not isinstance(op, allowed)
    ]
    plain = all(map(is_direct, loads))
    return (source, decoding, guard) if plain and set(others) == set(loads) else None
