"""The meaning of each tensor op, in NumPy."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import singledispatch
from typing import Any

import numpy as np

from onnxcc.dialects import graph, winograd
from onnxcc.dialects.dtypes import Array
from onnxcc.dialects.evaluator.bodies import evaluate_compute
from onnxcc.dialects.evaluator.state import State, failure, wrapped_positions
from onnxcc.dialects.functions import COMBINERS, DOTS, FUNCTIONS, identity


def evaluate_op(op: graph.TensorOp, state: State) -> Array:
    """Evaluate one op. A view shares its input's memory where NumPy allows."""
    with np.errstate(all="ignore"):
        return np.asarray(_evaluate(op, state, *(state.values[value] for value in op.operands)))


@singledispatch
def _evaluate(op: graph.TensorOp, state: State, *inputs: Array) -> Any:
    raise NotImplementedError(op.name)


_evaluate.register(graph.ComputeOp, evaluate_compute)


@_evaluate.register
def _sizes(op: graph.SizesOp, state: State) -> Array:
    values = np.array(state.shape(op.values.data), np.int64)
    return op.dtype.convert(values).reshape(state.shape(op.shape))


@_evaluate.register
def _elementwise(op: graph.ElementwiseOp, state: State, *inputs: Array) -> Array:
    return FUNCTIONS[op.function.data].evaluate(*inputs)


@_evaluate.register
def _cast(op: graph.CastOp | graph.WidenOp, state: State, x: Array) -> Array:
    return op.dtype.convert(x)


@_evaluate.register
def _reshape(op: graph.ReshapeOp, state: State, x: Array) -> Array:
    return x.reshape(state.shape(op.shape))


@_evaluate.register
def _transpose(op: graph.TransposeOp, state: State, x: Array) -> Array:
    return x.transpose(op.perm.data)


@_evaluate.register
def _broadcast(op: graph.BroadcastOp, state: State, x: Array) -> Array:
    return np.broadcast_to(x, state.shape(op.shape))


@_evaluate.register
def _slice(op: graph.SliceOp, state: State, x: Array) -> Any:
    starts, steps, shape = map(state.shape, (op.starts.data, op.steps.data, op.shape))
    if 0 in shape:  # it reads nothing, so its other sizes need not fit the input's
        return np.empty(shape, x.dtype)
    ranges: list[Any] = []
    for start, step, count in zip(starts, steps, shape, strict=True):
        stop = start + step * count
        ranges.append(slice(start, stop if stop >= 0 else None, step))
    return x[*ranges, ...]


