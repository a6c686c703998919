"""Multiplies small integers two at a time, as every x86 can without saturating."""

from __future__ import annotations

from collections.abc import Callable

from xdsl.ir import SSAValue

from onnxcc.dialects import dims, graph
from onnxcc.dialects.attributes import dtype_of, shape_of
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.functions import DOTS

LOOKBACK = 8
"""How many ops back a value's range is traced, and its computation repeated for each half."""
EPILOGUE_OPS = 32


def pair_small_integers(op: graph.ProductOp) -> Tensor | None:
    """A product of int32 values that fit in 16 bits -> one of half the depth, on pairs."""
    depth = depth_of(op)
    if op.dtype is not DType.I32 or op.term != "mul" or depth % 2 != 0 or depth == 0:
        return None
    if any(_magnitude(value, LOOKBACK) >= 2**15 for value in op.operands):
        return None
    return as_dot_product(op, "dot2", Tensor(op.input), Tensor(op.weights))


def depth_of(op: graph.ProductOp) -> Dim:
    """How many consecutive inputs a sum takes."""
    return shape_of(op.input)[-1] // (op.groups.data if isinstance(op, graph.ConvOp) else 1)


def as_dot_product(op: graph.ProductOp, term: str, x: Tensor, weights: Tensor) -> Tensor:
    """`op` on these operands, with as many of their elements in each int32 as `term` multiplies."""
    count, depth = DOTS[term], depth_of(op)
    groups = op.groups.data if isinstance(op, graph.ConvOp) else 1
    operands = [
        _joined(x.value, -1, groups, count, depth // count),
        _joined(weights.value, -2, weights.shape[-2] // depth, count, depth // count),
    ]
    return tensors.rebuild(op, operands, op.shape, multiplier=term)


def _magnitude(value: SSAValue, steps: int) -> int:
    """A bound on the absolute value of an integer tensor's elements."""
    op, dtype = value.owner, dtype_of(value)
    bound = int(max(map(abs, dtype.limits)))
    if (known := Tensor(value).known) is not None and known.dtype != object:
        wide = dtype.widened.convert(known)
        return max(int(wide.max(initial=0)), -int(wide.min(initial=0)))
    if not steps or dtype.is_unsigned:
        return bound
    if isinstance(op, graph.ViewOp | graph.CastOp) and not dtype_of(op.input).is_float:
        return min(bound, _magnitude(op.input, steps - 1))
    if isinstance(op, graph.ElementwiseOp) and op.function.data in ("add", "sub"):
        return min(bound, sum(_magnitude(operand, steps - 1) for operand in op.inputs))
    return bound


def _joined(value: SSAValue, axis: int, runs: Dim, count: int, length: Dim) -> Tensor:
    """`axis` holds `runs` runs of `count * length` elements. Each becomes `length` words.

    A word takes elements that lie `length` apart, so that each of its parts is read contiguously.
    """
    bits = 32 // count

    def part(which: int) -> Tensor:
        def take(x: Tensor) -> Tensor:
            split = tensors.reshape(x, tensors.replaced(x.shape, axis, runs, count, length))
            chosen = tensors.narrow(split, axis - 1, which, 1)
            return tensors.reshape(
                chosen, tensors.replaced(x.shape, axis, dims.product([runs, length]))
            )

        return _viewed(value, take, LOOKBACK)

    word = part(count - 1)
    for which in reversed(range(count - 1)):
        word = (word << bits) | (part(which) & ((1 << bits) - 1))
    return word


def _is_epilogue(value: SSAValue, steps: int) -> bool:
    """Whether the kernel of a product can go on to compute `value`."""
    op = value.owner
    if steps and isinstance(op, graph.ElementwiseOp | graph.CastOp | graph.BijectionOp):
        return any(x.has_one_use() and _is_epilogue(x, steps - 1) for x in op.operands)
    return isinstance(op, graph.ProductOp)


def _viewed(value: SSAValue, view: Callable[[Tensor], Tensor], steps: int) -> Tensor:
    """`view` of a value, taken before the elementwise ops that only it needs, so that they fuse."""
    op = value.owner
    if not shape_of(value):
        return Tensor(value)
    if not (steps and isinstance(op, graph.ElementwiseOp | graph.CastOp)):
        return view(Tensor(value))
    # Widening is repeated for each user, so that what is stored stays narrow.
    if op.dtype is not DType.I32 and (not value.has_one_use() or _is_epilogue(value, EPILOGUE_OPS)):
        return view(Tensor(value))
    operands = [_viewed(operand, view, steps - 1) for operand in op.operands]
    return tensors.rebuild(op, operands, max((x.shape for x in operands), key=len))
