"""Builds `graph` ops. Each function works out the result's shape, and checks what it must.

Small results that follow from constants and sizes are worked out at once, and never become ops.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from xdsl.ir import SSAValue
from xdsl.utils.exceptions import VerifyException

from onnxcc.dialects import dims, graph, program, scalar
from onnxcc.dialects.attributes import Bare, TensorType, tensor_type
from onnxcc.dialects.builders import scalars
from onnxcc.dialects.builders.arithmetic import Literal, Operand
from onnxcc.dialects.builders.insertion import (
    emit,
    emit_located,
    fresh_symbol,
)
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.builders.shapes import (
    as_size,
    broadcast_shapes,
    never_stretches,
    require,
    same_size,
)
from onnxcc.dialects.dims import Dim, Poly, Shape
from onnxcc.dialects.dtypes import F16_AND_BF16, Array, DType, Number
from onnxcc.dialects.evaluator import folding
from onnxcc.dialects.weights import Weights
from onnxcc.errors import CompileError

MAX_RANK = 32
EAGER_ELEMENTS = 256
"""Results of up to this many elements are folded when built. `canonicalize` folds larger ones."""


class Tensor(Operand):
    def __init__(self, value: SSAValue) -> None:
        self.value = value
        self.dtype, self.shape = tensor_type(value).data

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def weights(self) -> Weights | None:
        """The values of a constant. Unlike `known`, this does not tie the code to them."""
        return folding.constant(self.value)

    @property
    def is_known(self) -> bool:
        """Whether this is a constant, even one whose values are elided, or a tensor of sizes."""
        return isinstance(self.value.owner, program.ConstantOp | graph.SizesOp)

    @property
    def known(self) -> Array | None:
        """The elements, if the compiler has them: numbers, or `Dim`s in an object array."""
        return folding.known(self.value)

    @property
    def splat(self) -> Number | None:
        """The value of all elements, if this is a constant of one element or a view of one."""
        source = self.value
        while isinstance(source.owner, graph.ViewOp):
            source = source.owner.input
        if (weights := folding.constant(source)) is None or weights.size != 1:
            return None
        return self.dtype.number(weights.array.reshape(()))

    def __getitem__(self, index: Dim | Sequence[Dim]) -> Scalar:
        """An element, inside the body of `compute`."""
        return scalars.load(self.value, index if isinstance(index, Sequence) else [index])

    @classmethod
    def literal(cls, value: Literal, dtype: DType) -> Tensor:
        return sizes([value], ()).cast(dtype) if isinstance(value, Poly) else constant(value, dtype)

    @classmethod
    def _apply(cls, function: str, operands: Sequence[Tensor], dtype: DType) -> Tensor:
        shape = broadcast_shapes(*(operand.shape for operand in operands))
        inputs = [broadcast_to(x, shape) if x.rank else x for x in operands]
        return build(graph.ElementwiseOp, inputs, dtype, shape, function=function)

    def cast(self, dtype: DType) -> Tensor:
        return self if dtype is self.dtype else build(graph.CastOp, [self], dtype, self.shape)

    def strict_cast(self, dtype: DType) -> Tensor:
        if {self.dtype, dtype} in ({DType.F16, DType.F32}, {DType.BF16, DType.F32}):
            return build(graph.CastOp, [self], dtype, self.shape, strict=1)
        return self.cast(dtype)


def build(
    op_type: type[graph.TensorOp],
    operands: Sequence[Tensor],
    dtype: DType,
    shape: Sequence[Dim],
    **properties: Any,
) -> Tensor:
    if len(shape) > MAX_RANK:
        raise CompileError(f"a tensor has rank {len(shape)}, and the limit is {MAX_RANK}")
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise CompileError(f"the shape {list(shape)} has a negative size")
    op = op_type.of([x.value for x in operands], [TensorType.of(dtype, shape)], **properties)
    try:
        op.check_meaning()
    except VerifyException as error:
        raise CompileError(str(error)) from None
    if (folded := folding.fold(op, EAGER_ELEMENTS)) is None:
        return Tensor(emit_located(op).result)
    op.erase()
    return from_known(folded, dtype)


def rebuild(
    op: graph.TensorOp,
    operands: Sequence[Tensor],
    shape: Sequence[Dim],
    dtype: DType | None = None,
    **changes: Any,
) -> Tensor:
    """An op like `op`, on other operands and with some properties changed."""
    properties = {
        key: value.data for key, value in op.properties.items() if isinstance(value, Bare)
    }
    return build(type(op), operands, dtype or op.dtype, shape, **properties | changes)


def from_known(values: Weights | Array, dtype: DType) -> Tensor:
    """The inverse of `Tensor.known`."""
    if isinstance(values, Weights):
        return holding(values)
    if values.dtype == object:
        return sizes(list(values.flat), values.shape, dtype)
    return constant(values, dtype)


def constant(values: Any, dtype: DType | None = None) -> Tensor:
    return holding(Weights(np.asarray(values) if dtype is None else dtype.convert(values)))


def holding(weights: Weights) -> Tensor:
    type_ = TensorType.of(DType.of(weights.dtype), weights.shape)
    return Tensor(emit(program.ConstantOp.of((), [type_], value=weights)).result)


def folded(x: Tensor) -> Tensor:
    """The constant that `x` is, however large. Its op must have constants for operands."""
    if not isinstance(op := x.value.owner, graph.TensorOp):
        return x
    values = folding.fold(op, sys.maxsize)
    assert values is not None and op.parent is not None
    op.parent.erase_op(op)
    return from_known(values, x.dtype)


def sizes(
    values: Sequence[Dim], shape: Sequence[int] | None = None, dtype: DType = DType.I64
) -> Tensor:
    """A tensor that holds sizes: a vector, unless `shape` says otherwise."""
    shape = (len(values),) if shape is None else shape
    if not any(isinstance(value, Poly) for value in values):
        wrapped = np.array([int(str(value)) % 2**64 for value in values], np.uint64)
        return constant(wrapped.view(np.int64).reshape(shape), dtype)
    op = graph.SizesOp.of((), [TensorType.of(dtype, shape)], values=tuple(values))
    return Tensor(emit_located(op).result)


def full(shape: Sequence[Dim], value: Literal, dtype: DType) -> Tensor:
    return broadcast_to(Tensor.literal(value, dtype), shape)


def iota(count: Dim) -> Tensor:
    return compute([count], scalars.integer)


# Sizes from tensors


def bind(value: Tensor, signed: bool = True) -> Dim:
    """The one element of an integer tensor as a `Dim`. Unless `signed`, it must be a size."""
    value = reshape(value, ()).cast(DType.I64)
    if (known := value.known) is not None:
        element: Dim = known.item()
        if not signed:
            return as_size(element)
        if len(str(element)) < dims.LONGEST_SIZE:
            return element
    symbol = fresh_symbol("v" if signed else "n", signed)
    emit_located(program.BindOp.of([value.value], symbol=symbol))
    return symbol


def as_dims(x: Tensor, signed: bool = True) -> Shape:
    """The elements of a small integer tensor, in row-major order."""
    if not isinstance(count := x.size, int):
        raise CompileError(f"the number of values, {count}, must be known at compile time")
    if signed and x.dtype is DType.I64 and (known := x.known) is not None:
        elements: Shape = tuple(known.ravel().tolist())
        if all(len(str(element)) < dims.LONGEST_SIZE for element in elements):
            return elements
    flat = reshape(x, [count])
    return tuple(bind(narrow(flat, 0, position, 1), signed) for position in range(count))


# Views


def reshape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    if tuple(shape) == x.shape:
        return x
    source, wanted = (", ".join(["{}"] * len(each)) for each in (x.shape, shape))
    message = f"cannot reshape [{source}] into [{wanted}]"
    require(dims.eq(x.size, dims.product(shape)), message, *x.shape, *shape)
    return build(graph.ReshapeOp, [x], x.dtype, shape)


def unsqueeze(x: Tensor, *axes: int) -> Tensor:
    """Insert axes of size 1, at these places of the result."""
    rest = iter(x.shape)
    return reshape(x, [1 if axis in axes else next(rest) for axis in range(x.rank + len(axes))])


def squeeze(x: Tensor, *axes: int) -> Tensor:
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def to_rank(x: Tensor, rank: int) -> Tensor:
    """`x` with leading axes of size 1."""
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def transpose(x: Tensor, perm: Sequence[int]) -> Tensor:
    if sorted(perm) != list(range(x.rank)):
        raise CompileError(f"{list(perm)} is not a permutation of {x.rank} axes")
    if list(perm) == sorted(perm):
        return x
    return build(graph.TransposeOp, [x], x.dtype, [x.shape[i] for i in perm], perm=tuple(perm))


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    perm = [axis for axis in range(x.rank) if axis != source % x.rank]
    perm.insert(destination % x.rank, source % x.rank)
    return transpose(x, perm)


def broadcast_to(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    if x.rank > len(shape):
        raise CompileError(f"cannot broadcast shape {list(x.shape)} to {list(shape)}")
    source = list(x.shape)
    for axis, (size, wanted) in enumerate(zip(x.shape, shape[len(shape) - x.rank :], strict=True)):
        if size not in (1, wanted):
            fits = dims.eq(size, wanted)
            if never_stretches(size, wanted):
                source[axis] = wanted
            else:
                fits = dims.maximum(fits, dims.eq(size, 1))
            require(fits, "cannot broadcast sizes {} and {}", size, wanted)
    x = strided(x, [0] * x.rank, source)
    return x if x.shape == tuple(shape) else build(graph.BroadcastOp, [x], x.dtype, shape)


def with_shape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """Require `x` to have `shape`, and respell its sizes as in `shape`."""
    if x.rank != len(shape):
        raise CompileError(f"the shape {list(x.shape)} must be {list(shape)}")
    for size, wanted in zip(x.shape, shape, strict=True):
        require(dims.eq(size, wanted), "a size of {} must be {}", size, wanted)
    return strided(x, [0] * x.rank, shape)


def strided(
    x: Tensor, starts: Sequence[Dim], shape: Sequence[Dim], steps: Sequence[Dim] | None = None
) -> Tensor:
    """A slice. The caller makes sure that it lies inside `x`."""
    starts, steps = tuple(starts), (1,) * x.rank if steps is None else tuple(steps)
    if (starts, tuple(shape), steps) == ((0,) * x.rank, x.shape, (1,) * x.rank):
        return x
    return build(graph.SliceOp, [x], x.dtype, shape, starts=starts, steps=steps)


def narrow(x: Tensor, axis: int, start: Dim, count: Dim, step: Dim = 1) -> Tensor:
    """A slice along one axis. The caller makes sure that it lies inside `x`."""
    zeros, ones = (0,) * x.rank, (1,) * x.rank
    shape = replaced(x.shape, axis, count)
    return strided(x, replaced(zeros, axis, start), shape, replaced(ones, axis, step))


def entry(x: Tensor, position: Dim) -> Tensor:
    """NumPy's `x[position]`. The caller makes sure that it lies inside `x`."""
    return squeeze(narrow(x, 0, position, 1), 0)


