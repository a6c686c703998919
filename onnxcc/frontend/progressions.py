"""Sums and maxima of tensors that follow from sizes alone, such as a mask of ones or a range."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import BlockArgument, SSAValue

from onnxcc.dialects import dims, graph, program
from onnxcc.dialects.attributes import dtype_of, shape_of
from onnxcc.dialects.base import yielded
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dims import Dim, Shape, Variable
from onnxcc.dialects.dtypes import DType

MAX_DEPTH = 8


def closed_form(operator: str, x: Tensor, axes: Sequence[int]) -> Tensor | None:
    """The sum of equal elements, or the maximum of rising ones, as a size."""
    shape = graph.reduced_shape(x.shape, axes)
    index = [Variable(None, size) for size in x.shape]
    if x.dtype is DType.BOOL or set(shape) != {1} or not dims.symbols(*x.shape):
        return None
    if (element := _formula(x.value, tuple(each.dim for each in index), MAX_DEPTH)) is None:
        return None
    steps = {dims.stride(element, each) for each in index}
    if operator == "ReduceSum" and steps == {0}:
        return tensors.sizes([element * x.size], (1,) * x.rank, x.dtype)
    if operator == "ReduceMax" and steps <= {0, 1} and dims.surely_le(1, x.size):
        last = dims.substitute(element, {i: n - 1 for i, n in zip(index, x.shape, strict=True)})
        return tensors.sizes([last], (1,) * x.rank, x.dtype)
    return None


def _formula(value: SSAValue, index: Shape, depth: int) -> Dim | None:
    """An element as a polynomial. As in constant folding, sizes are taken to fit in 32 bits."""
    if not depth or dtype_of(value) not in (DType.I64, DType.I32):
        return None
    match op := value.owner:
        case program.ConstantOp() if (number := Tensor(value).splat) in (0, 1):
            return int(number)
        case graph.SizesOp() if len(op.values.data) == 1:
            [size] = op.values.data
            return size if 0 <= dims.bounds(size)[0] <= dims.MAX_SIZE else None
        case graph.ComputeOp() if isinstance(axis := yielded(op.body)[0], BlockArgument):
            return index[axis.index] if len(op.body.block.ops) == 1 else None
        case graph.ViewOp():
            return _formula(op.input, op.source_index(index), depth - 1)
        case graph.CastOp():
            return _formula(op.input, index, depth - 1)
        case graph.ElementwiseOp() if op.function.data in ("add", "mul"):
            a, b = (_formula(x, index if shape_of(x) else (), depth - 1) for x in op.inputs)
            if a is not None and b is not None:
                return a + b if op.function.data == "add" else a * b
    return None
