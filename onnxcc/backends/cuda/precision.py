"""The pass `lower-precision`: rounds the operands of float32 contractions, for the tensor cores.

Nothing else is rounded, so scores, masks, norms and softmaxes keep float32's range. Only a residual
connection adds the rounded value, where the exact one would have to be stored just for it.
"""

from __future__ import annotations

from typing import TypeGuard

import ml_dtypes
import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from onnxcc.backends.cuda.packing import is_tiled
from onnxcc.dialects import graph
from onnxcc.dialects.attributes import dtype_of
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.insertion import building
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import Array, DType
from onnxcc.lowering.fusion.updates import is_computed_from_cache
from onnxcc.rewrites.driver import Patterns
from onnxcc.rewrites.matching import viewed
from onnxcc.rewrites.views import viewed_as

_TYPES = {"float16": DType.F16, "bfloat16": DType.BF16}


def lower_precision(precision: str | None, partition: Operation) -> None:
    if precision is None:
        return
    half, block = _TYPES[precision], partition.regions[0].block
    copies: dict[SSAValue, Tensor] = {}

    def rounded(operand: SSAValue) -> Tensor:
        source = viewed(operand)
        if isinstance(op := source.owner, graph.DequantizeOp) or _is_widened(source, half):
            return Tensor(operand)
        if isinstance(op, graph.UpdateOp) or is_computed_from_cache(operand):
            return Tensor(operand).cast(half).widen()  # only the rows in use, as they are read
        if Tensor(source).weights is not None:
            weights = tensors.folded(Tensor(source).cast(half))  # `keep-halves` stores them so
            return viewed_as(operand, tensors.folded(weights.widen()))
        if source not in copies:
            with building(block, before=op.next_op if _is_in(op, block) else block.first_op):
                copies[source] = Tensor(source).cast(half).widen()
        return viewed_as(operand, copies[source])

    def round_operands(op: graph.ContractionOp) -> Tensor | None:
        if op.dtype is not DType.F32 or op.halves is not None or not is_tiled(op):
            return None
        if not all(_has_range_for(half, viewed(operand)) for operand in op.operands):
            return None
        return tensors.rebuild(op, [*map(rounded, op.operands)], op.shape, halves=half.spelling)

    Patterns([round_operands], once=True).apply(partition)
    for source, copy in copies.items():
        _share_with_residuals(source, copy, block)


def _is_in(op: Operation | Block, block: Block) -> TypeGuard[Operation]:
    return isinstance(op, graph.TensorOp) and op.parent is block


def _is_widened(value: SSAValue, half: DType) -> bool:
    return isinstance(op := value.owner, graph.CastOp) and dtype_of(op.input) is half


def _share_with_residuals(source: SSAValue, copy: Tensor, block: Block) -> None:
    widening = copy.value.owner
    if not _is_in(source.owner, block) or not isinstance(widening, graph.CastOp):
        return
    others = {use.operation for use in source.uses} - {widening.input.owner}
    if all(isinstance(x, graph.ElementwiseOp) and x.function.data == "add" for x in others):
        source.replace_uses_with_if(copy.value, lambda use: use.operation in others)


def _has_range_for(half: DType, source: SSAValue) -> bool:
    """Whether constant weights would neither overflow nor vanish. Others are not known."""
    info, codes = ml_dtypes.finfo(half.numpy), 1
    if isinstance(op := source.owner, graph.DequantizeOp):
        source, codes = viewed(op.scales), 2**op.bits.data
    limits = float(info.smallest_normal) / codes, float(info.max) / codes
    return (weights := Tensor(source).weights) is None or weights.ask(_peak_within, *limits)


def _peak_within(values: Array, low: float, high: float) -> bool:
    """Whether the largest finite magnitude is 0, or else lies between `low` and `high`."""
    magnitudes = np.abs(values.astype(np.float32, copy=False))
    peak = float(magnitudes.max(initial=0, where=np.isfinite(magnitudes)))
    return peak == 0 or low <= peak <= high
