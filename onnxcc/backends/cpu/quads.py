"""Multiplies signed bytes four at a time, on targets that have an instruction for it."""

from __future__ import annotations

from xdsl.ir import SSAValue

from onnxcc.backends.cpu.integers import LOOKBACK, as_dot_product, depth_of
from onnxcc.dialects import graph
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import DType

_CENTRES = {DType.I8: 0, DType.U8: 128}


def join_bytes(op: graph.ProductOp) -> Tensor | None:
    """A product of int32 values that fit in a byte -> one of a quarter of the depth.

    The input of a matrix product may lie around any centre c: x @ w = (x - c) @ w + c * sum(w).
    That of a convolution may not, since its padding would not move with it.
    """
    if op.dtype is not DType.I32 or op.term != "mul" or depth_of(op) % 4 != 0 or depth_of(op) == 0:
        return None
    x, weights = Tensor(op.input), Tensor(op.weights)
    input_range, weight_range = _byte_range(op.input, LOOKBACK), _byte_range(op.weights, LOOKBACK)
    if input_range is None or weight_range != (0, ()):
        return None
    if input_range == (0, ()):
        return as_dot_product(op, "dot4", x, weights)
    if not isinstance(op, graph.MatmulOp):
        return None
    middle, zero_points = input_range
    centre = Tensor.literal(middle, op.dtype)
    for zero_point in zero_points:
        centre -= Tensor(zero_point)
    totals = tensors.reduce("add", weights, [weights.rank - 2])
    totals = tensors.reshape(totals, tensors.replaced(weights.shape, -2, 1))
    return as_dot_product(op, "dot4", x - centre, weights) + totals * centre


def _byte_range(value: SSAValue, steps: int) -> tuple[int, tuple[SSAValue, ...]] | None:
    """A number and scalars such that `value - (number - sum(scalars))` surely fits in an int8."""
    op, x = value.owner, Tensor(value)
    if (known := x.known) is not None and known.dtype != object:
        wide = x.dtype.widened.convert(known)
        if wide.min(initial=0) >= -128 and wide.max(initial=0) < 128:
            return 0, ()
    if x.dtype in _CENTRES:
        return _CENTRES[x.dtype], ()
    if not steps or x.dtype is not DType.I32:
        return None
    if isinstance(op, graph.ViewOp | graph.CastOp) and Tensor(op.input).dtype.is_integer:
        return _byte_range(op.input, steps - 1)
    if isinstance(op, graph.ElementwiseOp) and op.function.data == "sub":
        minuend, zero_point = op.inputs
        if not Tensor(zero_point).rank and (found := _byte_range(minuend, steps - 1)):
            return found[0], (*found[1], zero_point)
    return None