def replaced(values: Sequence[Dim], axis: int, *new: Dim) -> Shape:
    """A shape or an index, with `new` in the place of one axis."""
    axis %= len(values)
    return *values[:axis], *new, *values[axis + 1 :]


# Ops that move or combine elements


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    first, common = parts[0], list(parts[0].shape)
    for part in parts[1:]:
        if (part.dtype, part.rank) != (first.dtype, first.rank):
            raise CompileError(f"cannot join {_outline(first)} and {_outline(part)}")
        for other in set(range(first.rank)) - {axis}:
            common[other] = same_size(common[other], part.shape[other])
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    parts = [strided(x, [0] * x.rank, replaced(common, axis, x.shape[axis])) for x in parts]
    if len(parts) == 1:
        return parts[0]
    shape = replaced(common, axis, sum(part.shape[axis] for part in parts))
    return build(graph.ConcatOp, parts, first.dtype, shape, axis=axis)


def _outline(x: Tensor) -> str:
    return f"{x.dtype}{list(x.shape)}"


def gather(x: Tensor, positions: Tensor, axis: int = 0) -> Tensor:
    if not positions.dtype.is_integer:
        raise CompileError(f"indices must be integers, not {positions.dtype}")
    shape = replaced(x.shape, axis, *positions.shape)
    return build(graph.GatherOp, [x, positions], x.dtype, shape, axis=axis)


