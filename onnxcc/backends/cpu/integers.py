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

LOOKBACK = 8
"""How many ops back a value's range is traced, and its computation repeated for each half."""
EPILOGUE_OPS = 32


def pair_small_integers(op: graph.ProductOp) -> Tensor | None:
    """A product of int32 values that fit in 16 bits -> one of half the depth, on pairs of them.

    Element k is paired with element k + depth / 2, so that both halves are read contiguously.
    """
    groups = op.groups.data if isinstance(op, graph.ConvOp) else 1
    depth = shape_of(op.input)[-1] // groups
    if op.dtype is not DType.I32 or op.term != "mul" or depth % 2 != 0 or depth == 0:
        return None
    if any(_magnitude(value, LOOKBACK) >= 2**15 for value in op.operands):
        return None
    taps = shape_of(op.weights)[-2] // depth
    operands = [
        _paired(op.input, -1, groups, depth // 2),
        _paired(op.weights, -2, taps, depth // 2),
    ]
    return tensors.rebuild(op, operands, op.shape, multiplier="dot2")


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


def _paired(value: SSAValue, axis: int, runs: Dim, half: Dim) -> Tensor:
    """`axis` holds `runs` runs of `2 * half` elements. Each becomes a run of `half` pairs."""

    def side(which: int) -> Tensor:
        def take(x: Tensor) -> Tensor:
            split = tensors.reshape(x, tensors.replaced(x.shape, axis, runs, 2, half))
            chosen = tensors.narrow(split, axis - 1, which, 1)
            return tensors.reshape(
                chosen, tensors.replaced(x.shape, axis, dims.product([runs, half]))
            )

        return _viewed(value, take, LOOKBACK)

    return (side(0) & 0xFFFF) | (side(1) << 16)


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
