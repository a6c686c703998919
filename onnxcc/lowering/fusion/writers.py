"""The loops of the ops that write their result in several steps."""

from __future__ import annotations

from collections.abc import Sequence
from functools import singledispatch

from xdsl.ir import SSAValue

from onnxcc.dialects import dims, graph, winograd
from onnxcc.dialects.attributes import shape_of
from onnxcc.dialects.builders import scalars
from onnxcc.dialects.builders.arithmetic import apply
from onnxcc.dialects.builders.replay import Read
from onnxcc.dialects.builders.scalars import Scalar, integer, load, nest, store
from onnxcc.dialects.builders.tensors import replaced
from onnxcc.dialects.builders.updates import destination, start_of
from onnxcc.dialects.dims import Dim
from onnxcc.lowering.fusion.selection import build_non_zero, build_sort_rows
from onnxcc.lowering.fusion.suppression import build_suppress
from onnxcc.lowering.fusion.winograd import build_patches


@singledispatch
def build_writer(op: graph.TensorOp, read: Read, target: SSAValue) -> None:
    raise NotImplementedError(op.name)


build_writer.register(winograd.PatchesOp, build_patches)
build_writer.register(graph.SortRowsOp, build_sort_rows)
build_writer.register(graph.NonZeroOp, build_non_zero)
build_writer.register(graph.SuppressOp, build_suppress)


@build_writer.register
def _concat(op: graph.ConcatOp, read: Read, target: SSAValue) -> None:
    axis = op.axis.data
    is_halved = len(op.inputs) == 2 and op.inputs[0].type == op.inputs[1].type
    start: Dim = 0
    for parts in [op.inputs] if is_halved else [[part] for part in op.inputs]:
        with nest(shape_of(parts[0])) as index:  # halves often read the same elements
            for part in parts:
                store(read(part, index), target, replaced(index, axis, start + index[axis]))
                start += shape_of(part)[axis]


@build_writer.register
def _update(op: graph.UpdateOp, read: Read, target: SSAValue) -> None:
    """One nest copies the input, and a second updates the copy. `tie-buffers` drops the first."""
    _copy_input(op, read, target)
    shape, follows = shape_of(op.updates), op.follows.data
    apart = [size if axis in follows else 1 for axis, size in enumerate(shape)]
    in_order = [1 if axis in follows else size for axis, size in enumerate(shape)]

    def update(step: Dim) -> Sequence[Scalar]:
        index = [a + b for a, b in zip(start, dims.delinearize(step, in_order), strict=True)]
        place = destination(op, index, read)

        def write() -> list[Scalar]:
            value = read(op.updates, index)
            if op.combiner.data != "replace":
                old = load(target, place).widen()
                value = apply(op.combiner.data, old, value.widen()).cast(op.dtype)
            store(value, target, place)
            return []

        if op.axis is None or op.truncates is None:
            return write()
        axis = op.axis.data
        return scalars.branch(scalars.within([place[axis]], [op.shape[axis]]), write, list)

    with nest(apart) as start:
        if (steps := dims.product(in_order)) == 1:
            update(0)
        else:
            scalars.repeat(steps, (), update)  # given positions may repeat


def _copy_input(op: graph.UpdateOp, read: Read, target: SSAValue) -> None:
    if op.axis is None or op.truncates is None:
        with nest(shape_of(op.input)) as index:
            store(read(op.input, index), target, index)
        return
    axis = op.axis.data
    with nest(op.shape) as index:
        end = dims.minimum(start_of(op, index, read), shape_of(op.input)[axis])
        is_kept, zero = integer(index[axis]) < end, Scalar.literal(0, op.dtype)
        store(scalars.guarded(is_kept, lambda: read(op.input, index), zero), target, index)
