"""How the GEMM schedules reach a contraction's operands: rows in place, and weights in panels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue
from xdsl.traits import Pure

from onnxcc.backends.common.accesses import Analysis, is_direct, steps, unguarded
from onnxcc.backends.cpu.tiles import Tile
from onnxcc.backends.targets.matrix_instructions import CPU_INSTRUCTIONS
from onnxcc.backends.targets.processors import Target
from onnxcc.dialects import dims, graph, scalar
from onnxcc.dialects.attributes import dtype_of, shape_of
from onnxcc.dialects.base import yielded
from onnxcc.dialects.dims import Atom, Dim, Variable
from onnxcc.dialects.dtypes import F16_AND_BF16, DType
from onnxcc.dialects.structured import ContractOp
from onnxcc.lowering.provider import Unsuitable


@dataclass(frozen=True)
class GemmOperands:
    """The trailing k axes that walk through consecutive elements of the lhs make the `run`.

    The other k axes are the `taps`, each with an address of its own.
    """

    op: ContractOp
    input: scalar.LoadOp
    guard: SSAValue | None
    """Where it is false, the lhs is zero."""
    taps: Sequence[int]
    run: Dim
    weights: scalar.LoadOp
    """The first load of the rhs."""
    is_dequantized: bool
    """Whether the rhs is computed from what the panels hold, as from codes and scales."""
    interleave: int
    """How many consecutive words of a column lie side by side in a panel. See `graph.PackOp`."""

    @staticmethod
    def of(op: ContractOp, analysis: Analysis) -> GemmOperands:
        """Raises `Unsuitable` if the micro-kernel cannot read them."""
        summed = [analysis.iterators[op][axis] for axis in op.axes("k")]
        source, guard = _lhs_load(op)
        k = dims.linearize([axis.dim for axis in summed], op.sizes("k"))
        loads, interleave = _rhs_loads(op, summed, k, analysis)
        guarded: set[Atom] = set() if guard is None else analysis.dependencies(guard)
        run: Dim = 1
        taps = list(op.sizes("k"))
        for axis in reversed(summed):
            if axis in guarded or dims.stride(analysis.address(source), axis) != run:
                break
            run *= taps.pop()
        fixed_taps = [extent for extent in taps if isinstance(extent, int)]
        if len(fixed_taps) < len(taps):
            raise Unsuitable("the lhs is not contiguous along a k axis of unknown size")
        is_stored = (
            _only_loads(steps(op.rhs))
            and analysis.resolve(loads[0])[-2] == k // interleave
            and shape_of(loads[0].source)[-2] * interleave == dims.product(op.sizes("k"))
        )
        if not is_stored and (len(summed) > 1 or math.prod(fixed_taps) != 1):
            raise Unsuitable("the rhs is computed, and there is more than one run along k")
        return GemmOperands(op, source, guard, fixed_taps, run, loads[0], not is_stored, interleave)

    @staticmethod
    def plain(op: ContractOp, analysis: Analysis) -> GemmOperands | None:
        """The operands of a matmul of floats whose rhs is stored in any layout, if it is one."""
        lhs, rhs = steps(op.lhs), steps(op.rhs)
        if not op.dtype.is_float or len(op.axes("k")) > 1 or op.sizes("n") == (1,):
            return None
        if len(lhs) != 1 or not _only_loads(rhs):
            return None
        source, weights, [k] = lhs[0], rhs[0], op.sizes("k")
        if not (isinstance(source, scalar.LoadOp) and isinstance(weights, scalar.LoadOp)):
            return None
        if k != 1 and dims.stride(analysis.address(source), analysis.iterators[op][-1]) != 1:
            return None
        return GemmOperands(op, source, None, (), k, weights, False, 1)

    def tiles(self, target: Target) -> list[Tile]:
        """The register tiles that can multiply these operands, the best first."""
        dtype, term = self.op.dtype, self.op.term.data
        if self.panel_width != (width := target.panel_columns(dtype)):
            raise Unsuitable(f"the rhs is not packed in panels of {width} columns")
        # A computed rhs comes one word at a time.
        stored, k = (dtype, 1) if self.is_dequantized else (dtype_of(self.weights.result), self.run)
        if not (tiles := Tile.choices(target, dtype, stored, term, k, self.interleave)):
            raise Unsuitable(f"no instruction takes the rhs interleaved by {self.interleave}")
        return tiles

    @property
    def rows(self) -> Dim:
        return dims.product(self.op.sizes("m"))

    @property
    def epilogue(self) -> list[Operation]:
        return steps(self.op.epilogue)

    @property
    def panel_width(self) -> Dim:
        return shape_of(self.weights.source)[-1] // self.interleave


def _lhs_load(op: ContractOp) -> tuple[scalar.LoadOp, SSAValue | None]:
    value, guard = unguarded(yielded(op.lhs)[0])
    structure = scalar.IfOp | scalar.YieldOp
    effects = [x for x in op.lhs.walk() if not x.has_trait(Pure) and not isinstance(x, structure)]
    load = value.owner
    if not isinstance(load, scalar.LoadOp) or effects != [load] or not is_direct(load):
        raise Unsuitable("the lhs is computed, not read from memory")
    return load, guard


def _rhs_loads(
    op: ContractOp, summed: Sequence[Variable], k: Dim, analysis: Analysis
) -> tuple[list[scalar.LoadOp], int]:
    """The loads from panels, and by how much those are interleaved."""
    if op.sizes("n") == (1,):
        raise Unsuitable("n is 1")
    effects = [each for each in steps(op.rhs) if not each.has_trait(Pure)]
    loads = [each for each in effects if isinstance(each, scalar.LoadOp) and is_direct(each)]
    column = analysis.axes(op)[-1]

    def reads_panels(load: scalar.LoadOp, interleave: int) -> bool:
        if len(index := analysis.resolve(load)) < 3:
            return False
        (*matrix, panel, row, lane), length = index, shape_of(loads[0].source)[-1]
        return (
            length % interleave == 0
            and (panel, lane) == graph.panel_index(k, column.dim, length, interleave)[::2]
            and shape_of(load.source)[-1] == length
            and column not in dims.leaves(row)
            and dims.leaves(*matrix).isdisjoint([column, *summed])
        )

    for interleave in sorted({each.k_words for each in CPU_INSTRUCTIONS}):
        if loads and loads == effects and all(reads_panels(x, interleave) for x in loads):
            return loads, interleave
    raise Unsuitable(f"the rhs, of {op.dtype}, is not packed in panels")


def _only_loads(ops: Sequence[Operation]) -> bool:
    """Whether `ops` are one load, and at most the widening that the micro-kernel does itself."""
    match ops:
        case [scalar.LoadOp(), scalar.CastOp() as cast]:
            return dtype_of(cast.input) in F16_AND_BF16 and dtype_of(cast.result) is DType.F32
    return len(ops) == 1
