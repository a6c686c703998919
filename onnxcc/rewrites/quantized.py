"""Turns the contractions of a QDQ model into integer GEMMs.

Such a model dequantises both operands of a contraction. Scales that are constant along K can be
applied to the accumulator instead. This must run before folding turns the weights into floats.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from onnxcc.dialects import dims, graph
from onnxcc.dialects.attributes import dtype_of, shape_of
from onnxcc.dialects.base import dims_in
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import Array, DType
from onnxcc.dialects.evaluator.ops import evaluate_op
from onnxcc.dialects.evaluator.state import State
from onnxcc.rewrites.attention import attention_matmuls
from onnxcc.rewrites.driver import Patterns
from onnxcc.rewrites.matching import arguments

SCALES = 2.0**-40, 2.0**40
"""The range of scales in which no order of multiplication overflows or underflows."""


def use_integer_contractions(
    module: ModuleOp, prefers_floats: Callable[[graph.ContractionOp], bool]
) -> None:
    fused = attention_matmuls(module)  # as floats, these need no memory for their scores

    def where_faster(op: graph.ContractionOp) -> Tensor | None:
        stays = op.dtype is not DType.F32 or op in fused or prefers_floats(op)
        return None if stays else _multiply_codes(op)

    Patterns([where_faster], once=True).apply(module)


@dataclass(frozen=True)
class _Dequantized:
    """`views((codes - zero_point) * scale)`"""

    codes: Tensor
    zero_point: Tensor
    views: Sequence[graph.ViewOp]
    scales: Array
    """One scale for all elements, or one for each element of the last view."""
    magnitude: int
    """A bound on `abs(codes - zero_point)`."""

    def centered(self) -> Tensor:
        x = self.codes.cast(DType.I32) - self.zero_point.cast(DType.I32)
        for view in self.views:
            x = tensors.rebuild(view, [x], view.shape, dtype=DType.I32)
        return x


def _multiply_codes(op: graph.ContractionOp) -> Tensor | None:
    """(a * s) @ (b * t) -> (a @ b) * (s * t), where a and b are 8-bit values less zero points."""
    x, weights = _dequantized(op.input), _dequantized(op.weights)
    if x is None or weights is None or x.scales.ndim:
        return None
    k = dims.bounds(shape_of(op.weights)[-2])[1]
    if k * x.magnitude * weights.magnitude >= 2**31:
        return None
    columns = weights.scales[..., :1, :] if weights.scales.ndim else weights.scales
    if not (weights.scales == columns).all():
        return None
    total = tensors.rebuild(op, [x.centered(), weights.centered()], op.shape, dtype=DType.I32)
    return total.cast(DType.F32) * tensors.constant(x.scales * columns, DType.F32)


def is_dequantized(value: SSAValue) -> bool:
    """Whether `value` is 8-bit codes, less a constant zero point and times a constant scale."""
    return _dequantized(value) is not None


def _dequantized(value: SSAValue) -> _Dequantized | None:
    views: list[graph.ViewOp] = []
    while isinstance(value.owner, graph.ViewOp):
        views.insert(0, value.owner)
        value = value.owner.input
    if not (factors := arguments(value, "mul")) or not (terms := arguments(factors[0], "sub")):
        return None
    cast = terms[0].owner
    if not isinstance(cast, graph.CastOp) or dtype_of(cast.input) not in (DType.U8, DType.I8):
        return None
    zero_points, scales = _known(terms[1]), _known(factors[1], views)
    if zero_points is None or scales is None or 0 in (zero_points.size, scales.size):
        return None
    low, high = dtype_of(cast.input).limits
    if not np.array_equal(zero_points, np.rint(zero_points).clip(low, high)):
        return None
    if not SCALES[0] <= np.abs(scales).min() <= np.abs(scales).max() <= SCALES[1]:
        return None
    magnitude = int(max(high - zero_points.min(), zero_points.max() - low))
    return _Dequantized(Tensor(cast.input), Tensor(terms[1]), views, scales, magnitude)


def _known(value: SSAValue, views: Sequence[graph.TensorOp] = ()) -> Array | None:
    """The value of a constant, through its casts and then `views`. A splat has rank 0."""
    steps = list(views)
    while isinstance(value.owner, graph.ViewOp | graph.CastOp):
        steps.insert(0, value.owner)
        value = value.owner.input
    if (array := Tensor(value).known) is None or array.dtype == object:
        return None
    array = array.reshape(()) if array.size == 1 else array
    state = State()
    for step in steps:
        if not array.ndim:
            array = step.dtype.convert(array)
        elif dims.symbols(*dims_in(step)):
            return None
        else:
            state.values = {step.operands[0]: array}
            array = evaluate_op(step, state)
    return array
