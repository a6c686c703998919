"""Recognises a nest that is a matrix product on packed weights, whatever op it came from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import Block, Operation, SSAValue
from xdsl.traits import Pure

from onnxcc.backends.accesses import Analysis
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
    source, weights, guard = factors
    column, inner, extents = axes[-1], analysis.axes(total), total.extents.data
    if total.slots() or len(shape_of(weights.source)) < 3:
        return None

    *matrix, panel, depth, lane = analysis.resolve(weights)
    width, address = shape_of(weights.source)[-1], analysis.address(source)
    guarded: set[Atom] = set() if guard is None else analysis.dependencies(guard)
    if (
        (panel, lane) != (column.dim // width, column.dim % width)
        or depth != dims.linearize([axis.dim for axis in inner], extents)
        or shape_of(weights.source)[-2] != dims.product(extents)
        or not dims.leaves(*matrix).isdisjoint([column, *inner])
        or column in dims.leaves(address) | guarded
    ):
        return None

    run: Dim = 1
    taps = list(extents)
    for axis in reversed(inner):
        if axis in guarded or dims.stride(address, axis) != run:
            break
        run *= taps.pop()
    fixed_taps = [extent for extent in taps if isinstance(extent, int)]
    if len(fixed_taps) < len(taps):
        return None
    batch = [i for i, axis in enumerate(axes[:-1]) if axis in dims.leaves(*matrix)]
    rows = [i for i in range(len(axes) - 1) if i not in batch]
    epilogue = [op for op in ops if op is not total]
    return Contraction(nest, total, source, weights, guard, batch, rows, fixed_taps, run, epilogue)


def _factors(total: scalar.ReduceOp) -> tuple[scalar.LoadOp, scalar.LoadOp, SSAValue | None] | None:
    """The two loads of a sum that does nothing but multiply them, and the first one's guard."""
    product = yielded(total.body)[0].owner
    if not isinstance(product, scalar.ApplyOp):
        return None
    if total.combiner.data != "add" or product.function.data not in ("mul", *DOTS):
        return None
    source, weights = (value.owner for value in product.inputs)
    if isinstance(weights, scalar.CastOp) and dtype_of(weights.input) in NARROW_WEIGHTS:
        weights = weights.input.owner if dtype_of(weights.result) is DType.F32 else weights
    guard = None
    if isinstance(source, scalar.IfOp) and len(source.results) == 1:
        default = yielded(source.otherwise)[0].owner
        if not isinstance(default, scalar.ConstantOp) or default.value.data != 0:
            return None
        guard, source = source.condition, yielded(source.then)[0].owner
    if not (isinstance(source, scalar.LoadOp) and isinstance(weights, scalar.LoadOp)):
        return None
    allowed = scalar.IfOp | scalar.YieldOp
    others = [
        op for op in total.body.walk() if not op.has_trait(Pure) and not isinstance(op, allowed)
    ]
    plain = all(
        isinstance(value.owner, Block) for load in (source, weights) for value in load.variables
    )
    return (source, weights, guard) if plain and others == [source, weights] else None
