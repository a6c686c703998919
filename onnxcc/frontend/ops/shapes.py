"""Constants, sizes, and the operators that only rearrange elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from onnxcc.dialects import dims
from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.shapes import as_size, broadcast_shapes, require
from onnxcc.dialects.builders.tensors import Tensor, replaced
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import Array, DType
from onnxcc.errors import CompileError
from onnxcc.frontend.axes import axes_of, axis_of
from onnxcc.frontend.guesses import inferred_size, own_sizes
from onnxcc.frontend.registry import Node, operator
from onnxcc.frontend.values import AnyTensor, Unranked, Value


@operator("Constant")
def constant(
    *,
    value: Tensor | None = None,
    sparse_value: Tensor | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_string: Array | None = None,
    value_strings: Array | None = None,
) -> Tensor:
    numbers = ((value_int, value_ints), DType.I64), ((value_float, value_floats), DType.F32)
    texts = (value_string, value_strings), DType.STRING
    given = [
        (x, dtype)
        for values, dtype in (((value, sparse_value), None), *numbers, texts)
        for x in values
        if x is not None
    ]
    if len(given) != 1:
        raise CompileError("it takes exactly one value")
    [(values, dtype)] = given
    return values if isinstance(values, Tensor) else tensors.constant(values, dtype)


@operator("ConstantOfShape")
def constant_of_shape(shape: Sequence[Dim], *, value: Array | None = None) -> Tensor:
    element = tensors.constant(np.float32(0) if value is None else value)
    return tensors.broadcast_to(tensors.reshape(element, ()), [as_size(size) for size in shape])


@operator("Identity")
def identity(x: Value) -> Value:
    return x


@operator("Shape")
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return tensors.sizes(x.shape[start:end])


@operator("Size")
def size(x: Tensor) -> Tensor:
    return tensors.sizes([x.size], ())


@operator("Reshape")
def reshape(x: Tensor, shape: Sequence[Dim], *, allowzero: bool = False) -> Tensor:
    """A 0 copies the input's size, and a -1 takes what is left. Either may arrive at run time."""
    if list(shape).count(-1) > 1:
        raise CompileError(f"the shape {list(shape)} has more than one -1")
    own = own_sizes(shape, x.shape)
    sizes = list(own)
    for axis, old in enumerate(() if allowzero else x.shape[: len(sizes)]):
        if not _is_own_size(sizes[axis], old, x):
            sizes[axis] = dims.select(dims.eq(sizes[axis], 0), old, sizes[axis])
    is_free = [dims.eq(size, -1) for size in shape]
    given = [as_size(dims.select(free, 1, size)) for free, size in zip(is_free, sizes, strict=True)]
    if any(free != 0 for free in is_free):
        rest = inferred_size(x.size // dims.product(given), x.shape)
        given = [
            as_size(dims.select(f, rest, size)) for f, size in zip(is_free, given, strict=True)
        ]
    # The result keeps the symbols of `shape`, so that later nodes see the same sizes either way.
    written = [size if a == b else a for a, b, size in zip(shape, own, given, strict=True)]
    return tensors.with_shape(tensors.reshape(x, given), written)


def _is_own_size(size: Dim, old: Dim, x: Tensor) -> bool:
    """Whether `size` is made of `x`'s sizes, so that it is 0 only when `x` is empty.

    Such a 0 stays, as the exporter meant it to. Copying would fail or scramble the empty shape,
    and every later size would depend on the choice.
    """
    if isinstance(size, int) or any(symbol.signed for symbol in dims.symbols(size)):
        return False
    if dims.hinted(size) == dims.hinted(old):
        return size == old  # the choice between two sizes of one name costs nothing
    size, count = dims.hinted(size), dims.hinted(x.size)
    factors, *other_terms = dims.terms(size) or [()]
    return count % size == 0 or (
        not other_terms and all(dims.substitute(count, {atom: 0}) == 0 for atom in factors)
    )


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.rank else axis_of(axis, x.rank)
    return tensors.reshape(x, [dims.product(x.shape[:axis]), dims.product(x.shape[axis:])])


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    return tensors.unsqueeze(x, *axes_of(axes, x.rank + len(axes)))


@operator("Squeeze")
def squeeze(x: Tensor, axes: Sequence[int] | None = None) -> AnyTensor:
    if axes is None:
        return _squeeze_all(x)
    for axis in axes_of(axes, x.rank):
        require(dims.eq(x.shape[axis], 1), "cannot squeeze an axis of size {}", x.shape[axis])
    return tensors.squeeze(x, *axes_of(axes, x.rank))


def _squeeze_all(x: Tensor) -> AnyTensor:
    """Squeeze every axis of size 1. The result's case counts the symbolic axes that stay."""
    sizes = [size for size in x.shape if size != 1]
    stays = [dims.eq(dims.eq(size, 1), 0) for size in sizes]
    open_axes = [axis for axis, flag in enumerate(stays) if flag != 1]
    if not open_axes:
        return tensors.reshape(x, sizes)

    def size_at(place: int, dropped: int) -> Dim:
        # An axis moves forward by as many places as are dropped before it.
        sources = [
            axis
            for axis in range(place, place + dropped + 1)
            if axis - place <= sum(other < axis for other in open_axes)
            if dropped - (axis - place) <= sum(other > axis for other in open_axes)
        ]
        if len(sources) == 1:
            return sizes[sources[0]]
        return as_size(sum(dims.eq(sum(stays[:k]), place) * stays[k] * sizes[k] for k in sources))

    shapes = (
        tuple(size_at(place, dropped) for place in range(len(sizes) - dropped))
        for dropped in reversed(range(len(open_axes) + 1))
    )
    return Unranked(x, sum(stays[axis] for axis in open_axes), tuple(shapes))


@operator("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return tensors.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@operator("Expand")
def expand(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    sizes = [as_size(size) for size in shape]
    result = broadcast_shapes(x.shape, sizes)
    for size, full in zip(sizes[::-1], result[::-1], strict=False):
        fits = dims.maximum(dims.eq(size, full), dims.eq(size, 1))
        require(fits, "cannot broadcast sizes {} and {}", size, full)
    return tensors.broadcast_to(x, result)


@operator("Concat")
def concat(first: Tensor, *others: Tensor, axis: int) -> Tensor:
    """A part of length 0 may have any other sizes, as a decoder's first, empty cache does."""
    axis, parts = axis_of(axis, first.rank), [first, *others]
    filled = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    if any((part.dtype, part.rank) != (first.dtype, first.rank) for part in others):
        filled = parts  # for `tensors.concat` to refuse
    elif not all(dims.surely_le(1, part.shape[axis]) for part in filled):
        filled = _fitted_where_empty(filled, axis)
    return tensors.concat(filled, axis)


def _fitted_where_empty(parts: Sequence[Tensor], axis: int) -> list[Tensor]:
    """Give all parts the other sizes of the first whose length is not 0, or else of the first."""
    certain = [part for part in parts if dims.surely_le(1, part.shape[axis])]
    common = list((certain or parts)[0].shape)
    for other in set(range(len(common))) - {axis}:
        for number, part in enumerate([] if certain else parts[::-1]):
            size = dims.select(dims.eq(part.shape[axis], 0), common[other], part.shape[other])
            common[other] = as_size(size) if number or len(parts) == 1 else size
        for part in parts if certain else parts[1:]:  # the first fits by this choice
            sizes = common[other], part.shape[other]
            fits = dims.maximum(dims.eq(*sizes), dims.eq(part.shape[axis], 0))
            require(fits, "sizes {} and {} must be equal", *sizes)
    shapes = [replaced(common, axis, part.shape[axis]) for part in parts]
    return [
        tensors.strided(part, [0] * part.rank, shape)
        for part, shape in zip(parts, shapes, strict=True)
        if 0 not in map(dims.eq, part.shape, shape)  # or else it has to be empty
    ]


@operator("Slice")
def slice_(
    x: Tensor,
    starts: Sequence[Dim],
    ends: Sequence[Dim],
    axes: Sequence[int] | None = None,
    steps: Sequence[Dim] | None = None,
) -> Tensor:
    axes = axes_of(range(len(starts)) if axes is None else axes, x.rank)
    steps = [1] * len(starts) if steps is None else steps
    if len({len(starts), len(ends), len(axes), len(steps)}) > 1:
        raise CompileError("starts, ends, axes and steps must have one length")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        x = _slice_axis(x, axis, start, end, step)
    return x


def _slice_axis(x: Tensor, axis: int, start: Dim, end: Dim, step: Dim) -> Tensor:
    size = x.shape[axis]
    require(1 - dims.eq(step, 0), "a step must not be zero")
    backwards = dims.lt(step, 0)

    def place(bound: Dim, lowest: Dim) -> Dim:
        if isinstance(bound, int) and abs(bound) >= dims.MAX_SIZE:  # exporters' "to the end"
            return size - backwards if bound > 0 else lowest
        return dims.clamp(bound + dims.lt(bound, 0) * size, lowest, size - backwards)

    start, end = place(start, 0), place(end, -backwards)
    step = dims.clamp(step, -dims.MAX_SIZE, dims.MAX_SIZE)
    distance = dims.select(backwards, start - end, end - start)
    count = dims.ceildiv(dims.maximum(distance, 0), dims.maximum(step, -step))
    return tensors.narrow(x, axis, start, as_size(dims.minimum(count, size)), step)


@operator("Split")
def split(
    x: Tensor,
    split: Sequence[Dim] = (),
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    node: Node,
) -> list[Tensor]:
    axis, parts = axis_of(axis, x.rank), len(node.outputs)
    size = x.shape[axis]
    if (asked := len(split) or num_outputs or parts) != parts:
        raise CompileError(f"it has {parts} outputs for {asked} parts")
    if not split and num_outputs is None:
        split = [size // parts] * parts
    elif not split:  # the last parts may be smaller
        most = dims.ceildiv(size, parts)
        split = [most, *(dims.clamp(size - i * most, 0, most) for i in range(1, parts))]
    require(dims.eq(sum(split), size), "parts of {} in all do not make up {}", sum(split), size)
    counts = [as_size(count) for count in split]
    starts = itertools.accumulate(counts, initial=0)
    return [tensors.narrow(x, axis, *part) for part in zip(starts, counts, strict=False)]


@operator("Tile")
def tile(x: Tensor, repeats: Sequence[Dim]) -> Tensor:
    if len(repeats) != x.rank:
        raise CompileError(f"{len(repeats)} repeats do not fit rank {x.rank}")
    for axis, (count, size) in enumerate(zip(map(as_size, repeats), x.shape, strict=True)):
        if count != 1:
            spread = replaced(x.shape, axis, count, size)
            copies = tensors.broadcast_to(tensors.unsqueeze(x, axis), spread)
            x = tensors.reshape(copies, replaced(x.shape, axis, count * size))
    return x


def _block_order(x: Tensor, blocksize: int, mode: str) -> list[int]:
    """The permutation that moves blocks of [n, c, h, block, w, block] into the channel axis."""
    if x.rank != 4:
        raise CompileError(f"it takes a tensor of rank 4, not {x.rank}")
    if blocksize < 1:
        raise CompileError(f"the blocksize must be positive, not {blocksize}")
    if mode not in ("DCR", "CRD"):
        raise CompileError(f"there is no mode '{mode}'")
    return [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    order = _block_order(x, blocksize, mode)
    batch, depth, rows, columns = x.shape
    channels = depth // blocksize**2
    spread = [batch, channels, rows, blocksize, columns, blocksize]
    blocks = tensors.reshape(x, [spread[axis] for axis in order])
    blocks = tensors.transpose(blocks, [order.index(axis) for axis in range(len(order))])
    return tensors.reshape(blocks, [batch, channels, rows * blocksize, columns * blocksize])


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    order = _block_order(x, blocksize, mode)
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = tensors.reshape(x, [batch, channels, rows, blocksize, columns, blocksize])
    blocks = tensors.transpose(blocks, order)
    return tensors.reshape(blocks, [batch, channels * blocksize**2, rows, columns])
