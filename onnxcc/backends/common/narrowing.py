"""Stores weights in 16 bits where that holds them exactly.

A model trained in 16 bits is often exported in 32, which only doubles what a run has to read.
"""

from __future__ import annotations

from onnxcc.backends.targets.processors import Target
from onnxcc.dialects import graph
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import DType
from onnxcc.rewrites.driver import Pattern

FEWEST_ELEMENTS = 1 << 14
"""Weights with fewer elements stay in the cache anyway, and are not narrowed."""


def narrowing_patterns(target: Target) -> list[Pattern]:
    types = (DType.BF16, DType.F16) if target.converts_float16 else (DType.BF16,)

    def narrowed(weights: Tensor) -> Tensor | None:
        values = weights.weights
        if values is None or weights.dtype is not DType.F32 or values.size < FEWEST_ELEMENTS:
            return None
        return next((tensors.folded(weights.cast(x)) for x in types if values.all(x.holds)), None)

    def narrow_panels(op: graph.UnpackOp) -> Tensor | None:
        panels = narrowed(Tensor(op.input))
        return None if panels is None else tensors.rebuild(op, [panels], op.shape)

    def narrow_table(op: graph.GatherOp) -> Tensor | None:
        if not op.input.has_one_use() or (table := narrowed(Tensor(op.input))) is None:
            return None
        return tensors.gather(table, Tensor(op.positions), op.axis.data).cast(op.dtype)

    return [narrow_panels, narrow_table]