@_evaluate.register
def _pack(op: graph.PackOp, state: State, x: Array) -> Array:
    *batch, count, rows, length = state.shape(op.shape)
    interleave = graph.interleave_of(op)
    panels = np.zeros((*batch, count, rows, width := length // interleave, interleave), x.dtype)
    runs = x.reshape(*batch, rows, interleave, x.shape[-1]).swapaxes(-1, -2)
    for panel in range(count):
        columns = runs[..., panel * width : (panel + 1) * width, :]
        panels[..., panel, :, : columns.shape[-2], :] = columns
    return panels.reshape(*batch, count, rows, length)


@_evaluate.register
def _unpack(op: graph.UnpackOp, state: State, panels: Array) -> Array:
    *batch, count, rows, length = panels.shape
    interleave = graph.interleave_of(op)
    width = length // interleave
    runs = panels.swapaxes(-2, -3).reshape(*batch, rows, count * width, interleave)
    padded = runs.swapaxes(-1, -2).reshape(*batch, rows * interleave, count * width)
    return op.dtype.convert(padded[..., : state.size(op.shape[-1])])


@_evaluate.register
def _words(op: graph.WordsOp, state: State, x: Array) -> Array:
    return np.ascontiguousarray(x).view(np.int32)


@_evaluate.register
def _dequantize(op: graph.DequantizeOp, state: State, words: Array, *parameters: Array) -> Any:
    rows, bits = np.arange(state.size(op.shape[0])), op.bits.data
    codes = words[rows // op.per_word]
    scales, zero_points = (
        op.dtype.convert(x[rows // op.block.data] if x.ndim else x) for x in parameters
    )
    if op.is_paired:
        fields = (codes >> (rows % 2 * bits + half)[:, None] & 255 for half in (0, 16))
        low, high = ((field - zero_points) * scales for field in fields)
        return op.dtype.convert(high << 16 | low & 0xFFFF)
    if op.per_word > 1:
        codes = codes >> (rows % op.per_word * bits)[:, None] & (1 << bits) - 1
    values = codes if op.levels is None else np.array(op.levels.data)[codes]
    return (op.dtype.convert(values) - zero_points) * scales


@_evaluate.register
def _concat(op: graph.ConcatOp, state: State, *parts: Array) -> Array:
    return np.concatenate(parts, op.axis.data)


@_evaluate.register
def _gather(op: graph.GatherOp, state: State, x: Array, positions: Array) -> Any:
    if 0 in (shape := state.shape(op.shape)):
        return np.zeros(shape, x.dtype)
    axis = op.axis.data
    return np.take(x, wrapped_positions(op, positions, x.shape[axis]), axis)


@_evaluate.register
def _reduce(op: graph.ReduceOp, state: State, x: Array) -> Any:
    initial = identity(op.combiner.data, op.dtype)
    combiner = COMBINERS[op.combiner.data]
    return combiner.reduce(x, op.axes.data, x.dtype, keepdims=True, initial=initial)


@_evaluate.register
def _softmax(op: graph.SoftmaxOp, state: State, x: Array) -> Any:
    floor = -np.inf if op.masked is None else op.dtype.limits[0]
    powers = np.exp(x - x.max(op.axes.data, keepdims=True, initial=floor))
    total = powers.sum(op.axes.data, keepdims=True)
    return powers / (total if op.masked is None else np.maximum(total, 1))


@_evaluate.register
def _log_softmax(op: graph.LogSoftmaxOp, state: State, x: Array) -> Any:
    shifted = x - x.max(op.axes.data, keepdims=True, initial=-np.inf)
    ties = (shifted == 0).sum(op.axes.data, x.dtype, keepdims=True) - 1
    others = np.where(shifted == 0, 0, np.exp(shifted)).sum(op.axes.data, keepdims=True)
    return shifted - np.log1p(ties + others)


@_evaluate.register
def _norm(op: graph.NormOp, state: State, x: Array) -> Any:
    def mean(values: Array) -> Any:
        return values.sum(op.axes.data, keepdims=True) / math.prod(x.shape[i] for i in op.axes.data)

    deviation = x - mean(x) if op.centered.data else x
    return deviation / np.sqrt(mean(deviation * deviation) + op.epsilon.data)


@_evaluate.register
def _scan(op: graph.ScanOp, state: State, x: Array) -> Any:
    return COMBINERS[op.combiner.data].accumulate(x, op.axis.data, x.dtype)


@_evaluate.register
def _update(op: graph.UpdateOp, state: State, x: Array, updates: Array, *places: Array) -> Array:
    if op.axis is not None:
        return _write_rows(op, op.axis.data, state.shape(op.shape), x, updates, *places)
    given, own = iter(places), np.indices(updates.shape)
    index = tuple(
        wrapped_positions(op, next(given) if axis == op.GIVEN else own[axis], size).ravel()
        for axis, size in zip(op.follows.data, x.shape, strict=True)
    )
    result = x.copy()
    if op.combiner.data == "replace":
        result[index] = updates.ravel()
    else:
        COMBINERS[op.combiner.data].at(result, index, updates.ravel())
    return result


def _write_rows(
    op: graph.UpdateOp, axis: int, shape: Sequence[int], x: Array, rows: Array, *starts: Array
) -> Array:
    if not starts:
        return np.concatenate([x, rows], axis)
    start = starts[0].reshape(starts[0].shape + (1,) * (x.ndim - starts[0].ndim))
    result, index = np.zeros(shape, x.dtype), np.indices(rows.shape)
    index[axis] += start
    is_inside = (index[axis] >= 0) & (index[axis] < shape[axis])
    if op.truncates is not None:
        x = np.where(np.indices(x.shape, sparse=True)[axis] < start, x, np.zeros((), x.dtype))
    elif not is_inside.all():
        row = index[axis][~is_inside][0]
        raise failure(op, "index {} is out of range for an axis of size {}", row, shape[axis])
    result[tuple(map(slice, x.shape))] = x
    result[tuple(index[:, is_inside])] = rows[is_inside]
    return result


@_evaluate.register
def _sort(op: graph.SortOp, state: State, x: Array) -> Any:
    order = _descending(x) if op.descending.data else np.argsort(x, kind="stable")
    return order[..., : state.size(op.shape[-1])]


def _descending(x: Array) -> Any:
    """Reversing before and after the sort keeps ties in their order."""
    return x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]


@_evaluate.register
def _pack_bits(op: graph.PackBitsOp, state: State, flags: Array) -> Any:
    padded = np.pad(flags, (0, op.WORD - flags.size % op.WORD))
    return np.packbits(padded, bitorder="little").view(np.uint64)


@_evaluate.register
def _non_zero(op: graph.NonZeroOp, state: State, words: Array, _: Array) -> Any:
    shape = state.shape(op.within.data)
    flags = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), bitorder="little")
    return np.argwhere(flags[: math.prod(shape)].reshape(shape)).T.astype(np.int64)


@_evaluate.register
def _sort_rows(op: graph.SortRowsOp, state: State, x: Array) -> Any:
    return np.lexsort([np.arange(len(x)), *x.T[::-1]])


@_evaluate.register
def _suppress(
    op: graph.SuppressOp, state: State, boxes: Array, scores: Array, overlap: Array, *least: Array
) -> Any:
    result = np.full(state.shape(op.shape), -1, np.int32)
    with np.errstate(all="ignore"):
        a, b = boxes[..., :2], boxes[..., 2:]
        corners = np.minimum(a, b), np.maximum(a, b)
        low, high = (a - b / 2, a + b / 2) if op.centered.data else corners
        for image, label in np.ndindex(scores.shape[:2]):
            order = _descending(own := scores[image, label])
            left = order[own[order] > least[0]] if least else order
            for place in range(result.shape[-1]):
                if not left.size:
                    break
                result[image, label, place] = left[0]
                left = left[1:][~_overlap_first(low[image, left], high[image, left], overlap)]
    return result


def _overlap_first(low: Array, high: Array, threshold: Array) -> Any:
    """For each later box, whether its intersection over union with the first is too large."""
    sides = np.minimum(high[1:], high[0]) - np.maximum(low[1:], low[0])
    shared, areas = sides.prod(1), (high - low).prod(1)
    return (sides > 0).all(1) & (shared / (areas[0] + areas[1:] - shared) > threshold)


@_evaluate.register
def _matmul(op: graph.MatmulOp, state: State, a: Array, b: Array) -> Any:
    return sum(x @ w for x, w in _operand_pairs(op, a, b))


def _operand_pairs(
    op: graph.ContractionOp, x: Array, weights: Array
) -> Iterable[tuple[Array, Array]]:
    return DOTS[op.term].operands(x, weights) if op.term in DOTS else [(x, weights)]


@_evaluate.register
def _conv(op: graph.ConvOp, state: State, x: Array, weights: Array) -> Array:
    batch, *spatial, filters = state.shape(op.shape)
    window, groups = op.window.data, op.groups.data
    channels = x.shape[-1] // groups
    taps = weights.reshape(*window, channels, groups, filters // groups)
    result = np.zeros((batch, *spatial, groups, filters // groups), x.dtype)
    for tap in np.ndindex(window):
        patch = np.pad(x, [(0, 0), *[(0, 1)] * len(window), (0, 0)])
        for axis, count in enumerate(spatial):
            start = tap[axis] * op.dilations.data[axis] - state.size(op.pads.data[axis])
            places, size = start + np.arange(count) * op.strides.data[axis], x.shape[1 + axis]
            patch = patch.take(np.where((places >= 0) & (places < size), places, size), 1 + axis)
        patch = patch.reshape(*result.shape[:-1], channels)
        for operands in _operand_pairs(op, patch, taps[tap]):
            result += np.einsum("...gc,cgm->...gm", *operands, optimize=True)
    return result.reshape(batch, *spatial, filters)


@_evaluate.register
def _patches(op: winograd.PatchesOp, state: State, x: Array) -> Any:
    tile, shape = op.tile.data, state.shape(op.shape)
    patches = np.pad(x, [(0, 0), (0, 1), (0, 1), (0, 0)])
    for axis in (2, 1):
        places = np.arange(shape[axis])[:, None] * tile + np.arange(tile + 2)
        places, size = places - state.size(op.pads.data[axis - 1]), x.shape[axis]
        patches = patches.take(np.where((places >= 0) & (places < size), places, size), axis)
    matrix = np.array(winograd.TRANSFORMS[tile].patch, x.dtype)
    return np.einsum("ai,nyixjc,bj->nyxabc", matrix, patches, matrix, optimize=True).reshape(shape)


@_evaluate.register
def _tiles(op: winograd.TilesOp, state: State, x: Array) -> Any:
    tile, (batch, rows, columns, _, channels) = op.tile.data, x.shape
    matrix = np.array(winograd.TRANSFORMS[tile].result, x.dtype)
    points = x.reshape(batch, rows, columns, tile + 2, tile + 2, channels)
    tiles = np.einsum("ia,nyxabc,jb->nyixjc", matrix, points, matrix, optimize=True)
    _, height, width, _ = state.shape(op.shape)
    return tiles.reshape(batch, rows * tile, columns * tile, channels)[:, :height, :width]
