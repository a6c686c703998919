"""The loops of the ops that write their result in several steps."""

from __future__ import annotations

from collections.abc import Sequence
from functools import singledispatch

from xdsl.ir import SSAValue

from onnxcc.dialects import dims, graph, winograd
from onnxcc.dialects.attributes import dtype_of, shape_of
from onnxcc.dialects.builders import scalars
from onnxcc.dialects.builders.arithmetic import apply, is_nan, minimum, select
from onnxcc.dialects.builders.replay import Read
from onnxcc.dialects.builders.scalars import Scalar, allocate, each, integer, load, nest, store
from onnxcc.dialects.builders.tensors import replaced
from onnxcc.dialects.builders.updates import destination, start_of
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.dtypes import DType
from onnxcc.lowering.fusion.winograd import build_patches


@singledispatch
def build_writer(op: graph.TensorOp, read: Read, target: SSAValue) -> None:
    raise NotImplementedError(op.name)


build_writer.register(winograd.PatchesOp, build_patches)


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


@build_writer.register
def _sort(op: graph.SortOp, read: Read, target: SSAValue) -> None:
    """A bottom-up merge sort, which passes the positions back and forth between two rows."""
    count = op.shape[-1]
    with nest(op.shape[:-1]) as outer:
        keys, order = allocate(dtype_of(op.input), [count]), allocate(DType.I64, [2, count])
        with each([count]) as (i,):
            store(read(op.input, (*outer, i)), keys, [i])
            store(integer(i), order, [0, i])

        def overtakes(right: Scalar, left: Scalar) -> Scalar:
            a, b = (load(keys, [position.index()]) for position in (right, left))
            low, high = (b, a) if op.descending.data else (a, b)
            return (low < high) | (is_nan(high) & ~is_nan(low))

        def merge_runs(width: Scalar, side: Scalar) -> list[Scalar]:
            def merge(pair: Dim) -> list[Scalar]:
                start = width * (2 * pair)
                middle, end = minimum(start + width, count), minimum(start + 2 * width, count)

                def take(step: Dim, i: Scalar, j: Scalar) -> list[Scalar]:
                    left, right = (
                        load(order, [side.index(), minimum(at, end - 1).index()]) for at in (i, j)
                    )
                    from_right = (i >= middle) | ((j < end) & overtakes(right, left))
                    place = [1 - side.index(), start.index() + step]
                    store(select(from_right, right, left), order, place)
                    return [i + (~from_right).cast(DType.I64), j + from_right.cast(DType.I64)]

                scalars.repeat((end - start).index(), [start, middle], take)
                return []

            scalars.repeat(((2 * width + (count - 1)) / (2 * width)).index(), (), merge)
            return [2 * width, 1 - side]

        initial = [integer(1), integer(0)]
        _, side = scalars.repeat_while(initial, lambda width, _: width < count, merge_runs)
        with each([count]) as (i,):
            store(load(order, [side.index(), i]), target, (*outer, i))