def look_up(table: Tensor, ids: Tensor) -> Tensor:
    """The rows of `table` for token ids or positions. Unlike in `gather`, none may be negative."""
    if not ids.dtype.is_integer:
        raise CompileError(f"indices must be integers, not {ids.dtype}")

    def checked(*index: Dim) -> Scalar:
        return scalars.integer(scalars.checked_index(ids[index], table.shape[0], from_end=False))

    return gather(table, compute(ids.shape, checked))


def compute(shape: Sequence[Dim], element: Callable[..., Scalar]) -> Tensor:
    """The tensor whose elements are `element(*index)`, a function that builds scalar code."""
    with scalars.axes(shape, sealed=True) as (block, index):
        result = element(*index)
        emit(scalar.YieldOp.of([result.value]))
    return build(graph.ComputeOp, (), result.dtype, shape, blocks=[block], extents=tuple(shape))


def reduce(combiner: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Combine by "add", "mul", "min" or "max". The axes stay, with size 1."""
    axes = tuple(sorted({axis for axis in axes if x.shape[axis] != 1}))
    if not axes:
        return x
    wide, shape = x.widen(), graph.reduced_shape(x.shape, axes)
    total = build(graph.ReduceOp, [wide], wide.dtype, shape, combiner=combiner, axes=axes)
    return total.cast(x.dtype)


def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    count = dims.product(x.shape[axis] for axis in set(axes))
    return (reduce("add", x.widen(), axes) / count).cast(x.dtype)


def _widened(op_type: type[graph.TensorOp], x: Tensor, **properties: Any) -> Tensor:
    wide = x.widen()
    return build(op_type, [wide], wide.dtype, x.shape, **properties).cast(x.dtype)


def _floats(x: Tensor) -> Tensor:
    if not x.dtype.is_float:
        raise CompileError(f"it takes floats, not {x.dtype}")
    return x


def softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    return _widened(graph.SoftmaxOp, _floats(x), axes=tuple(sorted(axes)))


def log_softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    return _widened(graph.LogSoftmaxOp, _floats(x), axes=tuple(sorted(axes)))


def masked_softmax(x: Tensor) -> Tensor:
    """Softmax along the last axis, where a row of only -inf gives zeros instead of NaN."""
    return _widened(graph.SoftmaxOp, _floats(x), axes=(x.rank - 1,), masked=1)


def norm(x: Tensor, axes: Sequence[int], epsilon: float, centered: bool = True) -> Tensor:
    properties = {"axes": tuple(sorted(axes)), "epsilon": epsilon, "centered": centered}
    return _widened(graph.NormOp, _floats(x), **properties)


def scan(combiner: str, x: Tensor, axis: int) -> Tensor:
    return _widened(graph.ScanOp, x, combiner=combiner, axis=axis)


def argsort(x: Tensor, descending: bool = False, count: Dim | None = None) -> Tensor:
    """With a `count`, only that many of each row. The caller makes sure that a row has them."""
    shape = x.shape if count is None else replaced(x.shape, -1, count)
    return build(graph.SortOp, [x.widen()], DType.I64, shape, descending=descending)


def scatter(
    x: Tensor, positions: Sequence[Tensor | int], updates: Tensor, combiner: str = "replace"
) -> Tensor:
    """NumPy's `x[positions] = updates`, with a tensor of positions for each axis of `x`.

    A number in place of a tensor stands for each update's own index along that axis of `updates`.
    """
    if updates.dtype is not x.dtype:
        raise CompileError(f"cannot scatter {updates.dtype} into {x.dtype}")
    follows = tuple(graph.UpdateOp.GIVEN if isinstance(p, Tensor) else p for p in positions)
    # Widening would copy all of `x`, so 16-bit floats stay as they are where that is as exact.
    is_exact = not graph.UpdateOp.accumulates(combiner, follows, updates.shape)
    data = x if combiner == "replace" or (is_exact and x.dtype in F16_AND_BF16) else x.widen()
    operands = [data, updates.cast(data.dtype)]
    for position, size in zip(positions, x.shape, strict=True):
        if isinstance(position, Tensor):
            operands.append(broadcast_to(position.cast(DType.I64), updates.shape))
        else:
            count = updates.shape[position]
            require(dims.le(count, size), "{} updates exceed an axis of size {}", count, size)
    result = build(
        graph.UpdateOp, operands, data.dtype, x.shape, combiner=combiner, follows=follows
    )
    return result.cast(x.dtype)
