"""Multiplies bytes four at a time, on targets that have an instruction for it."""

from __future__ import annotations

from xdsl.ir import SSAValue

from onnxcc.backends.cpu.integers import LOOKBACK, as_dot_product, depth_of
from onnxcc.dialects import graph
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.functions import LARGEST_UDOT4_WEIGHT

_CENTRES = {DType.I8: 0, DType.U8: 128}


def join_bytes(op: graph.ProductOp) -> Tensor | None:
    """A product of int32 values that fit in a byte -> one of a quarter of the depth."""
    return _in_fours(op, "dot4", 0) if _byte_range(op.weights, LOOKBACK) == (0, ()) else None


def join_unsigned_bytes(op: graph.ProductOp) -> Tensor | None:
    """The same with unsigned inputs, for weights of 7 bits, as quantisers' `reduce_range` gives."""
    weights = Tensor(op.weights).known
    if op.dtype is not DType.I32 or weights is None or weights.dtype == object:
        return None
    is_small = max(weights.max(initial=0), -int(weights.min(initial=0))) <= LARGEST_UDOT4_WEIGHT
    return _in_fours(op, "udot4", _CENTRES[DType.U8]) if is_small else None


def _in_fours(op: graph.ProductOp, term: str, wanted_middle: int) -> Tensor | None:
    """The input may lie around another centre than `term` takes: x @ w = (x - c) @ w + c * sum(w).

    That of a convolution with padding may not, since the padding would not move with it.
    """
    if op.dtype is not DType.I32 or op.term != "mul" or depth_of(op) % 4 != 0 or depth_of(op) == 0:
        return None
    if (input_range := _byte_range(op.input, LOOKBACK)) is None:
        return None
    x, weights, (middle, zero_points) = Tensor(op.input), Tensor(op.weights), input_range
    if (middle, zero_points) == (wanted_middle, ()):
        return as_dot_product(op, term, x, weights)
    if isinstance(op, graph.ConvOp) and not op.is_unpadded:
        return None
    centre = Tensor.literal(middle - wanted_middle, op.dtype)
    for zero_point in zero_points:
        centre -= Tensor(zero_point)
    totals = tensors.reduce("add", weights, [weights.rank - 2])
    totals = tensors.reshape(totals, tensors.replaced(weights.shape, -2, 1))
    return as_dot_product(op, term, x - centre, weights) + totals * centre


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
